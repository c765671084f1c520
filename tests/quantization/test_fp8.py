"""`quantize --precision fp8`."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from packaging.version import Version

import roofline
from roofline.live.builder import BuildOptions, TensorRT
from roofline.rewrite.load import open_model
from tests.models import model, run, run_optimized, small_cnn
from tests.rewrite.generated import generate
from tests.rewrite.test_generated import error, needs_rtx

needs_fp8_fusion = pytest.mark.skipif(
    Version(onnxruntime.__version__) < Version("1.32"), reason="A default session of this ONNX Runtime refuses FP8."
)
EVERYWHERE = {"hw": "l40s", "batch": 256, "precision": "fp8", "pin": {"*": "fp8"}, "tolerance": 1e9}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_it_writes_the_layers_that_analyze_plans(tmp_path):
    body = "a = MatMul(x, w) r = Relu(a) b = MatMul(r, w) s = Relu(b) y = MatMul(s, v)"
    proto = model("(float[batch,2048] x) => (float[batch,8] y)", body, w=(2048, 2048), v=(2048, 8))
    plan = {"hw": "l4", "batch": 1024, "precision": "fp8"}
    result = roofline.quantize(proto, tmp_path / "out.onnx", samples={"x": normal(4, 2048)}, tolerance=1, **plan)
    planned = roofline.analyze(proto, **plan).runs[0].layers
    assert result.fp8_layers == tuple(x.name for x in planned if x.precision == "fp8" and x.kind == "kernel")
    assert {"a", "b"} <= set(result.fp8_layers)
    assert (result.precision, result.int8_layers, result.method) == ("fp8", (), "minmax")
    assert "in FP8" in result.verdict[0]
    assert roofline.analyze(tmp_path / "out.onnx", "l4", batch=1024).advice.precision == "fp8"


def test_the_largest_value_gets_the_largest_fp8_number(tmp_path):
    samples = np.clip(normal(10, 64), -3, 3)
    samples[:, 0] = 7  # 448 / 64
    proto = model("(float[batch,64] x) => (float[batch,64] y)", "y = MatMul(x, w)", w=(64, 64))
    roofline.quantize(proto, tmp_path / "out.onnx", samples={"x": samples}, **EVERYWHERE)
    stored = {tensor.name: tensor for tensor in onnx.load(tmp_path / "out.onnx").graph.initializer}
    assert numpy_helper.to_array(stored["x/scale"]) == 1 / 64
    assert stored["x/zero"].data_type == stored["w/zero"].data_type == TensorProto.FLOAT8E4M3FN
    # Three bits of mantissa: each factor is off by about 2^-3 / sqrt(12) of its binade, or 2.6% of itself.
    assert 0.02 < error(run(proto, {"x": samples}), run(tmp_path / "out.onnx", {"x": samples})) < 0.05


@pytest.mark.parametrize("tensorrt", [10, "rtx"])
def test_an_fp8_product_never_holds_its_sums_in_fp16(tensorrt, tmp_path):
    """One term of 448 x 448 is past 65,504. On an H100, TensorRT-RTX gave infinities."""
    proto = model("(float[n,64] x) => (float[n,64] y)", "p = MatMul(x, w) e = Erf(p) y = Gemm(e, w)", w=(64, 64))
    roofline.quantize(proto, tmp_path / "out.onnx", samples={"x": normal(8, 64)}, tensorrt=tensorrt, **EVERYWHERE)
    written = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*written.value_info, *written.output)}
    assert (types["p"], types["e"], types["y"]) == (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.FLOAT)


def test_the_search_simulates_fp8_and_not_int8(tmp_path):
    """One channel is 1,000 times the others, and unused. INT8 would round the others to nothing."""
    samples, weight = normal(30, 256), normal(256, 256) / 16
    samples[:, 0], weight[0] = 1000, 0
    proto = model("(float[batch,256] x) => (float[batch,256] y)", "y = MatMul(x, w)", w=weight)
    result = roofline.quantize(proto, tmp_path / "out.onnx", samples={"x": samples}, task="embeddings", **EVERYWHERE)
    assert result.tradeoffs[0].fp8_layers == 1
    assert 0 < result.tradeoffs[0].loss < 0.05
    assert result.accuracy.cosine > 0.998


@needs_fp8_fusion
@pytest.mark.parametrize("clamp", ["Relu(a)", "Clip(a, low, high)"])
@pytest.mark.parametrize("product", ["MatMul(r, w)", "Gemm(r, w)", "Gemm(r, w, b)", "Gemm<alpha=0.5>(r, w, b)"])
def test_a_default_session_keeps_a_clamp_before_fp8(clamp, product, tmp_path):
    weights = {"w": (64, 64), "b": normal(64), "low": np.float32(0), "high": np.float32(1)}
    proto = model(
        "(float[batch,64] x) => (float[batch,64] y)", f"a = MatMul(x, w) r = {clamp} y = {product}", **weights
    )
    feeds = {"x": normal(10, 64)}
    roofline.quantize(proto, path := tmp_path / "out.onnx", samples=feeds, tensorrt=11, **EVERYWHERE)
    assert error(run(proto, feeds), run_optimized(path, feeds)) < 0.08


def test_fp8_is_written_under_a_runtime_that_takes_it_for_integers(monkeypatch, tmp_path):
    real = onnxruntime.InferenceSession

    def as_in_1_30(path, options, providers, **others):
        fuses = options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        if fuses and "DequantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}:
            options.get_session_config_entry("session.disable_quant_qdq")  # raises unless it is set
        return real(path, options, providers, **others)

    monkeypatch.setattr(onnxruntime, "__version__", "1.30.0")
    monkeypatch.setattr(onnxruntime, "InferenceSession", as_in_1_30)
    proto = model("(float[batch,64] x) => (float[batch,64] y)", "y = MatMul(x, w)", w=(64, 64))
    result = roofline.quantize(proto, tmp_path / "out.onnx", samples={"x": normal(10, 64)}, **EVERYWHERE)
    assert result.fp8_layers == ("y",)
    assert any("disable_quant_qdq" in note for note in result.notes)


@pytest.mark.parametrize(("first", "second"), [("int8", "fp8"), ("fp8", "int8")])
def test_a_cache_is_for_one_type(first, second, tmp_path):
    proto = model("(float[batch,64] x) => (float[batch,64] y)", "y = MatMul(x, w)", w=(64, 64))

    def quantize(precision, **options):
        options = {**EVERYWHERE, "precision": precision, "pin": {"*": precision}, **options}
        return roofline.quantize(proto, tmp_path / "out.onnx", cache=tmp_path / "cache.json", **options)

    quantize(first, samples={"x": normal(10, 64)})
    assert quantize(first).quantized_layers == ("y",)
    with pytest.raises(roofline.RooflineError, match=f"is for {first.upper()}, not {second.upper()}"):
        quantize(second)
    assert any("calibrated afresh" in note for note in quantize(second, samples={"x": normal(10, 64)}).notes)


@needs_rtx
@needs_fp8_fusion
@pytest.mark.parametrize("seed", range(4))
def test_generated_models_run_and_build(seed, tmp_path):
    proto, feeds = generate(seed)
    roofline.quantize(proto, path := tmp_path / "out.onnx", samples=feeds, tensorrt="rtx", **EVERYWHERE)
    onnx.checker.check_model(path, full_check=True)
    assert error(run(proto, feeds), run_optimized(path, feeds)) < 0.2
    options = BuildOptions(target="SM89", profiles=[{name: (value.shape,) * 3 for name, value in feeds.items()}])
    assert TensorRT().build(open_model(path), options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hw": "orin"}, "FP8"),
        ({"tensorrt": 8}, "TensorRT 8.6 has no FP8"),
        ({"samples": None}, "FP8 needs real inputs"),
        ({"pin": {"c1": "int8"}}, "one 8-bit type"),
        ({"precision": "int8"}, "one 8-bit type"),
        ({"trt_cache": "/dev/null"}, "INT8 scales only"),
    ],
)
def test_what_cannot_be_built_is_refused(options, message, tmp_path):
    with pytest.raises(roofline.RooflineError, match=message):
        roofline.quantize(
            small_cnn(), tmp_path / "out.onnx", **{"samples": {"x": normal(4, 3, 32, 32)}, **EVERYWHERE, **options}
        )
