"""The kernels that TensorRT can run quantized, each with the Q/DQ pairs that make it do so."""

from roofline.layers.engine import Engine
from roofline.layers.kernel import CONTRACTIONS, Kernel
from roofline.layers.placement import INT4_BLOCK, Placement
from roofline.opspec import Trait
from roofline.terms import FLOATS, DType, Family


def candidates(engine: Engine, dtype: DType) -> dict[Kernel, Placement]:
    """`dtype` is INT8 or FP8, or INT4 for the weights alone."""
    return {kernel: pairs for kernel in engine.kernels if (pairs := pairs_for(engine, kernel, dtype))}


def pairs_for(engine: Engine, kernel: Kernel, dtype: DType) -> Placement | None:
    """None if the kernel cannot run in this type."""
    return _pairs(kernel, dtype) if _is_eligible(engine, kernel) and _exists(engine, kernel, dtype) else None


def _is_eligible(engine: Engine, kernel: Kernel) -> bool:
    """A float kernel, outside any body, that either has stored weights or works on feature maps."""
    lead = kernel.lead
    if lead in engine.flow.workload.trips or not kernel.inputs:
        return False
    if not all(access.tensor.dtype in FLOATS for access in (*kernel.inputs, *kernel.outputs)):
        return False
    if kernel.family not in CONTRACTIONS:
        plain = all(node.has(Trait.INT8) and node.attrs.get("mode") != "cubic" for node in kernel.nodes)
        return plain and kernel in engine.signatures.on_feature_maps
    if kernel.family == Family.ATTENTION or not lead.has(Trait.INT8) or not kernel.products:
        return False
    x, weight = lead.inputs[0], lead.input(1)
    return not x.constant and weight.constant and (kernel.family != Family.MATMUL or len(weight.shape) == 2)


def _exists(engine: Engine, kernel: Kernel, dtype: DType) -> bool:
    if dtype == DType.INT8:
        if kernel.family != Family.MATMUL and not engine.tensorrt.kernels.int8_convolutions:
            return False
        return engine.signatures.can_quantize(kernel) and not _has_no_int8_tail(engine, kernel)
    if kernel.family == Family.MATMUL:
        return dtype == DType.FP8 or kernel.products[0].k % INT4_BLOCK == 0
    if kernel.family == Family.CONV and dtype == DType.FP8:
        product, rules = kernel.products[0], engine.tensorrt.kernels
        aligned = product.k % rules.fp8_conv_channels == 0 and product.n % rules.fp8_conv_channels == 0
        return aligned and product.batch == 1 and product.taps <= rules.fp8_conv_taps
    return False


def _has_no_int8_tail(engine: Engine, kernel: Kernel) -> bool:
    """TensorRT would fuse the activation, and then fail for want of a kernel."""
    multiple = engine.tensorrt.kernels.int8_activated_group
    return kernel.activated and any(p.batch > 1 and (p.k % multiple or p.n % multiple) for p in kernel.products)


def _pairs(kernel: Kernel, dtype: DType) -> Placement:
    weights = {edge: dtype for access in kernel.weights if access.multiplied for edge in access.edges}
    if dtype == DType.INT4:
        return Placement(weights=weights)
    # A convolution's residual must be quantized with it. A transformer's residual stream must not.
    inputs = [access for access in kernel.inputs if access.multiplied or kernel.family != Family.MATMUL]
    edges = {edge for access in inputs for edge in access.edges}
    # TensorRT wants a pair right before the product, even after a Pad that it absorbs.
    edges |= {(name, 0) for name, _ in weights}
    return Placement(dtype, frozenset(edges), weights)
