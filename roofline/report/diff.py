"""The result of `diff`, as a document."""

from collections.abc import Sequence

from roofline.report.document import Bars, Document, Mark, Span, Table
from roofline.result.studies import Diff, LayerChange, RunChange, folded_changes
from roofline.terms import Source
from roofline.units import duration_as, rough_margin, signed_duration, signed_percent

_NOTICEABLE = 0.005  # a smaller change gets no colour
_SOURCES = {Source.MEASURED: ", measured", Source.PREDICTED: ", forecast", None: ""}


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


def _time(ms: float, source: Source | None) -> str:
    return duration_as(ms, measured=source != Source.PREDICTED)


def _run_row(run: RunChange) -> list[str]:
    role = ["shipped" if run.shipped else "", run.note, "" if run.gated else "not judged"]
    return [
        " to ".join(dict.fromkeys((run.before.upper(), run.after.upper()))),
        _time(run.before_ms, run.sources[0]),
        _time(run.after_ms, run.sources[1]),
        signed_percent(run.change, measured=Source.PREDICTED not in run.sources),
        ", ".join(filter(None, role)),
    ]


def _run_changes(diff: Diff) -> Table:
    unjudged = " One is not judged where a measurement, or a graph that is converted already, says more than it does."
    return Table(
        "Runs",
        ["Precision", ">A", ">B", ">Change", "What it is"],
        list(map(_run_row, diff.runs)),
        marks=_direction([run.change if run.gated else 0 for run in diff.runs]),
        meanings={"Change": "B's time against A's, so + is slower"},
        legend="The shipped run is the one that each would be deployed as."
        + ("" if all(run.gated for run in diff.runs) else unjudged),
    )


def _share(change: LayerChange) -> float | None:
    return change.delta_ms / change.before_ms if change.before_ms else None


def _layer_changes(diff: Diff) -> Table:
    changes = [change for change in folded_changes(diff.layers) if change.delta_ms or change.note]
    first, second = diff.layer_sources
    measured = Source.PREDICTED not in diff.layer_sources
    rows = [
        [
            change.name,
            _time(change.before_ms, first),
            _time(change.after_ms, second),
            signed_duration(change.delta_ms, measured=measured),
            "-" if (share := _share(change)) is None else rough_margin(share),
            change.note,
        ]
        for change in changes
    ]
    reach = 2 * max((abs(change.delta_ms) for change in changes), default=0) or 1
    spans = [Span(*sorted((0.5, 0.5 + change.delta_ms / reach))) for change in changes]
    return Table(
        "Layers, the largest change first",
        ["Layer", f">A{_SOURCES[first]}", f">B{_SOURCES[second]}", ">Change", ">Of A", "What changed"],
        rows,
        ranked=True,
        marks=_direction([1 if (share := _share(change)) is None else share for change in changes]),
        bars=Bars("Faster | slower", spans, line=0.5),
        meanings={"Of A": "the change as a share of the row's time in A"},
        legend="Layers that share an ONNX node are one row, however each side fused them. So are those of repeated "
        "blocks that changed alike.",
    )
