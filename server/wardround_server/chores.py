"""Work that a process repeats in the background for as long as it serves."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOP_WAIT_S = 2

log = logging.getLogger(__name__)


@contextmanager
def repeating(what: str, action: Callable[[], object], every_s: float) -> Iterator[None]:
    """Calls `action` at once, and then again and again. A failure that lasts is logged once, as "Cannot `what`"."""
    over = threading.Event()

    def repeat() -> None:
        last_failure = None
        while not over.is_set():
            try:
                action()
                last_failure = None
            except Exception as error:
                failure = (type(error), getattr(error, "code", None))
                if failure != last_failure:
                    log.error("Cannot %s: %s", what, error)
                last_failure = failure
            over.wait(every_s)

    thread = threading.Thread(target=repeat, name=what, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(_STOP_WAIT_S)
