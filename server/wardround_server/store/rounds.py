"""A round's life: queued, running, and then succeeded, rejected, failed or cancelled."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from wardround.errors import RoundError, WardroundError
from wardround.protocol.views import RoundKind, RoundState
from wardround_server.refusals import Conflict, NotFound
from wardround_server.store import audit, domains
from wardround_server.store.tables import RoundRow, StudyRow, now

OPEN = ("queued", "running")
_WAITS_FOR_ROUND = "The round waits for round"


def page(session: Session, study: StudyRow, after: int, limit: int) -> Sequence[RoundRow]:
    query = select(RoundRow).filter_by(study=study.name).where(RoundRow.number > after)
    return session.scalars(query.order_by(RoundRow.number).limit(limit)).all()


def latest(session: Session, study: StudyRow, before: int, limit: int) -> Sequence[RoundRow]:
    query = select(RoundRow).filter_by(study=study.name).where(RoundRow.number < before)
    return session.scalars(query.order_by(RoundRow.number.desc()).limit(limit)).all()


def get(session: Session, study: StudyRow, number: int) -> RoundRow:
    round_ = session.scalar(select(RoundRow).filter_by(study=study.name, number=number))
    if round_:
        return round_
    raise NotFound(
        "round_not_found",
        f"The study {study.name} has no round {number}.",
        f"`wardround round list {study.name}` shows its rounds.",
    )


def busy_studies(session: Session) -> Sequence[str]:
    return session.scalars(select(RoundRow.study).where(RoundRow.state.in_(OPEN)).distinct()).all()


def first_open(session: Session, study: str) -> RoundRow | None:
    return next(iter(_queue(session, study)), None)


def _queue(session: Session, study: str) -> Sequence[RoundRow]:
    """A round that has begun goes on. Otherwise a withdrawal waits for no other round."""
    order = RoundRow.state != "running", RoundRow.kind != "withdrawal", RoundRow.id
    query = select(RoundRow).filter_by(study=study).where(RoundRow.state.in_(OPEN))
    return session.scalars(query.order_by(*order)).all()


def open_in(session: Session, study: StudyRow, kind: RoundKind) -> Sequence[RoundRow]:
    query = select(RoundRow).filter_by(study=study.name, kind=kind, cancelled_by=None)
    return session.scalars(query.where(RoundRow.state.in_(OPEN)).order_by(RoundRow.id)).all()


def enqueue_arrival(session: Session, actor: str, study: StudyRow, ids: list[str], key: str | None) -> RoundRow:
    """A `key` that was used before gives the round that it made then."""
    earlier = session.scalar(select(RoundRow).filter_by(study=study.name, idempotency_key=key)) if key else None
    if earlier:
        if earlier.domains != ids:
            cause = f"This Idempotency-Key started round {earlier.number}, which names other domains."
            raise Conflict("idempotency_key_reused", cause, "Use a new key for a new round.")
        return earlier
    domains.require_not_archived(study)
    domains.ready(session, study.name, ids)
    return enqueue(session, actor, study, "arrival", ids, key)


def enqueue(
    session: Session,
    actor: str,
    study: StudyRow,
    kind: RoundKind,
    ids: list[str],
    key: str | None = None,
    request: dict[str, Any] | None = None,
) -> RoundRow:
    number = _next_number(session, study)
    round_ = RoundRow(study=study.name, number=number, kind=kind, domains=ids, idempotency_key=key, request=request)
    session.add(round_)
    audit.record(session, actor, "round.queue", study.name, number=number, kind=kind, domains=ids, **request or {})
    session.flush()
    _note_queue(session, study.name)
    return round_


def _next_number(session: Session, study: StudyRow) -> int:
    last = session.scalar(select(func.max(RoundRow.number)).filter_by(study=study.name)) or 0
    return max(last + 1, study.first_free_number)


def skip_numbers(session: Session, study: StudyRow, count: int) -> None:
    """Leaves the next `count` numbers unused. Rounds that have not ended get new numbers after them."""
    study.first_free_number = _next_number(session, study) + count
    for round_ in _queue(session, study.name):
        before = round_.number
        round_.number = _next_number(session, study)
        audit.record(session, audit.SYSTEM, "round.renumber", study.name, number=round_.number, previous=before)
    _note_queue(session, study.name)


def begin_attempt(session: Session, round_: RoundRow) -> None:
    # Counted now, because a crash leaves no chance to. Getting further than before sets `stalls` back to 0.
    round_.attempts += 1
    round_.stalls += 1
    round_.progress = []
    round_.state = "running"
    _note_queue(session, round_.study)


def _note_queue(session: Session, study: str) -> None:
    queue = _queue(session, study)
    for ahead, round_ in pairwise(queue):
        round_.note = f"{_WAITS_FOR_ROUND} {ahead.number} of this study."
    if queue and (queue[0].note or "").startswith(_WAITS_FOR_ROUND):
        queue[0].note = None


def cancel(session: Session, actor: str, round_: RoundRow) -> None:
    """A running round ends once its sites have been told to stop."""
    if round_.cancelled_by:
        return
    if round_.kind == "withdrawal":
        raise Conflict(
            "withdrawal_final",
            f"Round {round_.number} withdraws {', '.join(round_.domains)}, and a withdrawal cannot be taken back.",
            "The site can offer its data again with `wardround site add`.",
        )
    if round_.state not in OPEN:
        raise Conflict(
            "round_ended",
            f"Round {round_.number} has already ended, as {round_.state}.",
            "To undo a round, publish the version before it.",
        )
    round_.cancelled_by = actor
    audit.record(session, actor, "round.cancel", round_.study, number=round_.number)
    if round_.state == "queued":
        end_cancelled(session, round_)


def start_over(session: Session, study: StudyRow, parent: int) -> None:
    """Sends a round that is building on `parent` back to the queue. What it has made so far is discarded."""
    for round_ in session.scalars(select(RoundRow).filter_by(study=study.name, state="running", cancelled_by=None)):
        if round_.plan and round_.plan["parent"] == parent:
            round_.state = "queued"
            round_.plan = None
            round_.progress = []
            round_.furthest = []
            round_.stalls = 0
            round_.note = f"It starts over, because nothing may be built on version {parent} any more."


def end_cancelled(session: Session, round_: RoundRow, untold: Sequence[str] = ()) -> None:
    """`untold` names the sites that did not answer the order to stop."""
    note = (
        f"No answer came from {', '.join(untold)} to the order to stop. "
        "A site that is still working stops within 2 minutes of connecting again."
    )
    cause = f"{round_.cancelled_by} cancelled the round for {', '.join(round_.domains)}."
    remedy = "The published version stays as it is. Start a new round for whatever is still wanted."
    end(session, round_, "cancelled", RoundError("cancelled", cause, remedy), note if untold else None)


def end(
    session: Session, round_: RoundRow, state: RoundState, why: WardroundError | None, note: str | None = None
) -> None:
    round_.state = state
    round_.ended_at = now()
    round_.progress = []
    round_.note = note
    round_.error = vars(why) if why else None
    code = why.code if why else None
    audit.record(session, audit.SYSTEM, "round.end", round_.study, number=round_.number, state=state, code=code)
    _note_queue(session, round_.study)
