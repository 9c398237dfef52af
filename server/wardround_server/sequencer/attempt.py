"""One attempt at a stored round: runs its plan, stores its progress, and notices when it is no longer wanted."""

import errno
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.exc import OperationalError

from wardround.errors import Cancelled, RoundError, WardroundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Progress, Reply
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import Task
from wardround_server.flower.link import Link, LinkLost
from wardround_server.rounds.sites import Sites
from wardround_server.store import sites
from wardround_server.store.database import Database
from wardround_server.store.plans import Plan
from wardround_server.store.tables import RoundRow

SEE_LOG = "Read the coordinator's log and check its free disk and memory, then start the round again."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSE_S = 0.25
_LINK_START_S = 120

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setback:
    """The coordinator cannot store anything just now. The round waits for as long as that lasts."""

    note: str


# None when the attempt was interrupted, and so says nothing about the round.
Outcome = Manifest | WardroundError | Setback | None


@dataclass(frozen=True)
class Attempt:
    round_id: int
    number: int
    kind: str
    attempt: int
    plan: Plan
    nodes: dict[str, str]
    parent: Path | None
    folder: Path

    def __str__(self) -> str:
        return f"Round {self.number} of {self.plan.study.settings.name}"

    @property
    def log_fields(self) -> dict[str, object]:
        return {"study": self.plan.study.settings.name, "round": self.number}

    def is_latest(self, round_: RoundRow) -> bool:
        """Only the latest attempt may write to its round, however many processes believe that they run it."""
        return round_.state == "running" and round_.attempts == self.attempt

    def take(self, database: Database, link: Link, stopping: threading.Event) -> Outcome:
        log.info("%s starts.", self, extra=self.log_fields)
        try:
            return self._run(_Tracker(self, database), link, stopping)
        except Cancelled:
            return None
        except LinkLost:
            if not stopping.wait(_PAUSE_S):
                log.warning("%s lost its link to the sites.", self, extra=self.log_fields)
            return None
        except WardroundError as error:
            return error
        except OperationalError:
            return Setback("The coordinator's database did not answer. The round goes on when it does.")
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                return Setback("The coordinator's disk is full. The round goes on once its operator has made room.")
            log.exception("%s hit an unexpected error.", self, extra=self.log_fields)
            cause = f"The coordinator hit an unexpected error ({type(error).__name__})."
            return RoundError("coordinator_error", cause, SEE_LOG)

    def _run(self, tracker: "_Tracker", link: Link, stopping: threading.Event) -> Manifest:
        from wardround_server.computing import rebuild, run_round

        _wait_for_link(link, lambda: stopping.wait(_PAUSE_S) or tracker.is_unwanted())
        with link.attempt(self.nodes, tracker.report, tracker.is_unwanted) as reached:
            plan, counted = self.plan, _Counted(reached, tracker)
            if self.kind == "rebuild" or plan.from_nothing:
                return rebuild(plan.study, self.number, plan.history, counted, self.folder)
            return run_round(plan.study, self.number, plan.arrivals, counted, self.parent, self.folder, plan.leaving)


class _Tracker:
    """How far an attempt has come: the steps answered, and then the work done on the next."""

    def __init__(self, turn: Attempt, database: Database) -> None:
        self._turn, self._database = turn, database
        self._steps = 0
        self._done: dict[tuple[str, str], int] = {}

    def is_unwanted(self) -> bool:
        """Also when a site has been revoked or has a new key: the next attempt addresses the sites as they are."""
        with self._database.reading() as session:
            round_ = session.get_one(RoundRow, self._turn.round_id)
            is_over = bool(round_.cancelled_by) or not self._turn.is_latest(round_)
            return is_over or sites.nodes(session, self._turn.plan.sites) != self._turn.nodes

    def report(self, domain: DomainRef, progress: Progress) -> None:
        self._done[domain.id, progress.activity] = progress.done
        self._store({"domain": domain.id, **progress.model_dump(exclude={"step"})})

    def finish_step(self) -> None:
        self._steps, self._done = self._steps + 1, {}
        self._store()

    def _store(self, *items: dict[str, object]) -> None:
        """Progress that cannot be stored is no reason to stop the sites' work."""
        with suppress(OperationalError), self._database.writing() as session:
            if not self._turn.is_latest(round_ := session.get_one(RoundRow, self._turn.round_id)):
                return
            round_.progress = list({item["domain"]: item for item in (*round_.progress, *items)}.values())
            round_.note = None
            if (reached := [self._steps, sum(self._done.values())]) > round_.furthest:
                round_.furthest, round_.stalls = reached, 0


@dataclass(frozen=True)
class _Counted:
    sites: Sites
    tracker: _Tracker

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        replies = self.sites.ask(tasks)
        self.tracker.finish_step()
        return replies


def _wait_for_link(link: Link, gives_up: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _LINK_START_S
    while not link.is_ready():
        if time.monotonic() > deadline:
            cause = f"The coordinator's Flower SuperLink did not start within {_LINK_START_S} seconds."
            raise RoundError("link_down", cause, SEE_LOG)
        if gives_up():
            raise Cancelled
