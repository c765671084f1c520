"""What is concluded from trtexec's files, and what is not."""

import json

import click
import pytest

import roofline
from roofline import RooflineError
from roofline.report.output import for_terminal
from tests.models import ENCODER, RESNET50, model

CONV = model("(float[1,64,56,56] x) => (float y)", "c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c)", w=(64, 64, 3, 3))
LOG = """&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] # trtexec
[I] Precision: {precision}
[I] Selected Device: {device}
[I] GPU Compute Time: min = 0.1 ms, max = 0.2 ms, mean = 0.15 ms,
median = 0.14 ms, percentile(99%) = 0.2 ms
"""


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return save


def times(rows):
    return [{"count": 1}, *({"name": name, "averageMs": ms} for name, ms in rows.items())]


def log(version="100300", precision="FP32+FP16", device="Tesla T4"):
    return LOG.format(version=version, precision=precision, device=device)


def described(name, kind, dtype="FP32"):
    x, y = ({"Name": n, "Dimensions": [1, 64, 56, 56], "Format/Datatype": f"Row major linear {dtype}"} for n in "xy")
    return {"Name": name, "LayerType": kind, "Inputs": [x], "Outputs": [y]}


def rendered(result, tmp_path):
    roofline.write_report(result, **{kind: tmp_path / f"{kind}.svg" for kind in ("json", "csv", "html", "plot")})
    assert roofline.load(tmp_path / "json.svg") == result
    return " ".join(click.unstyle(for_terminal(result, 80, 3)).split())


@pytest.mark.parametrize("ms", [0.004, 0.03, 3])
def test_a_time_never_tells_the_precision(ms, saved):
    files = {"profile": saved(times({"c + y": ms})), "layers": saved({"Layers": ["c + y"]})}
    result = roofline.analyze(CONV, "t4", **files)
    (run,) = result.runs
    assert (run.precision, run.precision_known, run.measured_ms, run.layers[0].bound) == ("as-is", False, ms, None)
    assert (result.advice.precision, result.advice.findings) == (None, ())
    assert "--precision, or build with --profilingVerbosity=detailed" in result.advice.verdict[1]
    assert roofline.analyze(CONV, "t4", precision="int8", **files).runs[0].layers[0].precision == "int8"


@pytest.mark.parametrize("ms", [0.03, 3])
def test_a_time_never_tells_the_batch(ms, saved):
    proto = model("(float[N,8] x) => (float y)", "y = MatMul(x, w)", w=(8, 8))
    with pytest.raises(RooflineError, match="with --batch"):
        roofline.analyze(proto, "t4", precision="fp16", profile=saved(times({"y": ms})))


def test_the_layer_file_outranks_the_builders_flags(saved):
    files = {"profile": saved(times({"c + y": 0.15})), "layers": saved({"Layers": [described("c + y", "Cask")]})}
    result = roofline.analyze(CONV, "t4", log=saved(log(precision="FP32+FP16+INT8")), **files)
    (run,) = result.runs
    assert "Stay in FP16" not in result.advice.verdict[1]
    assert (run.precision, run.layers[0].precision) == ("fp32", "fp32")


def test_a_latency_alone_stands_beside_the_forecast(saved, tmp_path):
    forecast = roofline.analyze(CONV, "t4").run("fp16").forecast_ms
    for options in ({"log": saved(log())}, {"latency_ms": 0.14, "precision": "fp16"}):
        (run,) = roofline.analyze(CONV, "t4", **options).runs
        assert (run.precision, run.measured_ms, run.forecast_ms) == ("fp16", 0.14, forecast)
        assert {layer.measured_ms for layer in run.layers} == {None}
    unknown = roofline.analyze(CONV, "t4", latency_ms=0.14)
    assert (unknown.runs[0].measured_ms, unknown.run("fp16").forecast_ms) == (0.14, forecast)
    assert "a measured 140 µs" in rendered(unknown, tmp_path)


