"""`quantize`: reads the model and its samples, has it converted, and writes it."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from roofline.errors import RooflineError
from roofline.files import PathLike, exiting_on_sigterm, tracked, will_write, writing_together
from roofline.graph.inputs import Sizes, build_shapes, shape_tensors
from roofline.graph.model import Model, read_model
from roofline.graph.ranges import ShapeRange, check_ranges
from roofline.graph.resolve import resolve
from roofline.plan.interface import parse_io
from roofline.quantization.cache import to_tensorrt_cache
from roofline.quantization.check import Checker
from roofline.quantization.contest import Rules
from roofline.quantization.conversion import convert, find_calibration
from roofline.quantization.engines import Workshop, this_machine
from roofline.quantization.exclusions import exclusion_patterns
from roofline.quantization.feeds import model_inputs
from roofline.quantization.functions import Function, load_function
from roofline.quantization.images import parse_preprocessing
from roofline.quantization.job import Conversion, Job
from roofline.quantization.judge import Judge
from roofline.quantization.measurement import engine_path
from roofline.quantization.options import CalibrationOptions, JudgeOptions, MeasureOptions, SampleOptions
from roofline.quantization.profiles import profiles_for
from roofline.quantization.runtime import FP8_NOTE
from roofline.quantization.samples import Reader, Samples, SampleSource
from roofline.quantization.sets import Progress, Sets, split
from roofline.quantization.tasks.custom import Custom
from roofline.quantization.tasks.recognize import parse_task, recognize
from roofline.quantization.tasks.task import Examples
from roofline.quantization.verdict import summarize
from roofline.result.quantized import Quantized
from roofline.result.saved import to_json
from roofline.rewrite.convert import in_fp32
from roofline.rewrite.digest import digest
from roofline.rewrite.load import open_model
from roofline.rewrite.save import data_path, save_model
from roofline.target.hardware import HardwareSource
from roofline.target.target import Target, load_target
from roofline.target.tensorrt import DEFAULT_RELEASE, Release, ReleaseSource, find_release
from roofline.terms import DType, Precision
from roofline.trt.command import trtexec_line_of_file
from roofline.units import counted
from roofline.variants import Variants
from roofline.work.count import count


@tracked
def quantize(
    model: PathLike | ModelProto,
    output: PathLike,
    *,
    hw: HardwareSource | None = None,
    samples: SampleSource | None = None,
    precision: str = "int8",
    labels: Any = None,
    validation: SampleSource | None = None,
    validation_labels: Any = None,
    preprocess: str | Function | None = None,
    task: str | None = None,
    metric: str | Function | None = None,
    tolerance: float = 0.01,
    method: str | None = None,
    percentile: float | None = None,
    repair: bool = True,
    cache: PathLike | None = None,
    trt_cache: PathLike | None = None,
    image_size: tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    clip_softmax: float | None = None,
    exclude_list: PathLike | None = None,
    io: str | None = None,
    measure: bool = False,
    time_budget_s: float | None = None,
    optimization_level: int | None = None,
    tensorrt: ReleaseSource | None = None,
    batch: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Sequence[float]] | None = None,
    ranges: Sequence[ShapeRange] = (),
    pin: Mapping[str, str] | None = None,
    progress: Progress = lambda message: None,
) -> Quantized:
    """Raises RooflineError, and writes no model, if the tolerance cannot be met. Arguments are as the options."""
    # The list and TensorRT's cache are used with the user's own weights, so those are what must be judged.
    allows_repairs = repair and exclude_list is None
    calibrating = CalibrationOptions(method, percentile, cache, allows_repairs, allows_repairs and trt_cache is None)
    new_cache = None if calibrating.existing_cache else cache
    measuring = MeasureOptions(measure, time_budget_s, optimization_level)
    files = _Files(output, trt_cache, exclude_list, new_cache, engine_path(output) if measure else None)
    will_write(data_path(output), *files)
    preprocessing = parse_preprocessing(preprocess, mean, std)
    data = SampleOptions(samples, labels, validation, validation_labels, preprocessing, image_size)
    judging = JudgeOptions(
        parse_task(task) if task else None, load_function(metric, "--metric") if metric else None, tolerance
    )
    dtype, io_type = _quantized_type(precision, trt_cache), parse_io(io)
    if samples is None and measure:
        raise RooflineError("--measure checks the engine on real inputs. Give them with --samples.")
    if samples is None and not calibrating.existing_cache and (dtype or trt_cache or cache):
        name = (dtype or DType.INT8).upper()
        raise RooflineError(f"{name} needs real inputs to set its scales. Give them with --samples.")

    with exiting_on_sigterm(), tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        machine = stack.enter_context(this_machine(hw, tensorrt)) if measure else None
        target, release = (machine.target, machine.target.tensorrt) if machine else _named_target(hw, tensorrt)
        _require_support(target, release, dtype, trt_cache)
        parsed = read_model(model)
        check_ranges(parsed, ranges)
        sizes = Sizes(batch, shapes or {}, dims or {}, values or {})
        sets, applied = _read_samples(parsed, data, Path(folder), progress)
        if preprocess is not None and sets and applied is None:
            raise RooflineError("--preprocess is for images, and the samples are arrays. Preprocess them beforehand.")
        sizes = _completed(parsed, ranges[0].sizes("opt", sizes) if ranges else sizes, sets)
        variants = _variants(parsed, sizes, pin, dtype or DType.INT8)
        graph, notes = variants.flow.workload.graph, []
        source = open_model(model, graph)
        job = Job(source, in_fp32(source), variants, release, target, dtype, None, io_type)
        if sets is not None:
            checker = Checker(job.reference, variants.flow, sets, partial(_judge, judging), Path(folder), progress)
            job = replace(job, checker=checker)
            notes += _sample_notes(sets, unused_mean=mean is not None and applied is None)
        if sets is not None and machine is not None:
            profiles = profiles_for(parsed, graph, ranges, sets, progress)
            workshop = Workshop(machine, profiles, optimization_level, Path(folder))
            job, ranges = replace(job, rules=Rules(workshop, measuring.budget_s)), profiles.ranges
        conversion = convert(job, find_calibration(job, calibrating, notes), clip_softmax)
        result = summarize(job, conversion, output, tolerance, applied)
        _write(files, job, conversion, exclusion_patterns(parsed, result.excluded_nodes) if exclude_list else "")

    if repair and not calibrating.tries_repairs:
        notes += _repair_notes(result)
    if result.fp8_layers:
        notes.append(FP8_NOTE)
    command = trtexec_line_of_file(output, Sizes(shapes=build_shapes(parsed, graph.inputs)), release, ranges)
    assumed = graph.notes if target else ()
    return replace(result, trtexec=command.line, notes=(*assumed, *notes, *result.notes, *command.warnings))


class _Files(NamedTuple):
    """Those to write."""

    model: PathLike
    trt_cache: PathLike | None
    exclude_list: PathLike | None
    cache: PathLike | None
    engine: PathLike | None


def _write(files: _Files, job: Job, conversion: Conversion, exclusions: str) -> None:
    contents = {}
    if files.trt_cache is not None:
        contents[files.trt_cache] = to_tensorrt_cache(conversion.outcome.calibration, job.release).encode()
    if files.exclude_list is not None:
        contents[files.exclude_list] = exclusions.encode()
    if files.cache is not None:
        contents[files.cache] = _cache_text(job, conversion).encode()
    if files.engine is not None and conversion.engine is not None:
        contents[files.engine] = conversion.engine.job.engine.read_bytes()
    with writing_together(contents.items()):
        save_model(conversion.model, files.model)


def _quantized_type(precision: str, trt_cache: PathLike | None) -> DType | None:
    if precision not in (Precision.INT8, Precision.FP8, Precision.FP16):
        raise RooflineError(f"`quantize` writes int8, fp8 or fp16, not {precision}.")
    if precision == Precision.FP8 and trt_cache:
        raise RooflineError("TensorRT's calibration cache holds INT8 scales only. Drop --trt-cache.")
    return None if precision == Precision.FP16 else DType(precision)


def _named_target(hw: HardwareSource | None, tensorrt: ReleaseSource | None) -> tuple[Target | None, Release]:
    release = DEFAULT_RELEASE if tensorrt is None else find_release(tensorrt)
    return None if hw is None else load_target(hw, release), release


def _require_support(target: Target | None, release: Release, dtype: DType | None, trt_cache: PathLike | None) -> None:
    if dtype and dtype not in release.types:
        raise RooflineError(f"{release} has no {dtype.upper()}. Use TensorRT 10 or later, or --precision int8.")
    if trt_cache and not release.weak_typing:
        raise RooflineError(f"{release} takes no calibration cache: build the model that is written. Drop --trt-cache.")
    if target is not None:
        target.hardware.require(DType.FP16)
        target.hardware.require(dtype or DType.FP16)
    elif dtype:
        raise RooflineError(f"Where {dtype.upper()} pays depends on the device. Name it with --hw.")


def _read_samples(
    model: Model, options: SampleOptions, folder: Path, progress: Progress
) -> tuple[Sets | None, str | None]:
    """With what was done to them, if they are images."""
    if options.samples is None:
        return None, None
    reader = Reader(model_inputs(model), folder, options.preprocessing, options.image_size)
    samples = Samples(options.samples, reader, options.labels)
    validation = None if options.validation is None else Samples(options.validation, reader, options.validation_labels)
    return split(samples, validation, progress), str(reader.images) if reader.has_read_images else None


def _sample_notes(sets: Sets, unused_mean: bool) -> list[str]:
    notes = [f"Left out as copies of others: {counted(sets.repeats, 'sample')}."] if sets.repeats else []
    if unused_mean:
        notes.append("The samples are arrays, so they were used as they are, with no --mean or --std.")
    return notes


def _repair_notes(result: Quantized) -> list[str]:
    """For a run that also writes a file for the user's own graph."""
    if result.repairs:
        return ["--trt-cache holds the scales of your own model, which lacks the cache's repairs and may lose more."]
    if result.moved_back:
        return ["No repair was tried, as --exclude-list and --trt-cache are for your own weights. Try without them."]
    return []


