"""How far a forecast may be off, from the errors that `benches/fit_forecast.py` found."""

from collections.abc import Sequence

from roofline.result.analysis import LayerResult
from roofline.target.constants import Constants
from roofline.terms import BITS, DType, Family, Role

_TIMED_TYPES = (DType.FP32, DType.FP16, DType.INT8)
_UNTIMED_FAMILIES = (Family.RECURRENT, Family.SCATTER, Family.OTHER)


def interval_ms(layers: Sequence[LayerResult], constants: Constants) -> tuple[float, float]:
    """Errors go together across a model's layers, so their ends add up."""
    timed = [layer for layer in layers if _was_timed(layer)]
    timed_ms = sum(layer.forecast_ms or 0 for layer in timed)
    untimed_ms = sum(layer.forecast_ms or 0 for layer in layers) - timed_ms
    share = launch_share(timed)
    low, high = _mixed(constants.low, constants.launch_low, share), _mixed(constants.high, constants.launch_high, share)
    return (
        timed_ms * low + untimed_ms * min(low, constants.untimed_low),
        timed_ms * high + untimed_ms * max(high, constants.untimed_high),
    )


def gain_interval(gain: float, share: float, constants: Constants) -> tuple[float, float]:
    """Of INT8 over an FP16 run that has this `launch_share`."""
    low = _mixed(constants.gain_low, constants.launch_gain_low, share)
    return gain * low, gain * _mixed(constants.gain_high, constants.launch_gain_high, share)


def launch_share(layers: Sequence[LayerResult]) -> float:
    """Of their forecast, what is the kernels' fixed cost."""
    forecast_ms = sum(layer.forecast_ms or 0 for layer in layers)
    launch_ms = sum(layer.demand.launch_ms for layer in layers if layer.demand and layer.forecast_ms)
    return min(launch_ms / forecast_ms, 1.0) if forecast_ms else 0.0


def _mixed(of_work: float, of_launches: float, share: float) -> float:
    return of_work * (1 - share) + of_launches * share


def _was_timed(layer: LayerResult) -> bool:
    """Whether such layers are among those that the constants were fitted to."""
    if layer.precision not in _TIMED_TYPES or layer.family in _UNTIMED_FAMILIES:
        return False
    return not any(BITS[operand.dtype] < 8 and operand.role == Role.WEIGHT for operand in layer.operands)
