"""The shapes that a measured engine is built for: those that it will serve, and those of the samples that judge it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from roofline.errors import RooflineError
from roofline.graph.inputs import declared_inputs, shape_tensors
from roofline.graph.model import Model
from roofline.graph.ranges import ShapeRange
from roofline.ir import Graph, Shape
from roofline.quantization.feeds import Feed, model_inputs
from roofline.quantization.sets import Progress, Sets
from roofline.trt.default_range import default_range
from roofline.units import dims


@dataclass(frozen=True)
class Profiles:
    ranges: Sequence[ShapeRange]  # timing and samples use the first
    batches: Mapping[str, int]  # the smallest that each input takes, where that is above 1

    def copies(self, feed: Feed) -> dict[str, int]:
        return {name: batch for name, batch in self.batches.items() if len(feed[name]) == 1}


def profiles_for(model: Model, graph: Graph, asked: Sequence[ShapeRange], sets: Sets, progress: Progress) -> Profiles:
    """The user's own must fit the samples. Ours is the one of the trtexec line, widened until it does."""
    declared = declared_inputs(model)
    fixed = {name: shape[0] for name, shape in declared.items() if shape and isinstance(shape[0], int)}
    for tensor in graph.inputs:
        if tensor.name in fixed and tensor.shape[0] != fixed[tensor.name]:
            raise RooflineError(
                f"The export fixes the batch at {fixed[tensor.name]}, so no engine of {tensor.shape[0]} can be built "
                "from it. Export it with a dynamic batch, or drop --batch."
            )
    ranges = list(asked) or [chosen for chosen in [default_range(model, graph)] if chosen]
    batches = {name: size for name, size in fixed.items() if size > 1}
    if not ranges:
        return Profiles((), batches)
    smallest = ranges[0].at("min")
    dynamic = {
        name: smallest[name][0] for name, item in model_inputs(model).items() if item.batched and name not in fixed
    }
    dynamic = {name: size for name, size in dynamic.items() if size > 1}
    if dynamic and any(tensor.shape[:1] != (graph.batch,) for tensor in graph.outputs):
        raise RooflineError("An output has no row for each sample, so --measure needs a --min-shape with a batch of 1.")
    profiles = Profiles(ranges, batches | dynamic)
    shapes = _sample_shapes(model, profiles, sets, progress)
    if not asked:
        return Profiles([_widened(ranges[0], shapes)], profiles.batches)
    for name, shape in shapes:
        _require_inside(ranges[0], name, shape)
    return profiles


def _sample_shapes(model: Model, profiles: Profiles, sets: Sets, progress: Progress) -> Iterator[tuple[str, Shape]]:
    """As they are fed. A shape tensor gives its values. Where only the batch is open, no sample need be read."""
    valued = shape_tensors(model)
    inputs = model_inputs(model).values()
    if not valued and not any(isinstance(size, str) for item in inputs for size in item.declared[item.batched :]):
        return
    for subset in (sets.picking, sets.certifying):
        for sample in subset.read("Reading shapes", progress):
            copies = profiles.copies(sample.feed)
            for name in profiles.ranges[0].opt:
                value = sample.feed[name]
                if name in valued:
                    yield name, tuple(map(int, value.flat))
                else:
                    yield name, (copies[name], *value.shape[1:]) if name in copies else value.shape


def _widened(profile: ShapeRange, shapes: Iterable[tuple[str, Shape]]) -> ShapeRange:
    low, high = profile.at("min"), profile.at("max")
    for name, shape in shapes:
        low[name], high[name] = tuple(map(min, low[name], shape)), tuple(map(max, high[name], shape))
    return ShapeRange(low, profile.opt, high)


def _require_inside(profile: ShapeRange, name: str, shape: Shape) -> None:
    low, high = profile.min[name], profile.max[name]
    if not all(a <= size <= b for a, size, b in zip(low, shape, high)):
        raise RooflineError(
            f"A sample of {name!r} is {dims(shape)}, outside the first profile's {dims(low)} to {dims(high)}, "
            "so the engine could not be checked on it. Widen the profile, or give samples that fit."
        )
