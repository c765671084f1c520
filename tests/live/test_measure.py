import shutil
from dataclasses import asdict

import numpy as np
import pytest

import roofline
from roofline.layers.flow import Flow
from roofline.live.device import Conditions, identify
from roofline.live.feeds import random_feeds
from roofline.target.save import to_toml
from tests.models import model, small_cnn, workload

HAS_GPU = shutil.which("nvidia-smi") is not None
NVPMODEL = "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >\n< POWER_MODEL ID=3 NAME=MODE_7W >\n"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def board(root, name, mode):
    files = {
        "proc/device-tree/model": f"{name}\0",
        "var/lib/nvpmodel/status": f"pmode:{mode:04}",
        "etc/nvpmodel.conf": NVPMODEL,
    }
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text(text)
    return root


def test_an_orin_is_known_by_its_board_and_mode(tmp_path):
    root = board(tmp_path, "NVIDIA Jetson AGX Orin Developer Kit", 2)
    assert identify("Orin", 8, 61 * 2**30, root).name == "Jetson AGX Orin 64 GB, 30 W"


@pytest.mark.parametrize(
    ("name", "sms", "mode"), [("Orin", 16, 2), ("Orin", 8, 3), ("NVIDIA A10G", 80, 0), ("NVIDIA A100-SXM4-80GB", 14, 0)]
)
def test_a_gpu_that_is_not_certain_asks_for_hw(name, sms, mode, tmp_path):
    with pytest.raises(roofline.RooflineError, match="Name it with --hw"):
        identify(name, sms, 61 * 2**30, board(tmp_path, "NVIDIA Jetson AGX Orin Developer Kit", mode))


def test_throttling_and_other_work_are_told():
    notes = Conditions(40, [(1590, 5000, 69.0, 0), (1230, 5000, 70.0, 0x4)]).notes()
    assert "power cap, down to 1230 MHz" in notes[0]
    assert "40% busy" in notes[1]
    assert Conditions(0, [(1590, 5000, 60.0, 0x1)]).notes() == []


def test_integer_inputs_index_validly():
    body = "c = Cast<to=7>(ids) e = Gather(table, c) f = Cast<to=1>(mask) y = Mul(e, f)"
    feeds = random_feeds(Flow(workload(model("(int32[500] ids, int64[500,1] mask) => (float y)", body, table=(7, 4)))))
    assert (set(feeds["ids"]), feeds["ids"].dtype, set(feeds["mask"].flat)) == (set(range(7)), np.int32, {1})


def test_a_probes_file_is_one_that_hw_takes(tmp_path):
    (tmp_path / "probed.toml").write_bytes(to_toml(roofline.load_hardware("orin:30w"), constants=False))
    assert asdict(roofline.load_hardware(tmp_path / "probed.toml")) == asdict(roofline.load_hardware("orin:30w"))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_no_driver_gets_the_next_step(tmp_path):
    with pytest.raises(roofline.RooflineError, match=r"No NVIDIA driver.*trtexec"):
        roofline.measure(small_cnn(), output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_measurement_opens_again(tmp_path):
    result = roofline.measure(small_cnn(), precision="fp16", hw="h100", batch=4, output=tmp_path)
    run = result.runs[0]
    assert (sum(layer.macs for layer in run.layers), run.unmatched_ms) == (result.model.macs, 0)
    assert roofline.analyze(small_cnn(), "h100", profile=tmp_path).runs[0].measured_ms == run.measured_ms > 0


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_ctrl_c_keeps_what_finished(tmp_path):
    def progress(message):
        if message == "FP32: building":
            raise KeyboardInterrupt

    with pytest.raises(roofline.RooflineError, match="Interrupted during FP32") as caught:
        roofline.measure(small_cnn(), precision="fp16,fp32", hw="h100", batch=4, output=tmp_path, progress=progress)
    assert [run.precision for run in caught.value.result.runs] == [path.name for path in tmp_path.iterdir()] == ["fp16"]
