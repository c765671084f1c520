"""The results of `sweep`, `size` and `diff`, as documents."""

from collections.abc import Callable, Iterator, Sequence

from roofline.grouping import grouped
from roofline.report.chart import PALETTE, Curve, LineChart, Shown, roof_guide, tflops
from roofline.report.document import Document, Mark, Table
from roofline.result.analysis import repeated_blocks
from roofline.result.studies import Change, DeviceFit, Diff, SizedModel, Sizing, Sweep, SweepPoint
from roofline.terms import Precision
from roofline.units import counted, duration, figure, rough, rough_duration, scaled, signed_duration, spelled_count

_NOTICEABLE = 0.005  # a smaller change gets no colour


def _several(names: Sequence[str]) -> str:
    return names[0] + (f" +{len(names) - 1}" if len(names) > 1 else "")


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
            _changes(sweep.changes, len(devices) > 1),
        ],
        charts=[*_curves(sweep), *(_paths(sweep, device) for device in devices)],
        notes=[*notes, *(sweep.range_advice.warnings if sweep.range_advice else ())],
        command=sweep.range_advice.trtexec if sweep.range_advice else "",
    )


def _memory(point: SweepPoint) -> str:
    return scaled(point.weight_bytes + point.activation_bytes, "B")


def _best(sweep: Sweep, several_devices: bool) -> Table:
    rows = []
    for point in sweep.best:
        run = sweep.results[point.result].run(point.precision)
        upper = rough_duration(run.forecast_high_ms) if run.forecast_high_ms else "-"
        row = [point.label, point.precision.upper(), rough_duration(point.forecast_ms), upper, rough(point.per_second)]
        rows.append([point.hardware, *row] if several_devices else [*row, _memory(point)])
    columns = ["Shape", "Run", ">Latency", ">Up to", ">A second"]
    return Table(
        "Best within the budget",
        ["Device", *columns] if several_devices else [*columns, ">Memory"],
        rows,
        marks={index: Mark.CHOSEN for index, point in enumerate(sweep.best) if point in sweep.chosen},
        legend="A marked row is the best of its precisions. Up to is the top of the forecast's interval, which holds "
        "four timings in five.",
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
        device,
        ["Shape", *(f">{name.upper()}" for name in precisions), ">Best, a second", ">Its memory"],
        [list(cells(row)) for row in shapes],
        marks={index: Mark.CHOSEN for index, row in enumerate(shapes) if any(point in chosen for point in row)},
        legend="The latency of each precision, and the samples a second of the fastest. Memory is the weights, the "
        "inputs and outputs, and the peak of the other activations, without TensorRT's workspace.",
    )


def _changes(changes: Sequence[Change], several_devices: bool) -> Table:
    rows = []
    for change in sorted(changes, key=lambda change: -change.share):
        at = _joined(f"batch {change.size}", change.series) if change.size else change.at
        row = [_several(change.layers), change.precision.upper(), f"{change.before} to {change.after}", at]
        rows.append([*row, change.hardware] if several_devices else row)
    columns = ["Layer", "Run", "Turns", "At"]
    return Table("Where layers change", [*columns, "Device"] if several_devices else columns, rows, ranked=True)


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
            what = ", in the fastest precision" + (f", on {points[0].hardware}" if several_series else "")
        else:
            lines = {line[0].precision.upper(): line for line in grouped(points, lambda point: point.precision)}
            what = ""
        latency = list(_lines(sweep, lines, lambda point: point.forecast_ms))
        if budget := sweep.latency_budget_ms:
            sizes = [x for curve in latency for x in curve.x]
            latency.append(Curve("Budget", (min(sizes), max(sizes)), (budget, budget), style=1, shown=Shown.GUIDE))
        yield LineChart(f"Latency{what}", sweep.axis, "ms", tuple(latency))
        throughput = tuple(_lines(sweep, lines, lambda point: point.per_second))
        yield LineChart(f"Throughput{what}", sweep.axis, "samples a second", throughput)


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
    curves = []
    for colour, group in enumerate(repeated_blocks(layer for layer in runs[-1].layers if layer.flops)[: len(PALETTE)]):
        path = [(p.label, x) for p, layers in zip(points, by_name) if (x := layers.get(group[0].name)) and x.flops]
        xs, ys = tuple(x.intensity for _, x in path), tuple(tflops(x, x.ms) for _, x in path)
        curves.append(Curve(_several([x.name for x in group]), xs, ys, colour, hover=tuple(label for label, _ in path)))
    hardware = sweep.results[last.result].hardware
    guide = roof_guide(hardware, runs[-1].main_precision(), curves)
    return LineChart(
        _joined(f"Layers' paths on {device}", last.precision.upper(), last.series),
        "FLOP/byte",
        "TFLOP/s",
        (guide, *curves),
    )


def sizing_document(sizing: Sizing) -> Document:
    fits = sorted(sizing.devices, key=lambda fit: (fit.rank, fit.dense_tops))
    marks = {index: Mark.CHOSEN for index, fit in enumerate(fits) if fit.name == sizing.smallest}
    names = " and ".join(model.name for model in sizing.models) or f"{spelled_count(sizing.parameters)} parameters"
    return Document(
        title=f"{names} at {sizing.fps * sizing.streams:,g} frames a second, in {sizing.precision.upper()}",
        facts=[_described(model, sizing) for model in sizing.models],
        verdict=sizing.verdict,
        tables=[_fits(fits, marks), _data_sheets(sizing, fits, marks)],
        notes=sizing.notes,
    )


