"""Costs that are corrected by engines which an H100 ran."""

from dataclasses import replace

import pytest

from roofline.analysis.recorded import run_of_recording
from roofline.layers.placement import UNQUANTIZED, combine
from roofline.plan.candidates import candidates
from roofline.plan.corrections import Corrections
from roofline.plan.cost import forecast_cost
from roofline.target.target import load_target
from roofline.terms import DType
from roofline.trt.files import read_recording
from roofline.variants import Variants
from tests.models import RESNET50, workload

# By CUDA events, with no profiler.
FP16_MS, INT8_MS = 1.113, 0.717


@pytest.fixture
def resnet(recorded):
    """The layers that are predicted for an Orin, whose forecast is far off, and the H100's runs."""
    variants, h100 = Variants(workload(RESNET50, batch=32)), load_target("h100", 8)
    engine = variants.engine(h100.tensorrt, DType.FP16, UNQUANTIZED)
    everything = combine(DType.INT8, candidates(engine, DType.INT8).values())
    run = run_of_recording(variants, read_recording(recorded("resnet50-fp16-b32")), h100, None)
    return Corrections(forecast_cost(load_target("orin"))), engine.layers(UNQUANTIZED), engine.layers(everything), run


def test_a_timed_engine_costs_what_it_took_and_its_rival_comes_near(resnet):
    corrections, fp16, int8, run = resnet
    assert corrections.cost().of_model(fp16) > 5 * FP16_MS
    corrections.add(fp16, run)
    assert corrections.cost().of_model(fp16) == pytest.approx(FP16_MS, rel=0.01)
    assert corrections.cost().of_model(int8) == pytest.approx(INT8_MS, rel=0.3)


def test_one_slow_kernel_changes_its_own_cost_alone(resnet):
    corrections, fp16, _, run = resnet
    name = "/layer3/layer3.1/conv2/Conv"
    layers = [replace(x, measured_ms=x.ms + 1) if name in x.nodes else x for x in run.layers]
    corrections.add(fp16, replace(run, layers=tuple(layers), measured_ms=run.ms + 1))
    costs = {layer.name: corrections.cost().of_part([layer]) for layer in fp16}
    assert costs[name] - costs["/layer3/layer3.2/conv2/Conv"] == pytest.approx(1, abs=0.01)


def test_hope_lowers_only_the_8_bit_kernels_that_were_not_timed(resnet):
    corrections, fp16, int8, run = resnet
    corrections.add(fp16, run)
    plain, hopeful = corrections.cost(), corrections.cost(0.5)
    kernels = [layer for layer in int8 if layer.kind == "kernel" and layer.precision == "int8"]
    assert hopeful.of_model(fp16) == plain.of_model(fp16)
    assert hopeful.of_part(kernels) == pytest.approx(plain.of_part(kernels) / 2)
