"""`size`: the compute, bandwidth and memory that a frame rate needs, and the smallest device that has them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from roofline.errors import RooflineError
from roofline.files import tracked
from roofline.graph.inputs import Sizes
from roofline.graph.model import ModelSource, read_model
from roofline.result.studies import DeviceFit, Fit, SizedModel, Sizing
from roofline.scheme import parse_precisions
from roofline.studies.fit import SURE_OF_BANDWIDTH, SURE_OF_COMPUTE, SURE_OF_MEMORY, Job, Need, judge_all
from roofline.studies.needs import Outline, frame_by_rule, frame_of_model, sizes_of_each
from roofline.target.hardware import Hardware, HardwareSource, device_names, load_hardware
from roofline.target.target import Target
from roofline.target.tensorrt import DEFAULT_RELEASE, ReleaseSource, find_release
from roofline.terms import Precision
from roofline.units import counted, figure, rough, rough_margin, scaled

Value = TypeVar("Value")


@tracked
def size(
    model: ModelSource | Sequence[ModelSource] | None = None,
    *,
    fps: float | Sequence[float],
    streams: int | Sequence[int] = 1,
    utilization: float = 1.0,
    params: float | None = None,
    tokens: int | None = None,
    resolution: tuple[int, int] | None = None,
    patch: int = 16,
    layers: int | None = None,
    width: int | None = None,
    precision: str = "int8",
    hw: HardwareSource | Sequence[HardwareSource] | None = None,
    batch: int | Sequence[int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Sequence[float]] | None = None,
    tensorrt: ReleaseSource = DEFAULT_RELEASE,
) -> Sizing:
    """From models, or from `params` or `layers` and `width`, with `tokens` or a `resolution`.

    Several models share one GPU. Then `fps`, `streams` and `batch` have one value for all, or one for each.
    """
    sources = _listed(model)
    rates, counts = _for_each("--fps", fps, sources), _for_each("--streams", streams, sources)
    batches: Sequence[int | None] = _for_each("--batch", batch, sources)
    outline = Outline(params=params, layers=layers, width=width, tokens=tokens, resolution=resolution, patch=patch)
    _check_numbers(outline, {"--fps": rates, "--streams": counts, "--batch": batches}, utilization)
    asked, release = _one_precision(precision), find_release(tensorrt)
    devices = _devices(hw, asked)
    sizes = Sizes(None, shapes or {}, dims or {}, values or {})
    if sources and outline.given:
        raise RooflineError("Give either a model, or its size with --params or --layers and --width, not both.")
    if sources:
        models, target = [read_model(source) for source in sources], Target(load_hardware(devices[0]), release)
        each = zip(models, sizes_of_each(models, sizes), batches)
        frames = [frame_of_model(one, replace(own, batch=size), asked, target) for one, own, size in each]
    elif shapes or dims or values:
        raise RooflineError("--shape, --dim and --value are for a model's inputs. Give the model.")
    else:
        frames = [frame_by_rule(outline, batches[0] or 1, asked)]
    need = Need([Job(*job) for job in zip(frames, rates, counts)], asked, utilization, release)
    sizing = _sizing(need, judge_all(need, devices))
    return replace(sizing, verdict=tuple(_verdict(need, sizing)), notes=tuple(dict.fromkeys(_notes(need, sizing))))


def _listed(model: ModelSource | Sequence[ModelSource] | None) -> Sequence[ModelSource]:
    if model is None:
        return []
    return model if isinstance(model, Sequence) and not isinstance(model, str) else [model]


def _for_each(flag: str, given: Value | Sequence[Value], models: Sequence[object]) -> list[Value]:
    values, count = list(given) if isinstance(given, Sequence) else [given], max(len(models), 1)
    if len(values) not in (1, count):
        raise RooflineError(
            f"{flag} has {len(values)} values for {counted(count, 'model')}. Give one, or one for each."
        )
    return values * count if len(values) == 1 else values


def _check_numbers(outline: Outline, listed: Mapping[str, Sequence[float | None]], utilization: float) -> None:
    sizes = {"--params": outline.params, "--tokens": outline.tokens, "--patch": outline.patch}
    sizes |= {"--layers": outline.layers, "--width": outline.width}
    given = {**listed, "--resolution": outline.resolution or (), **{flag: [size] for flag, size in sizes.items()}}
    for flag, values in given.items():
        for value in values:
            if value is not None and not 0 < value < 1e18:
                raise RooflineError(f"{flag} must be a number above 0, not {value}.")
    if not 0 < utilization <= 1:
        raise RooflineError("--utilization must be above 0 and at most 100%.")


def _one_precision(text: str) -> Precision:
    precision, *others = parse_precisions(text)
    if others or precision in (Precision.AS_IS, Precision.INT4):
        raise RooflineError("`size` takes one precision: int8, fp8, fp16, bf16 or fp32.")
    return precision


def _devices(hw: HardwareSource | Sequence[HardwareSource] | None, precision: Precision) -> Sequence[HardwareSource]:
    if not hw:
        return [name for name in device_names() if load_hardware(name).supports(precision)]
    if isinstance(hw, str):
        hw = hw.split(",")
    devices = [hw] if isinstance(hw, Hardware | os.PathLike) else hw
    for hardware in map(load_hardware, devices):
        if not hardware.supports(precision):
            raise RooflineError(f"{hardware.name} has no {precision.upper()}. Choose another with --precision.")
    return devices


def _sizing(need: Need, fits: Sequence[DeviceFit]) -> Sizing:
    first, alone = need.jobs[0], len(need.jobs) == 1
    frame, tops_an_op = first.frame, need.rate / need.utilization / 1e12
    smallest = _smallest(fits, Fit.FITS)
    return Sizing(
        verdict=(),
        required_tops=need.ops_a_second / need.utilization / 1e12,
        required_bandwidth_gbs=need.bytes_a_second / 1e9,
        memory_gb=need.memory_bytes / 1e9,
        fps=first.fps if alone else need.rate,
        streams=first.streams if alone else 1,
        utilization=need.utilization,
        precision=need.precision,
        parameters=sum(job.frame.parameters for job in need.jobs),
        tokens=frame.tokens,
        ops_per_frame=frame.ops if alone else round(need.ops_a_second / need.rate),
        ops_per_token=2 * frame.parameters if frame.tokens else None,
        attention_ops_per_frame=frame.attention_ops,
        rule_of_thumb_tops=(frame.ops - (frame.attention_ops or 0)) * tops_an_op if frame.tokens else None,
        models=tuple(map(_sized_model, need.jobs)),
        devices=tuple(fits),
        smallest=smallest.name if smallest else None,
    )


def _sized_model(job: Job) -> SizedModel:
    frame = job.frame
    return SizedModel(
        name=frame.name,
        fps=job.fps,
        streams=job.streams,
        batch=frame.batch,
        parameters=frame.parameters,
        ops_per_frame=frame.ops,
    )


def _smallest(fits: Sequence[DeviceFit], wanted: Fit) -> DeviceFit | None:
    return min((fit for fit in fits if fit.fit == wanted), key=lambda fit: fit.rank, default=None)


def _verdict(need: Need, sizing: Sizing) -> Iterator[str]:
    if need.partial:
        yield "The count is partial, so each device is slower than it seems here, by an amount that is not known."
    yield from _answer(sizing)
    streams = f" on {counted(sizing.streams, 'stream')}" if sizing.streams > 1 else ""
    yield (
        f"{sizing.fps:g} frames a second{streams} need {figure(sizing.required_tops)} dense {sizing.precision.upper()} "
        f"TOPS at {sizing.utilization:.0%} utilization, {figure(sizing.required_bandwidth_gbs)} GB/s, and "
        f"{scaled(sizing.memory_gb * 1e9, 'B')} of memory."
    )
    share = (sizing.attention_ops_per_frame or 0) / sizing.ops_per_frame
    if sizing.rule_of_thumb_tops and share >= 0.005:
        yield (
            f"The rule of thumb, {sizing.ops_per_token:,} operations a token, "
            f"gives {figure(sizing.rule_of_thumb_tops)} TOPS. Attention is the other {share:.0%}."
        )


def _answer(sizing: Sizing) -> Iterator[str]:
    sure, possible = _smallest(sizing.devices, Fit.FITS), _smallest(sizing.devices, Fit.MEASURE)
    if sure:
        yield f"The smallest device here that fits is the {_described(sizing, sure)}."
    if possible and not sure:
        yield f"No device here is sure to fit. The smallest that may is the {_described(sizing, possible)}. Measure it."
    elif possible and sure and possible.rank < sure.rank:
        yield f"A smaller one may fit: the {_described(sizing, possible)}. Measure it."
    elif not sure:
        nearest = min(sizing.devices, key=lambda fit: (fit.needed, fit.rank))
        yield f"No device here does it alone. It takes {nearest.needed:,} of the {nearest.name}."


def _described(sizing: Sizing, fit: DeviceFit) -> str:
    need, margin = f"{sizing.fps * sizing.streams:,g}", fit.margin or 0
    spare = f"a margin of {rough_margin(margin)}" if margin < 9 else f"{rough(1 + margin)} times as many"
    if fit.limit == "memory":
        spare += f", but over {SURE_OF_MEMORY:.0%} of its memory"
    if fit.forecast_fps is None:
        return f"{fit.name} (--hw {fit.hw}), with a ceiling of {figure(fit.fps)} frames a second for {need}: {spare}"
    interval = f"{rough(fit.forecast_fps_low or 0)} to {rough(fit.forecast_fps_high or 0)}"
    return (
        f"{fit.name} (--hw {fit.hw}), with a forecast {rough(fit.forecast_fps)} frames a second ({interval}) "
        f"for {need}: {spare}"
    )


def _notes(need: Need, sizing: Sizing) -> Iterator[str]:
    for job in need.jobs:
        yield from job.frame.notes
        if job.frame.batch > job.streams:
            yield f"A batch of {job.frame.batch:,} from {counted(job.streams, 'stream')} has to wait for later frames."
    if len(need.jobs) > 1:
        yield "The models take turns on the GPU, and all stay in memory. A frame can wait for another model's run."
    if need.jobs[0].frame.variants:
        yield (
            "The likely range is set to hold four timings in five. A device fits if all of it is fast enough. It is of "
            "the GPU's time alone: decoding, preprocessing and copies are left out."
        )
        named = [_smallest(sizing.devices, fit) for fit in (Fit.FITS, Fit.MEASURE)]
        yield from (f"{fit.name}: {fit.validation}" for fit in named if fit)
    else:
        compute = f"{SURE_OF_COMPUTE:.0%} of its peak" if need.utilization == 1 else "your --utilization of its peak"
        yield (
            f"With no model there is no forecast. A device is taken to fit if it needs at most {compute} and "
            f"{SURE_OF_BANDWIDTH:.0%} of its bandwidth."
        )
    yield (
        "Devices are judged on dense GPU rates. An advertised figure is higher: it counts 2:4 sparsity, and on an Orin "
        "the DLA too, or on Blackwell FP4."
    )
