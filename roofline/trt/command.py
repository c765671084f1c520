"""The trtexec line that builds a file's engine and profiles it. Every command gets its line from here.

Which release has which option is from samples/common/sampleOptions.cpp in NVIDIA/TensorRT, at 8.5.2, 8.6.1, 10.0, 10.1,
10.3, 10.16 and 11.1, and from TensorRT-RTX's benchmarking guide.
"""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from roofline.files import PathLike
from roofline.graph.inputs import Sizes
from roofline.graph.model import Model, ModelSource, read_model
from roofline.graph.ranges import POINTS, ShapeRange, Shapes, check_ranges
from roofline.graph.resolve import resolve
from roofline.ir import Graph
from roofline.target.tensorrt import Release
from roofline.terms import FLOATS, DType
from roofline.trt.default_range import default_range
from roofline.trt.support import unsupported, used_types
from roofline.units import counted, dims

_REPORTS = ("--profilingVerbosity=detailed", "--exportProfile=profile.json", "--exportLayerInfo=layers.json")
_STEADY_TIMING = ("--useCudaGraph", "--noDataTransfers", "--useSpinWait", "--separateProfileRun")


@dataclass(frozen=True)
class Command:
    line: str
    warnings: tuple[str, ...]  # why the build may fail, or differ from what was asked
    run_engine: tuple[str, ...] = ()  # the words that run the saved engine, for a profiler to wrap


def trtexec_line_of_file(path: PathLike, sizes: Sizes, release: Release, ranges: Sequence[ShapeRange] = ()) -> Command:
    if not Path(path).is_file():  # it was written to /dev/null, or to a pipe
        return Command("", ())
    model = read_model(path)
    graph = resolve(model, ranges[0].sizes("opt", sizes) if ranges else sizes)
    return trtexec_line(path, model, graph, release, ranges)


def trtexec_line(
    source: ModelSource,
    model: Model,
    graph: Graph,
    release: Release,
    ranges: Sequence[ShapeRange] = (),
    io: Mapping[str, DType] | None = None,
    options: Sequence[str] = (),
) -> Command:
    """`model` and `graph` are `source`, read and resolved. With no `ranges`, one is chosen for it.

    `io` gives other types to inputs and outputs, by name. Any further `options` go to trtexec as they are.
    """
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else "model.onnx"
    types = used_types(graph)
    warnings = list(unsupported(model, types, release))
    check_ranges(model, ranges)
    if not ranges and (chosen := default_range(model, graph)):
        ranges = [chosen]
    if len(ranges) > 1 and not release.rtx and release.version < (10, 0):
        warnings.append(f"The trtexec of {release} takes one profile, so this line has one that covers them all.")
        ranges = [_covering(ranges)]

    steps = []
    has_flags = release.weak_typing and not _needs_strong_typing(types, release)
    formats = _format_options(graph, io, release) if io and has_flags else []
    retyping = [f"--io={next(iter(io.values()))}"] if io and not formats else []
    if retyping and not types <= {DType.FP32, DType.FP16}:
        warnings.append(
            "This line keeps the file's own inputs and outputs. Use `roofline quantize --io` on the float model."
        )
        retyping = []
    if retyping or (
        not release.weak_typing and types == {DType.FP32} and not graph.held.fp32
    ):  # no flag can ask for it
        original, path = path, f"{path.removesuffix('.onnx')}.fp16.onnx"
        shapes = _shapes_option("--shape", ranges[0].opt if ranges else {})
        converting = ["--precision=fp16", *retyping, f"--tensorrt={release.name}", *shapes]
        steps.append(["roofline", "quantize", original, *converting, "-o", path])
        types = {DType.FP16}
    words = ["tensorrt_rtx" if release.rtx else "trtexec", f"--onnx={path}", *_profile_options(ranges)]
    if release.weak_typing and _needs_strong_typing(types, release):
        words.append("--stronglyTyped")
    elif release.weak_typing:
        guarded = _guarded_layers(graph)
        words += (
            _precision_flags(types, release)
            + formats
            + _guard_options([name for name in guarded if _is_spellable(name)])
        )
        if unspellable := [name for name in guarded if not _is_spellable(name)]:
            warnings.append(
                f"trtexec cannot hold {counted(len(unspellable), 'node')} in FP32, such as {unspellable[0]!r}, "
                "for the comma or quote in the name. Rename them."
            )
    if not release.rtx and release.version >= (8, 6):  # layers that overlap would not add up to the latency
        words.append("--maxAuxStreams=0")
    if release.weak_typing:  # from 11 on these are the defaults
        words += _STEADY_TIMING
    engine = f"{path.removesuffix('.onnx')}.engine"
    steps.append([*words, *options, *_REPORTS, f"--saveEngine={engine}"])
    run_engine = [words[0], f"--loadEngine={engine}", *_shapes_option("--shapes", ranges[0].opt if ranges else {})]
    if release.weak_typing:
        run_engine += ["--useCudaGraph", "--noDataTransfers"]
    return Command(" && ".join(map(shlex.join, steps)) + " > trtexec.log", tuple(warnings), tuple(run_engine))


