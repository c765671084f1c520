"""A result from recordings, with forecasts beside them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from roofline.advice.advise import advise, advise_on_unknown_precision
from roofline.analysis.assumptions import model_summary
from roofline.analysis.predict import forecast_run
from roofline.analysis.recorded import run_of_recording
from roofline.cost.anchor import anchored
from roofline.errors import RooflineError
from roofline.files import PathLike
from roofline.graph.inputs import Sizes
from roofline.graph.model import Model
from roofline.graph.resolve import resolve
from roofline.ir import Graph
from roofline.result.analysis import Result, Run
from roofline.target.target import Target
from roofline.terms import Precision, Source
from roofline.trt.attribution import without_misfit_kernels
from roofline.trt.checks import recorded_pins
from roofline.trt.files import read_recording
from roofline.trt.recording import Recording
from roofline.variants import Variants


def read_recordings(
    profile: PathLike | None,
    trtexec_files: Sequence[PathLike | None],
    kernel_files: Mapping[str, PathLike | None],
    latency_ms: float | None,
) -> list[Recording]:
    if latency_ms is not None and not 0 < latency_ms < math.inf:
        raise RooflineError(f"--latency must be a time above 0, in milliseconds, not {latency_ms}.")
    engines = _engines(profile)
    for option, path in kernel_files.items():
        if path is not None and len(engines) > 1:
            raise RooflineError(f"--{option} is of one engine, and {profile} has several. Give one of its folders.")
    recordings = [read_recording(*kernel_files.values(), path, *trtexec_files) for path in engines]
    if kernel_files["counters"] is not None and not recordings[0].counted:
        raise RooflineError(f"{kernel_files['counters']} has no counters. --counters takes the output of `ncu --csv`.")
    if kernel_files["trace"] is not None and not recordings[0].traced:
        raise RooflineError(f"{kernel_files['trace']} is no trace. --trace takes Nsight Systems' cuda_gpu_trace CSV.")
    if any(recording.input_shapes != recordings[0].input_shapes for recording in recordings):
        raise RooflineError(f"The runs in {profile} have different shapes. Give one of its folders.")
    return [replace(recording, latency_ms=latency_ms or recording.latency_ms) for recording in recordings]


def _engines(profile: PathLike | None) -> list[PathLike | None]:
    """A folder from `measure` has a folder for each precision."""
    if profile is None or not Path(profile).is_dir():
        return [profile]
    return [Path(profile, name) for name in Precision if Path(profile, name, "run.json").exists()] or [profile]


def recorded_graph(model: Model, sizes: Sizes, recording: Recording) -> Graph:
    graph = resolve(model, recorded_pins(recording, model, sizes))
    if graph.batch_assumed and (recording.timed or recording.traced or recording.counted):
        raise RooflineError(
            "The model's batch is dynamic, and these files do not state it. Give the batch that it ran at with "
            "--batch, or add trtexec's log with --log."
        )
    return graph


def review(
    variants: Variants, recordings: Sequence[Recording], target: Target, device: Target, precisions: Sequence[Precision]
) -> Result:
    """Recordings made on `device`, and for other precisions, or other `target`, forecasts anchored on the first."""
    given = precisions[0] if precisions else None
    recorded = [
        run_of_recording(variants, without_misfit_kernels(recording), device, given) for recording in recordings
    ]
    first = recorded[0]
    anchor = _anchor(first, "" if device is target else f" on {device.hardware.name}")
    runs = recorded if device is target or not first.precision_known else []
    # A lone latency means little without forecasts beside it.
    wants_forecasts = not runs or (first.latency_ms and not first.profiled_ms and not first.precision_known)
    for name in precisions or (variants.default_precisions(target) if wants_forecasts else []):
        if all(run.precision != name for run in runs):
            run = forecast_run(variants, name, target)
            runs.append(anchored(run, *anchor) if anchor else run)
    runs.sort(key=lambda run: precisions.index(run.precision) if run.precision in precisions else -1)
    if first.precision_known:
        advice = advise(variants, target, runs if anchor else [], anchor, engines=recorded if device is target else [])
    else:
        advice = advise_on_unknown_precision(first)
    model = model_summary(variants.flow.workload)
    return Result(model=model, hardware=target.hardware.summary(), runs=tuple(runs), advice=advice)


def _anchor(run: Run, place: str) -> tuple[Run, str] | None:
    """The measurement that forecasts are scaled to, and how to name it."""
    if run.source != Source.MEASURED or not run.precision_known:
        return None
    if not run.profiled_ms:  # only the total is known, so every layer is off by the same factor
        scale = run.ms / (run.forecast_ms or run.ms)
        run = replace(run, layers=tuple(replace(layer, measured_ms=layer.ms * scale) for layer in run.layers))
    return run, f"measured in {run.precision.upper()}{place}"
