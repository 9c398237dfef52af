"""Evaluation rounds, and what they bring. It is kept with the version, and goes with a purge or a withdrawal."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.protocol.domains import DomainRef
from wardround.protocol.evaluations import DomainEvaluation, Evaluated
from wardround_server.refusals import Conflict
from wardround_server.store import domains, rounds, studies, versions
from wardround_server.store.tables import RoundRow, StudyRow, VersionRow


def enqueue(session: Session, actor: str, study: StudyRow, version: int, ids: Sequence[str]) -> RoundRow:
    """Without `ids`, it asks the domains that taught the version, and those that have been named to validate before.

    Any site may offer a domain to any study, and one that validates is sent the model. So it must be named once.
    """
    results = versions.manifest_of(versions.get(session, study, version)).domains
    earlier = session.scalars(select(RoundRow.domains).filter_by(study=study.name, kind="evaluation"))
    admitted, offered = {name for names in earlier for name in names}, domains.offered(session, study.name)
    validating = [name for name, row in offered.items() if name in admitted and row.offer.get("validates")]
    named = list(ids) or list(dict.fromkeys([*(each.domain.id for each in results if not each.epsilon), *validating]))
    if not named:
        cause = f"Every domain of version {version} is under differential privacy, and so reports no results."
        raise Conflict("nobody_to_ask", cause, "Name a domain that only validates.")
    to_ask(session, study, version, named)
    return rounds.enqueue(session, actor, study, "evaluation", named, request={"version": version})


def version_of(round_: RoundRow) -> int:
    return int((round_.request or {})["version"])


def to_ask(session: Session, study: StudyRow, version: int, ids: Sequence[str]) -> tuple[DomainRef, ...]:
    """A domain that taught is asked about the cases that it taught with, so that none of those counts as a test."""
    results = versions.manifest_of(versions.get(session, study, version)).domains
    taught, offered = {each.domain.id: each.domain for each in results}, domains.offered(session, study.name)
    asked = []
    for name in ids:
        if name in taught:
            asked.append(taught[name])
        elif name in offered and offered[name].offer.get("validates"):
            row = offered[name]
            asked.append(DomainRef(site=row.site, name=row.name, digest=row.offer["digest"]))
        else:
            domains.ready(session, study.name, [name])
            raise Conflict(
                "domain_not_evaluated",
                f"{name} has not taught version {version}, and was not offered to validate.",
                f"Start its round with `wardround round start {study.name} {name}`, or leave it out.",
            )
    return tuple(asked)


def end(session: Session, round_: RoundRow, evaluated: Evaluated) -> None:
    """A domain that did not answer keeps what it sent before."""
    study, version = studies.get(session, round_.study), version_of(round_)
    row, kept = versions.find(session, study, version), evaluated.domains
    row.evaluations = row.evaluations | {each.domain.id: each.model_dump(mode="json") for each in kept}
    domains.record_budgets(session, study.name, {each.domain: each.sent.answers_left for each in kept})
    note = " ".join([f"Version {version} is evaluated at {len(kept)} domain(s).", *evaluated.absences])
    rounds.end(session, round_, "succeeded", None, note)


def of(row: VersionRow) -> list[DomainEvaluation]:
    return [DomainEvaluation.model_validate(each) for each in row.evaluations.values()]