def _needs_strong_typing(types: set[DType], release: Release) -> bool:
    """A graph with 16-bit floats has chosen its types. Flags cannot ask for FP4, nor for FP8 beside INT8."""
    if not release.strong_typing:
        return False
    if types & {DType.FP16, DType.BF16, DType.FP4} or types >= {DType.FP8, DType.INT8}:
        return True
    return DType.INT4 in types and release.version < (10, 1)


def _precision_flags(types: set[DType], release: Release) -> list[str]:
    """FP16 for all that is not quantized."""
    return [
        "--fp16",
        *(f"--{dtype}" for dtype in (DType.INT8, DType.FP8, DType.INT4) if dtype in types & release.types),
    ]


def _format_options(graph: Graph, io: Mapping[str, DType], release: Release) -> list[str]:
    """Each lists all the tensors on its side, or one for all. None if trtexec 8 has no name for some type."""
    names = {DType.FP32: "fp32", DType.FP16: "fp16", DType.INT32: "int32"}
    names[DType.INT64] = "int64" if release.version >= (10, 0) else "int32"
    words = []
    for side, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        dtypes = [io.get(tensor.name, tensor.dtype) for tensor in tensors]
        if not names.keys() >= set(dtypes):
            return []
        listed = dtypes if len(set(dtypes)) > 1 else dtypes[:1]
        words.append(f"--{side}IOFormats={','.join(f'{names[dtype]}:chw' for dtype in listed)}")
    return words


def _guarded_layers(graph: Graph) -> list[str]:
    """Only those that write floats: to force FP32 on a Cast to integers would change the model."""
    held = set(graph.held.fp32)
    return [
        node.name
        for node in graph.nodes
        if node.name in held and all(t.dtype in FLOATS and not t.constant for t in node.outputs if t.name)
    ]


def _guard_options(layers: Sequence[str]) -> list[str]:
    if not layers:
        return []
    listed = ",".join(f"{_quoted(name)}:fp32" for name in layers)
    return ["--precisionConstraints=obey", f"--layerPrecisions={listed}", f"--layerOutputTypes={listed}"]


def _profile_options(ranges: Sequence[ShapeRange]) -> list[str]:
    words = []
    for number, profile in enumerate(ranges):
        if len(ranges) > 1:
            words.append(f"--profile={number}")
        for point in POINTS:
            words += _shapes_option(f"--{point}Shapes", profile.at(point))
    return words


def _covering(ranges: Sequence[ShapeRange]) -> ShapeRange:
    names = ranges[0].opt
    low = {name: tuple(map(min, *(profile.min[name] for profile in ranges))) for name in names}
    high = {name: tuple(map(max, *(profile.max[name] for profile in ranges))) for name in names}
    return ShapeRange(low, ranges[0].opt, high)


def _shapes_option(flag: str, shapes: Shapes) -> list[str]:
    listed = ",".join(f"{_quoted(name)}:{dims(shapes[name])}" for name in shapes)
    return [f"{flag}={listed}"] if shapes else []


def _quoted(name: str) -> str:
    """trtexec wants a name that holds a colon, as TensorFlow's do, in quotes of its own."""
    return f"'{name}'" if ":" in name else name


def _is_spellable(name: str) -> bool:
    return "," not in name and "'" not in name
