"""Generated models through `quantize`. For more of them: ROOFLINE_SEEDS=300 pytest tests/rewrite/test_generated.py"""

import importlib.util
import os

import numpy as np
import onnx
import pytest

import roofline
from roofline.live.builder import BuildOptions, TensorRT
from roofline.rewrite.load import open_model
from tests.models import model, run, run_optimized
from tests.rewrite.generated import generate

SEEDS = range(int(os.environ.get("ROOFLINE_SEEDS", "10")))
needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX")


def quantized(seed, tensorrt, folder):
    """A third each: FP16 with no samples, INT8 as planned, and INT8 wherever it can be."""
    proto, feeds = generate(seed)
    np.savez(folder / "samples.npz", **feeds)
    planned = {"hw": "orin", "batch": 256, "samples": folder / "samples.npz", "method": "minmax", "tolerance": 1e9}
    options = [{"precision": "fp16"}, planned, planned | {"pin": {"*": "int8"}}][seed % 3]
    roofline.quantize(proto, path := folder / "out.onnx", tensorrt=tensorrt, **options)
    return proto, feeds, path


def error(expected, actual):
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(expected, actual, strict=True)]
    return max(np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs)


@pytest.mark.parametrize("tensorrt", [8, 10, 11])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_default_session_agrees(seed, tensorrt, tmp_path):
    proto, feeds, path = quantized(seed, tensorrt, tmp_path)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert (list(graph.input), list(graph.output)) == (list(proto.graph.input), list(proto.graph.output))
    expected, default = run(proto, feeds), run_optimized(path, feeds)
    if any(node.op_type == "QuantizeLinear" for node in graph.node):
        # Rounding to 8 bits loses something, and the optimizations must add nothing to that.
        assert error(expected, default) < min(0.5, 0.01 + 1.5 * error(expected, run(path, feeds)))
    else:
        assert error(expected, default) < 0.02


@needs_rtx
@pytest.mark.parametrize("seed", SEEDS)
def test_tensorrt_rtx_builds_it(seed, tmp_path):
    proto, feeds, path = quantized(seed, "rtx", tmp_path)
    options = BuildOptions(target="SM89", profiles=[{name: (value.shape,) * 3 for name, value in feeds.items()}])
    try:
        assert TensorRT().build(open_model(path), options)
    except roofline.RooflineError:
        with pytest.raises(roofline.RooflineError):
            TensorRT().build(open_model(proto), options)
        pytest.skip("TensorRT-RTX does not build the original either")


@needs_rtx
def test_tensorrt_rtx_builds_a_guarded_recurrent_layer_among_fp16_ones(tmp_path):
    body = "m = MatMul(x, v) y = GRU<hidden_size=8>(m, w, w, , lengths)"
    proto = model("(float[4,2,8] x, int32[2] lengths) => (float[4,1,2,8] y)", body, v=(8, 8), w=(1, 24, 8))
    roofline.quantize(proto, tmp_path / "out.onnx", precision="fp16", tensorrt="rtx")
    assert TensorRT().build(open_model(tmp_path / "out.onnx"), BuildOptions(target="SM89"))
