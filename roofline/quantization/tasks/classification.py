"""Top-1 accuracy: of one answer a sample, or of one a token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roofline.errors import RooflineError
from roofline.ir import Array
from roofline.quantization.samples import Sample
from roofline.quantization.tasks.beliefs import Beliefs
from roofline.quantization.tasks.multi_label import Ticks, estimated_f1, ticks
from roofline.quantization.tasks.task import (
    Output,
    Outputs,
    Score,
    Task,
    as_rows,
    class_axis,
    class_numbers,
    relative_drop,
    sigmoid,
    softmax,
    sum_to_one,
    unpadded,
)
from roofline.result.quantized import TaskName
from roofline.units import dims

_IGNORED = (-100,)  # PyTorch's mark for a token with no label
_BACKGROUND_SHARE = 0.7
_SEVERAL_SHARE = 1 / 3  # of samples with several classes. A model trained with one each seldom gives two.
_CLEAR_CHANGE = 0.5  # of a sigmoid. A softmax model's logits can look the same, and 0 means nothing to those.
_UNLIKELY = 0.05  # a belief spread over all classes, so that a few sure samples still show where errors matter
_RESCALES = np.array([1, 1.1, 1.2, 1.35, 1.5])  # clipping shrinks all logits alike, which changes no answer


class Tally(NamedTuple):
    """Sums over a sample's answers."""

    answers: float
    same: float
    unusual: float  # FP32's answers other than the first that it gave
    fp32_belief: float
    belief: float
    divergences: Array  # one for each of _RESCALES
    error: float
    found: float  # FP32's answers other than the background
    ticks: Ticks
    labelled: float = 0
    fp32_right: float = 0
    right: float = 0


