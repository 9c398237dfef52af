"""How much work a process takes on, and how slowly a body may arrive. No caller can use up the room of the others."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from starlette.types import Message, Receive

from wardround_server.refusals import Stalled, Unavailable

Work = Literal["predictions", "enrolments", "sign-ons", "other requests"]

MAX_IN_PROGRESS: dict[Work, int] = {"predictions": 64, "enrolments": 16, "sign-ons": 16, "other requests": 128}
KEPT_PER_TOKEN = 4
MAX_SILENCE_S = 60
MAX_SILENCE_WITHOUT_TOKEN_S = 10
MIN_BYTES_PER_S = 4 << 10


class Places:
    """Requests in progress, by kind of work and by token. Only the event loop changes it, so it needs no lock.

    Once the usual places are taken, as many again are kept for tokens that hold only a few.
    """

    def __init__(self) -> None:
        self._held: defaultdict[Work, Counter[int | str | None]] = defaultdict(Counter)

    @contextmanager
    def taken(self, work: Work, token_id: int | str | None) -> Iterator[None]:
        held = self._held[work]
        self._require_room(work, may_use_kept=token_id is not None and held[token_id] < KEPT_PER_TOKEN)
        held[token_id] += 1
        try:
            yield
        finally:
            held[token_id] -= 1
            if not held[token_id]:
                del held[token_id]

    def require_room_for_a_token(self) -> None:
        """Refuses as a request would be refused whose token holds no place yet."""
        for work in MAX_IN_PROGRESS:
            self._require_room(work, may_use_kept=True)

    def _require_room(self, work: Work, may_use_kept: bool) -> None:
        in_progress = self._held[work].total()
        if in_progress >= MAX_IN_PROGRESS[work] * (2 if may_use_kept else 1):
            raise busy(f"{in_progress} {work}")


def busy(with_what: str) -> Unavailable:
    return Unavailable("busy", f"The coordinator is already working on {with_what}.", "Try again in a few seconds.")


def paced(receive: Receive, has_token: bool) -> Receive:
    """Refuses a body that stops, or that falls too far behind the minimum rate.

    Waiting for the caller uses patience up, and each byte gives a little back. The time that the coordinator itself
    takes between two reads does not count.
    """
    full_s = MAX_SILENCE_S if has_token else MAX_SILENCE_WITHOUT_TOKEN_S
    patience_s: float = full_s

    async def receive_in_time() -> Message:
        nonlocal patience_s
        began = time.monotonic()
        try:
            async with asyncio.timeout(patience_s):
                message = await receive()
        except TimeoutError:
            cause = f"The body stopped for {full_s} seconds, or kept coming at under {MIN_BYTES_PER_S >> 10} KiB/s."
            raise Stalled("body_stalled", cause, "Check the network, and send it again.") from None
        waited_s = time.monotonic() - began
        earned_s = len(message.get("body", b"")) / MIN_BYTES_PER_S
        patience_s = min(full_s, patience_s - waited_s + earned_s)
        return message

    return receive_in_time
