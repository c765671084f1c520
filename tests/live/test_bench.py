"""`measure` from end to end, with a recorded engine in place of the GPU and TensorRT."""

import contextlib
import json
from types import SimpleNamespace

import onnx
import pytest

import roofline
from benches.recordings import counted
from roofline.cli import run as run_command
from roofline.held import Held
from roofline.live import bench, measure
from roofline.live.builder import installed_release
from roofline.live.timing import Latency


@pytest.fixture
def machine(monkeypatch):
    recorded = counted("h100")["unet_block-fp16-b4"]
    state = SimpleNamespace(model=recorded.model, builds=[], failing={})

    def step(name, result):
        if name in state.failing:
            raise state.failing[name]
        return result

    def build(model, options):
        state.builds.append(options)
        return b"engine"

    def file(name):
        return (recorded.folder / name).read_bytes()

    gpu = SimpleNamespace(name="NVIDIA H100 80GB HBM3", sms=132, memory_bytes=80 << 30, pci_bus_id="", integrated=False)
    release = installed_release("8.6.0", rtx=False)
    tensorrt = SimpleNamespace(version="8.6.0", release=release, plugins=[], cache=None, build=build)
    execution = SimpleNamespace(
        warm_up=lambda: None,
        latency=lambda seconds=None: step("timing", Latency(0.22, 0.21)),
        layer_info=lambda: file("layers.json").decode(),
        profile=lambda: json.loads(file("profile.json")),
    )
    monkeypatch.setattr(measure, "Gpu", lambda: contextlib.nullcontext(gpu))
    monkeypatch.setattr(measure, "TensorRT", lambda plugins: tensorrt)
    monkeypatch.setattr(measure, "find_ncu", lambda: "ncu")
    monkeypatch.setattr(bench, "executing", lambda *arguments: contextlib.nullcontext(execution))
    monkeypatch.setattr(bench, "trace_kernels", lambda job: step("trace", file("kernels.json")))
    monkeypatch.setattr(bench, "count_kernels", lambda job, ncu, integrated: step("counters", file("ncu.csv")))
    return state


def files_in(folder):
    return {path.name for path in (folder / "fp16").iterdir()}


def test_its_folder_replays_the_trace_and_the_counters(machine, tmp_path):
    result = roofline.measure(machine.model, precision="fp16", counters=True, optimization_level=1, output=tmp_path)
    run = result.runs[0]
    assert (machine.builds[0].optimization_level, run.tensorrt) == (1, "8.6.0")
    assert all(layer.counters for layer in run.layers if layer.ms)
    assert roofline.analyze(machine.model, "h100", profile=tmp_path).runs[0] == run


def test_without_cupti_the_profiler_times_it_and_says_so(machine, tmp_path):
    machine.failing["trace"] = roofline.RooflineError("it ended with status -11")
    run = roofline.measure(machine.model, precision="fp16", output=tmp_path).runs[0]
    assert run.traced_ms is None
    assert sum(layer.ms for layer in run.layers) == pytest.approx(0.21)
    assert any("TensorRT's profiler" in note and "status -11" in note for note in run.notes)


@pytest.mark.parametrize("error", [roofline.RooflineError("No permission."), KeyboardInterrupt()])
def test_a_failure_of_the_counters_keeps_the_timing(error, machine, tmp_path):
    machine.failing["counters"] = error
    with pytest.raises(measure.IncompleteError) as caught:
        roofline.measure(machine.model, precision="fp16", counters=True, output=tmp_path)
    assert caught.value.result.runs[0].traced_ms
    assert files_in(tmp_path) == {"model.engine", "run.json", "profile.json", "layers.json", "kernels.json"}


def test_a_failure_of_the_timing_keeps_the_engine_and_nothing_of_an_older_one(machine, tmp_path):
    roofline.measure(machine.model, precision="fp16", counters=True, output=tmp_path)
    machine.failing["timing"] = roofline.RooflineError("The GPU is out of memory.")
    with pytest.raises(roofline.RooflineError, match=r"out of memory.*saved as .*model\.engine"):
        roofline.measure(machine.model, precision="fp16", output=tmp_path)
    assert files_in(tmp_path) == {"model.engine"}


@pytest.mark.parametrize("precision", ["fp16,int8", "int8,fp16", "int8"])
def test_a_plan_with_no_int8_is_one_engine(precision, machine, tmp_path):
    result = roofline.measure(machine.model, precision=precision, pin={"*": "fp16"}, output=tmp_path)
    assert (len(machine.builds), [run.precision for run in result.runs]) == (1, ["fp16"])
    assert any("No INT8 engine was built" in note for note in result.runs[0].notes)


@pytest.mark.parametrize("precision", ["fp16", "as-is"])
def test_a_models_fp32_guards_reach_tensorrt_8(precision, machine, tmp_path):
    proto = onnx.load(machine.model, load_external_data=False)
    node = proto.graph.node[0]
    onnx.helper.set_model_props(proto, Held(fp32=(node.name,)).to_metadata())
    roofline.measure(proto, precision=precision, output=tmp_path)
    assert set(machine.builds[0].fp32_layers) == {node.name, node.output[0]}


def test_progress_reaches_a_log(machine, tmp_path, capsys):
    assert run_command(["measure", str(machine.model), "--precision", "fp16", "-o", str(tmp_path)]) == 0
    stages = [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert stages == ["reading the weights", "FP16: building", "FP16: timing", "FP16: tracing its kernels"]


def test_a_bad_level_is_refused_before_any_work(machine):
    with pytest.raises(roofline.RooflineError, match="takes 0 to 5"):
        roofline.measure(machine.model, optimization_level=6)


@pytest.mark.parametrize(
    ("version", "typed"), [("8.5.2.2", False), ("9.3.0", False), ("10.3.0", True), ("12.0.0", True)]
)
def test_the_installed_release_decides_the_typing(version, typed):
    assert installed_release(version, rtx=False).strong_typing is typed
