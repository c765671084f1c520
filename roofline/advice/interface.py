"""What the model's own input and output types cost."""

from collections.abc import Iterator

from roofline.advice.context import Context, label, time_of
from roofline.layers.kernel import CONVOLUTIONS
from roofline.result.analysis import Finding, Run
from roofline.terms import DType, Kind
from roofline.units import rough_duration

_WORTH_SAYING = 0.05  # of the time


def wide_inputs_and_outputs(context: Context, run: Run) -> Iterator[Finding]:
    flow = context.variants.flow
    graph = flow.workload.graph
    names = {flow.root(tensor).name: tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    casts = [
        layer
        for layer in run.layers
        if layer.kind == Kind.OVERHEAD
        and {operand.dtype for operand in layer.operands} in ({DType.FP32, DType.FP16}, {DType.FP32, DType.INT8})
        and any(operand.name in names for operand in layer.operands)
    ]
    time = sum(layer.ms for layer in casts)
    if time > _WORTH_SAYING * run.layers_ms:
        casts.sort(key=lambda layer: -layer.ms)
        tensors = [names[o.name] for layer in casts for o in layer.operands if o.name in names]
        share = f"{time / run.layers_ms:.0%} of {time_of(run)}"
        reason = f"Converting the model's FP32 inputs and outputs takes {rough_duration(time)}, {share}."
        convolves = any(
            flow.family(reader) in CONVOLUTIONS for tensor in graph.inputs for reader in flow.readers[tensor]
        )
        yield Finding(
            topic="io",
            action=f"Export {label(list(dict.fromkeys(tensors)))} as FP16, not FP32",
            reason=reason + (" A convolution's input still has its channels laid out anew." if convolves else ""),
            saving_ms=time,
            ceiling=convolves or any(operand.dtype == DType.INT8 for x in casts for operand in x.operands),
            layers=tuple(layer.name for layer in casts),
        )
