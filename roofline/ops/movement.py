"""Operators that move data, or only rename it."""

import math
from typing import Any

import numpy as np

from roofline.ir import Array, Form, Node
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import joined, like, reshaped, same_shape
from roofline.opspec import ContradictionError, Trait, Use, Work
from roofline.terms import DType, Family
from roofline.units import dims

_PICKS = [Trait.PICKS]
_RESHAPES = [*_PICKS, Trait.RESHAPES]


def _check_reshape(node: Node) -> None:
    y = node.outputs[0]
    if y.form.known and y.size != math.prod(node.inputs[0].shape):
        raise ContradictionError(f"it reshapes to {dims(y.shape)}")


def _dropout_shapes(node: Node) -> list[Form]:
    return [like(node.inputs[0]), Form(DType.BOOL, node.inputs[0].shape)]


@register("Reshape", check=_check_reshape, fold=reshaped, uses=(Use.DATA, Use.SHAPE), traits=_RESHAPES)
@register("Squeeze", "Unsqueeze", fold=reshaped, uses=(Use.DATA, Use.SHAPE), traits=_RESHAPES)
@register("Flatten", fold=reshaped, traits=_RESHAPES)
@register("Identity", fold=reshaped, traits=[*_RESHAPES, Trait.HOMOGENEOUS])
@register(
    "Dropout", shapes=_dropout_shapes, uses=[Use.DATA], rest=Use.SETTING, traits=[Trait.PICKS, Trait.PARTIAL_SHAPES]
)
def view(node: Node) -> Work:
    return Work(family=Family.VIEW)


@register("Transpose", fold=lambda node, x: x.transpose(node.attrs.get("perm")), traits=_PICKS)
def transpose(node: Node) -> Work:
    """Moving axes of size 1 leaves the data where it is."""
    shape = node.inputs[0].shape
    order = [axis for axis in node.attrs.get("perm", reversed(range(len(shape)))) if shape[axis] != 1]
    return Work(family=Family.VIEW if order == sorted(order) else Family.MOVE)


def _fold_expand(node: Node, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, node.outputs[0].shape)


@register("Expand", fold=_fold_expand, uses=(Use.DATA, Use.SHAPE), traits=_PICKS)
@register("Tile", fold=lambda node, x, repeats: np.tile(x, repeats), uses=(Use.DATA, Use.SHAPE), traits=_PICKS)
def repeat(node: Node) -> Work:
    x, y = node.inputs[0], node.outputs[0]
    return Work(family=Family.VIEW if x.shape == y.shape else Family.MOVE, reads={0: y.size})


def _fold_slice(
    node: Node, data: Array, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Array:
    if starts is None:  # before opset 10 they are attributes
        starts, ends, axes = node.attrs["starts"], node.attrs["ends"], node.attrs.get("axes")
    starts, ends = np.ravel(starts).tolist(), np.ravel(ends).tolist()
    index = [slice(None)] * data.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[i], ends[i], 1 if steps is None else int(steps[i]))
    return data[tuple(index)]


def _fold_pad(node: Node, data: Array, pads: Array | None = None, value: Array | None = None) -> Array:
    if node.attrs.get("mode", "constant") != "constant":
        raise ValueError("not folded")
    widths = np.reshape(node.attrs["pads"] if pads is None else pads, (2, -1)).T
    return np.pad(data, widths, constant_values=node.attrs.get("value", 0) if value is None else value.item())


@register("Slice", fold=_fold_slice, uses=[Use.DATA], rest=Use.SHAPE, traits=[Trait.PICKS, Trait.INT8])
@register("Pad", fold=_fold_pad, uses=(Use.DATA, Use.SHAPE, Use.DATA, Use.SHAPE), traits=_PICKS)
@register("CenterCropPad", uses=(Use.DATA, Use.SHAPE), traits=_PICKS)
def crop_or_pad(node: Node) -> Work:
    return Work(family=Family.MOVE, reads={0: node.outputs[0].size})


def _fold_concat(node: Node, *parts: Array) -> Array:
    return np.concatenate(parts, node.attrs.get("axis", 1))


def _fold_split(node: Node, data: Array, sizes: Array | None = None) -> list[Array]:
    axis = node.attrs.get("axis", 0)
    return np.split(data, np.cumsum([part.shape[axis] for part in node.outputs[:-1]], dtype=int), axis)


def _quantized_concat_shapes(node: Node) -> list[Form]:
    parts = node.inputs[2::3]  # each is followed by its scale and zero point
    return [like(parts[0], joined([part.shape for part in parts], node.attrs["axis"]))]


@register("Concat", fold=_fold_concat, traits=[Trait.PICKS, Trait.INT8, Trait.COMMUTES])
@register("Split", fold=_fold_split, uses=(Use.DATA, Use.SHAPE), traits=[Trait.PICKS, Trait.INT8])
@register("DepthToSpace", "SpaceToDepth", "ReverseSequence", "Trilu", "MaxUnpool", "TensorScatter", traits=_PICKS)
@register("Trilu", domain=MICROSOFT, shapes=same_shape, traits=_PICKS)
@register("QLinearConcat", domain=MICROSOFT, shapes=_quantized_concat_shapes, traits=[Trait.INTEGER])
def copy(node: Node) -> Work:
    return Work(family=Family.MOVE)


@register("Col2Im")
def fold_columns(node: Node) -> Work:
    return Work(vector_flops=node.inputs[0].size)
