"""Rounds weights as a calibration cache of format 2 says, which holds only the means of their inputs.

Neighbouring pixels are alike, so the errors in each window of a convolution should sum to nothing, as in SQuant (Guo
et al., 2022). Inputs have a mean, so the errors weighted by it should too: that corrects a bias with no bias to change.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from roofline.ir import Array
from roofline.layers.placement import Placement
from roofline.rewrite.editable import Editable, derived, operand, shape_of, stored_operand
from roofline.rewrite.float_types import FP32
from roofline.rewrite.qdq import LARGEST, channel_axis, weight_scales
from roofline.rewrite.rounding import input_axis, misfit
from roofline.terms import DType

_BLOCK = 1 << 16  # weights at a time, so that the work stays in the processor's cache

Means = Mapping[str, Sequence[float]]  # of each channel that a product reads, by the product's name


def compensated_weight(node: ir.Node, means: Sequence[float]) -> ir.TensorProtocol:
    tensor, axis, groups = stored_operand(node, 1), channel_axis(node), node.attributes.get_int("group") or 1
    if tensor is None or input_axis(node) is None or shape_of(tensor)[1 - axis] * groups != len(means):
        raise misfit(node.name)
    return derived(tensor, partial(compensated, axis=axis, means=np.array(means, np.float32), groups=groups), FP32)


def with_compensated_weights(source: Editable, placement: Placement, means: Means) -> Editable:
    """Only the weights that the placement quantizes, so a layer that stays float keeps its own."""
    if not means:
        return source
    model = source.copy()
    for node in model.graph:
        name, weight = node.name or "", operand(node, 1)
        if name in means and (name, 1) in placement.weights and weight is not None:
            weight.const_value = compensated_weight(node, means[name])
    return model


def compensated(weight: Array, axis: int, means: Array, groups: int = 1) -> Array:
    """On the steps of its own INT8 scales, so that quantizing it changes nothing more. `means` are its inputs'."""
    rows = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], len(means) // groups, -1)
    scales = weight_scales(weight, axis, DType.INT8).reshape(-1, 1, 1)
    means, group = means.reshape(groups, -1), np.arange(len(rows)) // (len(rows) // groups)
    result, count = np.empty(rows.shape, np.float32), max(_BLOCK // rows[0].size, 1)
    for start in range(0, len(rows), count):
        block = slice(start, start + count)
        result[block] = _steps(np.ascontiguousarray(rows[block] / scales[block]), means[group[block]]) * scales[block]
    return np.ascontiguousarray(np.moveaxis(result.reshape(np.moveaxis(weight, axis, 0).shape), 0, axis))


def _steps(exact: Array, means: Array) -> Array:
    """`exact` is (output, input, window), in steps, and `means` is (output, input)."""
    steps, window = np.rint(exact), exact.shape[2]
    if window > 1:
        _cancel_in_windows(exact.reshape(-1, window), steps.reshape(-1, window))
    _cancel_means(exact.reshape(len(exact), -1), steps.reshape(len(exact), -1), np.repeat(means, window, 1))
    return np.asarray(steps)


def _movable_errors(exact: Array, steps: Array) -> Array:
    """The largest step sets the scale, so no weight may move to it or from it."""
    return np.asarray((exact - steps) * (np.abs(exact) < LARGEST[DType.INT8] - 1))


def _cancel_in_windows(exact: Array, steps: Array) -> None:
    """Rounds the other way those that were nearest to it, until each row's errors sum to half a step at most."""
    excess, errors = np.rint(np.einsum("rw->r", exact - steps)), _movable_errors(exact, steps)
    while (rows := np.flatnonzero(excess)).size:
        move = np.sign(excess[rows])
        columns = (errors[rows] * move[:, None]).argmax(1)
        steps[rows, columns] += move * (errors[rows, columns] * move > 0)
        errors[rows, columns] = 0
        excess[rows] -= move


def _cancel_means(exact: Array, steps: Array, means: Array) -> None:
    """The same for the errors times `means`, starting with those that cancel most for the error that they add."""
    excess = ((exact - steps) * means).sum(1, np.float64, keepdims=True)
    errors = _movable_errors(exact, steps)
    gains = np.maximum(np.sign(errors) * means * np.sign(excess).astype(np.float32), 0)
    worth = gains / (np.maximum(1 - 2 * np.abs(errors), 0) + np.float32(1e-3))
    columns = _largest(worth, min(2 * math.isqrt(exact.shape[1]), exact.shape[1]))
    rows = np.arange(len(exact))[:, None]
    gains = gains[rows, columns]
    taken = (np.cumsum(gains, 1) - gains / 2 < np.abs(excess)) & (gains > 0)
    steps[rows, columns] += np.sign(errors[rows, columns]) * taken


def _largest(values: Array, count: int) -> Array:
    """The columns of each row's largest, in order. Ties go by column, so every machine rounds alike."""
    keys = np.abs(values, dtype=np.float32).view(np.int32).astype(np.int64) << 32 | np.arange(values.shape[1])
    return np.asarray(np.sort(np.partition(keys, -count)[:, -count:])[:, ::-1] & 0xFFFFFFFF)
