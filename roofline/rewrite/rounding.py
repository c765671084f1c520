"""Puts weights on the steps of their INT8 scales: the nearest, or those that calibration chose."""

import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from roofline.errors import RooflineError
from roofline.ir import Array
from roofline.layers.placement import Placement
from roofline.rewrite.editable import Editable, derived, operand, shape_of
from roofline.rewrite.float_types import FP32
from roofline.rewrite.qdq import channel_axis, weight_scales
from roofline.terms import DType


def has_own_weight(node: ir.Node) -> bool:
    return input_axis(node) is not None


def nearest(weight: Array, axis: int) -> Array:
    """As its own Q/DQ pair gives it."""
    scales = _scales(weight, axis)
    return np.asarray(np.rint(weight / scales) * scales, np.float32)


def input_axis(node: ir.Node) -> int | None:
    """Of the channels that a product's first input has. None unless its weight is stored, and is its own."""
    weight = operand(node, 1)
    if weight is None or weight.const_value is None or len(weight.uses()) != 1 or node.attributes.get_int("transA"):
        return None
    if node.op_type == "Conv":
        return 1
    return -1 if node.op_type in ("Gemm", "MatMul") and len(shape_of(weight.const_value)) == 2 else None


def packed_moves(weight: Array, axis: int, steps: Array) -> bytes:
    """How far the `steps` are from the weight's nearest. Most are not, so this takes under two bits for each."""
    moves = (steps - np.rint(weight / _scales(weight, axis))).astype(np.int16).astype(np.int8)
    packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return packer.compress(moves.tobytes()) + packer.flush()


def with_moved_weights(source: Editable, placement: Placement, moves: Mapping[str, bytes]) -> Editable:
    """Only the weights that the placement quantizes, so a layer that stays float keeps its own."""
    model = source.copy()
    for node in model.graph:
        name, weight = node.name or "", operand(node, 1)
        if name in moves and (name, 1) in placement.weights and weight is not None:
            if weight.const_value is None or not has_own_weight(node):
                raise _misfit(name)
            change = partial(_moved, _unpacked(name, moves[name], weight.const_value.size), channel_axis(node))
            weight.const_value = derived(weight.const_value, change, FP32)
    return model


def _unpacked(name: str, packed: bytes, size: int) -> Array:
    try:
        moves = zlib.decompressobj().decompress(packed, size + 1)
    except zlib.error as error:
        raise _misfit(name) from error
    if len(moves) != size:
        raise _misfit(name)
    return np.frombuffer(moves, np.int8)


def _moved(moves: Array, axis: int, weight: Array) -> Array:
    scales = _scales(weight, axis)
    return np.asarray((np.rint(weight / scales).astype(np.int8) + moves.reshape(weight.shape)) * scales, np.float32)


def _scales(weight: Array, axis: int) -> Array:
    return weight_scales(weight, axis, DType.INT8).reshape(-1, *[1] * (weight.ndim - 1 - axis))


def _misfit(name: str) -> RooflineError:
    return RooflineError(f"The cache's repair of {name!r} does not fit the model. Name a new file.")
