"""The verdict's sentences on which precision to use."""

from collections import Counter
from collections.abc import Iterator

from roofline.advice.context import Context, described_time
from roofline.advice.qdq import rejected_forms
from roofline.cost.interval import gain_interval, launch_share
from roofline.layers.kernel import CONVOLUTIONS
from roofline.plan.planner import WORTHWHILE
from roofline.result.analysis import Run
from roofline.terms import DType, Kind, Precision, Source
from roofline.units import duration, speedup

_MUCH = 0.2  # of a run's time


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
    if own_precision := context.own_precision():
        return own_precision, _on_own_format(context, context.best_known(own_precision), base)
    if not context.target.hardware.supports(DType.INT8):
        return Precision(context.floats), f"Use {context.floats.upper()}: this device has no INT8."
    int8 = _Int8(context, base, complete=complete)
    if int8.is_well_placed():
        return Precision.INT8, f"Use this graph's INT8, which is well placed: {int8.outcome(int8.own)}."
    if int8.pays():
        return Precision.INT8, int8.why_use_it()
    return Precision(context.floats), int8.why_stay()


class _Int8:
    """The case for INT8: the graph's `own`, timed or not, and the `best` that could be built."""

    def __init__(self, context: Context, base: Run, *, complete: bool) -> None:
        self.context, self.base, self.complete = context, base, complete
        self.own = context.best_known(DType.INT8)
        self.rejected = not self.own.measured and any(rejected_forms(context))
        self.best = self.own if self.own.measured and not context.has_int8_pairs() else context.planned
        if self.rejected and self.own.ms < self.best.ms:  # the plan cannot place QOperator nodes, so theirs stands in
            self.best = self.own
        self.kernels = Counter(layer.precision for layer in self.best.kernels() if layer.kind == Kind.KERNEL)

    def is_well_placed(self) -> bool:
        if not self.context.has_int8_pairs() or self.rejected or self._lacks_convolutions(self.own, DType.INT8):
            return False
        own_ms, best_ms = self.own.ms, self.best.ms
        return own_ms < best_ms * WORTHWHILE and min(own_ms, best_ms) * WORTHWHILE <= self.base.ms

    def pays(self) -> bool:
        return self.kernels[DType.INT8] > 0 and self.best.ms * WORTHWHILE <= self.base.ms

    def why_use_it(self) -> str:
        where, outcome = self._where(), f"{self.outcome(self.best)}, before accuracy is checked"
        if self.complete and not self._timed(self.best) and self._likely_gains(self.best)[0] <= 1:
            return f"{self._on_the_graph()}INT8 for {where} is too close to call: {outcome}. {self._settle()}"
        return f"{self._on_the_graph()}Use INT8 for {where}: {outcome}."

    def why_stay(self) -> str:
        stay = f"Stay in {self.context.floats.upper()}"
        if not self.best.measured and self._might_pay():
            close = f"INT8 for {self._where()} is too close to call: {self.outcome(self.best)}"
            return f"{self._on_the_graph()}{stay} for now. {close}. {self._settle()}"
        if self._lacks_convolutions(self.base, self.context.floats):
            return f"{stay}: {self.context.target.tensorrt} builds no INT8 convolution, and the rest would gain little."
        if self.best.measured:
            return f"{stay}: INT8 took {duration(self.best.ms)} against {described_time(self.base)}."
        return f"{self._on_the_graph()}{stay}: no placement of INT8 is forecast to be {WORTHWHILE - 1:.0%} faster."

    def _might_pay(self) -> bool:
        """A plan that changes little cannot be far off, whatever the range of a whole model's gain."""
        int8_ms = sum(layer.ms for layer in self.best.kernels() if layer.precision == DType.INT8)
        return self.complete and int8_ms > _MUCH * self.best.ms and self._likely_gains(self.best)[1] >= WORTHWHILE

    def _settle(self) -> str:
        return f"To settle it, run `roofline measure --precision {self.context.floats},int8` on the target."

    def outcome(self, run: Run) -> str:
        if self._timed(run):
            return _against(run, self.base)
        if not self.complete:
            return "it speeds up the part that was counted, and the gain on the whole is not known"
        low, high = self._likely_gains(run)
        return f"{_against(run, self.base)} (likely {speedup(low)} to {speedup(high)})"

    def _timed(self, run: Run) -> bool:
        """Whether its gain was."""
        return run.measured and self.base.measured

    def _likely_gains(self, run: Run) -> tuple[float, float]:
        return gain_interval(self.base.ms / run.ms, launch_share(self.base.kernels()), self.context.target.constants)

    def _lacks_convolutions(self, run: Run, dtype: DType) -> bool:
        """Whether the run convolves in this type, under a TensorRT that has no INT8 convolution."""
        convolves = any(layer.precision == dtype and layer.family in CONVOLUTIONS for layer in run.kernels())
        return convolves and not self.context.target.tensorrt.kernels.int8_convolutions

    def _where(self) -> str:
        int8, fp8, total = self.kernels[DType.INT8], self.kernels[DType.FP8], self.kernels.total()
        where = f"{int8:,} of {total:,} layers" if int8 < total else "every layer"
        return f"{where}, and FP8 for the {fp8:,} that are pinned to it" if fp8 else where

    def _on_the_graph(self) -> str:
        """What stands before advice that is not to run a quantized graph as it is."""
        dtype = self.context.variants.own_quantized
        if self.rejected:
            return "TensorRT cannot build this graph's quantization, so start from the float model. "
        if dtype is None:
            return ""
        if dtype != DType.INT8:
            return f"This device cannot run the graph's {dtype.upper()}, so start from the float model. "
        without = f", against {described_time(self.base)} without it" if self.own.measured else ""
        return f"This graph's own Q/DQ takes {described_time(self.own)}{without}. "


def _against(run: Run, base: Run) -> str:
    """A measured time beside a ratio would make the ratio seem measured too."""
    forecast = "'s forecast" if run.measured and not base.measured else ""
    gain = speedup(base.ms / run.ms, measured=run.measured and base.measured)
    return f"{described_time(run)}, {gain} as fast as {base.precision.upper()}{forecast}"


def _on_own_format(context: Context, own: Run, base: Run) -> str:
    """`quantize` takes no quantized graph, so another precision has to start from the float model."""
    name = str(context.variants.own_quantized).upper()
    what = name if context.variants.existing.activations else f"{name} weights"
    sentence = f"This graph has {what}: {_against(own, base)}."
    if context.target.hardware.supports(DType.INT8) and context.planned.ms * WORTHWHILE < own.ms:
        sentence += (
            f" From the float model, INT8 would take {described_time(context.planned)}, before accuracy is checked."
        )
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
