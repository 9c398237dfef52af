"""A round's life: queued, running, and then succeeded, rejected, failed or cancelled."""

import difflib
from collections.abc import Sequence
from typing import Literal

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from wardround.errors import InputError, RoundError, WardroundError
from wardround.protocol.base import Frozen
from wardround.protocol.domains import DomainRef
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import StudyState
from wardround_server.refusals import Conflict, NotFound
from wardround_server.store import audit, domains, studies, versions
from wardround_server.store.tables import RoundRow, StudyRow, now

State = Literal["queued", "running", "succeeded", "rejected", "failed", "cancelled"]
_OPEN = ("queued", "running")


class Plan(Frozen):
    """What a round pins when it first starts, so that every attempt computes the same model."""

    study: StudyState
    arrivals: tuple[DomainRef, ...]
    parent: int | None


def every(session: Session, study: StudyRow) -> Sequence[RoundRow]:
    return session.scalars(select(RoundRow).filter_by(study=study.name).order_by(RoundRow.number)).all()


def get(session: Session, study: StudyRow, number: int) -> RoundRow:
    if round_ := session.scalar(select(RoundRow).filter_by(study=study.name, number=number)):
        return round_
    raise NotFound(
        "round_not_found",
        f"The study {study.name} has no round {number}.",
        f"`wardround round list {study.name}` shows its rounds.",
    )


def first_open(session: Session) -> RoundRow | None:
    return session.scalar(select(RoundRow).where(RoundRow.state.in_(_OPEN)).order_by(RoundRow.id).limit(1))


def enqueue(session: Session, actor: str, study: StudyRow, arrivals: list[str], key: str | None) -> RoundRow:
    """A `key` that was used before gives the round that it made then."""
    if key and (earlier := session.scalar(select(RoundRow).filter_by(study=study.name, idempotency_key=key))):
        if earlier.domains != arrivals:
            cause = f"This Idempotency-Key started round {earlier.number}, which names other domains."
            raise Conflict("idempotency_key_reused", cause, "Use a new key for a new round.")
        return earlier
    _require_offered(session, study, arrivals)
    last = session.scalar(select(func.max(RoundRow.number)).filter_by(study=study.name)) or 0
    round_ = RoundRow(study=study.name, number=last + 1, domains=arrivals, idempotency_key=key)
    session.add(round_)
    audit.record(session, actor, "round.queue", study.name, number=round_.number, domains=arrivals)
    session.flush()
    return round_


def _require_offered(session: Session, study: StudyRow, arrivals: list[str]) -> None:
    offered = domains.offered(session, study.name)
    for name in arrivals:
        if name not in offered:
            nearest = difflib.get_close_matches(name, offered, n=1, cutoff=0.4)
            raise InputError(
                "domain_not_offered",
                f"No domain {name} has been offered to the study {study.name}."
                + (f" The nearest is {nearest[0]}." if nearest else ""),
                f"Name it as `wardround study domains {study.name}` shows it, "
                "or ask the site to run `wardround site add`.",
            )


def cancel(session: Session, actor: str, round_: RoundRow) -> None:
    """A running round ends once the queue has seen this."""
    if round_.cancelled_by:
        return
    if round_.state not in _OPEN:
        raise Conflict(
            "round_ended",
            f"Round {round_.number} has already ended, as {round_.state}.",
            "To undo a round, publish the version before it.",
        )
    round_.cancelled_by = actor
    audit.record(session, actor, "round.cancel", round_.study, number=round_.number)
    if round_.state == "queued":
        end_cancelled(session, round_)


def begin_attempt(session: Session, round_: RoundRow) -> Plan:
    if round_.plan is None:
        study, offered = studies.get(session, round_.study), domains.offered(session, round_.study)
        arrivals = tuple(domains.ref_of(offered[name]) for name in round_.domains)
        plan = Plan(study=studies.state_of(study), arrivals=arrivals, parent=study.published_version)
        round_.plan, round_.started_at = plan.model_dump(mode="json"), now()
    round_.state, round_.progress = "running", []
    round_.attempts += 1
    return Plan.model_validate(round_.plan)


def end_with_version(session: Session, round_: RoundRow, manifest: Manifest) -> None:
    study = studies.get(session, round_.study)
    versions.add(session, study, manifest)
    round_.version = manifest.version
    if objection := _objection(study, manifest):
        end(session, round_, "rejected", objection)
    else:
        versions.publish(session, audit.SYSTEM, study, manifest.version)
        end(session, round_, "succeeded", None)


def _objection(study: StudyRow, manifest: Manifest) -> RoundError | None:
    publish = f"wardround model publish {study.name} {manifest.version}"
    if not manifest.verdict.accepted:
        return RoundError(
            "version_rejected",
            manifest.verdict.reason,
            f"Version {manifest.version} is kept but not published. Have the site check its data, "
            f"or publish it all the same with `{publish} --override REASON`.",
        )
    if study.published_version != manifest.parent:
        # Publishing now would silently undo a rollback.
        return RoundError(
            "published_version_changed",
            f"Version {study.published_version} was published while this round was building on another.",
            f"Start the round again to build on it, or publish this round's version with `{publish}`.",
        )
    return None


def end_cancelled(session: Session, round_: RoundRow) -> None:
    cause = f"{round_.cancelled_by} cancelled the round."
    end(
        session,
        round_,
        "cancelled",
        RoundError("cancelled", cause, "Start a new round to bring its domains in."),
    )


def end(session: Session, round_: RoundRow, state: State, why: WardroundError | None) -> None:
    round_.state, round_.ended_at, round_.progress = state, now(), []
    round_.error = vars(why) if why else None
    audit.record(session, audit.SYSTEM, "round.end", round_.study, number=round_.number, state=state)
