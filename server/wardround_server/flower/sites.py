"""A round's sites, asked over one Flower run. This decides when a site counts as offline, or as stuck."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Protocol

from wardround.errors import Cancelled, MismatchError
from wardround.protocol import exchange, wire
from wardround.protocol.domains import DomainRef
from wardround.protocol.exchange import ANSWER, Answer, Order, Status
from wardround.protocol.replies import Failure, FailureCode, Progress, Reply
from wardround.protocol.tasks import Task
from wardround.protocol.views import Waiting, WaitReason
from wardround_server.flower.presence import Presence
from wardround_server.flower.superlink import LinkLost, Run

# How long a site that has taken part in this attempt may be silent. Its work goes on while its VPN is down.
GRACE_S = 30 * 60
MAX_RESTARTS = 10
# Enough for a site to find a coordinator that has just restarted.
CANCEL_WAIT_S = 30
_QUIET_WORTH_SAYING_S = 60
_LOOK_UP_S = 0.5
_SAME_DEADLINE = timedelta(seconds=5)


class Watcher(Protocol):
    """Follows a round's tasks. It is called from many threads."""

    def report(self, domain: DomainRef, progress: Progress) -> None: ...
    def wait(self, domain: DomainRef, waiting: Waiting | None) -> None: ...
    def finish(self, domain: DomainRef) -> None: ...
    def is_unwanted(self) -> bool: ...


class _GivenUp(Exception):
    def __init__(self, code: FailureCode) -> None:
        self.code = code


class Patience:
    """How long a round goes on waiting for a node to connect. Giving up fails the round, or changes its result."""

    def __init__(self, presence: Presence, enrolled: Callable[[], Collection[str]], round_began: float) -> None:
        self.presence = presence
        self.took_part: set[str] = set()
        self._enrolled = enrolled
        self._round_began = round_began

    def left_s(self, node: str) -> float:
        if node not in self._enrolled():
            return 0
        if node in self.took_part and not self.presence.has_left(node):
            return max(0, GRACE_S - self.presence.silent_s(node))
        return self.presence.awaited(self._round_began).get(node, 0)


@dataclass
class _Errand:
    """One task at one node. `restarts` counts the site's restarts and absences since it last got `furthest`."""

    node: str
    domain: DomainRef
    moved_at: float = field(default_factory=time.monotonic)
    furthest: Counter[str] = field(default_factory=Counter)
    restarts: int = 0
    waiting: Waiting | None = None
    is_away: bool = False

    def advance(self, progress: Progress) -> None:
        self.moved_at = time.monotonic()
        # A private domain hides its counts.
        if progress.done > self.furthest[progress.activity] or not progress.total:
            self.furthest[progress.activity] = progress.done
            self.restarts = 0

    def restart(self) -> None:
        """A site that has come back gets its time anew, but not if it only ever crashes at the same place."""
        self.moved_at = time.monotonic()
        self.restarts += 1
        if self.restarts > MAX_RESTARTS:
            raise _GivenUp("site_stuck")


