"""Gives a Relu's result all 256 of INT8's steps, where a symmetric scale leaves it 128.

The bias before the Relu is lowered by 128 steps, so that its zero falls on -128. QuantizeLinear saturates there, which
does the Relu's work, so that node goes. The layers that read the tensor add the shift back through their own biases.
That is exact, unless a reader pads with zeros, which would then stand for 128 steps: such a tensor is left alone.
So is one that a MaxPool reads. TensorRT 8.6 fuses the two with the convolution, and with no Relu that kernel takes
twice as long on an H100.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from roofline.ir import Array
from roofline.layers.placement import Edge, Placement
from roofline.opspec import Trait
from roofline.rewrite.editable import Editable, has, name_of, operand, operands, shape_of, stored_operand
from roofline.rewrite.qdq import channel_axis, scale_for
from roofline.rewrite.rounding import has_own_weight, nearest
from roofline.terms import DType

STEP_SHARE = 127 / 255  # of the step that the same range has with no shift


class _Bias(NamedTuple):
    """An input that is added to a node's result. It may be absent."""

    node: ir.Node
    position: int


@dataclass
class Shift:
    relu: ir.Node
    lowered: _Bias
    edges: list[Edge] = field(default_factory=list)  # that read the tensor, all through Q/DQ
    products: list[tuple[ir.Node, _Bias]] = field(default_factory=list)
    sums: list[_Bias] = field(default_factory=list)  # of what it is added to

    @property
    def tensor(self) -> str:
        return name_of(self.relu.outputs[0])


def find_shifts(model: Editable, placement: Placement) -> list[Shift]:
    shifts = []
    for node in model.graph:
        if node.op_type == "Relu" and not node.domain and (lowered := _bias_before(node, 0, placement)):
            shift = Shift(node, lowered)
            if _follow(node.outputs[0], shift, placement) and shift.edges:
                shifts.append(shift)
    return shifts


def with_shifts(
    source: Editable, placement: Placement, limits: Mapping[Edge, float]
) -> tuple[Editable, dict[Edge, float]]:
    """With the limits that its pairs must have. The model is right only once those pairs are in it."""
    model, shifted = source.copy(), dict(limits)
    shifts = find_shifts(model, placement)
    for shift in shifts:
        limit = max(limits[edge] for edge in shift.edges) * STEP_SHARE
        shifted |= dict.fromkeys(shift.edges, limit)
        amount = 128 * float(scale_for(limit, DType.INT8))
        _add(model, shift.lowered, -amount)
        for bias in shift.sums:
            _add(model, bias, amount)
        for product, bias in shift.products:
            weight, axis = _weight(product).numpy(), channel_axis(product)
            others = tuple(other for other in range(weight.ndim) if other != axis)
            _add(model, bias, amount * nearest(weight, axis).sum(others, np.float64))
    for shift in shifts:
        shift.relu.outputs[0].replace_all_uses_with(operands(shift.relu)[0][1])
        model.graph.remove(shift.relu, safe=True)
    model.prune()
    return model, shifted


def _follow(value: ir.Value, shift: Shift, placement: Placement) -> bool:
    """Whether every reader quantizes the tensor, and can take the shift back."""
    if value.is_graph_output():
        return False
    for reader, position in value.uses():
        edge = (reader.name or "", position)
        if reader.graph is not shift.relu.graph:
            return False
        if has(reader, Trait.READS_SHAPE):
            continue
        if edge in placement.activations:
            shift.edges.append(edge)
        if has(reader, Trait.RESHAPES):
            if not _follow(reader.outputs[0], shift, placement):
                return False
        elif edge not in placement.activations or placement.dtype_of(edge) != DType.INT8:
            return False
        elif reader.op_type == "Add" and (bias := _bias_before(reader, 1 - position, placement)):
            shift.sums.append(bias)
        elif position == 0 and (edge[0], 1) in placement.weights and (bias := _bias_of_product(reader, placement)):
            shift.products.append((reader, bias))
        else:
            return False
    return True


def _bias_before(reader: ir.Node, position: int, placement: Placement) -> _Bias | None:
    """One that moves this input and nothing else, with no rounding on the way."""
    value = operand(reader, position)
    node = value.producer() if value is not None and _is_private(value, placement) else None
    if node is None or node.domain:
        return None
    if node.op_type != "Add":
        return _own_bias(node)
    stored = (_Bias(node, index) for index, each in operands(node) if each.const_value is not None)
    return next(stored, None) or _bias_before(node, 0, placement) or _bias_before(node, 1, placement)


def _bias_of_product(node: ir.Node, placement: Placement) -> _Bias | None:
    if not has_own_weight(node) or _pads(node) or node.attributes.get_float("alpha", 1.0) != 1:
        return None
    if node.op_type != "MatMul":
        return _own_bias(node)
    if not _is_private(node.outputs[0], placement):
        return None
    ((after, position),) = node.outputs[0].uses()
    is_bias = after.op_type == "Add" and stored_operand(after, 1 - position) is not None
    return _Bias(after, 1 - position) if is_bias else None


def _own_bias(node: ir.Node) -> _Bias | None:
    if node.op_type not in ("Conv", "Gemm", "BatchNormalization") or node.attributes.get_float("beta", 1.0) != 1:
        return None
    stored = 1 if operand(node, 2) is None else 2  # an absent bias takes its size from the weight
    return None if stored_operand(node, stored) is None else _Bias(node, 2)


def _is_private(value: ir.Value, placement: Placement) -> bool:
    """One node reads it, as it is."""
    edges = [(reader.name, position) for reader, position in value.uses()]
    return len(edges) == 1 and edges[0] not in placement.activations and not value.is_graph_output()


def _pads(node: ir.Node) -> bool:
    same = node.attributes.get_string("auto_pad", "").startswith("SAME") and max(shape_of(_weight(node))[2:]) > 1
    return same or any(node.attributes.get_ints("pads", ()))


def _weight(node: ir.Node) -> ir.TensorProtocol:
    weight = stored_operand(node, 1)
    assert weight is not None
    return weight


def _add(model: Editable, bias: _Bias, amount: float | Array) -> None:
    """As a new constant, since other nodes may share the old one."""
    node, stored = bias.node, stored_operand(*bias)
    before = np.zeros(shape_of(_weight(node))[channel_axis(node)]) if stored is None else stored.numpy()
    node.resize_inputs(max(len(node.inputs), bias.position + 1))
    after = np.asarray(before + amount, np.float32)
    node.replace_input_with(bias.position, model.add_constant(f"{node.name}/shifted_bias", after))
