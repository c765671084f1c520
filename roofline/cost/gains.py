"""What a better chip would gain a run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from roofline.cost.estimate import estimate_ms
from roofline.result.analysis import Gains, Run
from roofline.result.demand import Demand


def gains_of(run: Run) -> Gains:
    layers = Counter((layer.ms, layer.demand) for layer in run.kernels())  # repeated blocks once
    return Gains(
        twice_bandwidth=_speedup(layers, lambda demand: replace(demand, dram_ms=demand.dram_ms / 2)),
        twice_tensor_rate=_speedup(layers, _with_faster_tensor_cores),
        no_launch_cost=_speedup(layers, lambda demand: replace(demand, launch_ms=0)),
    )


def _with_faster_tensor_cores(demand: Demand) -> Demand:
    """A product loads its tiles about as fast as it multiplies them, so no chip doubles one rate without the other."""
    if not demand.tensor_ms:
        return demand
    return replace(demand, tensor_ms=demand.tensor_ms / 2, l2_ms=demand.l2_ms / 2)


def _speedup(layers: Counter[tuple[float, Demand | None]], change: Callable[[Demand], Demand]) -> float:
    """What a measured layer takes beyond its forecast has no known cause, so the change gains none of that."""
    total = saved = 0.0
    for (ms, demand), copies in layers.items():
        total += ms * copies
        if demand and (expected := estimate_ms(demand)):
            saved += (expected - estimate_ms(change(demand))) * min(ms / expected, 1) * copies
    return total / (total - saved) if total > saved else 1.0
