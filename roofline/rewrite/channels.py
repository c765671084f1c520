"""Finds the tensors whose channels can be rescaled by changing stored weights alone, and rescales them.

A stream is a set of tensors that must all take the same positive factor for each channel, such as the sums along a
ResNet's stage. The weights that write it are divided by the factors, and those that read it are multiplied.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from roofline.ir import Array, Shape
from roofline.opspec import Trait
from roofline.rewrite.editable import Editable, derived, has, name_of, operand, operands, shape_of
from roofline.rewrite.float_types import FP32

Shapes = Mapping[str, Shape]


class Span(NamedTuple):
    tensor: str
    start: int  # its first channel that is the stream's


@dataclass(frozen=True)
class Weight:
    name: str
    axis: int  # that runs over the stream's channels
    start: int = 0  # the first of them
    groups: int = 1  # of a convolution that reads them


class Product(NamedTuple):
    node: str
    tensor: str  # that it reads
    weight: Weight


@dataclass(eq=False)
class Stream:
    width: int
    axes: dict[str, int] = field(default_factory=dict)  # of each tensor's channels
    spans: list[Span] = field(default_factory=list)  # a Concat's result holds the channels of several streams
    divided: list[Weight] = field(default_factory=list)
    multiplied: list[Weight] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    from_norm: bool = False
    branch: list[str] = field(default_factory=list)  # the readers of its first tensor that get it through a Mul

    @property
    def name(self) -> str:
        return self.spans[0].tensor

    @property
    def needs_mul(self) -> bool:
        """No weight can divide it, so a Mul does, for its products alone."""
        return bool(self.branch)


class _Place(NamedTuple):
    value: ir.Value
    axis: int  # of its channels
    start: int  # the first that is the stream's


class _Blocked(Exception):
    """Something needs the tensor's values as they are."""


def find_streams(model: Editable, shapes: Shapes) -> list[Stream]:
    """Those that a convolution or a matrix product reads."""
    products = [node for node in model.graph if has(node, Trait.WEIGHS)]
    read = [(operands(node)[0][1], _channel_axis(node)) for node in products]
    written = [(node.outputs[0], _channel_axis(node)) for node in products]  # these lead to the parts of a Concat
    streams = []
    seen: set[tuple[Span, int]] = set()  # with its width
    for value, axis in (*read, *written):
        shape = shapes.get(name_of(value), ())
        if len(shape) > 1 and (Span(name_of(value), 0), shape[axis]) not in seen:
            walk = _Walk(model.graph, shapes)
            with suppress(_Blocked):
                streams.append(walk.stream_of(value, axis))
            seen.update((span, walk.stream.width) for span in walk.stream.spans)
    found = {name for stream in streams for name in stream.axes}
    for value in dict.fromkeys(_root(value) for value, axis in read if axis == -1 and value.name not in found):
        with suppress(_Blocked):
            streams.append(_Walk(model.graph, shapes).branch_of(value))
    return streams


def rescaled(source: Editable, changes: Iterable[tuple[Stream, Sequence[float]]]) -> Editable:
    """Each stream's tensors are divided by its factors. The names and the outputs stay as they are."""
    model = source.copy()
    nodes = {node.name: node for node in model.graph}
    for stream, numbers in changes:
        factors = np.array(numbers, np.float32)
        for weights, by in ((stream.divided, 1 / factors), (stream.multiplied, factors)):
            for weight in weights:
                value = model.graph.initializers[weight.name]
                assert value.const_value is not None
                value.const_value = derived(value.const_value, partial(_times, weight, by), FP32)
        if stream.branch:
            _multiply_input(model, [nodes[name] for name in stream.branch], 1 / factors)
    return model


def _multiply_input(model: Editable, readers: Sequence[ir.Node], by: Array) -> None:
    value = operands(readers[0])[0][1]
    inputs = [value, model.add_constant(f"{value.name}/smoothing", by)]
    result, writer = model.new_value(f"{value.name}/smoothed", FP32), value.producer()
    assert writer is not None
    writer.append(ir.node("Mul", inputs, outputs=[result], name=model.fresh_name(f"{result.name}/Mul")))
    for reader in readers:
        reader.replace_input_with(0, result)


