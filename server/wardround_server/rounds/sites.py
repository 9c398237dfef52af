"""The one way that a round reaches the sites, in a simulation and over Flower alike."""

from collections.abc import Sequence
from typing import Protocol

from wardround.protocol.replies import Reply
from wardround.protocol.tasks import Task


class Sites(Protocol):
    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        """One reply for each task, in order. A site that fails or is offline gives a `Failure`."""
        ...
