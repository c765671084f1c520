"""The verdict, the advice and the table must tell one story, and say which times are measured."""

import json
import re

import click
import numpy as np
import pytest

import roofline
from benches.recordings import counted
from roofline.report import html, terminal
from roofline.terms import LIMIT_NAMES
from roofline.units import duration, rough_duration
from tests.models import DATA, RESNET50, model

CONV = "(float[1,64,128,128] x) => (float y)", "c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Relu(c)"


def shown(result, top=3):
    return " ".join(click.unstyle(terminal.render(result, 200, top)).split())


def topic(result, name):
    return [finding for finding in result.advice.findings if finding.topic == name]


def test_an_opaque_region_is_called_so_everywhere(recorded):
    folder = recorded("encoder_base-fp16-b32")
    result = roofline.analyze(DATA / "encoder_base.onnx", "h100", profile=folder)
    (region,) = result.runs[0].regions()
    share = f"{region.measured_ms / result.runs[0].ms:.0%}"
    assert f"{share} of it as one opaque region, so the shares there are estimates" in result.advice.verdict[1]
    assert f"1 opaque region: {duration(region.measured_ms)}, {share}" in shown(result)
    assert f"1 opaque region: {share}" in html.render(result)
    unknown_types = roofline.analyze(DATA / "encoder_base.onnx", "h100", profile=folder / "profile.json", batch=32)
    assert "1 opaque region" in shown(unknown_types)
    assert "1 opaque region" in shown(roofline.analyze(None, "h100", profile=folder))


def test_advice_on_a_timed_layer_quotes_its_measured_time_and_counted_limit():
    engine = counted("h100")["resnet50-fp16-b1"]
    result = roofline.analyze(engine.model, "h100", profile=engine.folder)
    by_node = {node: layer for layer in result.runs[0].layers for node in layer.nodes}
    quoting = [finding for finding in topic(result, "precision") if " a measured" in finding.reason]
    assert len(quoting) >= 8
    for finding in quoting:
        layers = [by_node[name] for name in finding.layers]
        assert f"a measured {duration(sum(layer.measured_ms for layer in layers))}" in finding.reason
        assert f"The limit is {LIMIT_NAMES[layers[0].limit]}," in finding.reason


def test_a_measured_engine_is_not_blamed_for_conversions_that_it_lacks(tmp_path):
    (tmp_path / "profile.json").write_text(json.dumps([{"name": "c + y", "averageMs": 0.1}]))
    proto = model(*CONV, w=(64, 64, 3, 3))
    assert topic(roofline.analyze(proto, "t4"), "io")
    assert not topic(roofline.analyze(proto, "t4", profile=tmp_path / "profile.json", precision="fp16"), "io")


@pytest.mark.parametrize(("hw", "batch"), [("t4", 1), ("orin", 32), ("h100", 1), ("a100", 8)])
def test_remedies_are_for_the_run_in_the_headline(hw, batch):
    result = roofline.analyze(DATA / "mobilenet_v2.onnx", hw, batch=batch)
    shares = result.run("fp16").limit_shares()
    limits = {"launch": ["launch"], "tiles": ["tiles"], "passes": ["cuda", "l2"], "sparsity": ["tensor"]}
    remedies = [finding for finding in result.advice.findings if finding.topic in limits]
    assert remedies
    for finding in remedies:
        assert f"({sum(shares.get(x, 0) for x in limits[finding.topic]):.0%} of FP16's forecast)" in finding.reason


def test_the_remedy_for_the_cuda_cores_fits_what_runs_on_them():
    mobilenet = roofline.analyze(DATA / "mobilenet_v2.onnx", "h100", batch=32)
    assert "depthwise" in topic(mobilenet, "passes")[0].action
    assert "Cut the depthwise work" in shown(mobilenet)
    no_tensor_cores = roofline.analyze(RESNET50, "t4", batch=32, pin={"*": "fp32"})
    assert "tensor cores take" in topic(no_tensor_cores, "passes")[0].action


def test_a_ratio_to_a_forecast_says_so(recorded):
    name = "resnet50_residual_qdq"
    result = roofline.analyze(DATA / f"{name}.onnx", "h100", profile=recorded(f"{name}-int8-b32"))
    assert re.search(r"a measured .* as fast as FP16's forecast", result.advice.verdict[1])
    assert not any(finding.action.startswith("Use INT8") for finding in result.advice.findings)
    assert result.runs[0].forecast_low_ms < result.runs[0].forecast_ms < result.runs[0].forecast_high_ms


@pytest.mark.parametrize("hw", ["a100", "h100", "rtx4090", "t4"])
@pytest.mark.parametrize("batch", [1, 2, 4])
def test_a_graph_whose_int8_is_faster_is_not_told_that_none_is(hw, batch):
    result = roofline.analyze(DATA / "resnet50_residual_qdq.onnx", hw, batch=batch)
    if result.run("fp16").ms > 1.05 * result.run("int8").ms:
        assert result.advice.precision == "int8"
    else:
        assert "well placed" not in result.advice.verdict[1]


