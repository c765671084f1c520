"""Chains of the blocks that transformers are made of, at random sizes."""

import math

from onnx import TensorProto

from roofline.fitting.maps import BATCHES
from roofline.fitting.net import Net, Value

_LENGTHS = (1, 16, 32, 49, 64, 77, 128, 128, 197, 256, 257, 384, 512, 577, 900, 1024, 1500, 2048)
_HEADS = (2, 3, 4, 6, 8, 8, 12, 12, 16, 16, 24, 32)
_HEAD_SIZES = (32, 32, 48, 64, 64, 64, 64, 80, 128, 128)


def _rms_norm(net: Net, x: Value) -> Value:
    mean = net.op("ReduceMean", net.op("Pow", x, net.constant(2)), axes=[-1], shape=(*x.shape[:-1], 1))
    scaled = net.op("Div", x, net.op("Sqrt", net.op("Add", mean, net.constant(1e-5))))
    return net.op("Mul", scaled, net.weight(x.shape[-1]))


def _rotated(net: Net, x: Value) -> Value:
    first, second = net.split(x, 2, axis=3)
    turned = net.concat([net.op("Neg", second), first], axis=3)
    return net.op("Add", *(net.op("Mul", part, net.weight(*x.shape[2:])) for part in (x, turned)))


def _by_head(net: Net, x: Value, heads: int, *, bias: bool) -> list[Value]:
    """Q, K and V, from three products or from one."""
    batch, length, width = x.shape
    if net.chance(0.6):
        parts = [net.linear(x, width, bias=bias) for _ in range(3)]
    else:
        parts = net.split(net.linear(x, 3 * width, bias=bias), 3, axis=2)
    return [net.transpose(net.reshape(part, batch, length, heads, width // heads), 0, 2, 1, 3) for part in parts]


def _attention(net: Net, x: Value, heads: int, *, decoder: bool) -> Value:
    batch, length, width = x.shape
    queries, keys, values = _by_head(net, x, heads, bias=not decoder)
    if decoder:
        queries, keys = _rotated(net, queries), _rotated(net, keys)
    if length == 1:  # a cache
        past = (batch, heads, net.pick((127, 511, 1023)), width // heads)
        keys, values = (net.concat([net.input(past), new], axis=2) for new in (keys, values))
    shape = (batch, heads, length, keys.shape[2])
    scores = net.op("MatMul", queries, net.transpose(keys, 0, 1, 3, 2), shape=shape)
    scores = net.op("Mul", scores, net.constant(math.sqrt(heads / width)))
    # A mask of padding or of the future, a bias for each head, or nothing.
    full = [(1, 1, *shape[2:]), (1, *shape[1:])]
    added = net.pick([None, None, (batch, 1, 1, shape[3]), *full], rare=full if length % 8 else full[1:])
    if added:
        scores = net.op("Add", scores, net.input(added) if added[2] == 1 else net.weight(*added))
    mixed = net.op("MatMul", net.op("Softmax", scores, axis=-1), values, shape=queries.shape)
    return net.linear(net.reshape(net.transpose(mixed, 0, 2, 1, 3), *x.shape), width, bias=not decoder)


def _feed_forward(net: Net, x: Value, *, decoder: bool) -> Value:
    inner = round(x.shape[-1] * net.pick((2, 8 / 3, 4, 4)) / 64) * 64
    if decoder:
        gate = net.activation(net.linear(x, inner, bias=False), "SiLU")
        return net.linear(net.op("Mul", gate, net.linear(x, inner, bias=False)), x.shape[-1], bias=False)
    return net.linear(net.activation(net.linear(x, inner), net.pick(("GELU", "GELU", "Relu"))), x.shape[-1])


def _embedded(net: Net, batch: int, length: int, width: int, *, patches: bool) -> Value:
    side, patch = math.isqrt(length), net.pick((4, 14, 16, 16))
    if patches and side > 1 and batch * 3 * (side * patch) ** 2 < net.largest and net.chance(0.4):
        image = net.input((batch, 3, side * patch, side * patch))
        x = net.transpose(net.reshape(net.conv(image, width, (patch, patch), patch), batch, width, side**2), 0, 2, 1)
    elif net.chance(0.5):
        ids = net.input((batch, length), TensorProto.INT32)
        x = net.op("Gather", net.weight(4096, width), ids, shape=(batch, length, width))
    else:
        x = net.input((batch, length, width))
    return net.op("Add", x, net.weight(*x.shape[1:]))


def _head(net: Net, x: Value) -> Value:
    batch, length, width = x.shape
    if net.chance(0.3):  # a vocabulary is seldom a multiple of 8
        words = min(net.pick((1000, 8191, 30522, 32000)), net.largest // width, 4 * net.largest // (batch * length))
        return net.linear(x, words // 8 * 8 if net.usual else words, bias=False)
    if net.chance(0.4):
        return net.op("Softmax", net.linear(net.op("ReduceMean", x, axes=[1], shape=(batch, 1, width)), 1000), axis=-1)
    return net.transpose(x, 0, 2, 1) if net.chance(0.3) else x


def add_chain(net: Net, *, patches: bool) -> None:
    """With no `patches`, it has no convolution."""
    while True:
        batch, length, heads = net.pick(BATCHES), net.pick(_LENGTHS, rare=(1, 16)), net.pick(_HEADS)
        width = heads * net.pick(_HEAD_SIZES, rare=(48, 80, 128))
        activations = batch * max(4 * length * width, heads * length**2 // 8, 1024 * width if length == 1 else 0)
        if activations > net.largest / 40 and max(activations, width**2) <= net.largest:
            break
    x = _embedded(net, batch, length, width, patches=patches)
    decoder = net.chance(0.25)
    if decoder or net.chance(0.6):  # each norm before its block
        norm = _rms_norm if decoder else Net.layer_norm
        x = net.op("Add", x, _attention(net, norm(net, x), heads, decoder=decoder))
        x = norm(net, net.op("Add", x, _feed_forward(net, norm(net, x), decoder=decoder)))
    else:
        x = net.layer_norm(x)
        x = net.layer_norm(net.op("Add", x, _attention(net, x, heads, decoder=False)))
        x = net.layer_norm(net.op("Add", x, _feed_forward(net, x, decoder=False)))
    net.output(_head(net, x))
