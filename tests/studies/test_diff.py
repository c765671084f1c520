from dataclasses import replace

import pytest

import roofline
from tests.models import DATA, RESNET50, model, small_cnn


def test_layers_align_across_fusions():
    fused, raw = (roofline.analyze(small_cnn(), "t4", precision="fp32", fusion=fusion) for fusion in (True, False))
    diff = roofline.diff(fused, raw)
    assert (("c2",), ("c2", "sum", "c")) in [(change.before, change.after) for change in diff.layers]
    assert sum(change.delta_ms for change in diff.layers) == pytest.approx(diff.after_ms - diff.before_ms)
    assert [abs(c.delta_ms) for c in diff.layers] == sorted((abs(c.delta_ms) for c in diff.layers), reverse=True)


def test_two_measured_engines(recorded):
    fp16 = roofline.analyze(RESNET50, "h100", profile=recorded("resnet50-fp16-b32"))
    int8 = roofline.analyze(DATA / "resnet50_qdq.onnx", "h100", profile=recorded("resnet50_qdq-int8-b32"))
    diff = roofline.diff(fp16, int8)
    assert diff.change == pytest.approx(1.22866 / 1.11264 - 1)
    assert diff.layers[0].after == ("reformats and copies",)


def test_forecast_meets_the_measured_run_of_its_precision(recorded):
    measured = roofline.analyze(RESNET50, "h100", profile=recorded("resnet50-fp16-b32"))
    diff = roofline.diff(roofline.analyze(RESNET50, "h100", batch=32), measured)
    assert (diff.before.endswith("FP16, forecast"), diff.after.endswith("FP16, measured")) == (True, True)
    assert not diff.comparable


@pytest.fixture(scope="module")
def resnet():
    return roofline.analyze(RESNET50, "a100", batch=32)


def scaled(result, **factors):
    runs = [replace(run, forecast_ms=run.ms * factors.get(run.precision, 1)) for run in result.runs]
    return replace(result, runs=tuple(runs))


@pytest.mark.parametrize(
    ("factors", "change", "said"),
    [
        ({}, 0, "B is no different"),
        ({"int8": 0.8}, -0.2, "faster in INT8, taking 20% less time, as it would be shipped"),
        ({"fp32": 0.8}, -0.2, "faster in FP32, taking 20% less time"),
        ({"int8": 0.8, "fp32": 1.1}, 0.1, "faster in INT8, taking 20% less time (as shipped)"),
    ],
)
def test_every_precision_is_compared(resnet, factors, change, said):
    diff = roofline.diff(resnet, scaled(resnet, **factors))
    assert {run.after: round(run.change + 1, 9) for run in diff.runs} == {"fp32": 1, "fp16": 1, "int8": 1} | factors
    assert diff.change == pytest.approx(change)
    assert said in " ".join(diff.verdict)


def test_a_quantized_graph_meets_its_source_in_fp16_and_not_the_plan(resnet):
    quantized = roofline.analyze(DATA / "resnet50_residual_qdq.onnx", "a100", batch=32)
    diff = roofline.diff(resnet, quantized)
    assert (diff.before_ms, diff.after_ms) == (resnet.run("fp16").ms, quantized.run("int8").ms)
    assert [(run.before, run.after) for run in diff.runs if run.gated] == [("fp16", "int8")]
    assert diff.comparable


def test_a_result_with_fewer_precisions_is_compared_in_those_it_has(resnet):
    diff = roofline.diff(resnet, roofline.analyze(RESNET50, "a100", batch=32, precision="fp16"))
    assert (diff.change, diff.comparable) == (0, True)


def test_what_is_not_comparable(resnet):
    partial = roofline.analyze(model("(float[2] x) => (float[2] y)", "r = Relu(x) y = custom.Mystery(r)"), "a100")
    cases = {
        "the inputs are 32x3x224x224 in A and 1x3x224x224 in B": (resnet, roofline.analyze(RESNET50, "a100")),
        "and B for the H100": (resnet, roofline.analyze(RESNET50, "h100", batch=32)),
        "B is a partial count": (partial, partial),
    }
    for reason, results in cases.items():
        diff = roofline.diff(*results)
        assert not diff.comparable
        assert reason in " ".join(diff.verdict)