@pytest.mark.parametrize(
    ("device", "hw", "other"),
    [
        ("NVIDIA GeForce RTX 3080", "t4", True),
        ("Orin", "t4", True),
        ("Tesla T4", "orin", True),
        ("Tesla T4", "t4", False),
        ("Orin", "orin-nx:15w", False),
    ],
)
def test_files_from_another_gpu(device, hw, other, saved):
    notes = roofline.analyze(CONV, hw, log=saved(log(device=device))).runs[0].notes
    assert any(f"another GPU ({device})" in note for note in notes) == other


def test_a_recording_keeps_its_release(saved, recorded):
    path = saved(log(version="8502"))
    result = roofline.analyze(CONV, "t4", log=path, precision="fp16,int8")
    assert [run.tensorrt for run in result.runs] == ["8.5.2", "8.5"]
    assert "--maxAuxStreams" not in result.advice.trtexec
    assert [r.tensorrt for r in roofline.analyze(CONV, "t4", log=path, precision="int8", tensorrt="10.3").runs] == [
        "8.5.2",
        "10.3",
    ]
    assert (
        "tensorrt_rtx"
        in roofline.analyze(ENCODER, "h100", profile=recorded("encoder_base-fp16-b32-rtx")).advice.trtexec
    )
    with pytest.raises(RooflineError, match="--tensorrt takes"):
        roofline.analyze(RESNET50, "h100", profile=recorded("resnet50-fp16-b32"), tensorrt=99)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_data_dependent_shapes_give_a_partial_result(precision, saved, tmp_path):
    proto = model("(float[64] x) => (float y)", "nz = NonZero(x) y = Gather(x, nz)")
    profile = saved(times({"nz": 0.02, "[trainStation1]": 0.01, "y": 0.01}))
    result = roofline.analyze(proto, "t4", profile=profile, precision=precision)
    assert (result.model.complete, result.advice.precision, result.runs[0].ms) == (False, None, 0.04)
    assert "not known" in rendered(result, tmp_path)


def test_unknown_work_has_no_bound_and_sets_no_verdict(saved, tmp_path):
    rows = {"{ForeignNode[(Unnamed Layer* 1) [Shuffle]...(Unnamed Layer* 9) [ElementWise]]}": "Myelin", "a": "Scale"}
    layers = saved({"Layers": [described(name, kind, "FP16") for name, kind in rows.items()]})
    result = roofline.analyze(None, "t4", profile=saved(times(dict(zip(rows, (0.9, 0.1))))), layers=layers)
    region, scale = result.runs[0].layers
    assert (region.kind, region.bound, region.limit, scale.bound) == ("unmatched", None, None, "bandwidth")
    assert "is not known: FP16 takes a measured 1.00 ms, 90% of it" in rendered(result, tmp_path)
    assert not {"launch", "reformat"} & {finding.topic for finding in result.advice.findings}


def test_a_convolution_fused_with_pooling_in_a_log(saved):
    line = (
        "Name: s, LayerType: ConvActPool, Inputs: [ { Name: x, Dimensions: [1,3,224,224], Format/Datatype: Int8 }], "
        "Outputs: [ { Name: y, Dimensions: [1,64,56,56], Format/Datatype: Int8 }], ConvKernel: [7,7], "
        "ConvPrePadding: [3,3], ConvPostPadding: [3,3], ConvStride: [2,2], ConvDilation: [1,1], ConvOutMaps: 64, "
        "ConvGroups: 1, PoolingWindowSize: [3,3], PoolingStride: [2,2]"
    )
    assert roofline.analyze(None, "t4", layers=saved(line)).model.macs == 112 * 112 * 64 * 3 * 7 * 7


def test_a_partial_count_gives_no_speed_up():
    body = "c = Conv(x, w) d = Conv(c, w) y = {}(d)"
    heavy, light = (
        roofline.analyze(
            model("(float[32,256,56,56] x) => (float y)", body.format(op), w=(256, 256, 3, 3)), "t4"
        ).advice
        for op in ("com.microsoft.Unheard", "NonZero")
    )
    assert (heavy.precision, light.precision) == (None, "int8")
    assert not any(finding.saving_ms for finding in heavy.findings)
    assert "x as fast" not in " ".join([*heavy.verdict, *light.verdict])
