"""From the gradient of a node's result to that of an input, for the operators that no trait covers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from roofline.ir import Array, Shape
from roofline.quantization.windows import Windows


class Step(NamedTuple):
    """One node on one sample."""

    node: ir.Node
    inputs: list[Array]  # an absent one is empty
    result: Array
    gradient: Array  # of the result


Rule = Callable[[Step, int], Array]
RULES: dict[str, Rule] = {}
LINEAR: set[str] = set()  # their rules need only the shapes of the first input and the result


def _rule(*ops: str, linear: bool = False) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        LINEAR.update(ops if linear else ())
        return rule

    return add


def summed_to(shape: Shape, gradient: Array) -> Array:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    return np.asarray(gradient.sum(tuple(axis for axis, size in enumerate(aligned) if size == 1)).reshape(shape))


@_rule("Add", "Sum", "Expand", "Cast", linear=True)
def _sum(step: Step, position: int) -> Array:
    return summed_to(step.inputs[position].shape, step.gradient)


@_rule("Sub", linear=True)
def _difference(step: Step, position: int) -> Array:
    return -_sum(step, position) if position else _sum(step, position)


@_rule("Mul")
def _product(step: Step, position: int) -> Array:
    return summed_to(step.inputs[position].shape, step.gradient * step.inputs[1 - position])


@_rule("Relu")
def _relu(step: Step, position: int) -> Array:
    return np.asarray(step.gradient * (step.result > 0))


@_rule("Sigmoid")
def _sigmoid(step: Step, position: int) -> Array:
    return np.asarray(step.gradient * step.result * (1 - step.result))


@_rule("Transpose", linear=True)
def _transpose(step: Step, position: int) -> Array:
    order = step.node.attributes.get_ints("perm")
    return step.gradient.transpose(np.argsort(order) if order else None)


@_rule("Concat", linear=True)
def _concat(step: Step, position: int) -> Array:
    axis = step.node.attributes.get_int("axis", 1)
    ends = np.cumsum([each.shape[axis] for each in step.inputs])
    return np.split(step.gradient, ends[:-1], axis)[position]


@_rule("MatMul")
def _matmul(step: Step, position: int) -> Array:
    a, b = step.inputs
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if position == 0 and b.ndim == 2:
        return np.asarray((step.gradient.reshape(-1, b.shape[1]) @ b.T).reshape(step.inputs[0].shape))
    gradient = step.gradient.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    found = summed_to(b.shape, a.swapaxes(-1, -2) @ gradient) if position else gradient @ b.swapaxes(-1, -2)
    return (found if position else summed_to(a.shape, found)).reshape(step.inputs[position].shape)


@_rule("Gemm")
def _gemm(step: Step, position: int) -> Array:
    attributes = step.node.attributes
    if position == 2:
        return _sum(step, position) * np.float32(attributes.get_float("beta", 1.0))
    turned = attributes.get_int("transA"), attributes.get_int("transB")
    a, b = (each.T if turn else each for each, turn in zip(step.inputs, turned))
    found = (a.T @ step.gradient if position else step.gradient @ b.T) * np.float32(attributes.get_float("alpha", 1.0))
    return np.asarray(found.T if turned[position] else found)


@_rule("Conv", linear=True)
def _convolution(step: Step, position: int) -> Array:
    if position:
        return of_like_size(step, position)
    (x, weight), gradient = step.inputs[:2], step.gradient
    groups, windows = step.node.attributes.get_int("group", 1), gradient.shape[2:]
    rows = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    columns = gradient.reshape(len(x), groups, rows.shape[2], -1)
    taps = (rows * columns if rows.shape[2] == 1 else rows @ columns).reshape(*x.shape[:2], -1, *windows)
    if taps.size == x.size and windows == x.shape[2:]:
        return np.asarray(taps.reshape(x.shape))
    found = np.zeros(x.shape, np.float32)
    for tap, inside, places in Windows.of(step.node, weight.shape[2:], x.shape[2:], windows).taps():
        found[places] += taps[:, :, tap][inside]
    return found


@_rule("ConvTranspose", linear=True)
def _transposed_convolution(step: Step, position: int) -> Array:
    if position:
        return of_like_size(step, position)
    (x, weight), gradient = step.inputs[:2], step.gradient
    groups = step.node.attributes.get_int("group", 1)
    taps = np.zeros((*gradient.shape[:2], math.prod(weight.shape[2:]), *x.shape[2:]), np.float32)
    for tap, inside, places in Windows.of(step.node, weight.shape[2:], gradient.shape[2:], x.shape[2:]).taps():
        taps[:, :, tap][inside] = gradient[places]
    rows = weight.reshape(groups, len(weight) // groups, -1)
    return np.asarray((rows @ taps.reshape(len(x), groups, rows.shape[2], -1)).reshape(x.shape))


@_rule("MaxPool", "AveragePool")
def _pool(step: Step, position: int) -> Array:
    x, kernel = step.inputs[0], tuple(step.node.attributes.get_ints("kernel_shape", ()))
    found, left = np.zeros(x.shape, np.float32), step.gradient.copy()
    for _, inside, places in Windows.of(step.node, kernel, x.shape[2:], left.shape[2:]).taps():
        if step.node.op_type == "AveragePool":
            found[places] += left[inside] / math.prod(kernel)
        else:
            taken = left[inside] * (x[places] == step.result[inside])
            found[places] += taken
            left[inside] -= taken  # of equal values, the first has it
    return found


@_rule("GlobalAveragePool", "ReduceMean", "ReduceSum", linear=True)
def _mean(step: Step, position: int) -> Array:
    x, gradient = step.inputs[0], _with_reduced_axes(step, step.gradient)
    share = 1 if step.node.op_type == "ReduceSum" else gradient.size / x.size
    return np.broadcast_to(gradient * np.float32(share), x.shape)


@_rule("GlobalMaxPool", "ReduceMax", "ReduceMin")
def _extreme(step: Step, position: int) -> Array:
    is_extreme = step.inputs[0] == _with_reduced_axes(step, step.result)
    return np.asarray(_with_reduced_axes(step, step.gradient) * is_extreme)


def _with_reduced_axes(step: Step, values: Array) -> Array:
    if values.ndim in (0, step.inputs[0].ndim):
        return values
    axes = step.node.attributes.get_ints("axes") or step.inputs[1].ravel().tolist()
    return np.expand_dims(values, tuple(axes))


@_rule("Softmax", "LogSoftmax")
def _softmax(step: Step, position: int) -> Array:
    axis, gradient = step.node.attributes.get_int("axis", -1), step.gradient
    if step.node.op_type == "LogSoftmax":
        return np.asarray(gradient - np.exp(step.result) * gradient.sum(axis, keepdims=True))
    return np.asarray(step.result * (gradient - (gradient * step.result).sum(axis, keepdims=True)))


@_rule("LayerNormalization", "RMSNormalization", "InstanceNormalization")
def _norm(step: Step, position: int) -> Array:
    if position:
        return of_like_size(step, position)
    (x, scale), attributes = step.inputs[:2], step.node.attributes
    first = attributes.get_int("axis", -1) % x.ndim
    if step.node.op_type == "InstanceNormalization":
        first, scale = 2, scale.reshape(-1, *[1] * (x.ndim - 2))
    axes, gradient = tuple(range(first, x.ndim)), step.gradient * scale
    if step.node.op_type != "RMSNormalization":
        x, gradient = x - x.mean(axes, keepdims=True), gradient - gradient.mean(axes, keepdims=True)
    variance = np.square(x).mean(axes, keepdims=True) + np.float32(attributes.get_float("epsilon", 1e-5))
    return np.asarray((gradient - x * ((gradient * x).mean(axes, keepdims=True) / variance)) / np.sqrt(variance))


def of_like_size(step: Step, position: int) -> Array:
    """For an operator with no rule. It is taken to turn an input's relative error into as large a one of its result."""
    x = step.inputs[position]
    ratio = _typical(step.result) / _typical(x)
    size = np.linalg.norm(step.gradient) * ratio / math.sqrt(x.size)
    return np.asarray(np.random.default_rng(0).standard_normal(x.shape, np.float32) * np.float32(size))


def _typical(values: Array) -> float:
    """The root mean square, but for masks."""
    sizes = np.abs(values, dtype=np.float64)
    return math.sqrt(np.square(sizes[sizes < 1e4]).sum() / max(values.size, 1)) or 1.0
