"""For each bottleneck: the precision to use, and why."""

import math
from collections.abc import Iterator, Sequence

from roofline.advice.context import NOTICEABLE, Context, described_time, described_total, label, moves_mostly_weights
from roofline.cost.roofs import place_alone
from roofline.grouping import grouped
from roofline.layers.formats import Format, quantized_format
from roofline.layers.kernel import Kernel
from roofline.layers.placement import Placement
from roofline.plan.candidates import pairs_for
from roofline.plan.planner import WORTHWHILE
from roofline.result.analysis import Finding, LayerResult, Run, repeated_blocks
from roofline.target.target import Target
from roofline.terms import LIMIT_NAMES, Bound, DType, Family, Kind, Limit, Precision
from roofline.units import counted, figure, rough_duration, scaled
from roofline.variants import Variant

_BOTTLENECKS = 12


def whole_model(context: Context, chosen: Run) -> Iterator[Finding]:
    base = context.best_known(context.floats)
    if quantized := [
        layer.name for layer in chosen.kernels() if layer.precision == DType.INT8 and layer.kind == Kind.KERNEL
    ]:
        matmul_ms = sum(x.ms for x in chosen.kernels() if x.precision == DType.INT8 and x.family == Family.MATMUL)
        caution = ""
        if matmul_ms > chosen.ms / 4:
            caution = " On transformers the gain varies with TensorRT's version, so measure it."
        yield Finding(
            topic="plan",
            action=f"Apply the plan with `roofline quantize`: INT8 for {counted(len(quantized), 'layer')}",
            reason=f"It writes the Q/DQ pairs that take {described_time(base)} to {described_time(chosen)}, and checks "
            f"the accuracy.{caution}",
            saving_ms=max(base.ms - chosen.ms, 0.0),
            precision=DType.INT8,
        )


def bottlenecks(context: Context, chosen: Run) -> Iterator[Finding]:
    """Times are of all the layers that a finding names, as a report's folded rows have them."""
    target, floats = context.target, context.floats
    if not target.hardware.supports(DType.INT8):
        return
    variant = context.variants.get(Precision(floats), target)
    by_name = {kernel.lead.name: kernel for kernel in variant.engine.kernels}
    quantized = _int8_kernels(chosen)
    already = _int8_kernels(context.predicted(DType.INT8)) if context.has_int8_pairs() else {}
    in_fp32 = context.predicted(DType.FP32).layers
    shown = _as_shown(context)
    kernels = [layer for layer in context.predicted(floats).layers if layer.name in shown]
    blocks = [group for block in repeated_blocks(kernels) for group in grouped(block, lambda x: x.name in quantized)]
    for group in blocks[:_BOTTLENECKS]:
        layer, names = group[0], tuple(member.name for member in group)
        members, name = [shown[name] for name in names], label([context.path(layer.name), *names[1:]])
        wide = next((other for other in reversed(in_fp32) if layer.name in other.nodes), layer)
        bounds: dict[str, Bound | None] = {DType.FP32: wide.bound, floats: layer.bound}
        action, saving = f"Keep {name} in {floats.upper()}", 0.0
        if low := quantized.get(layer.name):
            bounds[DType.INT8] = low.bound
            action = f"Use INT8 for {name}"
            saving, why = _gain_in_int8(members, [quantized[name] for name in names], layer.name)
            if layer.name in already:
                action, saving = f"Keep {name} in INT8", 0.0
        elif (kernel := by_name.get(layer.name)) and (pairs := pairs_for(variant.engine, kernel, DType.INT8)):
            bounds[DType.INT8], ratio = _if_quantized(variant, kernel, pairs, target)
            why = f"INT8 would take a forecast {rough_duration(sum(member.ms for member in members) * ratio)}"
            why += ", and conversions would cost about what that saves" if ratio < 1 else ""
        else:
            why = f"The plan has no INT8 form of this {layer.family} layer"
        yield Finding(
            topic="precision",
            action=action,
            reason=f"In {floats.upper()} {_taking(members)}. {_limited(members[0], target)}. {why}.",
            saving_ms=saving,
            layers=names,
            precision=DType.INT8 if low else floats,
            bounds=bounds,
        )


def _int8_kernels(run: Run) -> dict[str, LayerResult]:
    """By each of their nodes."""
    return {node: x for x in run.kernels() if x.precision == DType.INT8 and x.kind == Kind.KERNEL for node in x.nodes}


