"""How much an error in each part of the outputs matters to the judge, which is where back-propagation starts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roofline.ir import Array
from roofline.quantization.check import Checker

_UNLIKE = 16  # slices whose peaks are this far apart are other quantities, such as a detector's boxes and its scores
_NUDGE = 0.02  # the relative error with which a part is shown to the judge
_LEAST = 1e-3  # of the loss of the part that matters most


class _Part(NamedTuple):
    output: int
    mask: Array  # broadcasts over the output


class Emphasis:
    """Gives random gradients. Their product with an error, squared, is on average the loss."""

    def __init__(self, checker: Checker) -> None:
        self._random = np.random.default_rng(0)
        self._task, self._outputs = checker.task, checker.outputs
        outputs = list(zip(*(answers for _, answers in checker.examples)))
        floats = [index for index, values in enumerate(outputs) if values[0].dtype.kind == "f"]
        parts = [_Part(index, mask) for index in floats for mask in _masks(outputs[index])]
        losses = np.array([self._loss(checker, part) for part in parts])
        shares = np.maximum(losses, _LEAST * losses.max()) / _NUDGE**2 if losses.any() else np.ones(len(parts))
        self._weights: dict[str, Array] = {}
        for (index, mask), share in zip(parts, shares):
            energy = np.mean([_energy(values * mask) for values in outputs[index]]) or 1.0
            name = checker.outputs[index]
            self._weights[name] = self._weights.get(name, 0) + mask * np.float32(np.sqrt(share / energy))

    def seed(self, name: str, values: Array) -> Array:
        signs = self._signs(values)
        if name in self._outputs and (own := self._task.seeds(self._outputs.index(name), values, signs)) is not None:
            return np.asarray(own, np.float32)
        weights = self._weights.get(name)
        if weights is None or weights.shape[:1] not in ((), values.shape[-weights.ndim :][:1]):
            weights = np.asarray(1 / np.sqrt(_energy(values) or 1.0), np.float32)
        return np.asarray(signs * weights, np.float32)

    def _signs(self, values: Array) -> Array:
        return np.asarray(self._random.integers(0, 2, values.shape, np.int8) * np.float32(2) - 1)

    def _loss(self, checker: Checker, part: _Part) -> float:
        records = []
        for sample, expected in checker.examples:
            actual, values = list(expected), expected[part.output]
            actual[part.output] = np.asarray(values * (1 + _NUDGE * self._signs(values) * part.mask), np.float32)
            records.append(checker.judge.record(expected, actual, sample))
        return max(checker.judge.estimate(records), 0.0)


def _masks(examples: Sequence[Array]) -> list[Array]:
    """The large slices and the small, along the axis that parts them most clearly; or else the whole."""
    masks, widest = [np.array(True)], float(_UNLIKE)
    filled = [np.abs(np.nan_to_num(values)) for values in examples if values.size]
    if len({values.ndim for values in filled}) != 1:
        return masks
    for axis in range(-filled[0].ndim + 1, 0):
        if len({values.shape[axis:][:1] for values in examples}) > 1 or filled[0].shape[axis] < 2:
            continue
        peaks = np.max([np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1).max(1) for each in filled], 0)
        ordered = np.sort(np.maximum(peaks, 1.0))  # all scores are alike, however rare their class
        gaps = ordered[1:] / ordered[:-1]
        if gaps.max() > widest:
            large = (peaks > ordered[gaps.argmax()]).reshape(-1, *[1] * (-axis - 1))
            masks, widest = [large, ~large], gaps.max()
    return masks


def _energy(values: Array) -> float:
    """But for masks."""
    return float(np.square(values[np.abs(values) < 1e9], dtype=np.float64).sum())
