"""Works on several cases at once, and gives every case a result, in order, even when it is stopped."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager

from wardround.errors import InputError, WardroundError
from wardround_cli.prediction.results import NOT_TRIED, Result
from wardround_cli.prediction.sources import Case

MAX_FAILURES_IN_A_ROW = 5
GRACE_S = 5.0
_POLL_S = 0.1


class Batch:
    """`stopped` says why it did not try every case, and `signal` is the one that ended it."""

    def __init__(self, work: Callable[[Case], Result], jobs: int) -> None:
        self.stopped: str | None = None
        self.signal: int | None = None
        self._work, self._jobs = work, jobs
        self._failures = 0
        self._deadline = math.inf

    def results(self, cases: Sequence[Case]) -> Generator[Result]:
        pending = deque((case, Future[Result]()) for case in cases)
        queue = pending.copy()
        for _ in range(min(self._jobs, len(cases))):
            # An executor's threads would keep the command from ending while a dead connection times out.
            threading.Thread(target=self._serve, args=[queue], daemon=True).start()
        try:
            while pending:
                case, future = pending.popleft()
                while not future.done() and time.monotonic() < self._deadline:
                    wait([future], _POLL_S)
                yield future.result() if future.done() else self._not_tried(case)
        finally:
            queue.clear()

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Within it Ctrl-C cuts no row short. The cases under way get a few seconds, which a second Ctrl-C ends."""

        def interrupt(number: int, _: object) -> None:
            self._deadline = time.monotonic() + (0 if self.signal else GRACE_S)
            self.stopped, self.signal = "The run was interrupted.", number

        # One that is ignored, as under nohup, stays so.
        numbers = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
        before = {each: signal.signal(each, interrupt) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _serve(self, queue: deque[tuple[Case, Future[Result]]]) -> None:
        while True:
            try:
                case, future = queue.popleft()
            except IndexError:
                return
            try:
                future.set_result(self._not_tried(case) if self.stopped else self._counted(self._work(case)))
            except BaseException as error:
                future.set_exception(error)

    def _counted(self, result: Result) -> Result:
        """When the coordinator or the PACS is gone, a thousand cases need not each wait to find that out."""
        if result.error is None:
            self._failures = 0
        elif not isinstance(result.error, InputError):
            self._failures += 1
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            self.stopped = self.stopped or f"The run stopped after {MAX_FAILURES_IN_A_ROW} failures in a row."
        return result

    def _not_tried(self, case: Case) -> Result:
        return Result(
            case, error=WardroundError(NOT_TRIED, str(self.stopped), "Run it again, with --resume for a CSV.")
        )
