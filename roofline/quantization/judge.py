"""From a model's outputs on some samples to one loss, with its uncertainty."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from roofline.ir import Array
from roofline.quantization.samples import Sample
from roofline.quantization.tasks.classification import Classification
from roofline.quantization.tasks.parts import Parts, part_scores
from roofline.quantization.tasks.task import Examples, Outputs, Score, Task
from roofline.result.quantized import Accuracy, Measure, TaskName

# Student's t for a 95% interval, by degrees of freedom. Its length also sets the most groups that the jackknife makes.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10, 2.09)
_ENOUGH_SAMPLES = 20  # fewer do not show how samples vary, whatever interval they give
_OVERRULED = 5  # labels can overrule an estimate of up to this many tolerances
_BROKEN = "an output is NaN, infinite or of another shape"
_NEGLIGIBLE = 0.1  # of the tolerance


class Finding(NamedTuple):
    score: Score
    error: float  # half of the 95% interval, from how the samples vary
    steady_error: float  # the same of the score's steady loss

    @property
    def cautious(self) -> float:
        if self.score.steady_loss is None:
            return self.score.loss + self.error
        return max(self.score.steady_loss + self.steady_error, self.score.loss)

    @property
    def outlook(self) -> float:
        """One standard error is room enough for a steady estimate, which errs on the high side."""
        if self.score.steady_loss is None:
            return self.cautious
        return max(self.score.steady_loss + self.steady_error / 2, self.low)

    @property
    def high(self) -> float:
        """A rare failure may be in no sample at all: with none in n, its rate can still be 3/n."""
        unseen = 1 - 0.05 ** (1 / max(self.score.decisions, 1))
        return self.score.loss + math.hypot(self.error, unseen)

    @property
    def low(self) -> float:
        """Only against labels can a model be better than FP32."""
        low = self.score.loss - self.error
        return low if self.score.against_labels else max(low, min(self.score.loss, 0))


class Record(NamedTuple):
    """Of one sample."""

    task: Any
    parts: dict[int, Array]
    cosines: list[float]
    largest_error: float


@dataclass(frozen=True)
class Judgement:
    accuracy: Accuracy
    cautious_loss: float  # at least the loss, and with the sampling error of its steadiest estimate added
    outlook: float  # picks plans: has room for chance too, but counts changed answers only beyond what chance explains


class Judge:
    def __init__(self, task: Task[Any], examples: Examples, tolerance: float) -> None:
        self.task, self.tolerance = task, tolerance
        answers = zip(*(output.values for output in examples.outputs))
        rests = [task.remainder(outputs, outputs) for outputs in answers]
        names = {output.index: output.name for output in examples.outputs}
        self.parts = {index: Parts(names[index], [rest[index][0] for rest in rests]) for index in rests[0]}

    def record(self, expected: Outputs, actual: Outputs, sample: Sample) -> Record | None:
        """None if the model is broken outright, which no mean over samples may dilute."""
        if any(map(_is_broken, expected, actual)) or not self.task.can_compare(expected, actual):
            return None
        rest = self.task.remainder(expected, actual)
        distances = [_distance(a, b) for a, b in zip(expected, actual)]
        return Record(
            self.task.record(expected, actual, sample),
            {index: parts.losses(*rest[index]) for index, parts in self.parts.items()},
            [cosine for cosine, _ in distances],
            max(error for _, error in distances),
        )

    def estimate(self, records: Iterable[Record | None]) -> float:
        """The loss with no regard to labels, which are too coarse to rank layers on a few samples."""
        listed = list(records)
        whole = [record for record in listed if record is not None]
        if len(whole) < len(listed):
            return 1.0
        return float(max(score.loss for score in self._scores(whole) if not score.against_labels))

    def judge(self, records: Iterable[Record | None]) -> Judgement:
        listed = list(records)
        whole = [record for record in listed if record is not None]
        if len(whole) < len(listed):
            broken = Accuracy(samples=len(listed), loss=math.inf, measure=_BROKEN, cosine=0, largest_error=0)
            return Judgement(broken, math.inf, math.inf)
        findings = self._findings(whole)
        deciding = self._deciding(findings)
        # Hundreds of right-or-wrong labels leave more room for chance than a tolerance, so an estimate gives the room.
        has_estimate = any(not f.score.against_labels for f in deciding[: len(deciding) - len(self.parts)])
        coarse = [f for f in deciding if has_estimate and f.score.against_labels and f.score.decisions < math.inf]
        others = [f for f in deciding if f not in coarse]
        return Judgement(
            self._accuracy(whole, findings, deciding),
            cautious_loss=max([*(f.cautious for f in others), *(f.score.loss for f in coarse)]),
            outlook=max([*(f.outlook for f in others), *(f.low for f in coarse)]),
        )

    def passes(self, accuracy: Accuracy, *, has_int8: bool) -> bool:
        """Even FP16 now and then tips one of DETR's queries over, and among a few boxes that one is over 1%.

        No safer model is left to write, so an FP16 detector fails on a small excess only if the samples show it.
        """
        if has_int8 or accuracy.loss > _OVERRULED * self.tolerance or self.task.name != TaskName.DETECTION:
            return accuracy.loss <= self.tolerance
        return accuracy.loss <= self.tolerance or all(measure.low <= self.tolerance for measure in accuracy.measures)

    def _scores(self, records: Sequence[Record]) -> list[Score]:
        return [
            *self.task.scores([record.task for record in records]),
            *part_scores(self.parts, [record.parts for record in records]),
        ]

    def _findings(self, records: Sequence[Record]) -> list[Finding]:
        """The jackknife: how far the scores move when each group of samples is left out in turn."""
        scores = self._scores(records)
        groups = min(len(records), len(_T) + 1)
        if groups < 2:
            return [Finding(score, *(abs(loss) * _T[0] for loss in _both_losses(score))) for score in scores]
        losses = []
        for group in range(groups):
            rest = self._scores([record for index, record in enumerate(records) if index % groups != group])
            by_measure = {score.measure: score for score in rest}
            losses.append([_both_losses(by_measure.get(score.measure, score)) for score in scores])
        errors = _T[groups - 2] * math.sqrt(groups - 1) * np.std(np.minimum(losses, 1e9), 0)
        return [Finding(score, *pair) for score, pair in zip(scores, errors.tolist())]

    def _deciding(self, findings: Sequence[Finding]) -> list[Finding]:
        """Labels decide where they can. Where they are too few to tell, the estimate without them must hold too."""
        # Labels that the FP32 model never meets leave nothing to lose.
        labelled = [f for f in findings if f.score.against_labels and f.score.against_labels[0] > 0]
        estimates = [f for f in findings[: len(findings) - len(self.parts)] if not f.score.against_labels]
        parts = findings[len(findings) - len(self.parts) :]
        if not labelled:
            return [*estimates, *parts]
        (labels,) = labelled
        estimate = max(finding.score.loss for finding in estimates)
        if labels.high <= self.tolerance and estimate <= _OVERRULED * self.tolerance:
            return [labels, *parts]
        if labels.low <= self.tolerance < labels.score.loss and estimate <= _NEGLIGIBLE * self.tolerance:
            return [*estimates, *parts]  # the answers that changed were ties
        return [labels, *estimates, *parts]

    def _accuracy(
        self, records: Sequence[Record], findings: Sequence[Finding], deciding: Sequence[Finding]
    ) -> Accuracy:
        worst = max(deciding, key=lambda finding: finding.score.loss)
        labels = next((finding for finding in deciding if finding.score.against_labels), None)
        if worst.score.loss <= self.tolerance and labels is not None:
            worst = labels
        own = [record.task for record in records]
        doubt = self.task.doubt(own)
        high = max(finding.high for finding in deciding)
        top1 = isinstance(self.task, Classification)
        pair = next((finding.score.against_labels for finding in findings if finding.score.against_labels), None)
        return Accuracy(
            samples=len(records),
            loss=float(worst.score.loss),
            loss_low=float(worst.low),
            loss_high=float(high),
            measure=worst.score.measure,
            certain=bool(high <= self.tolerance and len(records) >= _ENOUGH_SAMPLES and doubt is None),
            doubt=doubt,
            measures=tuple(map(_measure, findings)),
            cosine=float(np.mean([record.cosines for record in records], 0).min()),
            largest_error=max(record.largest_error for record in records),
            top1_agreement=self.task.agreement(own) if isinstance(self.task, Classification) else None,
            fp32_accuracy=float(pair[0]) if pair and top1 else None,
            accuracy=float(pair[1]) if pair and top1 else None,
        )


def _both_losses(score: Score) -> tuple[float, float]:
    return score.loss, score.steady_loss or 0.0


def _measure(finding: Finding) -> Measure:
    fp32, value = map(float, finding.score.against_labels) if finding.score.against_labels else (None, None)
    return Measure(
        name=finding.score.measure,
        loss=float(finding.score.loss),
        low=float(finding.low),
        high=float(finding.high),
        fp32_value=fp32,
        value=value,
    )


def _is_broken(expected: Array, actual: Array) -> bool:
    if expected.dtype.kind != "f":
        return False
    finite = np.isfinite(expected) if expected.shape == actual.shape else np.isfinite(expected).all()
    return bool((finite & ~np.isfinite(actual)).any())


def _distance(expected: Array, actual: Array) -> tuple[float, float]:
    """The cosine and the largest error of a whole output. They are reported, but judge nothing."""
    if expected.shape != actual.shape:
        return 0.0, 0.0
    if expected.dtype.kind != "f":
        return (float(np.mean(expected == actual)) if expected.size else 1.0), 0.0
    finite = np.isfinite(expected)
    a, b = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    norms = math.sqrt(float(a @ a) * float(b @ b))
    return (float(a @ b) / norms if norms else float(a.any() == b.any())), float(np.abs(a - b).max(initial=0))
