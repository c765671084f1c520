"""What went wrong in an engine that was really timed."""

import re
from collections.abc import Iterator

from roofline.advice.context import NOTICEABLE, label
from roofline.graph.ir import BITS
from roofline.result import Finding, Run, repeated_blocks
from roofline.units import counted, duration, scaled

_OFF_TENSOR_CORES = re.compile(r"ffma|hfma|idp4a|simt|scudnn|sgemm|icudnn_int8x4")
_FAR_BELOW = 1.75  # times the forecast, which already allows for launch cost, tiles and padding


def engine_findings(run: Run) -> Iterator[Finding]:
    overheads = sorted((x for x in run.layers if x.kind == "overhead" and x.ms), key=lambda layer: -layer.ms)
    if (time := sum(layer.ms for layer in overheads)) > 2 * NOTICEABLE * run.ms:
        yield Finding(
            topic="reformat",
            action=f"Remove {counted(len(overheads), 'reformat')}",
            reason=f"They take {time / run.ms:.0%} of the time and compute nothing. The largest, at "
            f"{duration(overheads[0].ms)}: {overheads[0].reason}. Give the engine inputs in its own precision, and "
            "keep neighbouring layers in one.",
            saving_ms=time,
            ceiling=True,
            layers=tuple(layer.name for layer in overheads),
        )
    for group in repeated_blocks(layer for layer in run.layers if layer.kind == "kernel"):
        layer, names = group[0], tuple(member.name for member in group)
        time, expected = sum(member.ms for member in group), sum(member.forecast_ms or 0 for member in group)
        if time < NOTICEABLE * run.ms:
            break
        if layer.matrix_flops and _OFF_TENSOR_CORES.search(layer.tactic):
            action = f"Get {label(names)} onto tensor cores"
            reason = f"Its tactic runs on CUDA cores, at {layer.roof_share or 0:.0%} of the roof. Use FP16, with channels in multiples of 8."
            yield Finding(
                topic="tensor-cores",
                action=action,
                reason=reason,
                saving_ms=max(time - expected, 0),
                ceiling=True,
                layers=names,
            )
        elif layer.macs and BITS[layer.precision] > BITS.get(run.precision, 64):
            yield Finding(
                topic="fallback",
                action=f"Check why {label(names)} ran in {layer.precision.upper()}",
                reason=f"The engine is {run.precision.upper()}, but {scaled(layer.flops, 'FLOP')} here stayed in "
                f"{layer.precision.upper()} and took {duration(layer.ms)}: it has no Q/DQ, or TensorRT had no faster kernel.",
                layers=names,
            )
        elif (run.latency_ms and time > _FAR_BELOW * expected) or time > _FAR_BELOW * expected + 0.005 * len(group):
            yield Finding(
                topic="efficiency",
                action=f"Look into {label(names)}",
                reason=f"It took {duration(layer.ms)}, {layer.roof_share or 0:.0%} of its roof, where such a layer "
                f"usually takes {duration(layer.forecast_ms or 0)}. Rebuild with a higher optimization level or more workspace.",
                saving_ms=time - expected,
                ceiling=True,
                layers=names,
            )
