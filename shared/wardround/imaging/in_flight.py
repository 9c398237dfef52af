"""Bounds what one process reads at once: a case for each core, and only so many voxels in all.

A small file can decode to gigabytes, so a reader asks for room as soon as a header has told it the size.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from wardround.errors import ImageError
from wardround.imaging.limits import MAX_VOXELS

# A float, and the copy that resampling or an upload makes of it.
BYTES_PER_VOXEL = 8
# The rest is for the model, and for the one case that may pass the budget.
MEMORY_SHARE = 0.25
CONTROL_GROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has less of their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shares = [*_group_limits("", "cpu.max"), *_group_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in shares)])


def usable_memory_bytes() -> int:
    """The machine's memory, or less if this process's container or service has less."""
    limits = [*_group_limits("", "memory.max"), *_group_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _group_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for this process's control group and each above it that sets them.

    The `controller` is empty in version 2 of Linux's control groups.
    """
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controller in controllers.split(",") else ():
                with suppress(OSError):
                    words = " ".join((CONTROL_GROUPS / controller / group / file).read_text() for file in files).split()
                    if all(word.isdecimal() for word in words):  # No limit is "max" or -1.
                        yield [int(word) for word in words]


class Room:
    """Room for `cores` cases that hold `voxels` between them. Cases get it in the order in which they ask.

    When all that hold voxels wait for more, or a case needs more than there is, one case at a time passes the budget.
    """

    def __init__(self, cores: int, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes
        self.voxels = min(MAX_VOXELS, int(MEMORY_SHARE * memory_bytes / BYTES_PER_VOXEL))
        self._cores = threading.Semaphore(cores)
        self._changed = threading.Condition()
        # A case goes by the id of the thread that reads it.
        self._held: dict[int, int] = {}
        self._waiting: deque[int] = deque()
        self._over_budget: int | None = None

    @contextmanager
    def for_case(self) -> Iterator[None]:
        """What this thread reserves within the block is free again after it."""
        case = threading.get_ident()
        with self._cores:
            try:
                with self._changed:
                    self._held[case] = 0
                yield
            finally:
                with self._changed:
                    del self._held[case]
                    if self._over_budget == case:
                        self._over_budget = None
                    self._changed.notify_all()

    def reserve(self, name: str, voxels: int) -> None:
        """Waits until there is room for `voxels` of the file `name`. Outside `for_case` it never waits."""
        case = threading.get_ident()
        with self._changed:
            self._require_memory(name, self._held.get(case, 0) + voxels)
            if case not in self._held:
                return
            self._waiting.append(case)
            try:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._may_take(case, voxels))
                self._held[case] += voxels
                if sum(self._held.values()) > self.voxels:
                    self._over_budget = case
            finally:
                self._waiting.remove(case)
                self._changed.notify_all()

    def _may_take(self, case: int, voxels: int) -> bool:
        if self._over_budget is not None:
            return case == self._over_budget
        is_stuck = all(holder in self._waiting for holder, held in self._held.items() if held)
        return case == self._waiting[0] and (is_stuck or sum(self._held.values()) + voxels <= self.voxels)

    def _require_memory(self, name: str, voxels: int) -> None:
        if voxels * BYTES_PER_VOXEL > self.memory_bytes:
            raise ImageError(
                "image_too_large",
                f"{name} needs about {voxels * BYTES_PER_VOXEL >> 20:,} MiB of memory, "
                f"and this machine or container has {self.memory_bytes >> 20:,}.",
                "Crop it to the region of interest, or give wardround more memory.",
            )


ROOM = Room(usable_cores(), usable_memory_bytes())
