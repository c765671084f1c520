"""The verdict, and all findings in order of the time that they save."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from roofline.advice import bottlenecks, interface, limits, measured, pairs, qdq, structure
from roofline.advice.context import Context, described_time
from roofline.advice.verdict import choose_precision, kept_in_fp32
from roofline.cost.gains import gains_of
from roofline.ops.registry import spec_of
from roofline.opspec import Trait
from roofline.plan.planner import WORTHWHILE
from roofline.result.analysis import Advice, Finding, Run, Uncounted
from roofline.target.target import Target
from roofline.terms import Precision, Source
from roofline.units import counted, duration
from roofline.variants import Variants


def advise(
    variants: Variants,
    target: Target,
    runs: Sequence[Run],
    anchor: tuple[Run, str] | None = None,
    *,
    engines: Sequence[Run] = (),
    findings: bool = True,
) -> Advice:
    context = Context(variants, target, runs, anchor, engines)
    base = context.best_known(context.floats)
    uncounted = variants.flow.workload.uncounted
    timed = [run for run in runs if run.source == Source.MEASURED]
    shown = _headline_run(context, base)
    if not base.layers and not uncounted:
        return Advice(verdict=("Nothing here can be timed: no node that was counted does work at run time.",))
    # Two timings can be compared whatever was counted.
    compared = base.source == Source.MEASURED and any(run.precision == Precision.INT8 for run in timed)
    little_counted = not variants.flow.workload.macs or shown.share(None) > 0.5
    if uncounted and not compared and (little_counted or any(map(_may_be_heavy, uncounted))):
        return _on_partial_count(context, shown, findings=findings)

    choice, sentence = choose_precision(context, base, complete=not uncounted)
    subject = "the part that was counted" if uncounted and not shown.profiled_ms else "this model"
    gains = gains_of(shown)
    verdict = [limits.what_limits(shown, gains, subject), *limits.opaque_time(shown), sentence, *kept_in_fp32(context)]
    if uncounted:
        verdict.append("A forecast covers only the nodes that could be counted, so the real time is longer.")
    else:
        verdict.append(limits.what_would_help(shown, gains))
    advice = Advice(verdict=tuple(verdict), precision=choice, gains=gains)
    if not findings:
        return advice
    return replace(advice, findings=_ranked(_findings(context, choice, shown)), plan=_unlisted_plan(context, choice))


def _unlisted_plan(context: Context, choice: Precision) -> Run | None:
    """What is recommended, if no run shows it: a precision that was not asked for, or other Q/DQ than the graph's."""
    listed = context.best_known(choice)
    if choice == Precision.INT8 and context.has_int8_pairs():
        rejected = not listed.measured and any(qdq.rejected_forms(context))
        if context.planned.ms * (1 if rejected else WORTHWHILE) <= listed.ms:
            return context.planned
    if not context.runs or any(run.precision == choice for run in context.runs):
        return None
    return listed


def _headline_run(context: Context, base: Run) -> Run:
    """An engine before any forecast. Of those, the one in floats, unless the user asked only for others."""
    if context.engines:
        return next((run for run in context.engines if run.source == Source.MEASURED), context.engines[0])
    if context.runs and all(run.precision != base.precision for run in context.runs):
        return context.runs[0]
    return base


def _may_be_heavy(item: Uncounted) -> bool:
    """A detector's selection of boxes is not. An operator of another domain, which has a dot, may be anything."""
    return Trait.HEAVY in spec_of(item.op).traits or ("." in item.op and "NMS" not in item.op.upper())


def _on_partial_count(context: Context, shown: Run, *, findings: bool) -> Advice:
    """Only what holds whatever the uncounted nodes do."""
    nodes = counted(len(context.variants.flow.workload.uncounted), "node")
    if shown.profiled_ms:
        first = limits.what_limits(shown, gains_of(shown))
    elif shown.source == Source.MEASURED:
        first = f"The engine takes {described_time(shown)}. The count is partial, so what limits it is not known."
    else:
        first = "The count is partial, so what limits this model is not known."
        if shown.layers:
            first += f" The nodes that were counted take {described_time(shown)} in {shown.precision.upper()}."
    last = f"No precision is recommended: {nodes} could not be counted, and may hold most of the work."
    verdict = (first, *limits.opaque_time(shown), last)
    found = [*qdq.rejected_forms(context), *measured.engine_findings(shown), *structure.numerical_risks(context, None)]
    return Advice(verdict=verdict, findings=_ranked(found) if findings else ())


def _findings(context: Context, choice: Precision, shown: Run) -> Iterator[Finding]:
    variants, target = context.variants, context.target
    quantized = choice == Precision.INT8
    variant = variants.planned(choice, target) if quantized else variants.get(choice, target)
    best = context.planned if quantized else context.predicted(choice)
    if quantized and context.has_int8_pairs() and context.predicted(choice).ms < best.ms:
        variant, best = variants.get(choice, target), context.predicted(choice)
    # A graph that is quantized already is not run in floats, which is what a forecast's headline is of.
    actual = shown if context.engines or not variants.existing.quantizes else best
    yield from qdq.rejected_forms(context)
    yield from pairs.review_pairs(context)
    yield from qdq.unequal_scales(context)
    listed = _unlisted_plan(context, choice) or context.best_known(choice)  # its times are those of the report
    if not variants.existing.quantizes:
        yield from bottlenecks.whole_model(context, listed)
    if not context.own_precision():
        yield from bottlenecks.bottlenecks(context, listed)
    yield from bottlenecks.other_formats(context, best.ms)
    yield from limits.remedies(actual, target)
    yield from structure.alignment(context, variant.layers, best.ms)
    yield from structure.blocked_fusions(context, variant.layers, best.ms)
    yield from interface.wide_inputs_and_outputs(context, actual)
    yield from measured.engine_findings(shown)
    yield from structure.numerical_risks(context, best if quantized else None)


def advise_on_engine(run: Run, target: Target) -> Advice:
    """With no graph there can be no plan."""
    findings = [*limits.remedies(run, target), *measured.engine_findings(run)]
    gains = gains_of(run)
    last = "For advice on precision, give the ONNX model too."
    verdict = (limits.what_limits(run, gains), *limits.opaque_time(run), last)
    return Advice(verdict=verdict, gains=gains, findings=_ranked(findings))


def advise_on_unknown_precision(run: Run) -> Advice:
    verdict = [f"The engine takes a measured {duration(run.ms)}."] if run.source == Source.MEASURED else []
    verdict.append(
        "Nothing here states its precision, so its limit and the gain from another precision are not known. "
        "Give --precision, or build with --profilingVerbosity=detailed and add --layers."
    )
    return Advice(verdict=tuple(verdict))


def _ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """What stops a build comes first. A forecast saving ranks above one that is only a ceiling.

    The best of each topic goes before the second of any, so that the advice leads with different actions.
    """

    def rank(finding: Finding) -> tuple[bool, bool, bool, float]:
        saving = finding.saving_ms or 0
        return finding.topic != "rejected", not saving, finding.ceiling, -saving

    ranked = tuple(sorted(findings, key=rank))
    leading = Advice(findings=ranked).leading()
    return (*leading, *(finding for finding in ranked if not any(finding is first for first in leading)))
