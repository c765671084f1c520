from dataclasses import replace

import pytest

import roofline
from benches.recordings import counted
from roofline.cost.gap import GapCause, gap_of_layer, gap_of_run
from roofline.result.demand import Demand
from tests.models import EFFICIENTNET, ENCODER, RESNET50, layers, model


def runs(recorded):
    engine = counted("h100")["mobilenet_v2-int8-b64"]
    yield from roofline.analyze(RESNET50, "a100", batch=32).runs
    yield from roofline.analyze(EFFICIENTNET, "orin").runs
    yield from roofline.analyze(engine.model, "h100", profile=engine.folder).runs
    yield from roofline.analyze(ENCODER, "h100", profile=recorded("encoder_base-fp16-b32"), precision="fp16,int8").runs
    yield from roofline.analyze(None, "h100", profile=recorded("encoder_base-fp16-b32")).runs


def test_the_causes_add_up_to_the_gap(recorded):
    for run in runs(recorded):
        gaps = list(map(gap_of_layer, run.kernels()))
        for timed, gap in [*zip(run.kernels(), gaps), (run, gap_of_run(run, gaps))]:
            assert gap.roofline_ms == timed.roofline_ms
            assert gap.roofline_ms + sum(gap.causes_ms.values()) == pytest.approx(timed.forecast_ms or 0, abs=1e-9)
            assert (timed.forecast_ms or 0) + (gap.unexplained_ms or 0) == pytest.approx(timed.ms)


def test_a_measurement_changes_only_what_is_unexplained():
    layer = max(layers(RESNET50, "fp16"), key=lambda layer: layer.ms)
    slow = gap_of_layer(replace(layer, measured_ms=layer.forecast_ms + 1))
    assert (slow.causes_ms, slow.unexplained_ms) == (gap_of_layer(layer).causes_ms, pytest.approx(1))


def test_a_copy_by_hand():
    """Its bytes take 10 at the data sheet's rate. Half stay in L2, DRAM sustains 80%, and the launch takes 2."""
    (layer,) = layers(model("(float[64,64] x) => (float[64,64] y)", "y = Transpose(x)"))
    demand = Demand(launch_ms=2, tensor_ms=0, cuda_ms=0, epilogue_ms=0, l2_ms=0, dram_ms=5 / 0.8)
    times = {"compute_ms": 0, "memory_ms": 10, "roofline_ms": 10, "forecast_ms": 8.25}
    causes = gap_of_layer(replace(layer, demand=demand, dram_bytes=layer.bytes // 2, **times)).causes_ms
    assert causes == pytest.approx({GapCause.CACHE: -5, GapCause.DRAM_RATE: 1.25, GapCause.LAUNCH: 2})


def test_a_tiny_layer_loses_its_time_to_the_launch():
    (layer,) = layers(model("(float[8] x) => (float[8] y)", "y = Relu(x)"))
    assert gap_of_layer(layer).causes_ms[GapCause.LAUNCH] > 0.9 * layer.ms