class Classification(Task[Tally]):
    name = TaskName.CLASSIFICATION

    def __init__(self, output: Output, *, certain: bool) -> None:
        """Unless it is `certain`, the output may be quantities after all."""
        self.index = output.index
        self.aligned = frozenset({output.index})
        self.axis = class_axis(output.shape)
        rows = output.rows(self.axis)
        self.beliefs = Beliefs.fitted(rows)
        self.classes = max(rows.shape[1], 2)
        self.one_answer = len(rows) == len(output.values)
        self.seen, counts = np.unique(self.beliefs.logits(rows).argmax(-1), return_counts=True)
        # Most tokens are no entity, and most anchors no object. Those must not dilute the loss of the few that are.
        has_background = not self.one_answer and counts.max() > _BACKGROUND_SHARE * len(rows)
        self.background = self.seen[counts.argmax()] if has_background else None
        # Under a sigmoid each logit says no, but for the few classes that hold.
        self.may_be_multi_label = np.median(rows) < -2 and np.mean(np.sum(rows > 0, -1) > 1) > _SEVERAL_SHARE
        # One value from 0 to 1 may be an amount, of which the side of 0.5 says little.
        self.covered = self.aligned if certain or rows.shape[1] > 1 else frozenset()
        self.checks_logits = not self.beliefs.from_probabilities and not (certain and len(self.seen) > 1)
        # Logits that all but tie have no size to set an error against.
        self.least_energy = 0.1 * self.classes * float(self.beliefs.logits(rows).var(-1).mean()) + 1e-30
        self.description = f"classification into {self.classes:,} classes"

    def seeds(self, index: int, values: Array, signs: Array) -> Array | None:
        """Only the classes that are in contention matter."""
        rows = as_rows(values, self.axis)
        if index != self.index or rows.shape[1] == 1 or self.may_be_multi_label:
            return None
        p = self.beliefs.probabilities(rows)
        p += _UNLIKELY / self.classes
        weights = as_rows(signs, self.axis) * np.sqrt(p)
        seeds = (weights - p * weights.sum(-1, keepdims=True) / p.sum(-1, keepdims=True)) * self.beliefs.sharpness / 2
        seeds /= np.sqrt(len(rows)) * (np.maximum(rows, 1e-7) if self.beliefs.from_probabilities else 1)
        return np.asarray(np.moveaxis(seeds.reshape(np.moveaxis(values, self.axis, -1).shape), -1, self.axis))

    def check_label(self, sample: Sample) -> None:
        self._truth(sample)

    def _truth(self, sample: Sample) -> Array:
        label = sample.label
        if self.one_answer and isinstance(label, np.ndarray) and label.size > 1:
            if label.size != self.classes or not sum_to_one(label.reshape(1, -1)):
                raise RooflineError(
                    f"A label of {sample.file} is {dims(label.shape)}, but the model gives one of {self.classes:,} "
                    "classes. Give a class number or a one-hot row for each sample, or name another --task."
                )
            return np.array([label.argmax()])
        return class_numbers(label, self.classes, sample, () if self.one_answer else _IGNORED).ravel()

    def record(self, expected: Outputs, actual: Outputs, sample: Sample) -> Tally:
        before, after = as_rows(expected[self.index], self.axis), as_rows(actual[self.index], self.axis)
        wanted = unpadded(before, sample)
        before, after = before[wanted], after[wanted]
        p = self.beliefs.probabilities(before)
        best, chosen = self.beliefs.logits(before).argmax(-1), self.beliefs.logits(after).argmax(-1)
        tally = Tally(
            answers=len(p),
            same=np.sum(best == chosen),
            unusual=np.sum(best != self.seen[0]),
            fp32_belief=p.max(-1).sum(),
            belief=p[np.arange(len(p)), chosen].sum(),
            divergences=self._divergences(p, after),
            error=self._logit_error(before, after) if self.checks_logits else 0.0,
            found=np.sum(best != self.background),
            ticks=ticks(sigmoid(before), sigmoid(after), _CLEAR_CHANGE) if self.may_be_multi_label else Ticks(),
        )
        if sample.label is None:
            return tally
        truth = self._truth(sample)
        if truth.size != wanted.size:
            raise RooflineError(f"{sample.file} has {truth.size:,} labels for {wanted.size:,} answers.")
        truth = truth[wanted]
        return tally._replace(
            labelled=int(np.sum(truth >= 0)), fp32_right=np.sum(best == truth), right=np.sum(chosen == truth)
        )

    def _divergences(self, p: Array, after: Array) -> Array:
        """1 - Bhattacharyya's coefficient squared. For small errors it has the same mean as the belief given up.

        But every sample shows it, not only the few whose answer changes, so a small set does not miss a loss.
        """
        q = softmax(self.beliefs.logits(after) * self.beliefs.sharpness * _RESCALES[:, None, None])
        return np.asarray(np.sum(1 - np.sqrt(p * q).sum(-1) ** 2, -1))

    def _logit_error(self, before: Array, after: Array) -> float:
        """As they are, in case they are no logits at all; and centred, as a shared offset would hide every error."""
        a, b = self.beliefs.logits(before), self.beliefs.logits(after)
        centred = _squared_error(a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True), self.least_energy)
        return max(centred, _squared_error(a, b, self.least_energy))

    def scores(self, records: Sequence[Tally]) -> list[Score]:
        total = Tally(*(np.sum(column, 0) for column in zip(*records)))
        steady = total.divergences.min()
        given_up = max(total.fp32_belief - total.belief, steady)

        def estimate(measure: str, whole: float, decisions: float) -> Score:
            return Score(measure, given_up / whole, decisions, steady_loss=steady / whole)

        scores = [estimate("estimated top-1 accuracy", total.fp32_belief, total.answers)]
        if self.background is not None and total.found:
            scores.append(estimate(f"the answers other than class {self.background}", total.found, total.found))
        if self.may_be_multi_label and not total.labelled:
            scores.append(estimated_f1([tally.ticks for tally in records]))
        if self.checks_logits:
            scores.append(Score("logits", total.error / total.answers))
        if total.labelled:
            shares = (total.fp32_right / total.labelled, total.right / total.labelled)
            scores.append(Score("top-1 accuracy", relative_drop(*shares), total.fp32_right, shares))
        return scores

    def agreement(self, records: Sequence[Tally]) -> float:
        return float(sum(tally.same for tally in records) / sum(tally.answers for tally in records))

    def doubt(self, records: Sequence[Tally]) -> str | None:
        if len(self.seen) > 1 or any(tally.unusual for tally in records):
            return None
        return f"the FP32 model answers class {self.seen[0]} for every sample"


def _squared_error(before: Array, after: Array, least_energy: float) -> float:
    return float(np.sum(np.square(before - after).sum(-1) / (2 * np.maximum(np.square(before).sum(-1), least_energy))))
