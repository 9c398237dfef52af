"""Matrix products in 8-bit integers, which an x86 processor does two to four times as fast as in floats."""

import torch
from torch import Tensor

from wardround.model.vit.encoder import ACTIVATIONS, Encoder

INPUT_LEVELS = 127
# Added to an input, so that cutting off its fraction rounds it and leaves a byte without a sign.
OFFSET = 128.5
_FAST_ON = ("AVX2", "AVX512")
# In a narrower network, rounding the inputs costs more than the product saves.
_MIN_WIDTH = 384
# The activations that the product can apply as it goes, by oneDNN's names for an operation and its algorithm.
_FUSED = {"gelu": ("gelu", "none"), "gelu_pytorch_tanh": ("gelu", "tanh")}


def is_supported() -> bool:
    return torch.backends.cpu.get_cpu_capability() in _FAST_ON


def pays_off(encoder: Encoder) -> bool:
    return encoder.device.type == "cpu" and is_supported() and encoder.shape.width >= _MIN_WIDTH


class Product:
    """x @ weight^T, with a scale for each row of `weight` [outputs, inputs]."""

    def __init__(self, weight: Tensor) -> None:
        self._scales = _scales(weight, _weight_levels()).flatten()
        levels = (weight / self._scales[:, None]).round_().to(torch.int8).contiguous()
        self._packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor) -> Tensor:
        """Each row of `x` gets a scale of its own, so a case's result does not depend on its batch."""
        scales = _scales(x, INPUT_LEVELS)
        return self.of_levels((x * scales.reciprocal()).add_(OFFSET)).mul_(scales)

    def of_levels(self, levels: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
        """For `levels` from 0 to 255, which hold the offset."""
        inputs = levels.to(torch.uint8).contiguous(), 1.0, int(OFFSET)
        weights = self._packed, self._scales, self._zeros, bias
        then, algorithm = _FUSED.get(activation or "", ("none", "none"))
        product = torch.ops.onednn.qlinear_pointwise(*inputs, *weights, 1.0, 0, torch.float32, then, [], algorithm)
        return ACTIVATIONS[activation](product) if activation and activation not in _FUSED else product


def in_floats(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight^T + bias, with no gradient. On AMD processors torch's usual library takes over twice as long."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _weight_levels() -> int:
    """Without VNNI a processor adds two products in 16 bits, which full 8-bit weights would overflow."""
    return 127 if torch.cpu.get_capabilities().get("avx512_vnni") else 63


def _scales(rows: Tensor, levels: int) -> Tensor:
    largest = torch.maximum(rows.amax(dim=-1, keepdim=True), -rows.amin(dim=-1, keepdim=True))
    return largest.clamp(min=1e-30) / levels
