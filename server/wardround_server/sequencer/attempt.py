"""One attempt at a stored round: runs its plan, stores its progress, and notices when it is no longer wanted."""

import errno
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy.exc import OperationalError

from wardround.errors import Cancelled, RoundError, WardroundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.evaluations import Evaluated
from wardround.protocol.replies import Failure, Progress, Reply
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import Task
from wardround.protocol.views import DomainProgress, Waiting
from wardround_server.flower.link import Link, LinkLost
from wardround_server.store import domains, sites
from wardround_server.store.database import Database
from wardround_server.store.plans import Plan
from wardround_server.store.tables import RoundRow, now

if TYPE_CHECKING:
    from wardround_server.rounds.roster import Sites

SEE_LOG = "Read the coordinator's log and check its free disk and memory, then start the round again."
# For a site to say what it has withdrawn, which it does as soon as it connects.
WORD_WAIT_S = 60
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSE_S = 0.25
_LINK_START_S = 120
_ACTIVITIES = {
    "summarise": "embedding",
    "project": "computing statistics",
    "calibrate": "calibrating",
    "train": "training",
    "teach": "training",
    "compare": "comparing with the published version",
    "cover": "sizing the label sets",
    "score": "scoring its test cases",
    "rank": "fitting thresholds",
    "evaluate": "evaluating its test cases",
}
_WAITS_FOR = {
    "offline": "to connect",
    "no_progress": "to make progress",
    "unconfirmed": "to say whether it has withdrawn anything",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setback:
    """The coordinator cannot store anything just now. The round waits for as long as that lasts."""

    note: str


@dataclass(frozen=True)
class CalledOff:
    """The attempt was no longer wanted, and its sites have been told to stop. The `untold` did not answer."""

    untold: list[str]


# None when the attempt was interrupted, and so says nothing about the round.
Outcome = Manifest | Evaluated | WardroundError | Setback | CalledOff | None


@dataclass(frozen=True)
class Attempt:
    """`number` is the round's, and `count` says which of its attempts this is."""

    round_id: int
    number: int
    kind: str
    count: int
    plan: Plan
    nodes: dict[str, str]
    parent: Path | None
    folder: Path

    def __str__(self) -> str:
        return f"Round {self.number} of {self.study}"

    @property
    def study(self) -> str:
        return self.plan.study.settings.name

    @property
    def log_fields(self) -> dict[str, object]:
        return {"study": self.study, "round": self.number}

    def is_latest(self, round_: RoundRow) -> bool:
        """Only the latest attempt may write to its round, however many processes believe that they run it."""
        return round_.state == "running" and round_.attempts == self.count

    def take(self, database: Database, link: Link, stopping: threading.Event) -> Outcome:
        log.info("%s starts.", self, extra=self.log_fields)
        try:
            _wait_for_link(link, stopping)
            return self._run_or_call_off(_Tracker(self, database, stopping), link)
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

    def _run_or_call_off(self, tracker: "_Tracker", link: Link) -> Manifest | Evaluated | CalledOff:
        """Every site is told, since one may still be working for an attempt from before a restart."""
        try:
            return self._run(tracker, link)
        except Cancelled:
            return CalledOff(link.call_off(self.study, self.nodes))

    def _run(self, tracker: "_Tracker", link: Link) -> Manifest | Evaluated:
        if tracker.is_unwanted():
            raise Cancelled
        if self.kind != "withdrawal":
            tracker.require_confirmed()
        with link.attempt(self.study, self.nodes, tracker) as reached:
            return self._compute(_TrackedSites(reached, tracker))

    def _compute(self, sites: "Sites") -> Manifest | Evaluated:
        from wardround_server import computing

        plan, number = self.plan, self.number
        if self.parent and self.kind == "evaluation":
            return computing.evaluate(plan.study, number, plan.evaluated, sites, self.parent)
        if self.parent and self.kind == "thresholds":
            return computing.with_thresholds(plan.study, number, plan.aims, sites, self.parent, self.folder)
        if self.kind == "rebuild" or plan.from_nothing:
            computing.rebuild(plan.study, number, plan.history, sites, self.folder)
        else:
            computing.run_round(plan.study, number, plan.arrivals, sites, self.parent, self.folder, plan.leaving)
        return computing.fit_again(plan.study, number, plan.aims, sites, self.folder)


class _Tracker:
    """Keeps the stored round up to date: what each domain is doing, whom it waits for, and how far it has come."""

    def __init__(self, attempt: Attempt, database: Database, stopping: threading.Event) -> None:
        self._attempt = attempt
        self._database = database
        self._stopping = stopping
        self._lock = threading.Lock()
        self._steps = 0
        self._done: dict[tuple[str, str], int] = {}
        self._asked: dict[str, DomainProgress] = {}
        self._shown: dict[str, DomainProgress] = {}

    def is_unwanted(self) -> bool:
        """Also when a site has been revoked or has a new key: the next attempt addresses the sites as they are."""
        attempt = self._attempt
        with self._database.reading() as session:
            round_ = session.get_one(RoundRow, attempt.round_id)
            is_over = bool(round_.cancelled_by) or not attempt.is_latest(round_)
            return is_over or sites.nodes(session, attempt.plan.sites) != attempt.nodes

    def begin_step(self, activities: dict[str, str]) -> None:
        """`activities` says, by domain, what each is asked to do."""
        with self._lock:
            self._asked = {
                domain: DomainProgress(domain=domain, activity=activity, done=0, total=0)
                for domain, activity in activities.items()
            }
            self._shown = dict(self._asked)
            self._store()

    def report(self, domain: DomainRef, progress: Progress) -> None:
        with self._lock:
            self._done[domain.id, progress.activity] = progress.done
            if 0 < progress.total <= progress.done:
                self._shown[domain.id] = self._asked[domain.id]
            else:
                self._shown[domain.id] = DomainProgress(domain=domain.id, **progress.model_dump(exclude={"step"}))
            self._store()

    def wait(self, domain: DomainRef, waiting: Waiting | None) -> None:
        if waiting:
            log.info(
                "%s: %s", self._attempt, _sentence(waiting), extra=self._attempt.log_fields | {"site": domain.site}
            )
        with self._lock:
            self._shown[domain.id] = self._shown[domain.id].model_copy(update={"waiting": waiting})
            self._store()

    def finish(self, domain: DomainRef) -> None:
        with self._lock:
            del self._shown[domain.id]
            if self._shown:
                self._store()

    def finish_step(self) -> None:
        with self._lock:
            self._steps += 1
            self._done = {}
            self._shown = {}
            self._store()

    def note_answers(self, tasks: Sequence[Task], replies: Sequence[Reply]) -> None:
        with suppress(OperationalError), self._database.writing() as session:
            for task, reply in zip(tasks, replies, strict=True):
                failure = reply.code if isinstance(reply, Failure) else None
                domains.note_answer(session, self._attempt.study, task.domain, failure)

    def require_confirmed(self) -> None:
        """A restored coordinator knows nothing of what a site has withdrawn since the backup, until the site says."""

        def unconfirmed() -> list[DomainRef]:
            with self._database.reading() as session:
                names = sites.unconfirmed(session)
            return [domain for domain in self._attempt.plan.domains if domain.site in names]

        silent = self._wait_for_word(unconfirmed)
        if silent:
            site = silent[0].site
            raise RoundError(
                "site_unconfirmed",
                f"The site {site} has not connected since the coordinator was restored, "
                "and may have withdrawn its data since the backup.",
                f"Ask it to start `wardround site run`. If it cannot, ask whether it has withdrawn, and run `wardround "
                f"study withdraw {self._attempt.study} {site}` or `wardround study confirm-site {site}`. "
                "Then start a new round.",
            )

    def require_still_offered(self, denied: list[DomainRef]) -> None:
        """No stand-in may speak for an earlier domain that its site says it does not offer.

        If the site has withdrawn it, it is about to say so, and the round then starts over without it. A site that has
        joined anew since the offer may merely have lost its state folder, and its domains stay.
        """
        attempt = self._attempt
        earlier = [domain for domain in denied if attempt.kind == "arrival" and domain not in attempt.plan.arrivals]
        with self._database.reading() as session:
            disowned = [domain for domain in earlier if not domains.predates_key(session, attempt.study, domain)]
        if self._wait_for_word(lambda: disowned):
            domain = disowned[0]
            raise RoundError(
                "domain_not_offered",
                f"The model holds {domain.id}, and its site says that it does not offer that domain.",
                f"If the site has withdrawn it, run `wardround study withdraw {attempt.study} {domain.id}`. If not, "
                "ask the site to run `wardround site add` and `wardround site approve` again. Then start a new round.",
            )

    def _wait_for_word(self, awaited: Callable[[], list[DomainRef]]) -> list[DomainRef]:
        """Waits until no domain is `awaited`, and returns those that still are when the time is up."""
        until = now() + timedelta(seconds=WORD_WAIT_S)
        shown: list[DomainRef] = []
        while True:
            silent = awaited()
            if silent != shown:
                shown = silent
                self.begin_step({domain.id: "waiting" for domain in silent})
                for domain in silent:
                    self.wait(domain, Waiting(site=domain.site, reason="unconfirmed", until=until))
            if not silent or now() > until:
                return silent
            if self._stopping.wait(_PAUSE_S):
                raise LinkLost("The coordinator is stopping.")
            if self.is_unwanted():
                raise Cancelled

    def _store(self) -> None:
        """Progress that cannot be stored is no reason to stop the sites' work."""
        waits = {item.waiting.site: item.waiting for item in self._shown.values() if item.waiting}
        reached = [self._steps, sum(self._done.values())]
        with suppress(OperationalError), self._database.writing() as session:
            round_ = session.get_one(RoundRow, self._attempt.round_id)
            if not self._attempt.is_latest(round_):
                return
            round_.progress = [item.model_dump(mode="json") for item in self._shown.values()]
            round_.note = " ".join(map(_sentence, waits.values())) or None
            if reached > max(round_.furthest, [0, 0]):
                round_.furthest = reached
                round_.stalls = 0


@dataclass(frozen=True)
class _TrackedSites:
    sites: "Sites"
    tracker: _Tracker

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        self.tracker.begin_step({task.domain.id: _ACTIVITIES.get(task.request.step, "computing") for task in tasks})
        replies = self.sites.ask(tasks)
        self.tracker.finish_step()
        self.tracker.note_answers(tasks, replies)
        denied = [task.domain for task, reply in zip(tasks, replies, strict=True) if _is_denial(reply)]
        if denied:
            self.tracker.require_still_offered(denied)
        return replies


def _is_denial(reply: Reply) -> bool:
    return isinstance(reply, Failure) and reply.code == "domain_not_offered"


def _sentence(waiting: Waiting) -> str:
    until = f"{waiting.until:%Y-%m-%d %H:%M:%S} UTC"
    return f"The round waits for the site {waiting.site} {_WAITS_FOR[waiting.reason]}, until {until}."


def _wait_for_link(link: Link, stopping: threading.Event) -> None:
    deadline = time.monotonic() + _LINK_START_S
    while not link.is_ready():
        if time.monotonic() > deadline:
            cause = f"The coordinator's Flower SuperLink did not start within {_LINK_START_S} seconds."
            raise RoundError("link_down", cause, SEE_LOG)
        if stopping.wait(_PAUSE_S):
            raise LinkLost("The coordinator is stopping.")
