"""What `sweep`, `size` and `diff` return."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from roofline.files import PathLike
from roofline.grouping import grouped
from roofline.paths import folded_module
from roofline.result.analysis import Result
from roofline.result.llm import Llm
from roofline.result.quantized import Quantized
from roofline.result.saved import SCHEMA, Answer, load_as
from roofline.terms import Source, Term

Shapes = dict[str, tuple[int, ...]]
Sources = tuple[Source | None, Source | None]  # of A's times and of B's; None in a result of an earlier release


@dataclass(frozen=True, kw_only=True)
class SweepPoint:
    """One shape on one device in one precision."""

    result: int  # its place in `Sweep.results`
    hardware: str
    precision: str
    label: str  # such as "batch 8, seq=128"
    series: str  # the label without the size that varies along a curve
    size: int  # that size
    batch: int | None
    forecast_ms: float
    per_second: float  # samples
    weight_bytes: int
    activation_bytes: int  # the inputs and outputs, and the most of the rest that is alive at once
    fits: bool | None  # None where the device's memory is not known


@dataclass(frozen=True, kw_only=True)
class Change:
    """A layer whose verdict or best precision differs inside a sweep."""

    hardware: str
    precision: str
    layers: tuple[str, ...]
    what: Literal["bound", "precision"]
    before: str
    after: str
    at: str  # the first shape with the new verdict
    series: str = ""  # the sizes that do not vary along its curve
    size: int | None = None  # the exact size at which it turns, where work and bytes grow in line with it
    share: float = 0.0  # of the time, at that shape


@dataclass(frozen=True, kw_only=True)
class RangeAdvice:
    ranges: tuple[tuple[Shapes, Shapes, Shapes], ...]  # min, opt and max of each profile to build
    reason: str = ""
    trtexec: str = ""
    warnings: tuple[str, ...] = ()  # about that line


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep(Answer):
    schema: int = SCHEMA
    verdict: tuple[str, ...]
    axis: str  # what varies along a curve
    points: tuple[SweepPoint, ...]
    changes: tuple[Change, ...] = ()
    latency_budget_ms: float | None = None
    best: tuple[SweepPoint, ...] = ()  # within the budget, for each device, precision and size of a sample
    chosen: tuple[SweepPoint, ...] = ()  # the best of all precisions; with no budget, of the listed batches
    shape_tensors: tuple[str, ...] = ()
    range_advice: RangeAdvice | None = None
    results: tuple[Result, ...]  # one for each shape on each device, then those of the best that lie between

    def likely_ms(self, point: SweepPoint) -> tuple[float, float] | None:
        """The interval of its forecast."""
        run = self.results[point.result].run(point.precision)
        return (run.forecast_low_ms, run.forecast_high_ms) if run.forecast_low_ms and run.forecast_high_ms else None


class Fit(Term):
    FITS = "fits"
    MEASURE = "measure it"  # the need lies within the forecast's interval
    DOES_NOT_FIT = "does not fit"


@dataclass(frozen=True, kw_only=True)
class SizedModel:
    """One of the models that share a device."""

    name: str
    fps: float  # of each stream
    streams: int
    batch: int
    parameters: int
    ops_per_frame: int


@dataclass(frozen=True, kw_only=True)
class DeviceFit:
    name: str
    precision: str
    dense_tops: float
    advertised_tops: float | None
    advertised_as: str
    fps: float  # frames a second, over all streams, on one device
    limit: Literal["compute", "bandwidth", "memory"]
    devices: int
    forecast_fps: float | None = None  # by the forecast, which needs a model
    forecast_devices: int | None = None
    forecast_fps_low: float | None = None  # four timings in five fall between these two
    forecast_fps_high: float | None = None
    fit: Fit | None = None
    margin: float | None = None  # 0.25 is a quarter more frames than are needed: by the forecast, or else the ceiling
    hw: str = ""  # as --hw takes it, with its power mode
    rank: int = 0  # 0 is the smallest here
    bandwidth_gbs: float | None = None
    memory_gb: float | None = None
    validation: str = ""  # how far the forecast was checked on it

    @property
    def needed(self) -> int:
        """Devices, by the ceiling and the forecast."""
        return max(self.devices, self.forecast_devices or 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class Sizing(Answer):
    schema: int = SCHEMA
    verdict: tuple[str, ...]
    required_tops: float  # at the stated utilization
    required_bandwidth_gbs: float
    memory_gb: float
    fps: float  # of several models, all their frames; and a frame is then their mean
    streams: int
    utilization: float
    precision: str
    parameters: int
    tokens: int | None = None
    ops_per_frame: int
    ops_per_token: int | None = None  # 2 x parameters: before attention
    attention_ops_per_frame: int | None = None
    rule_of_thumb_tops: float | None = None  # `required_tops` without attention's quadratic term
    models: tuple[SizedModel, ...] = ()
    devices: tuple[DeviceFit, ...]  # as they were asked for, and then any other power mode that the verdict names
    smallest: str | None = None  # the name of the smallest that fits
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LayerChange:
    """The fewest layers on each side that hold the same ONNX nodes."""

    before: tuple[str, ...]
    after: tuple[str, ...]
    nodes: tuple[str, ...]
    before_ms: float
    after_ms: float
    delta_ms: float
    note: str = ""
    name: str = ""  # in the model's own terms


def folded_changes(changes: Iterable[LayerChange]) -> list[LayerChange]:
    """Those of repeated blocks that changed alike as one, and the largest first. A block that differs stays apart."""

    def likeness(change: LayerChange) -> Hashable:
        share = change.delta_ms / change.before_ms if change.before_ms else 1
        operator = re.sub(r"_\d+$", "", change.name.rpartition("/")[2])
        return folded_module(change.name), operator, change.note, share > 0, share < 0, round(5 * share)

    named = (replace(change, name=change.name or (change.after or change.before)[0]) for change in changes)
    return sorted(map(_summed, grouped(named, likeness)), key=lambda change: -abs(change.delta_ms))


def _summed(group: list[LayerChange]) -> LayerChange:
    first = group[0]
    if len(group) == 1:
        return first
    return replace(
        first,
        name=f"{first.name} and {len(group) - 1:,} like it",
        before_ms=sum(change.before_ms for change in group),
        after_ms=sum(change.after_ms for change in group),
        delta_ms=sum(change.delta_ms for change in group),
    )


@dataclass(frozen=True, kw_only=True)
class RunChange:
    """A run of each result."""

    before: str  # its precision
    after: str
    before_ms: float
    after_ms: float
    change: float
    shipped: bool  # each is the one that would be deployed
    gated: bool  # `Diff.change` answers for it
    note: str = ""
    sources: Sources = (None, None)


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff(Answer):
    schema: int = SCHEMA
    verdict: tuple[str, ...]
    subject: str = ""  # the models and the devices
    before: str  # which run of which result
    after: str
    before_ms: float
    after_ms: float
    change: float  # 0.05 is 5% slower. Where any gated run is slower, it is the worst of them.
    runs: tuple[RunChange, ...] = ()
    comparable: bool = True
    differences: tuple[str, ...] = ()  # that make the results not comparable
    layers: tuple[LayerChange, ...]  # the largest change first
    layer_sources: Sources = (None, None)  # where only an engine's latency was measured, its layers are forecasts
    notes: tuple[str, ...] = ()


Study = Sweep | Sizing | Diff | Llm | Quantized


def load_any(path: PathLike) -> Result | Study:
    kinds: dict[str, type[Result | Study]] = {
        "results": Sweep,
        "required_tops": Sizing,
        "change": Diff,
        "crossovers": Llm,
        "guards": Quantized,
    }
    return load_as(path, lambda keys: next((kind for key, kind in kinds.items() if key in keys), Result))
