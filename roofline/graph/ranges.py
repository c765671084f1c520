"""TensorRT's optimization profiles: the smallest, the usual and the largest shape of each dynamic input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from roofline.errors import RooflineError
from roofline.graph.inputs import Sizes, declared_inputs, is_static, shape_tensors
from roofline.graph.model import Model
from roofline.ir import Shape
from roofline.units import dims

Shapes = Mapping[str, Sequence[int]]
POINTS = ("min", "opt", "max")


@dataclass(frozen=True)
class ShapeRange:
    """For a shape tensor, give its values in place of a shape, as trtexec does."""

    min: Shapes
    opt: Shapes
    max: Shapes

    def at(self, point: str) -> dict[str, tuple[int, ...]]:
        return {name: tuple(shape) for name, shape in getattr(self, point).items()}

    def by_input(self) -> dict[str, tuple[Shape, Shape, Shape]]:
        return {name: (tuple(self.min[name]), tuple(self.opt[name]), tuple(self.max[name])) for name in self.opt}

    def sizes(self, point: str, base: Sizes) -> Sizes:
        return replace(base, shapes={**base.shapes, **self.at(point)})


def check_ranges(model: Model, ranges: Sequence[ShapeRange]) -> None:
    declared, valued = declared_inputs(model), shape_tensors(model)
    needed = [name for name, shape in declared.items() if not is_static(shape) or name in valued]
    for number, profile in enumerate(ranges):
        where = f"Profile {number}" if len(ranges) > 1 else "The profile"
        for point in POINTS:
            if unknown := sorted(profile.at(point).keys() - declared.keys()):
                raise RooflineError(
                    f"{where} names {unknown[0]!r}, which is no input. The inputs are: {', '.join(declared)}."
                )
        for name in dict.fromkeys([*needed, *profile.min, *profile.opt, *profile.max]):
            what = "the values of the shape tensor" if name in valued else "the input"
            if lacking := [point for point in POINTS if name not in profile.at(point)]:
                raise RooflineError(f"{where} does not cover {what} {name!r}. Add it to --{lacking[0]}-shape.")
            _check_input(
                where, name, [profile.at(point)[name] for point in POINTS], None if name in valued else declared[name]
            )
            if name in valued and len(profile.opt[name]) != valued[name]:
                raise RooflineError(
                    f"{where}: {name!r} is a shape tensor, so give its {valued[name]} values, not its shape."
                )


def _check_input(where: str, name: str, shapes: list[tuple[int, ...]], declared: Sequence[int | str] | None) -> None:
    if len(set(map(len, shapes))) > 1:
        raise RooflineError(f"{where} gives {name!r} different ranks: {', '.join(map(dims, shapes))}.")
    for axis, (low, usual, high) in enumerate(zip(*shapes)):
        if not low <= usual <= high:
            raise RooflineError(
                f"{where} needs min <= opt <= max, but dimension {axis} of {name!r} is {low}, {usual} and {high}."
            )
        if declared and axis < len(declared) and isinstance(declared[axis], int) and not low == high == declared[axis]:
            raise RooflineError(
                f"{where} sets dimension {axis} of {name!r}, which the model fixes at {declared[axis]}."
            )
