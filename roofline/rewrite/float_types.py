"""Which float type each node computes in, and each of its inputs and outputs must have."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx import defs

from roofline.ops.registry import spec_of
from roofline.opspec import Trait, Use
from roofline.rewrite.editable import LIGHT, Editable, has, is_pair, name_of, operands, subgraphs
from roofline.rewrite.inference import has_schema

FP16_MAX = 65504.0
FP32, FP16, BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# An attribute fixes the types of these.
_FIXED = ("Constant", "ConstantOfShape", "EyeLike", "BitCast")
_Formal = Sequence[defs.OpSchema.FormalParameter]


def float_type(value: ir.Value) -> ir.DataType | None:
    """Of a tensor of floats that can be converted."""
    return value.dtype if isinstance(value.type, ir.TensorType) and value.dtype in (FP32, FP16, BF16) else None


def static_nodes(model: Editable) -> set[ir.Node]:
    """Those that compute from constants and shapes alone. A dequantized weight is none: TensorRT keeps it so."""
    found: set[ir.Node] = set()
    for node in model.nodes():
        known = all(value.is_initializer() or value.producer() in found for _, value in operands(node))
        folds = not subgraphs(node) and not has(node, Trait.RANDOM) and not has(node, Trait.DEQUANTIZES)
        if has(node, Trait.READS_SHAPE) or (known and folds):
            found.add(node)
    return found


class FloatTypes:
    def __init__(self, model: Editable, target: ir.DataType, fp32: Collection[str]) -> None:
        self.model, self.target = model, target
        inside = (inner.name for node in model.nodes() if node.name in fp32 for inner in _inside(node))
        self.fp32 = {*fp32, *inside}
        self.static = static_nodes(model)
        self.original = {value: dtype for value in model.values() if (dtype := float_type(value))}

    def of(self, node: ir.Node) -> ir.DataType | None:
        """None for a node that keeps its types."""
        if is_pair(node):
            return self._of_pair(node)
        if node.op_type in _FIXED or has(node, Trait.RANDOM) or not has_schema(node, self.model.opset):
            return None
        # Sequences, and tensors of unknown type, may hold floats that cannot be cast.
        values = [*node.inputs, *node.outputs]
        if not all(isinstance(value.type, ir.TensorType) for value in values if value is not None and value.name):
            return None
        if subgraphs(node):
            return self._of_control(node)
        if node.op_type == "Cast" and node.graph is self.model.graph and node.outputs[0].is_graph_output():
            return self.original.get(node.outputs[0], self.target)
        if node in self.static and _moves_weight(node):
            wanted = {self.of(reader) for value in node.outputs for reader in value.consumers()}
            return self.target if wanted == {self.target} and not node.outputs[0].is_graph_output() else FP32
        # TensorRT folds static nodes, so FP32 there is free, and keeps sizes and positions exact.
        return FP32 if node.name in self.fp32 or node in self.static else self.target

    def _of_control(self, node: ir.Node) -> ir.DataType | None:
        """Of what enters and leaves a body. A guarded node inside may hand on what FP16 cannot hold."""
        ends = [value for graph in subgraphs(node) for value in (*graph.inputs, *graph.outputs)]
        if node.op_type not in ("If", "Loop", "Scan") or not all(isinstance(end.type, ir.TensorType) for end in ends):
            return None
        guarded = node.name in self.fp32 or any(inner.name in self.fp32 for inner in _inside(node))
        return FP32 if guarded else self.target

    def _of_pair(self, node: ir.Node) -> ir.DataType | None:
        """Each half takes its float neighbour's type, so that no Cast stands there. A weight's pair has one type."""
        floats = {self.original[value] for value in (*node.inputs, *node.outputs) if value in self.original}
        if node.domain and len(floats) != 1:  # one of ModelOpt's whose scale has a type of its own
            return None
        if has(node, Trait.QUANTIZES) and node not in self.static:
            return float_type(operands(node)[0][1])
        wanted = {self.of(reader) for reader in node.outputs[0].consumers()}
        return FP32 if wanted == {FP32} else self.target

    def of_input(self, node: ir.Node, position: int, dtype: ir.DataType | None) -> ir.DataType:
        """`dtype` is the node's own."""
        value = dict(operands(node))[position]
        if dtype is None:
            return self.original[value]
        if node.op_type == "Cast" or has(node, Trait.READS_SHAPE):
            return float_type(value) or FP32
        if has(node, Trait.PICKS) and spec_of(node.op_type).use(position) == Use.SHAPE:
            return FP32
        return _allowed(self._formal(node)[0], position, dtype)

    def of_output(self, node: ir.Node, position: int, dtype: ir.DataType) -> ir.DataType:
        return _allowed(self._formal(node)[1], position, dtype)

    def _formal(self, node: ir.Node) -> tuple[_Formal, _Formal]:
        """Its inputs and outputs as ONNX declares them; none for another domain's."""
        if not has_schema(node, self.model.opset):
            return (), ()
        schema = defs.get_schema(node.op_type, self.model.opset)
        return schema.inputs, schema.outputs


def _inside(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def _moves_weight(node: ir.Node) -> bool:
    """As a Transpose of one does. The weight is then stored in the type that its layer reads."""
    if not has(node, Trait.PICKS):
        return False
    source = operands(node)[0][1]
    if source.const_value is not None:
        return source.const_value.size > LIGHT
    producer = source.producer()
    return producer is not None and _moves_weight(producer)


def _allowed(formal: _Formal, position: int, dtype: ir.DataType) -> ir.DataType:
    """BF16 goes wherever FP16 may. ONNX allows that from opset 22 only, but TensorRT 10 takes it and stops at 20."""
    return dtype if not formal or "tensor(float16)" in formal[min(position, len(formal) - 1)].types else FP32


def float_inputs(model: Editable) -> dict[str, np.dtype]:
    """The type in which each must be fed, by its name."""
    return {name_of(value): dtype.numpy() for value in model.graph.inputs if (dtype := float_type(value))}
