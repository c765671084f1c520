"""`measure`: builds and times one engine for each precision, saves each, and reports on what it saved."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto

from roofline.advice.commands import Question, with_commands
from roofline.advice.unquantized import why_unquantized
from roofline.analysis.review import review
from roofline.errors import RooflineError
from roofline.files import PathLike, note_read, tracked, will_write, with_files_read
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.ranges import ShapeRange, check_ranges
from roofline.graph.resolve import resolve
from roofline.live.bench import Bench, Subject
from roofline.live.builder import BuildOptions, TensorRT
from roofline.live.child import find_ncu
from roofline.live.cuda import Gpu
from roofline.live.device import cache_for, identified_name
from roofline.live.progress import Progress
from roofline.result.analysis import Result
from roofline.rewrite.load import open_model
from roofline.scheme import parse_precisions
from roofline.target.hardware import HardwareSource, load_hardware
from roofline.target.target import Target
from roofline.terms import Precision
from roofline.trt.files import read_recording
from roofline.variants import Variant, Variants, guarded
from roofline.work.count import count


class IncompleteError(RooflineError):
    """Some precisions failed, or were interrupted. `result` has those that finished."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result


@tracked
def measure(
    model: PathLike | ModelProto,
    *,
    precision: str | Sequence[str] = ("fp16", "int8"),
    output: PathLike | None = None,
    hw: HardwareSource | None = None,
    batch: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Sequence[float]] | None = None,
    ranges: Sequence[ShapeRange] = (),
    pin: Mapping[str, str] | None = None,
    plugins: Sequence[PathLike] = (),
    counters: bool = False,
    optimization_level: int | None = None,
    timing_cache: PathLike | None = None,
    cache: bool = True,
    progress: Progress = lambda message: None,
) -> Result:
    """With `ranges`, the layers are timed at the first one's opt shape."""
    will_write(timing_cache)
    note_read(*plugins)
    precisions = parse_precisions(precision)
    if optimization_level not in (None, *range(6)):
        raise RooflineError(f"--optimization-level takes 0 to 5, not {optimization_level}.")
    parsed = read_model(model)
    sizes = Sizes(batch, shapes or {}, dims or {}, values or {})
    check_ranges(parsed, ranges)
    workload = count(resolve(parsed, ranges[0].sizes("opt", sizes) if ranges else sizes))
    variants = guarded(Variants(workload, pin))
    folder = Path(output) if output is not None else default_folder(parsed.name)
    with Gpu() as gpu:
        ncu = find_ncu() if counters else None
        tensorrt = TensorRT(plugins)
        hw = identified_name(gpu.name, gpu.sms, gpu.memory_bytes) if hw is None else hw
        hardware = load_hardware(hw)
        if cache:
            tensorrt.cache = cache_for(gpu.name, gpu.sms, hardware, tensorrt.version)
        target = Target(hardware, tensorrt.release)
        chosen = distinct_variants(variants, precisions, target)
        progress("reading the weights")
        source = open_model(model, workload.graph, allow_random=True)
        source = source.with_batch({tensor.name: tensor.shape[0] for tensor in workload.graph.inputs if tensor.shape})
        options = BuildOptions(optimization_level=optimization_level, timing_cache=timing_cache, progress=progress)
        bench = Bench(tensorrt, gpu, Subject(parsed, source, variants, sizes, ranges, pin or {}), options, ncu)
        for variant, notes in chosen:
            if not bench.measure(variant, notes, folder / variant.precision):
                break
    if not bench.finished:
        raise RooflineError(bench.failures[0])
    result = review(variants, [read_recording(path) for path in bench.finished], target, target, ())
    question = Question(model, hw, sizes, tensorrt.release, pin or {}, variants.own_quantized is not None)
    result = with_commands(result, question)
    if bench.failures:
        raise IncompleteError(
            f"{' '.join(bench.failures)} What finished is saved in {folder}.", with_files_read(result)
        )
    return result


def distinct_variants(
    variants: Variants, precisions: Sequence[Precision], target: Target
) -> list[tuple[Variant, list[str]]]:
    """The engines to build, each with its notes. A plan that quantizes nothing is the unquantized engine."""
    chosen: dict[Precision, tuple[Variant, list[str]]] = {}
    for precision in precisions:
        variant, notes = variants.get(precision, target), []
        if variant.planned and not variant.placement.quantizes:
            notes = [f"No {precision.upper()} engine was built. {why_unquantized(variants, variant)}"]
            variant = variants.get(Precision(target.floats), target)
        chosen.setdefault(variant.precision, (variant, []))[1].extend(notes)
    return list(chosen.values())


def default_folder(model_name: str) -> Path:
    """One that does not exist yet, so that no earlier measurement is lost."""
    stem = f"{Path(model_name).stem}-measured"
    return next(path for n in itertools.count(1) if not (path := Path(stem if n == 1 else f"{stem}-{n}")).exists())
