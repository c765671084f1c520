"""Builds, times and traces graphs on the GPU and with the TensorRT that are here.

    python -m benches.record_suite OUTPUT NAME...

A name is one of the suite's, such as images-int8-7, or an ONNX file from benches/export_checks.py. Build one at a time:
TensorRT 8.6's builders slow each other by more than their number. A graph takes it about 25 s, and TensorRT-RTX 5 s.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import onnx

from roofline.errors import RooflineError
from roofline.fitting.suite import LARGEST, Case, Topic, optimization_level
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.live.bench import buildable
from roofline.live.builder import TensorRT
from roofline.live.cuda import Gpu
from roofline.live.cupti import Tracer
from roofline.live.device import identify
from roofline.live.feeds import random_feeds
from roofline.live.timing import executing
from roofline.rewrite.load import open_model
from roofline.target.target import Target
from roofline.terms import Precision
from roofline.variants import Variants, guarded
from roofline.work.count import count


def record(name, output, tensorrt, gpu, tracer):
    topic, precision, number = Path(name).stem.split("-")[:3]
    if name.endswith(".onnx"):
        proto, pin = onnx.load(name, load_external_data=False), {}
    else:
        proto, pin = Case(Topic(topic), Precision(precision), int(number), LARGEST).graph()
    workload = count(resolve(read_model(proto), Sizes()))
    variants = guarded(Variants(workload, pin))
    target = Target(identify(gpu.name, gpu.sms, gpu.memory_bytes), tensorrt.release)
    variant, source = variants.get(Precision(precision), target), open_model(proto, workload.graph, allow_random=True)
    model, options = buildable(source, variant, variants, tensorrt.release)
    plan = tensorrt.build(model, replace(options, optimization_level=optimization_level(tensorrt.release)))
    with executing(tensorrt, gpu, plan, random_feeds(variants.flow)) as execution:
        execution.warm_up()
        latency, layers = execution.latency(), execution.layer_info()
        files = {"kernels.json": tracer.trace(execution), "profile.json": execution.profile()}
    placed = variant.placement
    edges = {"activations": sorted(placed.activations), "weights": sorted(placed.weights), "fp32": sorted(placed.fp32)}
    files["run.json"] = {
        "precision": precision,
        "input_shapes": {tensor.name: tensor.shape for tensor in workload.graph.inputs},
        "gpu": gpu.name,
        "tensorrt": tensorrt.version,
        "placement": {"dtype": placed.dtype, **edges},
        "latency_ms": latency.stream_ms,
        "latency_cuda_graph_ms": latency.graph_ms,
    }
    folder = output / (Path(name).stem.removesuffix("-rtx") + ("-rtx" if tensorrt.rtx else ""))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    (folder / "layers.json").write_text(layers)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))


if __name__ == "__main__":
    tracer = Tracer()
    with Gpu() as gpu:
        tensorrt = TensorRT()
        for name in sys.argv[2:]:
            try:
                record(name, Path(sys.argv[1]), tensorrt, gpu, tracer)
            except RooflineError as error:
                print(f"{name}: {error}")
