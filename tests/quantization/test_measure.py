"""`quantize --measure`, on a stand-in whose times have nothing to do with the forecast."""

import itertools
import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import roofline
from roofline import RooflineError
from roofline.cli import run as run_command
from roofline.graph.ranges import ShapeRange
from roofline.quantization import contest, engines
from tests.models import model
from tests.quantization.machine import Engine, Machine

NAMES = [f"conv{number}" for number in range(5)]


def chain(batch="batch", side="8"):
    tensors = ["x", *NAMES]
    body = " ".join(f"{b} = Conv<pads=[1,1,1,1]>({a}, w{b})" for a, b in itertools.pairwise(tensors))
    weights = {f"w{name}": (128, 128, 3, 3) for name in NAMES}
    return model(f"(float[{batch},128,{side},8] x) => (float[{batch},128,{side},8] conv4)", body, **weights)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def on(monkeypatch, tmp_path):
    """Quantizes on a machine with these habits."""

    def quantize(proto=None, machine=None, **options):
        machine = (machine or Machine()).install(monkeypatch, tmp_path)
        usual = {"samples": {"x": normal(12, 128, 8, 8)}, "batch": 256, "tolerance": 0.2, "task": "tensors"}
        options = usual | {"method": "minmax", "repair": False, "measure": True} | options
        return roofline.quantize(proto or chain(), tmp_path / "out.onnx", **options)

    return quantize


def origins(result):
    return [engine.origin for engine in result.measurement.engines]


def test_a_plan_that_the_gpu_confirms_has_no_rivals(on, tmp_path):
    result = on(machine=(machine := Machine()))
    assert (result.int8_layers, origins(result)) == (tuple(NAMES), ["baseline", "plan", "rebuild", "rebuild"])
    assert (result.measurement.baseline_ms, result.measurement.measured_ms) == (5, pytest.approx(2.55))
    assert "a measured 2.55 ms, 1.96x as fast as FP16" in result.verdict[0]
    assert result.hardware == "T4"
    assert result.accuracy.loss == pytest.approx(result.measurement.simulated.loss, rel=0.2)
    assert onnx.load(tmp_path / "out.engine", "protobuf").graph == onnx.load(tmp_path / "out.onnx").graph
    assert machine.builds[0].profiles == [{"x": ((1, 128, 8, 8), (256, 128, 8, 8), (256, 128, 8, 8))}]
    assert "--minShapes=x:1x128x8x8 --optShapes=x:256x128x8x8" in result.trtexec
    assert not machine.gpu.live


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_the_fastest_placement_whatever_the_forecast_said(seed, on):
    generator = random.Random(seed)
    machine = Machine(int8_ms={name: generator.choice([0.4, 0.6, 0.9, 1.6, 3]) for name in NAMES})
    subsets = (set(chosen) for size in range(6) for chosen in itertools.combinations(NAMES, size))
    best = min(machine.ms(NAMES, chosen) for chosen in subsets)
    result = on(machine=machine)
    assert result.measurement.measured_ms == machine.ms(NAMES, set(result.int8_layers)) <= best * 1.02
    assert sum(options.draw == 0 for options in machine.builds) <= 5
    assert result.moved_back == ()  # none was given up for accuracy


@pytest.mark.parametrize(("slow_draws", "kept"), [({}, 0), ({0: 1.06}, 1), ({0: 1.06, 1: 1.03}, 2), ({1: 1.06}, 0)])
def test_the_fastest_build_of_the_winner_is_kept(slow_draws, kept, on, tmp_path):
    result = on(machine=Machine(slow_draws=slow_draws))
    assert result.measurement.measured_ms == pytest.approx(2.55)
    assert [engine.written for engine in result.measurement.engines[1:]] == [draw == kept for draw in range(3)]
    assert Engine(Machine(), (tmp_path / "out.engine").read_bytes()).draw == kept


@pytest.mark.parametrize("slow_draws", [{}, {0: 1.2}])
def test_one_lucky_timing_neither_wins_nor_is_reported(slow_draws, on):
    once = {1: 0.9}
    result = on(machine=Machine(slow_draws=slow_draws, luck=lambda draw: once.pop(draw, 1)))
    assert not once
    assert result.measurement.measured_ms == pytest.approx(2.55)
    assert result.measurement.engines[2].written == bool(slow_draws)


def test_a_faster_rebuild_that_is_wrong_costs_the_winner_nothing(on):
    result = on(machine=Machine(slow_draws={0: 1.2}, wrong_draws={1, 2}))
    assert [engine.loss == 1 for engine in result.measurement.engines[1:]] == [False, True, True]
    assert (result.int8_layers, result.moved_back) == (tuple(NAMES), ())
    assert result.measurement.measured_ms == pytest.approx(2.55 * 1.2)


