"""How a product is cut into tiles, and what those ask of the tensor cores and of L2."""

import functools
import math
from typing import NamedTuple

from roofline.cost.traffic import ALIGNMENT, STEM_CHANNELS, padded
from roofline.opspec import Product
from roofline.target.hardware import Hardware
from roofline.terms import BITS, DType, Limit

_TILES = ((256, 128), (128, 128), (256, 64), (128, 64), (64, 64), (256, 32), (128, 32), (64, 32), (32, 32), (128, 16))
_WARPGROUP_TILES = ((256, 128), (128, 192), (128, 128), (256, 64), (128, 64), (64, 64), (256, 32))
_SPLITS = (1, 2, 4)  # of the depth, to give a small product more tiles
_STEM_TAPS = 49  # few-channel kernels exist up to 7x7; a patch embedding gets the general one
_STEM_FILTERS = 64  # and up to this many filters
_GROUP_BLOCK = 64  # narrow groups are packed into blocks this wide, zeros and all
_LINE_BYTES = 128
_STEP_BITS = 256  # that one tensor-core instruction takes along the depth
USUAL_TILE = 128  # a product with too few of these to fill the SMs leaves them idle, or takes slower, smaller ones
FILLED = 0.9  # of the SMs


class Tiling(NamedTuple):
    tensor_ms: float = 0.0
    loading_ms: float = 0.0  # of its tiles' operands, from L2
    fixed_ms: float = 0.0
    loaded_bytes: float = 0.0
    waste: Limit | None = None


def is_stem(product: Product) -> bool:
    """Of a convolution."""
    return product.batch == 1 and product.k <= STEM_CHANNELS


class Variety(NamedTuple):
    """Of tensor-core kernel."""

    dtype: DType
    weight_bits: int  # fewer than the type's, where the kernel widens its weights as it reads them
    convolves: bool = False
    warpgroups: bool = False


@functools.lru_cache(maxsize=1 << 14)
def best_tiling(product: Product, variety: Variety, hardware: Hardware) -> Tiling:
    dtype, weight_bits, convolves, warpgroups = variety
    if not product.macs:
        return Tiling()
    constants, sms, width = hardware.forecast, hardware.sms or 1, BITS[dtype] / 8
    run, share = _as_run(product, convolves, dtype, hardware)
    rate = hardware.sustained_tflops(dtype) * share * 1e9
    l2_rate = hardware.l2_bandwidth_gbs * 1e6
    long, short, depth = max(run.m, run.n), min(run.m, run.n), run.k * run.taps
    waiting_ms = depth * width / 2 * constants.step_ns * hardware.pace / 1e6
    if warpgroups:
        l2_rate *= constants.multicast
    else:
        rate *= constants.warp_rate
    if stem := convolves and is_stem(product):
        waves = math.ceil(_usual_tiles(run) / sms)
        tap_ns = constants.stem_tap_ns if product.n <= _STEM_FILTERS else constants.patch_tap_ns * waves
        waiting_ms = product.taps * tap_ns * hardware.pace / 1e6
    elif product.batch == 1 and (product.k % 8 or product.n % 8):
        slowed = constants.odd_channels if convolves else constants.unaligned
        l2_rate /= slowed
        waiting_ms *= slowed if product.k % 8 else 1
    elif product.k * width % _LINE_BYTES:
        l2_rate /= constants.off_line

    best, least, waste = Tiling(), math.inf, _waste(product, run, sms)
    for rows, columns in _WARPGROUP_TILES if warpgroups else _TILES:
        tiles = math.ceil(long / rows) * math.ceil(short / columns) * run.batch
        inputs, outputs = (rows, columns) if run.m >= run.n else (columns, rows)
        tile_bytes = (inputs * width + outputs * weight_bits / 8) * depth
        all_ms = tiles * tile_bytes / (l2_rate * constants.loading)
        for split in _SPLITS if 2 * tiles <= sms and not stem else _SPLITS[:1]:
            slots = padded(tiles * split, sms)  # in whole waves
            tensor_ms = 2 * slots * rows * columns * (depth / split + constants.tile_depth) / rate
            busiest_ms = slots * tile_bytes / split / (l2_rate * constants.sm_loading)
            loading_ms = math.hypot(max(all_ms, busiest_ms), waiting_ms / split)
            fixed_ms = constants.split_us * hardware.pace / 1e3 if split > 1 else 0.0
            if (time := max(tensor_ms, loading_ms) + fixed_ms) < least:
                least, best = time, Tiling(tensor_ms, loading_ms, fixed_ms, tiles * tile_bytes, waste)
    return best._replace(tensor_ms=max(best.tensor_ms, 2 * product.macs / hardware.matrix_tflops(dtype) / 1e9))


def _usual_tiles(run: Product) -> int:
    return math.ceil(run.m / USUAL_TILE) * math.ceil(run.n / USUAL_TILE) * run.batch


def _waste(product: Product, run: Product, sms: int) -> Limit | None:
    if _usual_tiles(run) < FILLED * sms:
        return Limit.TILES
    return Limit.PADDING if run.macs >= 2 * product.macs else None


def _as_run(product: Product, convolves: bool, dtype: DType, hardware: Hardware) -> tuple[Product, float]:
    """The product with the zeros that its kernel adds, and the share of the sustained rate that the kernel reaches."""
    constants, step, quantized = hardware.forecast, _STEP_BITS // max(BITS[dtype], 8), BITS[dtype] <= 8
    run = product._replace(k=padded(product.k, step))
    if not convolves:
        share = {DType.INT8: constants.matmul_int8, DType.FP8: constants.matmul_fp8}.get(dtype, constants.matmul)
    elif product.batch > 1:
        share = constants.grouped * (constants.conv_int8 / constants.conv if quantized else 1)
        groups = max(_GROUP_BLOCK // product.k, 1)
        run = run._replace(
            n=product.n * groups, k=padded(product.k * groups, step), batch=math.ceil(product.batch / groups)
        )
    elif is_stem(product):
        share = constants.stem_int8 if quantized else constants.stem
        has_own_kernel = product.taps <= _STEM_TAPS and (product.taps % 2 or not quantized)
        run = run._replace(k=STEM_CHANNELS if has_own_kernel else padded(product.k, ALIGNMENT[dtype]))
    else:
        share = constants.conv_int8 if quantized else constants.conv
    return run, share * (constants.conv_fp32 / constants.conv if dtype == DType.FP32 else 1)