def _times(weight: Weight, by: Array, array: Array) -> Array:
    factors = np.ones(array.shape[weight.axis] * weight.groups, np.float32)
    factors[weight.start : weight.start + len(by)] = by
    if weight.groups > 1:
        factors = np.repeat(factors.reshape(weight.groups, -1), len(array) // weight.groups, 0)
    return np.asarray(array * factors.reshape(*factors.shape, *[1] * (array.ndim - 1 - weight.axis)))


class _Walk:
    """From one tensor to all that share its factors. An operator that is not known to pass them blocks the stream."""

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self.graph, self.shapes = graph, shapes
        self.stream = Stream(width=0)
        self._joined: set[_Place] = set()
        self._pending: list[_Place] = []

    def stream_of(self, value: ir.Value, axis: int) -> Stream:
        self._start(value, axis)
        self._finish()
        return self.stream

    def _finish(self) -> None:
        while self._pending:
            place = self._pending.pop()
            self._follow_writer(place)
            for reader, position in place.value.uses():
                self._follow_reader(reader, position, place)
        _require(bool(self.stream.products))

    def branch_of(self, value: ir.Value) -> Stream:
        """The way to matrix products from a norm or an activation, in whose kernel TensorRT will do a Mul too."""
        writer = value.producer()
        _require(writer is not None and (has(writer, Trait.ENDS_AFFINE) or has(writer, Trait.ELEMENTWISE)))
        place = self._start(value, -1)
        self._pending.clear()
        for reader, position in value.uses():
            if position == 0 and (has(reader, Trait.WEIGHS) or has(reader, Trait.RESHAPES)):
                self._follow_reader(reader, 0, place)
                self.stream.branch.append(reader.name or "")
        self._finish()
        _require(not self.stream.divided)
        return self.stream

    def _start(self, value: ir.Value, axis: int) -> _Place:
        shape = self._shape(value)
        _require(len(shape) > 1)
        self.stream.width = shape[axis]
        self._join(place := _Place(value, axis % len(shape), 0), shape[axis])
        return place

    def _join(self, place: _Place, size: int) -> None:
        """`size` is what its axis must have."""
        value, axis, start = place
        shape = self._shape(value)
        _require(0 <= axis < len(shape) and shape[axis] == size and start + self.stream.width <= size)
        _require(value.dtype == FP32 and not value.is_graph_output())
        _require(self.stream.axes.setdefault(name_of(value), axis) == axis)
        if place not in self._joined:
            self._joined.add(place)
            self._pending.append(place)
            self.stream.spans.append(Span(name_of(value), start))

    def _follow_writer(self, place: _Place) -> None:
        node, axis = place.value.producer(), place.axis
        if node is None or node.domain or place.value is not node.outputs[0]:
            raise _Blocked
        after = len(self._shape(place.value)) - 1 - axis
        if node.op_type == "Conv" or has(node, Trait.PER_CHANNEL):
            _require(axis == 1 and len(node.outputs) == 1)
            self.stream.divided += [self._weight(each, 0, place) for _, each in operands(node)[1:3]]
        elif has(node, Trait.WEIGHS):
            _require(after == 0)
            self.stream.divided.append(self._matrix(node, 0 if node.attributes.get_int("transB") else 1, place))
            self.stream.divided += [self._broadcast(bias, place) for _, bias in operands(node)[2:]]
        elif has(node, Trait.ENDS_AFFINE):
            self.stream.divided += [self._broadcast(each, place) for _, each in operands(node)[1:]]
            self.stream.from_norm = True
        elif (gain := _gain(node)) is not None:  # as a written-out norm ends
            self.stream.divided.append(self._broadcast(gain, place))
            self.stream.from_norm = self.stream.from_norm or after == 0
        elif node.op_type == "Concat":
            part, first = next((p, first) for p, first in reversed(self._parts(node, axis)) if first <= place.start)
            self._join(_Place(part, axis, place.start - first), self._shape(part)[axis])
        else:
            self._cross(node, place)

    def _follow_reader(self, node: ir.Node, position: int, place: _Place) -> None:
        _require(node.graph is self.graph and not node.domain)
        value, axis, start = place
        if has(node, Trait.READS_SHAPE):
            return
        if has(node, Trait.WEIGHS):
            _require(position == 0 and not node.attributes.get_int("transA"))
            _require(axis == _channel_axis(node) % len(self._shape(value)))
            if node.op_type == "Conv":
                weight = self._weight(operand(node, 1), 1, place, node.attributes.get_int("group") or 1)
            else:
                weight = self._matrix(node, 1 if node.attributes.get_int("transB") else 0, place)
            self.stream.multiplied.append(weight)
            self.stream.products.append(Product(node.name or "", name_of(value), weight))
        elif node.op_type == "BatchNormalization":
            _require(position == 0 and axis == 1 and len(node.outputs) == 1)
            self.stream.multiplied.append(self._weight(operand(node, 1), 0, place))
            self.stream.divided.append(self._weight(operand(node, 3), 0, place))
        elif node.op_type == "Concat":
            result, first = node.outputs[0], self._parts(node, axis)[position][1]
            self._join(_Place(result, axis, first + start), self._shape(result)[axis])
        else:
            _require(position in dict(_carriers(node)))
            axes = range(len(self._shape(node.outputs[0])))
            matches = [each for each in axes if self._source_axis(node, value, each) == axis]
            _require(len(matches) == 1)
            self._join(_Place(node.outputs[0], matches[0], start), self._size(place))

    def _cross(self, node: ir.Node, place: _Place) -> None:
        """Back from the result of a node that passes the factors on."""
        for _, value in _carriers(node):
            if value.const_value is not None and has(node, Trait.SUMS):
                self.stream.divided.append(self._broadcast(value, place))
            else:
                source_axis = self._source_axis(node, value, place.axis)
                if source_axis is None:
                    raise _Blocked
                self._join(_Place(value, source_axis, place.start), self._size(place))

    def _parts(self, concat: ir.Node, axis: int) -> list[tuple[ir.Value, int]]:
        """Each input, with its first channel in the result."""
        _require(concat.attributes.get_int("axis", 1) % len(self._shape(concat.outputs[0])) == axis)
        parts = [value for _, value in operands(concat)]
        return list(zip(parts, accumulate((self._shape(part)[axis] for part in parts), initial=0)))

    def _source_axis(self, node: ir.Node, source: ir.Value, axis: int) -> int | None:
        """The axis of `source` whose slices become those of the result's `axis`, each from its own alone."""
        before, after = self._shape(source), self._shape(node.outputs[0])
        if has(node, Trait.RESHAPES) and not has(node, Trait.HOMOGENEOUS):
            innermost = max((index for index, size in enumerate(before) if size > 1), default=None)
            return innermost if after[axis] > 1 and math.prod(after[axis + 1 :]) == 1 else None
        if node.op_type == "Transpose":
            return (node.attributes.get_ints("perm") or range(len(before))[::-1])[axis]
        if has(node, Trait.SPATIAL):
            crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
            return 1 if axis == 1 and not crops else None
        if node.op_type == "ReduceMean":
            return axis if axis in _kept_in_place(node, len(before)) else None
        return axis + len(before) - len(after)  # as broadcasting aligns them

    def _shape(self, value: ir.Value) -> Shape:
        shape = self.shapes.get(name_of(value))
        if shape is None or min(shape, default=0) < 0:
            raise _Blocked
        return shape

    def _size(self, place: _Place) -> int:
        return self._shape(place.value)[place.axis]

    def _weight(self, value: ir.Value | None, axis: int, place: _Place, groups: int = 1) -> Weight:
        shape = _own_shape(value)
        _require(0 <= axis < len(shape) and shape[axis] * groups == self._size(place))
        assert value is not None
        return Weight(name_of(value), axis, place.start, groups)

    def _matrix(self, product: ir.Node, axis: int, place: _Place) -> Weight:
        _require(len(_own_shape(operand(product, 1))) == 2)
        return self._weight(operand(product, 1), axis, place)

    def _broadcast(self, value: ir.Value, place: _Place) -> Weight:
        return self._weight(value, place.axis + len(_own_shape(value)) - len(self._shape(place.value)), place)


def _channel_axis(product: ir.Node) -> int:
    return 1 if product.op_type == "Conv" else -1


def _root(value: ir.Value) -> ir.Value:
    """The tensor that it is a view of."""
    while (node := value.producer()) is not None and has(node, Trait.RESHAPES):
        value = operands(node)[0][1]
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise _Blocked


def _own_shape(value: ir.Value | None) -> Shape:
    """Of a stored weight that one node alone reads."""
    if value is None or value.const_value is None or value.const_value.dtype != FP32 or len(value.uses()) != 1:
        raise _Blocked
    return shape_of(value.const_value)


def _gain(node: ir.Node) -> ir.Value | None:
    """The stored vector that a Mul multiplies by."""
    stored = [value for _, value in operands(node) if value.const_value is not None and value.const_value.size > 1]
    return stored[0] if stored and node.op_type == "Mul" else None


def _carriers(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that must take a factor for the result to take it."""
    if has(node, Trait.SUMS):
        return operands(node)
    if node.op_type == "Mul" and _gain(node) is None:
        computed = [(position, value, value.producer()) for position, value in operands(node)]
        ungated = [(position, value) for position, value, maker in computed if maker and not has(maker, Trait.GATES)]
        _require(bool(ungated))
        return ungated[:1]
    passes = any(has(node, trait) for trait in (Trait.HOMOGENEOUS, Trait.SPATIAL, Trait.RESHAPES))
    _require(passes or node.op_type in ("Transpose", "ReduceMean"))
    return operands(node)[:1]


def _kept_in_place(mean: ir.Node, rank: int) -> range:
    """The axes before the first that it reduces."""
    given = operand(mean, 1)
    stored = [] if given is None or given.const_value is None else given.const_value.numpy().tolist()
    return range(min((axis % rank for axis in mean.attributes.get_ints("axes") or stored), default=0))