def _completed(model: Model, sizes: Sizes, sets: Sets | None) -> Sizes:
    """Where the options leave a size open, the first sample gives it."""
    if sets is None or sizes.shapes or sizes.dims:
        return sizes
    feed, inputs = next(sets.calibrating.samples.read([0])).feed, model_inputs(model)
    shapes = {
        name: (sizes.batch or 1, *value.shape[1:]) if inputs[name].batched else value.shape
        for name, value in feed.items()
        if any(isinstance(size, str) for size in inputs[name].declared[inputs[name].batched :])
    }
    values = {name: feed[name].ravel().tolist() for name in shape_tensors(model)}
    return replace(sizes, shapes=shapes, values=values | dict(sizes.values))


def _variants(model: Model, sizes: Sizes, pin: Mapping[str, str] | None, dtype: DType) -> Variants:
    variants = Variants(count(resolve(model, sizes)), pin)
    if set(variants.pins.quantized_types()) - {dtype}:
        raise RooflineError(f"A model gets one 8-bit type, that of --precision. Pin layers to {dtype}, fp16 or fp32.")
    if variants.existing.quantizes:
        raise RooflineError(f"{model.name} is quantized already. Give the float model that it came from.")
    if any(work.macs and node.outputs[0].dtype == DType.FP64 for node, work in variants.flow.work.items()):
        raise RooflineError(f"{model.name} computes in FP64, which TensorRT lacks. Export it in FP32.")
    return variants


def _judge(options: JudgeOptions, examples: Examples) -> Judge:
    if options.metric is None:
        return Judge(recognize(examples, options.task), examples, options.tolerance)
    return Judge(Custom(options.metric, examples), examples, options.tolerance)


def _cache_text(job: Job, conversion: Conversion) -> str:
    outcome, plan = conversion.outcome, conversion.outcome.plan
    checked = tuple(conversion.plans.layers(plan.placement)) if conversion.plans else ()
    cached = replace(
        outcome.calibration,
        model=digest(job.source),
        moved_back=tuple(sorted(plan.held)),
        checked=checked,
        dtype=job.dtype or DType.INT8,
        measured=conversion.engine is not None,
    )
    return to_json(cached).decode()
