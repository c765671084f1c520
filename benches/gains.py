"""What `quantize` gains on a GPU, on trained models. Each step is short, as GPU time is dear.

    python -m benches.gains pack MODELS WRITTEN PACKED            no GPU
    python -m benches.gains time PACKED [NAME...] [--rivals]      the default plans against FP16
    python -m benches.gains measure MODELS PACKED NAME [--rivals] `--measure` against FP16 and both rivals
    python -m benches.gains draws PACKED NAME OUT [--rivals]      how much builds of the default plan differ

MODELS and WRITTEN are benches.repairs' two folders. `pack` copies their graphs with the scales but no weights, which
take under 1 MB and decide the same kernels. The rivals are ModelOpt's placement and, on TensorRT 8, its own INT8.

Engines are built one after another, for one fixed batch, with the timing cache that `measure` keeps: run `time` first,
and `measure` finds its FP16 layers there. All of a model's engines are then timed in turns, in one process.
"""

import argparse
import contextlib
import functools
import itertools
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import roofline
from benches.repairs import TEST, answers, compare, read_inputs
from roofline.files import make_folder, write_files
from roofline.graph.inputs import Sizes, build_shapes
from roofline.graph.model import read_model
from roofline.graph.ranges import ShapeRange
from roofline.graph.resolve import resolve
from roofline.live.bench import buildable
from roofline.live.builder import BuildOptions
from roofline.live.cache import Cache
from roofline.live.feeds import random_feeds
from roofline.live.inference import infer
from roofline.live.recording import time_engine
from roofline.live.timing import executing
from roofline.quantization.engines import this_machine
from roofline.rewrite.load import open_model
from roofline.terms import Precision
from roofline.variants import Variants, guarded
from roofline.work.count import count

RESNETS = ("resnet18", "resnet50", "resnet50_timm")
RUNS = ("default", "whole", "plain", "modelopt")
TURNS = 3
COMPARED = 96  # test samples on which an engine's outputs are compared


def without_weights(source, destination):
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1 and len(tensor.raw_data) > 4096:
            onnx.external_data_helper.set_external_data(tensor, "absent.bin")
            tensor.ClearField("raw_data")
    destination.write_bytes(model.SerializeToString())


def pack(arguments):
    arguments.packed.mkdir(exist_ok=True)
    for run in RUNS:
        for path in arguments.written.glob(f"*.{run}.onnx"):
            original = arguments.models / path.name.replace(f".{run}.", ".")
            for each in (path, original):
                without_weights(each, arguments.packed / each.name)


