"""What every task is given, and what it answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from roofline.errors import RooflineError
from roofline.ir import Array
from roofline.quantization.labels import Label
from roofline.quantization.samples import Sample
from roofline.result.quantized import TaskName

Outputs = Sequence[Array]  # of one sample, in the model's order
Record = TypeVar("Record")


@dataclass(frozen=True)
class Output:
    """One of the FP32 model's outputs on a few samples, from which its meaning is told."""

    index: int
    name: str
    values: Sequence[Array]
    from_product: bool = False  # a convolution, a matrix product or a pooling makes it, as in a classifier's head

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values[0].shape

    @property
    def is_float(self) -> bool:
        return self.values[0].dtype.kind == "f"

    def rows(self, axis: int = -1) -> Array:
        """Of all the samples together, with that axis as the columns."""
        return np.concatenate([as_rows(value, axis) for value in self.values])


@dataclass(frozen=True)
class Examples:
    outputs: Sequence[Output]
    samples: Sequence[Sample]
    score_cutoffs: tuple[float, ...] = ()  # where the graph itself drops detections
    overlap_cutoffs: tuple[float, ...] = ()  # the IoU thresholds of its own NMS
    validation_labels: Sequence[Label] = ()

    @property
    def labels(self) -> Sequence[Label]:
        """A few, whose form tells the task too. Often only the validation set has any."""
        return [sample.label for sample in self.samples if sample.label is not None] or self.validation_labels

    @property
    def label(self) -> Label | None:
        return self.labels[0] if self.labels else None


@dataclass(frozen=True)
class Score:
    measure: str
    loss: float
    decisions: float = math.inf  # how many right-or-wrong outcomes it rests on; infinite for a continuous measure
    against_labels: tuple[float, float] | None = None  # the measure itself: the FP32 model's, then this model's
    steady_loss: float | None = None  # where `loss` jumps with each changed answer: an estimate that does not


class Task(ABC, Generic[Record]):
    """Keeps a small record of each sample, so that any subset of them can be scored."""

    name: TaskName
    description: str  # what it takes the outputs for
    aligned: frozenset[int] = frozenset()  # the outputs that it compares position by position
    covered: frozenset[int] = frozenset()  # the outputs that need no check part by part

    @abstractmethod
    def record(self, expected: Outputs, actual: Outputs, sample: Sample) -> Record: ...

    @abstractmethod
    def scores(self, records: Sequence[Record]) -> list[Score]: ...

    def seeds(self, index: int, values: Array, signs: Array) -> Array | None:
        """From random signs, a gradient of an output whose product with a small error, squared, is on average its loss.

        None where the task weighs all the values alike, or cannot say.
        """
        return None

    def check_label(self, sample: Sample) -> None:
        raise RooflineError(
            f"There are labels, but the model was taken for {self.description}, which has no use for them. "
            "Name its --task, give a --metric that takes the label, or leave the labels out."
        )

    def can_compare(self, expected: Outputs, actual: Outputs) -> bool:
        return all(expected[index].shape == actual[index].shape for index in self.aligned)

    def doubt(self, records: Sequence[Record]) -> str | None:
        """Why the FP32 model's answers on these samples say little about the task."""
        return None

    def remainder(self, expected: Outputs, actual: Outputs) -> dict[int, tuple[Array, Array]]:
        """By output: the values that are left to be judged part by part."""
        return {index: pair for index, pair in enumerate(zip(expected, actual)) if index not in self.covered}


def as_rows(value: Array, axis: int = -1) -> Array:
    value = np.atleast_1d(value)
    columns = value.shape[axis]
    return np.moveaxis(value, axis, -1).reshape(value.size // max(columns, 1), columns)


def class_axis(shape: Sequence[int]) -> int:
    """The last, but for scores that a convolution leaves as 1xCx1x1."""
    return 1 if len(shape) == 4 and shape[2] == shape[3] == 1 else -1


def relative_drop(before: float, after: float) -> float:
    return 1 - after / before if before > 0 else 0.0


def within_unit(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1.001)).all())


def are_whole(values: Array) -> bool:
    return bool(np.isfinite(values).all() and (values == np.round(values)).all())


def is_picture(values: Sequence[Array]) -> bool:
    """Whether these bytes are pixels. Class numbers seldom run so high."""
    return values[0].dtype == np.uint8 and any(value.max(initial=0) > 150 for value in values)


def sum_to_one(rows: Array) -> bool:
    return within_unit(rows) and bool(np.allclose(rows.sum(-1), 1, atol=0.01))


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def class_numbers(label: Label | None, classes: int, sample: Sample, ignored: Sequence[int] = ()) -> Array:
    """The label as whole numbers under `classes`, with -1 for those that mark a position to ignore."""
    if not isinstance(label, np.ndarray) or label.dtype.kind not in "fiub" or not are_whole(label):
        raise RooflineError(f"The label of {sample.file} must be made of class numbers.")
    numbers = label.astype(np.int64)
    outside = (numbers < 0) | (numbers >= classes)
    wrong = numbers[outside & ~np.isin(numbers, ignored)]
    if wrong.size:
        raise RooflineError(
            f"A label of {sample.file} is {wrong[0]}, but the model's classes are 0 to {classes - 1}. "
            "Number the labels as the model does."
        )
    return np.where(outside, -1, numbers)


def unpadded(rows: Array, sample: Sample) -> Array:
    """Which rows, one a token, are not padding. Nobody reads the others."""
    for name, value in sample.feed.items():
        if "attention_mask" in name and value.size == len(rows) and value.any():
            return np.asarray(value.ravel() != 0)
    return np.ones(len(rows), bool)
