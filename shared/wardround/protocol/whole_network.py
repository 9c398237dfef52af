"""DRDN's weights, as they travel and as a model version stores them."""

import hashlib

from wardround.protocol import wire
from wardround.protocol.base import Frozen
from wardround.protocol.wire import Array


class WholeNetwork(Frozen):
    """`backbone` is flat, `tokens` is [tasks, layers, width], and `heads` is [classes, inputs * width].

    `classes` holds the label id of each row of `heads`, and `task_sizes` [tasks] how many rows each task has.
    """

    backbone: Array
    tokens: Array
    heads: Array
    classes: Array
    task_sizes: Array

    @property
    def digest(self) -> str:
        return hashlib.sha256(wire.encode(self)).hexdigest()
