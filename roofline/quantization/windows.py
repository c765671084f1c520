"""The windows that a convolution reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from roofline.ir import Shape


@dataclass(frozen=True)
class Windows:
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape  # the padding
    sizes: Shape  # of the map that is read
    positions: Shape  # of the windows on it

    @classmethod
    def of(cls, node: ir.Node, kernel: Shape, sizes: Shape, positions: Shape) -> "Windows":
        strides, dilations = (tuple(node.attributes.get_ints(n, [1] * len(kernel))) for n in ("strides", "dilations"))
        before = tuple(node.attributes.get_ints("pads", [0] * len(kernel)))[: len(kernel)]
        if (mode := node.attributes.get_string("auto_pad", "")).startswith("SAME"):
            axes = zip(kernel, strides, dilations, sizes, positions)
            totals = [max((count - 1) * stride + (k - 1) * gap + 1 - size, 0) for k, stride, gap, size, count in axes]
            before = tuple((total + (mode == "SAME_LOWER")) // 2 for total in totals)
        return cls(kernel, strides, dilations, before, sizes, positions)

    def taps(self) -> Iterator[tuple[int, Any, Any]]:
        """Each tap's number, the windows in which it lies on the map, and where on the map that is: both as indices."""
        for number, tap in enumerate(np.ndindex(*self.kernel)):
            windows, places = zip(*(self._along(axis, index) for axis, index in enumerate(tap)))
            yield number, (..., *windows), (..., *places)

    def _along(self, axis: int, tap: int) -> tuple[slice, slice]:
        offset, stride = tap * self.dilations[axis] - self.before[axis], self.strides[axis]
        first = max(-(offset // stride), 0)
        count = max(min(self.positions[axis], (self.sizes[axis] - 1 - offset) // stride + 1) - first, 0)
        start = first * stride + offset
        return slice(first, first + count), slice(start, start + count * stride, stride)
