"""Rounds a product's weights one input at a time, and lets those that are left make up for each error.

That is GPTQ (Frantar et al., 2023). It needs the second moments of the inputs. They are not centred, so the error on
the mean input is made up for too, which corrects the bias whether or not the layer has one to change.
"""

import math

import numpy as np
import onnx_ir as ir

from roofline.ir import Array, Shape
from roofline.quantization.windows import Windows
from roofline.rewrite.editable import shape_of, stored_operand
from roofline.rewrite.qdq import LARGEST, channel_axis, weight_scales
from roofline.terms import DType

_BLOCK = 600  # inputs at most whose errors make up for each other. Time and memory grow with it.
_ROWS = 4096  # windows or tokens to take the moments from, if the samples have as many
_WAITING = 512  # rows that are gathered before they are multiplied
_DAMPING = 0.01  # of each input's own moment, which keeps chance in the moments from being relied on
_RUN = 32  # inputs whose errors reach the rest as one matrix product


class Moments:
    """Of what one product reads, in blocks of its inputs."""

    def __init__(self, node: ir.Node, samples: int) -> None:
        weight = stored_operand(node, 1)
        assert weight is not None
        self._node, self._axis, self._shape = node, channel_axis(node), shape_of(weight)
        self._groups = node.attributes.get_int("group", 1)
        self._depth = weight.size // self._shape[self._axis]
        self._blocks = math.ceil(self._depth / _BLOCK)
        self._width = math.ceil(self._depth / self._blocks)
        self._each = math.ceil(min(_ROWS, 32 * self._width) / samples)
        self._random = np.random.default_rng(0)
        self._waiting: list[Array] = []
        self._sums = np.zeros((self._groups * self._blocks, self._width, self._width), np.float32)
        self._rows = 0

    def add(self, values: Array) -> None:
        if self._node.op_type == "Conv":
            self._waiting.append(self._windows(values))
        else:
            rows = values.reshape(-1, self._depth)
            self._waiting.append(rows[self._random.permutation(len(rows))[: self._each]])
        if sum(map(len, self._waiting)) >= _WAITING:
            self._flush()

    def _windows(self, maps: Array) -> Array:
        """Some, at random, as rows."""
        kernel, sizes = self._shape[2:], maps.shape[2:]
        windows = Windows.of(self._node, kernel, sizes, self._positions(sizes))
        grid = (len(maps), *windows.positions)
        chosen = self._random.choice(math.prod(grid), min(self._each, math.prod(grid)), replace=False)
        items, *positions = np.unravel_index(chosen, grid)
        taps, inside, places = np.indices(kernel).reshape(len(kernel), 1, -1), np.array(True), []
        for axis, size in enumerate(sizes):
            place = positions[axis][:, None] * windows.strides[axis] + taps[axis] * windows.dilations[axis]
            place -= windows.before[axis]
            inside = inside & (place >= 0) & (place < size)
            places.append(np.clip(place, 0, size - 1))
        rows = np.moveaxis(maps, 1, -1)[(items[:, None], *places)] * inside[..., None]
        return np.asarray(rows.swapaxes(1, 2).reshape(len(chosen), -1))

    def _positions(self, sizes: Shape) -> Shape:
        """As if the padding kept the map's size, which is near enough for a sample of the windows."""
        strides = self._node.attributes.get_ints("strides", [1] * len(sizes))
        return tuple(math.ceil(size / stride) for size, stride in zip(sizes, strides))

    def _flush(self) -> None:
        if self._waiting:
            rows = np.concatenate(self._waiting)
            blocks = self._in_blocks(rows.T.reshape(self._groups, self._depth, -1))
            self._sums += blocks @ blocks.swapaxes(1, 2)
            self._rows += len(rows)
            self._waiting = []

    def _in_blocks(self, array: Array, fill: float = 0) -> Array:
        """From (group, input, any) to (block, input, any)."""
        if lacking := self._blocks * self._width - self._depth:
            array = np.pad(array, ((0, 0), (0, lacking), (0, 0)), constant_values=fill)
        return np.ascontiguousarray(array).reshape(len(self._sums), self._width, -1)

    def steps(self, weight: Array, factors: Array) -> Array:
        """The weight in steps of its own INT8 scales, for inputs whose channels were divided by the factors."""
        self._flush()
        outputs = weight.shape[self._axis]
        scales = weight_scales(weight, self._axis, DType.INT8)[:, None]
        rows = np.moveaxis(weight, self._axis, 0).reshape(outputs, -1) / scales
        sizes = np.abs(rows)
        exact, fixed = (
            self._in_blocks(each.reshape(self._groups, -1, self._depth).swapaxes(1, 2))
            for each in (rows, sizes == sizes.max(1, keepdims=True))  # the largest sets the scale, so it must stay
        )
        moments: Array = self._sums if np.isfinite(self._sums).all() else np.zeros_like(self._sums)
        if (factors != 1).any():
            inputs = np.repeat(factors, math.prod(self._shape[2:])).astype(np.float32)
            divisors = self._in_blocks(inputs.reshape(self._groups, -1, 1), 1)
            moments = moments / divisors / divisors.swapaxes(1, 2)
        steps = _rounded(exact, fixed, moments, _DAMPING * (1 + 10 * self._width / max(self._rows, 1)))
        steps = steps.reshape(self._groups, -1, outputs // self._groups)[:, : self._depth].swapaxes(1, 2)
        return np.moveaxis(steps.reshape(np.moveaxis(weight, self._axis, 0).shape), 0, self._axis)


def _rounded(exact: Array, fixed: Array, moments: Array, damping: float) -> Array:
    """`exact` is (block, input, output). The largest inputs go first, while many are left to make up for them."""
    blocks, width = np.arange(len(exact))[:, None], exact.shape[1]
    diagonal = np.einsum("bii->bi", moments).astype(float)
    order = np.argsort(-diagonal, 1, kind="stable")
    exact, fixed, backwards = exact[blocks, order], fixed[blocks, order], order[:, ::-1]
    damped = moments[blocks[..., None], backwards[..., None], backwards[:, None]].astype(float)
    added = damping * diagonal[blocks, backwards] + 1e-4 * diagonal.mean(1, keepdims=True) + 1e-30
    np.einsum("bii->bi", damped)[...] += added
    root = np.linalg.cholesky(damped)[:, ::-1, ::-1]
    shares = (root / np.einsum("bii->bi", root)[:, None]).swapaxes(1, 2).astype(np.float32, order="C")  # [to, from]
    errors, largest = np.empty_like(exact), LARGEST[DType.INT8]
    for start in range(0, width, _RUN):
        run = slice(start, min(start + _RUN, width))
        owed = shares[:, run, :start] @ errors[:, :start]
        for index in range(run.start, run.stop):
            wanted = owed[:, index - start] + (shares[:, index, None, start:index] @ errors[:, start:index])[:, 0]
            wanted[fixed[:, index]] = 0
            wanted += exact[:, index]
            errors[:, index] = exact[:, index] - np.clip(np.rint(wanted), -largest, largest)
    return np.asarray(np.rint(exact - errors)[blocks, np.argsort(order, 1)])
