"""What a fused attention asks of the GPU. Each block takes some queries through all the keys."""

import math

from roofline.cost.streaming import cuda_ms, fixed_ms, l2_ms
from roofline.cost.tiling import FILLED, USUAL_TILE, Variety, best_tiling
from roofline.cost.traffic import Stored, padded
from roofline.layers.layer import Layer
from roofline.result.demand import Demand
from roofline.target.hardware import Hardware
from roofline.terms import BITS, DType, Limit

_QUERIES = 64  # of one block
_FEWEST_QUERIES = 16
_KEYS = 64  # of one step
_HEAD_MULTIPLE = 32


def attention_demand(layer: Layer, hardware: Hardware, dram_ms: float, sizes: Stored) -> Demand:
    """Of one trip. Even a quantized attention runs at FP16's rate, for its Softmax."""
    constants, sms = hardware.forecast, hardware.sms or 1
    *projections, scores, mix = layer.products
    queries, keys, heads = scores.m, scores.n, scores.batch
    rows = padded(queries, _QUERIES if queries > _FEWEST_QUERIES else _FEWEST_QUERIES)
    idle = max(1, sms / max(heads * math.ceil(queries / _QUERIES), 1))
    count = heads * rows * padded(keys, _KEYS) * idle  # of scores, as if every SM had as many as the busiest

    macs = count * (padded(scores.k, _HEAD_MULTIPLE) + padded(mix.n, _HEAD_MULTIPLE))
    dtype = DType.FP16 if BITS[layer.precision] <= 8 else layer.precision
    rate = min(hardware.sustained_tflops(dtype) * constants.attention, hardware.matrix_tflops(dtype))
    tensor_ms = 2 * macs / rate / 1e9
    softmax_ms = cuda_ms(hardware, count, constants.softmax)
    waiting_ms = keys * constants.key_ns * hardware.pace / 1e6
    if layer.mask_rows:
        slowed = constants.unaligned if layer.mask_rows > 1 and keys % 8 else 1
        softmax_ms += slowed * cuda_ms(hardware, count, constants.masking)
        waiting_ms *= slowed
    loading_ms = math.hypot(l2_ms(hardware, sum(sizes), constants.contracting), waiting_ms)
    for product in projections:
        tiling = best_tiling(product, Variety(layer.precision, BITS[layer.precision]), hardware)
        tensor_ms += tiling.tensor_ms
        loading_ms += tiling.loading_ms
    waste = Limit.TILES if heads * math.ceil(queries / USUAL_TILE) < FILLED * sms else None
    return Demand(fixed_ms(hardware, constants.pipeline_us), tensor_ms, 0.0, softmax_ms, loading_ms, dram_ms, waste)


def loaded_by_blocks(layer: Layer) -> float:
    """Each block loads all of its head's keys and values."""
    each = [p.batch * math.ceil(p.m / _QUERIES) * p.n * p.k for p in layer.products[-2:]]
    return sum(each) * BITS[layer.precision] / 8
