"""Runs the stored rounds one at a time, in order. The database is the truth, so a restart loses nothing."""

import logging
import shutil
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wardround.errors import Cancelled, RoundError, WardroundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Progress
from wardround.protocol.results import Manifest
from wardround_server.flower.link import Link, LinkLost
from wardround_server.predictors import Predictors
from wardround_server.store import rounds, sites, studies, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import RoundRow

MAX_ATTEMPTS = 5
_PAUSE_S = 0.25
_IDLE_S = 5
_LINK_START_S = 120
_STOP_S = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Attempt:
    round_id: int
    number: int
    plan: rounds.Plan
    nodes: dict[str, str]
    parent: Path | None
    folder: Path

    def __str__(self) -> str:
        return f"Round {self.number} of {self.plan.study.settings.name}"


class RoundQueue:
    def __init__(self, database: Database, link: Link, models: Path, predictors: Predictors) -> None:
        self._database = database
        self._link = link
        self._models = models
        self._predictors = predictors
        self._changed = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="rounds", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._changed.set()

    def stop(self) -> None:
        """Returns at once. A running round is taken up again at the next start."""
        self._stopping.set()
        self.wake()

    def join(self) -> None:
        self._thread.join(_STOP_S)

    def _work(self) -> None:
        while not self._stopping.is_set():
            try:
                if attempt := self._begin_next():
                    self._settle(attempt, self._outcome(attempt))
                    continue
            except Exception:
                log.exception("The queue cannot use the database, and will try again.")
            self._changed.wait(_IDLE_S)
            self._changed.clear()

    def _begin_next(self) -> _Attempt | None:
        with self._database.writing() as session:
            while round_ := rounds.first_open(session):
                if round_.cancelled_by:
                    rounds.end_cancelled(session, round_)
                elif round_.attempts >= MAX_ATTEMPTS:
                    rounds.end(session, round_, "failed", _interrupted_too_often())
                else:
                    break
            if round_ is None:
                return None
            plan, study = rounds.begin_attempt(session, round_), studies.get(session, round_.study)
            return _Attempt(
                round_id=round_.id,
                number=round_.number,
                plan=plan,
                nodes={site.name: site.node_id for site in sites.every(session) if site.node_id},
                parent=None if plan.parent is None else versions.folder_of(self._models, study, plan.parent),
                folder=versions.folder_of(self._models, study, round_.number),
            )

    def _outcome(self, attempt: _Attempt) -> Manifest | WardroundError | None:
        """None when the attempt was interrupted, and so says nothing about the round."""
        log.info("%s starts.", attempt)
        try:
            return self._run(attempt)
        except Cancelled:
            return None
        except LinkLost:
            if not self._stopping.wait(_PAUSE_S):
                log.warning("%s lost its link to the sites.", attempt)
            return None
        except WardroundError as error:
            return error
        except Exception as error:
            log.exception("%s hit an unexpected error.", attempt)
            return RoundError(
                "coordinator_error",
                f"The coordinator hit an unexpected error ({type(error).__name__}).",
                "Read the coordinator's log and check its free disk and memory, then start the round again.",
            )

    def _run(self, attempt: _Attempt) -> Manifest:
        from wardround_server.computing import run_round

        plan = attempt.plan
        for domain in plan.arrivals:
            if domain.site not in attempt.nodes:
                raise _revoked(domain.site)
        self._wait_for_link(attempt)
        on_progress, is_cancelled = partial(self._report, attempt), partial(self._is_cancelled, attempt)
        with self._link.attempt(attempt.nodes, on_progress, is_cancelled) as reached:
            return run_round(plan.study, attempt.number, plan.arrivals, reached, attempt.parent, attempt.folder)

    def _wait_for_link(self, attempt: _Attempt) -> None:
        deadline = time.monotonic() + _LINK_START_S
        while not self._link.is_ready():
            if time.monotonic() > deadline:
                raise RoundError(
                    "link_down",
                    f"The coordinator's Flower SuperLink did not start within {_LINK_START_S} seconds.",
                    "Read the coordinator's log and restart it, then start the round again.",
                )
            if self._stopping.wait(_PAUSE_S) or self._is_cancelled(attempt):
                raise Cancelled

    def _report(self, attempt: _Attempt, domain: DomainRef, progress: Progress) -> None:
        item = {"domain": domain.id, **progress.model_dump(exclude={"step"})}
        with self._database.writing() as session:
            round_ = session.get_one(RoundRow, attempt.round_id)
            round_.progress = list({old["domain"]: old for old in (*round_.progress, item)}.values())

    def _is_cancelled(self, attempt: _Attempt) -> bool:
        with self._database.reading() as session:
            return bool(session.get_one(RoundRow, attempt.round_id).cancelled_by)

    def _settle(self, attempt: _Attempt, outcome: Manifest | WardroundError | None) -> None:
        with self._database.writing() as session:
            round_ = session.get_one(RoundRow, attempt.round_id)
            if round_.cancelled_by:
                rounds.end_cancelled(session, round_)
            elif isinstance(outcome, Manifest):
                rounds.end_with_version(session, round_, outcome)
            elif self._stopping.is_set():
                # An orderly stop is no fault of the round, whatever error it caused on the way.
                round_.attempts -= 1
            elif outcome is not None:
                rounds.end(session, round_, "failed", outcome)
        if round_.state == "succeeded":
            self._predictors.load_ahead(attempt.folder)
        elif round_.state in ("cancelled", "failed"):
            shutil.rmtree(attempt.folder, ignore_errors=True)
        ending = "will be attempted again" if round_.state == "running" else f"ended as {round_.state}"
        log.info("%s %s. %s", attempt, ending, round_.error["cause"] if round_.error else "")


def _revoked(site: str) -> RoundError:
    return RoundError(
        "site_revoked",
        f"The site {site} cannot take part, because its token was revoked.",
        f"Send it a new invitation (`wardround invite {site}`), then start the round again.",
    )


def _interrupted_too_often() -> RoundError:
    return RoundError(
        "interrupted_too_often",
        f"The round was interrupted {MAX_ATTEMPTS} times, by a crash of the coordinator or of its SuperLink.",
        "Read the coordinator's log and check its free disk and memory, then start the round again.",
    )
