"""The planner's entry point."""

from dataclasses import replace

from roofline.layers.engine import Engine
from roofline.layers.kernel import CONTRACTIONS, Kernel
from roofline.layers.placement import Placement, combine
from roofline.opspec import Trait
from roofline.plan.candidates import candidates
from roofline.plan.cost import Cost
from roofline.plan.cut import fastest_kernels
from roofline.plan.pins import Pins
from roofline.scheme import Scheme
from roofline.terms import DType, Family

WORTHWHILE = 1.05  # a smaller speed-up is within the forecast's error, and not worth risking accuracy for


def choose_plan(engine: Engine, scheme: Scheme, cost: Cost, pins: Pins) -> Placement:
    """The placement in the scheme's types whose kernels and conversions cost least, however little it gains."""
    dtype = scheme.activations or DType.INT8
    if scheme.activations is None:  # narrower weights need no conversion, so all that can be narrowed are
        options = candidates(engine, scheme.weights or dtype)
        narrowed = [pairs for kernel, pairs in options.items() if pins.of(kernel) is None]
        return with_pins(engine, combine(dtype, narrowed), pins)
    options = {kernel: pairs for kernel, pairs in candidates(engine, dtype).items() if pins.of(kernel) in (None, dtype)}
    settled = combine(dtype, _pinned_products(engine, pins, but=dtype), pins.fp32)
    chosen = fastest_kernels(engine, cost, settled, options, [kernel for kernel in options if pins.of(kernel)])
    return combine(dtype, [settled, *(options[k] for k in chosen if _needs_pair(engine, k))], pins.fp32)


def with_pins(engine: Engine, placement: Placement, pins: Pins) -> Placement:
    """A given placement, such as a graph's own, changed only where it is pinned."""
    floats = {node.name for k in engine.kernels if pins.of(k) in (DType.FP16, DType.FP32) for node in k.nodes}
    kept = replace(
        placement,
        activations=frozenset(edge for edge in placement.activations if edge[0] not in floats),
        weights={edge: dtype for edge, dtype in placement.weights.items() if edge[0] not in floats},
    )
    return combine(placement.dtype, [kept, *_pinned_products(engine, pins)], pins.fp32)


def _pinned_products(engine: Engine, pins: Pins, but: DType | None = None) -> list[Placement]:
    """The pairs of the contractions that are pinned to a quantized type."""
    return [
        pairs
        for dtype in pins.quantized_types()
        if dtype != but
        for kernel, pairs in candidates(engine, dtype).items()
        if kernel.family in CONTRACTIONS and pins.of(kernel) == dtype
    ]


def _needs_pair(engine: Engine, kernel: Kernel) -> bool:
    """A lone MaxPool does not: TensorRT moves the next one up through it."""
    commutes = kernel.family == Family.POOL and kernel.lead.has(Trait.COMMUTES)
    return not commutes or len(engine.flow.readers[kernel.inputs[0].tensor]) > 1
