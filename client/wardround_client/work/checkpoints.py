"""Runs a training to its end, and keeps its state on disk so that a crash costs only the last moments."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

import safetensors.torch
from torch import Tensor

from wardround.files import write_atomically
from wardround.protocol import wire
from wardround.protocol.replies import REPLY, Progress, Reply
from wardround_client.work.embeddings import OnProgress

_SHORTEST_INTERVAL_S = 1.0
_TIME_SHARE_FOR_SAVING = 0.005

log = logging.getLogger(__name__)


class Resumable(Protocol):
    steps: int
    done: int

    def step(self) -> None: ...
    def state(self) -> dict[str, Tensor]: ...
    def restore(self, state: Mapping[str, Tensor]) -> None: ...


T = TypeVar("T", bound=Resumable)


def train_once(path: Path, begin: Callable[[], T], reply: Callable[[T], Reply], on_progress: OnProgress) -> Reply:
    """The reply is kept at `path`, so a training that is asked for again is not repeated."""
    if not path.exists():
        training, checkpoint = begin(), path.with_suffix(".checkpoint")
        finish(training, checkpoint, on_progress)
        write_atomically(path, wire.encode(reply(training)))
        checkpoint.unlink(missing_ok=True)
    return wire.decode(path.read_bytes(), REPLY)


def finish(training: Resumable, checkpoint: Path, on_progress: OnProgress) -> None:
    if checkpoint.exists():
        training.restore(safetensors.torch.load_file(checkpoint))
        log.info("Training resumes at step %d of %d.", training.done, training.steps)
    due = time.monotonic() + _SHORTEST_INTERVAL_S
    while training.done < training.steps:
        on_progress(Progress(activity="training", done=training.done, total=training.steps))
        training.step()
        now = time.monotonic()
        if now > due:
            write_atomically(checkpoint, safetensors.torch.save(training.state()))
            due = now + max(_SHORTEST_INTERVAL_S, (time.monotonic() - now) / _TIME_SHARE_FOR_SAVING)
