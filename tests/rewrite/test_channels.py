"""Rescaling a stream's channels changes no FP32 result, and rounding with compensation cancels errors."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest

from roofline.rewrite.channels import find_streams, rescaled
from roofline.rewrite.convert import in_fp32
from roofline.rewrite.load import open_model
from roofline.rewrite.save import save_model
from tests.models import ints, model, run, workload
from tests.rewrite.generated import generate

IMAGE = "(float[2,8,6,6] x) => (float[2,8,?,?] y)"
TOKENS = "(float[2,8,8] x) => (float[2,8,8] y)"  # square, so that no rule can tell the axes by their sizes
CONVS = {"u": (8, 8, 1, 1), "v": (8, 8, 1, 1), "w": (8, 8, 1, 1), "g": (8, 4, 3, 3), "d": (8, 1, 3, 3)}
CONVS |= {"wide": (8, 16, 1, 1), "tall": (16, 8, 1, 1)}
MATRICES = {"m": (8, 8), "n": (8, 8), "o": (8, 8)}
VECTORS = {"b": (8,), "c": (8,), "e": (8,), "variance": np.ones(8, np.float32)}
OTHERS = {"six": np.float32(6), "flat": ints(-1, 8), "cube": ints(2, 8, 8), "yes": np.array(True)}


def opened(proto, **sizes):
    graph = workload(proto, **sizes).graph
    source = in_fp32(open_model(proto, graph))
    shapes = {tensor.name: tensor.shape for node in graph.nodes for tensor in (*node.inputs, *node.outputs)}
    return source, find_streams(source, shapes)


def assert_same_results(source, streams, feeds, folder):
    random = np.random.default_rng(0)
    save_model(
        rescaled(source, [(each, 2 ** random.uniform(-4, 4, each.width)) for each in streams]), folder / "b.onnx"
    )
    save_model(source, folder / "a.onnx")  # second, to show that it was left as it was
    assert ((folder / "a.onnx").read_bytes() != (folder / "b.onnx").read_bytes()) == bool(streams)
    for expected, actual in zip(run(folder / "a.onnx", feeds), run(folder / "b.onnx", feeds), strict=True):
        bound = 1e-4 if expected.dtype == np.float32 else 2e-3
        assert np.linalg.norm(expected.astype(float) - actual) <= bound * np.linalg.norm(expected.astype(float))


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROOFLINE_SEEDS", "40"))))
def test_generated_models_keep_their_results(seed, tmp_path):
    proto, feeds = generate(seed)
    assert_same_results(*opened(proto, batch=1 + seed % 2), feeds, tmp_path)


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        (IMAGE, "p = Conv(x, u, b) q = Relu(p) r = MaxPool<kernel_shape=[2,2]>(q) y = Conv(r, v)", ["pqr"]),
        (IMAGE, "p = Conv(x, u) q = Conv(p, v) r = Add(p, q) s = LeakyRelu(r) y = Conv(s, w)", ["pqrs"]),
        (IMAGE, "p = Conv(x, u) q = Conv<group=2>(p, g) r = Conv<group=8>(q, d, b) y = Conv(r, v)", ["p", "q", "r"]),
        (IMAGE, "p = Conv(x, u) q = BatchNormalization(p, b, c, e, variance) z = Conv(p, v) y = Add(q, z)", ["p"]),
        (IMAGE, "p = BatchNormalization(x, b, c, e, variance) q = Relu(p) y = Conv(q, v)", ["pq"]),
        (
            IMAGE,
            "p = Conv(x, u) q = ReduceMean<axes=[2,3]>(p) z = Conv(q, v) k = Sigmoid(z) r = Mul(k, p) y = Conv(r, w)",
            ["pqr"],
        ),
        (IMAGE, "p = Conv(x, u) q = Clip(p, , six) y = Conv(q, v)", []),
        (IMAGE, "p = Conv(x, u) q = Sigmoid(p) r = Mul(p, q) y = Conv(r, v)", []),
        (IMAGE, "p = Conv(x, u) q = Mul(p, p) y = Conv(q, v)", []),
        (IMAGE, "p = Conv(x, u) q = Add(p, six) y = Conv(q, v)", []),
        (IMAGE, "p = Conv(x, u) q = Add(p, x) y = Conv(q, v)", []),
        (IMAGE, "p = Conv(x, u) q = Relu(p) y = Conv(q, u)", []),
        (IMAGE, "y = Conv(x, u) q = Conv(y, v)", []),
        (IMAGE, "p = Conv(x, u) q = Conv(p, v) r = Tanh(p) y = Add(q, r)", []),
        (
            IMAGE,
            """p = Conv(x, u) q = Conv(p, v)
               y = If<then_branch = t () => (float[2,8,6,6] i) { i = Relu(p) },
                      else_branch = f () => (float[2,8,6,6] j) { j = Neg(q) }>(yes)""",
            [],
        ),
        (TOKENS, "p = LayerNormalization(x, b, c) q = MatMul(p, m) r = MatMul(p, n) y = Add(q, r)", ["p"]),
        (
            TOKENS,
            "p = Mul(x, b) q = Add(p, c) r = Reshape(q, flat) s = Gemm<transB=1>(r, m) y = Reshape(s, cube)",
            ["pqr"],
        ),
        (TOKENS, "p = MatMul(x, m) q = MatMul(x, n) k = Sigmoid(q) r = Mul(k, p) y = MatMul(r, o)", ["pr"]),
        (TOKENS, "p = LayerNormalization(x, b, c) q = Transpose<perm=[0,2,1]>(p) y = MatMul(q, m)", []),
        (TOKENS, "p = LayerNormalization(x, b, c) q = MatMul(p, m) r = Add(p, q) y = LayerNormalization(r, e)", ["p"]),
        (TOKENS, "p = Tanh(x) q = MatMul(p, m) y = Add(p, q)", ["p"]),
        (TOKENS, "p = Tanh(x) q = Reshape(p, flat) r = Gemm(q, m) s = Reshape(r, cube) y = Add(p, s)", ["pq"]),
        (TOKENS, "p = Softmax(x) y = MatMul(p, m)", []),
        (IMAGE, "p = Conv(x, u) q = Conv(x, v, b) r = Concat<axis=1>(p, q) y = Conv(r, wide)", ["pr", "qr"]),
        (IMAGE, "p = Conv(x, u) r = Concat<axis=1>(x, p) s = Relu(r) y = Conv<group=2>(s, v)", ["prs"]),
        (IMAGE, "p = Conv(x, u) q = Relu(p) r = Concat<axis=-3>(p, q) y = Conv(r, wide)", ["pqr"]),
        (IMAGE, "p = Conv(x, u) q = Conv(x, v) r = Concat<axis=2>(p, q) y = Conv(r, w)", []),
        (
            IMAGE,
            "p = Conv(x, u) q = Conv(x, v) r = Concat<axis=1>(p, q) s = Conv(x, tall) t = Add(r, s) y = Conv(t, wide)",
            ["prst", "qrst"],
        ),
    ],
)
def test_what_passes_a_scale_and_what_blocks_it(signature, body, expected, tmp_path):
    proto = model(signature, body, **CONVS, **MATRICES, **VECTORS, **OTHERS)
    source, streams = opened(proto)
    assert ["".join(sorted(stream.axes)) for stream in streams] == expected
    x = np.random.default_rng(1).standard_normal((2, 8, 6, 6) if signature == IMAGE else (2, 8, 8), np.float32)
    assert_same_results(source, streams, {"x": x}, tmp_path)


def test_rescaled_weights_are_not_held_in_memory(tmp_path):
    count, size = 24, 512 * 512 * 4
    body = " ".join(f"t{index + 1} = MatMul(t{index}, w{index})" for index in range(count))
    weights = {f"w{index}": (512, 512) for index in range(count)}
    onnx.save(model(f"(float[2,512] t0) => (float[2,512] t{count})", body, **weights), path := tmp_path / "m.onnx")
    source, streams = opened(path)
    assert len(streams) == count - 1
    tracemalloc.start()
    save_model(rescaled(source, [(stream, [2.0] * 512) for stream in streams]), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * size
