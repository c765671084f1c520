"""Every timed engine that the forecast is fitted to or checked against."""

import csv
import functools
import json
import os
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from benches.blocks import BLOCKS
from benches.recordings import counted
from roofline.advice.limits import STREAM_LAUNCH_MS
from roofline.fitting.timings import timed_rows
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.layers.placement import Placement
from roofline.target.hardware import load_hardware
from roofline.target.target import load_target
from roofline.terms import DType, Precision
from roofline.trt.files import joined_rows, read_recording
from roofline.trt.overhead import without_overhead
from roofline.trt.standalone import standalone_layer
from roofline.variants import Variants
from roofline.work.count import count

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("ROOFLINE_SHARED", ROOT.parent / "shared"))
EXPORTS = Path(os.environ.get("ROOFLINE_EXPORTS", ROOT / "build/exports"))  # from benches/export_models.py
TRANSFORMERS = ("encoder", "vit", "swin", "bert", "gpt", "whisper", "llama")
# By the start of a model's name.
_FAMILIES = {"fcn": "resnet", "seresnet": "resnet", "bert": "encoder", "mobilenet": "mobilenet", "regnet": "regnet"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Engine:
    name: str
    source: str  # who timed it
    model: object  # a path or a ModelProto
    hw: str
    tensorrt: object
    precision: str
    sizes: Sizes
    latency_ms: float
    pin: dict | None = None
    files: tuple = ()  # its recording, where it has one
    naive: bool = False  # Q/DQ on every weighted layer and nowhere else, in a graph that we do not have
    grade: str = "A"  # A is GPU time, B may include the host's, and C is unclear
    on_stream: bool = False  # its kernels were launched one by one, with no CUDA graph

    @property
    def family(self):
        for start, family in _FAMILIES.items():
            if self.name.startswith(start):
                return family
        return "".join(takewhile(str.isalpha, self.name)).replace("yolov", "yolo")

    @property
    def target(self):
        return load_target(self.hw, self.tensorrt)

    @functools.cached_property
    def variants(self):
        return Variants(count(resolve(read_model(self.model), self.sizes)), self.pin)

    def layers(self, target):
        """From the graph alone. Ours were built with FP16 around any pairs, whatever the graph's floats."""
        if self.naive or self.variants.existing.quantizes:
            placement = naive_placement(self.variants) if self.naive else self.variants.existing
            return self.variants.engine(target.tensorrt, DType.FP16, placement).layers(placement)
        return self.variants.get(Precision(self.precision), target).layers

    @functools.cached_property
    def graph_ms(self):
        """Its time in a CUDA graph, which is what the forecast is of."""
        return self.latency_ms - (len(self.layers(self.target)) * STREAM_LAUNCH_MS if self.on_stream else 0)

    @functools.cached_property
    def timed_layers(self):
        """TensorRT's true layers in order, with their times. An opaque region has several."""
        if not self.files:
            return []
        recording = replace(read_recording(*self.files), counted=())
        if self.hw != "a100-pcie-80gb":
            rows = timed_rows(self.variants.flow, self.layers(self.target), recording, self.target)
            return [(row.layers, row.ms) for row in rows]
        rows = joined_rows(recording)  # the graph has other names than its INT8 engines
        times = without_overhead([row.ms or 0 for row in rows], [1] * len(rows), [False] * len(rows), self.latency_ms)
        return [([standalone_layer(row)], ms) for row, ms in zip(rows, times)]


def naive_placement(variants):
    weighted = [n.name for n in variants.flow.nodes if n.op in ("Conv", "MatMul", "Gemm") and n.inputs[1].constant]
    edges = frozenset((name, 0) for name in weighted)
    return Placement(DType.INT8, edges, {(name, 1): DType.INT8 for name in weighted})


def _graph(name):
    places = (SHARED / folder / f"{name}.onnx" for folder in ("h100/models", "kernels/models", "models"))
    return next(path for path in places if path.exists())


def _recorded(folder, source, model=None):
    run = json.loads((folder / "run.json").read_text())
    stem = folder.name.split("-")[0]
    base = stem.removesuffix("_everything").removesuffix("_planned").removesuffix("_again")
    if model is None:
        model = BLOCKS[base]() if folder.parent.name == "h100-8.6" and base in BLOCKS else _graph(base)
    return Engine(
        name=folder.name,
        source=source,
        model=model,
        hw="h200" if "H200" in run["gpu"] else "h100",
        tensorrt=read_recording(folder).release,
        precision=run["precision"],
        sizes=Sizes(shapes=run["input_shapes"]),
        latency_ms=run["latency_cuda_graph_ms"],
        pin=run.get("pin"),
        files=(folder,),
        naive=stem.endswith("_everything"),
    )


def _hopper():
    for pattern, source in (
        (SHARED.glob("h100/tensorrt-*/*/run.json"), "profiled"),
        (ROOT.glob("benches/recorded/h100-8.6/*/run.json"), "profiled"),
        (SHARED.glob("kernels/h?00/*/run.json"), "traced"),
    ):
        yield from (_recorded(file.parent, source) for file in sorted(pattern))
    for gpu in ("h100", "h200"):
        for found in counted(gpu).values():
            yield _recorded(found.folder, "traced", found.model)


def _a100():
    for case, precision in (("fp32", "fp32"), ("fp16", "fp16"), ("int8-qat", "int8"), ("int8-qat-residual", "int8")):
        folder = SHARED / f"trtexec/a100-resnet18-{case}"
        files = tuple(next(folder.glob(f"*.{kind}.json")) for kind in ("profile", "graph", "profile.metadata"))
        yield Engine(
            name=f"resnet18-{case}-b32",
            source="TREx's examples",
            model=SHARED / "trtexec/resnet18.onnx",
            hw="a100-pcie-80gb",
            tensorrt=8,
            precision=precision,
            sizes=Sizes(batch=32),
            latency_ms=read_recording(*files).latency_ms,
            files=files,
            naive=case == "int8-qat",
        )


_DEVICES = {
    "T4": "t4", "A100 40GB": "a100-sxm-40gb", "A100 80GB (DGX)": "a100", "A100": "a100", "Jetson AGX Orin": "orin",
    "Jetson AGX Orin 64GB": "orin", "Jetson Orin Nano Super": "orin-nano-super", "Jetson Orin NX 16GB": "orin-nx",
    "Jetson Orin Nano 8GB": "orin-nano-super:25w",
}  # fmt: skip
_MODELS = {
    "resnet-50": "resnet50",
    "resnet": "resnet50",
    "resnet-18": "resnet18",
    "se-resnet": "seresnet50",
    "shufflenetv2": "shufflenet_v2",
}
# Words in a row's note which say that it timed something else than we forecast.
_NOT_COMPARABLE = ("engine tuned for batch 1", "ModelOpt default")
# Words in a row which say that it used no CUDA graph, or name a framework that does not by default.
_ON_STREAM = ("no CUDA", "Paddle-TRT", "MMDeploy", "Ultralytics benchmark")


def _rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def _published(row, name, model, hw, sizes):
    return Engine(
        name=f"{name}-{row['precision'].lower()}-b{row['batch']}-{row['input'].replace(' ', '')}",
        source="/".join(row["source_url"].split("/")[2:5]),
        model=model,
        hw=hw,
        tensorrt=8 if "bert" not in name and row["tensorrt"].startswith(("7", "8")) else 10,
        precision=row["precision"].lower().replace("tf32", "fp32"),
        sizes=sizes,
        latency_ms=float(row["latency_ms_per_batch"]),
        grade=row["grade"],
        on_stream=any(words in row["measured_with"] + row["note"] for words in _ON_STREAM),
    )


def _published_with_exports():
    known = {"resnet50": SHARED / "h100/models/resnet50.onnx", "resnet18": SHARED / "trtexec/resnet18.onnx"}
    for row in _rows(SHARED / "trtexec/latencies.csv"):
        title = row["model"].lower().split(" (")[0].removesuffix(" v1.5")
        name = _MODELS.get(title, title.replace(" ", "_").replace("-", "_"))
        model = known.get(name, EXPORTS / f"{name}.onnx")
        resized = name.startswith("efficientvit") and row["input"] != "224x224"
        if row["device"] not in _DEVICES or row["precision"].lower() == "unknown" or resized or not model.exists():
            continue
        if name.startswith("yolo") and row["batch"] != "1":
            continue  # their exports hold the batch as a constant
        seq = {"seq": int(row["input"].split()[1])} if row["input"].startswith("seq") else {}
        yield _published(row, name, model, _DEVICES[row["device"]], Sizes(batch=int(row["batch"]), dims=seq))


def _published_with_graphs():
    for row in _rows(SHARED / "published/latencies.csv"):
        # The Orin Nano's power mode is not known.
        if not row["graph"] or row["hw"] in ("", "orin-nano") or any(w in row["note"] for w in _NOT_COMPARABLE):
            continue
        shape = (int(row["batch"]), 3, *map(int, row["input"].split("x")))
        model = SHARED / "published/models" / row["graph"]
        yield _published(row, model.stem, model, row["hw"], Sizes(shapes={"input": shape}))


@functools.cache
def all_engines():
    return [*_hopper(), *_a100(), *_published_with_exports(), *_published_with_graphs()]


def architecture(engine):
    return load_hardware(engine.hw).architecture


def pairs(engines):
    """Each INT8 engine with the FP16 engine of the same model, shape, device, source and TensorRT."""

    def key(engine):
        stem = engine.name.split("-")[0]
        for suffix in ("_qdq", "_residual", "_planned", "_everything"):
            stem = stem.removesuffix(suffix)
        return stem, engine.name.partition("-b")[2], engine.hw, engine.source, engine.target.tensorrt

    fp16 = {key(engine): engine for engine in engines if engine.precision == "fp16"}
    return [(fp16[key(engine)], engine) for engine in engines if engine.precision == "int8" and key(engine) in fp16]