def _described(model: SizedModel, sizing: Sizing) -> str:
    name = f"{model.name}: " if len(sizing.models) > 1 else ""
    tokens = f" of {counted(sizing.tokens, 'token')}" if sizing.tokens else ""
    return (
        f"{name}{spelled_count(model.parameters)} parameters, {scaled(model.ops_per_frame, 'OP')} a frame{tokens}; "
        f"{counted(model.streams, 'stream')} at {model.fps:g} frames a second, in batches of {model.batch:,}."
    )


def _fits(fits: Sequence[DeviceFit], marks: dict[int, Mark]) -> Table:
    forecast = any(fit.forecast_fps for fit in fits)
    rows = [
        [
            fit.name.removeprefix("Jetson ").removeprefix("GeForce "),
            fit.fit or "-",
            rough(fit.forecast_fps) if fit.forecast_fps else figure(fit.fps),
            _interval(fit) if forecast else fit.limit,
            _margin(fit.margin),
            f"{fit.needed:,}",
        ]
        for fit in fits
    ]
    source = "the forecast for one device, and four timings in five fall in its interval" if forecast else "the ceiling"
    return Table(
        "Devices, the smallest first",
        ["Device", "Verdict", ">Frames/s", ">Interval" if forecast else "Limit", ">Margin", ">Needed"],
        rows,
        marks=marks,
        legend=f"Frames/s is {source}. The margin is over the rate that is asked for. Needed is how many devices share "
        "the streams.",
    )


def _interval(fit: DeviceFit) -> str:
    low, high = fit.forecast_fps_low, fit.forecast_fps_high
    return f"{rough(low)}-{rough(high)}" if low and high else "-"


def _margin(margin: float | None) -> str:
    return "-" if margin is None else f"{margin:+,.0%}"


def _data_sheets(sizing: Sizing, fits: Sequence[DeviceFit], marks: dict[int, Mark]) -> Table:
    advertised = sizing.precision == Precision.INT8  # the only one that is advertised
    rows = []
    for fit in fits:
        sizes = [fit.dense_tops, *([fit.advertised_tops] if advertised else []), fit.bandwidth_gbs]
        memory = f"{fit.memory_gb:g}" if fit.memory_gb else "-"
        rows.append([fit.hw or fit.name, *(figure(size) if size else "-" for size in sizes), memory])
        rows[-1] += [figure(fit.fps), fit.limit]
    rates = [">Dense TOPS", ">Advertised"] if advertised else [">Dense TFLOP/s"]
    return Table(
        f"Data sheets, in {sizing.precision.upper()}",
        ["--hw", *rates, ">GB/s", ">GB", ">Ceiling", "Limit"],
        rows,
        marks=marks,
        legend=f"The ceiling is the frames a second at {sizing.utilization:.0%} of the dense rate, or at all of the "
        "bandwidth, whichever is the limit.",
    )


def diff_document(diff: Diff) -> Document:
    return Document(
        title=f"Comparison of {diff.subject}" if diff.subject else "Comparison",
        facts=[f"A is {diff.before}.", f"B is {diff.after}."],
        verdict=diff.verdict,
        tables=[_run_changes(diff), _layer_changes(diff)],
        notes=diff.notes,
    )


def _direction(changes: Sequence[float]) -> dict[int, Mark]:
    noticeable = {index: change for index, change in enumerate(changes) if abs(change) >= _NOTICEABLE}
    return {index: Mark.WORSE if change > 0 else Mark.BETTER for index, change in noticeable.items()}


def _run_changes(diff: Diff) -> Table:
    rows = [
        [
            " to ".join(dict.fromkeys((run.before.upper(), run.after.upper()))),
            duration(run.before_ms),
            duration(run.after_ms),
            f"{run.change:+.1%}",
            _joined("shipped" if run.shipped else "", run.note, "" if run.gated else "not judged"),
        ]
        for run in diff.runs
    ]
    return Table(
        "Runs",
        ["Precision", ">A", ">B", ">Change", "What it is"],
        rows,
        marks=_direction([run.change if run.gated else 0 for run in diff.runs]),
        legend="Shipped is the run that each would be deployed as. A run is not judged where a measurement, or a graph "
        "that is converted already, says more than it does.",
    )


def _layer_changes(diff: Diff) -> Table:
    changes = [change for change in diff.layers if change.delta_ms or change.note]
    shares = [change.delta_ms / change.before_ms if change.before_ms else None for change in changes]
    rows = [
        [
            change.name or _several(change.after or change.before),
            duration(change.before_ms),
            duration(change.after_ms),
            signed_duration(change.delta_ms, measured=True),
            "-" if share is None else f"{share:+,.0%}",
            change.note,
        ]
        for change, share in zip(changes, shares)
    ]
    return Table(
        "Largest changes",
        ["Layer", ">A", ">B", ">Change", ">Of A", "What changed"],
        rows,
        ranked=True,
        marks=_direction([1 if share is None else share for share in shares]),
        legend="Layers that share an ONNX node are one row, however each side fused them.",
    )
