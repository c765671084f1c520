"""Builds a weightless graph node by node, and keeps each tensor's shape."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from roofline.ir import Array, Shape

T = TypeVar("T")


class Value(NamedTuple):
    name: str
    shape: Shape


class Net:
    def __init__(self, seed: str, largest: int, *, usual: bool) -> None:
        """`largest` is about the most values in an activation. A `usual` graph has none of the rarer sizes."""
        self.name, self.largest, self.usual = seed, largest, usual
        self._random = random.Random(seed)
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []

    # Only `random()` gives the same numbers in every Python version.
    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def pick(self, options: Sequence[T], rare: Sequence[T] = ()) -> T:
        if self.usual:
            options = [option for option in options if option not in rare]
        return options[int(self._random.random() * len(options))]

    def between(self, low: float, high: float) -> float:
        """Each doubling is as likely."""
        return low * math.pow(high / low, self._random.random())

    def input(self, shape: Sequence[int], dtype: int = TensorProto.FLOAT) -> Value:
        self.inputs.append(helper.make_tensor_value_info(f"input{len(self.inputs)}", dtype, shape))
        return Value(self.inputs[-1].name, tuple(shape))

    def output(self, x: Value) -> None:
        self.outputs.append(helper.make_tensor_value_info(x.name, TensorProto.FLOAT, x.shape))

    def weight(self, *shape: int) -> Value:
        tensor = TensorProto(name=f"weight{len(self.weights)}", dims=shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="absent.data")
        self.weights.append(tensor)
        return Value(tensor.name, shape)

    def constant(self, values: Any, dtype: type = np.float32) -> Value:
        array: Array = np.array(values, dtype)
        self.weights.append(numpy_helper.from_array(array, f"constant{len(self.weights)}"))
        return Value(self.weights[-1].name, array.shape)

    def op(self, op: str, *inputs: Value, shape: Sequence[int] | None = None, **attrs: Any) -> Value:
        """With no `shape`, the result has its first input's."""
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [x.name for x in inputs], [f"{name}_out"], name, **attrs))
        return Value(f"{name}_out", inputs[0].shape if shape is None else tuple(shape))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, self.constant(shape, np.int64), shape=shape)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x, perm=order, shape=[x.shape[axis] for axis in order])

    def concat(self, xs: Sequence[Value], axis: int = 1) -> Value:
        shape = list(xs[0].shape)
        shape[axis] = sum(x.shape[axis] for x in xs)
        return self.op("Concat", *xs, axis=axis, shape=shape)

    def split(self, x: Value, parts: int, axis: int = 1) -> list[Value]:
        name, shape = f"Split_{len(self.nodes)}", list(x.shape)
        shape[axis] //= parts
        results = [Value(f"{name}_out{index}", tuple(shape)) for index in range(parts)]
        self.nodes.append(helper.make_node("Split", [x.name], [y.name for y in results], name, axis=axis))
        return results

    def activation(self, x: Value, kind: str | None) -> Value:
        """Written out as PyTorch's exporter does."""
        if kind == "SiLU":
            return self.op("Mul", x, self.op("Sigmoid", x))
        if kind == "Relu6":
            return self.op("Clip", x, self.constant(0), self.constant(6))
        if kind == "GELU":
            gate = self.op("Add", self.op("Erf", self.op("Div", x, self.constant(math.sqrt(2)))), self.constant(1))
            return self.op("Mul", self.op("Mul", x, gate), self.constant(0.5))
        return self.op(kind, x) if kind else x

    def linear(self, x: Value, outputs: int, *, bias: bool = True) -> Value:
        y = self.op("MatMul", x, self.weight(x.shape[-1], outputs), shape=(*x.shape[:-1], outputs))
        return self.op("Add", y, self.weight(outputs)) if bias else y

    def layer_norm(self, x: Value) -> Value:
        return self.op("LayerNormalization", x, self.weight(x.shape[-1]), self.weight(x.shape[-1]))

    def conv(self, x: Value, filters: int, size: int | Shape = 1, stride: int = 1, **attrs: Any) -> Value:
        """Odd windows are padded to keep the size."""
        batch, channels, *sides = x.shape
        window = (size,) * len(sides) if isinstance(size, int) else size
        spans = [(taps - 1) * step + 1 for taps, step in zip(window, attrs.get("dilations", [1] * len(sides)))]
        pads = [span // 2 if span % 2 else 0 for span in spans]
        positions = [(side + 2 * pad - span) // stride + 1 for side, pad, span in zip(sides, pads, spans)]
        weights = self.weight(filters, channels // attrs.get("group", 1), *window), self.weight(filters)
        attrs |= {"strides": [stride] * len(sides), "pads": pads * 2, "kernel_shape": window}
        return self.op("Conv", x, *weights, shape=(batch, filters, *positions), **attrs)

    def pool(self, x: Value, op: str, size: int, stride: int) -> Value:
        rank, pad = len(x.shape) - 2, size // 2 if size % 2 else 0
        shape = (*x.shape[:2], *((side + 2 * pad - size) // stride + 1 for side in x.shape[2:]))
        return self.op(op, x, kernel_shape=[size] * rank, strides=[stride] * rank, pads=[pad] * 2 * rank, shape=shape)

    def global_pool(self, x: Value) -> Value:
        return self.op("GlobalAveragePool", x, shape=(*x.shape[:2], *[1] * (len(x.shape) - 2)))

    def model(self) -> ModelProto:
        graph = helper.make_graph(self.nodes, self.name, self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
