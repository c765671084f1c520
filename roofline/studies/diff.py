"""`diff`: what changed between two results, with layers aligned by their ONNX nodes."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from roofline.errors import RooflineError
from roofline.files import PathLike, tracked
from roofline.paths import path_of
from roofline.result.analysis import LayerResult, Result, Run, load
from roofline.result.studies import Diff, LayerChange, RunChange, folded_changes
from roofline.studies.shipped import converted_run, float_run, narrowest_bits, recommended_run
from roofline.terms import Kind, Precision, Source
from roofline.units import counted, dims, duration_as, rough_range, signed_duration, unsigned_percent

# These land in different layers from build to build, and would tie unrelated layers together.
_LOOSE = ("QuantizeLinear", "DequantizeLinear", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_NO_CHANGE = 5e-4
_REFORMATS = "reformats and copies"


class _Pair(NamedTuple):
    a: Run
    b: Run

    @property
    def change(self) -> float:
        return self.b.ms / self.a.ms - 1 if self.a.ms else 0.0

    @property
    def measured(self) -> bool:
        return self.a.measured and self.b.measured

    def same(self, other: "_Pair") -> bool:
        return self.a is other.a and self.b is other.b


@tracked
def diff(before: Result | PathLike, after: Result | PathLike, *, precision: str | None = None) -> Diff:
    """Compares every precision that both have, and what each would ship.

    `precision` picks one run of both results instead, or as "fp16,int8" of each.
    """
    a, b = (result if isinstance(result, Result) else load(result) for result in (before, after))
    if not a.runs or not b.runs:
        raise RooflineError("One of the results has no runs.")
    shipped = _shipped(a, b)
    pairs = [_asked(a, b, precision)] if precision else _all_pairs(a, b, shipped)
    gated = pairs if precision else _gated(a, b, pairs, shipped)
    shown = _most_telling(gated)
    if not shown.a.ms:
        raise RooflineError("The first result has no time to compare with.")
    changes = sorted(_aligned(*shown, a.model.modules | b.model.modules), key=lambda change: -abs(change.delta_ms))
    unlike_work = list(dict.fromkeys(reason for pair in gated for reason in _unlike_work(a, b, pair)))
    unlike_timing = list(dict.fromkeys(reason for pair in gated for reason in _unlike_timing(a, b, pair)))
    if unlike_work:
        verdict = [f"These results are not comparable: {'; '.join(unlike_work)}.", _times(a, b, shown)]
    else:
        verdict = list(_verdict(shown, gated, shipped, changes))
        if _of_different_formulas(shown):
            verdict.append(
                "An earlier release of roofline made one of these forecasts, by other formulas, so the same model "
                "would differ too. Analyze it again."
            )
        if unlike_timing:
            verdict.append(f"As a test of the model, they are not comparable: {'; '.join(unlike_timing)}.")
    return Diff(
        verdict=tuple(verdict),
        subject=_subject(a, b),
        before=_label(a, shown.a, before),
        after=_label(b, shown.b, after),
        before_ms=shown.a.ms,
        after_ms=shown.b.ms,
        change=shown.change,
        runs=tuple(_run_change(pair, pair.same(shipped), any(map(pair.same, gated))) for pair in pairs),
        comparable=not unlike_work and not unlike_timing,
        differences=(*unlike_work, *unlike_timing),
        layers=tuple(changes),
        layer_sources=(_layer_source(shown.a), _layer_source(shown.b)),
        notes=tuple(dict.fromkeys(_notes(a, b, shown, changes))),
    )


def _asked(a: Result, b: Result, precision: str) -> _Pair:
    names = [name.strip().lower() for name in precision.split(",")]
    if len(names) > 2:
        raise RooflineError("--precision takes one precision for both results, or one for each.")
    return _Pair(a.run(names[0]), b.run(names[-1]))


def _shipped(a: Result, b: Result) -> _Pair:
    own_a, own_b = converted_run(a), converted_run(b)
    if own_a or own_b:
        return _Pair(own_a or float_run(a), own_b or float_run(b))
    return _Pair(recommended_run(a), recommended_run(b))


def _all_pairs(a: Result, b: Result, shipped: _Pair) -> list[_Pair]:
    common = [_Pair(x, y) for x in a.runs for y in b.runs if x.precision == y.precision]
    return [shipped, *(pair for pair in common if not pair.same(shipped))]


def _gated(a: Result, b: Result, pairs: Sequence[_Pair], shipped: _Pair) -> list[_Pair]:
    """The pairs of which none may get slower."""
    if narrowest_bits(a) != narrowest_bits(b):  # a source's other runs are plans that nobody built
        return [shipped]
    # Where one was analysed in fewer precisions than the other, their best runs say nothing of the model.
    alike = {run.precision for run in a.runs} == {run.precision for run in b.runs}
    measured = [pair for pair in pairs if pair.a.source == pair.b.source == Source.MEASURED]
    if measured:
        return measured
    fair = [pair for pair in pairs if pair.a.precision == pair.b.precision or alike] or [shipped]
    return [pair for pair in fair if Source.MEASURED in (pair.a.source, pair.b.source)] or fair


def _most_telling(gated: Sequence[_Pair]) -> _Pair:
    """The worst if any is slower, so that --fail-above misses none. Otherwise the first that changed."""
    worst = max(gated, key=lambda pair: pair.change)
    return worst if worst.change >= _NO_CHANGE else next(filter(_changed, gated), gated[0])


def _changed(pair: _Pair) -> bool:
    return abs(pair.change) >= _NO_CHANGE


def _run_change(pair: _Pair, shipped: bool, gated: bool) -> RunChange:
    return RunChange(
        before=pair.a.precision,
        after=pair.b.precision,
        before_ms=pair.a.ms,
        after_ms=pair.b.ms,
        change=pair.change,
        shipped=shipped,
        gated=gated,
        note=" to ".join(dict.fromkeys(map(_source, pair))),
        sources=(pair.a.source, pair.b.source),
    )


def _unlike_work(a: Result, b: Result, pair: _Pair) -> Iterator[str]:
    if sorted(a.model.inputs.values()) != sorted(b.model.inputs.values()):
        yield f"the inputs are {_inputs(a)} in A and {_inputs(b)} in B"
    for side, result, run in (("A", a, pair.a), ("B", b, pair.b)):
        if not result.model.complete and run.source != Source.MEASURED:
            yield f"{side} is a partial count, without {counted(len(result.model.uncounted), 'node')}"


def _unlike_timing(a: Result, b: Result, pair: _Pair) -> Iterator[str]:
    if a.hardware.name != b.hardware.name:
        yield f"A is for the {a.hardware.name} and B for the {b.hardware.name}"
    if pair.a.source != pair.b.source:
        yield "one is measured and the other is a forecast"
    elif pair.a.source == Source.MEASURED and (pair.a.latency_ms is None) != (pair.b.latency_ms is None):
        yield "one has no end-to-end latency, so its time includes the profiler's cost"
    elif bool(pair.a.anchor) != bool(pair.b.anchor):
        yield "only one forecast is scaled to a measurement"


def _of_different_formulas(pair: _Pair) -> bool:
    """The first release's forecasts have no interval."""
    forecasts = Source.MEASURED not in (pair.a.source, pair.b.source)
    return forecasts and (pair.a.forecast_low_ms is None) != (pair.b.forecast_low_ms is None)


