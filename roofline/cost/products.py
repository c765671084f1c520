"""What a convolution, a matrix product or a recurrent layer asks of the GPU, on the kernel that suits it best."""

import math
from collections.abc import Iterator

from roofline.cost.estimate import estimate_ms
from roofline.cost.streaming import cuda_ms, fixed_ms, l2_ms, start_up_ms
from roofline.cost.tiling import Tiling, Variety, best_tiling, is_stem
from roofline.cost.traffic import Stored, by_role
from roofline.layers.layer import Layer
from roofline.opspec import Product
from roofline.result.demand import Demand
from roofline.target.target import Target
from roofline.terms import BITS, Family, Role

_PASSES_OF_1D = 3  # the activation, and a reformat on each side of it


def product_demand(layer: Layer, target: Target, dram_ms: float, sizes: Stored) -> Demand:
    """Of one trip. TensorRT times its kernels and takes the fastest, and so does this."""
    demand = _demand(layer, target, dram_ms, sizes, warpgroups=False)
    if not _has_warpgroup_kernel(layer, target):
        return demand
    return min(demand, _demand(layer, target, dram_ms, sizes, warpgroups=True), key=estimate_ms)


def loaded_bytes(layer: Layer, target: Target) -> float:
    """Each tile loads its own operands, so a product reads them many times."""
    return sum([tiling.loaded_bytes * repeats for tiling, repeats in _tilings(layer, target, warpgroups=False)])


def _has_warpgroup_kernel(layer: Layer, target: Target) -> bool:
    if target.constants.multicast == 1 or layer.family == Family.RECURRENT:
        return False
    if layer.family != Family.CONV or not layer.products:
        return True
    adds_residual = sum(operand.role == Role.INPUT for operand in layer.operands) > 1
    return not is_stem(layer.products[0]) and (target.tensorrt.kernels.convolutions_take_any_tail or not adds_residual)


def _demand(layer: Layer, target: Target, dram_ms: float, sizes: Stored, *, warpgroups: bool) -> Demand:
    hardware, constants = target.device, target.constants
    launch_ms = fixed_ms(hardware, constants.pipeline_us + (constants.setup_us if warpgroups else 0))
    launch_ms += fixed_ms(hardware) * _serial_steps(layer)
    tensor_ms, loading_ms, waste = 0.0, 0.0, None
    for tiling, repeats in _tilings(layer, target, warpgroups=warpgroups):
        tensor_ms += tiling.tensor_ms * repeats
        loading_ms += tiling.loading_ms * repeats
        launch_ms += tiling.fixed_ms * repeats
        waste = tiling.waste

    _, _, written = by_role(layer, sizes)
    beside = [size for operand, size in zip(layer.operands, sizes) if operand.role == Role.INPUT][1:]
    residual = sum(beside) if any(operand.role == Role.WEIGHT for operand in layer.operands) else 0
    loading_ms += l2_ms(hardware, written + residual, constants.contracting)

    launch_ms += start_up_ms(layer, hardware, sizes)
    vector_ms = cuda_ms(hardware, layer.vector_flops, constants.vector)
    if passes := _passes_after(layer, target, warpgroups=warpgroups):
        launch_ms += passes * fixed_ms(hardware)
        epilogue_ms = math.hypot(vector_ms, passes * l2_ms(hardware, 2 * written, constants.streaming))
        vector_ms = 0.0
    else:
        epilogue_ms = cuda_ms(hardware, layer.transcendentals, constants.epilogue)
    if BITS[layer.precision] == 8:
        results = sum([size * 8 / BITS[o.dtype] for o, size in zip(layer.operands, sizes) if o.role == Role.OUTPUT])
        epilogue_ms += cuda_ms(hardware, results, constants.requantizing)
    for weight in layer.operands:
        if weight.role == Role.WEIGHT and BITS[weight.dtype] < BITS[layer.precision] <= 16:
            vector_ms += cuda_ms(hardware, weight.bytes * 8 / BITS[weight.dtype], constants.widening)
    if not hardware.on_tensor_cores(layer.precision):
        tensor_ms, vector_ms = 0.0, math.hypot(tensor_ms, vector_ms)
    return Demand(launch_ms, tensor_ms, vector_ms, epilogue_ms, loading_ms, dram_ms, waste)


def _passes_after(layer: Layer, target: Target, *, warpgroups: bool) -> int:
    """Some kernels take only a Relu or a Clip. Any other activation is then a pass of its own over the result."""
    if layer.family != Family.CONV or not layer.activated or target.tensorrt.kernels.convolutions_take_any_tail:
        return 0
    if len(layer.operands[0].shape) == 3:
        return _PASSES_OF_1D
    product = layer.products[0]
    special = product.batch > 1 or (is_stem(product) and BITS[layer.precision] > 8)
    return 1 if warpgroups or special else 0


def _serial_steps(layer: Layer) -> int:
    """Each step of a recurrent layer waits for the one before."""
    return sum(product.batch for product in layer.products[1:]) if layer.family == Family.RECURRENT else 0


def _tilings(layer: Layer, target: Target, *, warpgroups: bool) -> Iterator[tuple[Tiling, int]]:
    """Each product's, and how often it runs."""
    weights = [BITS[operand.dtype] for operand in layer.operands if operand.role == Role.WEIGHT]
    variety = Variety(layer.precision, min([BITS[layer.precision], *weights]), layer.family == Family.CONV, warpgroups)
    products = layer.products
    if not products:  # a plugin's rule may give MACs and no shapes
        side = max(round(layer.macs ** (1 / 3)), 1)
        products = (Product(side, side, side),)
    for position, product in enumerate(products):
        repeats = 1
        if layer.family == Family.RECURRENT and position:
            product, repeats = product._replace(batch=1), product.batch
        elif layer.family == Family.MATMUL and not target.tensorrt.kernels.products_merge_rows:
            product = _by_leading_axes(product, layer)
        yield best_tiling(product, variety, target.device), repeats


def _by_leading_axes(product: Product, layer: Layer) -> Product:
    """One small product for each row of a channels-last map."""
    shape = layer.operands[0].shape if layer.operands else ()
    if len(shape) < 4 or product.batch > 1 or math.prod(shape[:-1]) != product.m:
        return product
    return product._replace(m=shape[-2], batch=product.m // shape[-2])
