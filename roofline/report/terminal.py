"""The one-screen summary: the answer, each precision's bottlenecks, the advice, and what was assumed."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from roofline.report.causes import CAUSES, UNKNOWN, shares_by_cause, time_by_cause
from roofline.report.text import printable, shortened, styled, wrapped
from roofline.result.analysis import Finding, LayerResult, ModelSummary, Result, Run, repeated_blocks
from roofline.terms import Family, Kind
from roofline.units import counted, dims, duration, duration_as, figure, rough_duration, rough_range, scaled

_DEFAULT_TOP = 3
_LISTED = 0.02  # of the time: smaller limits are left out
_MOST_LISTED = 4  # limits, which then fit one line


def render(result: Result, width: int = 80, top: int = _DEFAULT_TOP) -> str:
    model = result.model
    at_least = "" if model.complete else "partial: at least "
    shape = f"batch {model.batch}" if model.batch else ", ".join(map(dims, list(model.inputs.values())[:2]))
    totals = (
        f"{at_least}{scaled(model.macs, 'MAC')}, {scaled(model.flops, 'FLOP')}, {scaled(model.parameters)} parameters"
    )
    lines = [
        *wrapped(f"{model.name} on {result.hardware.name}" + (f", {shape}" if shape else ""), width, "bold"),
        *wrapped(totals, width),
        "",
        *wrapped(" ".join(result.advice.verdict), width, "bold"),
        "",
    ]
    for run in result.distinct_runs():
        lines += _run(result.model, run, width, top)
    if twin := result.as_is_twin():
        lines.append(styled("AS-IS ", "bold") + f"the same as {twin.precision.upper()}")
    if result.advice.findings:
        lines += _advice(result.advice.findings, width, top)
    lines.append("")
    for note in _notes(result):
        lines += wrapped(note, width, "dim")
    return "\n".join(lines)


def _advice(findings: Sequence[Finding], width: int, top: int) -> Iterator[str]:
    """A longer list than the default has each command too, once, and on one line so that it can be copied."""
    urgent = [finding for finding in findings if finding.topic in ("rejected", "qdq")]
    shown = urgent[: 3 * top] or findings[:top]
    hidden = [f"{len(findings) - len(shown)} more"] if len(findings) > len(shown) else []
    if top <= _DEFAULT_TOP and any(finding.command for finding in shown):
        hidden.append("the commands")
    yield ""
    hint = f" ({' and '.join(hidden)} with --top or --html)" if hidden else ""
    yield styled("Advice", "bold") + styled(hint, "dim")
    printed = {""}
    for finding in shown:
        yield from _finding(finding, width, explained=len(shown) <= top or finding is shown[0])
        if top > _DEFAULT_TOP and finding.command not in printed:
            printed.add(finding.command)
            yield from wrapped(f"{finding.purpose}:", width, "dim", "  ")
            yield f"    {printable(finding.command)}"


def _run(model: ModelSummary, run: Run, width: int, top: int) -> Iterator[str]:
    if run.measured_ms and not run.precision_known:
        yield styled("Engine ", "bold") + f"measured {duration(run.measured_ms)}"
        if not run.profiled_ms:
            return
    else:
        yield from _totals(run, width)
    if run.profiled_ms:
        rows = "traced kernels span" if run.traced_ms else "profiled layers sum to"
        unmatched = (run.unmatched_ms or 0) / (run.layers_ms or 1)
        raw = f"{rows} {duration(run.traced_ms or run.profiled_ms)}; {unmatched:.1%} unmatched"
        yield from wrapped(raw, width, "dim", " " * 6)
    if regions := [region for region in run.regions() if region.measured_ms]:
        yield from wrapped(_on_regions(regions, run.layers_ms), width, "dim", " " * 6)
    for group in repeated_blocks(run.kernels())[:top]:
        yield _row(model.path(group[0]), group, run.layers_ms or 1, width)
    for timing in run.range_timings:
        where = f"profile {timing.profile} at {timing.point} ({', '.join(map(dims, timing.shapes.values()))})"
        cost = f"{duration(timing.ranged_ms)}, {timing.ranged_ms / timing.dedicated_ms:.2f}x an engine built for it"
        yield from wrapped(f"{where}: {cost}", width, "", "    ", "  ")


def _on_regions(regions: list[LayerResult], total_ms: float) -> str:
    time = sum(region.ms for region in regions)
    line = f"{counted(len(regions), 'opaque region')}: {duration(time)}, {time / total_ms:.0%}"
    if all(region.bound for region in regions):
        line += f", {figure(sum(region.flops for region in regions) / time / 1e9)} TFLOP/s"
    split = '; a row marked "estimate" is a forecast share of that' if any(region.parts for region in regions) else ""
    return line + split


def _totals(run: Run, width: int) -> Iterator[str]:
    times = [f"measured {duration(run.measured_ms)}"] if run.measured_ms else []
    likely = ""
    if run.forecast_low_ms and run.forecast_high_ms and not run.measured_ms:
        likely = f" (likely {rough_range(run.forecast_low_ms, run.forecast_high_ms)})"
    times += [f"forecast {rough_duration(run.forecast_ms or 0)}{likely}", f"roofline {duration(run.roofline_ms)}"]
    if run.profiled_ms and run.share(None) >= _LISTED:
        times[-1] += " (both of the known work)"
    yield styled(f"{printable(run.precision.upper()):<6}", "bold") + ", ".join(times)
    shares = shares_by_cause(run.kernels())
    largest = list(shares.items())[:_MOST_LISTED]
    listed = ", ".join(f"{CAUSES[cause].label} {share:.0%}" for cause, share in largest if share >= _LISTED)
    if listed:
        yield from wrapped(f"{_basis(run)}limits: {listed}", width, "dim", " " * 6)


def _basis(run: Run) -> str:
    if not run.counted:
        return ""
    return "counted " if run.fully_counted else "partly counted "


def _row(path: str, group: list[LayerResult], total_ms: float, width: int) -> str:
    """Repeated blocks share a row. A measured one shows what it achieved, and a forecast one its intensity."""
    layer, time = group[0], sum(member.ms for member in group)
    cause = CAUSES[next(iter(time_by_cause(group)), UNKNOWN)]
    if layer.estimated_ms is not None:
        rates = "estimate"
    elif not layer.bound:
        rates = ""
    elif layer.measured_ms:
        rates = (
            f"{figure(len(group) * layer.flops / time / 1e9)} TFLOP/s {len(group) * layer.bytes / time / 1e6:,.0f} GB/s"
        )
    else:
        rates = f"{figure(layer.intensity)} FLOP/B"
    count = f" x{len(group)}" if len(group) > 1 else ""
    room = width - (55 if layer.measured_ms or layer.estimated_ms else 44)
    name = shortened(printable(path), room - len(count)) + count
    label = layer.kind if layer.kind == Kind.UNMATCHED else cause.label
    if layer.family == Family.REGION:
        label = "opaque"
    about = "~" if any(member.match_estimated for member in group) else ""
    figures = f"{about + duration_as(time, measured=layer.measured):>8} {time / total_ms:>4.0%} {rates}".rstrip()
    return f"  {name:<{room}} {styled(label.ljust(12), cause.colour)} {figures}"


def _finding(finding: Finding, width: int, *, explained: bool) -> Iterator[str]:
    saves = "saves up to" if finding.ceiling else "saves"
    saving = f": {saves} {rough_duration(finding.saving_ms)}" if finding.saving_ms else ""
    yield from wrapped(finding.action + saving, width, "", "  ", "• ")
    if explained:
        yield from wrapped(finding.reason, width, "dim", "  ")


def _notes(result: Result) -> Iterator[str]:
    model = result.model
    if model.uncounted:
        first = model.uncounted[0]
        ops = ", ".join(op for op, _ in Counter(item.op for item in model.uncounted).most_common(4))
        yield f"{counted(len(model.uncounted), 'node')} uncounted ({ops}). The first is {first.node}: {first.reason}."
    for note in dict.fromkeys([*model.notes, *(note for run in result.runs for note in run.notes)]):
        yield textwrap.shorten(note, 240, placeholder=" ... (all of it is in --json)", break_on_hyphens=False)
    if any(run.profiled_ms and not run.traced_ms and not run.counted and run.regions() for run in result.runs):
        yield "To see inside an opaque region, give the model and a --trace, whose command --trtexec prints."
    if any(layer.match_estimated for run in result.runs for layer in run.layers):
        yield "~ marks a time whose kernels were matched only by their place and kind."
    yield from dict.fromkeys(f"Forecasts are anchored: {run.anchor}." for run in result.runs if run.anchor)
    unmeasured = result.advice.trtexec and not any(run.measured_ms for run in result.runs)
    yield result.hardware.validation + (" To measure it on the target, add --trtexec." if unmeasured else "")
