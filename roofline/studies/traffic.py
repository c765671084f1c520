"""From how often each shape occurs: which opt shape to build for, and whether to split the range.

TensorRT picks its kernels for the opt shape, so what matters is where the time goes, not where the requests do.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from roofline.cost.forecast import total_ms
from roofline.errors import RooflineError
from roofline.graph.inputs import Sizes
from roofline.graph.model import Model
from roofline.graph.ranges import ShapeRange, Shapes, check_ranges
from roofline.graph.resolve import resolve
from roofline.result.studies import RangeAdvice
from roofline.result.studies import Shapes as Exact
from roofline.target.target import Target
from roofline.terms import Precision
from roofline.units import dims
from roofline.variants import Variants
from roofline.work.count import count

# A rule of thumb, not a forecast: split when this much of the time is this far, in work, from the opt shape.
_FAR, _WORTH_SPLITTING = 4.0, 0.2


@dataclass(frozen=True)
class _Load:
    shapes: Exact
    flops: int
    ms: float  # its forecast, times how often it occurs


def advise_ranges(
    model: Model, base: Sizes, ranges: Sequence[ShapeRange], traffic: Sequence[tuple[Shapes, float]], target: Target
) -> RangeAdvice:
    loads = sorted(
        (_load(model, base, ranges, shapes, weight, target) for shapes, weight in traffic), key=lambda x: x.flops
    )
    total = sum(load.ms for load in loads) or 1
    opt = _middle(loads)
    far = sum(load.ms for load in loads if _distance(load, opt) >= math.log(_FAR)) / total
    groups = [loads]
    if far >= _WORTH_SPLITTING:
        groups = min(
            ([loads[:cut], loads[cut:]] for cut in range(1, len(loads))), key=lambda pair: sum(map(_spread, pair))
        )
        opts = " and ".join(_spelled(_middle(group)) for group in groups)
        reason = f"Split the range in two, with opt shapes {opts}: with one profile, {far:.0%} of the time would be"
    else:
        reason = f"Keep one profile, with its opt shape at {_spelled(opt)}: only {far:.0%} of the time is"
    # Together the profiles still cover all that the user's did.
    low = [[*(load.shapes for load in group)] for group in groups]
    high = [list(shapes) for shapes in low]
    low[0] += [r.at("min") for r in ranges]
    low[-1] += low[0] if len(groups) > 1 else []
    high[-1] += [*high[0], *(r.at("max") for r in ranges)]
    profiles = tuple((_bound(a, min), _middle(group).shapes, _bound(b, max)) for a, group, b in zip(low, groups, high))
    return RangeAdvice(
        ranges=profiles,
        reason=f"{reason} spent on shapes with at least {_FAR:.0f} times its work, or at most 1/{_FAR:.0f} of it.",
    )


def _load(
    model: Model, base: Sizes, ranges: Sequence[ShapeRange], shapes: Shapes, weight: float, target: Target
) -> _Load:
    exact = {name: tuple(shape) for name, shape in shapes.items()}
    if not weight > 0:
        raise RooflineError("--traffic needs a count above 0 for each shape.")
    try:
        check_ranges(model, [ShapeRange(exact, exact, exact)])
    except RooflineError as error:
        raise RooflineError(
            f"--traffic needs a shape for every dynamic input. {error}".replace("--min-shape", "--traffic")
        ) from error
    if ranges and not any(_covers(profile, exact) for profile in ranges):
        raise RooflineError(f"--traffic has {', '.join(map(dims, exact.values()))}, which is outside every profile.")
    workload = count(resolve(model, replace(base, shapes={**base.shapes, **exact})))
    layers = Variants(workload).get(Precision(target.floats), target).layers
    return _Load(exact, max(workload.flops, 1), weight * total_ms(layers, target))


def _covers(profile: ShapeRange, shapes: Exact) -> bool:
    sizes = (zip(profile.min[name], shapes[name], profile.max[name]) for name in shapes.keys() & profile.min.keys())
    return all(low <= size <= high for axes in sizes for low, size, high in axes)


def _distance(a: _Load, b: _Load) -> float:
    return abs(math.log(a.flops / b.flops))


def _middle(loads: list[_Load]) -> _Load:
    """The median by time."""
    return min(loads, key=lambda opt: sum(load.ms * _distance(load, opt) for load in loads))


def _spread(loads: list[_Load]) -> float:
    opt = _middle(loads)
    return sum(load.ms * _distance(load, opt) for load in loads)


def _bound(shapes: list[Exact], pick: Callable[[Iterable[int]], int]) -> Exact:
    return {name: tuple(map(pick, zip(*(each[name] for each in shapes)))) for name in shapes[0]}


def _spelled(load: _Load) -> str:
    return ", ".join(dict.fromkeys(map(dims, load.shapes.values())))
