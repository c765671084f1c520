import math
import random

import numpy as np
import pytest
from onnx import TensorProto

import roofline
from roofline import RooflineError, ShapeRange
from roofline.studies.search import best_batch
from tests.models import RESNET50, model, small_cnn

TWO_INPUTS = model(
    "(float[batch,seq,64] x, float[batch,seq,1] mask) => (float y)", "m = Mul(x, mask) y = MatMul(m, w)", w=(64, 64)
)


def square_product():
    proto = model("(float[batch,4096] x) => (float[batch,4096] y)", "y = MatMul(x, w)")
    proto.graph.initializer.add(name="w", dims=[4096, 4096], data_type=1, data_location=TensorProto.EXTERNAL)
    return proto


def at(batch, seq):
    return {"x": (batch, seq, 64), "mask": (batch, seq, 1)}


def test_a_product_turns_compute_bound_at_the_ridge():
    # 2 B n² FLOPs over 2 (n² + 2 B n) bytes reaches the ridge r at B = r n / (n - 2 r).
    ridge = 312e12 / 2039e9
    by_hand = math.ceil(ridge * 4096 / (4096 - 2 * ridge))
    (change,) = roofline.sweep(square_product(), "a100", precision="fp16", batch=[1, 64, 1024]).changes
    assert (change.before, change.after, change.size) == ("bandwidth", "compute", by_hand)
    near = roofline.sweep(square_product(), "a100", precision="fp16", batch=[by_hand - 1, by_hand]).results
    assert [result.runs[0].layers[1].bound for result in near] == ["bandwidth", "compute"]


def test_each_point_is_what_analyze_gives():
    sweep = roofline.sweep(TWO_INPUTS, "t4,orin", batch=[1, 8], dims={"seq": [16, 512]})
    assert (len(sweep.results), len(sweep.points)) == (8, 24)
    assert sweep.results[-1].runs == roofline.analyze(TWO_INPUTS, "orin", batch=8, dims={"seq": 512}).runs


def test_the_best_batch_under_a_budget():
    every = roofline.sweep(RESNET50, "t4", precision="fp16", batch=range(1, 17)).points
    budget = every[10].forecast_ms
    sweep = roofline.sweep(RESNET50, "t4", precision="fp16", batch=[1, 4, 64], latency_budget_ms=budget)
    (best,) = sweep.best
    assert best.per_second == pytest.approx(max(p.per_second for p in every if p.forecast_ms <= budget), rel=0.005)
    assert (sweep.results[best.result].model.batch, len(sweep.points)) == (best.batch, 3)
    assert 4 < best.batch <= 16


def test_each_length_has_its_own_best_batch_and_none_need_be_listed():
    options = {"precision": "fp16", "dims": {"seq": [64, 4096]}}
    budget = roofline.sweep(TWO_INPUTS, "t4", precision="fp16", batch=1000, dims={"seq": 64}).points[0].forecast_ms
    sweep = roofline.sweep(TWO_INPUTS, "t4", latency_budget_ms=budget, **options)
    short, long = sweep.chosen
    assert (short.series, long.series) == ("seq=64", "seq=4096")
    assert short.batch > 128 > 1000 / 64 >= long.batch
    assert [f"batch {point.batch} " in sentence for point, sentence in zip(sweep.chosen, sweep.verdict)] == [True, True]


def test_a_batch_that_is_fixed_is_the_only_one():
    fixed = model("(float[32,8] x) => (float[32,8] y)", "y = Relu(x)")
    assert [point.batch for point in roofline.sweep(fixed, "t4", precision="fp32", latency_budget_ms=10).best] == [32]


def test_a_missed_budget_is_not_a_lack_of_memory():
    (sentence,) = roofline.sweep(small_cnn(), "t4", batch=[1, 2], latency_budget_ms=1e-6).verdict
    assert "nothing here runs within" in sentence
    assert "memory" not in sentence


def test_the_batch_may_be_given_as_its_dimension():
    by_name = roofline.sweep(TWO_INPUTS, "t4", dims={"batch": [1, 8], "seq": [16, 32]})
    assert by_name.points == roofline.sweep(TWO_INPUTS, "t4", batch=[1, 8], dims={"seq": [16, 32]}).points


@pytest.mark.parametrize("seed", range(40))
def test_the_search_comes_near_an_exhaustive_one(seed):
    generator = random.Random(seed)
    fixed, wave = generator.uniform(0.5, 20), generator.randint(1, 24)
    times = {batch: fixed + 0.1 * batch + wave * math.ceil(batch / wave) for batch in range(1, 301)}
    budget = generator.uniform(times[1], times[300])
    found = best_batch(lambda batch: times[batch] if times[batch] <= budget else None, [1, 4, 16], 300)
    assert times[found] <= budget
    assert found / times[found] >= 0.98 * max(batch / ms for batch, ms in times.items() if ms <= budget)


