"""Runs a converted model as its graph says, but with its weights converted once, and not for every sample."""

from functools import partial

import numpy as np
import onnx_ir as ir

from roofline.ir import Array
from roofline.opspec import Trait
from roofline.rewrite.editable import LIGHT, Editable, derived, has, operands, stored_operand
from roofline.rewrite.float_types import FP16, FP32


def with_ready_weights(source: Editable) -> Editable:
    """What each weight's Q/DQ pair gives is stored in its place, and large FP16 weights are stored in FP32."""
    model = source.copy()
    for node in list(model.graph):
        if has(node, Trait.DEQUANTIZES) and (rounded := _rounded(node)) is not None:
            node.outputs[0].replace_all_uses_with(model.add_constant(f"{node.name}/rounded", rounded))
    for node in list(model.graph):
        if (has(node, Trait.WEIGHS) or node.op_type == "Gather") and any(map(_is_large_fp16, node.inputs)):
            _widen(model, node)
    model.prune()
    return model


def _rounded(second: ir.Node) -> ir.TensorProtocol | None:
    """What a DequantizeLinear gives, if it ends a stored weight's pair."""
    first = operands(second)[0][1].producer()
    if first is None or not has(first, Trait.QUANTIZES):
        return None
    weight, scales, zero = stored_operand(first, 0), stored_operand(second, 1), stored_operand(second, 2)
    if weight is None or scales is None or zero is None:
        return None
    shape = (-1, *[1] * (len(weight.shape) - 1 - first.attributes.get_int("axis", 1)))
    return derived(weight, partial(_through_pair, scales.numpy().reshape(shape), zero.dtype), scales.dtype)


def _is_large_fp16(value: ir.Value | None) -> bool:
    stored = None if value is None else value.const_value
    return stored is not None and stored.dtype == FP16 and stored.size > LIGHT


def _widen(model: Editable, node: ir.Node) -> None:
    """ONNX Runtime widens such a node on a CPU anyway, but converts its weights again for every sample."""
    for position, value in operands(node):
        if value.dtype == FP16 and value.const_value is not None:
            wide = derived(value.const_value, partial(np.asarray, dtype=np.float32), FP32)
            node.replace_input_with(position, model.add_constant(f"{value.name}/fp32", wide))
        elif node.op_type != "Gather":
            result = model.new_value(f"{value.name}/fp32", FP32)
            node.replace_input_with(position, model.insert_before(node, "Cast", [value], result, to=FP32))
    result, narrow = node.outputs[0], model.new_value(f"{node.name}/fp32", FP16)
    result.replace_all_uses_with(narrow, replace_graph_outputs=True)
    result.name, narrow.name, result.type = narrow.name, result.name, ir.TensorType(FP32)
    node.append(ir.node("Cast", [result], {"to": FP16}, outputs=[narrow], name=model.fresh_name(f"{node.name}/Cast")))


def _through_pair(scales: Array, stored: ir.DataType, weight: Array) -> Array:
    steps = weight.astype(np.float32, copy=False) / scales.astype(np.float32)
    steps = np.rint(steps) if stored == ir.DataType.INT8 else steps.astype(stored.numpy()).astype(np.float32)
    return np.asarray(steps * scales.astype(np.float32), scales.dtype)
