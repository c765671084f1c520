"""The data behind an analysis's page: its runs, each with the layers that the page's script filters and draws.

An opaque region appears as its estimated parts, as it does in the headline.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import NamedTuple

from roofline.cost.gap import Gap, gap_of_layer, gap_of_run
from roofline.paths import folded_module, without_shared_start
from roofline.report.causes import cause_of
from roofline.report.chart import Point, RooflineChart, roofline_charts
from roofline.result.analysis import LayerResult, Result, Run, repeated_blocks
from roofline.terms import Kind, Precision, Term

_FULLY_NAMED = 3000  # of a run's layers. Past these the names of nodes and tensors would be most of the file.
_FIGURES_OF_LAYER = attrgetter(*(x.name for x in fields(LayerResult) if x.name not in ("name", "nodes", "operands")))
_FIGURES_OF_OPERAND = attrgetter("role", "shape", "dtype", "bytes")


class Basis(Term):
    """Where a time comes from."""

    FORECAST = "forecast"
    ESTIMATE = "estimate"  # a forecast share of an opaque region's measured time
    MEASURED = "measured"


@dataclass(frozen=True)
class Figures:
    """All of a layer but its names. The layers of repeated blocks share one."""

    layer: LayerResult
    ms: float
    basis: Basis
    cause: str
    gap: Gap
    point: Point | None


class Row(NamedTuple):
    """One layer. It is an array in the page's JSON, as there can be very many."""

    figures: int  # its place in `ShownRun.figures`
    block: int  # the same for the layers that fold into one row
    module: int  # its place in `ShownRun.modules`
    path: str
    name: str  # the engine's own, where that is not the path
    region: int | None  # its place in `ShownRun.regions`
    findings: list[int]  # the places of those that name it
    nodes: tuple[str, ...]
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class ShownRun:
    label: str
    precision: Precision
    types_known: bool  # or else its layers have the graph's own
    chart: RooflineChart  # its points are in `figures`
    gap: Gap
    regions: list[tuple[str, float | None]]  # the name and the measured time of each that is shown in parts
    modules: list[str]
    figures: list[Figures]
    rows: list[Row]


def runs_of(result: Result) -> list[Run]:
    """With the recommended plan, where that is none of the result's own runs."""
    return [*result.distinct_runs(), *filter(None, [result.advice.plan])]


def label_of(run: Run, result: Result) -> str:
    if not run.precision_known:
        return "Engine"
    name = "Its own types" if run.precision == Precision.AS_IS else run.precision.upper()
    plan = result.advice.plan
    if plan and any(other.precision == plan.precision == run.precision for other in result.runs):
        return f"{name}, planned" if run is plan else f"{name}, its own Q/DQ"
    return name


def shown_runs(result: Result) -> list[ShownRun]:
    runs = runs_of(result)
    charts = roofline_charts(result.hardware, runs)
    return [_shown(result, run, chart) for run, chart in zip(runs, charts)]


def _shown(result: Result, run: Run, chart: RooflineChart) -> ShownRun:
    layers = run.kernels()
    figures, places = _shared_figures(layers, chart)
    blocks = {id(layer): number for number, block in enumerate(repeated_blocks(layers)) for layer in block}
    modules: dict[str, int] = {}
    regions = [layer for layer in run.layers if layer.parts]
    named = [set(finding.layers) for finding in result.advice.findings]
    rows = []
    for index, (layer, place, region) in enumerate(zip(layers, places, _region_of_each(run))):
        path = result.model.path(layer)
        module = modules.setdefault(_module(layer, path), len(modules))
        names = {layer.name, *layer.nodes, *([] if region is None else [regions[region].name])}
        findings = [number for number, subjects in enumerate(named) if not names.isdisjoint(subjects)]
        row = Row(place, blocks[id(layer)], module, path, "", region, findings, (), ())
        if index < _FULLY_NAMED:
            tensors = tuple(operand.name for operand in layer.operands)
            row = row._replace(name=layer.name if layer.name != path else "", nodes=layer.nodes, tensors=tensors)
        rows.append(row)
    return ShownRun(
        label=label_of(run, result),
        precision=run.precision,
        types_known=run.precision_known,
        chart=replace(chart, points=()),
        gap=gap_of_run(run, [figures[place].gap for place in places]),
        regions=[(layer.name, layer.measured_ms) for layer in regions],
        modules=without_shared_start(list(modules)),
        figures=figures,
        rows=rows,
    )


def _shared_figures(layers: Sequence[LayerResult], chart: RooflineChart) -> tuple[list[Figures], list[int]]:
    """The distinct ones, and each layer's place among them."""
    points = {point.layer: point for point in chart.points}
    known: dict[Hashable, int] = {}
    figures: list[Figures] = []
    places = []
    for index, layer in enumerate(layers):
        likeness = _FIGURES_OF_LAYER(layer), *map(_FIGURES_OF_OPERAND, layer.operands)
        places.append(known.setdefault(likeness, len(known)))
        if len(known) > len(figures):
            operands = tuple(replace(operand, name="") for operand in layer.operands)
            nameless = replace(layer, name="", nodes=(), operands=operands)
            gap = gap_of_layer(layer)
            figures.append(Figures(nameless, layer.ms, _basis(layer), cause_of(layer), gap, points.get(index)))
    return figures, places


def _basis(layer: LayerResult) -> Basis:
    if layer.measured:
        return Basis.MEASURED
    return Basis.FORECAST if layer.estimated_ms is None else Basis.ESTIMATE


def _region_of_each(run: Run) -> Iterator[int | None]:
    regions = 0
    for layer in run.layers:
        if layer.parts:
            yield from (regions for _ in layer.parts)
            regions += 1
        else:
            yield None


def _module(layer: LayerResult, path: str) -> str:
    if layer.kind == Kind.OVERHEAD:
        return "reformats and copies"
    return folded_module(path) if layer.nodes or layer.kind == Kind.KERNEL else "not matched to the model"
