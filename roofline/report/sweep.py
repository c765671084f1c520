"""The result of `sweep`, as a document."""

from collections.abc import Callable, Iterator, Sequence

from roofline.grouping import grouped
from roofline.paths import folded_module, path_of
from roofline.report.chart import PALETTE, Curve, LineChart, Shown, roof_guide, tflops
from roofline.report.document import Document, Mark, Table
from roofline.result.analysis import ModelSummary, repeated_blocks
from roofline.result.studies import Change, Sweep, SweepPoint
from roofline.terms import Precision
from roofline.units import (
    counted,
    duration,
    rough,
    rough_duration,
    rough_range,
    scaled,
    spelled_count,
)


def _several(names: Sequence[str], model: ModelSummary) -> str:
    return path_of(names[0], model.modules.get(names[0], "")) + (f" ×{len(names):,}" if len(names) > 1 else "")


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def sweep_document(sweep: Sweep) -> Document:
    model = sweep.results[0].model
    devices = list(dict.fromkeys(point.hardware for point in sweep.points))
    budget = f", within a budget of {duration(sweep.latency_budget_ms)}" if sweep.latency_budget_ms else ""
    notes = [
        f"{name} is a shape tensor: its values set shapes. The other inputs hold data." for name in sweep.shape_tensors
    ]
    notes += dict.fromkeys(f"{r.hardware.name}: {r.hardware.validation}" for r in sweep.results)
    notes += dict.fromkeys(note for result in sweep.results for note in result.model.notes)
    return Document(
        title=f"Sweep of {model.name} on {'; '.join(devices) if len(devices) < 4 else counted(len(devices), 'device')}",
        facts=[f"{spelled_count(model.parameters)} parameters. Forecasts by {sweep.axis}{budget}."],
        verdict=sweep.verdict,
        tables=[
            _best(sweep, len(devices) > 1),
            *(_times(sweep, device) for device in devices),
            _changes(sweep.changes, model, len(devices) > 1),
        ],
        charts=[*_curves(sweep), *(_paths(sweep, device) for device in devices)],
        notes=[*notes, *(sweep.range_advice.warnings if sweep.range_advice else ())],
        command=sweep.range_advice.trtexec if sweep.range_advice else "",
    )


def _memory(point: SweepPoint) -> str:
    return scaled(point.weight_bytes + point.activation_bytes, "B")


def _best(sweep: Sweep, several_devices: bool) -> Table:
    points = [point for own in grouped(sweep.best, lambda point: point.hardware) for point in own]
    rows = []
    for point in points:
        likely = rough_range(*interval) if (interval := sweep.likely_ms(point)) else "-"
        shape = _joined(point.hardware.removeprefix("Jetson ") if several_devices else "", point.label)
        time, rate = rough_duration(point.forecast_ms), rough(point.per_second)
        row = [shape, point.precision.upper(), time, likely, rate]
        rows.append(row if several_devices else [*row, _memory(point)])
    columns = ["Shape", "Run", ">Forecast", ">Likely", ">Samples/s"]
    return Table(
        "The best of each precision within the budget",
        columns if several_devices else [*columns, ">Memory"],
        rows,
        marks={index: Mark.CHOSEN for index, point in enumerate(points) if point in sweep.chosen},
        meanings={"Forecast": "the latency of one batch", "Likely": "set to hold four timings in five"},
        legend="A marked row is the best of its precisions.",
    )


def _times(sweep: Sweep, device: str) -> Table:
    points = [point for point in sweep.points if point.hardware == device]
    precisions = list(dict.fromkeys(point.precision for point in points))
    shapes = grouped(points, lambda point: point.label)
    chosen = sweep.chosen if sweep.axis == "batch" else ()

    def cells(row: list[SweepPoint]) -> Iterator[str]:
        fastest = min(row, key=lambda point: (point.fits is False, point.forecast_ms))
        yield fastest.label
        yield from (rough_duration(point.forecast_ms) if point.fits is not False else "no room" for point in row)
        yield from ("-" if fastest.fits is False else rough(fastest.per_second), _memory(fastest))

    return Table(
        f"Forecast latency on {device}",
        ["Shape", *(f">{name.upper()}" for name in precisions), ">Samples/s", ">Memory"],
        [list(cells(row)) for row in shapes],
        marks={index: Mark.CHOSEN for index, row in enumerate(shapes) if any(point in chosen for point in row)},
        meanings={
            "Samples/s": "in the fastest precision",
            "Memory": "its weights, inputs, outputs and peak of other activations, without TensorRT's workspace",
        },
    )


