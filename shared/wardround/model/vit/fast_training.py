"""Trains with the frozen layers in 8-bit integers. Their rounding is small beside that of dropping patches."""

from typing import Any

import torch
from torch import Tensor, nn

from wardround.model.vit import int8
from wardround.model.vit.encoder import LAYERS, Encoder


class _Linear(nn.Module):
    def __init__(self, layer: nn.Linear, exact_forward: bool) -> None:
        super().__init__()
        self.layer = layer
        self.forwards = None if exact_forward else int8.Product(layer.weight.T, layer.bias)
        self.backwards = int8.Product(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return _Pass.apply(x, self)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: _Linear) -> Tensor:
        context.linear, layer = linear, linear.layer
        return linear.forwards(x) if linear.forwards else int8.in_floats(x, layer.weight).add_(layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.linear.backwards(gradient), None


def for_training(encoder: Encoder) -> Encoder:
    """An encoder that trains faster, or this one where integers would be no gain."""
    if not int8.pays_off(encoder):
        return encoder
    fast = encoder.sharing_weights()
    for index, block in enumerate(fast.blocks):
        for name in LAYERS:
            # Late in the network a few of fc2's inputs are so large that the others would round to nothing.
            exact_forward = name == "fc2" and index >= 2 * encoder.shape.depth // 3
            setattr(block, name, _Linear(getattr(block, name), exact_forward))
    return fast
