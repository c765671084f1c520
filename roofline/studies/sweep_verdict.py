"""What a sweep found, in sentences."""

from collections.abc import Iterator, Sequence

from roofline.grouping import grouped
from roofline.plan.planner import WORTHWHILE
from roofline.result.studies import Sweep, SweepPoint
from roofline.terms import Precision
from roofline.units import duration, rough, rough_duration, rough_range, scaled, speedup


def verdict(sweep: Sweep) -> Iterator[str]:
    if sweep.range_advice and sweep.range_advice.reason:
        yield sweep.range_advice.reason
    by_device = (point for points in grouped(sweep.points, lambda point: point.hardware) for point in points)
    for points in grouped(by_device, lambda point: (point.hardware, point.series)):
        place = ", ".join(filter(None, (points[0].hardware, points[0].series)))
        chosen = [p for p in sweep.chosen if (p.hardware, p.series) == (points[0].hardware, points[0].series)]
        if not chosen:
            answer = _why_nothing(points, sweep.latency_budget_ms)
        elif sweep.axis == "batch":
            answer = _best(chosen[0], sweep)
        else:
            answer = _along(chosen, sweep.latency_budget_ms)
        yield " ".join([f"{place}: {answer}", *_where_int8_pays(points), *_where_memory_ends(points)])
    slowest_ms = max((interval[1] for point in sweep.chosen if (interval := sweep.likely_ms(point))), default=0)
    if sweep.latency_budget_ms and slowest_ms > sweep.latency_budget_ms:
        yield "Where a likely range passes the budget, measure before you rely on it."
    if not all(result.model.complete for result in sweep.results):
        yield "Some nodes are uncounted, so the real times are longer."


def _on_its_curve(point: SweepPoint) -> str:
    return point.label.removesuffix(f", {point.series}")


def _at(point: SweepPoint) -> str:
    return f"a forecast {rough_duration(point.forecast_ms)} at {_on_its_curve(point)} in {point.precision.upper()}"


def _best(point: SweepPoint, sweep: Sweep) -> str:
    among = f"within {duration(sweep.latency_budget_ms)}" if sweep.latency_budget_ms else "of these"
    likely = f" (likely {rough_range(*interval)})" if (interval := sweep.likely_ms(point)) else ""
    return (
        f"the best {among} is batch {point.batch} in {point.precision.upper()}, "
        f"{rough(point.per_second)} samples a second at a forecast {rough_duration(point.forecast_ms)}{likely}."
    )


def _along(chosen: Sequence[SweepPoint], budget_ms: float | None) -> str:
    """Samples of different sizes are not compared."""
    if budget_ms:
        return f"the largest of these within {duration(budget_ms)} takes {_at(chosen[-1])}."
    return f"from {_at(chosen[0])} to {_at(chosen[-1])}." if len(chosen) > 1 else f"{_at(chosen[0])}."


def _why_nothing(points: Sequence[SweepPoint], budget_ms: float | None) -> str:
    fitting = [point for point in points if point.fits is not False]
    if not fitting or budget_ms is None:
        least = min(point.weight_bytes + point.activation_bytes for point in points)
        return f"nothing here fits in memory. The smallest takes {scaled(least, 'B')}."
    fastest = min(fitting, key=lambda point: point.forecast_ms)
    return f"nothing here runs within {duration(budget_ms)}. The fastest takes {_at(fastest)}."


def _where_int8_pays(points: Sequence[SweepPoint]) -> Iterator[str]:
    fp16 = {point.size: point.forecast_ms for point in points if point.precision == Precision.FP16}
    int8 = [point for point in points if point.precision == Precision.INT8 and fp16.get(point.size)]
    paying = [point for point in int8 if fp16[point.size] >= WORTHWHILE * point.forecast_ms]
    if paying:
        first = paying[0]
        how = "pays throughout, from" if len(paying) == len(int8) else "starts to pay at"
        yield f"INT8 {how} {_on_its_curve(first)} ({speedup(fp16[first.size] / first.forecast_ms)})."
    elif int8:
        yield "INT8 pays at none of these shapes."


def _where_memory_ends(points: Sequence[SweepPoint]) -> Iterator[str]:
    over = [point for point in points if point.fits is False]
    if 0 < len(over) < len(points):
        yield f"Memory runs out at {over[0].label} in {over[0].precision.upper()}."
