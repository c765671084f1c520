"""Convolutions."""

import math

from roofline.ir import ABSENT, Form, Node
from roofline.ops.matmul import BIASED, QLINEAR, fused_activation, second_factor
from roofline.ops.pooling import check_window_fits
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import like, window_positions
from roofline.opspec import ContradictionError, Product, Trait, Use, Work
from roofline.terms import Family


def _check_conv(node: Node) -> None:
    channels = node.inputs[1].shape[1] * node.attrs.get("group", 1)
    if node.inputs[0].shape[1] != channels:
        raise ContradictionError(f"its weights take {channels} channels")
    check_window_fits(node)


def _fused_conv_shapes(node: Node) -> list[Form]:
    x, (filters, _, *window) = node.inputs[0], node.inputs[1].shape
    return [like(x, (x.shape[0], filters, *window_positions(node, x.shape[2:], window)))]


@register("Conv", check=_check_conv, uses=BIASED, traits=[Trait.HEAVY, Trait.INT8, Trait.WEIGHS])
@register("ConvInteger", uses=(Use.FACTOR, Use.FACTOR), rest=Use.SETTING, traits=[Trait.HEAVY, Trait.INTEGER])
@register("QLinearConv", uses=(*QLINEAR, Use.BIAS), traits=[Trait.HEAVY, Trait.INTEGER])
@register("DeformConv", uses=(Use.FACTOR, Use.FACTOR, Use.DATA, Use.BIAS), traits=[Trait.HEAVY])
@register("FusedConv", domain=MICROSOFT, shapes=_fused_conv_shapes, uses=BIASED)
def conv(node: Node) -> Work:
    x, y = node.inputs[0], node.outputs[0]
    filters, channels, *window = second_factor(node).shape
    groups = node.attrs.get("group", 1)
    product = Product(y.size // filters, filters // groups, channels, math.prod(window), groups)
    # A stride longer than the window skips input.
    seen = math.prod(min(size, out * taps) for size, out, taps in zip(x.shape[2:], y.shape[2:], window))
    flops, transcendentals = fused_activation(node)
    if node.op == "DeformConv":  # each tap is a bilinear sample
        flops += 8 * product.m * product.taps * channels * groups
    return Work.of(
        Family.DEPTHWISE if channels == 1 and groups > 1 else Family.CONV,
        product,
        vector_flops=flops,
        transcendentals=transcendentals,
        reads={0: x.shape[0] * x.shape[1] * seen},
    )


def _check_conv_transpose(node: Node) -> None:
    channels = node.inputs[1].shape[0]
    if node.inputs[0].shape[1] != channels:
        raise ContradictionError(f"its weights take {channels} channels")


# Not INT8: with Q/DQ on one, TensorRT 8.6 failed to build a U-Net block.
@register("ConvTranspose", check=_check_conv_transpose, uses=BIASED, traits=[Trait.HEAVY])
def conv_transpose(node: Node) -> Work:
    """Each input element is scattered through the window, so the count follows the input."""
    channels, filters, *window = node.inputs[1].shape
    groups = node.attrs.get("group", 1)
    product = Product(node.inputs[0].size // channels, filters, channels // groups, math.prod(window), groups)
    flops, _ = fused_activation(node)
    return Work.of(Family.DEPTHWISE if channels == groups > 1 else Family.CONV, product, vector_flops=flops)


@register("CausalConvWithState", uses=BIASED)
def causal_conv(node: Node) -> Work:
    y, (channels, _, taps) = node.outputs[0], node.inputs[1].shape
    flops = y.size if node.input(2) is not ABSENT else 0
    if node.attrs.get("activation", "none") != "none":  # SiLU
        flops += 2 * y.size
    return Work.of(Family.DEPTHWISE, Product(y.size // channels, 1, 1, taps, channels), vector_flops=flops)
