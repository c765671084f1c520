"""Builds a converted model on this GPU, times its engine, and runs samples through it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from roofline.analysis.recorded import run_of_recording
from roofline.errors import RooflineError
from roofline.files import write_files
from roofline.ir import Array
from roofline.layers.placement import Placement
from roofline.live.bench import layer_names
from roofline.live.builder import BuildOptions, TensorRT
from roofline.live.child import Job, trace_kernels
from roofline.live.cuda import Gpu
from roofline.live.device import cache_for, identify
from roofline.live.feeds import random_feeds
from roofline.live.inference import infer
from roofline.live.recording import time_engine
from roofline.live.timing import Execution, executing
from roofline.quantization.profiles import Profiles
from roofline.quantization.samples import Sample
from roofline.quantization.sets import Progress
from roofline.result.analysis import Run
from roofline.rewrite.editable import Editable, name_of
from roofline.rewrite.float_types import float_inputs
from roofline.target.hardware import HardwareSource, load_hardware
from roofline.target.target import Target
from roofline.target.tensorrt import ReleaseSource, find_release
from roofline.terms import DType, Precision
from roofline.trt.attribution import without_misfit_kernels
from roofline.trt.files import read_recording
from roofline.variants import Variants


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    tensorrt: TensorRT
    target: Target


@contextlib.contextmanager
def this_machine(hw: HardwareSource | None, asked: ReleaseSource | None) -> Iterator[Machine]:
    """Its builds share the timing cache of `measure`, so each layer is timed once for all of them."""
    with Gpu() as gpu:
        tensorrt = TensorRT()
        release, wanted = tensorrt.release, tensorrt.release if asked is None else find_release(asked)
        if (wanted.rtx, wanted.version[0]) != (release.rtx, release.version[0]):
            raise RooflineError(f"--measure builds with the installed {release}, not {wanted}. Drop --tensorrt.")
        hardware = identify(gpu.name, gpu.sms, gpu.memory_bytes) if hw is None else load_hardware(hw)
        tensorrt.cache = cache_for(gpu.name, gpu.sms, hardware, tensorrt.version)
        yield Machine(gpu, tensorrt, Target(hardware, release))


@dataclass(frozen=True)
class Built:
    """An engine that was timed."""

    job: Job  # its file, and the inputs that it was timed on
    precision: Precision
    outputs: Sequence[str]
    ms: float
    build_s: float


class Workshop:
    def __init__(self, machine: Machine, profiles: Profiles, optimization_level: int | None, folder: Path) -> None:
        self.machine, self.profiles, self.folder = machine, profiles, folder
        self.options = BuildOptions(
            [each.by_input() for each in profiles.ranges], optimization_level=optimization_level
        )
        self.notes: dict[str, None] = {}  # each once
        self._count, self._can_trace = 0, True

    def build(self, model: Editable, variants: Variants, placement: Placement, draw: int, progress: Progress) -> Built:
        tensorrt = self.machine.tensorrt
        precision = Precision(placement.dtype if placement.quantizes else DType.FP16)
        flags, fp32 = {"FP16", precision.upper()}, layer_names(variants.flow, placement.fp32)
        options = replace(self.options, flags=flags, fp32_layers=fp32, draw=draw, progress=progress)
        started = time.monotonic()
        engine = tensorrt.build(model, options)
        build_s = time.monotonic() - started

        self._count += 1
        folder = self.folder.absolute() / f"engine-{self._count}"
        folder.mkdir()
        floats = float_inputs(model)
        feeds = {
            name: value.astype(floats.get(name, value.dtype)) for name, value in random_feeds(variants.flow).items()
        }
        job = Job(folder / "model.engine", feeds, tensorrt.plugins, tensorrt.cache)
        job.engine.write_bytes(engine)
        progress("timing")
        return Built(job, precision, [name_of(value) for value in model.graph.outputs], self._time(job), build_s)

    def timed_again(self, built: Built) -> Built:
        return replace(built, ms=self._time(built.job))

    def _time(self, job: Job) -> float:
        with self._executing(job) as execution:
            timing = time_engine(execution, self.machine.gpu.pci_bus_id)
        write_files((job.engine.with_name(name), content) for name, content in timing.files.items())
        self.notes |= dict.fromkeys(timing.conditions.notes())
        return timing.latency.ms

    def layer_times(self, built: Built, variants: Variants) -> Run | None:
        """From a trace, or else from TensorRT's profiler. None if its layers cannot be matched to the model."""
        folder = built.job.engine.parent
        if self._can_trace:
            try:
                (folder / "kernels.json").write_bytes(trace_kernels(built.job))
            except RooflineError as error:
                self._can_trace = False
                self.notes[f"Layer times are from TensorRT's profiler, as CUPTI could not trace: {error}"] = None
        try:
            recording = without_misfit_kernels(replace(read_recording(folder), latency_ms=built.ms))
            return run_of_recording(variants, recording, self.machine.target, built.precision)
        except RooflineError as error:
            self.notes[f"An engine's layer times could not correct the plan: {error}"] = None
            return None

    @contextlib.contextmanager
    def running(self, built: Built) -> Iterator["EngineSession"]:
        with self._executing(built.job) as execution:
            yield EngineSession(execution, self.profiles, built.outputs)

    def _executing(self, job: Job) -> contextlib.AbstractContextManager[Execution]:
        return executing(self.machine.tensorrt, self.machine.gpu, job.engine.read_bytes(), job.feeds)


@dataclass(frozen=True)
class EngineSession:
    """Stands in for a session of ONNX Runtime."""

    execution: Execution
    profiles: Profiles
    outputs: Sequence[str]

    def run(self, sample: Sample) -> list[Array]:
        """An engine whose smallest batch is above 1 gets that many copies of the sample."""
        copies = self.profiles.copies(sample.feed)
        repeated = {name: np.repeat(sample.feed[name], count, 0) for name, count in copies.items()}
        results = infer(self.execution, sample.feed | repeated)
        outputs, batch = [results[name] for name in self.outputs], max(copies.values(), default=1)
        return [value[:1] if value.shape[:1] == (batch,) else value for value in outputs]