def test_a_rebuild_that_fails_leaves_the_winner(on):
    result = on(machine=Machine(before_build=raising(3, RooflineError("No tactic."))))
    assert [engine.written for engine in result.measurement.engines] == [False, True, False, False]


def test_no_rebuild_is_begun_that_the_budget_has_no_room_for(on, monkeypatch):
    machine = Machine()
    clock = SimpleNamespace(monotonic=lambda: 100.0 * len(machine.builds))
    monkeypatch.setattr(contest, "monotonic", clock.monotonic)
    monkeypatch.setattr(engines, "time", clock)
    result = on(machine=machine, time_budget_s=250)
    assert (origins(result), result.measurement.ending) == (["baseline", "plan", "rebuild"], "budget")


def test_the_written_model_is_not_told_to_undo_what_was_measured(on, tmp_path):
    assert "conv2" not in on(machine=Machine(int8_ms={"conv2": 3})).int8_layers
    advice = roofline.analyze(tmp_path / "out.onnx", "t4", batch=256).advice
    assert not [finding for finding in advice.findings if finding.topic == "qdq"]


def test_its_cache_rebuilds_the_model_that_won(on, tmp_path):
    won = on(machine=Machine(int8_ms={"conv2": 3}), cache=tmp_path / "cache.json")
    written = onnx.load(tmp_path / "out.onnx").graph
    rebuilt = on(measure=False, hw="t4", samples=None, cache=tmp_path / "cache.json")
    assert (rebuilt.int8_layers, rebuilt.moved_back) == (won.int8_layers, ())
    assert onnx.load(tmp_path / "out.onnx").graph == written


def test_fp16_wins_where_int8_is_slower(on):
    result = on(machine=Machine(int8_ms=dict.fromkeys(NAMES, 1.2)))
    assert (result.precision, result.measurement.measured_ms) == ("fp16", 5)
    assert "rebuild" not in origins(result)
    assert result.verdict[0].endswith("a measured 5.00 ms. No engine with it was faster.")


@pytest.mark.parametrize("int8_tflops", [1.8, 0.5])
def test_int8_is_tried_where_the_forecast_finds_no_gain(int8_tflops, on, tmp_path):
    (tmp_path / "gpu.toml").write_text(
        f'name = "Even"\nbandwidth_gbs = 5000\n[peak_tflops]\nfp32 = 1\nfp16 = 2\nint8 = {int8_tflops}\n'
    )
    assert on(hw=tmp_path / "gpu.toml", measure=False).int8_layers == ()
    assert on(hw=tmp_path / "gpu.toml").int8_layers == tuple(NAMES)


def test_an_engine_that_is_wrong_on_the_gpu_alone_is_not_kept(on):
    def spoil(quantized, output):
        return output * np.inf if len(quantized) == 5 else output

    result = on(machine=Machine(spoil=spoil))
    assert [(engine.loss == 1, engine.written) for engine in result.measurement.engines[1:3]] == [
        (True, False),
        (False, True),
    ]
    assert (len(result.int8_layers), len(result.moved_back)) == (4, 1)


def test_an_overflow_in_fp16_is_named_and_nothing_is_written(on, tmp_path):
    with pytest.raises(RooflineError, match=r"NaN, infinite.*ONNX Runtime loses only 0\.0.*overflows on the GPU"):
        on(machine=Machine(spoil=lambda quantized, output: output * np.inf))
    assert not list(tmp_path.glob("out.*"))


def raising(at, error):
    def before_build(number):
        if number == at:
            raise error

    return before_build


def test_ctrl_c_keeps_the_best_so_far(on, tmp_path):
    result = on(machine=Machine(int8_ms={"conv2": 2}, before_build=raising(3, KeyboardInterrupt)))
    assert (result.int8_layers, result.measurement.ending) == (tuple(NAMES), "interrupted")
    assert any("best so far" in sentence for sentence in result.verdict)
    assert (tmp_path / "out.engine").exists()


def test_ctrl_c_before_any_engine_keeps_the_forecasts_plan(on, tmp_path):
    result = on(machine=Machine(before_build=raising(1, KeyboardInterrupt)))
    assert (result.int8_layers, result.measurement) == (tuple(NAMES), None)
    assert any("checked on the CPU" in note for note in result.notes)
    assert not (tmp_path / "out.engine").exists()


def test_a_plan_that_does_not_build_leaves_fp16(on):
    result = on(machine=Machine(before_build=raising(2, RooflineError("No tactic."))))
    assert (result.precision, result.measurement.engines[1].failure) == ("fp16", "No tactic.")
    assert "Engine 2, the plan, failed. No tactic." in result.notes