def _as_shown(context: Context) -> dict[str, LayerResult]:
    """By each predicted kernel's name, the layer in floats that the reader sees for it.

    One that an engine fused otherwise is left out: its predicted time would be nowhere in the report.
    """
    kernels = [layer for layer in context.best_known(context.floats).kernels() if layer.kind == Kind.KERNEL]
    by_node = {node: layer for layer in kernels if layer.bound for node in layer.nodes}
    return {
        layer.name: found
        for layer in context.predicted(context.floats).layers
        if layer.kind == Kind.KERNEL
        and (found := by_node.get(layer.name))
        and (found.precision, found.flops) == (layer.precision, layer.flops)
    }


def _taking(layers: Sequence[LayerResult]) -> str:
    return f"it takes {described_total(layers)}" if len(layers) == 1 else f"they take {described_total(layers)} in all"


def _gain_in_int8(floats: Sequence[LayerResult], int8: Sequence[LayerResult], node: str) -> tuple[float, str]:
    """The time saved, and why. `node` leads the first layer in floats."""
    before_ms, after_ms = sum(layer.ms for layer in floats), sum(layer.ms for layer in int8)
    if node not in (int8[0].name, int8[0].lead):
        return before_ms, f"In INT8 it is one kernel with {int8[0].lead}"
    before, after = (scaled(sum(layer.bytes for layer in layers), "B") for layers in (floats, int8))
    why = f"INT8 moves {after}, not {before}, and takes {described_total(int8)}"
    if after_ms >= before_ms:
        return 0.0, f"{why}, but spares its INT8 neighbours two conversions"
    return before_ms - after_ms, why


def _if_quantized(variant: Variant, kernel: Kernel, option: Placement, target: Target) -> tuple[Bound | None, float]:
    """Its bound among INT8 neighbours, and its time there over its time now."""

    def placed(placement: Placement, wanted: Format) -> LayerResult:
        layers = variant.engine.layers_of_kernel(kernel, placement, [frozenset({wanted})] * len(kernel.outputs))
        return place_alone(next(layer for layer in layers if layer.kind == Kind.KERNEL), target)

    low = placed(option, quantized_format(option.dtype))
    return low.bound, low.ms / placed(variant.placement, Format(target.floats)).ms


def _limited(layer: LayerResult, target: Target) -> str:
    if not layer.flops or not layer.bytes:
        return f"It is a copy of {scaled(layer.bytes, 'B')}"
    # Of its tensor-core and CUDA-core work, the part that takes longer. Name it where the table's figure differs.
    flops = layer.compute_ms * layer.peak_tflops * 1e9
    part = "matrix " if math.isclose(flops, layer.matrix_flops) else "vector "
    intensity = figure(flops / layer.bytes)
    unit = "FLOP/B" if intensity == figure(layer.intensity) else f"{part}FLOP/B"
    ridge = layer.peak_tflops * 1000 / target.hardware.bandwidth_gbs
    side = "right" if layer.bound == Bound.COMPUTE else "left"
    place = f"is {side} of the ridge ({intensity} {unit} against {figure(ridge)})"
    return f"The limit is {LIMIT_NAMES[layer.limit]}, and it {place}" if layer.limit else f"It {place}"


def other_formats(context: Context, best_ms: float) -> Iterator[Finding]:
    """FP8 and weight-only INT4, where they would beat the recommendation and the graph is not in them already."""
    for precision, action, why in _offers(context, best_ms):
        if precision == context.variants.own_quantized or DType(precision) not in context.target.tensorrt.types:
            continue
        time = context.predicted(precision).ms
        if time * WORTHWHILE < best_ms:
            yield Finding(
                topic="precision",
                action=action,
                reason=f"{why}: {rough_duration(time)} by a forecast that is not validated for it. "
                f"See --precision {precision}.",
                saving_ms=best_ms - time,
                ceiling=True,
                precision=precision,
            )


def _offers(context: Context, best_ms: float) -> Iterator[tuple[str, str, str]]:
    hardware = context.target.hardware
    if hardware.supports(DType.FP8):
        yield Precision.FP8, "Try FP8", "FP8 has INT8's peak rate, with a wider range"
    has_int4 = hardware.supports(DType.INT8) and hardware.supports(DType.INT4)
    streaming = [
        layer
        for layer in context.predicted(context.floats).layers
        if layer.family == Family.MATMUL and layer.limit == Limit.DRAM and moves_mostly_weights(layer)
    ]
    if sum(layer.ms for layer in streaming) > 10 * NOTICEABLE * best_ms and has_int4:
        size = scaled(sum(layer.weight_bytes for layer in streaming), "B")
        why = f"The matrix products mostly stream {size} of weights, which INT4 cuts to a quarter"
        yield Precision.INT4, "Try weight-only INT4", why
