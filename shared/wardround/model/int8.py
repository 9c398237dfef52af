"""The frozen layers' matrix products in 8-bit integers, for training on a CPU.

Their rounding is small beside that of dropping patches. Statistics and predictions never use them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wardround.model.encoder import Encoder

_INPUT_LEVELS = 127
# Without VNNI a processor adds two products in 16 bits, which full 8-bit weights would overflow.
_WEIGHT_LEVELS = 63
_ZERO = 128
_FAST_ON = ("AVX2", "AVX512")
# In a narrower network, rounding the inputs costs more than the product saves.
_MIN_WIDTH = 384


class _Product:
    """x @ weight^T, with a scale for each row of `x` and of `weight` [outputs, inputs]."""

    def __init__(self, weight: Tensor) -> None:
        self._scales = _scales(weight, _WEIGHT_LEVELS).flatten()
        levels = (weight / self._scales[:, None]).round().to(torch.int8).contiguous()
        self._packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor) -> Tensor:
        scales = _scales(x, _INPUT_LEVELS)
        levels = torch.addcdiv(torch.tensor(_ZERO + 0.5), x, scales).to(torch.uint8).contiguous()
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, _ZERO, self._packed, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(scales)


def _scales(rows: Tensor, levels: int) -> Tensor:
    largest = torch.maximum(rows.amax(dim=-1, keepdim=True), -rows.amin(dim=-1, keepdim=True))
    return largest.clamp(min=1e-30) / levels


class _Linear(nn.Module):
    def __init__(self, layer: nn.Linear, exact_forward: bool) -> None:
        super().__init__()
        self.layer = layer
        self.forwards = None if exact_forward else _Product(layer.weight)
        self.backwards = _Product(layer.weight.T)

    def forward(self, x: Tensor) -> Tensor:
        return _Pass.apply(x, self)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: _Linear) -> Tensor:
        context.linear, layer = linear, linear.layer
        return linear.forwards(x).add_(layer.bias) if linear.forwards else F.linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.linear.backwards(gradient), None


def for_training(encoder: Encoder) -> Encoder:
    """An encoder that trains faster, or this one where integers would be no gain."""
    is_fast = encoder.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in _FAST_ON
    if not is_fast or encoder.shape.width < _MIN_WIDTH:
        return encoder
    fast = encoder.sharing_weights()
    for index, block in enumerate(fast.blocks):
        for name in ("qkv", "proj", "fc1", "fc2"):
            # Late in the network a few of fc2's inputs are so large that the others would round to nothing.
            exact_forward = name == "fc2" and index >= 2 * encoder.shape.depth // 3
            setattr(block, name, _Linear(getattr(block, name), exact_forward))
    return fast
