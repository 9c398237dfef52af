"""Matrix products in 8-bit integers, which an x86 processor does two to four times as fast as in floats."""

from functools import cache

import torch
from onnx import TensorProto
from torch import Tensor

from wardround.model.vit.encoder import Encoder
from wardround.model.vit.engine import Input, Operand, Program, Value, apply

_INPUT_LEVELS = 127
# Inputs are bytes without a sign, and this one stands for 0.
_ZERO = torch.tensor(128, dtype=torch.uint8)
_FAST_ON = ("AVX2", "AVX512")
# In a narrower network, rounding the inputs costs more than the product saves.
_MIN_WIDTH = 384
_TINY = 1e-30


def is_supported() -> bool:
    return torch.backends.cpu.get_cpu_capability() in _FAST_ON


def pays_off(encoder: Encoder) -> bool:
    return encoder.device.type == "cpu" and is_supported() and encoder.shape.width >= _MIN_WIDTH


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` [inputs, outputs] as bytes, and the scale of each output."""
    scales = torch.maximum(weight.amax(dim=0), -weight.amin(dim=0)).clamp(min=_TINY) / _weight_levels()
    return (weight / scales).round_().to(torch.int8, memory_format=torch.contiguous_format), scales


def times(x: Value, levels: Operand, scales: Operand, bias: Operand, largest: float) -> Value:
    """x @ (levels * scales) + bias, for an `x` that may be clipped at `largest`."""
    step = largest / _INPUT_LEVELS
    rounded = apply("QuantizeLinear", x, step, _ZERO)
    return apply("MatMulIntegerToFloat", rounded, levels, step, scales, _ZERO, None, bias, domain="com.microsoft")


def times_by_row(x: Value, levels: Operand, scales: Operand, bias: Operand) -> Value:
    """As `times`. Each row of `x` gets a scale of its own, so a case's result does not depend on its batch."""
    largest = apply("Max", apply("ReduceMax", x, [-1]), apply("Neg", apply("ReduceMin", x, [-1])), _TINY)
    return times(x / largest, levels, scales, None, largest=1) * largest + bias


class Product:
    """x @ weight + bias, with no gradient. All products share one graph, so that each costs only its bytes."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._levels, self._scales = quantised(weight)
        self._bias = torch.zeros_like(self._scales) if bias is None else bias

    def __call__(self, x: Tensor) -> Tensor:
        return _integer_product()(x, self._levels, self._scales, self._bias)


def in_floats(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight^T, with no gradient. On AMD processors torch's usual library takes twice as long."""
    return _float_product()(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


@cache
def _integer_product() -> Program:
    inputs = Input(), Input(TensorProto.INT8), Input(), Input()
    return Program(inputs, times_by_row(*inputs))


@cache
def _float_product() -> Program:
    inputs = Input(), Input()
    return Program(inputs, apply("Gemm", *inputs, transB=1))


@cache
def _weight_levels() -> int:
    """Without VNNI a processor adds two products in 16 bits, which full 8-bit weights would overflow."""
    side = 64
    fullest = torch.full((side, side), 127, dtype=torch.int8)
    sums = _integer_product()(torch.ones(side, side), fullest, torch.ones(side), torch.zeros(side))
    return 127 if torch.allclose(sums, torch.tensor(127.0 * side)) else 63
