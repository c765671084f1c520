"""The table of the suite's traced kernels, recorded/kernels.csv.xz: python -m benches.kernel_table FOLDER

FOLDER is what benches/record_suite.py wrote. A row is one layer of one engine, in order, with the kernels that ran it
and all that the cost model reads of it. The lines that start with # say how it was taken.
"""

import csv
import io
import json
import lzma
import sys
from pathlib import Path

from benches.recordings import placement_of
from roofline.errors import RooflineError
from roofline.fitting.timings import timed_rows
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.grouping import grouped
from roofline.layers.layer import Layer
from roofline.opspec import Product
from roofline.result.analysis import Operand
from roofline.target.target import load_target
from roofline.terms import DType, Family, Kind, Role
from roofline.trt.files import read_recording
from roofline.variants import Variants
from roofline.work.count import count

TABLE = Path(__file__).parent / "recorded/kernels.csv.xz"
_NUMBERS = ("macs", "vector_flops", "transcendentals", "mask_rows")
_FLAGS = ("on_feature_map", "activated")
_ABOUT = """\
# {kernels:,} kernels of {graphs} graphs of roofline's suite, {distinct:,} of them distinct by name, grid and layer.
# GPU: {gpu}. TensorRT: {versions}, 8.6 at optimization level 2. Weights and inputs: random.
# us: the median over 25 launches of the CUDA graph, by CUPTI, with the gap before each kernel.
# Most of 8.6's FP16 graphs were built with their layers held to FP16, which saves a third of the build.
# products: rows, outputs, inputs, taps, batch. operands: name, role, shape, type, bytes.
"""


def _rows(folder):
    run, recording = json.loads((folder / "run.json").read_text()), read_recording(folder)
    target, placement = load_target("h100", recording.release), placement_of(run)
    variants = Variants(count(resolve(read_model(folder / "model.onnx"), Sizes())))
    floats = DType.FP32 if run["precision"] == "fp32" else DType.FP16
    predicted = variants.engine(target.tensorrt, floats, placement).layers(placement)
    for row, layers, ms in timed_rows(variants.flow, predicted, recording, target):
        if len(layers) == 1 and ms:  # a region that could not be opened is no single kernel
            (layer,) = layers
            yield {
                "graph": folder.name.partition("@")[0].removesuffix("-rtx"),
                "tensorrt": target.tensorrt.name,
                "us": round(ms * 1000, 2),
                "kernels": " + ".join(launch.name[:160] for launch in row.launches),
                "blocks": " + ".join(str(launch.blocks) for launch in row.launches),
                "operators": " ".join(node.op for node in layer.nodes),
                **{name: getattr(layer, name) for name in ("kind", "family", "precision", *_NUMBERS)},
                **{name: int(getattr(layer, name)) for name in _FLAGS},
                "products": json.dumps(layer.products),
                "operands": json.dumps([(o.name, o.role, o.shape, o.dtype, o.bytes) for o in layer.operands]),
                "external": json.dumps(layer.external),
            }


def write(folder):
    rows, runs = [], []
    for file in sorted(folder.glob("*/kernels.json")):
        try:
            rows += list(_rows(file.parent))
            runs.append(json.loads((file.parent / "run.json").read_text()))
        except RooflineError as error:
            print(f"Left out {file.parent.name}: {error}")
    kernels = [
        (*kernel, row["products"], str([operand[1:] for operand in json.loads(row["operands"])]))
        for row in rows
        for kernel in zip(row["kernels"].split(" + "), row["blocks"].split(" + "))
    ]
    text, versions = io.StringIO(), " and ".join(sorted({run["tensorrt"] for run in runs}))
    counts = {"kernels": len(kernels), "distinct": len(set(kernels)), "graphs": len(runs)}
    text.write(_ABOUT.format(gpu=runs[0]["gpu"], versions=versions, **counts))
    table = csv.DictWriter(text, rows[0])
    table.writeheader()
    table.writerows(rows)
    TABLE.write_bytes(lzma.compress(text.getvalue().encode()))


def _layer(row):
    operands = json.loads(row["operands"])
    return Layer(
        name=row["kernels"],
        family=Family(row["family"]),
        precision=DType(row["precision"]),
        operands=tuple(
            Operand(name, Role(role), tuple(shape), DType(t), size) for name, role, shape, t, size in operands
        ),
        products=tuple(Product(*sizes) for sizes in json.loads(row["products"])),
        kind=Kind(row["kind"]),
        external=tuple(json.loads(row["external"])),
        **{name: int(row[name]) for name in _NUMBERS},
        **{name: row[name] == "1" for name in _FLAGS},
    )


def read():
    """Each engine's layers with their times in ms, by its graph and its TensorRT."""
    with lzma.open(TABLE, "rt", newline="") as file:
        rows = list(csv.DictReader(line for line in file if not line.startswith("#")))
    return {
        (engine[0]["graph"], engine[0]["tensorrt"]): [([_layer(row)], float(row["us"]) / 1000) for row in engine]
        for engine in grouped(rows, lambda row: (row["graph"], row["tensorrt"]))
    }


if __name__ == "__main__":
    write(Path(sys.argv[1]))
