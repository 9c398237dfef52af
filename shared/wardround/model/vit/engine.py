"""Writes ONNX graphs, and runs them with ONNX Runtime on torch's tensors."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

# ONNX Runtime reports to its maker, unless it finds this when it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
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


class Input(Value):
    """What a program is called with, in floats. Its shape may differ from call to call."""


@dataclass(eq=False)
class _Result(Value):
    operator: str
    operands: Sequence[Operand]
    attributes: dict[str, Any]


def apply(operator: str, *operands: Operand, **attributes: Any) -> Value:
    """The result of one of ONNX's operators."""
    return _Result(operator, operands, attributes)


class Program:
    """A graph from its `inputs` to its `outputs`, all in floats, ready to run. Any number of threads may call it."""

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Value]) -> None:
        writer = _Writer(inputs, outputs)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise wait busily, on the cores that torch needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Each program would otherwise keep the most memory that it has ever needed.
        options.enable_cpu_mem_arena = False
        # They are copied while the session is made. Inside the model, it would keep them a second time.
        weights = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in writer.weights.values()]
        options.add_external_initializers(list(writer.weights), weights)
        self._session = onnxruntime.InferenceSession(writer.model(), options, providers=["CPUExecutionProvider"])
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = (each.detach().contiguous().numpy() for each in inputs)
        outputs = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        return [torch.from_numpy(each) for each in outputs]


class _Writer:
    """Lists the operators and constants that some values are made of, each after those that it needs."""

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Value]) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._names: dict[Value, str] = {each: f"input {number}" for number, each in enumerate(inputs)}
        self._graph = GraphProto(name="program", input=map(_floats, self._names.values()))
        self._graph.output.extend([_floats(self._name(each)) for each in outputs])

    def model(self) -> bytes:
        return helper.make_model(self._graph, opset_imports=_OPSETS, ir_version=_IR_VERSION).SerializeToString()

    def _name(self, operand: Operand) -> str:
        if operand is None:
            return ""
        if not isinstance(operand, Value):
            return self._constant(torch.as_tensor(operand).contiguous().numpy())
        if isinstance(operand, _Result) and operand not in self._names:
            inputs = [self._name(each) for each in operand.operands]
            name = f"value {len(self._graph.node)}"
            self._graph.node.append(helper.make_node(operand.operator, inputs, [name], **operand.attributes))
            self._names[operand] = name
        return self._names[operand]

    def _constant(self, array: np.ndarray) -> str:
        """A matrix is only named in the graph, and goes into `weights`."""
        name = f"constant {len(self._graph.initializer)}"
        if array.ndim < 2:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = self._graph.initializer.add(name=name, data_type=kind, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        self.weights[name] = array
        return name


def _floats(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
