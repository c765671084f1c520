"""The verdict, and all findings in order of the time that they save."""

from collections.abc import Iterable, Iterator, Sequence

from roofline.advice import measured, precision, qdq, structure
from roofline.advice.context import Context
from roofline.advice.plan import WORTHWHILE
from roofline.advice.variants import Variants
from roofline.result import Advice, Finding, Run
from roofline.roof.hardware import Hardware
from roofline.units import duration


def advise(
    variants: Variants,
    hardware: Hardware,
    runs: Sequence[Run],
    anchor: tuple[Run, str] | None = None,
    *,
    findings: bool = True,
) -> Advice:
    context = Context(variants, hardware, runs, anchor)
    base = context.best_known(context.floats)
    if not base.layers:
        return Advice(verdict=("Nothing here can be timed: no node that was counted does work at run time.",))
    shown = next((run for run in runs if run.source == "measured"), base)
    choice, sentence = _choose(context, base)
    verdict = [_limit(shown), sentence, *_kept_in_fp32(context)]
    if variants.flow.workload.uncounted:
        verdict.append("This covers only the nodes that could be counted, so the real time is longer.")
    return Advice(
        verdict=tuple(verdict),
        precision=choice,
        findings=_ranked(_findings(context, choice, shown)) if findings else (),
    )


def _findings(context: Context, choice: str, shown: Run) -> Iterator[Finding]:
    variants, hardware = context.variants, context.hardware
    variant = variants.planned("int8", hardware) if choice == "int8" else variants.get(choice, hardware)
    best = context.planned() if choice == "int8" else context.predicted(choice)
    yield from qdq.rejected_forms(context)
    yield from qdq.review_pairs(context)
    yield from () if variants.existing.quantizes else precision.whole_model(context, best)
    yield from precision.bottlenecks(context, best)
    yield from precision.other_formats(context, best.ms)
    yield from structure.by_bound(best, hardware)
    yield from structure.alignment(variant.layers, hardware, best.ms)
    yield from structure.blocked_fusions(context, variant.layers, best.ms)
    yield from measured.engine_findings(shown) if shown.source == "measured" else ()
    yield from structure.numerical_risks(context, best if choice == "int8" else None)


def advise_on_engine(run: Run, hardware: Hardware) -> Advice:
    """With no graph there can be no plan."""
    findings = [*structure.by_bound(run, hardware), *(measured.engine_findings(run) if run.measured_ms else ())]
    return Advice(
        verdict=(_limit(run), "For advice on precision, give the ONNX model too."), findings=_ranked(findings)
    )


def _ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """What stops a build comes first. A forecast saving ranks above one that is only a ceiling."""
    return tuple(
        sorted(findings, key=lambda f: (f.topic != "rejected", not f.saving_ms, f.ceiling, -(f.saving_ms or 0)))
    )


def _time(run: Run) -> str:
    return f"a {'measured' if run.source == 'measured' else 'forecast'} {duration(run.ms)}"


def _limit(run: Run) -> str:
    layers = run.kernels()
    launch = sum(layer.ms for layer in layers if layer.limit == "launch") / (sum(layer.ms for layer in layers) or 1)
    time = f"{run.precision.upper()} takes {_time(run)}"
    if launch > 0.5:
        return f"Launch cost limits this model: {time}, {launch:.0%} of it in kernels too small to fill the GPU."
    bound, share = max((("bandwidth", run.share("bandwidth")), ("compute", run.share("compute"))), key=lambda x: x[1])
    name = "Memory bandwidth" if bound == "bandwidth" else "Compute"
    return (
        f"{name} limits this model{'' if share > 0.6 else ', narrowly'}: "
        f"{time}, {share:.0%} of it in {bound}-bound layers."
    )


def _kept_in_fp32(context: Context) -> Iterator[str]:
    """A mixed graph's FP32 layers are deliberate, as guards are, and the other runs leave their cost out."""
    own = next((run for run in context.runs if run.precision == "as-is"), None)
    if own is None or not {"fp16", "fp32"} <= {layer.precision for layer in own.layers if layer.kind == "kernel"}:
        return
    quantized = any(layer.precision == "int8" for layer in own.layers)
    if own.ms > context.best_known("int8" if quantized else "fp16").ms * WORTHWHILE:
        yield f"With the layers that it keeps in FP32, the graph as it is takes {_time(own)}."


def _choose(context: Context, base: Run) -> tuple[str, str]:
    floats, name = context.floats, context.floats.upper()
    if not context.hardware.supports("int8"):
        return floats, f"Use {name}: this device has no INT8."
    own = context.best_known("int8")
    has_pairs = not context.variants.get("int8", context.hardware).planned
    planned = context.planned() if has_pairs or own.source != "measured" else own
    gain = base.ms / planned.ms
    graph = f"This graph's own Q/DQ takes {_time(own)}. " if has_pairs else ""
    if gain < WORTHWHILE or not any(layer.precision == "int8" for layer in planned.kernels()):
        if planned.source == "measured":
            return floats, f"Stay in {name}: INT8 took {duration(planned.ms)} against {duration(base.ms)}."
        return floats, f"{graph}Stay in {name}: no placement of INT8 is forecast to be {WORTHWHILE - 1:.0%} faster."
    if has_pairs and own.ms < planned.ms * WORTHWHILE:
        return (
            "int8",
            f"Use this graph's INT8, which is well placed: {_time(own)}, {base.ms / own.ms:.2f}x as fast as {name}.",
        )
    kernels = [layer for layer in planned.kernels() if layer.kind == "kernel"]
    quantized = sum(layer.precision == "int8" for layer in kernels)
    where = f"{quantized:,} of {len(kernels):,} layers" if quantized < len(kernels) else "every layer"
    return "int8", f"{graph}Use INT8 for {where}: {_time(planned)}, {gain:.2f}x as fast as {name}."
