"""Runs each study's rounds in order, and studies side by side. The database is the truth: a restart loses nothing."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session
from tenacity import (
    RetryCallState,
    RetryError,
    Retrying,
    retry_base,
    retry_if_exception_type,
    retry_if_result,
    stop_when_event_set,
    wait_exponential,
)

from wardround.errors import RoundError, WardroundError
from wardround.protocol.evaluations import Evaluated
from wardround.protocol.results import Manifest
from wardround_server.flower.link import Link
from wardround_server.refusals import Unavailable
from wardround_server.sequencer.attempt import SEE_LOG, Attempt, CalledOff, Outcome, Setback
from wardround_server.store import (
    audit,
    domains,
    evaluations,
    leftovers,
    plans,
    publication,
    rounds,
    sites,
    studies,
    versions,
)
from wardround_server.store.database import Database
from wardround_server.store.tables import RoundRow, now

MAX_STALLS = 10
_POLL_S = 1
_MAX_PAUSE_S = 10
_STOP_S = 2
_IDLE = "idle"

log = logging.getLogger(__name__)


class RoundQueue:
    """Gives each study that has rounds to run a thread of its own.

    It polls the database, so any process may queue or cancel a round. `wake` only spares the wait.
    """

    def __init__(self, database: Database, link: Link, models: Path) -> None:
        self._database = database
        self._link = link
        self._models = models
        self._changed = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._dispatch, name="rounds", daemon=True)
        self._running: dict[str, threading.Thread] = {}
        self._swept_at: tuple[int, str] | None = None

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._changed.set()

    def stop(self) -> None:
        """Returns at once. A running round is taken up again at the next start."""
        self._stopping.set()
        self.wake()

    def join(self) -> bool:
        """Waits a moment, and says whether the queue has stopped."""
        deadline = time.monotonic() + _STOP_S
        for thread in self._thread, *self._running.values():
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        return not self._thread.is_alive() and not self._running

    def _dispatch(self) -> None:
        while not self._stopping.is_set():
            self._changed.clear()
            self._patiently(self._start_studies, retry_if_exception_type())
            self._changed.wait(_POLL_S)

    def _start_studies(self) -> None:
        """At first every study gets a thread, which deletes what a crash has left of its rounds."""
        with self._database.reading() as session:
            head = audit.head(session)
            names = rounds.busy_studies(session) if self._swept_at else [each.name for each in studies.every(session)]
        for name in set(names) - set(self._running):
            thread = threading.Thread(target=self._work, args=[name], name=f"rounds {name}", daemon=True)
            self._running[name] = thread
            thread.start()
        # Every purge is audited, so there is nothing new to delete while the head stays the same.
        if head != self._swept_at:
            _delete(lambda: leftovers.delete_purged(self._database, self._models))
            self._swept_at = head

    def _work(self, study: str) -> None:
        cannot_store = retry_if_exception_type() | retry_if_result(lambda outcome: isinstance(outcome, Setback))
        try:
            while not self._stopping.is_set() and self._patiently(lambda: self._step(study), cannot_store) != _IDLE:
                pass
        finally:
            del self._running[study]
            self.wake()

    def _patiently(self, action: Callable[[], object], again: retry_base) -> object:
        """Repeats `action`, with growing pauses, for as long as `again` says and the queue runs."""
        retrying = Retrying(
            retry=again,
            wait=wait_exponential(multiplier=_POLL_S, max=_MAX_PAUSE_S),
            stop=stop_when_event_set(self._stopping),
            sleep=self._pause,
            before_sleep=_log_failure,
        )
        with suppress(RetryError):
            return retrying(action)
        return None

    def _pause(self, seconds: float) -> None:
        self._stopping.wait(seconds)

    def _step(self, study: str) -> Outcome | str:
        _delete(lambda: leftovers.delete_unfinished(self._database, self._models, study))
        with self._database.writing() as session:
            round_ = rounds.first_open(session, study)
            if round_ is None or self._stopping.is_set():
                return _IDLE
            attempt = self._begin_or_end(session, round_)
        if attempt is None:
            return None
        outcome = attempt.take(self._database, self._link, self._stopping)
        self._patiently(lambda: self._settle(attempt, outcome), retry_if_exception_type(OperationalError))
        return outcome

    def _begin_or_end(self, session: Session, round_: RoundRow) -> Attempt | None:
        if round_.kind == "withdrawal" and not studies.get(session, round_.study).leaving:
            rounds.end(session, round_, "succeeded", None, "No version holds its domains any more.")
        elif round_.stalls >= MAX_STALLS:
            publication.end_with_error(session, round_, _interrupted_too_often(round_))
        else:
            try:
                return self._begin(session, round_)
            except WardroundError as refusal:
                publication.end_with_error(session, round_, refusal)
        return None

    def _begin(self, session: Session, round_: RoundRow) -> Attempt:
        """A round that was cancelled as it ran gets one more attempt, which tells its sites to stop."""
        study = studies.get(session, round_.study)
        folder = versions.folder_of(self._models, study, round_.number)
        if round_.plan is None:
            round_.plan = plans.make(session, study, round_).model_dump(mode="json")
            round_.started_at = now()
            leftovers.clear(folder)
        plan = plans.Plan.model_validate(round_.plan)
        if round_.kind == "rebuild":
            round_.domains = plans.ids_in(plan.history)
        if round_.kind in ("arrival", "rebuild") and not round_.cancelled_by:
            for name in round_.domains:
                domains.require_not_revoked(session, study.name, name.partition("/")[0])
        rounds.begin_attempt(session, round_)
        nodes = sites.nodes(session, plan.sites)
        parent = None if plan.parent is None else versions.folder_of(self._models, study, plan.parent)
        return Attempt(round_.id, round_.number, round_.kind, round_.attempts, plan, nodes, parent, folder)

    def _settle(self, attempt: Attempt, outcome: Outcome) -> None:
        with self._database.writing() as session:
            round_ = session.get_one(RoundRow, attempt.round_id)
            if not attempt.is_latest(round_):
                log.info("%s has been planned anew, or taken up by another process.", attempt, extra=attempt.log_fields)
                return
            self._record(session, round_, attempt, outcome)
        ending = "will be attempted again" if round_.state == "running" else f"ended as {round_.state}"
        # A rejection's cause quotes sites' figures, which no purge could take out of a log.
        why = round_.error["cause"] if round_.error and round_.state != "rejected" else round_.note or ""
        log.info("%s %s. %s", attempt, ending, why, extra=attempt.log_fields)

    def _record(self, session: Session, round_: RoundRow, attempt: Attempt, outcome: Outcome) -> None:
        if round_.cancelled_by and isinstance(outcome, Manifest | Evaluated | CalledOff):
            rounds.end_cancelled(session, round_, outcome.untold if isinstance(outcome, CalledOff) else [])
        elif isinstance(outcome, Manifest):
            publication.end_with_version(session, round_, attempt.plan, outcome)
        elif isinstance(outcome, Evaluated):
            evaluations.end(session, round_, outcome)
        elif self._stopping.is_set():
            # An orderly stop is no fault of the round, whatever error it caused on the way.
            round_.attempts -= 1
            round_.stalls = max(round_.stalls - 1, 0)
        elif isinstance(outcome, Setback):
            round_.note = outcome.note
            round_.progress = []
            round_.stalls = max(round_.stalls - 1, 0)
        elif isinstance(outcome, WardroundError):
            publication.end_with_error(session, round_, outcome)


def _delete(action: Callable[[], None]) -> None:
    """Files that cannot be deleted are no reason to hold up a round."""
    try:
        action()
    except Unavailable as error:
        log.error("%s The coordinator tries again after the next change.", error.cause)


def _log_failure(tries: RetryCallState) -> None:
    error = tries.outcome.exception() if tries.outcome else None
    if error:
        log.error("The queue cannot use its database or its disk, and will try again.", exc_info=error)


def _interrupted_too_often(round_: RoundRow) -> RoundError:
    cause = (
        f"The round for {', '.join(round_.domains)} was interrupted {MAX_STALLS} times without getting any further, "
        "by a crash of the coordinator or of its SuperLink."
    )
    return RoundError("interrupted_too_often", cause, SEE_LOG)
