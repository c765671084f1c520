"""Why a layer takes longer than its roofline, cause by cause.

It starts from the demand of an ideal layer, which is what the roofline assumes. Then each part of the GPU gets its real
demand, the busiest first, and the time that this adds is that cause's. So the causes add up to the forecast.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from roofline.cost.estimate import estimate_ms
from roofline.result.analysis import LayerResult, Run
from roofline.result.demand import Demand
from roofline.terms import Limit, Term


class GapCause(Term):
    OVERLAP = "overlap"  # loads and arithmetic do not overlap perfectly
    TENSOR_RATE = "tensor_rate"
    TILES = "tiles"
    PADDING = "padding"
    CUDA = "cuda"
    L2 = "l2"
    DRAM_RATE = "dram_rate"
    TRAFFIC = "traffic"  # more bytes cross DRAM than its tensors hold
    CACHE = "cache"  # fewer do, so this one is a gain
    LAUNCH = "launch"
    CORRECTION = "correction"  # what the forecast adds to the demand's time, as when it is scaled to a measurement
    UNKNOWN = "unknown"  # its demand is not known


@dataclass(frozen=True)
class Gap:
    """The roofline and the causes add up to the forecast, and with what is unexplained to the measured time."""

    roofline_ms: float
    causes_ms: dict[GapCause, float]
    forecast_ms: float
    unexplained_ms: float | None  # None where nothing was measured; below 0 where it beat its forecast


_Step = tuple[GapCause, dict[str, Any]]  # a cause, and the fields of the demand that it changes
_WASTES: dict[Limit | None, GapCause] = {Limit.TILES: GapCause.TILES, Limit.PADDING: GapCause.PADDING}


def gap_of_layer(layer: LayerResult) -> Gap:
    forecast_ms = layer.forecast_ms or 0.0
    if layer.demand and forecast_ms:
        causes = _causes(layer, layer.demand, forecast_ms)
    else:
        causes = {GapCause.UNKNOWN: forecast_ms - layer.roofline_ms}
    timed = layer.measured_ms is not None or layer.estimated_ms is not None
    return Gap(layer.roofline_ms, _significant(causes), forecast_ms, layer.ms - forecast_ms if timed else None)


def gap_of_run(run: Run, gaps: list[Gap]) -> Gap:
    """`gaps` are those of its `kernels`. The time between measured layers is unexplained too."""
    causes: Counter[GapCause] = Counter()
    for gap in gaps:
        causes.update(gap.causes_ms)
    # An opaque region's roofline lets one kernel load while another computes.
    causes.update({GapCause.OVERLAP: sum(gap.roofline_ms for gap in gaps) - run.roofline_ms})
    forecast_ms = run.forecast_ms or 0.0
    return Gap(run.roofline_ms, _significant(dict(causes)), forecast_ms, run.ms - forecast_ms if run.measured else None)


def _significant(causes: dict[GapCause, Any]) -> dict[GapCause, float]:
    return {cause: ms for cause, ms in causes.items() if abs(ms) > 1e-12}


def _causes(layer: LayerResult, real: Demand, forecast_ms: float) -> dict[GapCause, float]:
    demand = _ideal(layer, real)
    ms = estimate_ms(demand)
    causes = {GapCause.OVERLAP: ms - layer.roofline_ms}
    for cause, fields in _steps(layer, real):
        demand = replace(demand, **fields)
        before_ms, ms = ms, estimate_ms(demand)
        causes[cause] = ms - before_ms
    # A counted layer's demand has the DRAM bytes that were counted, and its forecast those that were expected.
    counted = layer.counters is not None and layer.counters.dram_bytes is not None
    if not counted:
        return causes | {GapCause.CORRECTION: forecast_ms - ms}
    traffic_ms = causes.pop(GapCause.TRAFFIC, 0) + causes.pop(GapCause.CACHE, 0) + forecast_ms - ms
    return causes | {GapCause.TRAFFIC if traffic_ms > 0 else GapCause.CACHE: traffic_ms}


def _ideal(layer: LayerResult, real: Demand) -> Demand:
    on_tensor_cores = real.tensor_ms and math.isclose(layer.compute_ms * layer.peak_tflops * 1e9, layer.matrix_flops)
    tensor_ms = layer.compute_ms if on_tensor_cores else 0.0
    cuda_ms = layer.compute_ms - tensor_ms
    return Demand(launch_ms=0, tensor_ms=tensor_ms, cuda_ms=cuda_ms, epilogue_ms=0, l2_ms=0, dram_ms=layer.memory_ms)


def _steps(layer: LayerResult, real: Demand) -> Iterator[_Step]:
    crossing = (layer.dram_bytes or 0) / layer.bytes if layer.bytes else 1.0
    dram: list[_Step] = [
        (GapCause.TRAFFIC if crossing > 1 else GapCause.CACHE, {"dram_ms": layer.memory_ms * crossing}),
        (GapCause.DRAM_RATE, {"dram_ms": real.dram_ms}),
    ]
    tensor = _WASTES.get(real.waste, GapCause.TENSOR_RATE)
    parts: list[tuple[float, list[_Step]]] = [
        (real.tensor_ms, [(tensor, {"tensor_ms": real.tensor_ms})]),
        (
            real.cuda_ms + real.epilogue_ms,
            [(GapCause.CUDA, {"cuda_ms": real.cuda_ms, "epilogue_ms": real.epilogue_ms})],
        ),
        (real.l2_ms, [(GapCause.L2, {"l2_ms": real.l2_ms})]),
        (real.dram_ms, dram),
    ]
    for _, steps in sorted(parts, key=lambda part: -part[0]):
        yield from steps
    yield GapCause.LAUNCH, {"launch_ms": real.launch_ms}
