"""What went wrong in an engine that was really timed."""

from collections.abc import Iterator

from roofline.advice.context import NOTICEABLE, label
from roofline.cost.anchor import PROFILER_MS
from roofline.grouping import grouped
from roofline.result.analysis import Finding, LayerResult, Run, repeated_blocks
from roofline.terms import BITS, Kind, Precision
from roofline.units import counted, duration, rough_duration, scaled

_FAR_BELOW = 1.75  # times the forecast, which already allows for launch cost, tiles and padding


def engine_findings(run: Run) -> Iterator[Finding]:
    if not run.profiled_ms:
        return
    overheads = sorted((x for x in run.layers if x.kind == Kind.OVERHEAD and x.ms), key=lambda layer: -layer.ms)
    if (time := sum(layer.ms for layer in overheads)) > 2 * NOTICEABLE * run.ms:
        yield Finding(
            topic="reformat",
            action=f"Remove {counted(len(overheads), 'reformat')}",
            reason=f"Reformats compute nothing, and take {time / run.layers_ms:.0%} of the time. The largest, at "
            f"a measured {duration(overheads[0].ms)}: {overheads[0].reason}. Give the engine inputs in its own "
            "precision, and keep neighbouring layers in one.",
            saving_ms=time,
            ceiling=True,
            layers=tuple(layer.name for layer in overheads),
        )
    kernels = [layer for layer in run.layers if layer.kind == Kind.KERNEL and layer.bound]
    for faulty in grouped(kernels, lambda layer: _fault(layer, run)):
        if topic := _fault(faulty[0], run):
            blocks = repeated_blocks(faulty)
            yield from (_finding(topic, b, run) for b in blocks if sum(x.ms for x in b) > NOTICEABLE * run.ms)


def _fault(layer: LayerResult, run: Run) -> str:
    if layer.off_tensor_cores:
        return "tensor-cores"
    bits = 16 if run.precision == Precision.INT4 else BITS.get(run.precision, 64)  # INT4 is of the weights alone
    if layer.macs and BITS[layer.precision] > bits:
        return "fallback"
    ms = layer.ms if run.latency_ms else layer.ms - PROFILER_MS
    return "efficiency" if layer.roof_share and ms > _FAR_BELOW * (layer.forecast_ms or 0) else ""


def _finding(topic: str, group: list[LayerResult], run: Run) -> Finding:
    layer, names = group[0], tuple(member.name for member in group)
    measured_ms, forecast_ms = sum(member.ms for member in group), sum(member.forecast_ms or 0 for member in group)
    in_all = " in all" if len(group) > 1 else ""
    took = f"a measured {duration(measured_ms)}{in_all}, at {layer.roof_share or 0:.0%} of its roof"
    name = label([member.lead for member in group])
    action, reason = {
        "tensor-cores": (
            f"Get {name} onto tensor cores",
            f"Its tactic runs on CUDA cores and took {took}. Tensor cores need FP16 with channels in multiples of 8, "
            "or INT8 with multiples of 32.",
        ),
        "fallback": (
            f"Check why {name} ran in {layer.precision.upper()}",
            f"The engine is {run.precision.upper()}, but this layer's {scaled(layer.flops, 'FLOP')} are not, and took "
            f"{took}. It has no Q/DQ, or TensorRT had no faster kernel.",
        ),
        "efficiency": (
            f"Look into {name}",
            f"It took {took}, against a forecast {rough_duration(forecast_ms)}. Rebuild with a higher "
            "optimization level or more workspace.",
        ),
    }[topic]
    excess = max(measured_ms - forecast_ms, 0)
    return Finding(topic=topic, action=action, reason=reason, saving_ms=excess, ceiling=True, layers=names)
