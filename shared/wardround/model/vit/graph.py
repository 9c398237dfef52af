"""A computation as a graph of ONNX's operators, which is written like arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Value:
    """A tensor in a graph."""

    def __add__(self, other: "Operand") -> "Value":
        return apply("Add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return apply("Sub", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return apply("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return apply("Div", self, other)

    def __matmul__(self, other: "Operand") -> "Value":
        return apply("MatMul", self, other)


# All but a Value are constants. None leaves an optional input out.
Operand = Value | Tensor | float | list[int] | None


class Input(Value):
    """What a program is called with, in floats. Its shape may differ from call to call."""


@dataclass(eq=False)
class Result(Value):
    """What an operator makes of its operands."""

    operator: str
    operands: Sequence[Operand]
    attributes: dict[str, Any]


def apply(operator: str, *operands: Operand, **attributes: Any) -> Value:
    """The result of one of ONNX's operators."""
    return Result(operator, operands, attributes)
