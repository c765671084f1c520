"""For each bottleneck: the precision to use, and why."""

from collections.abc import Iterator

from roofline.advice.context import NOTICEABLE, Context, label
from roofline.advice.plan import WORTHWHILE, candidates
from roofline.layers.precision import Demand
from roofline.result import Bound, Finding, LayerResult, repeated_blocks
from roofline.roof.cost import place
from roofline.roof.forecast import forecast
from roofline.units import duration, figure, scaled

_BOTTLENECKS = 12


def bottlenecks(context: Context, chosen: Run) -> Iterator[Finding]:
    hardware, floats = context.hardware, context.floats
    if not hardware.supports("int8"):
        return
    base = context.predicted(floats)
    variant = context.variants.get(floats, hardware)
    engine = variant.engine
    options = {kernel.lead.name: (kernel, option) for kernel, option in candidates(engine, "int8").items()}
    unscaled = {layer.name: forecast(layer, hardware).ms for layer in variant.layers}
    quantized = {layer.name: layer for layer in chosen.layers if layer.precision == "int8" and layer.kind == "kernel"}
    fp32 = {layer.name: layer.bound for layer in context.predicted("fp32").layers}
    kernels = [layer for layer in base.layers if layer.kind == "kernel"]
    blocks = [
        group
        for block in repeated_blocks(kernels)
        for low_side in (True, False)
        if (group := [layer for layer in block if (layer.name in quantized) == low_side])
    ]
    for group in blocks[:_BOTTLENECKS]:
        layer, names = group[0], tuple(member.name for member in group)
        bounds: dict[str, Bound] = {"fp32": fp32[layer.name]} if layer.name in fp32 else {}
        bounds[floats] = layer.bound
        now = f"In {floats.upper()} it is {_limited(layer, context)} and takes {duration(layer.ms)}"
        if low := quantized.get(layer.name):
            saving = sum(member.ms - quantized[member.name].ms for member in group)
            why = f"INT8 moves {scaled(low.bytes, 'B')}, not {scaled(layer.bytes, 'B')}, and takes {duration(low.ms)}"
            why += "" if saving > 0 else ", but spares its INT8 neighbours two conversions"
            bounds["int8"] = low.bound
        elif layer.name in options:
            kernel, option = options[layer.name]
            inside = engine.emit(kernel, option, [Demand.QUANTIZED] * len(kernel.outputs))
            own = place(next((part for part in inside if part.kind == "kernel"), inside[0]), hardware)
            bounds["int8"] = own.bound
            time = own.ms * layer.ms / unscaled[layer.name]  # scaled as the FP16 layer was, if it is anchored
            why = f"INT8 would take {duration(time)}"
            why += ", and conversions would cost about what that saves" if time < layer.ms else ""
        else:
            why = f"INT8 has no faster kernel for this {layer.family} layer"
        use = "int8" if low else floats
        yield Finding(
            topic="precision",
            action=f"Use INT8 for {label(names)}" if low else f"Keep {label(names)} in {floats.upper()}",
            reason=f"{now}. {why}.",
            saving_ms=max(saving, 0.0) if low else 0.0,
            layers=names,
            precision=use,
            bounds=bounds,
        )


def _limited(layer: LayerResult, context: Context) -> str:
    if not layer.flops:
        return f"a copy of {scaled(layer.bytes, 'B')}"
    ridge = layer.flops / layer.compute_ms / context.hardware.bandwidth_gbs / 1e6
    side = f"{layer.bound}-bound ({figure(layer.intensity)} FLOP/B against a ridge of {figure(ridge)})"
    return f"{side}, though launch cost dominates," if layer.limit == "launch" else side


def other_formats(context: Context, best_ms: float) -> Iterator[Finding]:
    """FP8 and weight-only INT4, where they would beat the recommendation."""
    weights = [
        layer
        for layer in context.predicted(context.floats).layers
        if layer.family == "matmul" and layer.bound == "bandwidth" and 2 * layer.weight_bytes > layer.bytes
    ]
    offers = {"fp8": "FP8 has INT8's peak rate, with a wider range"} if context.hardware.supports("fp8") else {}
    if sum(layer.ms for layer in weights) > 10 * NOTICEABLE * best_ms and context.hardware.supports("int8"):
        size = scaled(sum(layer.weight_bytes for layer in weights), "B")
        offers["int4"] = f"The matrix products mostly stream {size} of weights, which INT4 cuts to a quarter"
    for precision, why in offers.items():
        time = context.predicted(precision).ms
        if time * WORTHWHILE < best_ms:
            yield Finding(
                topic="precision",
                action="Try FP8" if precision == "fp8" else "Try weight-only INT4",
                reason=f"{why}: {duration(time)} by a forecast that is not validated for it. See --precision {precision}.",
                saving_ms=best_ms - time,
                ceiling=True,
                precision=precision,
            )
