"""`sweep`: one model over many shapes, precisions and devices."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from roofline.analysis.predict import predict
from roofline.errors import RooflineError
from roofline.files import tracked
from roofline.graph.inputs import Sizes, batch_axes, declared_inputs, shape_tensors
from roofline.graph.model import Model, ModelSource, read_model
from roofline.graph.ranges import POINTS, ShapeRange, Shapes, check_ranges
from roofline.graph.resolve import resolve
from roofline.grouping import grouped
from roofline.plan.planner import WORTHWHILE
from roofline.result.analysis import Result
from roofline.result.studies import RangeAdvice, Sweep, SweepPoint
from roofline.scheme import parse_precisions
from roofline.studies.changes import changes_along
from roofline.studies.memory import activation_bytes, weight_bytes
from roofline.studies.search import best_batch
from roofline.studies.sweep_verdict import verdict
from roofline.studies.traffic import advise_ranges
from roofline.target.hardware import Hardware, HardwareSource, load_hardware
from roofline.target.target import Target
from roofline.target.tensorrt import DEFAULT_RELEASE, ReleaseSource, find_release
from roofline.terms import Precision
from roofline.trt.command import trtexec_line
from roofline.units import dims as spelled
from roofline.variants import Variants
from roofline.work.count import count

MAX_POINTS = 1000  # shapes x devices
MAX_BATCH = 4096  # to which the best is looked for, where no batches are listed
_DEFAULT_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class _Stop:
    sizes: Sizes
    label: str
    series: str
    size: int

    def at_batch(self, batch: int) -> "_Stop":
        label = ", ".join(filter(None, (f"batch {batch}", self.series)))
        return _Stop(_rebatched(self.sizes, batch), label, self.series, batch)


@tracked
def sweep(
    model: ModelSource,
    hw: HardwareSource | Sequence[HardwareSource],
    *,
    precision: str | Sequence[str] | None = None,
    batch: int | Sequence[int] | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    shapes: Shapes | None = None,
    values: Mapping[str, Sequence[float]] | None = None,
    ranges: Sequence[ShapeRange] = (),
    traffic: Sequence[tuple[Shapes, float]] = (),
    latency_budget_ms: float | None = None,
    pin: Mapping[str, str] | None = None,
    tensorrt: ReleaseSource = DEFAULT_RELEASE,
) -> Sweep:
    """Over `batch` and `dims`, or over the points of `ranges`. `traffic` says how often each shape occurs."""
    release = find_release(tensorrt)
    targets = [Target(device, release) for device in _devices(hw)]
    asked = parse_precisions(precision) if precision else []
    if latency_budget_ms is not None and not latency_budget_ms > 0:
        raise RooflineError("--latency-budget must be above 0.")
    parsed, base = read_model(model), Sizes(shapes=shapes or {}, values=values or {})
    batches, sizes = _grid(parsed, batch, dims or {})
    advice = None
    if ranges or traffic:
        if batches or sizes:
            raise RooflineError("Give either --batch and --dim, or profiles and --traffic, not both.")
        check_ranges(parsed, ranges)
        advice = advise_ranges(parsed, base, ranges, traffic, targets[0]) if traffic else None
        ranges = ranges or [ShapeRange(*profile) for profile in (advice.ranges if advice else ())]
        profiles = tuple((r.at("min"), r.at("opt"), r.at("max")) for r in ranges)
        command = trtexec_line(model, parsed, resolve(parsed, ranges[0].sizes("opt", base)), release, ranges)
        advice = replace(advice or RangeAdvice(ranges=profiles), trtexec=command.line, warnings=command.warnings)
        axis, stops = "input elements", list(_range_stops(base, ranges))
    else:
        swept = batches or _default_batches(parsed, base, sizes, has_budget=latency_budget_ms is not None)
        axis, stops = _grid_stops(base, swept, sizes, len(targets))

    study = _Study(parsed, pin or {}, latency_budget_ms)
    points = [point for stop in stops for target in targets for point in study.points(stop, target, asked)]
    curves = grouped(points, lambda point: (point.hardware, point.precision, point.series))
    changes = [change for curve in curves for change in changes_along(curve, study.results, axis)]
    if axis == "batch" and latency_budget_ms:
        limit = max(stop.size for stop in stops) if batches or len(points) == len(curves) else MAX_BATCH
        by_name = {target.hardware.name: target for target in targets}
        found = [study.best(curve, stops, by_name[curve[0].hardware], limit) for curve in curves]
        allowed = [point for point in found if point]
    else:
        allowed = [point for point in points if study.allows(point)]
    result = Sweep(
        verdict=(),
        axis=axis,
        points=tuple(points),
        changes=tuple(changes),
        latency_budget_ms=latency_budget_ms,
        best=tuple(allowed) if latency_budget_ms else (),
        chosen=tuple(_chosen(allowed, axis)),
        shape_tensors=tuple(shape_tensors(parsed)),
        range_advice=advice,
        results=tuple(study.results),
    )
    return replace(result, verdict=tuple(verdict(result)))


class _Study:
    """Forecasts one model at any stop, and keeps the results that are shown."""

    def __init__(self, model: Model, pin: Mapping[str, str], budget_ms: float | None) -> None:
        self.model, self.pin, self.budget_ms = model, pin, budget_ms
        self.results: list[Result] = []
        self._variants = functools.lru_cache(maxsize=1)(self._resolved)  # for all devices and precisions

    def _resolved(self, stop: _Stop) -> Variants:
        return Variants(count(resolve(self.model, stop.sizes)), self.pin)

    def allows(self, point: SweepPoint) -> bool:
        return point.fits is not False and point.forecast_ms <= (self.budget_ms or math.inf)

    def points(self, stop: _Stop, target: Target, asked: Sequence[Precision]) -> list[SweepPoint]:
        # A precision that only some of the devices have is left out for the others.
        precisions = [name for name in asked if name == Precision.AS_IS or target.hardware.supports(name)] or asked
        result = predict(self._variants(stop), target, precisions, findings=False)
        self.results.append(result)
        return [self._point(stop, target, run.precision, run.ms) for run in result.runs]

    def _point(self, stop: _Stop, target: Target, precision: Precision, ms: float) -> SweepPoint:
        variants, memory_gb = self._variants(stop), target.hardware.memory_gb
        layers, batch = variants.get(precision, target).layers, variants.flow.workload.graph.batch
        weights, activations = weight_bytes(layers), activation_bytes(variants.flow, layers)
        return SweepPoint(
            result=len(self.results) - 1,
            hardware=target.hardware.name,
            precision=precision,
            label=stop.label,
            series=stop.series,
            size=stop.size,
            batch=batch,
            forecast_ms=ms,
            per_second=(batch or 1) * 1000 / ms if ms else 0.0,
            weight_bytes=weights,
            activation_bytes=activations,
            fits=None if memory_gb is None else weights + activations <= memory_gb * 1e9,
        )

    def best(
        self, curve: Sequence[SweepPoint], stops: Sequence[_Stop], target: Target, limit: int
    ) -> SweepPoint | None:
        """Of a curve over batches, between its points too."""
        listed, precision = {point.size: point for point in curve}, Precision(curve[0].precision)
        like = next(stop for stop in stops if stop.series == curve[0].series)

        def trial(batch: int) -> float | None:
            point = listed.get(batch)
            if point is None:
                stop = like.at_batch(batch)
                ms = self._variants(stop).get(precision, target).forecast_ms(target)
                point = self._point(stop, target, precision, ms)
            return point.forecast_ms if point.forecast_ms and self.allows(point) else None

        batch = best_batch(trial, listed, limit)
        if batch is None:
            return None
        return listed.get(batch) or self.points(like.at_batch(batch), target, [precision])[0]


def _chosen(allowed: Sequence[SweepPoint], axis: str) -> Iterator[SweepPoint]:
    """For each device and each size of a sample. Of nearly equal choices, the smaller batch and the wider precision."""
    for points in grouped(allowed, lambda point: (point.hardware, point.series if axis == "batch" else point.label)):
        most = max(map(_worth, points))
        yield next(point for point in points if _worth(point) >= 0.999 * most)


def _worth(point: SweepPoint) -> float:
    """Its samples a second. To quantize is worth the trouble only for a clear gain, as in `analyze`."""
    return point.per_second / (WORTHWHILE if point.precision in (Precision.INT8, Precision.FP8) else 1)


def _devices(hw: HardwareSource | Sequence[HardwareSource]) -> list[Hardware]:
    """Each once. The result tells them apart by name."""
    sources = hw.split(",") if isinstance(hw, str) else hw if isinstance(hw, Sequence) else [hw]
    devices: dict[str, Hardware] = {}
    for device in map(load_hardware, sources):
        if asdict(devices.setdefault(device.name, device)) != asdict(device):
            raise RooflineError(f"Two different devices are named {device.name!r}. Change `name` in one's file.")
    if not devices:
        raise RooflineError("--hw needs a device.")
    return list(devices.values())


def _grid(
    model: Model, batch: int | Sequence[int] | None, dims: Mapping[str, int | Sequence[int]]
) -> tuple[list[int], dict[str, list[int]]]:
    """The batches, whichever option gives them, and the sizes of the other dimensions."""
    sizes = {name: _in_order(given) for name, given in dims.items()}
    if batch is not None:
        return _in_order(batch), sizes
    named = next((name for name in _batch_dimensions(model) if name in sizes), None)
    return sizes.pop(named) if named else [], sizes


def _default_batches(model: Model, base: Sizes, dims: Mapping[str, list[int]], *, has_budget: bool) -> Sequence[int]:
    """None where another size varies, unless there is a best batch to find for each."""
    if any(len(sizes) != 1 for sizes in dims.values()):
        return _DEFAULT_BATCHES if has_budget and _batch_dimensions(model) else ()
    if batch_axes(declared_inputs(model)):
        return _DEFAULT_BATCHES
    fixed = resolve(model, replace(base, dims={name: sizes[0] for name, sizes in dims.items()})).batch
    return [fixed or 1]


def _batch_dimensions(model: Model) -> list[str]:
    """The names of a batch that is dynamic."""
    declared = declared_inputs(model)
    sizes = [(declared[name] or ())[axis] for name, axis in batch_axes(declared).items()]
    return [size for size in sizes if isinstance(size, str)]


def _in_order(sizes: int | Sequence[int]) -> list[int]:
    return sorted({int(size) for size in sizes}) if isinstance(sizes, Iterable) else [int(sizes)]


def _grid_stops(
    base: Sizes, batches: Sequence[int], dims: Mapping[str, Sequence[int]], devices: int
) -> tuple[str, list[_Stop]]:
    if (total := math.prod(map(len, dims.values())) * max(len(batches), 1) * devices) > MAX_POINTS or not total:
        raise RooflineError(f"That is {total:,} shapes and devices; a sweep takes 1 to {MAX_POINTS:,}.")
    varying = [name for name, sizes in dims.items() if len(sizes) > 1]
    along = varying[-1] if varying and len(batches) < 2 else None  # or else the batch
    stops = []
    for sizes in itertools.product(*dims.values()):
        named = dict(zip(dims, sizes))
        words = [f"{name}={size}" for name, size in named.items() if name != along]
        if along is None:
            like = _Stop(replace(base, dims=named), "", ", ".join(words), 0)
            stops += [like.at_batch(batch) for batch in batches]
            continue
        series = [*(f"batch {batch}" for batch in batches), *words]
        given = _rebatched(replace(base, dims=named), batches[0]) if batches else replace(base, dims=named)
        stops.append(_Stop(given, ", ".join([f"{along}={named[along]}", *series]), ", ".join(series), named[along]))
    return along or "batch", stops


def _rebatched(sizes: Sizes, batch: int) -> Sizes:
    """The batch sets the first size of a shape that is given whole."""
    shapes = {name: (batch, *shape[1:]) if len(shape) > 1 else shape for name, shape in sizes.shapes.items()}
    return replace(sizes, batch=batch, shapes=shapes)


def _range_stops(base: Sizes, ranges: Sequence[ShapeRange]) -> Iterator[_Stop]:
    for (number, profile), point in itertools.product(enumerate(ranges), POINTS):
        series = f"profile {number}" if len(ranges) > 1 else ""
        shapes = profile.at(point)
        label = f"{series} {point} ({', '.join(dict.fromkeys(map(spelled, shapes.values())))})".strip()
        yield _Stop(profile.sizes(point, base), label, series, sum(map(math.prod, shapes.values())))