class Race:
    """The engines of one model."""

    def __init__(self, machine, arguments):
        self.machine, self.arguments = machine, arguments
        self.engines = {}  # each with the seconds that its build took
        self.feeds = {}

    def build(self, label, path, precision, flags=()):
        """In the form that the installed TensorRT takes, whichever it was written for."""
        model, target = read_model(path), self.machine.target
        graph = resolve(model, sizes_of(self.arguments))
        variants = guarded(Variants(count(graph)))
        if precision == Precision.INT8 and not variants.existing.quantizes:
            print(f"{path.name} has no INT8.")
            return
        source = open_model(path, graph, allow_random=True)
        graph_to_build, needs = buildable(source, variants.get(precision, target), variants, target.tensorrt)
        options = BuildOptions(
            profiles=[{name: (shape,) * 3 for name, shape in build_shapes(model, graph.inputs).items()}],
            flags={*needs.flags, *flags},
            fp32_layers=needs.fp32_layers,
            optimization_level=self.arguments.level,
        )
        self.feeds = self.feeds or random_feeds(variants.flow)
        started = time.monotonic()
        try:
            self.engines[label] = self.machine.tensorrt.build(graph_to_build, options), time.monotonic() - started
        except roofline.RooflineError as error:
            print(f"{label}: {error}", flush=True)

    def build_rivals(self, original, name):
        if (modelopt := self.arguments.packed / f"{name}.modelopt.onnx").exists():
            self.build("ModelOpt's placement", modelopt, Precision.INT8)
        if not self.machine.target.tensorrt.strong_typing:
            with configured(self.machine.tensorrt, set_placeholder_ranges):
                self.build("TensorRT's own INT8", original, Precision.FP16, flags={"INT8"})

    def answers(self, engine, images):
        """The first output."""
        with executing(self.machine.tensorrt, self.machine.gpu, engine, self.feeds) as execution:
            batches = np.split(images, len(images) // self.arguments.batch)
            outputs = [next(iter(infer(execution, {"images": batch}).values())) for batch in batches]
        return np.concatenate(outputs).astype(float)

    def report(self, name):
        """Against the first engine."""
        times = {label: [] for label in self.engines}
        with contextlib.ExitStack() as stack:
            loaded = {
                label: stack.enter_context(executing(self.machine.tensorrt, self.machine.gpu, engine, self.feeds))
                for label, (engine, _) in self.engines.items()
            }
            for _ in range(TURNS):
                for label, execution in loaded.items():
                    execution.warm_up(0.1)
                    times[label].append(execution.latency().ms)
        first = statistics.median(next(iter(times.values())))
        for label, (_, build_s) in self.engines.items():
            ms, spread = statistics.median(times[label]), max(times[label]) / min(times[label]) - 1
            print(
                f"| {name} | {label} | {ms:.4f} ms ±{spread / 2:.1%} | {first / ms:.2f}x | {build_s:.0f} s |",
                flush=True,
            )


@contextlib.contextmanager
def configured(tensorrt, change):
    """For settings that the product does not have."""
    configure = tensorrt._config

    def changed(builder, network, options):
        change(network, config := configure(builder, network, options))
        return config

    tensorrt._config = changed
    try:
        yield
    finally:
        tensorrt._config = configure


def set_placeholder_ranges(network, config):
    """With the INT8 flag and a range for every tensor, TensorRT 8 chooses the layers itself, as under trtexec."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in [*inputs, *(layer.get_output(index) for layer in network for index in range(layer.num_outputs))]:
        tensor.dynamic_range = -4, 4


def set_timings(runs, network, config):
    """How many runs TensorRT averages for each tactic."""
    config.avg_timing_iterations = runs


def sizes_of(arguments):
    dims = {name: int(size) for name, size in (each.split("=") for each in arguments.dim)}
    return Sizes(batch=arguments.batch, dims=dims)


def time_plans(arguments):
    with this_machine(arguments.hw, None) as machine:
        for name in arguments.names or RESNETS:
            race, original = Race(machine, arguments), arguments.packed / f"{name}.onnx"
            race.build("FP16", original, Precision.FP16)
            for run in arguments.runs:
                race.build(run, arguments.packed / f"{name}.{run}.onnx", Precision.INT8)
            if arguments.rivals:
                race.build_rivals(original, name)
            race.report(name)


def draws(arguments):
    """FP16 and then the plan, as `--measure` builds them, each time from an empty cache. OUT gets their layer times."""
    name, original = arguments.name, arguments.packed / f"{arguments.name}.onnx"
    with this_machine(arguments.hw, None) as machine, tempfile.TemporaryDirectory() as caches:
        race = Race(machine, arguments)
        for draw, runs in itertools.product(range(arguments.count), arguments.timings):
            label = f"draw {draw}, timings {runs}"
            machine.tensorrt.cache = Cache(Path(caches, label))
            with configured(machine.tensorrt, functools.partial(set_timings, runs)):
                race.build(f"FP16, {label}", original, Precision.FP16)
                race.build(f"INT8, {label}", original.with_suffix(".default.onnx"), Precision.INT8)
        if arguments.rivals:
            race.build_rivals(original, name)
        race.report(name)
        for label, (engine, _) in race.engines.items():
            make_folder(folder := arguments.out / re.sub(r"\W+", "-", label))
            with executing(machine.tensorrt, machine.gpu, engine, race.feeds) as execution:
                timing = time_engine(execution, machine.gpu.pci_bus_id)
            write_files((folder / file, content) for file, content in timing.files.items())


def measure(arguments):
    name = arguments.name
    model, images = arguments.models / f"{name}.onnx", read_inputs(arguments.models, name)["images"]
    samples, test = images[:-TEST][: arguments.samples], images[-TEST:][:COMPARED]
    with tempfile.TemporaryDirectory() as folder:
        written = {each: Path(arguments.out or folder, f"{name}.measured-{each}.onnx") for each in arguments.tolerance}
        seconds = {each: search(model, path, samples, each, arguments) for each, path in written.items()}
        with this_machine(arguments.hw, None) as machine:
            race, expected = Race(machine, arguments), answers(model, {"images": test})
            race.build("FP16", model, Precision.FP16)
            for tolerance, path in written.items():
                engine = path.with_suffix(".engine").read_bytes()
                race.engines[f"--measure at {tolerance:.0%}"] = engine, seconds[tolerance]
                real, simulated = race.answers(engine, test), answers(path, {"images": test})
                print(f"At {tolerance:.0%}, the engine against FP32:", compare(name, expected, real))
                print("ONNX Runtime against FP32:", compare(name, expected, simulated))
                print("The engine against ONNX Runtime:", compare(name, simulated, real), flush=True)
            if arguments.rivals:
                race.build_rivals(model, name)
            race.report(name)


def search(model, written, samples, tolerance, arguments):
    """The seconds that it took, but for those of the FP16 engine."""
    shapes, steps = {"images": (arguments.batch, *samples.shape[1:])}, {}

    def progress(step):
        if (stage := re.sub(r": (sample )?\d.*|, in a .*|: building.+", "", step)) not in steps:
            steps[stage] = time.monotonic() - started
            print(f"[{steps[stage]:4.0f} s] {stage}", flush=True)

    started = time.monotonic()
    result = roofline.quantize(
        model,
        written,
        hw=arguments.hw,
        samples={"images": samples},
        tolerance=tolerance,
        precision=arguments.precision,
        pin=dict.fromkeys(arguments.pin, arguments.precision),
        ranges=[ShapeRange(shapes, shapes, shapes)],
        measure=True,
        optimization_level=arguments.level,
        progress=progress,
    )
    seconds = time.monotonic() - started - (0 if arguments.pin else result.measurement.engines[0].build_s)
    result.save(written.with_suffix(".json"))
    print(*result.verdict, *result.notes, *result.measurement.engines, sep="\n", flush=True)
    return seconds


def parser():
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--hw", help="where the GPU cannot be identified")
    shared.add_argument("--batch", type=int, default=32)
    shared.add_argument("--dim", action="append", default=[], metavar="NAME=N")
    shared.add_argument("--level", type=int, help="TensorRT's optimization level: 2 builds in half the time")
    top = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = top.add_subparsers(required=True)

    def command(name, function, *paths):
        added = commands.add_parser(name, parents=[shared])
        added.set_defaults(function=function)
        for path in paths:
            added.add_argument(path, type=Path)
        return added

    command("pack", pack, "models", "written", "packed")
    timing = command("time", time_plans, "packed")
    timing.add_argument("names", nargs="*")
    timing.add_argument("--runs", nargs="*", choices=RUNS, default=["default"])
    measuring = command("measure", measure, "models", "packed")
    measuring.add_argument("name")
    measuring.add_argument("--samples", type=int, default=300)
    measuring.add_argument("--tolerance", type=float, nargs="+", default=[0.01], help="a search for each")
    measuring.add_argument("--precision", default="int8")
    measuring.add_argument("--pin", nargs="+", default=[], help="layers to quantize whether or not that pays")
    measuring.add_argument("--out", type=Path, help="a folder to keep the models and results in")
    drawing = command("draws", draws, "packed")
    drawing.add_argument("name")
    drawing.add_argument("out", type=Path)
    drawing.add_argument("--count", type=int, default=3)
    drawing.add_argument("--timings", type=int, nargs="+", default=[1, 8], help="the API's default, and trtexec's")
    for each in (timing, measuring, drawing):
        each.add_argument("--rivals", action="store_true", help="TensorRT's own INT8 takes minutes to build")
    return top


if __name__ == "__main__":
    given = parser().parse_args()
    given.function(given)
