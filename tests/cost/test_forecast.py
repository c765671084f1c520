import json
import re
from collections import Counter

import numpy as np
import pytest

import roofline
from benches.recordings import counted
from tests.models import DATA, EFFICIENTNET, ENCODER, RESNET50, layers, model, random_cnn


def convolution(channels, filters=64, batch=32, side=56, precision="fp16", hw="a100", group=1):
    body = f"y = Conv<pads=[1,1,1,1], group={group}>(x, w)"
    proto = model(
        f"(float[{batch},{channels},{side},{side}] x) => (float y)", body, w=(filters, channels // group, 3, 3)
    )
    return next(
        x for x in layers(proto, precision, hw, pin={"y": precision} if precision == "int8" else None) if x.macs
    )


def test_fp32_meets_the_tf32_roof_only_where_there_is_one():
    assert convolution(256, precision="fp32").peak_tflops == 156
    assert convolution(256, precision="fp32", hw="t4").peak_tflops == 8.14


def test_depthwise_meets_the_cuda_core_roof():
    layer = convolution(64, group=64)
    assert layer.compute_ms == pytest.approx(layer.flops / 78e9)


def test_channels_are_padded():
    assert convolution(264).demand.tensor_ms == convolution(272).demand.tensor_ms > convolution(256).demand.tensor_ms
    assert convolution(257, precision="int8").forecast_ms > 1.08 * convolution(256, precision="int8").forecast_ms


def test_a_tiny_layer_is_limited_by_its_launch():
    assert convolution(8, 8, batch=1, side=4).limit == "launch"


@pytest.mark.parametrize("seed", range(10))
def test_no_forecast_beats_the_compute_roof_and_more_batch_takes_longer(seed):
    hw = np.random.default_rng(seed).choice(["t4", "a100", "h100", "orin", "rtx4090"])
    small, large = (roofline.analyze(random_cnn(seed), str(hw), batch=batch) for batch in (4, 64))
    assert all(layer.forecast_ms > layer.compute_ms for run in large.runs for layer in run.layers)
    assert all(a.forecast_ms < b.forecast_ms for a, b in zip(small.runs, large.runs))


@pytest.mark.parametrize(
    ("path", "engine"),
    [
        (RESNET50, "resnet50-fp16-b32"),
        (DATA / "resnet50_qdq.onnx", "resnet50_qdq-int8-b32"),
        (DATA / "resnet50_residual_qdq.onnx", "resnet50_residual_qdq-int8-b32"),
        (EFFICIENTNET, "efficientnet_b0-fp16-b32"),
        (ENCODER, "encoder_base-fp16-b32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_forecast_is_near_an_h100s_time(path, engine, recorded):
    run = json.loads((recorded(engine) / "run.json").read_text())
    forecast = roofline.analyze(path, "h100", precision=run["precision"], batch=32, tensorrt="8.6").runs[0].forecast_ms
    assert forecast == pytest.approx(run["latency_cuda_graph_ms"], rel=0.12)


def test_an_anchored_forecast_follows_the_measurement(recorded):
    files = {
        "profile": recorded("resnet50-fp16-b32") / "profile.json",
        "layers": recorded("resnet50-fp16-b32") / "layers.json",
    }
    fast, slow = (roofline.analyze(RESNET50, "h100", precision="int8", latency_ms=ms, **files) for ms in (0.8, 1.2))
    assert [run.source for run in slow.runs] == ["measured", "predicted"]
    assert slow.run("int8").anchor == "measured in FP16"
    assert slow.run("int8").forecast_ms / fast.run("int8").forecast_ms == pytest.approx(1.5, rel=0.1)
    moved = roofline.analyze(RESNET50, "orin", precision="fp16", measured_on="h100", **files)
    assert [(run.source, run.anchor) for run in moved.runs] == [("predicted", "measured in FP16 on H100 SXM 80 GB")]


def test_a_small_gain_is_too_close_to_call():
    """On an A100, ResNet-50 was timed to gain 1.09x from INT8 at a batch of 1, and 1.57x at 128."""
    small, large = (roofline.analyze(RESNET50, "a100", batch=batch).advice.verdict[1] for batch in (1, 128))
    assert "too close to call" in small
    assert "roofline measure" in small
    assert large.startswith("Use INT8")
    low, high = map(float, re.search(r"likely ([\d.]+)x to ([\d.]+)x", small).groups())
    assert low <= 1.09 <= high


@pytest.mark.parametrize(
    ("key", "value"),
    [("launch_us", 9), ("l2_bandwidth_gbs", 300), ("tflops.int8", 20), ("bandwidth_gbs", 50)],
)
def test_what_a_probe_measures_reaches_the_forecast(key, value, tmp_path):
    sheet = (
        'name = "Mine"\nbandwidth_gbs = 320\nsms = 40\nl2_mib = 4\npeak_tflops = {fp32 = 8, fp16 = 65, int8 = 130}\n'
    )
    (tmp_path / "sheet.toml").write_text(sheet)
    (tmp_path / "probed.toml").write_text(f"{sheet}attainable.{key} = {value}\n")
    sheet, probed = (convolution(64, precision="int8", hw=tmp_path / f"{name}.toml") for name in ("sheet", "probed"))
    assert probed.forecast_ms > 1.01 * sheet.forecast_ms
    if key == "launch_us":
        usual_us = roofline.load_hardware(tmp_path / "sheet.toml").forecast.launch_us
        assert (probed.forecast_ms - sheet.forecast_ms) * 1000 == pytest.approx(value - usual_us)


def test_the_waits_inside_a_kernel_follow_a_power_modes_clock():
    fast, slow = (roofline.load_hardware(name) for name in ("orin", "orin:30w"))
    clocks = [device.peak_tflops["fp32"] / device.sms for device in (fast, slow)]
    waits = [convolution(8, 8, 1, 4, hw=x).demand.launch_ms * 1000 - x.forecast.launch_us for x in (fast, slow)]
    assert waits[1] / waits[0] == pytest.approx(clocks[0] / clocks[1], rel=0.02)


def test_tensorrt_8_runs_a_product_on_a_map_row_by_row():
    """In ConvNeXt-T's last stage this one took 56 µs, where the same product on two axes takes about 10."""
    shapes = ("8,7,7,3072", "392,3072")
    protos = [model(f"(float[{shape}] x) => (float y)", "y = MatMul(x, w)", w=(3072, 768)) for shape in shapes]
    for tensorrt, (low, high) in (("8.6", (3, 7)), ("10", (0.99, 1.01))):
        found = [layers(proto, "fp16", "h100", tensorrt=tensorrt) for proto in protos]
        by_rows, merged = (next(layer.forecast_ms for layer in each if layer.macs) for each in found)
        assert low < by_rows / merged < high


def test_tensorrt_8_leaves_attention_unfused_in_fp32_among_int8_products():
    """As the trace of encoder_base_qdq-int8-b32 shows."""
    recorded = counted("h100")["encoder_base_qdq-int8-b32"]
    run = roofline.analyze(recorded.model, "h100", precision="int8", batch=32, tensorrt="8.6").runs[0]
    products = Counter(layer.precision for layer in run.layers if layer.macs)
    assert products == {"int8": 4 * 12, "fp32": 2 * 12}
    assert roofline.analyze(ENCODER, "h100", batch=32, tensorrt="8.6").advice.precision == "fp16"


def test_tensorrt_8_gets_no_int8_group_that_it_cannot_build():
    body = "c = Conv<pads=[1,1,1,1], group=2>(x, w)\ns = Sigmoid(c)\ny = Mul(c, s)"
    for each, tensorrt, expected in ((48, 8, "fp16"), (64, 8, "int8"), (48, 10, "int8")):
        proto = model(f"(float[1,{2 * each},192,192] x) => (float y)", body, w=(2 * each, each, 3, 3))
        found = layers(proto, "int8", "h100", tensorrt=tensorrt, pin={"*": "int8"})
        assert next(layer.precision for layer in found if layer.macs) == expected
