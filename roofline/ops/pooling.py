"""Pooling."""

import math

from roofline.ir import Node, Shape
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import window_positions
from roofline.opspec import ContradictionError, Trait, Use, Work
from roofline.terms import Family

# Before it, their definitions keep a last window that starts in the padding. No runtime does.
_PLAIN = [Trait.INT8, Trait.SPATIAL]
_SOUND_OPSET = 22


def check_window_fits(node: Node) -> None:
    if 0 in node.outputs[0].shape[2:] and 0 not in node.inputs[0].shape:
        raise ContradictionError("the input is smaller than its window")


def _map_sizes(node: Node) -> Shape:
    shape = node.inputs[0].shape
    return shape[1:-1] if node.attrs.get("channels_last") else shape[2:]


def _quantized_shapes(node: Node) -> list[Shape]:
    shape, sizes = node.inputs[0].shape, _map_sizes(node)
    pooled = window_positions(node, sizes, node.attrs.get("kernel_shape", sizes))
    return [(shape[0], *pooled, shape[-1]) if node.attrs.get("channels_last") else (*shape[:2], *pooled)]


@register("MaxPool", opset=_SOUND_OPSET, check=check_window_fits, traits=[*_PLAIN, Trait.PICKS, Trait.COMMUTES])
@register("AveragePool", opset=_SOUND_OPSET, check=check_window_fits, traits=_PLAIN)
@register(
    "QLinearAveragePool",
    domain=MICROSOFT,
    shapes=_quantized_shapes,
    uses=[Use.DATA],
    rest=Use.SETTING,
    traits=[Trait.INTEGER],
)
def pool(node: Node) -> Work:
    """A window can be far larger than the map, as exporters write a global pooling. It reads only what is there."""
    window = node.attrs["kernel_shape"]
    dilations = node.attrs.get("dilations", [1] * len(window))
    taps = math.prod(min(n, math.ceil(size / d)) for n, size, d in zip(window, _map_sizes(node), dilations))
    return Work(vector_flops=node.outputs[0].size * taps, family=Family.POOL)


@register("LpPool", opset=_SOUND_OPSET)
def lp_pool(node: Node) -> Work:
    """A power and a sum for each tap."""
    return Work(vector_flops=2 * pool(node).vector_flops, family=Family.POOL)


@register("GlobalMaxPool", traits=[*_PLAIN, Trait.PICKS])
@register("GlobalAveragePool", traits=_PLAIN)
@register(
    "QLinearGlobalAveragePool",
    domain=MICROSOFT,
    shapes=_quantized_shapes,
    uses=[Use.DATA],
    rest=Use.SETTING,
    traits=[Trait.INTEGER],
)
def global_pool(node: Node) -> Work:
    return Work(vector_flops=node.inputs[0].size, family=Family.POOL)


@register("GlobalLpPool")
def global_lp_pool(node: Node) -> Work:
    return Work(vector_flops=2 * node.inputs[0].size, family=Family.POOL)