def test_memory():
    small, huge = roofline.sweep(square_product(), "t4", precision="fp32", batch=[2, 1_000_000]).points
    assert (small.weight_bytes, small.activation_bytes) == (4 * 4096**2, 2 * 2 * 4096 * 4)
    assert (small.fits, huge.fits) == (True, False)


def test_inputs_and_outputs_stay_bound():
    caches = ", ".join(f"float[1,3,99,64] past{i}" for i in range(4))
    outputs = ", ".join(f"float present{i}" for i in range(4))
    body = " ".join(f"present{i} = Concat<axis=2>(past{i}, new)" for i in range(4))
    proto = model(f"(float[1,3,1,64] new, {caches}) => ({outputs})", body)
    (point,) = roofline.sweep(proto, "l4", precision="fp32", batch=1).points
    assert point.activation_bytes == (1 + 4 * 99 + 4 * 100) * 3 * 64 * 4


def test_activations_are_what_tensorrt_reports_for_a_small_cnn():
    # The first layers of NVIDIA's MNIST sample, whose peak they hold. TensorRT 10.16 logs 125,440 bytes for it.
    body = "c = Conv<pads=[2,2,2,2]>(x, w) r = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) y = Conv(p, v)"
    proto = model("(float[1,1,28,28] x) => (float y)", body, w=(32, 1, 5, 5), v=(10, 32, 14, 14))
    (point,) = roofline.sweep(proto, "h100", precision="fp32", batch=1).points
    assert point.activation_bytes - 4 * (28 * 28 + 10) == 125_440


def test_too_many_points_are_refused():
    with pytest.raises(RooflineError, match="1 to 1,000"):
        roofline.sweep(small_cnn(), "t4", batch=range(1, 5000))


def test_profiles_are_analysed_at_all_three_points():
    ranges = [ShapeRange(at(1, 8), at(2, 16), at(4, 32)), ShapeRange(at(4, 32), at(8, 64), at(9, 99))]
    sweep = roofline.sweep(TWO_INPUTS, "t4", precision="fp16", ranges=ranges)
    assert [result.model.inputs["x"][1] for result in sweep.results] == [8, 16, 32, 32, 64, 99]
    assert "--profile=1 --minShapes=x:4x32x64,mask:4x32x1" in sweep.range_advice.trtexec


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (ShapeRange(at(1, 64), at(2, 16), at(4, 99)), "dimension 1 of 'x' is 64, 16 and 99"),
        (ShapeRange(at(1, 8), {"x": (1, 8, 64)}, at(1, 8)), "does not cover the input 'mask'. Add it to --opt-shape"),
        (ShapeRange(at(1, 8), at(1, 8), at(1, 8) | {"z": (1,)}), "'z', which is no input"),
        (ShapeRange(at(1, 8), at(1, 8), at(1, 8) | {"x": (1, 8, 65)}), "the model fixes at 64"),
        (ShapeRange(at(1, 8), at(1, 8), at(1, 8) | {"x": (1, 8)}), "different ranks"),
    ],
)
def test_a_faulty_profile_is_named(profile, message):
    with pytest.raises(RooflineError, match=message):
        roofline.sweep(TWO_INPUTS, "t4", ranges=[profile])


def test_a_shape_tensor_ranges_over_its_values():
    body = "s = Concat<axis=0>(lead, size) y = Resize(x, , , s)"
    proto = model("(float[1,8,4,4] x, int64[2] size) => (float y)", body, lead=np.array([1, 8]))
    sweep = roofline.sweep(proto, "t4", precision="fp32", ranges=[ShapeRange(*({"size": (n, n)} for n in (4, 8, 32)))])
    assert sweep.shape_tensors == ("size",)
    assert [result.runs[0].layers[0].bytes for result in sweep.results] == [4 * 8 * (16 + n * n) for n in (4, 8, 32)]


def test_traffic_sets_the_opt_shape_and_may_split_the_range():
    one = roofline.sweep(TWO_INPUTS, "t4", traffic=[(at(8, 100), 1), (at(8, 128), 90), (at(8, 200), 9)]).range_advice
    assert one.ranges == ((at(8, 100), at(8, 128), at(8, 200)),)
    two = roofline.sweep(TWO_INPUTS, "t4", traffic=[(at(1, 16), 95), (at(64, 512), 5)]).range_advice
    assert [opt for _, opt, _ in two.ranges] == [at(1, 16), at(64, 512)]


def test_no_device_is_dropped_for_its_name(tmp_path):
    for name, bandwidth in (("a", 100), ("b", 200)):
        sheet = f'name = "Chip"\nbandwidth_gbs = {bandwidth}\n[peak_tflops]\nfp32 = 2\n'
        (tmp_path / f"{name}.toml").write_text(sheet)
    twice = roofline.sweep(square_product(), [tmp_path / "a.toml"] * 2, batch=[1], precision="fp32")
    assert len(twice.points) == 1
    with pytest.raises(RooflineError, match="Two different devices are named 'Chip'"):
        roofline.sweep(square_product(), [tmp_path / "a.toml", tmp_path / "b.toml"], batch=[1])
