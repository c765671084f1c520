"""Numbers as they read in a sentence or a table. `report/templates/units.js` is the twin of this file.

A forecast is good to 10-30%, so it is shown with two significant digits: those are the `rough` forms. Counts, roofline
times and measured times keep three.
"""

import math
from collections.abc import Callable, Sequence


def figure(value: float) -> str:
    """Three significant digits, never in exponent form."""
    size = abs(value)
    return f"{value:,.0f}" if size >= 99.95 or not size else f"{value:.1f}" if size >= 9.995 else f"{value:.2f}"


def rough(value: float) -> str:
    """Two significant digits, never in exponent form: 1,300 or 13 or 0.013."""
    if not value or not math.isfinite(value):
        return f"{value:.0f}"
    rounded = float(f"{value:.2g}")
    decimals = max(1 - math.floor(math.log10(abs(rounded))), 0)
    return f"{rounded:,.{decimals}f}"


def duration(ms: float) -> str:
    """Of a roofline, a measurement or a budget."""
    return _in_its_unit(ms, figure, rounds_up_from=0.9995)


def rough_duration(ms: float) -> str:
    """Of a forecast, or of anything that is worked out from one."""
    return _in_its_unit(ms, rough, rounds_up_from=0.995)


def _in_its_unit(ms: float, digits: Callable[[float], str], rounds_up_from: float) -> str:
    if abs(ms) >= 1000 * rounds_up_from:
        return f"{digits(ms / 1000)} s"
    return f"{digits(ms)} ms" if abs(ms) >= rounds_up_from else f"{digits(ms * 1000)} µs"


def duration_as(ms: float, *, measured: bool) -> str:
    """For a time that may be either."""
    return duration(ms) if measured else rough_duration(ms)


def signed_duration(ms: float, *, measured: bool) -> str:
    return ("+" if ms > 0 else "") + duration_as(ms, measured=measured)


def unsigned_percent(share: float, *, measured: bool) -> str:
    """The size of a change: "46.6%", or "47%" between forecasts."""
    return f"{abs(share):,.1%}" if measured or abs(share) < 0.0995 else f"{rough(100 * abs(share))}%"


def signed_percent(share: float, *, measured: bool) -> str:
    return ("-" if share < 0 else "+") + unsigned_percent(share, measured=measured)


def rough_margin(share: float) -> str:
    """A difference to the nearest percent, and to at most two digits: "+4%" or "+150%"."""
    return f"{share:+.0%}" if abs(share) < 0.995 else signed_percent(share, measured=False)


def rough_range(low_ms: float, high_ms: float) -> str:
    """A forecast's interval: "1.1 to 1.5 ms", or "900 µs to 1.2 ms"."""
    low, high = rough_duration(low_ms), rough_duration(high_ms)
    number, unit = low.split()
    return f"{number if unit == high.split()[1] else low} to {high}"


def speedup(ratio: float, *, measured: bool = False) -> str:
    """As "1.4x", or "1.37x" where both times are `measured`."""
    return f"{figure(ratio) if measured else rough(ratio)}x"


def scaled(value: float, unit: str = "") -> str:
    """With a decimal prefix: `scaled(4.09e9, "MAC")` is "4.09 GMAC"."""
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size * 0.9995:
            return f"{figure(value / size)} {prefix}{unit}"
    return f"{value:.0f} {unit}".rstrip()


def spelled_count(count: float) -> str:
    """As a model's parameters are spoken of: "7.24 billion"."""
    for word, size in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if count >= size * 0.9995:
            return f"{figure(count / size)} {word}"
    return f"{count:,.0f}"


def dims(shape: Sequence[int]) -> str:
    """As trtexec spells a shape: 1x3x224x224."""
    return "x".join(str(size) if size >= 0 else "?" for size in shape) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
