"""The advice leads with different actions, and its commands run as they are printed."""

import shlex
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import roofline
from benches.recordings import counted
from roofline.cli import run
from tests.dynamo import dynamo_blocks
from tests.models import EFFICIENTNET, RESNET50

AWKWARD = "-my $(touch hit) 'net'.onnx"


@pytest.mark.parametrize(
    ("model", "hw", "batch"), [(RESNET50, "a100", 32), (RESNET50, "t4", 1), (EFFICIENTNET, "orin", 8)]
)
def test_the_first_findings_differ_and_each_has_a_command(model, hw, batch):
    first = roofline.analyze(model, hw, batch=batch).advice.findings[:3]
    assert len({finding.topic for finding in first}) == 3
    assert all(finding.command and finding.purpose and not finding.is_detail for finding in first)


def words_of_each(command):
    """As a real shell splits it."""
    script = 'roofline() { printf "%s\\0" "$@"; printf "\\1"; }; trtexec() { :; }; ' + command
    printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    return [call.split("\0")[:-1] for call in printed.split("\1")[:-1]]


def test_the_commands_run_whatever_the_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dynamo_blocks(3), AWKWARD)
    shutil.copy(AWKWARD, "changed.onnx")
    np.savez("samples.npz", x=np.random.default_rng(0).standard_normal((16, 512, 256), np.float32))
    results = [
        roofline.analyze(AWKWARD, hw, batch=batch, pin={"/h.1/*": "fp16"}) for hw, batch in (("t4", 64), ("h100", 1))
    ]
    commands = {finding.command for result in results for finding in result.advice.findings if finding.command}
    calls = [words for command in sorted(commands) for words in words_of_each(command)]
    assert {"analyze", "diff"} <= {words[0] for words in calls}
    for words in calls:
        assert run(words) == 0, words
    assert not (tmp_path / "hit").exists()


def test_a_recording_gives_its_commands_the_shapes_and_the_release():
    engine = counted("h100")["bert_base-fp16-b8-s128"]
    findings = roofline.analyze(engine.model, "h100", profile=engine.folder).advice.findings
    words = shlex.split(next(finding.command for finding in findings if "--hw" in finding.command))
    assert "--shape=input_ids:8x128" in words
    assert words[words.index("--tensorrt") + 1] == "8.6"


def test_a_trial_build_leaves_the_last_profile_alone():
    result = roofline.analyze(RESNET50, "a100", batch=64, precision="fp16")
    builds = [finding.command for finding in result.advice.findings if finding.command.startswith("trtexec")]
    assert builds and not [line for line in builds if "--export" in line or "--saveEngine" in line or ">" in line]


def test_the_commands_keep_the_types_of_the_inputs():
    findings = roofline.analyze(RESNET50, "a100", batch=32, io="fp16").advice.findings
    assert "--io=fp16" in shlex.split(next(finding.command for finding in findings if finding.topic == "plan"))


def test_a_pin_reaches_a_dynamo_export_by_its_modules():
    pinned = roofline.analyze(dynamo_blocks(3), "t4", batch=8, precision="fp16", pin={"/head/*": "fp32"}).runs[0]
    assert [layer.name for layer in pinned.layers if layer.macs and layer.precision == "fp32"] == ["node_head"]
