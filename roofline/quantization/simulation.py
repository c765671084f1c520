"""The FP32 model with INT8 rounding that each run can switch on layer by layer, so that one session tries any plan."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from roofline.ir import DTYPE_CODES, Array
from roofline.layers.placement import Edge, Placement
from roofline.quantization.feeds import Feed
from roofline.quantization.runtime import Optimization, Session
from roofline.rewrite.convert import PAIR_OPSETS
from roofline.rewrite.editable import Editable, operands
from roofline.rewrite.float_types import FP32
from roofline.rewrite.opset import require_opset
from roofline.rewrite.qdq import channel_axis, scale_for, stored_weights, weight_scales
from roofline.rewrite.rounding import Means, compensated_weight
from roofline.terms import DType


class Simulation:
    def __init__(self, source: Editable, everything: Placement, means: Means) -> None:
        model = source.copy()
        self.dtype = everything.dtype
        require_opset(model, PAIR_OPSETS[self.dtype])
        weights = stored_weights(model, everything)
        zero = model.add_constant("simulation/zero", np.zeros((), _stored(self.dtype)))
        self.activations: list[Edge] = []
        self.weights: dict[Edge, tuple[Array, Array]] = {}  # as they are, and rounded
        for node in list(model.graph):
            for position, value in operands(node):
                edge = (node.name or "", position)
                if edge in weights:
                    weight = weights[edge].numpy()
                    moved = compensated_weight(node, means[edge[0]]).numpy() if edge[0] in means else weight
                    self.weights[edge] = weight, _rounded(moved, channel_axis(node), self.dtype)
                    node.replace_input_with(position, _add_input(model, _name(edge, "weight"), FP32, weight.shape))
                elif edge in everything.activations:
                    self.activations.append(edge)
                    node.replace_input_with(position, _add_switch(model, node, edge, value, zero))
        model.prune()
        self.session = Session(model, Optimization.NONE)

    def switches(self, placement: Placement, limits: Mapping[Edge, float]) -> Feed:
        feed = {_name(edge, "weight"): forms[edge in placement.weights] for edge, forms in self.weights.items()}
        for edge in self.activations:
            feed[_name(edge, "on")] = np.array(edge in placement.activations)
            feed[_name(edge, "scale")] = scale_for(limits.get(edge, 1.0), self.dtype)
        return feed


def _name(edge: Edge, part: str) -> str:
    return f"simulation/{edge[0]}/{edge[1]}/{part}"


def _rounded(weight: Array, axis: int, dtype: DType) -> Array:
    scales = weight_scales(weight, axis, dtype).reshape(-1, *[1] * (weight.ndim - 1 - axis))
    steps = np.rint(weight / scales) if dtype == DType.INT8 else (weight / scales).astype(_stored(dtype))
    return np.asarray(steps.astype(np.float32) * scales, np.float32)


def _stored(dtype: DType) -> np.dtype:
    return ir.DataType(DTYPE_CODES[dtype]).numpy()


def _add_input(model: Editable, name: str, dtype: ir.DataType, shape: tuple[int, ...] = ()) -> ir.Value:
    value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
    model.graph.inputs.append(value)
    return value


def _add_switch(model: Editable, reader: ir.Node, edge: Edge, value: ir.Value, zero: ir.Value) -> ir.Value:
    def add(op: str, *inputs: ir.Value) -> ir.Value:
        return model.insert_before(reader, op, inputs, model.new_value(_name(edge, op), None))

    scale = _add_input(model, _name(edge, "scale"), FP32)
    rounded = add("DequantizeLinear", add("QuantizeLinear", value, scale, zero), scale, zero)
    return add("Where", _add_input(model, _name(edge, "on"), ir.DataType.BOOL), rounded, value)
