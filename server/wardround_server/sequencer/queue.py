"""Runs the stored rounds one at a time. The database is the truth, so a restart loses nothing."""

import logging
import threading
from pathlib import Path

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from wardround.errors import RoundError, WardroundError
from wardround.protocol.results import Manifest
from wardround_server.flower.link import Link
from wardround_server.sequencer.attempt import SEE_LOG, Attempt, Outcome, Setback
from wardround_server.store import audit, domains, endings, leftovers, plans, rounds, sites, studies, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import RoundRow, now

MAX_STALLS = 10
_POLL_S = 1
_RETRY_S = 2
_MAX_PAUSE_S = 30
_STOP_S = 2

log = logging.getLogger(__name__)


class RoundQueue:
    """It polls the database, so any process may queue or cancel a round. `wake` only spares the wait."""

    def __init__(self, database: Database, link: Link, models: Path) -> None:
        self._database = database
        self._link = link
        self._models = models
        self._changed = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="rounds", daemon=True)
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
        if self._thread.is_alive():
            self._thread.join(_STOP_S)
        return not self._thread.is_alive()

    def _work(self) -> None:
        pause_s = _POLL_S
        while not self._stopping.is_set():
            try:
                if not isinstance(self._step(), Setback):
                    pause_s = _POLL_S
                    continue
            except Exception:
                log.exception("The queue cannot use its database or its disk, and will try again.")
            self._rest(pause_s)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    def _rest(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()

    def _step(self) -> Outcome:
        with self._database.reading() as session:
            head, is_idle = audit.head(session), rounds.first_open(session) is None
        # Every change is audited, so nothing new is left over while the head stays the same.
        if head != self._swept_at:
            self._sweep(head)
        if is_idle:
            self._rest(_POLL_S)
        elif turn := self._begin_next():
            self._settle_patiently(turn, outcome := turn.take(self._database, self._link, self._stopping))
            return outcome
        return None

    def _sweep(self, head: tuple[int, str]) -> None:
        try:
            leftovers.sweep(self._database, self._models)
        except OSError as error:
            log.error("Cannot delete a purged or unfinished version, and will try after the next change: %s", error)
        self._swept_at = head

    def _begin_next(self) -> Attempt | None:
        """None if the next round ends without being run."""
        with self._database.writing() as session:
            if (round_ := rounds.first_open(session)) is None:
                return None
            if round_.cancelled_by:
                rounds.end_cancelled(session, round_)
            elif round_.kind == "withdrawal" and not studies.get(session, round_.study).leaving:
                rounds.end(session, round_, "succeeded", None, "No version holds its domains any more.")
            elif round_.stalls >= MAX_STALLS:
                endings.with_error(session, round_, _interrupted_too_often(round_))
            else:
                try:
                    return self._begin(session, round_)
                except WardroundError as refusal:
                    endings.with_error(session, round_, refusal)
        return None

    def _begin(self, session: Session, round_: RoundRow) -> Attempt:
        study = studies.get(session, round_.study)
        folder = versions.folder_of(self._models, study, round_.number)
        if round_.plan is None:
            round_.plan, round_.started_at = plans.make(session, study, round_).model_dump(mode="json"), now()
            leftovers.clear(folder)
        plan = plans.Plan.model_validate(round_.plan)
        if round_.kind == "rebuild":
            round_.domains = plans.ids_in(plan.history)
        for name in round_.domains if round_.kind != "withdrawal" else ():
            domains.require_not_revoked(session, study.name, name.partition("/")[0])
        nodes = sites.nodes(session, plan.sites)
        # Counted now, because a crash leaves no chance to. Getting further than before sets `stalls` back to 0.
        round_.attempts, round_.stalls = round_.attempts + 1, round_.stalls + 1
        round_.state, round_.progress = "running", []
        parent = None if plan.parent is None else versions.folder_of(self._models, study, plan.parent)
        return Attempt(round_.id, round_.number, round_.kind, round_.attempts, plan, nodes, parent, folder)

    def _settle_patiently(self, turn: Attempt, outcome: Outcome) -> None:
        while True:
            try:
                return self._settle(turn, outcome)
            except OperationalError as error:
                log.warning("%s cannot be recorded yet: %s", turn, error.orig, extra=turn.log_fields)
                if self._stopping.wait(_RETRY_S):
                    return None

    def _settle(self, turn: Attempt, outcome: Outcome) -> None:
        with self._database.writing() as session:
            round_ = session.get_one(RoundRow, turn.round_id)
            if not turn.is_latest(round_):
                log.info("%s has been planned anew, or taken up by another process.", turn, extra=turn.log_fields)
                return
            if round_.cancelled_by:
                rounds.end_cancelled(session, round_)
            elif isinstance(outcome, Manifest):
                endings.with_version(session, round_, turn.plan, outcome)
            elif self._stopping.is_set():
                # An orderly stop is no fault of the round, whatever error it caused on the way.
                round_.attempts, round_.stalls = round_.attempts - 1, max(round_.stalls - 1, 0)
            elif isinstance(outcome, Setback):
                round_.note, round_.progress, round_.stalls = outcome.note, [], max(round_.stalls - 1, 0)
            elif outcome is not None:
                endings.with_error(session, round_, outcome)
        ending = "will be attempted again" if round_.state == "running" else f"ended as {round_.state}"
        # A rejection's cause quotes sites' figures, which no purge could take out of a log.
        why = round_.error["cause"] if round_.error and round_.state != "rejected" else round_.note or ""
        log.info("%s %s. %s", turn, ending, why, extra=turn.log_fields)


def _interrupted_too_often(round_: RoundRow) -> RoundError:
    cause = (
        f"The round for {', '.join(round_.domains)} was interrupted {MAX_STALLS} times without getting any further, "
        "by a crash of the coordinator or of its SuperLink."
    )
    return RoundError("interrupted_too_often", cause, SEE_LOG)
