"""From a timed suite: a device whose forecast is fitted to it, and that forecast's error on graphs left out."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from roofline.errors import RooflineError
from roofline.files import PathLike, tracked
from roofline.fitting.fit import FROM_TIMES, OF_HOPPER, Timing, fit, forecasts
from roofline.fitting.folder import BASE, TimedGraph, read_manifest, recordings, timed_graph
from roofline.ir import Array
from roofline.target.constants import Constants
from roofline.target.hardware import Hardware, HardwareSource, by_driver_name, load_hardware
from roofline.target.target import Target
from roofline.target.tensorrt import find_release
from roofline.units import counted

FEWEST_GRAPHS = 4
_FOLDS = 4
_PULL = 0.1
# However well a few graphs agree, no interval is narrower than that of the GPU which we measured most.
_NARROWEST = 0.87, 1.15
_ENOUGH_FOR_RANGE = 9  # the extremes of n errors hold (n - 1) / (n + 1) of new ones, and we want four in five
_RANGE = ("low", "high", "launch_low", "launch_high")
_SUFFIX = ", calibrated"  # `sweep` tells devices apart by their names


@dataclass(frozen=True)
class Calibration:
    hardware: Hardware  # give it wherever a device is taken
    tensorrt: str  # that was timed, as --tensorrt takes it
    graphs: int
    layers: int
    # Mean errors, each layer by its share of its graph's time. Those after the fit are on graphs left out of it.
    layer_error_before: float
    layer_error: float
    graph_error_before: float
    graph_error: float
    problems: tuple[str, ...]  # with the graphs that could not be used


@tracked
def calibrate_from(folder: PathLike, hw: HardwareSource | None = None) -> Calibration:
    """`folder` holds a timed suite. With no `hw`, the fit starts from the device that the suite was made for."""
    folder, problems = Path(folder), list[str]()
    manifest = read_manifest(folder)
    base = load_hardware(folder / BASE if hw is None else hw)
    graphs, recorded = [], dict(recordings(folder, manifest, problems))
    _refuse_mixture(folder, "GPU", {name: recording.device for name, recording in recorded.items()})
    _refuse_mixture(folder, "TensorRT", {name: recording.tensorrt for name, recording in recorded.items()})
    for name, recording in recorded.items():
        refuse_other_gpu(recording.device, base)
        target = Target(base, recording.release or find_release(manifest.tensorrt))
        try:
            graphs.append(timed_graph(folder / name, manifest.graphs[name], recording, target))
        except RooflineError as error:
            problems.append(f"{name}: {error}")
    if len(graphs) < FEWEST_GRAPHS:
        left_out = "".join(f" Left out {problem}" for problem in problems[:2])
        raise RooflineError(
            f"{folder} has timings of {counted(len(graphs), 'graph')}, and a fit needs {FEWEST_GRAPHS}. "
            f"Run the suite again to time more.{left_out}"
        )
    return _calibration(base, graphs, problems)


def refuse_other_gpu(device: str, base: Hardware) -> None:
    """A GPU that we have no file for may start from any. An Orin's file lists no name, as all Orins share one."""
    listed = base.driver_names or base.architecture == "orin"
    if (known := by_driver_name(device)) and listed and device not in base.driver_names:
        raise RooflineError(f"The timings are from {device}, not from {base.name}. Give --hw {known}.")


def _refuse_mixture(folder: Path, what: str, by_graph: dict[str, str]) -> None:
    """The script resumes on whatever machine it is run."""
    examples = {value: name for name, value in by_graph.items() if value}
    if len(examples) > 1:
        listed = " and ".join(f"{value} in {name}" for value, name in examples.items())
        raise RooflineError(f"{folder} has timings of more than one {what}: {listed}. Export and time it afresh.")


def _calibration(base: Hardware, graphs: Sequence[TimedGraph], problems: Sequence[str]) -> Calibration:
    constants = _fitted(base, graphs)
    without = [
        _fitted(base, [graph for index, graph in enumerate(graphs) if index % _FOLDS != fold]) for fold in range(_FOLDS)
    ]
    left_out = [(graph, without[index % _FOLDS]) for index, graph in enumerate(graphs)]
    before = [(graph, base.forecast) for graph in graphs]

    ratios = _graph_ratios(left_out)
    low, high = _likely_range(ratios, base.forecast)
    constants = replace(constants, low=low, high=high, launch_low=low, launch_high=high)
    layer_error, graph_error = _layer_error(left_out), float(np.abs(ratios - 1).mean())
    layers, release = sum(len(graph.layers) for graph in graphs), graphs[0].whole.target.tensorrt
    validation = (
        f"The forecast is fitted to {layers} layers timed on this GPU with {release}. "
        f"On graphs left out of that fit it was {graph_error:.0%} off, and {layer_error:.0%} on their single layers."
    )
    source = {"forecast": f"`roofline hw calibrate`, {datetime.date.today()}"}
    hardware = replace(
        base,
        name=base.name.removesuffix(_SUFFIX) + _SUFFIX,
        forecast=constants,
        releases={generation: _with_own_range(factors) for generation, factors in base.releases.items()},
        validation=validation,
        sources=base.sources | source,
    )
    return Calibration(
        hardware=hardware,
        tensorrt=release.name,
        graphs=len(graphs),
        layers=layers,
        layer_error_before=_layer_error(before),
        layer_error=layer_error,
        graph_error_before=float(np.abs(_graph_ratios(before) - 1).mean()),
        graph_error=graph_error,
        problems=tuple(problems),
    )


def _likely_range(ratios: Array, before: Constants) -> tuple[float, float]:
    """Too few graphs can only widen it."""
    low, high = np.quantile(1 / ratios, (0.1, 0.9)).tolist()
    if len(ratios) < _ENOUGH_FOR_RANGE:
        low, high = min(low, before.low), max(high, before.high)
    return round(min(low, _NARROWEST[0]), 2), round(max(high, _NARROWEST[1]), 2)


def _with_own_range(factors: dict[str, float]) -> dict[str, float]:
    """No release scales the range that was found here. If left out of a file, the architecture's factor would."""
    return {name: 1.0 if name in _RANGE else factor for name, factor in factors.items()}


def _fitted(base: Hardware, graphs: Sequence[TimedGraph]) -> Constants:
    """What was probed stays as it was measured."""
    kept = [] if base.forecast.multicast != 1 else list(OF_HOPPER)
    if base.attainable.launch_us:
        kept.append("launch_us")
    timings = [timing for graph in graphs for timing in graph.evidence]
    return fit(timings, base.forecast, [name for name in FROM_TIMES if name not in kept], _PULL)


def _ratios(timings: Sequence[Timing], constants: Constants) -> Array:
    return forecasts(timings, constants) / [timing.ms for timing in timings]


def _graph_ratios(cases: Sequence[tuple[TimedGraph, Constants]]) -> Array:
    return np.concatenate([_ratios([graph.whole], constants) for graph, constants in cases])


def _layer_error(cases: Sequence[tuple[TimedGraph, Constants]]) -> float:
    errors = np.concatenate([np.abs(_ratios(graph.layers, constants) - 1) for graph, constants in cases])
    return float(np.average(errors, weights=[timing.weight for graph, _ in cases for timing in graph.layers]))
