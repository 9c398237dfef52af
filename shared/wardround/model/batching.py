"""Lets many threads use one model. Cases that wait at the same moment pass through it together, in order."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Torch starts a thread for each core again for each thread that calls it, and with more than that it runs slower.
MODEL_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")


class Batcher(Generic[T]):
    """`compute` takes up to `size` stacked cases to one result for each."""

    def __init__(self, compute: Callable[[Tensor], Iterable[T]], size: int) -> None:
        self._compute, self._size = compute, size
        self._waiting: deque[tuple[Tensor, Future[T]]] = deque()

    def __call__(self, case: Tensor) -> T:
        result: Future[T] = Future()
        self._waiting.append((case, result))
        MODEL_THREAD.submit(self._take_some)
        return result.result()

    def _take_some(self) -> None:
        batch = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
        if not batch:
            return
        try:
            rows = self._compute(torch.stack([case for case, _ in batch]))
        except Exception as error:
            for _, result in batch:
                result.set_exception(error)
        else:
            for (_, result), row in zip(batch, rows, strict=True):
                result.set_result(row)
