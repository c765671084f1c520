import itertools
import random

import pytest

import roofline
from roofline.cost.forecast import part_ms
from roofline.layers.placement import UNQUANTIZED, combine
from roofline.plan.candidates import candidates
from roofline.plan.cost import Cost, forecast_cost
from roofline.plan.cut import fastest_kernels
from roofline.plan.mincut import Choices
from roofline.plan.pins import Pins
from roofline.plan.planner import choose_plan
from roofline.target.target import load_target
from roofline.terms import DType
from roofline.variants import Variants
from tests.models import ENCODER, RESNET50, layers, model, random_cnn, workload


def subsets(items):
    return (set(chosen) for size in range(len(items) + 1) for chosen in itertools.combinations(items, size))


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_equals_brute_force(seed):
    generator, choices = random.Random(seed), Choices()
    own = {choices.add(): generator.uniform(-1, 1) for _ in range(7)}
    terms = [(generator.sample(list(own), generator.randint(1, 4)), generator.random(), i % 2) for i in range(10)]
    for choice, amount in own.items():
        choices.cost(choice, amount)
    for members, amount, gains in terms:
        (choices.gain_if_all if gains else choices.cost_if_any)(members, amount)

    def cost(chosen):
        joint = sum(-a * (chosen >= set(m)) if gains else a * bool(chosen & set(m)) for m, a, gains in terms)
        return joint + sum(amount for choice, amount in own.items() if choice in chosen)

    assert cost(choices.solve()) == pytest.approx(min(map(cost, subsets(own))))


@pytest.mark.parametrize("seed", range(40))
def test_the_plan_equals_brute_force(seed):
    generator = random.Random(seed)
    target = load_target(generator.choice(["t4", "a100", "h100", "orin"]))
    variants = Variants(workload(random_cnn(seed), batch=generator.choice([1, 8, 64])))
    engine = variants.engine(target.tensorrt, DType.FP16, UNQUANTIZED)
    options, cost = candidates(engine, DType.INT8), forecast_cost(target)

    def layers_with(kernels):
        return engine.layers(combine(DType.INT8, [options[kernel] for kernel in kernels]))

    def each_leads_to_a_product(kernels):
        read = {access.tensor for kernel in kernels for access in kernel.inputs}
        return all(kernel.macs or kernel.outputs[0].tensor in read for kernel in kernels)

    best = min(cost.of_part(layers_with(chosen)) for chosen in subsets(options) if each_leads_to_a_product(chosen))
    found = layers_with(fastest_kernels(engine, cost, UNQUANTIZED, options))
    assert cost.of_part(found) == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_kernels_that_are_priced_as_one_have_like_layers(seed):
    variants = Variants(workload({0: RESNET50, 1: ENCODER}.get(seed) or random_cnn(seed, steps=30)))
    engine = variants.engine(load_target("a100").tensorrt, DType.FP16, UNQUANTIZED)
    generator, first = random.Random(seed), {}
    options = candidates(engine, DType.INT8).values()
    for share in (0, 0.5, 0.5, 1):
        wide = frozenset(node.name for node in engine.flow.nodes if generator.random() < generator.choice((0, 0.5)))
        placement = combine(DType.INT8, [pairs for pairs in options if generator.random() < share], wide)
        by_tensor = engine.wanted(placement)
        for kernel in engine.kernels:
            wanted = tuple(by_tensor[access.tensor] for access in kernel.outputs)
            key = engine.signatures.situation(kernel, placement), wanted
            signature = engine.signatures._signature(kernel, placement, wanted)  # worked out anew
            found = signature, [layer.likeness for layer in engine.layers_as(kernel, signature, wanted)]
            assert first.setdefault(key, found) == found


def test_resnet_50_is_one_int8_region():
    found = layers(RESNET50, "int8", "h100", batch=32)
    assert {layer.precision for layer in found if layer.kind == "kernel"} == {"int8"}
    assert [layer.name for layer in found if layer.kind == "overhead"] == ["input to int8", "output to fp32"]


def test_stay_in_fp16_is_an_answer():
    result = roofline.analyze(ENCODER, "h100", batch=32, tensorrt="8.6")  # timed: 2.0 ms, and 2.4 in INT8
    assert result.advice.precision == "fp16"
    assert result.advice.verdict[1].startswith("Stay in FP16")
    assert result.run("int8").forecast_ms == result.run("fp16").forecast_ms


def test_attention_and_the_residual_stream_stay_float():
    found = layers(ENCODER, "int8", "t4", batch=32)
    assert {layer.family for layer in found if layer.precision == "int8"} == {"matmul"}
    assert all(layer.operands[-1].dtype == "fp16" for layer in found if layer.name.startswith("/out"))


def test_the_planner_goes_by_the_cost_that_it_is_given():
    variants, target = Variants(workload(RESNET50, batch=32)), load_target("h100")
    engine, scheme = variants.engine(target.tensorrt, DType.FP16, UNQUANTIZED), variants.scheme("int8", target)

    def measured(layers):  # as if one layer's INT8 kernel had been timed, and were slow
        slow = [layer for layer in layers if layer.name == "/conv1/Conv" and layer.precision == "int8"]
        return part_ms(layers, target) + len(slow)

    quantized = {name for name, _ in choose_plan(engine, scheme, Cost(measured, measured), Pins()).weights}
    assert ("/conv1/Conv" in quantized, "/layer1/layer1.0/conv2/Conv" in quantized) == (False, True)


def test_fp8_skips_a_7x7_window():
    found = {layer.name: layer.precision for layer in layers(RESNET50, "fp8", "l40s", batch=64)}
    assert (found["/conv1/Conv"], found["/layer3/layer3.1/conv2/Conv"]) == ("fp16", "fp8")


def test_weight_only_int4_is_offered_for_a_matrix_vector_product():
    proto = model("(float[1,4096] x) => (float y)", "y = MatMul(x, w)", w=(4096, 2048))
    assert layers(proto, "int4", "orin")[1].weight_bytes == 4096 * 2048 // 2
    assert "Try weight-only INT4" in [finding.action for finding in roofline.analyze(proto, "orin").advice.findings]


@pytest.mark.parametrize("seed", range(16))
def test_the_int8_forecast_never_falls_as_the_batch_rises(seed):
    """Small steps, so that some of them take the plan's gain past 5%."""
    hw, batches = ["orin", "a100", "t4", "h100"][seed % 4], [*range(1, 10), 12, 16, 17, 24, 32, 33]
    points = roofline.sweep(random_cnn(seed, steps=10), hw, batch=batches, precision="int8").points
    times = [point.forecast_ms for point in points]
    assert times == sorted(times)
