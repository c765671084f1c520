"""The textbook roofline: max(work / peak, bytes / bandwidth), from the data sheet."""

import functools
from collections.abc import Callable, Sequence

from roofline.cost.demand import l2_bytes
from roofline.cost.estimate import limit_of
from roofline.cost.forecast import Forecast, forecast_all, forecast_alone
from roofline.cost.interval import interval_ms
from roofline.layers.layer import Layer
from roofline.opspec import Product
from roofline.result.analysis import LayerResult, Run
from roofline.target.target import Target
from roofline.terms import Bound, Family, Precision, Source

# A layer's result, but for its names.
_Figures = Callable[..., LayerResult]


def place_all(layers: Sequence[Layer], target: Target, forecasts: Sequence[Forecast] = ()) -> list[LayerResult]:
    """Each layer of a whole model, in order: its point under the roof, and its forecast, if that is not given."""
    figures: dict[int, _Figures] = {}  # layers that share a forecast differ only in their names
    shared_ops: dict[tuple[str, ...], tuple[str, ...]] = {}
    placed = []
    for layer, forecast in zip(layers, forecasts or forecast_all(layers, target)):
        if id(forecast) not in figures:
            figures[id(forecast)] = _figures(layer, target, forecast)
        nodes, ops = tuple([node.name for node in layer.nodes]), tuple([node.op for node in layer.nodes])
        ops = shared_ops.setdefault(ops, ops)
        result = figures[id(forecast)]
        placed.append(result(name=layer.name, nodes=nodes, ops=ops, operands=layer.operands, reason=layer.reason))
    return placed


def place_alone(layer: Layer, target: Target) -> LayerResult:
    """A layer whose neighbours are not known."""
    return place_all([layer], target, [forecast_alone(layer, target)])[0]


def _figures(layer: Layer, target: Target, forecast: Forecast) -> _Figures:
    hardware = target.hardware
    macs, size = layer.macs * layer.trips, layer.bytes * layer.trips
    flops = 2 * macs + layer.vector_flops * layer.trips
    matrix_flops = 0 if layer.family == Family.DEPTHWISE else 2 * macs
    # Tensor cores and CUDA cores work side by side, so the slower of the two sets the floor.
    peak = hardware.vector_tflops(layer.precision)
    compute_ms = (flops - matrix_flops) / peak / 1e9
    if matrix_flops and (matrix_ms := matrix_flops / hardware.matrix_tflops(layer.precision) / 1e9) > compute_ms:
        compute_ms, peak = matrix_ms, hardware.matrix_tflops(layer.precision)
    memory_ms = size / hardware.bandwidth_gbs / 1e6
    return functools.partial(
        LayerResult,
        kind=layer.kind,
        family=layer.family,
        precision=layer.precision,
        macs=macs,
        flops=flops,
        matrix_flops=matrix_flops,
        bytes=size,
        intensity=flops / size if size else 0.0,
        bound=Bound.COMPUTE if flops and compute_ms >= memory_ms else Bound.BANDWIDTH,
        limit=limit_of(forecast.demand, forecast.ms),
        dram_bytes=round(forecast.dram_bytes * layer.trips),
        l2_bytes=round(l2_bytes(layer, target, forecast.sizes) * layer.trips),
        demand=forecast.demand,
        peak_tflops=peak,
        compute_ms=compute_ms,
        memory_ms=memory_ms,
        roofline_ms=max(compute_ms, memory_ms),
        forecast_ms=forecast.ms,
        arithmetic=_arithmetic(layer.products, layer.trips),
    )


def predicted_run(
    precision: str,
    layers: Sequence[Layer],
    target: Target,
    notes: Sequence[str] = (),
    forecasts: Sequence[Forecast] = (),
) -> Run:
    """Give the layers' `forecasts` if they are known already."""
    placed = tuple(place_all(layers, target, forecasts))
    low_ms, high_ms = interval_ms(placed, target.constants)
    return Run(
        precision=Precision(precision),
        source=Source.PREDICTED,
        tensorrt=target.tensorrt.name,
        roofline_ms=sum(layer.roofline_ms for layer in placed),
        forecast_ms=sum(layer.forecast_ms or 0 for layer in placed),
        forecast_low_ms=low_ms,
        forecast_high_ms=high_ms,
        notes=tuple(notes),
        layers=placed,
    )


@functools.lru_cache(maxsize=1024)
def _arithmetic(products: tuple[Product, ...], trips: int) -> str:
    if len(products) > 4:
        return f"{len(products)} products"
    terms = []
    for p in products:
        factors = [
            (p.batch, "products"),
            (p.m, "rows"),
            (p.n, "outputs"),
            (p.k, "inputs"),
            (p.taps, "taps"),
            (trips, "trips"),
        ]
        terms.append(" x ".join(f"{n:,} {what}" for n, what in factors if n > 1) or "1")
    return " + ".join(terms)
