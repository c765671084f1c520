"""Edits that change no result, and keep ONNX Runtime and TensorRT off their own faults in graphs of mixed types."""

import numpy as np
import onnx_ir as ir

from roofline.opspec import Trait
from roofline.rewrite.editable import Editable, has, name_of, operand, operands
from roofline.rewrite.float_types import FP16, FP32


def apply_workarounds(model: Editable) -> None:
    for node in model.nodes():
        if node.op_type == "MatMul":
            _separate_transposes(model, node)
        elif node.op_type == "Conv" and _is_quantized(node):
            _count_axis_from_end(node)
        elif node.op_type == "Gemm" and _is_quantized(node):
            _make_bias_a_row(model, node)
        elif node.op_type in ("RNN", "GRU", "LSTM"):
            _separate_cast(model, node)
    model.prune()
    for node in model.nodes():
        if node.op_type in ("Relu", "Clip") and _is_read_as_fp8(node.outputs[0]):
            _add_idle_reader(model, node)


def _separate_transposes(model: Editable, product: ir.Node) -> None:
    """A Transpose of the first axis, a Cast and a MatMul crash ONNX Runtime from 1.24 on (its issue 28392).

    It adds such a Cast itself before an FP16 MatMul. A Reshape that changes nothing breaks the row, and TensorRT
    merges that with the Transpose.
    """
    for position, value in operands(product):
        source, narrow = value.producer(), value.dtype == FP16
        while source is not None and source.op_type in ("Cast", "Identity"):
            narrow = narrow or source.op_type == "Cast"
            source = operands(source)[0][1].producer()
        if not narrow or source is None or source.op_type != "Transpose":
            continue
        order = source.attributes.get_ints("perm", ())
        if len(order) > 2 and order[0] != 0:
            same = model.add_constant(f"{name_of(value)}/same_shape", np.zeros(len(order), np.int64))
            result = model.new_value(f"{name_of(value)}/reshaped", value.dtype)
            product.replace_input_with(position, model.insert_before(product, "Reshape", [value, same], result))


def _is_quantized(product: ir.Node) -> bool:
    sources = [value.producer() for _, value in operands(product)[:2]]
    return all(source is not None and source.op_type == "DequantizeLinear" for source in sources)


def _count_axis_from_end(conv: ir.Node) -> None:
    """ONNX Runtime 1.21 makes a quantized Conv's bias an integer, wrongly with FP16 scales, unless the axis is so.

    Later releases do it only before a QuantizeLinear, where `islands` has chosen FP32.
    """
    dequantizer, taps = operands(conv)[1][1].producer(), conv.attributes.get_ints("kernel_shape")
    if conv.outputs[0].dtype != FP16 or operand(conv, 2) is None or dequantizer is None or not taps:
        return
    if dequantizer.attributes.get_int("axis") == 0:
        dequantizer.attributes["axis"] = ir.AttrInt64("axis", -2 - len(taps))


def _make_bias_a_row(model: Editable, gemm: ir.Node) -> None:
    """ONNX Runtime makes a quantized Gemm's bias an integer, wrongly with an alpha, unless the bias is a matrix."""
    bias = operand(gemm, 2)
    if bias is not None and bias.const_value is not None and gemm.attributes.get_float("alpha", 1.0) != 1:
        gemm.replace_input_with(2, model.add_constant(f"{bias.name}/row", np.atleast_2d(bias.const_value.numpy())))


def _separate_cast(model: Editable, recurrent: ir.Node) -> None:
    """TensorRT-RTX 1.6 cannot compile a recurrent layer whose sequence comes from a Cast. It can once 0 is added."""
    sequence = operands(recurrent)[0][1]
    source = sequence.producer()
    while source is not None and has(source, Trait.PICKS):
        source = operands(source)[0][1].producer()
    if source is not None and source.op_type == "Cast" and sequence.dtype == FP32:
        zero = model.add_constant(f"{sequence.name}/zero", np.zeros((), np.float32))
        result = model.new_value(f"{sequence.name}/plus_zero", FP32)
        recurrent.replace_input_with(0, model.insert_before(recurrent, "Add", [sequence, zero], result))


def _is_read_as_fp8(value: ir.Value) -> bool:
    """Also through the nodes that ONNX Runtime moves a QuantizeLinear past."""
    for reader in value.consumers():
        if reader.op_type == "QuantizeLinear" and reader.outputs[0].dtype == ir.DataType.FLOAT8E4M3FN:
            return True
        if (has(reader, Trait.PICKS) or has(reader, Trait.CASTS)) and _is_read_as_fp8(reader.outputs[0]):
            return True
    return False


def _add_idle_reader(model: Editable, clamp: ir.Node) -> None:
    """ONNX Runtime drops a Relu whose only reader is an FP8 QuantizeLinear, and fails to load such a Clip.

    A second reader stops both. Nothing uses its result, so TensorRT removes it before it fuses.
    """
    size = model.new_value(f"{clamp.outputs[0].name}/size", ir.DataType.INT64)
    clamp.append(ir.node("Size", clamp.outputs, outputs=[size], name=model.fresh_name(f"{size.name}/Size")))