def _inputs(result: Result) -> str:
    shapes = list(dict.fromkeys(map(dims, result.model.inputs.values())))
    return ", ".join([*shapes[:3], "..."] if len(shapes) > 3 else shapes) or "not known"


def _times(a: Result, b: Result, pair: _Pair) -> str:
    first, second = (f"{_time(run)} {_in(run)}" for run in pair)
    times = f"A takes {first}, and B {second}"
    if a.model.batch and b.model.batch and a.model.batch != b.model.batch:
        return f"{times}: {_time(pair.a, a.model.batch)} and {_time(pair.b, b.model.batch)} a sample."
    return f"{times}."


def _time(run: Run, samples: int = 1) -> str:
    return duration_as(run.ms / samples, measured=run.measured)


def _outcome(pair: _Pair) -> str:
    size = unsigned_percent(pair.change, measured=pair.measured)
    direction = f"{size} slower" if pair.change > 0 else "faster"
    against = f" than A {_in(pair.a)}" if pair.a.precision != pair.b.precision else ""
    saved = f", taking {size} less time" if _changed(pair) and pair.change < 0 else ""
    return f"{direction if _changed(pair) else 'no different'} {_in(pair.b)}{against}{saved}"


def _in(run: Run) -> str:
    return "in its own types" if run.precision == Precision.AS_IS else f"in {run.precision.upper()}"


def _verdict(shown: _Pair, gated: Sequence[_Pair], shipped: _Pair, changes: Sequence[LayerChange]) -> Iterator[str]:
    as_shipped = ", as it would be shipped" if shown.same(shipped) else ""
    ending = _time(shown.b) if shown.a.source == shown.b.source else f"a {_source(shown.b)} {_time(shown.b)}"
    yield f"B is {_outcome(shown)}{as_shipped}: a {_source(shown.a)} {_time(shown.a)} to {ending}."
    others = [pair for pair in gated if not pair.same(shown)]
    if others and not any(map(_changed, others)):
        yield "No other run changed."
    elif others:
        outcomes = [_outcome(pair) + (" (as shipped)" if pair.same(shipped) else "") for pair in others]
        yield f"It is {', and '.join(outcomes)}."
    if changes and changes[0].delta_ms:
        largest = folded_changes(changes)[0]
        change = signed_duration(largest.delta_ms, measured=bool(shown.a.profiled_ms and shown.b.profiled_ms))
        yield f"The largest change, {change}, is in {largest.name}."


