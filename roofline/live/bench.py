"""Builds, times, traces and counts one engine, and saves each step as it ends."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from roofline.errors import RooflineError
from roofline.files import make_folder, write_file, write_files
from roofline.graph.inputs import Sizes, build_shapes
from roofline.graph.model import Model
from roofline.graph.ranges import POINTS, ShapeRange
from roofline.graph.resolve import resolve
from roofline.layers.flow import Flow
from roofline.live.builder import BuildOptions, Range, TensorRT
from roofline.live.child import Job, count_kernels, trace_kernels
from roofline.live.cuda import Gpu
from roofline.live.feeds import random_feeds
from roofline.live.recording import time_engine
from roofline.live.timing import executing
from roofline.result.analysis import RangeTiming
from roofline.result.saved import to_json
from roofline.rewrite.convert import rewrite
from roofline.rewrite.editable import Editable
from roofline.target.tensorrt import Release
from roofline.trt.files import FOLDER_FORMAT
from roofline.variants import Variant, Variants
from roofline.work.count import count

_ENGINE = "model.engine"
_MEASUREMENTS = ("run.json", "profile.json", "layers.json", "kernels.json", "ncu.csv")
_UNTRACED = (
    "The times are from TensorRT's profiler, as CUPTI could not trace the kernels: {why}. With a driver below 580, "
    "install cupti-python==12.8.0. On a Jetson use Nsight Systems: `roofline analyze --trtexec` prints the command."
)


def buildable(
    source: Editable, variant: Variant, variants: Variants, release: Release
) -> tuple[Editable, BuildOptions]:
    """The graph to build, and for TensorRT 8 the flags that it needs."""
    placement, floats = variant.placement, variant.engine.floats
    types = {floats} if floats else variants.own_floats
    flags = {name.upper() for name in types - {"fp32"}} | ({placement.dtype.upper()} if placement.quantizes else set())
    flags |= {"INT4"} & {dtype.upper() for dtype in placement.weights.values()}
    # With its FP16 flag, TensorRT 8 ignores the Casts around the nodes that a model holds in FP32.
    held = set(variants.flow.workload.graph.held.fp32) - variants.pins.fp16 - variants.pins.quantized
    options = BuildOptions(flags=flags, fp32_layers=layer_names(variants.flow, placement.fp32 | held))
    if floats is None:
        return source, options
    keep_pairs = placement.quantizes and not variant.planned
    return rewrite(source, release, floats, placement, keep_pairs=keep_pairs), options


def layer_names(flow: Flow, nodes: Collection[str]) -> set[str]:
    """With their outputs', as TensorRT 8's parser leaves the last layer of some, such as a norm, unnamed."""
    return {*nodes, *(tensor.name for node in flow.nodes if node.name in nodes for tensor in node.outputs)}


@dataclass(frozen=True)
class Subject:
    """The model under test."""

    model: Model
    source: Editable  # with its weights
    variants: Variants
    sizes: Sizes
    ranges: Sequence[ShapeRange]
    pin: Mapping[str, str]

    def profiles(self) -> list[dict[str, Range]]:
        return [profile.by_input() for profile in self.ranges] or self.exact_profiles(self.variants.flow)

    def exact_profiles(self, flow: Flow) -> list[dict[str, Range]]:
        shapes = build_shapes(self.model, flow.workload.graph.inputs)
        return [{name: (shape, shape, shape) for name, shape in shapes.items()}] if shapes else []


@dataclass(frozen=True)
class Bench:
    tensorrt: TensorRT
    gpu: Gpu
    subject: Subject
    options: BuildOptions  # that all precisions share
    ncu: str | None = None  # Nsight Compute, where counters are wanted
    finished: list[Path] = field(default_factory=list)  # the folders that hold a timing
    failures: list[str] = field(default_factory=list)

    def measure(self, variant: Variant, notes: Sequence[str], folder: Path) -> bool:
        """False once the user has interrupted."""
        name = variant.precision.upper()
        try:
            self._measure(variant, notes, folder)
        except RooflineError as error:
            self.failures.append(f"{name}: {error}")
        except KeyboardInterrupt:
            self.failures.append(f"Interrupted during {name}.")
            return False
        return True

    def _measure(self, variant: Variant, notes: Sequence[str], folder: Path) -> None:
        def progress(step: str) -> None:
            self.options.progress(f"{variant.precision.upper()}: {step}")

        progress("building")
        model, needs = buildable(self.subject.source, variant, self.subject.variants, self.tensorrt.release)
        options = replace(self.options, flags=needs.flags, fp32_layers=needs.fp32_layers, progress=progress)
        make_folder(folder)
        started = time.monotonic()
        plan = self.tensorrt.build(model, replace(options, profiles=self.subject.profiles()))
        run = self._describe(variant, list(notes))
        run["build_s"] = round(time.monotonic() - started, 1)
        _save_engine(folder, plan)

        progress("timing")
        job = Job(
            (folder / _ENGINE).absolute(),
            random_feeds(self.subject.variants.flow),
            self.tensorrt.plugins,
            self.tensorrt.cache,
        )
        try:
            self._time(plan, job, run, folder)
        except RooflineError as error:
            raise RooflineError(f"{error} The engine is saved as {folder / _ENGINE}.") from error
        self.finished.append(folder)

        progress("tracing its kernels")
        try:
            write_file(folder / "kernels.json", trace_kernels(job))
        except RooflineError as error:
            run["notes"].append(_UNTRACED.format(why=str(error).rstrip(".")))
            write_file(folder / "run.json", to_json(run))
        if self.subject.ranges:
            run["range_timings"] = self._range_timings(model, options, plan)
            write_file(folder / "run.json", to_json(run))
        if self.ncu:
            progress("reading the counters")
            try:
                write_file(folder / "ncu.csv", count_kernels(job, self.ncu, integrated=self.gpu.integrated))
            except RooflineError as error:
                raise RooflineError(f"Nsight Compute failed: {str(error).rstrip('.')}.") from error

    def _describe(self, variant: Variant, notes: list[str]) -> dict[str, Any]:
        if self.subject.source.random:
            notes.append("The model has no weights, so random ones were used: the engine is good for timing only.")
        if variant.planned and variant.placement.activations:
            notes.append("The scales are placeholders: the engine is good for timing only. See `roofline quantize`.")
        inputs = self.subject.variants.flow.workload.graph.inputs
        return {
            "format": FOLDER_FORMAT,
            "model": self.subject.model.name,
            "precision": variant.precision,
            "input_shapes": {tensor.name: tensor.shape for tensor in inputs},
            "input_values": {t.name: t.value.ravel().tolist() for t in inputs if t.value is not None},
            "gpu": self.gpu.name,
            "tensorrt": self.tensorrt.version,
            "optimization_level": self.options.optimization_level,
            "range_timings": [],
            "notes": notes,
            "pin": dict(self.subject.pin),
        }

    def _time(self, plan: bytes, job: Job, run: dict[str, Any], folder: Path) -> None:
        with executing(self.tensorrt, self.gpu, plan, job.feeds) as execution:
            timing = time_engine(execution, self.gpu.pci_bus_id)
        run |= {**timing.record(), "notes": timing.conditions.notes() + run["notes"]}
        files = {**timing.files, "run.json": to_json(run)}
        write_files((folder / name, content) for name, content in files.items())

    def _range_timings(self, model: Editable, options: BuildOptions, plan: bytes) -> list[RangeTiming]:
        subject = self.subject
        timings = []
        dedicated: dict[str, float] = {}
        for (number, profile), point in itertools.product(enumerate(subject.ranges), POINTS):
            options.progress(f"profile {number} at its {point} shape")
            flow = Flow(count(resolve(subject.model, profile.sizes(point, subject.sizes))))
            key = repr(sorted(profile.at(point).items()))
            if key not in dedicated:
                own_plan = self.tensorrt.build(model, replace(options, profiles=subject.exact_profiles(flow)))
                dedicated[key] = self._latency(own_plan, flow, 0)
            timings.append(
                RangeTiming(number, point, profile.at(point), self._latency(plan, flow, number), dedicated[key])
            )
        return timings

    def _latency(self, plan: bytes, flow: Flow, profile: int) -> float:
        with executing(self.tensorrt, self.gpu, plan, random_feeds(flow), profile) as execution:
            execution.warm_up()
            return execution.latency().ms


def _save_engine(folder: Path, plan: bytes) -> None:
    """What an earlier run measured in this folder was of another engine."""
    write_file(folder / _ENGINE, plan)
    for name in _MEASUREMENTS:
        (folder / name).unlink(missing_ok=True)