class FlowerSites:
    """The `Sites` of one attempt. Sites work at the same time, and the domains of one site in turn.

    `nodes` gives each site's node id. A connected site that shows no progress for `timeout_s` is stuck.
    """

    def __init__(
        self,
        run: Run,
        patience: Patience,
        nodes: Mapping[str, str],
        watcher: Watcher,
        timeout_s: float,
        is_lost: Callable[[], bool],
    ) -> None:
        self._run = run
        self._patience = patience
        self._presence = patience.presence
        self._nodes = nodes
        self._watcher = watcher
        self._timeout_s = timeout_s
        self._is_lost = is_lost
        self._is_over = threading.Event()

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        self._look_up()
        turns = {task.domain.site: ThreadPoolExecutor(max_workers=1) for task in tasks}
        replies = [turns[task.domain.site].submit(self._perform, task) for task in tasks]
        try:
            unfinished = set(replies)
            while unfinished:
                finished, unfinished = wait(unfinished, _LOOK_UP_S, FIRST_EXCEPTION)
                for reply in finished:
                    reply.result()
                self._look_up()
        except BaseException:
            self._is_over.set()
            raise
        finally:
            for turn in turns.values():
                turn.shutdown(cancel_futures=True)
        return [reply.result() for reply in replies]

    def _look_up(self) -> None:
        if self._is_lost():
            raise LinkLost("The SuperLink stopped.")
        if self._watcher.is_unwanted():
            raise Cancelled

    def _perform(self, task: Task) -> Reply:
        reply = self._reply_to(task)
        self._watcher.finish(task.domain)
        return reply

    def _reply_to(self, task: Task) -> Reply:
        node = self._nodes.get(task.domain.site)
        if not node:
            return Failure(code="site_offline")
        try:
            return self._follow(_Errand(node, task.domain), wire.encode(task))
        except _GivenUp as given_up:
            # The site ends the task by itself once nobody asks about it.
            return Failure(code=given_up.code)
        except MismatchError as error:
            return exchange.refusal(error)

    def _follow(self, errand: _Errand, encoded: bytes) -> Reply:
        task_id = exchange.task_id(encoded)
        answer = self._exchange(errand, "start", encoded)
        while isinstance(answer, Progress | Status):
            if isinstance(answer, Progress):
                errand.advance(answer)
                self._watcher.report(errand.domain, answer)
            if answer.step == "unknown":
                errand.restart()
                answer = self._exchange(errand, "start", encoded)
            else:
                answer = self._exchange(errand, "poll", task_id)
        return answer

    def _exchange(self, errand: _Errand, order: Order, content: bytes) -> Answer:
        """Sends a message until it is answered."""
        while True:
            answer = _deliver(self._run, self._presence, errand.node, order, content, lambda: self._check(errand))
            if answer is not None:
                self._patience.took_part.add(errand.node)
                return wire.decode(answer, ANSWER)

    def _check(self, errand: _Errand) -> None:
        """Raises once there is no point in waiting any longer."""
        if self._is_over.is_set():
            raise Cancelled
        patience_s = self._patience.left_s(errand.node)
        if not patience_s:
            raise _GivenUp("site_offline")
        if errand.node not in self._presence.online():
            errand.is_away = True
            self._say_waiting(errand, "offline", patience_s)
            return
        if errand.is_away:
            errand.is_away = False
            errand.restart()
        quiet_s = time.monotonic() - errand.moved_at
        if quiet_s > self._timeout_s:
            raise _GivenUp("site_stuck")
        if quiet_s > min(_QUIET_WORTH_SAYING_S, self._timeout_s / 4):
            self._say_waiting(errand, "no_progress", self._timeout_s - quiet_s)
        elif errand.waiting:
            errand.waiting = None
            self._watcher.wait(errand.domain, None)

    def _say_waiting(self, errand: _Errand, reason: WaitReason, seconds: float) -> None:
        until = datetime.now(UTC) + timedelta(seconds=seconds)
        said = errand.waiting
        if said is None or said.reason != reason or abs(said.until - until) > _SAME_DEADLINE:
            errand.waiting = Waiting(site=errand.domain.site, reason=reason, until=until)
            self._watcher.wait(errand.domain, errand.waiting)


def cancel_at(run: Run, presence: Presence, node: str, study: str) -> bool:
    """Tells a node to end all its work for the study, and says whether it has answered."""
    deadline = time.monotonic() + CANCEL_WAIT_S

    def check() -> None:
        if time.monotonic() > deadline or presence.is_closed:
            raise _GivenUp("site_offline")

    try:
        while _deliver(run, presence, node, "cancel", study.encode(), check) is None:
            pass
    except (_GivenUp, LinkLost, MismatchError):
        return False
    return True


def _deliver(
    run: Run, presence: Presence, node: str, order: Order, content: bytes, check: Callable[[], None]
) -> bytes | None:
    """The answer to one message, or None if either was lost. `check` ends the wait by raising."""
    check()
    message_id = run.send(node, order, content)
    answer = None
    if message_id:
        ticket = presence.announce_message(node)
        while not presence.wait_until_settled(node, ticket, _LOOK_UP_S):
            check()
        answer = run.receive(message_id)
    if answer is None:
        time.sleep(_LOOK_UP_S)
    return answer
