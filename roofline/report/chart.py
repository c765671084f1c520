"""What a chart shows, apart from how it is drawn. matplotlib and the HTML report both draw from this."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from roofline.report.causes import cause_of
from roofline.result.analysis import HardwareSummary, LayerResult, Run
from roofline.terms import BITS, DType, Source, Term
from roofline.units import figure

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")


class Level(Term):
    """Where a layer's bytes are counted."""

    DRAM = "dram"
    L2 = "l2"
    TENSORS = "tensors"  # each read or written once, as the classic roofline has it


@dataclass(frozen=True)
class Roof:
    label: str
    precision: str
    tflops: float
    bandwidth_gbs: float
    ridge: float
    attainable: bool = False
    label_below: bool = False  # another roof runs just above it


@dataclass(frozen=True)
class Slope:
    """A memory's roof."""

    level: Level
    label: str
    bandwidth_gbs: float


@dataclass(frozen=True)
class Point:
    layer: int  # its place in `Run.kernels()`
    cause: str
    intensities: dict[Level, float]  # FLOPs for each byte, at each level where it moves any
    level: Level  # the memory whose roof is the lower one over it
    tflops: float  # at its measured time, or else its forecast
    forecast_tflops: float
    size: float  # its diameter, from 0 to 1
    narrow: bool  # it runs in 8 bits or fewer

    @property
    def intensity(self) -> float:
        return self.intensities[self.level]


@dataclass(frozen=True)
class RooflineChart:
    title: str
    roofs: tuple[Roof, ...]
    slopes: tuple[Slope, ...]  # DRAM's first
    points: tuple[Point, ...]
    no_flops_share: float  # of the time: layers that a log scale cannot show
    x_range: tuple[float, float]
    y_range: tuple[float, float]


class Shown(Term):
    DATA = "data"
    GUIDE = "guide"  # a roof or a budget
    CHOSEN = "chosen"  # a ring around each of its points


@dataclass(frozen=True)
class Curve:
    label: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    colour: int = 0  # a place in the palette
    style: int = 0  # solid, dashed, dotted...
    hover: tuple[str, ...] = ()
    shown: Shown = Shown.DATA


@dataclass(frozen=True)
class LineChart:
    """On log-log axes."""

    title: str
    x_label: str
    y_label: str
    curves: tuple[Curve, ...]
    caption: str = ""  # how to read it


def roofs(hardware: HardwareSummary, precisions: list[str]) -> list[Roof]:
    """The data sheet's for each precision, the CUDA cores', and what is attainable in the first precision."""

    def roof(label: str, precision: str, tflops: float, bandwidth: float, attainable: bool = False) -> Roof:
        unit = "TOP/s" if precision == DType.INT8 else "TFLOP/s"
        return Roof(
            f"{label} {figure(tflops)} {unit}", precision, tflops, bandwidth, tflops * 1000 / bandwidth, attainable
        )

    peaks, bandwidth, main = hardware.peak_tflops, hardware.bandwidth_gbs, precisions[0]
    found: dict[float, Roof] = {}
    for name in precisions:
        label = "FP32 (as TF32)" if name == DType.FP32 and "tf32" in peaks else name.upper()
        found.setdefault(hardware.matrix_tflops[name], roof(label, name, hardware.matrix_tflops[name], bandwidth))
    vector = peaks["fp32"] if main == DType.FP32 else peaks.get("fp16_cuda", peaks["fp32"])
    found.setdefault(vector, roof("CUDA cores", "", vector, bandwidth))
    rate, sustained = hardware.attainable.tflops.get(main), hardware.attainable.bandwidth_gbs
    listed = list(found.values())
    listed += [roof(f"attainable {main.upper()}", main, rate, sustained or bandwidth, True)] if rate else []
    return [replace(a, label_below=any(1 < b.tflops / a.tflops < 1.7 for b in listed)) for a in listed]