def _subject(a: Result, b: Result) -> str:
    models, devices = (
        dict.fromkeys(names) for names in ((b.model.name, a.model.name), (b.hardware.name, a.hardware.name))
    )
    return f"{' against '.join(models)} on {' against '.join(devices)}"


def _source(run: Run) -> str:
    return "measured" if run.source == Source.MEASURED else "forecast"


def _layer_source(run: Run) -> Source:
    return Source.MEASURED if run.profiled_ms else Source.PREDICTED


def _label(result: Result, run: Run, given: Result | PathLike) -> str:
    file = "" if isinstance(given, Result) else f"{Path(given).name}: "
    batch = f" at batch {result.model.batch}" if result.model.batch else ""
    release = f", TensorRT {run.tensorrt}" if run.tensorrt else ""
    return (
        f"{file}{result.model.name}{batch} on {result.hardware.name}{release}, {run.precision.upper()}, {_source(run)}"
    )


def _keys(layer: LayerResult) -> list[str]:
    if layer.kind == Kind.OVERHEAD:
        return ["\0reformats"]
    return [node for node, op in zip(layer.nodes, layer.ops) if op not in _LOOSE] or list(layer.nodes) or [layer.name]


def _aligned(a: Run, b: Run, modules: Mapping[str, str]) -> Iterator[LayerChange]:
    """Layers that share a node are one group, however differently the two runs fused them."""
    parent: dict[Hashable, Hashable] = {}

    def find(key: Hashable) -> Hashable:
        while (up := parent.setdefault(key, key)) != key:
            parent[key] = parent[up]
            key = up
        return key

    for layer in (*a.layers, *b.layers):
        first, *rest = _keys(layer)
        for key in rest:
            parent[find(key)] = find(first)
    groups: dict[Hashable, tuple[list[LayerResult], list[LayerResult]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((a, b)):
        for layer in run.layers:
            groups[find(_keys(layer)[0])][side].append(layer)
    for old, new in groups.values():
        before_ms, after_ms = sum(layer.ms for layer in old), sum(layer.ms for layer in new)
        reformats = (old or new)[0].kind == Kind.OVERHEAD
        nodes = tuple(dict.fromkeys(node for layer in (*old, *new) for node in layer.nodes))
        yield LayerChange(
            name=_name(new or old, nodes, modules),
            before=(_REFORMATS,) if reformats and old else tuple(layer.name for layer in old),
            after=(_REFORMATS,) if reformats and new else tuple(layer.name for layer in new),
            nodes=nodes,
            before_ms=before_ms,
            after_ms=after_ms,
            delta_ms=after_ms - before_ms,
            note=_note(old, new),
        )


def _note(old: list[LayerResult], new: list[LayerResult]) -> str:
    if not old or not new:
        return "added" if new else "removed"
    notes = [f"{counted(len(old), 'layer')} to {len(new)}"] if len(old) != len(new) else []
    if old[0].kind != Kind.OVERHEAD:
        a, b = (max(side, key=lambda layer: layer.ms) for side in (old, new))
        if a.precision != b.precision:
            notes.append(f"{a.precision.upper()} to {b.precision.upper()}")
        if a.bound and b.bound and a.bound != b.bound:
            notes.append(f"now {b.bound}-bound")
    return ", ".join(notes)


def _name(layers: Sequence[LayerResult], nodes: Sequence[str], modules: Mapping[str, str]) -> str:
    """By a node of the model, as TensorRT's names for its own kernels say nothing."""
    heaviest = max(layers, key=lambda layer: layer.ms)
    if heaviest.kind == Kind.OVERHEAD:
        return _REFORMATS
    if heaviest.kind == Kind.KERNEL and heaviest.nodes:
        return path_of(heaviest.lead, modules.get(heaviest.lead, ""))
    return (
        f"{nodes[0]} and {counted(len(nodes) - 1, 'more node')}" if len(nodes) > 1 else next(iter(nodes), heaviest.name)
    )


def _notes(a: Result, b: Result, pair: _Pair, changes: list[LayerChange]) -> Iterator[str]:
    for side, result, run in (("A", a, pair.a), ("B", b, pair.b)):
        if run.source == Source.MEASURED and run.latency_ms is None:
            yield f"{side} has no end-to-end latency, so its times include the profiler's cost."
        elif run.source != Source.MEASURED:
            if run.forecast_low_ms and run.forecast_high_ms:
                interval = rough_range(run.forecast_low_ms, run.forecast_high_ms)
                yield f"{side} is a forecast: its time is likely within {interval}."
            yield f"{result.hardware.name}: {result.hardware.validation}"
    if sum(not change.before or not change.after for change in changes) > len(changes) / 2:
        yield "Most layers share no node names, so only the totals compare."