def test_the_verdict_says_what_stops_a_graphs_own_format():
    assert "cannot run the graph's FP8" in roofline.analyze(DATA / "trt_fp8.onnx", "t4").advice.verdict[1]
    on_rtx = roofline.analyze(DATA / "resnet50_residual_qdq.onnx", "rtx4090", batch=8, tensorrt="rtx")
    assert "builds no INT8 convolution" in on_rtx.advice.verdict[1]


def test_layers_pinned_to_fp8_are_in_the_verdict():
    result = roofline.analyze(RESNET50, "h100", batch=32, pin={"Conv": "fp8"})
    count = sum(layer.precision == "fp8" and layer.kind == "kernel" for layer in result.run("int8").layers)
    assert f"FP8 for the {count} that are pinned" in result.advice.verdict[1]


def test_an_untimed_engine_has_one_forecast(recorded):
    result = roofline.analyze(RESNET50, "h100", layers=recorded("resnet50-fp16-b32") / "layers.json")
    assert f"a forecast {rough_duration(result.runs[0].forecast_ms)} (likely" in result.advice.verdict[0]


def test_a_tactic_on_the_cuda_cores_does_not_wait_for_tensor_cores(recorded, tmp_path):
    folder = recorded("resnet50-fp16-b32")
    layers = json.loads((folder / "layers.json").read_text(), strict=False)
    for layer in layers["Layers"]:
        layer["TacticName"] = "sm80_xmma_fprop_implicit_gemm_f16f16_simt_ffma"
    (tmp_path / "layers.json").write_text(json.dumps(layers))
    result = roofline.analyze(RESNET50, "h100", profile=folder / "profile.json", layers=tmp_path / "layers.json")
    assert not {"tensor", "padding"} & set(result.runs[0].limit_shares())
    assert result.advice.gains.twice_tensor_rate == 1


def test_a_device_with_int8_and_no_fp16(tmp_path):
    (tmp_path / "npu.toml").write_text('name = "NPU"\nbandwidth_gbs = 20\n[peak_tflops]\nfp32 = 2\nint8 = 16\n')
    product = model("(float[1,1024] x) => (float y)", "y = MatMul(x, w)", w=(1024, 1024))
    assert [run.precision for run in roofline.analyze(product, tmp_path / "npu.toml").runs] == ["fp32", "int8"]


def test_another_device_needs_the_model(recorded):
    with pytest.raises(roofline.RooflineError, match="needs the ONNX model"):
        roofline.analyze(None, "t4", profile=recorded("resnet50-fp16-b32"), measured_on="h100")


@pytest.mark.parametrize("sizes", [{"batch": np.int32(64)}, {"shapes": {"input": np.int32([64, 3, 224, 224])}}])
def test_sizes_may_be_numpys(sizes, tmp_path):
    roofline.analyze(RESNET50, "t4", precision="fp16", **sizes).save(tmp_path / "result.json")
    assert roofline.load(tmp_path / "result.json").model.macs == 64 * 4_089_184_256


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_the_headline_is_of_a_run_in_the_table(precision):
    result = roofline.analyze(RESNET50, "a100", batch=8, precision=precision)
    assert f"{precision.upper()} takes a forecast {rough_duration(result.runs[0].ms)}" in result.advice.verdict[0]


def test_a_partial_count_sets_no_limit_and_no_size():
    proto = model("(float[64,512] x) => (float y)", "p = MatMul(x, w) y = custom.Plugin(p)", w=(512, 512))
    proto.opset_import.add(domain="custom", version=1)
    verdict = roofline.analyze(proto, "t4", latency_ms=1, precision="fp16").advice.verdict
    assert verdict[0] == "The engine takes a measured 1.00 ms. The count is partial, so what limits it is not known."
    assert roofline.size(proto, fps=30, hw="t4").verdict[0].startswith("The count is partial")


def test_an_engine_of_int4_weights_is_not_taken_for_fp16(tmp_path):
    graph = DATA / "std_int4.onnx"
    layers = roofline.analyze(graph, "a100").run("int4").layers
    rows = [{"name": " + ".join(layer.nodes), "averageMs": 0.15} for layer in layers]
    (tmp_path / "profile.json").write_text(json.dumps(rows))
    result = roofline.analyze(graph, "a100", profile=tmp_path / "profile.json")
    assert result.runs[0].precision == "int4"
    assert sum(layer.weight_bytes for layer in result.runs[0].layers) == pytest.approx(3 * 2048**2 / 2, rel=0.1)
    assert not topic(result, "fallback")


def test_size_names_the_option_where_a_device_lacks_the_precision():
    with pytest.raises(roofline.RooflineError, match="Choose another with --precision"):
        roofline.size(RESNET50, fps=30, hw="t4", precision="fp8")


def test_pairs_that_tensorrt_rejects_are_not_well_placed():
    body = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s) y = Conv(d, v)"
    verdicts = {}
    for zero in (np.int8(0), np.uint8(128)):
        weights = {"w": np.ones((256, 256, 3, 3), np.int8), "s": np.float32(0.1), "z": zero}
        proto = model("(float[32,256,56,56] x) => (float y)", body, **weights)
        verdicts[int(zero)] = roofline.analyze(proto, "t4").advice.verdict[1]
    assert "well placed" in verdicts[0]
    assert verdicts[128].startswith("TensorRT cannot build this graph's quantization")
