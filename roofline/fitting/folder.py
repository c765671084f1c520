"""The folder in which a suite is timed: `suite.json`, the device's `base.toml`, and a folder for each graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from roofline.errors import RooflineError
from roofline.files import make_folder, read_text, write_file, write_files
from roofline.fitting.fit import Timing, with_traffic
from roofline.fitting.timings import layer_timings, timed_rows
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.result.saved import to_json
from roofline.target.hardware import Hardware
from roofline.target.save import to_toml
from roofline.target.target import Target
from roofline.terms import Precision
from roofline.trt.files import read_recording
from roofline.trt.recording import Recording
from roofline.variants import Variants
from roofline.work.count import count

FORMAT = 1
MANIFEST, BASE, MODEL = "suite.json", "base.toml", "model.onnx"
SECONDS = "seconds"  # that a graph took, written last
_DOUBT = 3  # a layer that lasts this many times the profiler's mean cost counts half
_NEEDED = ("profile.json", "layers.json")
_RESULTS = (*_NEEDED, "run.json", "kernels.json", "trtexec.log")


@dataclass(frozen=True)
class Manifest:
    format: int
    hardware: str  # its name, with its power mode
    tensorrt: str  # as --tensorrt takes it
    graphs: dict[str, Precision]
    gpu: str = ""  # as its driver and its TensorRT call themselves, where they were asked


class TimedGraph(NamedTuple):
    layers: list[Timing]  # TensorRT's own
    evidence: list[Timing]  # what the fit takes from those
    whole: Timing  # from the graph alone


def start_folder(folder: Path, manifest: Manifest, hardware: Hardware) -> None:
    """Timings of the same suite on the same GPU are kept. `hardware` is saved anew, as its file may have changed."""
    if (folder / MANIFEST).exists():
        if (found := read_manifest(folder)) != manifest:
            timed_on = found.gpu or f"TensorRT {found.tensorrt}, exported"
            raise RooflineError(
                f"{folder} holds a suite for {found.hardware} ({timed_on}), which is not this one. "
                "Delete it, or name another."
            )
        write_file(folder / BASE, to_toml(hardware, constants=True))
        return
    if folder.is_dir() and any(folder.iterdir()):
        raise RooflineError(f"{folder} holds other files. Name a new folder.")
    make_folder(folder)
    write_files([(folder / BASE, to_toml(hardware, constants=True)), (folder / MANIFEST, to_json(manifest))])


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise RooflineError(f"{folder} has no {MANIFEST}. Give the folder that `hw calibrate --export` wrote.")
    try:
        manifest = msgspec.json.decode(read_text(folder / MANIFEST, limit_mib=1), type=Manifest)
    except msgspec.DecodeError as error:
        raise RooflineError(f"{folder / MANIFEST} is damaged: {error}.") from error
    if manifest.format != FORMAT:
        raise RooflineError(
            f"{folder} has format {manifest.format}, and this release reads {FORMAT}. Upgrade roofline."
        )
    return manifest


def is_timed(folder: Path) -> bool:
    """`folder` is a graph's own. The exported script asks the same."""
    return (folder / SECONDS).exists() and (folder / "profile.json").exists()


def recordings(folder: Path, manifest: Manifest, problems: list[str]) -> Iterator[tuple[str, Recording]]:
    """Of the graphs that were begun. Any whose files are missing or cannot be read is added to `problems`."""
    for name in manifest.graphs:
        found = {file: path for file in _RESULTS if (path := folder / name / file).exists()}
        if not found:
            continue
        if missing := [file for file in _NEEDED if file not in found]:
            hint = " See its trtexec.log." if "trtexec.log" in found else ""
            problems.append(f"{name}: it has no {missing[0]}.{hint}")
            continue
        try:
            recording = read_recording(*found.values())
        except RooflineError as error:
            problems.append(f"{name}: {error}")
            continue
        if recording.latency_ms:
            yield name, recording
        else:
            problems.append(f"{name}: it has no run.json, nor a trtexec.log with a GPU Compute Time.")


def timed_graph(folder: Path, precision: Precision, recording: Recording, target: Target) -> TimedGraph:
    """`folder` is the graph's own."""
    variants = Variants(count(resolve(read_model(folder / MODEL), Sizes())), recording.pin)
    predicted = variants.get(precision, target).layers
    rows = timed_rows(variants.flow, predicted, recording, target)
    whole = Timing(target, with_traffic(predicted, target), recording.latency_ms or 0.0, 0.0)
    layers = layer_timings([(row.layers, row.ms) for row in rows], target)
    if not layers:
        raise RooflineError("its profile gives no layer any time.")
    evened = _evened(layers)
    return TimedGraph(layers, evened if recording.traced else _trusted(evened, recording), whole)


def _evened(layers: list[Timing]) -> list[Timing]:
    """By the root of their shares of the time. Among a few graphs, one badly chosen kernel would otherwise decide."""
    total = sum(math.sqrt(timing.weight) for timing in layers)
    return [timing._replace(weight=math.sqrt(timing.weight) / total) for timing in layers]


def _trusted(layers: list[Timing], recording: Recording) -> list[Timing]:
    """The profiler's cost is uneven, and swamps a short layer. But what is left of the layers does add up."""
    timed = [row.ms for row in recording.timed if row.ms]
    cost_ms = max(sum(timed) - (recording.latency_ms or 0), 0) / len(timed)
    shares = [timing.ms**2 / (timing.ms**2 + (_DOUBT * cost_ms) ** 2) for timing in layers]
    trusted = [timing._replace(weight=timing.weight * share) for timing, share in zip(layers, shares)]
    together = [layer for timing in layers for layer in timing.layers]
    return [*trusted, layers[0]._replace(layers=together, ms=sum(timing.ms for timing in layers), weight=1.0)]
