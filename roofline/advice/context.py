"""What the findings are drawn from, and what they share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from roofline.cost.anchor import anchored
from roofline.cost.roofs import predicted_run
from roofline.ir import Node
from roofline.paths import path_of
from roofline.result.analysis import LayerResult, Run
from roofline.target.target import Target
from roofline.terms import DType, Precision
from roofline.units import counted, duration, rough_duration, rough_range
from roofline.variants import Variant, Variants

NOTICEABLE = 0.01  # of the model's time


@dataclass(frozen=True)
class Context:
    variants: Variants
    target: Target
    runs: Sequence[Run]
    anchor: tuple[Run, str] | None  # a measurement, and how to name it
    engines: Sequence[Run] = ()  # the runs whose layers are those that TensorRT built, timed or not
    _predicted: dict[str, Run] = field(default_factory=dict)

    @property
    def floats(self) -> DType:
        return self.target.floats

    def predicted(self, precision: str) -> Run:
        """Whether or not the user asked for it."""
        if precision not in self._predicted:
            given = None if self.anchor else next((run for run in self.runs if run.precision == precision), None)
            self._predicted[precision] = given or self.forecast(self.variants.get(Precision(precision), self.target))
        return self._predicted[precision]

    @cached_property
    def planned(self) -> Run:
        """INT8 by our own placement, whatever Q/DQ nodes the graph has."""
        if self.variants.get(Precision.INT8, self.target).planned:
            return self.predicted(DType.INT8)
        return self.forecast(self.variants.planned(Precision.INT8, self.target))

    def forecast(self, variant: Variant) -> Run:
        forecasts = variant.forecasts(self.target)
        run = predicted_run(variant.precision, variant.layers, self.target, forecasts=forecasts)
        return anchored(run, *self.anchor) if self.anchor else run

    def own_precision(self) -> Precision | None:
        """Of the run that follows a graph which is quantized to another type than INT8, if the device can run it."""
        dtype = self.variants.own_quantized
        if dtype in (None, DType.INT8) or not self.variants.runs_as_it_is(self.target):
            return None
        named = dtype in (DType.FP8, DType.INT4) and self.target.hardware.supports(dtype)
        return Precision(dtype) if named else Precision.AS_IS

    def best_known(self, precision: str) -> Run:
        return next((run for run in self.engines if run.precision == precision), None) or self.predicted(precision)

    def path(self, node: str) -> str:
        """With its module, where its name leaves that out."""
        return path_of(node, self.variants.flow.workload.modules.get(node, ""))

    def has_int8_pairs(self) -> bool:
        return self.variants.own_quantized == DType.INT8


def described_time(run: Run) -> str:
    return f"a measured {duration(run.ms)}" if run.measured else f"a forecast {rough_duration(run.ms)}"


def described_total(layers: Sequence[LayerResult]) -> str:
    ms = sum(layer.ms for layer in layers)
    if all(layer.measured for layer in layers):
        return f"a measured {duration(ms)}"
    estimated = any(layer.estimated_ms is not None for layer in layers)
    return f"{'an estimated' if estimated else 'a forecast'} {rough_duration(ms)}"


def headline_time(run: Run) -> str:
    """A forecast comes with its interval."""
    if run.measured or not run.forecast_low_ms or not run.forecast_high_ms:
        return described_time(run)
    return f"{described_time(run)} (likely {rough_range(run.forecast_low_ms, run.forecast_high_ms)})"


def time_of(run: Run) -> str:
    """What the shares of its layers are of."""
    return f"{run.precision.upper()}'s {'measured time' if run.profiled_ms else 'forecast'}"


def moves_mostly_weights(layer: LayerResult) -> bool:
    return 2 * layer.weight_bytes > layer.bytes


def names_of(named: Iterable[LayerResult | Node]) -> tuple[str, ...]:
    return tuple(each.name for each in named)


def label(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} like it" if len(names) > 1 else "")


def subject(layers: Sequence[LayerResult]) -> str:
    return layers[0].name if len(layers) == 1 else counted(len(layers), "layer")
