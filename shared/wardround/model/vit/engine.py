"""Writes ONNX graphs, and runs them with ONNX Runtime on torch's tensors."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

# ONNX Runtime reports to its maker, unless it finds this when it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

OPSET = 23
_OPSETS = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
_IR_VERSION = 11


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


@dataclass(eq=False)
class Input(Value):
    """What a program is called with. Its shape may differ from call to call."""

    kind: int = TensorProto.FLOAT


@dataclass(eq=False)
class _Result(Value):
    operator: str
    operands: Sequence[Operand]
    attributes: dict[str, Any]


def apply(operator: str, *operands: Operand, **attributes: Any) -> Value:
    """The result of one of ONNX's operators."""
    return _Result(operator, operands, attributes)


class Program:
    """A graph from its `inputs` to one `output` in floats, ready to run. Any number of threads may call it."""

    def __init__(self, inputs: Sequence[Input], output: Value) -> None:
        self._session = open_session(_Writer(inputs).model(output))
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> Tensor:
        arrays = (each.detach().contiguous().numpy() for each in inputs)
        (output,) = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        return torch.from_numpy(output)


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise wait busily, on the cores that torch needs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class _Writer:
    """Lists the operators and constants that a value is made of, each after those that it needs."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._names: dict[Value, str] = {each: f"input {number}" for number, each in enumerate(inputs)}
        self._inputs = [helper.make_tensor_value_info(self._names[each], each.kind, None) for each in inputs]
        self._nodes: list[NodeProto] = []
        self._model = helper.make_model(helper.make_graph([], "program", [], []), opset_imports=_OPSETS)

    def model(self, output: Value) -> bytes:
        graph = self._model.graph
        graph.output.append(helper.make_tensor_value_info(self._name(output), TensorProto.FLOAT, None))
        graph.input.extend(self._inputs)
        graph.node.extend(self._nodes)
        self._model.ir_version = _IR_VERSION
        return self._model.SerializeToString()

    def _name(self, operand: Operand) -> str:
        if operand is None:
            return ""
        if not isinstance(operand, Value):
            constants = self._model.graph.initializer
            constants.append(numpy_helper.from_array(torch.as_tensor(operand).numpy(), f"constant {len(constants)}"))
            return constants[-1].name
        if isinstance(operand, _Result) and operand not in self._names:
            inputs = [self._name(each) for each in operand.operands]
            self._names[operand] = name = f"value {len(self._nodes)}"
            self._nodes.append(helper.make_node(operand.operator, inputs, [name], **operand.attributes))
        return self._names[operand]
