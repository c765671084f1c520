"""What release 0.1.0 stored opens whole. It wrote the files in data/released: never write them again."""

import json
from dataclasses import asdict, replace

import msgspec
import pytest

import roofline
from roofline.cli import run
from tests.models import DATA, small_cnn

RELEASED = DATA / "released"


def holds(new, old):
    """A later release may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("kind", ["analysis", "analysis-early", "sweep", "size", "diff", "quantize"])
def test_a_result_opens_whole_and_renders(kind, tmp_path, capsys):
    path, copy, page = RELEASED / f"{kind}.json", tmp_path / "copy.json", tmp_path / "page.html"
    saved = json.loads(path.read_text("utf-8"))
    assert run(["report", str(path), "--json", str(copy), "--html", str(page)]) == 0
    assert holds(json.loads(copy.read_text("utf-8")), saved)
    opening = " ".join(saved.get("advice", saved)["verdict"][0].split()[:3])
    assert opening in capsys.readouterr().out
    assert opening in page.read_text("utf-8")


def test_a_measurement_folder_opens_whole_and_renders(tmp_path, capsys):
    folder, copy = RELEASED / "measured", tmp_path / "copy.json"
    stored, profile = (json.loads((folder / "fp16" / name).read_text()) for name in ("run.json", "profile.json"))
    assert run(["analyze", "--hw", "h100", "--profile", str(folder), "--json", str(copy)]) == 0
    assert "measured 47.2 µs" in capsys.readouterr().out
    (opened,) = json.loads(copy.read_text("utf-8"))["runs"]
    assert holds(opened, {key: stored[key] for key in ("precision", "tensorrt", "range_timings")})
    assert opened["latency_ms"] == stored["latency_cuda_graph_ms"]
    assert [layer["profiled_ms"] for layer in opened["layers"]] == [row["medianMs"] for row in profile[1:]]


def test_a_hardware_file_keeps_its_forecast_overrides():
    path = RELEASED / "device.toml"
    stored, device = msgspec.toml.decode(path.read_bytes()), roofline.load_hardware(f"{path}:low")
    side = stored["forecast"].pop("tile_reuse")
    assert holds(asdict(device.forecast), stored["forecast"])
    # A square tile of that side still takes as long to load, in FP16, as to multiply.
    loading_s = 2 * side * 2 / (device.l2_bandwidth_gbs * 1e9 * device.forecast.loading)
    assert loading_s == pytest.approx(2 * side**2 / (device.sustained_tflops("fp16") * 1e12))
    assert (device.bandwidth_gbs, device.attainable.bandwidth_gbs, device.peak_tflops) == (
        90,
        80,
        stored["peak_tflops"],
    )
    forecast = roofline.analyze(small_cnn(), device).run("fp16")
    assert forecast.ms * 1000 > len(forecast.layers) * stored["forecast"]["launch_us"]


def test_a_diff_says_that_an_earlier_releases_forecast_is_by_other_formulas():
    old = roofline.load(RELEASED / "analysis.json")
    runs = tuple(replace(run, forecast_low_ms=run.ms / 2, forecast_high_ms=run.ms * 2) for run in old.runs)
    assert "earlier release" in roofline.diff(old, replace(old, runs=runs)).verdict[-1]
    assert "earlier release" not in " ".join(roofline.diff(old, old).verdict)
