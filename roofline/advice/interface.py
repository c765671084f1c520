"""What the model's own input and output types cost."""

from collections.abc import Iterator
from dataclasses import replace

from roofline.advice.context import NOTICEABLE, Context, label, time_of
from roofline.cost.forecast import part_ms
from roofline.ir import Tensor
from roofline.layers.layer import conversion
from roofline.result.analysis import Finding, LayerResult, Operand, Run
from roofline.terms import BITS, DType, Kind, Role
from roofline.units import rough_duration

_WORTH_SAYING = 0.05  # of the time
_CASTS = ({DType.FP32, DType.FP16}, {DType.FP32, DType.INT8}, {DType.FP32, DType.FP8})


def wide_inputs_and_outputs(context: Context, run: Run) -> Iterator[Finding]:
    casts = _casts_at_the_ends(context, run)
    if _time(casts) > _WORTH_SAYING * run.layers_ms:  # only then is it worth a search for FP16's hazards
        narrowed = context.variants.interface(DType.FP16).changed
        casts = [(layer, tensor) for layer, tensor in casts if tensor.name in narrowed]
    time = _time(casts)
    if time <= _WORTH_SAYING * run.layers_ms:
        return
    left = sum(layer.ms * _share_left(context, layer, tensor) for layer, tensor in casts)
    if time - left > NOTICEABLE * run.layers_ms:
        rest = (
            f" In FP16, {rough_duration(left)} of it is left, to quantize them or lay out their channels."
            if left
            else ""
        )
        yield Finding(
            topic="io",
            action=f"Export {label(list(dict.fromkeys(tensor.name for _, tensor in casts)))} as FP16, or use --io fp16",
            reason=f"Converting the model's FP32 inputs and outputs takes {rough_duration(time)}, "
            f"{time / run.layers_ms:.0%} of {time_of(run)}.{rest}",
            saving_ms=time - left,
            layers=tuple(layer.name for layer, _ in casts),
        )


def _casts_at_the_ends(context: Context, run: Run) -> list[tuple[LayerResult, Tensor]]:
    """Each with the FP32 input or output that it converts, the slowest first."""
    flow = context.variants.flow
    ends = {flow.root(tensor).name: tensor for tensor in (*flow.workload.graph.inputs, *flow.workload.graph.outputs)}
    casts = []
    for layer in run.layers:
        if layer.kind == Kind.OVERHEAD and {operand.dtype for operand in layer.operands} in _CASTS:
            tensor = next((ends[operand.name] for operand in layer.operands if operand.name in ends), None)
            if tensor is not None and flow.bound_as(flow.root(tensor)) == DType.FP32:
                casts.append((layer, tensor))
    return sorted(casts, key=lambda cast: -cast[0].ms)


def _time(casts: list[tuple[LayerResult, Tensor]]) -> float:
    return sum(layer.ms for layer, _ in casts)


def _share_left(context: Context, cast: LayerResult, tensor: Tensor) -> float:
    """Of a cast's time, once its FP32 side is FP16."""
    flow = context.variants.flow
    inner = min((operand.dtype for operand in cast.operands), key=BITS.__getitem__)
    if inner == DType.FP16 and not flow.is_laid_out_anew(flow.root(tensor)):
        return 0.0
    wide, is_map = Operand(tensor.name, Role.INPUT, tensor.shape, DType.FP32, 0), flow.is_feature_map(flow.root(tensor))
    before, after = (
        part_ms([conversion(source, tensor.size, inner, "", on_feature_map=is_map)], context.target)
        for source in (wide, replace(wide, dtype=DType.FP16))
    )
    return min(after / before, 1.0)
