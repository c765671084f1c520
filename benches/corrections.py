"""How well the corrected costs of `quantize --measure` foretell an engine that they have not seen.

    python -m benches.corrections

Each of three CNNs was timed on an H100 in FP16 and under two placements of INT8. The costs are corrected by FP16 and
one placement, and price the other.
"""

from itertools import permutations

from benches.engines import ROOT, SHARED, naive_placement
from roofline.analysis.recorded import run_of_recording
from roofline.graph.inputs import Sizes
from roofline.graph.model import read_model
from roofline.graph.resolve import resolve
from roofline.layers.placement import UNQUANTIZED, combine
from roofline.plan.candidates import candidates
from roofline.plan.corrections import Corrections
from roofline.plan.cost import forecast_cost
from roofline.target.target import load_target
from roofline.terms import DType, Kind
from roofline.trt.files import read_recording
from roofline.variants import Variants
from roofline.work.count import count

NAIVE = {"resnet50": "qdq", "mobilenet_v2": "qdq", "efficientnet_b0": "everything"}
FOLDERS = (SHARED / "h100/tensorrt-8.6", ROOT / "benches/recorded/h100-8.6")


def timed_engines(name, target):
    """The predicted layers and the measured run, of FP16, the plan and Q/DQ on every weighted layer."""
    variants = Variants(count(resolve(read_model(SHARED / f"h100/models/{name}.onnx"), Sizes(batch=32))))
    engine = variants.engine(target.tensorrt, DType.FP16, UNQUANTIZED)

    def recorded(stem):
        folder = next(path for root in FOLDERS if (path := root / f"{stem}-b32").exists())
        return run_of_recording(variants, read_recording(folder), target, None)

    planned = recorded(f"{name}_planned-int8")
    int8 = {node for x in planned.layers if x.kind == Kind.KERNEL and x.precision == DType.INT8 for node in x.nodes}
    pairs = [option for kernel, option in candidates(engine, DType.INT8).items() if kernel.lead.name in int8]
    return {
        "fp16": (engine.layers(UNQUANTIZED), recorded(f"{name}-fp16")),
        "planned": (engine.layers(combine(DType.INT8, pairs)), planned),
        "naive": (engine.layers(naive_placement(variants)), recorded(f"{name}_{NAIVE[name]}-int8")),
    }


def main():
    target = load_target("h100", 8)
    print("| Model | Seen | Priced | Measured, ms | Forecast | Corrected |\n|---|---|---|--:|--:|--:|")
    for name in NAIVE:
        engines = timed_engines(name, target)
        for seen, priced in permutations(("planned", "naive")):
            corrections = Corrections(forecast_cost(target))
            corrections.add(*engines["fp16"])
            corrections.add(*engines[seen])
            layers, run = engines[priced]
            before, after = (cost.of_model(layers) / run.ms - 1 for cost in (corrections.forecast, corrections.cost()))
            print(f"| {name} | {seen} | {priced} | {run.ms:.3f} | {before:+.0%} | {after:+.0%} |")


if __name__ == "__main__":
    main()
