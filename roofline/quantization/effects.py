"""What rounding each input and weight would cost at the outputs, from the gradients of a few samples.

A small error e in a tensor whose gradient is g moves the outputs by g·e. Rounding errors are independent, so their
squares add. Clipping errors all point one way, so they are summed before they are squared. The losses have no unit:
they are only compared with each other.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from roofline.ir import Array
from roofline.layers.placement import Edge, Placement
from roofline.quantization.emphasis import Emphasis
from roofline.quantization.gradients import Backward
from roofline.quantization.peaks import Peaks
from roofline.quantization.samples import Sample
from roofline.rewrite.editable import Editable, name_of, operands

_LEVELS = 16  # of a channel's peak, at which clipping is measured
_LOWEST = 2  # under that level are too many values to be worth measuring
_TOGETHER = 2  # where a peak is clipped, so are some values beside it
NEAR_PEAK = 2 ** (np.arange(-2, 6) / 16)  # the limits, as shares of the peak, at which a bunched tensor is rounded
_LEAST_JOINT = 2  # and so are other channels, whose errors may add up


@dataclass
class InputEffect:
    """Of rounding one tensor on its way to some of its readers. Each figure is by channel, and summed over samples."""

    peaks: Peaks
    noise: Array  # the squared gradient, over the values that are not zero: those are exact at any scale
    weighted: Array  # the squared gradient times the squared value
    energy: Array  # the squared value
    usual: Array  # the mean squared gradient
    clipped: Array  # (level, channel): the loss if it is clipped at that level
    joint: Array  # by level: the loss if all channels are
    samples: int = 0

    @classmethod
    def empty(cls, peaks: Peaks) -> "InputEffect":
        width = len(peaks.largest)
        noise, weighted, energy, usual = np.zeros((4, width))
        return cls(peaks, noise, weighted, energy, usual, np.zeros((_LEVELS + 1, width)), np.zeros(_LEVELS + 1))

    def add(self, values: Array, gradient: Array) -> None:
        """Both are (channel, place)."""
        squares, energy = np.square(gradient), np.square(values)
        self.noise += np.einsum("cp,cp->c", squares, (values != 0).astype(np.float32))
        self.weighted += np.einsum("cp,cp->c", squares, energy)
        self.energy += np.einsum("cp->c", energy)
        self.usual += np.einsum("cp->c", squares) / values.shape[1]
        clipping = self._clipping(values, energy, gradient)
        self.clipped += np.square(clipping)
        self.joint += np.square(clipping.sum(1))
        self.samples += 1

    def _clipping(self, values: Array, energy: Array, gradient: Array) -> Array:
        unit = np.maximum(self.peaks.largest, 1e-15) / _LEVELS
        places = np.flatnonzero(energy > np.square(_LOWEST * unit)[:, None])
        channels, large = places // values.shape[1], values.ravel()[places]
        heights, outward = np.abs(large) / unit[channels], gradient.ravel()[places] * np.sign(large)
        bins = np.minimum(heights.astype(np.int64), _LEVELS) * len(unit) + channels
        sums = [np.bincount(bins, each, self.clipped.size) for each in (outward * heights, outward)]
        moment, total = (each.reshape(self.clipped.shape)[::-1].cumsum(0)[::-1] for each in sums)
        return np.asarray((moment - total * np.arange(_LEVELS + 1)[:, None]) * unit)

    def __add__(self, other: "InputEffect") -> "InputEffect":
        sums = self.noise + other.noise, self.weighted + other.weighted, self.energy, self.usual + other.usual
        clipping = self.clipped + other.clipped, self.joint + other.joint
        return InputEffect(self.peaks, *sums, *clipping, max(self.samples, other.samples))

    def part(self, channels: slice) -> "InputEffect":
        sums = self.noise[channels], self.weighted[channels], self.energy[channels], self.usual[channels]
        clipped = self.clipped[:, channels]
        joint = self.joint * clipped.sum(1) / np.maximum(self.clipped.sum(1), 1e-300)
        return InputEffect(self.peaks.part(channels), *sums, clipped, joint, self.samples)

    def loss(self, limits: Array, steps: int) -> Array:
        """For each of `limits`, which are (any, channel), with so many steps from zero up to it."""
        at_peaks = np.maximum(self.weighted / np.maximum(self.energy, 1e-30) * self.samples, self.usual)
        unseen = _TOGETHER * at_peaks * self.peaks.excess(limits)
        levels = np.minimum(limits / (np.maximum(self.peaks.largest, 1e-15) / _LEVELS), _LEVELS - 1e-3)
        below, channels = levels.astype(np.int64), np.arange(limits.shape[-1])
        together = np.maximum(self.joint / np.maximum(self.clipped.sum(1), 1e-300), _LEAST_JOINT)
        curve = np.sqrt(np.maximum.accumulate((self.clipped * together[:, None])[::-1])[::-1])
        curve[:_LOWEST] *= 2.0 ** np.arange(_LOWEST, 0, -1)[:, None]
        seen = curve[below, channels] + (levels - below) * (curve[below + 1, channels] - curve[below, channels])
        rounding = self.noise * np.square(limits / steps) / 12
        return np.asarray((rounding + unseen + np.square(seen)) / max(self.samples, 1))


@dataclass
class WeightEffect:
    """Of a product, summed over samples."""

    mean: Array | float = 0.0  # of each input channel
    energy: Array | float = 0.0  # its mean square
    noise: Array | float = 0.0  # the squared gradient of each output channel, over all its places
    bias: Array | float = 0.0  # the square of that gradient's sum
    samples: int = 0

    def add(self, values: Array, gradient: Array) -> None:
        """Of its input and of its result, both as (channel, place)."""
        self.mean += values.mean(1).astype(float)
        self.energy += np.einsum("cp,cp->c", values, values).astype(float) / values.shape[1]
        self.noise += np.einsum("cp,cp->c", gradient, gradient).astype(float)
        self.bias += np.square(gradient.sum(1), dtype=float)
        self.samples += 1


@dataclass
class Effects:
    tensors: dict[Edge, str]
    inputs: dict[Edge, InputEffect]
    weights: dict[str, WeightEffect] = field(default_factory=dict)  # by node
    rounding: dict[str, Array] = field(default_factory=dict)  # of each bunched tensor, at the limits `NEAR_PEAK`

    def by_tensor(self) -> dict[str, InputEffect]:
        found: dict[str, InputEffect] = {}
        for edge, effect in self.inputs.items():
            name = self.tensors[edge]
            found[name] = found[name] + effect if name in found else effect
        return found


@dataclass(frozen=True)
class Subject:
    """A model, and all that may be quantized in it."""

    model: Editable
    placement: Placement
    axes: Mapping[str, int]  # of the tensors whose channels are told apart
    # SiLU and GELU bunch their results at their lowest value. Those round alike, and how far depends on the very step.
    bunched: frozenset[str] = frozenset()

    @property
    def tensors(self) -> dict[Edge, str]:
        edges = (((node.name or "", i), value) for node in self.model.graph for i, value in operands(node))
        return {edge: name_of(value) for edge, value in edges if edge in self.placement.activations}


def by_channel(values: Array, axis: int | None) -> Array:
    if axis is None:
        return values.reshape(1, -1)
    return np.ascontiguousarray(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1)


def _rounding(values: Array, gradient: Array, peak: float) -> Array:
    losses = []
    for step in (peak * NEAR_PEAK / 127).tolist():
        steps = values / np.float32(step)
        steps -= np.rint(steps)
        losses.append((step * float(np.vdot(steps, gradient))) ** 2)
    return np.array(losses)


def measure_effects(
    subject: Subject, peaks: Mapping[str, Peaks], emphasis: Emphasis, samples: Iterable[Sample]
) -> Effects:
    tensors = subject.tensors
    effects = Effects(tensors, {edge: InputEffect.empty(peaks[name]) for edge, name in tensors.items()})
    backward = Backward(subject.model, set(tensors.values()))
    for sample in samples:
        for step, gradients in backward.run(sample, emphasis.seed):
            name = step.node.name or ""
            for position, gradient in gradients.items():
                if (name, position) in tensors and np.isfinite(np.vdot(gradient, gradient)):
                    _add_input(effects, subject, (name, position), step.inputs[position], gradient)
            if (name, 1) in subject.placement.weights and 0 in gradients and np.isfinite(step.gradient).all():
                axis = 1 if step.node.op_type == "Conv" else -1
                read = by_channel(step.inputs[0], 0 if step.node.attributes.get_int("transA") else axis)
                effects.weights.setdefault(name, WeightEffect()).add(read, by_channel(step.gradient, axis))
    return effects


def _add_input(effects: Effects, subject: Subject, edge: Edge, values: Array, gradient: Array) -> None:
    effect, name = effects.inputs[edge], effects.tensors[edge]
    effect.add(*(by_channel(each, subject.axes.get(name)) for each in (values, gradient)))
    if name in subject.bunched:
        losses = _rounding(values, gradient, float(effect.peaks.largest.max()))
        effects.rounding[name] = effects.rounding.get(name, 0) + losses