def _changes(changes: Sequence[Change], model: ModelSummary, several_devices: bool) -> Table:
    rows = []
    for change in sorted(changes, key=lambda change: -change.share):
        at = _joined(f"batch {change.size}", change.series) if change.size else change.at
        row = [_several(change.layers, model), change.precision.upper(), f"{change.before} to {change.after}", at]
        rows.append([*row, change.hardware] if several_devices else row)
    columns = ["Layer", "Run", "Turns", "At"]
    return Table(
        "Where layers change, the slowest first",
        [*columns, "Device"] if several_devices else columns,
        rows,
        ranked=True,
        meanings={
            "Turns": "its side of the ridge, or the precision that the plan gives it",
            "At": "from this shape on",
        },
    )


def _curves(sweep: Sweep) -> Iterator[LineChart]:
    """A chart's lines differ in one thing: the other sizes, or else the device, or else the precision."""
    several_series = len({point.series for point in sweep.points}) > 1
    for points in grouped(sweep.points, lambda point: point.hardware if several_series else ""):
        several_devices = len({point.hardware for point in points}) > 1
        if several_series or several_devices:
            shapes = grouped(points, lambda point: (point.hardware, point.label))
            fastest = [min(shape, key=lambda point: point.forecast_ms) for shape in shapes]
            groups = grouped(fastest, lambda point: (point.hardware, point.series))
            lines = {line[0].series if several_series else line[0].hardware: line for line in groups}
            what = ", in the fastest precision"
        else:
            lines = {line[0].precision.upper(): line for line in grouped(points, lambda point: point.precision)}
            what = ""
        where = "" if several_devices else f" on {points[0].hardware}"
        latency = list(_lines(sweep, lines, lambda point: point.forecast_ms))
        if budget := sweep.latency_budget_ms:
            sizes = [x for curve in latency for x in curve.x]
            latency.append(Curve("Budget", (min(sizes), max(sizes)), (budget, budget), style=1, shown=Shown.GUIDE))
        yield LineChart(f"Latency{where}", sweep.axis, "ms", tuple(latency), f"The forecast time of one batch{what}.")
        throughput = tuple(_lines(sweep, lines, lambda point: point.per_second))
        caption = f"By the forecast{what}." + (
            " Where it flattens, a larger batch only adds latency." if sweep.axis == "batch" else ""
        )
        yield LineChart(f"Throughput{where}", sweep.axis, "samples a second", throughput, caption)


def _lines(sweep: Sweep, lines: dict[str, list[SweepPoint]], value: Callable[[SweepPoint], float]) -> Iterator[Curve]:
    for index, (label, listed) in enumerate(lines.items()):
        curve = {(point.hardware, point.series, point.precision) for point in listed}
        found = [point for point in sweep.chosen if (point.hardware, point.series, point.precision) in curve]
        points = sorted({*listed, *found}, key=lambda point: point.size)
        yield Curve(
            label=label,
            x=tuple(point.size for point in points),
            y=tuple(map(value, points)),
            colour=index % len(PALETTE),
            style=index // len(PALETTE),
            hover=tuple(f"{point.label}, {point.precision.upper()}" for point in points),
        )
    devices = {point.hardware for points in lines.values() for point in points}
    chosen = [point for point in sweep.chosen if point.hardware in devices]
    if chosen and sweep.axis == "batch":
        yield Curve("Best", tuple(point.size for point in chosen), tuple(map(value, chosen)), shown=Shown.CHOSEN)


def _paths(sweep: Sweep, device: str) -> LineChart:
    """The heaviest layers on their way across the roofline, in FP16 if it was swept."""
    points = [point for point in sweep.points if point.hardware == device]
    last = next((point for point in reversed(points) if point.precision == Precision.FP16), points[-1])
    points = [point for point in points if (point.precision, point.series) == (last.precision, last.series)]
    runs = [sweep.results[point.result].run(last.precision) for point in points]
    by_name = [{layer.name: layer for layer in run.layers} for run in runs]
    model, curves = sweep.results[last.result].model, []
    for colour, group in enumerate(repeated_blocks(layer for layer in runs[-1].layers if layer.flops)[: len(PALETTE)]):
        path = [(p.label, x) for p, layers in zip(points, by_name) if (x := layers.get(group[0].name)) and x.flops]
        xs, ys = tuple(x.intensity for _, x in path), tuple(tflops(x, x.ms) for _, x in path)
        name = "/".join(folded_module(model.path(group[0])).split("/")[-3:]) + f" ({group[0].family})"
        curves.append(Curve(name, xs, ys, colour, hover=tuple(label for label, _ in path)))
    hardware = sweep.results[last.result].hardware
    guide = roof_guide(hardware, runs[-1].main_precision(), curves)
    return LineChart(
        _joined(f"The roofline on {device}", last.precision.upper(), last.series),
        "FLOP/byte",
        "TFLOP/s",
        (guide, *curves),
        f"Each line is one of the slowest layers as the {sweep.axis} grows. Under the slope, bandwidth bounds it.",
    )
