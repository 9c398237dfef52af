"""Lets many threads use one model. Cases that wait at the same moment pass through it together, in order."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

# Torch already spreads one pass over all cores, and would start as many threads again for each caller.
MODEL_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")


class Batcher:
    """`compute` takes up to `size` stacked cases to one result for each."""

    def __init__(self, compute: Callable[[Tensor], Tensor], size: int) -> None:
        self._compute, self._size = compute, size
        self._waiting: deque[tuple[Tensor, Future[Tensor]]] = deque()

    def __call__(self, case: Tensor) -> Tensor:
        result: Future[Tensor] = Future()
        self._waiting.append((case, result))
        MODEL_THREAD.submit(self._take_some)
        return result.result()

    def _take_some(self) -> None:
        if not (batch := [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]):
            return
        try:
            rows = self._compute(torch.stack([case for case, _ in batch]))
        except Exception as error:
            for _, result in batch:
                result.set_exception(error)
        else:
            for (_, result), row in zip(batch, rows, strict=True):
                result.set_result(row)
