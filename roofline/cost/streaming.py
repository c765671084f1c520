"""What a kernel with no tensor-core work asks of the GPU: it passes its tensors through, and computes on the way."""

import math

from roofline.cost.traffic import STEM_CHANNELS, Stored
from roofline.layers.layer import Layer
from roofline.result.demand import Demand
from roofline.target.constants import Constants
from roofline.target.hardware import Hardware
from roofline.terms import BITS, DType, Family, Kind, Limit, Role

_FULL_BYTES = 16 << 10  # for each SM: a kernel of this size pays half of the ramp
_INT8_BLOCK = 1024  # positions
_REDUCING = (Family.NORM, Family.SOFTMAX, Family.REDUCE)
_WITH_LOOKUPS = (Family.GATHER, Family.NORM, Family.REDUCE)
# The counters show other kernels held back by the instructions that load and store their values, not by L2 itself.
_WAIT_FOR_L2 = (Family.MOVE, Family.GATHER, Family.OTHER)


def fixed_ms(hardware: Hardware, more_us: float = 0.0) -> float:
    """Of one kernel, however little it does."""
    constants = hardware.forecast
    return (constants.launch_us + (constants.latency_us + more_us) * hardware.pace) / 1e3


def start_up_ms(layer: Layer, hardware: Hardware, sizes: Stored) -> float:
    """The part of the fixed cost that depends on how much a kernel moves, and in what type."""
    constants, size = hardware.forecast, sum(sizes)
    us = constants.ramp_us * size / (size + _FULL_BYTES * (hardware.sms or 1))
    if BITS[layer.precision] == 8:
        us += constants.scaling_us
    return us * hardware.pace / 1e3


def cuda_ms(hardware: Hardware, flops: float, share: float) -> float:
    return flops / (hardware.peak_tflops[DType.FP32] * share) / 1e9


def l2_ms(hardware: Hardware, size: float, share: float) -> float:
    return size / (hardware.l2_bandwidth_gbs * share) / 1e6


def streaming_demand(layer: Layer, hardware: Hardware, dram_ms: float, sizes: Stored) -> Demand:
    """Of one trip."""
    constants = hardware.forecast
    launch_ms = fixed_ms(hardware, constants.reducing_us if layer.family in _REDUCING else 0)
    passing_ms = l2_ms(hardware, sum(sizes), _l2_share(layer, constants))
    computing_ms, waste = cuda_ms(hardware, layer.vector_flops, constants.vector), None
    if layer.family == Family.DEPTHWISE:
        share = constants.depthwise_int8 if layer.precision == DType.INT8 else constants.depthwise
        computing_ms += cuda_ms(hardware, 2 * layer.macs, share)
        launch_ms = fixed_ms(hardware, constants.reducing_us)
    elif layer.family == Family.POOL and (positions := _pooled_whole(layer)):
        # INT8's kernel shares a map among blocks.
        rows = math.sqrt(min(positions, _INT8_BLOCK) if layer.precision == DType.INT8 else positions)
        sweep_ms = rows * constants.sweep_ns * hardware.pace / 1e6
        computing_ms = max(computing_ms, sweep_ms)
        waste = Limit.TILES if sweep_ms > passing_ms else None
    elif layer.family == Family.POOL:
        computing_ms = cuda_ms(hardware, layer.vector_flops, constants.window)
    elif layer.family == Family.CONCAT:  # one copy for each part
        launch_ms *= max(sum(operand.role == Role.INPUT and operand.bytes > 0 for operand in layer.operands), 1)
    if _looks_up(layer):
        launch_ms += constants.lookup_us * hardware.pace / 1e3
    launch_ms += start_up_ms(layer, hardware, sizes)
    if layer.family in _WAIT_FOR_L2:
        return Demand(launch_ms, 0.0, computing_ms, 0.0, passing_ms, dram_ms)
    return Demand(launch_ms, 0.0, math.hypot(computing_ms, passing_ms), 0.0, 0.0, dram_ms, waste)


def _looks_up(layer: Layer) -> bool:
    """By the model's own indices, in a table of weights."""
    if not layer.external or layer.family not in _WITH_LOOKUPS:
        return False
    by_index = any(o.name in layer.external and o.dtype in (DType.INT32, DType.INT64) for o in layer.operands)
    return by_index and any(o.role == Role.WEIGHT and len(o.shape) == 2 for o in layer.operands)


def _pooled_whole(layer: Layer) -> int:
    """How many positions each channel has, if they all go into one value."""
    if not layer.operands or math.prod(layer.operands[-1].shape[2:]) > 1:
        return 0
    return math.prod(layer.operands[0].shape) // max(math.prod(layer.operands[-1].shape), 1)


def _l2_share(layer: Layer, constants: Constants) -> float:
    family = layer.family
    if layer.kind == Kind.OVERHEAD:
        share = constants.reformat_stem if _is_image(layer) else constants.reformat
    elif family in (Family.POOL, Family.DEPTHWISE):
        return constants.pooling
    elif family in _REDUCING:
        share = constants.normalizing
    elif family == Family.RESIZE:
        share = constants.resizing
    elif family == Family.CONCAT:
        share = constants.copying
    elif family == Family.MOVE and layer.on_feature_map:
        share = constants.shuffling if len(layer.operands[-1].shape) > 4 else constants.copying
    else:
        share = constants.streaming
    return share * (constants.converting if BITS[layer.precision] == 8 else 1)


def _is_image(layer: Layer) -> bool:
    """Its few channels are being interleaved for a convolution."""
    return layer.on_feature_map and any(len(o.shape) >= 4 and o.shape[1] <= STEM_CHANNELS for o in layer.operands)
