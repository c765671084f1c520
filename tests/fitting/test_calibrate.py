"""`hw calibrate`, with what an H200 recorded in place of the GPU, TensorRT and trtexec."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import roofline
from benches import checks
from benches.recordings import CHECKS, unpacked
from roofline.cli import run
from roofline.fitting import calibration, export
from roofline.fitting.suite import calibration_cases
from roofline.live import calibrate, probe
from roofline.live.builder import installed_release
from roofline.live.timing import Latency
from roofline.result.analysis import Attainable
from roofline.target.target import load_target

RECORDED = unpacked(CHECKS) / "calibration/8.6"
BASE = RECORDED / "base.toml"  # the data sheet, with Ampere's constants
GRAPHS = ["images-fp16-0", "images-int8-0", "tokens-fp16-0", "images-fp16-1"]
TRTEXEC = """#!/bin/sh
name=$(basename "$PWD")
echo "$name" >> "{calls}"
cp "{recorded}/$name/profile.json" "{recorded}/$name/layers.json" . || exit 1
cat "{logs}/$name"
"""
LOG = """&&&& RUNNING TensorRT.trtexec [TensorRT v8600] # trtexec --onnx=model.onnx --fp16
[01/02/2027-12:00:00] [I] Selected Device: NVIDIA H200
[01/02/2027-12:00:09] [I] GPU Compute Time: min = 0.1 ms, max = 9 ms, mean = 1 ms, median = {ms} ms, percentile(99%) = 2 ms
&&&& PASSED TensorRT.trtexec [TensorRT v8600] # trtexec --onnx=model.onnx --fp16
"""  # noqa: E501


def latency_of(name):
    return json.loads((RECORDED / name / "run.json").read_text())["latency_cuda_graph_ms"]


@pytest.fixture
def unfitted(monkeypatch):
    """The fit takes seconds, and these tests are of what surrounds it."""
    monkeypatch.setattr(calibration, "_fitted", lambda base, graphs: base.forecast)


@pytest.fixture
def timings(tmp_path):
    return shutil.copytree(RECORDED, tmp_path / "my timings (2)")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    state = SimpleNamespace(built=[], interrupt_at=None, version="8.6.0")

    def build(model, options):
        if model.graph.name == state.interrupt_at:
            raise KeyboardInterrupt
        state.built.append(model.graph.name)
        return b"engine"

    def file(name):
        return (RECORDED / state.built[-1] / name).read_text()

    def tensorrt():
        release = installed_release(state.version, rtx=False)
        return SimpleNamespace(version=state.version, rtx=False, release=release, build=build)

    execution = SimpleNamespace(
        warm_up=lambda: None,
        latency=lambda seconds: Latency(9.0, latency_of(state.built[-1])),
        layer_info=lambda: file("layers.json"),
        profile=lambda: json.loads(file("profile.json")),
    )
    gpu = SimpleNamespace(name="NVIDIA H200", sms=132, memory_bytes=141 << 30, pci_bus_id="")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibrate, "calibration_cases", lambda target: calibration_cases(target)[:4])
    monkeypatch.setattr(calibrate, "Gpu", lambda: contextlib.nullcontext(gpu))
    monkeypatch.setattr(calibrate, "TensorRT", tensorrt)
    monkeypatch.setattr(calibrate, "executing", lambda *arguments: contextlib.nullcontext(execution))
    monkeypatch.setattr(calibrate, "trace_kernels", lambda job: file("kernels.json").encode())
    probed = Attainable(bandwidth_gbs=4260.6, l2_bandwidth_gbs=8036.1, launch_us=0.4)
    monkeypatch.setattr(probe, "_memory_and_launch", lambda gpu: probed)
    return state


def test_it_resumes_after_an_interruption_and_writes_a_file_that_hw_takes(machine, tmp_path, capsys):
    output = tmp_path / "my.toml"
    command = ["hw", "calibrate", "--hw", str(BASE), "-o", str(output)]
    machine.interrupt_at = GRAPHS[2]
    assert run(command) != 0
    assert not output.exists()
    machine.interrupt_at = None
    assert run(command) == 0
    assert machine.built == GRAPHS
    assert "of 4 graphs" in capsys.readouterr().out
    hardware = roofline.load_hardware(output)
    assert hardware.forecast == roofline.calibrate_from(tmp_path / "my.timings").hardware.forecast
    assert hardware.forecast.launch_us == 0.4
    assert "left out" in hardware.validation

    machine.version = "10.3.0"
    assert run(command) == 1
    assert "not this one" in capsys.readouterr().err


def test_it_resumes_with_an_edited_sheet_and_damaged_files(machine, unfitted, tmp_path):
    sheet, folder = shutil.copyfile(BASE, tmp_path / "sheet.toml"), tmp_path / "my.timings"
    roofline.calibrate(folder, sheet)
    sheet.write_text(sheet.read_text().replace("l2_mib = 60.0", "l2_mib = 50.0"))
    (folder / GRAPHS[0] / "seconds").write_text("")
    (folder / GRAPHS[1] / "profile.json").unlink()
    assert roofline.calibrate(folder, sheet).hardware.l2_mib == 50
    assert machine.built == [*GRAPHS, GRAPHS[1]]


@pytest.mark.parametrize("hw", ["t4", "orin:30w"])
def test_another_gpu_is_refused_before_anything_is_timed(hw, machine, tmp_path):
    with pytest.raises(roofline.RooflineError, match="Give --hw h200"):
        roofline.calibrate(tmp_path / "my.timings", hw)
    assert not (tmp_path / "my.timings").exists()


def run_script(script, *arguments):
    """With the trtexec that lies beside its folder."""
    path = f"{script.parent.parent}{os.pathsep}{os.defpath}"
    return subprocess.run(["sh", script, *arguments], env={"PATH": path}, check=False).returncode


def test_the_script_times_four_graphs_however_long_they_take_and_retries_failures(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "calibration_cases", lambda target: calibration_cases(target)[:5])
    monkeypatch.setattr(export, "_write", lambda case, target, folder: folder.mkdir() or "trtexec")
    script, trtexec = roofline.export_suite(tmp_path / "suite", BASE, "8.6"), tmp_path / "trtexec"
    trtexec.write_text("#!/bin/sh\nexit 1")
    trtexec.chmod(0o755)
    assert run_script(script) == 1
    trtexec.write_text("#!/bin/sh\ntouch profile.json")
    assert run_script(script, "20m") == 1
    assert run_script(script, "0") == 0
    assert {path.parent.name for path in tmp_path.glob("suite/*/profile.json")} == set(GRAPHS)


def test_exporting_again_keeps_the_graphs_that_were_timed(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "calibration_cases", lambda target: calibration_cases(target)[3:4])
    sheet, folder = shutil.copyfile(BASE, tmp_path / "sheet.toml"), tmp_path / "suite" / GRAPHS[3]
    roofline.export_suite(folder.parent, sheet, "8.6")
    timed = (folder / "model.onnx").read_bytes()
    for name in ("profile.json", "seconds"):
        (folder / name).touch()
    sheet.write_text(sheet.read_text().replace("989.5", "10.0"))  # a slower GPU gets smaller graphs
    roofline.export_suite(folder.parent, sheet, "8.6")
    assert (folder / "model.onnx").read_bytes() == timed
    assert roofline.load_hardware(folder.parent / "base.toml").peak_tflops["fp16"] == 10


def test_the_exported_script_needs_only_trtexec_and_its_files_fit_as_the_live_ones_do(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "calibration_cases", lambda target: calibration_cases(target)[:5])
    folder, calls = tmp_path / "the suite", tmp_path / "calls"
    script = roofline.export_suite(folder, BASE, "8.6")
    for name in GRAPHS:
        (tmp_path / name).write_text(LOG.format(ms=latency_of(name)))
    (tmp_path / "trtexec").write_text(TRTEXEC.format(calls=calls, recorded=RECORDED, logs=tmp_path))
    (tmp_path / "trtexec").chmod(0o755)
    for _ in range(2):  # the fifth graph fails, and only it is tried again
        assert run_script(script) == 0
    assert calls.read_text().split() == [*GRAPHS, "images-int8-1", "images-int8-1"]

    untraced = shutil.copytree(RECORDED, tmp_path / "live", ignore=shutil.ignore_patterns("kernels.json"))
    exported, live = roofline.calibrate_from(folder), roofline.calibrate_from(untraced)
    assert (exported.graphs, exported.problems) == (4, ("images-int8-1: it has no profile.json. See its trtexec.log.",))
    model = "examples/resnet50.onnx"
    times = [roofline.analyze(model, x.hardware, batch=32, tensorrt=8).run("fp16").ms for x in (exported, live)]
    assert times[0] == pytest.approx(times[1], rel=0.03)
    with pytest.raises(roofline.RooflineError, match="from NVIDIA H200, not from T4"):
        roofline.calibrate_from(folder, "t4")


def test_it_brings_the_forecast_nearer_on_models_that_it_never_saw():
    folder = unpacked(CHECKS) / "calibration/rtx"
    before, after = (
        np.abs(list(checks.errors(checks.scores("h200", hw, "rtx")).values())).mean()
        for hw in (folder / "base.toml", roofline.calibrate_from(folder).hardware)
    )
    assert after < before


def test_the_written_file_stands_beside_its_base_and_keeps_its_own_range(unfitted, tmp_path, capsys):
    output = tmp_path / "my.toml"
    assert run(["hw", "calibrate", "--from", str(RECORDED), "--hw", "h200", "-o", str(output)]) == 0
    assert "with --tensorrt 8.6." in capsys.readouterr().out
    written = msgspec.toml.decode(output.read_text())["forecast"]
    for release in ("8.6", "rtx"):  # Hopper has factors on the range for both
        constants = load_target(output, release).constants
        assert (constants.low, constants.high) == (written["low"], written["high"])
        assert (constants.launch_low, constants.launch_high) == (written["low"], written["high"])
    sweep = roofline.sweep("examples/resnet50.onnx", [output, "h200"], batch=[1])
    assert {point.hardware for point in sweep.points} == {"H200 SXM 141 GB, calibrated", "H200 SXM 141 GB"}


def test_a_damaged_graph_is_named_and_too_few_are_refused(timings):
    (timings / GRAPHS[0] / "profile.json").write_text('[{"count": 40}, {"name": "Conv')
    with pytest.raises(roofline.RooflineError, match=f"3 graphs, and a fit needs 4.*{GRAPHS[0]}"):
        roofline.calibrate_from(timings)


@pytest.mark.parametrize("name", ["profile.json", "layers.json", "run.json"])
def test_a_missing_file_is_named(name, timings):
    (timings / GRAPHS[0] / name).unlink()
    with pytest.raises(roofline.RooflineError, match=f"{GRAPHS[0]}: it has no {name}"):
        roofline.calibrate_from(timings)


def test_a_profile_of_zeros_is_named(timings):
    profile = timings / GRAPHS[0] / "profile.json"
    profile.write_text(re.sub(r'(Ms": *)[\d.e+-]+', r"\g<1>0", profile.read_text()))
    (timings / GRAPHS[0] / "kernels.json").unlink()
    with pytest.raises(roofline.RooflineError, match=f"{GRAPHS[0]}: its profile gives no layer any time"):
        roofline.calibrate_from(timings)


@pytest.mark.parametrize(("key", "value"), [("gpu", "Orin"), ("tensorrt", "10.3.0")])
def test_timings_from_two_machines_are_refused(key, value, timings):
    path = timings / GRAPHS[3] / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(roofline.RooflineError, match=f"more than one .* {value} in {GRAPHS[3]}"):
        roofline.calibrate_from(timings)


def test_four_graphs_do_not_narrow_the_range(timings):
    before, after = roofline.load_hardware(BASE).forecast, roofline.calibrate_from(timings).hardware.forecast
    assert after.low <= round(before.low, 2)
    assert after.high >= round(before.high, 2)


def test_a_range_upside_down_is_refused(tmp_path):
    sheet = 'name = "Chip"\nbandwidth_gbs = 20\n[peak_tflops]\nfp32 = 2\n[forecast]\nlow = 1.3\nhigh = 0.8\n'
    (tmp_path / "sheet.toml").write_text(sheet)
    with pytest.raises(roofline.RooflineError, match=r"`forecast\.low` is above `forecast\.high`"):
        roofline.load_hardware(tmp_path / "sheet.toml")


def test_a_clock_in_gigahertz_is_refused(tmp_path):
    (tmp_path / "sheet.toml").write_text("clock_mhz = 1.98\n" + BASE.read_text())
    with pytest.raises(roofline.RooflineError, match=r"is 1\.98\. Give it in MHz"):
        roofline.load_hardware(tmp_path / "sheet.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--export", "new"], "--export needs --hw"),
        (["--export", "full", "--hw", "t4"], "holds other files"),
        (["--export", "new", "--hw", "t4", "--minutes", "nan"], "--minutes takes"),
        (["--export", "new", "--from", "full"], "--export first"),
        (["--from", "full"], "has no suite.json"),
        (["--tensorrt", "8"], "goes with --export"),
        (["--from", "full", "--minutes", "20"], "does not go with --from"),
        (["--export", "new", "--hw", "t4", "-o", "my.toml"], "-o goes with --from"),
        (["--from", "full", "-o", "orin"], "Name the file orin.toml"),
        (["-o", "my.timings"], "Name the file my.toml"),
    ],
)
def test_a_misuse_is_named_and_writes_nothing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/run.sh").write_text("mine")
    assert run(["hw", "calibrate", *options]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]