def roof_guide(hardware: HardwareSummary, precision: str, curves: Sequence[Curve]) -> Curve:
    """The data sheet's roof, as wide as the curves under it."""
    roof = roofs(hardware, [precision if precision in hardware.matrix_tflops else DType.FP32])[0]
    every = [roof.ridge, *(x for curve in curves for x in curve.x)]
    xs = (min(every) / 2, roof.ridge, max(every) * 2)
    return Curve(roof.label, xs, (xs[0] * roof.bandwidth_gbs / 1000, roof.tflops, roof.tflops), shown=Shown.GUIDE)


def tflops(layer: LayerResult, ms: float | None) -> float:
    return layer.flops / ms / 1e9 if ms else 0.0


def roofline_charts(hardware: HardwareSummary, runs: Sequence[Run]) -> list[RooflineChart]:
    """One for each run, all on the same axes."""
    slopes = [_slopes(run, hardware) for run in runs]
    points = [_points(run, own) for run, own in zip(runs, slopes)]
    every = [point for own in points for point in own]
    xs = [x for point in every for x in (point.intensity, point.intensities[Level.TENSORS])]
    x_range = min([1.0, *xs]) / 2, max([*map(hardware.ridge, hardware.matrix_tflops), *xs]) * 6
    top = max(hardware.matrix_tflops.values())
    y_range = min([top / 100, *(point.tflops for point in every)]) / 2, top * 2.5
    return [
        RooflineChart(
            title=f"{run.precision.upper()}, {'measured' if run.source == Source.MEASURED else 'forecast'}",
            roofs=tuple(roofs(hardware, _precisions(run, hardware))),
            slopes=own_slopes,
            points=own_points,
            no_flops_share=sum(x.ms for x in run.kernels() if x.bound and not x.flops) / (run.layers_ms or 1),
            x_range=x_range,
            y_range=y_range,
        )
        for run, own_slopes, own_points in zip(runs, slopes, points)
    ]


def _precisions(run: Run, hardware: HardwareSummary) -> list[str]:
    used = [run.main_precision(), *(layer.precision for layer in run.kernels() if layer.macs)]
    return [name for name in used if name in hardware.matrix_tflops] or [DType.FP32]


def _slopes(run: Run, hardware: HardwareSummary) -> tuple[Slope, ...]:
    dram = Slope(Level.DRAM, f"DRAM {figure(hardware.bandwidth_gbs)} GB/s", hardware.bandwidth_gbs)
    # The counters also see L2's traffic with itself, so counted bytes stand under the counters' own peak.
    counts = [(x.counters.l2_bytes, x.counters.l2_use, x.ms) for x in run.layers if x.counters]
    rates = [size / (use * ms * 1e6) for size, use, ms in counts if size and use and ms]
    l2 = statistics.median(rates) if rates else hardware.l2_bandwidth_gbs
    return (dram, Slope(Level.L2, f"L2 {figure(l2)} GB/s{' as counted' if rates else ''}", l2)) if l2 else (dram,)


def _points(run: Run, slopes: Sequence[Slope]) -> tuple[Point, ...]:
    longest = max((layer.ms for layer in run.kernels()), default=0)
    points = []
    for index, layer in enumerate(run.kernels()):
        if not (layer.bound and layer.flops and layer.bytes and layer.ms):
            continue
        moved = {Level.DRAM: layer.dram_bytes, Level.L2: layer.l2_bytes, Level.TENSORS: layer.bytes}
        intensities = {level: layer.flops / size for level, size in moved.items() if size}
        heights = {s.level: intensities[s.level] * s.bandwidth_gbs for s in slopes if s.level in intensities}
        level = min(heights, key=heights.__getitem__, default=Level.TENSORS)
        speeds = tflops(layer, layer.ms), tflops(layer, layer.forecast_ms)
        size, narrow = (layer.ms / longest) ** 0.5, BITS[layer.precision] <= 8
        points.append(Point(index, cause_of(layer), intensities, level, *speeds, size, narrow))
    return tuple(points)
