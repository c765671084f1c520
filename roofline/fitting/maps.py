"""Chains of the blocks that convolutional networks are made of, at random sizes."""

import math
from collections.abc import Callable, Sequence

from roofline.cost.traffic import padded
from roofline.fitting.net import Net, Value

Block = Callable[[Net, Value, str], Value]  # gets the chain's activation
BATCHES = (1, 1, 1, 1, 2, 4, 8, 16, 32, 32, 64)
_ACTIVATIONS = ("Relu", "Relu", "Relu", "Relu", "SiLU", "SiLU", "SiLU", "Relu6", "HardSwish", "LeakyRelu")
_SIDES = (7, 7, 10, 14, 14, 17, 20, 20, 28, 32, 40, 56, 64, 80, 112, 160, 256)
_USUAL_WIDTHS = (16, 24, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
_AWKWARD = 0.08  # the share of widths that are no multiple of 8


def width_near(net: Net, channels: float, multiple: int | None = None) -> int:
    if net.usual:
        width = min(_USUAL_WIDTHS, key=lambda width: abs(math.log(width / channels)))
        return padded(width, multiple or 1)
    multiple = multiple or (2 if net.chance(_AWKWARD) else net.pick((8, 16, 32, 32, 64) if channels > 56 else (8, 16)))
    return max(round(min(channels, 2048) * net.between(0.8, 1.25) / multiple), 1) * multiple


def _usual_channels(positions: int) -> float:
    return 4000 / math.pow(positions, 0.42)


def usual_width(net: Net, x: Value) -> int:
    """Between this map's and one that is usual at its resolution, so that a chain does not drift away."""
    positions = math.prod(x.shape[2:])
    usual = min(_usual_channels(positions), net.largest / (x.shape[0] * positions))
    return width_near(net, math.sqrt(usual * x.shape[1]) * net.between(0.5, 2))


def _stride(net: Net, x: Value) -> int:
    return 2 if min(x.shape[2:]) >= 14 and net.chance(0.3) else 1


def plain(net: Net, x: Value, act: str) -> Value:
    for _ in range(2):
        x = net.activation(net.conv(x, usual_width(net, x), net.pick((1, 3, 3)), _stride(net, x)), act)
    return x


def odd_window(net: Net, x: Value, act: str) -> Value:
    if net.chance(0.3):
        return net.activation(net.conv(x, usual_width(net, x), 3, dilations=[net.pick((2, 4))] * 2), act)
    return net.activation(net.conv(x, usual_width(net, x), net.pick(((5, 5), (1, 7), (7, 1), (1, 3)))), act)


def _with_residual(net: Net, y: Value, x: Value, act: str) -> Value:
    """A Relu goes after the sum, as in a ResNet, and any other activation before it."""
    if act == "Relu":
        return net.op("Relu", net.op("Add", y, x))
    return net.op("Add", net.activation(y, act), x)


def basic(net: Net, x: Value, act: str) -> Value:
    y = net.activation(net.conv(x, usual_width(net, x), 3), act)
    return _with_residual(net, net.conv(y, x.shape[1], 3), x, act)


def bottleneck(net: Net, x: Value, act: str) -> Value:
    inner = width_near(net, x.shape[1] / 2)
    x = net.activation(net.conv(x, 4 * inner, 1, _stride(net, x)), act)
    y = net.activation(net.conv(net.activation(net.conv(x, inner), act), inner, 3), act)
    return _with_residual(net, net.conv(y, 4 * inner), x, act)


def grouped(net: Net, x: Value, act: str) -> Value:
    each = net.pick((4, 8, 8, 16, 16, 24, 32, 48, 64), rare=(4, 24, 48, 64))
    width = max(width_near(net, x.shape[1], each), 2 * each)
    y = net.activation(net.conv(x, width), act)
    return net.activation(net.conv(y, width, 3, _stride(net, x), group=width // each), act)


def separable(net: Net, x: Value, act: str) -> Value:
    y = net.conv(x, x.shape[1], net.pick((3, 3, 3, 5, 7)), _stride(net, x), group=x.shape[1])
    return net.activation(net.conv(net.activation(y, net.pick((act, None))), usual_width(net, y)), act)


def inverted(net: Net, x: Value, act: str) -> Value:
    """MobileNet's and EfficientNet's, with or without a squeeze and excitation."""
    wide = width_near(net, x.shape[1] * 2, 8)
    x = net.conv(x, width_near(net, wide / 5, 8))
    y = net.activation(net.conv(x, wide), act)
    y = net.activation(net.conv(y, wide, net.pick((3, 3, 5)), _stride(net, x), group=wide), act)
    if net.chance(0.4):
        squeezed = net.activation(net.conv(net.global_pool(y), width_near(net, wide / 8, 4)), act)
        y = net.op("Mul", y, net.op("Sigmoid", net.conv(squeezed, wide)))
    y = net.conv(y, x.shape[1])
    return net.op("Add", y, x) if y.shape == x.shape else y


def cross_stage(net: Net, x: Value, act: str) -> Value:
    """A detector's: half of the channels go round a residual block."""
    half = width_near(net, x.shape[1] / 2, 16)
    parts = net.split(net.activation(net.conv(x, 2 * half), act), 2)
    y = net.activation(net.conv(net.activation(net.conv(parts[1], half, 3), act), half, 3), act)
    parts.append(net.op("Add", parts[1], y) if net.chance(0.6) else y)
    return net.activation(net.conv(net.concat(parts), usual_width(net, x)), act)


def branches(net: Net, x: Value, act: str) -> Value:
    return net.concat([net.activation(net.conv(x, width_near(net, x.shape[1] / 2, 16), size), act) for size in (1, 3)])


def dense(net: Net, x: Value, act: str) -> Value:
    x = net.concat([x, net.conv(x, 32, 3)])
    return net.op("Relu", net.op("BatchNormalization", x, *(net.weight(x.shape[1]) for _ in range(4))))


def pooled(net: Net, x: Value, act: str) -> Value:
    if net.chance(0.2) or min(x.shape[2:]) < 7:
        return net.conv(net.concat([x, net.pool(x, "MaxPool", 5 if len(x.shape) == 4 else 3, 1)]), usual_width(net, x))
    op, size, stride = net.pick((("MaxPool", 2, 2), ("MaxPool", 3, 2), ("AveragePool", 2, 2), ("AveragePool", 3, 1)))
    return net.activation(net.conv(net.pool(x, op, size, stride), usual_width(net, x), net.pick((1, 3))), act)


def _doubled(x: Value, channels: int) -> tuple[int, ...]:
    return x.shape[0], channels, *(2 * side for side in x.shape[2:])


def resized(net: Net, x: Value, act: str) -> Value:
    x = net.activation(net.conv(x, width_near(net, x.shape[1] / 3, 16)), act)
    scales = Value("", ()), net.constant([1, 1, 2, 2])
    x = net.op("Resize", x, *scales, mode=net.pick(("nearest", "linear")), shape=_doubled(x, x.shape[1]))
    return net.activation(net.conv(x, usual_width(net, x), net.pick((1, 3))), act)


def transposed(net: Net, x: Value, act: str) -> Value:
    size, filters = net.pick((2, 2, 4)), width_near(net, x.shape[1] / 3, 16)
    weights = net.weight(x.shape[1], filters, size, size), net.weight(filters)
    y = net.op("ConvTranspose", x, *weights, strides=[2, 2], pads=[size // 2 - 1] * 4, shape=_doubled(x, filters))
    return net.op("Relu", y)


def shuffled(net: Net, x: Value, act: str) -> Value:
    batch, channels, *sides = x.shape
    kept, other = net.split(x, 2)
    y = net.reshape(net.concat([kept, net.op("Relu", net.conv(other, channels // 2))]), batch, 2, channels // 2, *sides)
    return net.conv(net.reshape(net.transpose(y, 0, 2, 1, 3, 4), *x.shape), usual_width(net, x))


def channels_last(net: Net, x: Value, act: str) -> Value:
    """Products along the channels of a feature map, behind a wide depthwise window."""
    x = net.conv(x, width_near(net, x.shape[1] / 2, 32))
    y = net.layer_norm(net.transpose(net.conv(x, x.shape[1], 7, group=x.shape[1]), 0, 2, 3, 1))
    y = net.linear(net.activation(net.linear(y, net.pick((2, 4, 4)) * x.shape[1]), "GELU"), x.shape[1])
    return net.op("Add", x, net.transpose(y, 0, 3, 1, 2))


# The commoner ones are listed more than once.
BLOCKS_2D: tuple[Block, ...] = (
    *(plain, inverted, separable, pooled) * 3,
    *(basic, bottleneck, grouped, cross_stage, resized) * 2,
    *(odd_window, branches, dense, transposed, shuffled),
)
BLOCKS_OF_ANY_RANK: tuple[Block, ...] = (plain, plain, basic, bottleneck, separable, pooled)


def _stem(net: Net, act: str) -> Value:
    side = net.pick((224, 224, 256, 299, 384, 512, 640, 1024))
    size, stride, filters = net.pick(
        ((3, 2, 32), (3, 2, 16), (3, 2, 48), (7, 2, 64), (3, 1, 32), (6, 2, 32), (4, 4, 96))
    )
    batch = net.pick([n for n in BATCHES if n == 1 or n * filters * (side // stride) ** 2 <= 2 * net.largest])
    return net.activation(
        net.conv(net.input((batch, net.pick((3, 3, 3, 1), rare=(1,)), side, side)), filters, size, stride), act
    )


def _feature_map(net: Net, rank: int) -> Value:
    while True:
        side = net.pick(_SIDES)
        wide = side if net.chance(0.7) else side * 4 // 3
        sides = {1: (side * side,), 2: (side, wide), 3: (max(side // 4, 2), side // 2 + 3, side // 2 + 3)}[rank]
        shape = (net.pick(BATCHES), width_near(net, _usual_channels(math.prod(sides)) * net.between(0.4, 2)), *sides)
        if net.largest / 40 < math.prod(shape) <= net.largest:
            return net.input(shape)


def _head(net: Net, x: Value) -> Value:
    """A classifier's, a detector's, or none."""
    batch, channels, *sides = x.shape
    if net.chance(0.5):
        classes = net.pick((10, 100, 1000, 1000))
        features = net.op("Flatten", net.global_pool(x), shape=(batch, channels))
        return net.op(
            "Gemm", features, net.weight(classes, channels), net.weight(classes), transB=1, shape=(batch, classes)
        )
    if net.chance(0.5):
        return x
    classes = net.pick((4, 21, 64, 80, 85), rare=(4, 21, 85))
    scores = net.reshape(net.conv(x, classes), batch, classes, math.prod(sides))
    return net.op("Sigmoid", scores) if net.chance(0.5) else net.op("Softmax", scores, axis=1)


def add_chain(net: Net, blocks: Sequence[Block], count: int, rank: int = 2) -> None:
    act = net.pick(_ACTIVATIONS)
    x = _stem(net, act) if rank == 2 and net.chance(0.35) else _feature_map(net, rank)
    for _ in range(count):
        x = net.pick(blocks, rare=(shuffled, odd_window))(net, x, act)
        if math.prod(x.shape) > 2 * net.largest and min(x.shape[2:]) > 3:
            x = net.pool(x, "MaxPool", 3, 2)
    net.output(_head(net, x))
