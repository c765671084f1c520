"""`hw calibrate`, with what an H200 recorded in place of the GPU, TensorRT and trtexec."""

import contextlib
import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import roofline
from benches import checks
from benches.recordings import CHECKS, unpacked
from roofline.cli import run
from roofline.fitting import export
from roofline.fitting.suite import calibration_cases
from roofline.live import calibrate, probe
from roofline.live.builder import installed_release
from roofline.live.timing import Latency
from roofline.result.analysis import Attainable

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
    gpu = SimpleNamespace(name="NVIDIA H200", sms=132, memory_bytes=141 << 30)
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


def test_the_exported_script_needs_only_trtexec_and_its_files_fit_as_the_live_ones_do(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "calibration_cases", lambda target: calibration_cases(target)[:5])
    folder, calls = tmp_path / "the suite", tmp_path / "calls"
    script = roofline.export_suite(folder, BASE, "8.6")
    for name in GRAPHS:
        (tmp_path / name).write_text(LOG.format(ms=latency_of(name)))
    (tmp_path / "trtexec").write_text(TRTEXEC.format(calls=calls, recorded=RECORDED, logs=tmp_path))
    (tmp_path / "trtexec").chmod(0o755)
    for _ in range(2):  # the fifth graph fails, and nothing is timed twice
        subprocess.run(["sh", script], env={"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}, check=True)
    assert calls.read_text().split() == [*GRAPHS, "images-int8-1"]

    untraced = shutil.copytree(RECORDED, tmp_path / "live", ignore=shutil.ignore_patterns("kernels.json"))
    exported, live = roofline.calibrate_from(folder), roofline.calibrate_from(untraced)
    assert (exported.graphs, exported.problems) == (4, ())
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


def test_a_damaged_graph_is_named_and_too_few_are_refused(tmp_path):
    folder = shutil.copytree(RECORDED, tmp_path / "timings")
    (folder / GRAPHS[0] / "profile.json").write_text('[{"count": 40}, {"name": "Conv')
    with pytest.raises(roofline.RooflineError, match=f"3 graphs, and a fit needs 4.*{GRAPHS[0]}"):
        roofline.calibrate_from(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--export", "new"], "--export needs --hw"),
        (["--export", "full", "--hw", "t4"], "holds other files"),
        (["--export", "new", "--hw", "t4", "--minutes", "nan"], "--minutes takes"),
        (["--export", "new", "--from", "full"], "--export first"),
        (["--from", "full"], "has no suite.json"),
        (["--tensorrt", "8"], "goes with --export"),
    ],
)
def test_a_misuse_is_named_and_writes_nothing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/run.sh").write_text("mine")
    assert run(["hw", "calibrate", *options]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]
