"""The garbage collector's settings, for a process that is wardround's own."""

import atexit
import gc

_NEW_OBJECTS_PER_COLLECTION = 10_000


def collect_garbage_seldom() -> None:
    """Imports make several hundred thousand lasting objects. By default they are searched over and over, in vain."""
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    # The system takes all memory back, so the last search can go too.
    atexit.register(gc.freeze)
