"""Describes a layer by what it asks of each part of the GPU."""

from roofline.cost.attention import attention_demand, loaded_by_blocks
from roofline.cost.products import loaded_bytes, product_demand
from roofline.cost.streaming import streaming_demand
from roofline.cost.traffic import Stored, by_role, stored_bytes
from roofline.layers.layer import Layer
from roofline.result.demand import Demand
from roofline.target.target import Target
from roofline.terms import Family


def demand_of(layer: Layer, target: Target, dram_bytes: float, sizes: Stored = ()) -> Demand:
    """`dram_bytes` is of one trip, and the demand of all. Give its `stored_bytes` if those are known."""
    sizes = sizes or stored_bytes(layer)
    hardware = target.device
    dram_ms = dram_bytes / min(hardware.sustained_bandwidth_gbs * hardware.forecast.dram, hardware.bandwidth_gbs) / 1e6
    if _attends(layer):
        demand = attention_demand(layer, hardware, dram_ms, sizes)
    elif _multiplies(layer):
        demand = product_demand(layer, target, dram_ms, sizes)
    else:
        demand = streaming_demand(layer, hardware, dram_ms, sizes)
    if layer.trips == 1:
        return demand
    times = (demand.launch_ms, demand.tensor_ms, demand.cuda_ms, demand.epilogue_ms, demand.l2_ms, demand.dram_ms)
    launch_ms, tensor_ms, cuda_ms, epilogue_ms, l2_ms, dram_ms = (ms * layer.trips for ms in times)
    return Demand(launch_ms, tensor_ms, cuda_ms, epilogue_ms, l2_ms, dram_ms, demand.waste)


def l2_bytes(layer: Layer, target: Target, sizes: Stored) -> float:
    """Of one trip."""
    inputs, weights, written = by_role(layer, sizes)
    loaded = loaded_by_blocks(layer) if _attends(layer) else loaded_bytes(layer, target) if _multiplies(layer) else 0
    return max(inputs + weights, loaded) + written


def _attends(layer: Layer) -> bool:
    return layer.family == Family.ATTENTION and len(layer.products) >= 2


def _multiplies(layer: Layer) -> bool:
    return bool(layer.macs) and layer.family != Family.DEPTHWISE
