"""Operators that sample a feature map between its points."""

import math
from collections.abc import Iterable

import numpy as np

from roofline.ir import Node
from roofline.ops.registry import register
from roofline.opspec import Trait, Use, Work
from roofline.terms import Family


def _taps(mode: str) -> int:
    """Along one axis."""
    if "cubic" in mode:
        return 4
    return 2 if "linear" in mode else 1


def _interpolation_flops(taps: int, outputs: int) -> int:
    return 2 * taps * outputs if taps > 1 else 0


def _scaled(node: Node, scales: Iterable[float]) -> list[list[int]]:
    """In FP32, as runtimes compute it: 10 x 0.7 is 7 there, and 6 by ONNX's own rule."""
    sizes = list(node.inputs[0].shape)
    for axis, scale in zip(node.attrs.get("axes") or range(len(sizes)), scales):
        sizes[axis] = int(np.float32(sizes[axis]) * np.float32(scale))
    return [sizes]


def _resize_shapes(node: Node) -> list[list[int]] | None:
    """The scales are an attribute in opset 7, the second input in 9 and 10, and the third from then on."""
    if "scales" in node.attrs:
        return _scaled(node, node.attrs["scales"])
    scales = node.input(2 if len(node.inputs) > 2 else 1).value
    return _scaled(node, scales) if scales is not None and scales.size else None


@register(
    "Resize", shapes=_resize_shapes, uses=[Use.DATA], rest=Use.SHAPE, traits=[Trait.PICKS, Trait.INT8, Trait.SPATIAL]
)
@register("Upsample", shapes=_resize_shapes, uses=[Use.DATA], rest=Use.SHAPE, traits=[Trait.PICKS, Trait.SPATIAL])
def resize(node: Node) -> Work:
    x, y = node.inputs[0], node.outputs[0]
    along = _taps(node.attrs.get("mode", "nearest"))
    taps = 1
    for before, after in zip(x.shape, y.shape):
        # To shrink with no aliasing, the filter widens by the same factor.
        stretch = before / after if node.attrs.get("antialias") and before > after > 0 else 1
        if before != after:
            taps *= math.ceil(along * stretch)
    return Work(vector_flops=_interpolation_flops(taps, y.size), family=Family.RESIZE, reads={0: taps * y.size})


@register("GridSample")
def grid_sample(node: Node) -> Work:
    y = node.outputs[0]
    taps = _taps(node.attrs.get("mode", "linear")) ** (len(y.shape) - 2)
    return Work(vector_flops=_interpolation_flops(taps, y.size), reads={0: taps * y.size})


@register("AffineGrid")
def affine_grid(node: Node) -> Work:
    return Work(vector_flops=2 * node.outputs[0].shape[-1] * node.outputs[0].size)


@register("RoiAlign", "MaxRoiPool")
def region_pool(node: Node) -> Work:
    """An adaptive sampling ratio depends on the boxes; 2 is what detectors use when they fix it."""
    samples = (node.attrs.get("sampling_ratio") or 2) ** 2 * node.outputs[0].size
    return Work(vector_flops=_interpolation_flops(4, samples), reads={0: 4 * samples})
