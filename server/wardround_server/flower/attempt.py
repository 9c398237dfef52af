"""One attempt at a round: asks sites over one Flower run, and decides when a site counts as offline."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress

from wardround.errors import Cancelled, MismatchError
from wardround.protocol import exchange, wire
from wardround.protocol.domains import DomainRef
from wardround.protocol.exchange import ANSWER, Answer, Order, Status
from wardround.protocol.replies import Failure, Progress, Reply
from wardround.protocol.tasks import Task
from wardround_server.flower.presence import Presence
from wardround_server.flower.superlink import MESSAGE_LIFE_S, LinkLost, Run

# How long a site that has taken part in this attempt may be silent. Its work goes on while its VPN is down.
GRACE_S = 30 * 60
# The site may first have to finish waiting on a poll.
_CANCEL_WAIT_S = 30
_LOOK_UP_S = 0.5

log = logging.getLogger(__name__)


class _Offline(Exception):
    pass


class Patience:
    """Whether a round goes on waiting for a node. Giving up fails the round, or changes its result."""

    def __init__(self, presence: Presence, enrolled: Callable[[], Collection[str]], round_began: float) -> None:
        self.presence, self._enrolled, self._round_began = presence, enrolled, round_began
        self.took_part: set[str] = set()

    def lasts_for(self, node: str) -> bool:
        if node not in self._enrolled():
            return False
        if node in self.took_part and not self.presence.has_left(node):
            return self.presence.silent_s(node) < GRACE_S
        return node in self.presence.awaited(self._round_began)


class Attempt:
    """The `Sites` of a round. Sites work at the same time, and the domains of one site in turn."""

    def __init__(
        self,
        run: Run,
        patience: Patience,
        nodes: Mapping[str, str],
        on_progress: Callable[[DomainRef, Progress], None],
        is_cancelled: Callable[[], bool],
        is_lost: Callable[[], bool],
    ) -> None:
        self._run, self._patience, self._presence, self._nodes = run, patience, patience.presence, nodes
        self._on_progress, self._is_cancelled, self._is_lost = on_progress, is_cancelled, is_lost
        self._missed: set[str] = set()
        self._reporting = threading.Lock()
        self._ending: Exception | None = None

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        self._look_up()
        turns = {task.domain.site: ThreadPoolExecutor(max_workers=1) for task in tasks}
        replies = [turns[task.domain.site].submit(self._perform, task) for task in tasks]
        try:
            while unfinished := [reply for reply in replies if not reply.done() or reply.exception()]:
                for reply in wait(unfinished, _LOOK_UP_S, FIRST_EXCEPTION).done:
                    reply.result()
                self._look_up()
        except BaseException as error:
            self._ending = Cancelled() if isinstance(error, Cancelled) else LinkLost()
            raise
        finally:
            for turn in turns.values():
                turn.shutdown(wait=False, cancel_futures=True)
            wait([reply for reply in replies if not reply.cancelled()])
        return [reply.result() for reply in replies]

    def _look_up(self) -> None:
        if self._is_lost():
            raise LinkLost("The SuperLink stopped.")
        if self._is_cancelled():
            raise Cancelled

    def _perform(self, task: Task) -> Reply:
        if not (node := self._nodes.get(task.domain.site)):
            return Failure(code="site_offline")
        encoded = wire.encode(task)
        try:
            return self._follow(node, task.domain, encoded)
        except _Offline:
            return Failure(code="site_offline")
        except MismatchError as error:
            return exchange.refusal(error)
        except Cancelled:
            self._cancel(node, exchange.task_id(encoded))
            raise

    def _follow(self, node: str, domain: DomainRef, encoded: bytes) -> Reply:
        polled = exchange.task_id(encoded)
        answer = self._exchange(node, "start", encoded)
        while isinstance(answer, Progress | Status):
            if isinstance(answer, Progress):
                with self._reporting:
                    self._on_progress(domain, answer)
            if isinstance(answer, Status) and answer.step == "unknown":
                answer = self._exchange(node, "start", encoded)
            else:
                answer = self._exchange(node, "poll", polled)
        return answer

    def _exchange(self, node: str, order: Order, content: bytes) -> Answer:
        """Sends a message until it is answered."""
        deadline = time.monotonic() + MESSAGE_LIFE_S
        while True:
            deadline = self._require_patience(node, deadline)
            if message_id := self._run.send(node, order, content):
                ticket = self._presence.announce_message(node)
                while not self._presence.wait_until_settled(node, ticket, _LOOK_UP_S):
                    deadline = self._require_patience(node, deadline)
                if (answer := self._run.receive(message_id)) is not None:
                    self._patience.took_part.add(node)
                    return wire.decode(answer, ANSWER)
            time.sleep(_LOOK_UP_S)

    def _require_patience(self, node: str, deadline: float) -> float:
        """The deadline is for a node that is online and does not answer, so it starts again after an absence."""
        if self._ending:
            raise self._ending
        if time.monotonic() > deadline or not self._patience.lasts_for(node):
            raise _Offline
        if node in self._presence.online():
            self._missed.discard(node)
            return deadline
        if node not in self._missed:
            self._missed.add(node)
            site = next(site for site, its_node in self._nodes.items() if its_node == node)
            log.info("The round is waiting for the site %s to connect.", site, extra={"site": site})
        return time.monotonic() + MESSAGE_LIFE_S

    def _cancel(self, node: str, task_id: bytes) -> None:
        """A site that misses this drops the task when another round needs the site."""
        with suppress(LinkLost):
            if node in self._presence.online() and self._run.send(node, "cancel", task_id):
                self._presence.wait_until_settled(node, self._presence.announce_message(node), _CANCEL_WAIT_S)
