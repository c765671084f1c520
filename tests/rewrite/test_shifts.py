"""A shifted model must give what unsigned 8-bit pairs give on the original."""

import numpy as np
import pytest

from roofline.layers.placement import Placement
from roofline.quantization.simulation import with_ready_weights
from roofline.rewrite.load import open_model
from roofline.rewrite.qdq import add_pairs
from roofline.rewrite.save import save_model
from roofline.rewrite.shifts import find_shifts, with_shifts
from roofline.terms import DType
from tests.models import model, run

STEP = 2.0**-6
RANDOM = np.random.default_rng(0)


def on_steps(*shape, axis=0):
    """Weights that INT8 holds exactly."""
    steps = RANDOM.integers(-126, 127, shape)
    np.moveaxis(steps, axis, 0)[(slice(None), *[0] * (len(shape) - 1))] = 127
    return np.float32(steps / 256)


WEIGHTS = {name: on_steps(8, 8, 1, 1) for name in "uvw"} | {"k": on_steps(8, 4, 3, 3), "m": on_steps(6, 6, axis=1)}
WEIGHTS |= {"n": on_steps(5, 288), "b": (8,), "c": (6,), "step": np.float32(STEP), "zero": np.uint8(0)}
UNSIGNED = "q = QuantizeLinear(rr, step, zero) r = DequantizeLinear(q, step, zero)"


def build(body):
    return model("(float[2,8,6,6] x) => (float[] y)", body, **WEIGHTS)


def placed(edges):
    edges = {(edge[0], int(edge[1])) for edge in edges.split()}
    return edges, Placement(DType.INT8, frozenset(edges), {(name, 1): DType.INT8 for name, _ in edges if name in "yz"})


@pytest.mark.parametrize(
    ("before", "after", "edges"),
    [
        ("a = Conv(x, u, b)", "y = Conv(r, v, b)", "y0"),
        ("a = Conv(x, u)", "y = Conv<group=2, strides=[2,2]>(r, k)", "y0"),
        ("e = Conv(x, u) a = Add(x, e)", "z = Conv(r, v) s = Add(z, r) y = Conv(s, w)", "z0 s1"),
        ("a = Conv(x, u)", "f = Flatten(r) y = Gemm<transB=1>(f, n)", "y0"),
        ("e = Mul(x, x) a = Add(c, e)", "z = MatMul(r, m) y = Add(z, c)", "z0"),
    ],
)
def test_a_shift_gives_all_256_steps_exactly(before, after, edges, tmp_path):
    (edges, placement), x = placed(edges), RANDOM.standard_normal((2, 8, 6, 6), np.float32)
    limits = dict.fromkeys(edges, 255 * STEP * (1 - 1e-6))
    shifted, limits = with_shifts(open_model(build(f"{before} r = Relu(a) {after}")), placement, limits)
    add_pairs(shifted, placement, limits.__getitem__)
    assert "Relu" not in {node.op_type for node in shifted.graph}
    save_model(shifted, tmp_path / "shifted.onnx")
    save_model(with_ready_weights(shifted), tmp_path / "ready.onnx")
    (expected,) = run(build(f"{before} rr = Relu(a) {UNSIGNED} {after}"), {"x": x})
    for name in ("shifted", "ready"):
        assert np.abs(run(tmp_path / f"{name}.onnx", {"x": x})[0] - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("body", "edges"),
    [
        ("a = Conv(x, u) r = Relu(a) y = Conv<group=2, pads=[0,0,0,1]>(r, k)", "y0"),
        ('a = Conv(x, u) r = Relu(a) y = Conv<group=2, auto_pad="SAME_UPPER">(r, k)', "y0"),
        ("a = Conv(x, u) r = Relu(a) z = Conv(r, v) y = Add(z, r)", "z0"),  # one reader takes it as a float
        ("a = Conv(x, u) r = Relu(a) z = Conv(r, v) s = Add(z, r) y = Conv(s, w)", "z0 s0 s1"),
        ("a = Conv(x, u) r = Relu(a) z = Conv(r, v) y = Add(z, a)", "z0"),
        ("a = Conv(x, u) r = Relu(a) y = Conv(r, v)", "r0 y0"),
        ("a = Conv(x, u) y = Relu(a) z = Conv(y, v)", "z0"),
        ("a = Conv(x, u) r = Relu(a) y = MatMul(r, m)", "y0"),  # it has no bias
        ("a = Conv(x, u) r = Relu(a) p = MaxPool<kernel_shape=[3,3]>(r) y = Conv(p, v)", "p0 y0"),
        ("r = Relu(x) y = Conv(r, v)", "y0"),
    ],
)
def test_what_rules_a_shift_out(body, edges):
    assert not find_shifts(open_model(build(body)), placed(edges)[1])
