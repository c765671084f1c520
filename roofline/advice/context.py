"""What the findings are drawn from, and what they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from roofline.advice.variants import Variants, rest_precision
from roofline.result import LayerResult, Run
from roofline.roof.anchor import anchored
from roofline.roof.cost import predicted_run
from roofline.roof.hardware import Hardware
from roofline.units import counted

NOTICEABLE = 0.01  # of the model's time


@dataclass(frozen=True)
class Context:
    variants: Variants
    hardware: Hardware
    runs: Sequence[Run]
    anchor: tuple[Run, str] | None  # a measurement, and how to name it
    _predicted: dict[str, Run] = field(default_factory=dict)

    @property
    def floats(self) -> str:
        return rest_precision(self.hardware)

    def predicted(self, precision: str) -> Run:
        """Whether or not the user asked for it."""
        if precision not in self._predicted:
            given = [] if self.anchor else [run for run in self.runs if run.precision == precision]
            run = (
                given[0]
                if given
                else predicted_run(precision, self.variants.get(precision, self.hardware).layers, self.hardware)
            )
            self._predicted[precision] = anchored(run, *self.anchor) if self.anchor else run
        return self._predicted[precision]

    def planned(self) -> Run:
        """INT8 by our own placement, whatever Q/DQ nodes the graph has."""
        if self.variants.get("int8", self.hardware).planned:
            return self.predicted("int8")
        run = predicted_run("int8", self.variants.planned("int8", self.hardware).layers, self.hardware)
        return anchored(run, *self.anchor) if self.anchor else run

    def best_known(self, precision: str) -> Run:
        measured = (run for run in self.runs if run.precision == precision and run.source == "measured")
        return next(measured, None) or self.predicted(precision)


def label(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} like it" if len(names) > 1 else "")


def subject(layers: Sequence[LayerResult]) -> str:
    return layers[0].name if len(layers) == 1 else counted(len(layers), "layer")
