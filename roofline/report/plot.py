"""Charts as PNG, SVG or PDF."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from roofline.grouping import grouped
from roofline.report.causes import CAUSES, shares_by_cause
from roofline.report.chart import PALETTE, Curve, Level, LineChart, RooflineChart, Shown, roofline_charts
from roofline.report.text import printable, shortened
from roofline.result.analysis import Result, Run
from roofline.units import duration_as, figure

_INK = "#333333"
_STYLES = ("-", "--", ":", "-.")


def render_roofline(result: Result, file_format: str) -> bytes:
    runs = result.distinct_runs()
    canvas, panels = _canvas(len(runs), share=True)
    batch = f", batch {result.model.batch}" if result.model.batch else ""
    partial = "" if result.model.complete else " (partial count)"
    canvas.suptitle(printable(f"{result.model.name} on {result.hardware.name}{batch}{partial}"), parse_math=False)
    for axes, run, chart in zip(panels, runs, roofline_charts(result.hardware, runs)):
        _draw_roofline(axes, run, chart)
    panels[0].set_ylabel("Speed (TFLOP/s)")
    return _encoded(canvas, file_format)


def render_lines(charts: Sequence[LineChart], file_format: str) -> bytes:
    canvas, panels = _canvas(len(charts), share=False)
    for axes, chart in zip(panels, charts):
        for curve in chart.curves:
            label = " " + shortened(printable(curve.label), 40)  # matplotlib hides a label that starts with "_"
            axes.plot(curve.x, curve.y, label=label if curve.label else None, **_look(curve))
        _add_ticks(axes)
        axes.set_title(printable(chart.title), parse_math=False, fontsize=10)
        axes.set_xlabel(printable(chart.x_label), parse_math=False)
        axes.set_ylabel(chart.y_label)
        for text in axes.legend(fontsize=7, frameon=False).get_texts():
            text.set_parse_math(False)
    return _encoded(canvas, file_format)


def _add_ticks(axes: Axes) -> None:
    """A short logarithmic axis may hold no power of ten."""
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if high < 6 * low:
            axis.set_major_locator(MaxNLocator(5))
        elif high < 100 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _look(curve: Curve) -> dict[str, Any]:
    if curve.shown == Shown.CHOSEN:
        return {"color": _INK, "linestyle": "", "marker": "o", "markersize": 11, "fillstyle": "none"}
    line = _STYLES[curve.style % len(_STYLES)]
    if curve.shown == Shown.GUIDE:
        return {"color": _INK, "linestyle": line}
    return {"color": PALETTE[curve.colour % len(PALETTE)], "linestyle": line, "marker": "o", "markersize": 3}


def _canvas(count: int, *, share: bool) -> tuple[Figure, list[Axes]]:
    columns = max(count, 1) if share or count <= 3 else 2
    rows = max(math.ceil(count / columns), 1)
    canvas = Figure(figsize=(max(5.2 * columns, 7), 4.8 * rows), layout="constrained")
    panels: list[Axes] = list(canvas.subplots(rows, columns, sharey=share, squeeze=False).flat)
    for spare in panels[max(count, 1) :]:
        spare.set_visible(False)
    for axes in panels:
        axes.set(xscale="log", yscale="log")
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axis.set_minor_formatter(NullFormatter())
    return canvas, panels


def _draw_roofline(axes: Axes, run: Run, chart: RooflineChart) -> None:
    _draw_roofs(axes, chart)
    for points in grouped(chart.points, lambda point: (point.narrow, point.level == Level.L2)):
        colours = [CAUSES[point.cause].colour for point in points]
        hollow = points[0].level == Level.L2
        axes.scatter(
            [point.intensity for point in points],
            [point.tflops for point in points],
            [(4 + 14 * point.size) ** 2 for point in points],
            marker="D" if points[0].narrow else "o",
            alpha=0.7,
            facecolors="none" if hollow else colours,
            edgecolors=colours if hollow else "white",
            linewidths=1.8 if hollow else 0.5,
        )
    keys = [
        Patch(color=CAUSES[cause].colour, label=f"{CAUSES[cause].label} {share:.0%}")
        for cause, share in shares_by_cause(run.kernels()).items()
        if share >= 0.005
    ]
    title = "Limit, by time"
    if any(region.parts for region in run.regions()):
        title += "\n(estimated inside opaque regions)"
    axes.legend(handles=keys, title=title, loc="upper left", fontsize=8, title_fontsize=8, frameon=False)
    hidden = ""
    if chart.no_flops_share > 0.005:
        hidden = f"\nnot shown: layers with no FLOPs, {chart.no_flops_share:.0%} of the time"
    if any(point.narrow for point in chart.points):
        hidden = f"\n◆ runs in 8 bits, ● in floats{hidden}"
    moved = "byte of DRAM (filled) or L2 (hollow), whichever is busier" if len(chart.slopes) > 1 else "byte"
    axes.set(xlim=chart.x_range, ylim=chart.y_range, xlabel=f"FLOPs per {moved}{hidden}")
    time = duration_as(run.ms, measured=run.measured)
    axes.set_title(printable(f"{chart.title} {time}"), fontsize=10, parse_math=False)


def _draw_roofs(axes: Axes, chart: RooflineChart) -> None:
    left, right = chart.x_range
    main = chart.roofs[0]
    for position, roof in enumerate(chart.roofs):
        colour = "#888888" if position else _INK
        heights = [left * roof.bandwidth_gbs / 1000, roof.tflops, roof.tflops]
        line = ":" if roof.attainable else "-"
        axes.plot([left, roof.ridge, right], heights, line, color=colour, linewidth=1.2, zorder=1.5 if position else 2)
        axes.text(
            right,
            roof.tflops * (0.93 if roof.label_below else 1.04),
            roof.label,
            color=colour,
            fontsize=8,
            ha="right",
            va="top" if roof.label_below else "bottom",
        )
    for slope in chart.slopes:
        rate = slope.bandwidth_gbs / 1000
        if slope.level == Level.L2:
            axes.plot(
                [left, main.tflops / rate, main.ridge],
                [left * rate, main.tflops, main.tflops],
                "--",
                color=_INK,
                linewidth=1.2,
            )
        height = max(left * rate * 3, chart.y_range[0] * 4)
        axes.text(
            height / rate,
            height * 1.08,
            slope.label,
            color=_INK,
            fontsize=8,
            rotation=math.degrees(math.atan(rate)),
            transform_rotates_text=True,
            rotation_mode="anchor",
            ha="center",
            va="bottom",
        )
    axes.vlines(main.ridge, chart.y_range[0], main.tflops, "#bbbbbb", "--", linewidth=0.8)
    axes.text(main.ridge, chart.y_range[0] * 1.15, f" ridge {figure(main.ridge)}", color="#666666", fontsize=8)


def _encoded(canvas: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        canvas.savefig(content, format=file_format, dpi=130)
    return content.getvalue()
