"""The verdict's sentences on which precision to use."""

from collections.abc import Iterator

from roofline.advice.context import Context, described_time
from roofline.advice.qdq import rejected_forms
from roofline.cost.interval import gain_interval
from roofline.layers.kernel import CONVOLUTIONS
from roofline.plan.planner import WORTHWHILE
from roofline.result.analysis import Run
from roofline.terms import DType, Kind, Precision, Source
from roofline.units import duration, speedup


def choose_precision(context: Context, base: Run, *, complete: bool) -> tuple[Precision, str]:
    """`base` is the run in floats. Unless the count is `complete`, a forecast gives no speed-up."""
    choice, sentence = _floats_or_int8(context, base, complete=complete)
    timed = [run for run in context.runs if run.source == Source.MEASURED]
    if choice == Precision.FP16 and [run.precision for run in timed] == [Precision.FP32]:
        if timed[0].ms < base.ms * WORTHWHILE:
            return Precision.FP32, f"Stay in FP32: no narrower precision is forecast to be {WORTHWHILE - 1:.0%} faster."
        return choice, f"Use FP16: it takes {described_time(base)}, and INT8 would add little."
    return choice, sentence


def _floats_or_int8(context: Context, base: Run, *, complete: bool) -> tuple[Precision, str]:
    floats, name = Precision(context.floats), context.floats.upper()
    if own_precision := context.own_precision():
        return own_precision, _on_own_format(context, context.best_known(own_precision), base)
    if not context.target.hardware.supports(DType.INT8):
        return floats, f"Use {name}: this device has no INT8."
    own = context.best_known(DType.INT8)
    has_pairs = context.has_int8_pairs()
    planned = context.planned if has_pairs or own.source != Source.MEASURED else own
    rejected = own.source != Source.MEASURED and any(rejected_forms(context))
    if rejected and own.ms < planned.ms:  # the plan cannot place QOperator nodes, so their own placement stands in
        planned = own
    kernels = [layer for layer in planned.kernels() if layer.kind == Kind.KERNEL]
    quantized = sum(layer.precision == DType.INT8 for layer in kernels)
    graph = _on_own_pairs(context, own, base)
    if rejected:
        graph = "TensorRT cannot build this graph's quantization, so start from the float model. "

    def outcome(run: Run) -> str:
        if not complete and not run.source == base.source == Source.MEASURED:
            return "it speeds up the part that was counted, and the gain on the whole is not known"
        gain = _against(run, base)
        if run.source == base.source == Source.MEASURED:
            return gain
        low, high = gain_interval(base.ms / run.ms, context.target.constants)
        return f"{gain} (likely {speedup(low)} to {speedup(high)})"

    no_convolutions = not context.target.tensorrt.kernels.int8_convolutions
    builds = not rejected and not (no_convolutions and _convolves(own, DType.INT8))
    if has_pairs and builds and own.ms < planned.ms * WORTHWHILE and min(own.ms, planned.ms) * WORTHWHILE <= base.ms:
        return Precision.INT8, f"Use this graph's INT8, which is well placed: {outcome(own)}."
    if no_convolutions and not quantized and _convolves(base, context.floats):
        why = f"{context.target.tensorrt} builds no INT8 convolution, and nothing else would gain"
        return floats, f"Stay in {name}: {why}."
    if not quantized or base.ms < planned.ms * WORTHWHILE:
        if planned.source == Source.MEASURED:
            return floats, f"Stay in {name}: INT8 took {duration(planned.ms)} against {described_time(base)}."
        return floats, f"{graph}Stay in {name}: no placement of INT8 is forecast to be {WORTHWHILE - 1:.0%} faster."
    where = f"{quantized:,} of {len(kernels):,} layers" if quantized < len(kernels) else "every layer"
    if in_fp8 := sum(layer.precision == DType.FP8 for layer in kernels):
        where += f", and FP8 for the {in_fp8:,} that are pinned to it"
    timed = planned.source == base.source == Source.MEASURED
    if complete and not timed and gain_interval(base.ms / planned.ms, context.target.constants)[0] <= 1:
        settle = f"To settle it, run `roofline measure --precision {floats},int8` on the target."
        return Precision.INT8, f"{graph}INT8 for {where} is too close to call: {outcome(planned)}. {settle}"
    return Precision.INT8, f"{graph}Use INT8 for {where}: {outcome(planned)}."


def _against(run: Run, base: Run) -> str:
    """A measured time beside a ratio would make the ratio seem measured too."""
    forecast = "'s forecast" if run.source == Source.MEASURED and base.source != Source.MEASURED else ""
    gain = speedup(base.ms / run.ms, measured=run.measured and base.measured)
    return f"{described_time(run)}, {gain} as fast as {base.precision.upper()}{forecast}"


def _convolves(run: Run, dtype: DType) -> bool:
    return any(layer.precision == dtype and layer.family in CONVOLUTIONS for layer in run.kernels())


def _on_own_pairs(context: Context, own: Run, base: Run) -> str:
    """What stands before advice that is not to run a quantized graph as it is."""
    dtype = context.variants.own_quantized
    if dtype is None:
        return ""
    if dtype != DType.INT8:
        return f"This device cannot run the graph's {dtype.upper()}, so start from the float model. "
    without = f", against {described_time(base)} without it" if own.source == Source.MEASURED else ""
    return f"This graph's own Q/DQ takes {described_time(own)}{without}. "


def _on_own_format(context: Context, own: Run, base: Run) -> str:
    """`quantize` takes no quantized graph, so another precision has to start from the float model."""
    name = str(context.variants.own_quantized).upper()
    what = name if context.variants.existing.activations else f"{name} weights"
    sentence = f"This graph has {what}: {_against(own, base)}."
    if context.target.hardware.supports(DType.INT8) and context.planned.ms * WORTHWHILE < own.ms:
        sentence += f" From the float model, INT8 would take {described_time(context.planned)}."
    return sentence


def kept_in_fp32(context: Context) -> Iterator[str]:
    """A mixed graph's FP32 layers are deliberate, as guards are, and the other runs leave their cost out."""
    own = next((run for run in context.runs if run.precision == Precision.AS_IS), None)
    if own is None:
        return
    types = {layer.precision for layer in own.layers if layer.kind == Kind.KERNEL}
    if DType.FP16 not in types or DType.FP32 not in types:
        return
    if own.ms > context.best_known(DType.INT8 if DType.INT8 in types else DType.FP16).ms * WORTHWHILE:
        yield f"With the layers that it keeps in FP32, the graph as it is takes {described_time(own)}."
