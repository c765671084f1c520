"""`quantize` on models whose channels differ widely in size, which one scale for each tensor serves badly."""

import hashlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import roofline
from roofline import RooflineError
from roofline.quantization.check import Checker, Comparison
from roofline.quantization.runtime import Session
from roofline.result.quantized import Repair
from tests.models import model, run

SIZES = np.where(np.arange(64) % 16, 1, 60).astype(np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def uneven_cnn(gain=1.0):
    """Four channels of `a` are 60 times the rest, and the weights that read them are as much smaller."""
    u, v, w = normal(3, 64, 64, 3, 3) / 24
    body = "p = Conv(x, u) a = Relu(p) q = Conv(a, v) b = Relu(q) y = Conv(b, w)"
    sizes = np.float32(gain) * SIZES[:, None, None]
    return model("(float[batch,64,16,16] x) => (float[batch,64,10,10] y)", body, u=u * sizes[:, None], v=v / sizes, w=w)


def quantize(folder, output="out.onnx", proto=None, **options):
    defaults = {"samples": normal(20, 64, 16, 16), "hw": "orin", "batch": 256, "method": "minmax", "task": "tensors"}
    return roofline.quantize(proto or uneven_cnn(), folder / output, **defaults | options)


def error(proto, path, x):
    (expected,), (actual,) = run(proto, {"x": x}), run(path, {"x": x})
    return np.linalg.norm(expected - actual) / np.linalg.norm(expected)


def stored(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def test_equalizing_keeps_a_layer_that_would_move_back(tmp_path):
    plain, repaired = quantize(tmp_path, repair=False), quantize(tmp_path)
    assert not plain.repairs
    assert "q" in plain.moved_back
    assert repaired.int8_layers == ("p", "q", "y")
    assert (repaired.repairs[0].name, repaired.repairs[0].places[0]) == ("equalizing", "a")
    assert "channels were equalized" in repaired.verdict[1]
    assert error(uneven_cnn(), tmp_path / "out.onnx", normal(4, 64, 16, 16, seed=1)) < 0.07
    repaired.save(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["repairs"][0]["name"] == "equalizing"


def test_smoothing_folds_into_the_norm(tmp_path):
    weights = {"g": SIZES, "b": SIZES / 10, "w": normal(64, 256) / SIZES[:, None]}
    proto = model(
        "(float[batch,32,64] x) => (float[batch,32,256] y)",
        "n = LayerNormalization(x, g, b) y = MatMul(n, w)",
        **weights,
    )
    options = {"proto": proto, "samples": normal(20, 32, 64), "pin": {"y": "int8"}, "tolerance": 1}
    quantize(tmp_path, "plain.onnx", repair=False, **options)
    assert quantize(tmp_path, **options).repairs[0].name == "smoothing"
    plain, repaired = (tmp_path / "plain.onnx", tmp_path / "out.onnx")
    x = normal(4, 32, 64, seed=1)
    assert error(proto, repaired, x) < error(proto, plain, x) / 4
    assert [node.op_type for node in onnx.load(repaired).graph.node] == [
        node.op_type for node in onnx.load(plain).graph.node
    ]


@pytest.mark.parametrize("writer", ["LayerNormalization(x, g)", "Mul(x, g) n = Tanh(m)"])
def test_a_mul_smooths_what_a_residual_sum_also_reads(writer, tmp_path):
    first = "m" if "Tanh" in writer else "n"
    proto = model(
        "(float[batch,32,64] x) => (float[batch,32,64] y, float[batch,32,64] z)",
        f"{first} = {writer} y = MatMul(n, w) s = Add(y, n) z = LayerNormalization(s, g)",
        g=SIZES / 200,
        w=normal(64, 64) / SIZES[:, None],
    )
    options = {"proto": proto, "samples": normal(20, 32, 64), "pin": {"y": "int8"}, "tolerance": 1}
    quantize(tmp_path, "plain.onnx", repair=False, **options)
    assert quantize(tmp_path, **options).repairs[0] == Repair(name="smoothing", places=("n",))
    x = normal(4, 32, 64, seed=1)
    expected, plain, ours = (run(each, {"x": x})[0] for each in (proto, tmp_path / "plain.onnx", tmp_path / "out.onnx"))
    assert np.linalg.norm(ours - expected) < np.linalg.norm(plain - expected) / 3


def test_equalizing_brings_the_parts_of_a_concat_to_one_range(tmp_path):
    u, v, w = normal(3, 64, 64, 1, 1) / 8
    body = "a = Conv(x, u) b = Conv(x, v) c = Concat<axis=1>(a, b) y = Conv(c, w)"
    proto = model(
        "(float[batch,64,16,16] x) => (float[batch,64,16,16] y)", body, u=u * 12, v=v, w=np.hstack([w / 12, w])
    )
    options = {"proto": proto, "pin": {"*": "int8"}, "tolerance": 1, "method": None}
    quantize(tmp_path, "plain.onnx", repair=False, **options)
    assert quantize(tmp_path, **options).repairs[0].name == "equalizing"
    x = normal(4, 64, 16, 16, seed=1)
    assert error(proto, tmp_path / "out.onnx", x) < error(proto, tmp_path / "plain.onnx", x) / 3


@pytest.mark.parametrize(("reads", "least", "most"), [(0.0, 3, 15), (1.0, 50, 120)])
def test_a_limit_clips_a_large_channel_only_if_the_output_ignores_it(reads, least, most, tmp_path):
    x, w = normal(40, 32, 64), normal(64, 64)
    x[..., 0] *= 25
    w[0] *= reads
    proto = model("(float[batch,32,64] x) => (float[batch,32,64] y)", "y = MatMul(x, w)", w=w)
    options = {"samples": x, "pin": {"y": "int8"}, "method": None, "repair": False, "tolerance": 1}
    assert quantize(tmp_path, proto=proto, **options).method == "sensitivity"
    assert least < 127 * stored(tmp_path / "out.onnx")["x/scale"] < most


def test_a_step_is_chosen_that_the_bunched_values_fall_on(tmp_path):
    """At the peak's own step of 0.1, most values would be off by half a step, all the same way."""
    x = np.where(normal(20, 32, 64) < 2, np.float32(-0.25), np.float32(12.7))
    proto = model("(float[batch,32,64] x) => (float[batch,32,64] y)", "y = MatMul(x, w)", w=1 + normal(64, 64) / 9)
    quantize(tmp_path, proto=proto, samples=x, pin={"y": "int8"}, method=None, repair=False, tolerance=1)
    steps = 0.25 / stored(tmp_path / "out.onnx")["x/scale"]
    assert abs(steps - np.rint(steps)) < 0.15


def test_the_runs_that_a_search_takes_do_not_grow_with_the_layers(tmp_path, monkeypatch):
    runs, original = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: runs.append(1) or original(*arguments))
    weights = {f"w{index}": np.linalg.qr(normal(64, 64, seed=index))[0][..., None, None] for index in range(40)}
    body = " ".join(f"t{index + 1} = Conv(t{index}, w{index})" for index in range(40))
    proto = model("(float[batch,64,16,16] t0) => (float[batch,64,16,16] t40)", body, **weights)
    result = quantize(tmp_path, proto=proto, samples=normal(10, 64, 16, 16), tolerance=1e-3)
    assert len(result.sensitivity) == 40
    assert result.moved_back
    assert len(runs) < 80  # one for each layer on each of the 4 samples that calibrate would be 160


def test_a_stored_cache_with_repairs_gives_the_weights_that_it_first_gave(tmp_path):
    cache = Path(__file__).parents[1] / "data/released/calibration-repaired.json"
    for samples in (None, normal(20, 64, 16, 16)):
        result = quantize(tmp_path, cache=cache, samples=samples, pin={"*": "int8"})
        assert [repair.name for repair in result.repairs] == ["equalizing", "shifting", "rounding"]
        weights = b"".join(stored(tmp_path / "out.onnx")[name].astype(np.float16).tobytes() for name in "uvw")
        assert hashlib.sha256(weights).hexdigest().startswith("ba9cbab480812f04")


def test_a_repair_that_raises_the_loss_is_not_kept(tmp_path, monkeypatch):
    losses = iter([0.5])  # the model's own weights are tried first
    monkeypatch.setattr(Checker, "compare", lambda *arguments: Comparison(np.full(6, next(losses, 0.6)), 0.5))
    assert not quantize(tmp_path, cache=tmp_path / "cache.json").repairs
    quantize(tmp_path, "plain.onnx", repair=False)
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()
    assert json.loads((tmp_path / "cache.json").read_text())["format"] == 1


def test_the_samples_that_certify_shape_nothing(tmp_path):
    for seed in (1, 2):
        quantize(tmp_path, f"{seed}.onnx", validation=normal(6, 64, 16, 16, seed=seed))
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes()


def test_a_cache_gives_the_same_repaired_model(tmp_path):
    cache = tmp_path / "cache.json"
    first = quantize(tmp_path, "a.onnx", cache=cache)
    assert [repair.name for repair in first.repairs] == ["equalizing", "shifting", "rounding"]
    assert quantize(tmp_path, "b.onnx", cache=cache, samples=None).repairs == first.repairs
    quantize(tmp_path, "c.onnx", cache=cache)
    assert len({(tmp_path / f"{name}.onnx").read_bytes() for name in "abc"}) == 1
    for options in ({"repair": False}, {"exclude_list": tmp_path / "skip"}):
        with pytest.raises(RooflineError, match="is of a repaired model"):
            quantize(tmp_path, cache=cache, samples=None, **options)
    text = cache.read_text()
    for part, name in (("factors", "a"), ("moves", "q")):
        damaged = json.loads(text)
        damaged["repairs"][part][name] = damaged["repairs"][part][name][:-40]
        cache.write_text(json.dumps(damaged))
        with pytest.raises(RooflineError, match="does not fit the model"):
            quantize(tmp_path, cache=cache, samples=None)


def test_tensorrts_cache_is_of_the_users_own_graph(tmp_path):
    quantize(tmp_path, cache=tmp_path / "cache.json")
    assert quantize(tmp_path, trt_cache=tmp_path / "rebuilt", cache=tmp_path / "cache.json", samples=None).repairs
    assert not quantize(tmp_path, trt_cache=tmp_path / "plain").repairs
    assert (tmp_path / "rebuilt").read_text() == (tmp_path / "plain").read_text()


def test_the_exclude_list_holds_for_the_users_own_weights(tmp_path):
    result = quantize(tmp_path, exclude_list=tmp_path / "skip")
    assert not result.repairs
    assert "q" in result.excluded_nodes
    assert any("No repair was tried" in note for note in result.notes)


def test_a_model_with_no_int8_keeps_its_own_weights(tmp_path):
    result = quantize(tmp_path, tolerance=1e-5, tensorrt=8)
    assert (result.int8_layers, result.repairs) == ((), ())
    assert np.array_equal(stored(tmp_path / "out.onnx")["v"], numpy_helper.to_array(uneven_cnn().graph.initializer[1]))


def test_a_tensor_that_rescaling_makes_too_large_for_fp16_is_guarded(tmp_path):
    """A channel of `p` that Relu all but removes is small in `a`, so it is raised, and `p` falls far below zero."""
    u, v, w = normal(3, 64, 64, 3, 3) / 24
    u *= SIZES[:, None, None, None]
    bias = np.where(np.arange(64) == 1, -12_000, 0).astype(np.float32)
    body = "o = Conv(x, u, bias) p = Identity(o) a = Relu(p) q = Conv(a, v) y = Conv(q, w)"
    signature = "(float[batch,64,16,16] x) => (float[batch,64,10,10] y)"
    proto = model(signature, body, u=u, v=v / SIZES[:, None, None], w=w, bias=bias)
    assert not quantize(tmp_path, proto=proto, repair=False).guards
    result = quantize(tmp_path, proto=proto)
    assert result.repairs[0].name == "equalizing"
    assert "o" in {node for guard in result.guards for node in guard.nodes}
    assert all(np.isfinite(values).all() for values in stored(tmp_path / "out.onnx").values())
