"""From a layer's demand: its time, and what limits it.

    time = launch + overlap(DRAM, max(tensor, sqrt(CUDA² + L2²)) + epilogue)

The parts work side by side, but not perfectly: where two are near each other, a product reaches neither roof.
A kernel that only streams has no phases to stall between, and the counters show it at 90% of DRAM's rate or more.
"""

import math

from roofline.result.demand import Demand
from roofline.terms import Limit

BUSY = 0.6  # a part that works for this share of a kernel's time is what the kernel waits for
OVERLAP = 3  # the power with which DRAM's time and the chip's combine: 1 would add them, and infinity take the larger
_ALL_LAUNCH = 0.8  # half of a product's fixed cost is its pipeline, which more tiles would hide
_IN_L2 = 0.55  # of the time that loads take, L2 itself is busy for this share, by the H100's counters


def estimate_ms(demand: Demand) -> float:
    on_chip = max(demand.tensor_ms, math.hypot(demand.cuda_ms, demand.l2_ms)) + demand.epilogue_ms
    if not demand.tensor_ms:
        return demand.launch_ms + max(on_chip, demand.dram_ms)
    return demand.launch_ms + math.pow(on_chip**OVERLAP + demand.dram_ms**OVERLAP, 1 / OVERLAP)


def limit_of(demand: Demand, ms: float) -> Limit:
    """`ms` is the layer's time, forecast or measured. DRAM is judged as the GPU's counters judge it."""
    if demand.dram_ms >= BUSY * ms:
        return Limit.DRAM
    if demand.waste == Limit.TILES:
        return Limit.LAUNCH if demand.launch_ms > _ALL_LAUNCH * ms else Limit.TILES
    if 2 * demand.launch_ms > ms:
        return Limit.LAUNCH
    times = {
        Limit.TENSOR: demand.tensor_ms,
        Limit.CUDA: demand.cuda_ms + demand.epilogue_ms,
        Limit.L2: _IN_L2 * demand.l2_ms,
    }
    longest = max(times, key=times.__getitem__)
    return Limit.PADDING if longest == Limit.TENSOR and demand.waste == Limit.PADDING else longest
