"""What the gateway has seen of each node. It lets both ends wait for news, where Flower would poll."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# A live node is heard at least every 25 s, and one that lost its connection tries again within 20 s.
SILENCE_S = 45
# Enough for a cut of two minutes, with the node's time-outs, pause and restart after it.
RETURN_S = 240


class Presence:
    """Messages to a node are numbered by `ticket`. A node asks for the next one only when it has dealt with
    the last, so a pull that finds nothing shows that every earlier message was answered, or lost for good.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._listening_since = time.monotonic()
        self._heard_at: dict[str, float] = {}
        self._left_at: dict[str, float] = {}
        self._awaited_until: dict[str, float] = {}
        self._sent: Counter[str] = Counter()
        self._settled: Counter[str] = Counter()
        self._held: dict[Callable[[], object], str] = {}
        self.is_closed = False

    def listen_afresh(self) -> None:
        """Silence while the SuperLink was down says nothing about a node. The new one meets a node at its next call,
        so the pulls that are held end."""
        with self._changed:
            self._listening_since = time.monotonic()
            for wake in self._held:
                wake()

    def expect(self, nodes: Iterable[str], within_s: float) -> None:
        with self._changed:
            for node in nodes:
                self._awaited_until[node] = max(self._awaited_until.get(node, 0), time.monotonic() + within_s)

    def heard(self, node: str) -> None:
        with self._changed:
            self._heard_at[node] = time.monotonic()
            self._left_at.pop(node, None)
            self.expect([node], RETURN_S)

    def left(self, node: str) -> None:
        with self._changed:
            self._left_at[node] = time.monotonic()
            self._wake(node)

    def has_left(self, node: str) -> bool:
        return node in self._left_at

    def online(self) -> set[str]:
        with self._changed:
            recently = time.monotonic() - SILENCE_S
            return {node for node, heard_at in self._heard_at.items() if heard_at > recently} - set(self._left_at)

    def awaited(self, round_began: float) -> dict[str, float]:
        """The nodes that are online or may soon be, each with the seconds for which that holds.

        One that signed off before the round is not coming.
        """
        with self._changed:
            now = time.monotonic()
            gone = {node for node, left_at in self._left_at.items() if left_at < round_began}
            awaited = self._awaited_until.items()
            return {node: until - now for node, until in awaited if until > now and node not in gone}

    def silent_s(self, node: str) -> float:
        return time.monotonic() - max(self._heard_at.get(node, 0), self._listening_since)

    def ticket(self, node: str) -> int:
        return self._sent[node]

    def announce_message(self, node: str) -> int:
        with self._changed:
            self._sent[node] += 1
            self._wake(node)
            return self._sent[node]

    def _wake(self, node: str) -> None:
        for wake, waiting in self._held.items():
            if waiting == node:
                wake()

    def settle(self, node: str, ticket: int) -> None:
        with self._changed:
            self._settled[node] = max(self._settled[node], ticket)
            self._changed.notify_all()

    def wait_until_settled(self, node: str, ticket: int, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._settled[node] >= ticket, timeout_s)

    @contextmanager
    def holding(self, node: str, ticket: int, wake: Callable[[], object]) -> Iterator[None]:
        """Calls `wake`, from any thread, once there is a message after `ticket` or the coordinator closes."""
        with self._changed:
            self._held[wake] = node
            if self.is_closed or self._sent[node] > ticket:
                wake()
        try:
            yield
        finally:
            with self._changed:
                del self._held[wake]

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            for wake in self._held:
                wake()
