"""Which of a result's runs would be deployed, and whether that one keeps a latency budget."""

from roofline.errors import RooflineError
from roofline.result.analysis import Result, Run
from roofline.terms import BITS, DType, Kind, Precision, Role, Source
from roofline.units import counted, duration, rough_duration

_NARROW = (Precision.INT8, Precision.FP8, Precision.INT4)


def recommended_run(result: Result) -> Run:
    """A measured one before any forecast. Of those, the one that the advice names, or else the fastest."""
    runs = [run for run in result.runs if run.source == Source.MEASURED] or result.runs
    advised = (run for run in runs if run.precision == result.advice.precision)
    return next(advised, min(runs, key=lambda run: run.ms))


def float_run(result: Result) -> Run:
    """What a float graph gives with no calibration: a run in 8 bits is only a plan until someone quantizes it."""
    floats = [run for run in result.runs if run.precision not in _NARROW]
    if not floats or any(run.source == Source.MEASURED for run in result.runs):
        return recommended_run(result)
    return next((run for run in floats if run.precision == Precision.FP16), min(floats, key=lambda run: run.ms))


def narrowest_bits(result: Result) -> int:
    """Of the graph itself, whatever its runs make of it: 32 for a plain export, and 8 or fewer if it is quantized."""
    if any("DequantizeLinear" in op for run in result.runs for layer in run.layers for op in layer.ops):
        return 8
    return min((BITS[dtype] for dtype in _types_in(_as_is(result))), default=32)


def converted_run(result: Result) -> Run | None:
    """For a graph that is quantized or in 16 bits already, its own run."""
    if narrowest_bits(result) >= 32:
        return None
    as_is = _as_is(result)
    types = _types_in(as_is)
    if any(run.source == Source.MEASURED for run in result.runs):
        return recommended_run(result)
    if DType.FP16 in types or DType.BF16 in types:
        return as_is
    # Its floats are FP32, and a build may still narrow them.
    narrow = [run for run in result.runs if run.precision in _NARROW and (not as_is or run.precision.value in types)]
    return next(iter(narrow), as_is or recommended_run(result))


def _as_is(result: Result) -> Run | None:
    return next((run for run in result.runs if run.precision == Precision.AS_IS and run.precision_known), None)


def _types_in(run: Run | None) -> set[DType]:
    """Those that it multiplies in, and that its products' weights are stored in."""
    kernels = [layer for layer in (run.kernels() if run else ()) if layer.kind == Kind.KERNEL]
    weights = {o.dtype for layer in kernels if layer.macs for o in layer.operands if o.role == Role.WEIGHT}
    return {layer.precision for layer in kernels} | (weights - {DType.BOOL})


def check_budget(result: Result, budget_ms: float) -> str:
    """Says how the recommended run keeps the budget, or raises."""
    run = recommended_run(result)
    measured = run.source == Source.MEASURED
    if not result.model.complete:
        nodes = counted(len(result.model.uncounted), "node")
        raise RooflineError(f"The count is partial ({nodes} uncounted), so the budget cannot be checked.")
    time = f"measured {duration(run.ms)}" if measured else f"forecast {rough_duration(run.ms)}"
    took = f"{run.precision.upper()} takes a {time}"
    if run.ms > budget_ms:
        raise RooflineError(f"{took}, over the budget of {duration(budget_ms)}.")
    kept = f"{took}, within the budget of {duration(budget_ms)}."
    if not measured and run.forecast_high_ms and run.forecast_high_ms > budget_ms:
        return f"{kept} But the forecast's interval reaches {rough_duration(run.forecast_high_ms)}: measure it."
    return kept
