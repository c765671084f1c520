"""`analyze`: a model and a device in, a `Result` out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from roofline.advice.commands import Question, with_commands
from roofline.analysis.collector import collector_paused, release_freed_memory
from roofline.analysis.predict import predict
from roofline.errors import RooflineError
from roofline.files import PathLike, tracked
from roofline.graph.inputs import Sizes
from roofline.graph.model import ModelSource, read_model
from roofline.graph.ranges import ShapeRange, check_ranges
from roofline.graph.resolve import resolve
from roofline.plan.interface import Interface, parse_io
from roofline.result.analysis import Result
from roofline.scheme import parse_precisions
from roofline.target.hardware import Hardware, HardwareSource, load_hardware
from roofline.target.target import Target
from roofline.target.tensorrt import DEFAULT_RELEASE, ReleaseSource, find_release
from roofline.trt.command import Command, trtexec_line
from roofline.trt.profilers import ncu_line, nsys_line
from roofline.variants import Variants
from roofline.work.count import count


@tracked
@collector_paused()
def analyze(
    model: ModelSource | None,
    hw: HardwareSource,
    *,
    precision: str | Sequence[str] | None = None,
    batch: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Sequence[float]] | None = None,
    ranges: Sequence[ShapeRange] = (),
    pin: Mapping[str, str] | None = None,
    io: str | None = None,
    fusion: bool = True,
    profile: PathLike | None = None,
    layers: PathLike | None = None,
    log: PathLike | None = None,
    trace: PathLike | None = None,
    counters: PathLike | None = None,
    latency_ms: float | None = None,
    measured_on: HardwareSource | None = None,
    trtexec: bool = False,
    tensorrt: ReleaseSource | None = None,
) -> Result:
    """Places a model's layers under a device's roofs. Each argument is the command's option of the same name.

    Without `tensorrt`, the release is the one that the recording names, or else the default.
    """
    hardware = load_hardware(hw)
    release = None if tensorrt is None else find_release(tensorrt)
    precisions = parse_precisions(precision) if precision else []
    io_type = parse_io(io)
    if io_type and model is None:
        raise RooflineError("--io changes the ONNX model's inputs and outputs. Give the model.")
    recordings = []
    if any(given is not None for given in (profile, layers, log, trace, counters, latency_ms)):
        from roofline.analysis import recorded, review  # loading the readers takes as long as a small forecast

        recordings = review.read_recordings(profile, [layers, log], {"trace": trace, "counters": counters}, latency_ms)
    if recordings and not fusion:
        raise RooflineError("--no-fusion cannot go with a profile, whose layers are fused already.")
    if measured_on is not None and not recordings:
        raise RooflineError("--measured-on describes a measurement. Give it with --profile, --log or --latency.")
    recorded_release = recordings[0].release if recordings else None
    target = Target(hardware, release or recorded_release or DEFAULT_RELEASE)
    device = target if measured_on is None else Target(load_hardware(measured_on), target.tensorrt)
    if model is None:
        if not recordings:
            raise RooflineError("Give an ONNX model, or a detailed layer file with --layers.")
        if device.hardware != hardware:
            raise RooflineError("A forecast for another device needs the ONNX model. Give it, or drop --measured-on.")
        return recorded.from_layers_alone(recordings[0], device)

    parsed = read_model(model)
    check_ranges(parsed, ranges)
    sizes = Sizes(batch, shapes or {}, dims or {}, values or {})
    if ranges:
        sizes = ranges[0].sizes("opt", sizes)
    graph = review.recorded_graph(parsed, sizes, recordings[0]) if recordings else resolve(parsed, sizes)
    pins = pin or (recordings[0].pin if recordings else None)
    interface = Variants(count(graph), pins).interface(io_type) if io_type else Interface()
    named = model if trtexec else _without_absolute_folder(model)
    command = trtexec_line(named, parsed, graph, target.tensorrt, ranges, interface.changed)
    del parsed  # it takes more memory than the graph, whose layers can use that
    release_freed_memory()
    variants = Variants(count(graph), pins, interface.changed)
    if recordings:
        result = review.review(variants, recordings, target, device, precisions)
    else:
        result = predict(variants, target, precisions, fusion=fusion)
    question = Question(named, hw, sizes, target.tensorrt, pin or {}, variants.own_quantized is not None, io)
    return with_commands(_with_command(result, command, interface, hardware), question)


def _without_absolute_folder(model: ModelSource) -> ModelSource:
    """Reports are passed around, and such a path names the user. Only a line that was asked for holds it."""
    if isinstance(model, str | os.PathLike) and Path(model).is_absolute():
        return Path(model).name
    return model


def _with_command(result: Result, command: Command, interface: Interface, hardware: Hardware) -> Result:
    model = replace(result.model, notes=(*result.model.notes, *_io_notes(interface), *command.warnings))
    ncu = ncu_line(command.run_engine, integrated=hardware.architecture == "orin" or "Jetson" in hardware.name)
    advice = replace(result.advice, trtexec=command.line, nsys=nsys_line(command.run_engine), ncu=ncu)
    return replace(result, model=model, advice=advice)


def _io_notes(interface: Interface) -> list[str]:
    changed = [interface.summary()] if interface.changed else []
    return [*changed, *interface.notes()]