@pytest.mark.parametrize(
    ("budget_s", "builds", "ending"), [(0, 2, "budget"), (90, 3, "budget"), (150, 4, "budget"), (600, 5, "complete")]
)
def test_no_rival_is_begun_past_the_budget(budget_s, builds, ending, on, monkeypatch):
    machine = Machine(int8_ms={"conv2": 3})
    monkeypatch.setattr(contest, "monotonic", lambda: 60.0 * len(machine.builds))  # a minute each
    result = on(machine=machine, time_budget_s=budget_s)
    assert (len(machine.builds), result.measurement.ending) == (builds, ending)


def test_slow_traces_count_against_the_budget(on, monkeypatch):
    steps = []
    monkeypatch.setattr(contest, "monotonic", lambda: 60.0 * sum("tracing its kernels" in step for step in steps))
    result = on(machine=Machine(int8_ms={"conv2": 3}), time_budget_s=30, progress=steps.append)
    assert (origins(result), result.measurement.ending) == (["baseline", "plan"], "budget")


def test_tensorrt_8_gets_its_flags_and_the_guards(on):
    machine = Machine(version="8.6.1")
    result = on(machine=machine, pin={"conv0": "fp32"}, optimization_level=1)
    assert [set(options.flags) for options in machine.builds[:2]] == [{"FP16"}, {"FP16", "INT8"}]
    assert all((set(x.fp32_layers), x.optimization_level) == ({"conv0"}, 1) for x in machine.builds)
    assert "--int8" in result.trtexec


@pytest.mark.parametrize("fixed_by", ["export", "profile"])
def test_an_engine_of_one_batch_is_judged_on_copies(fixed_by, on):
    shapes = {"x": (16, 128, 8, 8)}
    options = {"proto": chain(16)} if fixed_by == "export" else {"ranges": [ShapeRange(shapes, shapes, shapes)]}
    result = on(batch=None, io="fp16", **options)
    assert result.int8_layers
    assert result.accuracy.loss == pytest.approx(result.measurement.simulated.loss, rel=0.2)


def test_the_profile_covers_samples_of_any_length(on):
    samples = [{"x": normal(1, 128, side, 8)} for side in range(4, 14)]
    options = {"proto": chain(side="side"), "samples": samples, "task": "tensors", "tolerance": 10}
    assert on(dims={"side": 4}, **options).measurement
    narrow = {"x": (1, 128, 4, 8)}
    with pytest.raises(RooflineError, match="outside the first profile's 1x128x4x8 to 1x128x4x8"):
        on(batch=None, ranges=[ShapeRange(narrow, narrow, narrow)], **options)


def test_outputs_whose_size_only_the_run_tells(on):
    body = "p = MatMul(x, w) high = Greater(x, zero) found = NonZero(high)"
    proto = model("(float[n,64] x) => (float[n,64] p, int64[2,m] found)", body, w=(64, 64), zero=np.float32(0))
    result = on(proto, samples={"x": normal(10, 64)}, precision="fp16", task=None, batch=1)
    assert (origins(result), result.accuracy.cosine) == (["baseline"], pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": None, "precision": "fp16"}, "checks the engine on real inputs"),
        ({"tensorrt": 8}, "builds with the installed TensorRT 10.3"),
        ({"measure": False, "hw": "t4", "time_budget_s": 5}, "need --measure"),
        ({"time_budget_s": -1}, "takes a time"),
        ({"precision": "fp8"}, "FP8"),
        ({"proto": chain(1)}, "fixes the batch at 1"),
    ],
)
def test_a_slip_is_refused_before_any_build(options, message, on):
    with pytest.raises(RooflineError, match=message):
        on(machine=(machine := Machine()), **options)
    assert not machine.builds


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine with no GPU")
def test_no_gpu_is_said_before_the_samples_are_read(tmp_path):
    with pytest.raises(RooflineError, match="No NVIDIA driver"):
        roofline.quantize(chain(), tmp_path / "out.onnx", samples=tmp_path / "absent.npy", measure=True)


def test_the_command(monkeypatch, tmp_path, capsys):
    Machine().install(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "m.onnx")
    np.save("x.npy", normal(12, 128, 8, 8))
    words = "quantize m.onnx --samples x.npy --batch 256 --tolerance 50% --no-repair --measure --time-budget 2min"
    assert run_command([*words.split(), "-o", "out.onnx", "--json", "out.json"]) == 0
    assert "Engine 2, plan: building" in capsys.readouterr().err
    assert json.loads((tmp_path / "out.json").read_text())["measurement"]["engine_file"] == "out.engine"
    assert run_command(["report", "out.json"]) == 0
    assert "out.engine" in capsys.readouterr().out
