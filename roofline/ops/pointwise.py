"""Operators on one element at a time. An arithmetic operation, a comparison or a transcendental function is 1 FLOP."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from roofline.ir import UNRANKED, Array, Form, Node, Shape
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import like, reshaped, same_shape
from roofline.opspec import FoldRule, Trait, Use, Work
from roofline.terms import DType, Family

_GELU = 2  # exponentials' worth, in any of its forms


def _pointwise(ops: str, flops: int, *traits: Trait, transcendentals: int = 0, **spec: Any) -> None:
    """`flops` and `transcendentals` are for each output element."""
    if transcendentals:
        traits += (Trait.TRANSCENDENTAL,)

    @register(*ops.split(), traits=[Trait.ELEMENTWISE, *traits], **spec)
    def work(node: Node) -> Work:
        size = node.outputs[0].size
        return Work(vector_flops=flops * size, family=Family.POINTWISE, transcendentals=transcendentals * size)


def _by(function: Callable[..., Any]) -> FoldRule:
    return lambda node, *values: function(*values)


def _divide(node: Node, a: Array, b: Array) -> Any:
    # ONNX's integer division truncates, where NumPy's floors.
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _modulo(node: Node, a: Array, b: Array) -> Any:
    return np.fmod(a, b) if node.attrs.get("fmod") else np.mod(a, b)


def _clip(node: Node, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    return np.clip(x, node.attrs.get("min", low), node.attrs.get("max", high))


def _comparison_shapes(node: Node) -> list[Form]:
    a, b = node.inputs
    return [Form(DType.BOOL, np.broadcast_shapes(a.shape, b.shape) if a.form.known and b.form.known else UNRANKED)]


# Arithmetic.
_pointwise("Add", 1, Trait.AFFINE, Trait.JOINS, Trait.SUMS, Trait.INT8, fold=_by(np.add))
_pointwise("Sub", 1, Trait.AFFINE, Trait.SUMS, fold=_by(np.subtract))
_pointwise("Mul", 1, Trait.AFFINE, Trait.SCALES, Trait.GATES, Trait.INT8, fold=_by(np.multiply))
_pointwise("Div", 1, Trait.AFFINE, Trait.SCALES, fold=_divide)
_pointwise("Mod", 1, fold=_modulo)
_pointwise("Pow", 1, fold=_by(np.power))
_pointwise("Neg", 1, fold=_by(np.negative))
_pointwise("Abs", 1, fold=_by(np.abs))
_pointwise("Sign", 1, fold=_by(np.sign))
_pointwise("Sqrt", 1, fold=_by(np.sqrt))
_pointwise("Reciprocal", 1, fold=_by(np.reciprocal))
_pointwise("Floor", 1, fold=_by(np.floor))
_pointwise("Ceil", 1, fold=_by(np.ceil))
_pointwise("Round", 1, fold=_by(np.round))
_pointwise("BatchNormalization", 2, Trait.AFFINE, Trait.ENDS_AFFINE, Trait.PER_CHANNEL, Trait.INT8)
_pointwise("DequantizePacked", 2)

# Comparisons, logic and bits.
_pointwise("Equal", 1, fold=_by(np.equal))
_pointwise("Less", 1, fold=_by(np.less))
_pointwise("Greater", 1, fold=_by(np.greater))
_pointwise("LessOrEqual", 1, Trait.PARTIAL_SHAPES, shapes=_comparison_shapes, fold=_by(np.less_equal))
_pointwise("GreaterOrEqual", 1, Trait.PARTIAL_SHAPES, shapes=_comparison_shapes, fold=_by(np.greater_equal))
_pointwise("Where", 1, fold=_by(np.where))
_pointwise("Not", 1, fold=_by(np.logical_not))
_pointwise("And", 1, fold=_by(np.logical_and))
_pointwise("Or", 1, fold=_by(np.logical_or))
_pointwise("Xor", 1, fold=_by(np.logical_xor))
_pointwise("IsInf IsNaN BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor", 1)

# Changes of type.
_pointwise("Cast", 0, Trait.CASTS, Trait.AFFINE, Trait.HOMOGENEOUS, fold=reshaped)
_pointwise("CastLike", 0, Trait.CASTS, Trait.AFFINE, fold=reshaped, uses=(Use.DATA, Use.SETTING))
_pointwise("BitCast Pack Unpack", 0)

# Transcendental functions.
_pointwise("Exp", 1, transcendentals=1, fold=_by(np.exp))
_pointwise("Log", 1, transcendentals=1, fold=_by(np.log))
_pointwise("Expm1 Log1p Sin Cos Tan Sinh Cosh", 1, transcendentals=1)
_pointwise("Erf Asin Acos Atan Asinh Acosh Atanh", 1, transcendentals=2)

# Activations.
_pointwise("Relu", 1, Trait.CLAMPS, Trait.HOMOGENEOUS, Trait.INT8, fold=lambda node, x: np.maximum(x, 0))
_pointwise("Clip", 2, Trait.CLAMPS, Trait.INT8, fold=_clip)
_pointwise("ThresholdedRelu", 1)
_pointwise("LeakyRelu", 2, Trait.HOMOGENEOUS, Trait.INT8)
_pointwise("PRelu", 2, Trait.HOMOGENEOUS)
_pointwise("Shrink", 2)
_pointwise("Softsign", 3)
_pointwise("HardSigmoid", 4, Trait.GATES, Trait.INT8)
_pointwise("HardSwish", 5, Trait.INT8)
_pointwise("Sigmoid Tanh", 1, Trait.GATES, Trait.INT8, transcendentals=1)
_pointwise("Swish", 2, Trait.GATES, transcendentals=1)
_pointwise("Elu SwiGLU", 3, transcendentals=1)
_pointwise("Celu Selu", 4, transcendentals=1)
_pointwise("Softplus", 3, transcendentals=2)
_pointwise("Mish", 5, transcendentals=2)
_pointwise("Gelu", 5, Trait.GATES, transcendentals=_GELU)
_pointwise("GeGLU", 6, transcendentals=_GELU)


def _halved_shapes(node: Node) -> list[Shape]:
    *rows, width = node.inputs[0].shape
    return [(*rows, width // 2)]


def _quantized_binary_shapes(node: Node) -> list[Form]:
    return [like(node.inputs[0], np.broadcast_shapes(node.inputs[0].shape, node.inputs[3].shape))]


# ONNX Runtime's.
_pointwise("BiasAdd", 2, domain=MICROSOFT, shapes=same_shape)
_pointwise("QuickGelu", 3, transcendentals=_GELU, domain=MICROSOFT, shapes=same_shape)
_pointwise("Gelu", 5, transcendentals=_GELU, domain=MICROSOFT, shapes=same_shape)
_pointwise("BiasGelu", 6, transcendentals=_GELU, domain=MICROSOFT, shapes=same_shape)
_pointwise("FastGelu", 8, transcendentals=_GELU, domain=MICROSOFT, shapes=same_shape)
_pointwise("BiasSplitGelu", 8, transcendentals=_GELU, domain=MICROSOFT, shapes=_halved_shapes)
_pointwise("QLinearSigmoid", 1, Trait.INTEGER, transcendentals=1, domain=MICROSOFT, shapes=same_shape)
_pointwise("QLinearLeakyRelu", 2, Trait.INTEGER, domain=MICROSOFT, shapes=same_shape)
_pointwise(
    "QLinearAdd QLinearMul",
    1,
    Trait.INTEGER,
    domain=MICROSOFT,
    shapes=_quantized_binary_shapes,
    uses=(Use.DATA, Use.SETTING, Use.SETTING, Use.DATA),
    rest=Use.SETTING,
)


def _by_pairs(function: Callable[..., Any]) -> FoldRule:
    return lambda node, *values: functools.reduce(function, values)


@register("Sum", fold=_by_pairs(np.add), traits=[Trait.ELEMENTWISE, Trait.JOINS, Trait.SUMS])
@register("Min", fold=_by_pairs(np.minimum), traits=[Trait.ELEMENTWISE, Trait.JOINS, Trait.SUMS])
@register("Max", fold=_by_pairs(np.maximum), traits=[Trait.ELEMENTWISE, Trait.JOINS, Trait.SUMS])
def variadic(node: Node) -> Work:
    return Work(vector_flops=(len(node.inputs) - 1) * node.outputs[0].size, family=Family.POINTWISE)


@register("Mean", traits=[Trait.ELEMENTWISE])
def mean(node: Node) -> Work:
    return Work(vector_flops=len(node.inputs) * node.outputs[0].size, family=Family.POINTWISE)
