"""Runs a training to its end, and keeps its state on disk so that a crash costs only the last moments."""

import logging
import time
from pathlib import Path

import safetensors.torch

from wardround.files import write_whole
from wardround.learning.training import Training
from wardround.protocol.replies import Progress
from wardround_client.embeddings import OnProgress

_SHORTEST_INTERVAL_S = 1.0
_TIME_SHARE_FOR_SAVING = 0.005

log = logging.getLogger(__name__)


def finish(training: Training, checkpoint: Path, on_progress: OnProgress) -> None:
    if checkpoint.exists():
        training.restore(safetensors.torch.load_file(checkpoint))
        log.info("Training resumes at step %d of %d.", training.done, training.steps)
    due = time.monotonic() + _SHORTEST_INTERVAL_S
    while training.done < training.steps:
        on_progress(Progress(activity="training", done=training.done, total=training.steps))
        training.step()
        if (now := time.monotonic()) > due:
            write_whole(checkpoint, safetensors.torch.save(training.state()))
            due = now + max(_SHORTEST_INTERVAL_S, (time.monotonic() - now) / _TIME_SHARE_FOR_SAVING)
