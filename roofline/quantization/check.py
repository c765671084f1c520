"""Runs any model beside the FP32 one, on the set of samples that each question may use."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roofline.errors import RooflineError
from roofline.ir import Array, Node, Tensor
from roofline.layers.flow import Flow
from roofline.quantization.judge import Judge, Judgement, Record
from roofline.quantization.runtime import Optimization, Runner, Session
from roofline.quantization.samples import Sample, Samples
from roofline.quantization.sets import Progress, Sets, Subset
from roofline.quantization.simulation import with_ready_weights
from roofline.quantization.tasks.task import Examples, Output, Outputs, Task
from roofline.rewrite.editable import Editable
from roofline.terms import Family

_EXAMPLES = 16  # calibration samples that tell the task
_EXAMPLE_BYTES = 256 << 20
_FIRST_LOOK = 32  # samples that compare repairs, and that may rule a plan out
_HOPELESS = 2  # tolerances
_ANSWER_BYTES = 32 << 20
_PICKING_BYTES = 4 << 30  # on disk
_AFTER_A_HEAD = ("Softmax", "LogSoftmax", "Sigmoid", "Add", "Cast", "Resize", "Transpose")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")

Answered = tuple[Sample, Outputs]  # with the FP32 model's outputs


class Comparison(NamedTuple):
    roots: Array  # of each sample's own loss. One near tie sways their mean far less than it does the loss.
    loss: float

    @property
    def typical(self) -> float:
        return float(self.roots.mean()) ** 2

    def is_worse(self, other: "Comparison") -> bool:
        """By more than two standard errors, sample by sample."""
        excess = self.roots - other.roots
        return bool(excess.mean() > 2 * excess.std() / math.sqrt(len(excess)))


class Checker:
    def __init__(
        self,
        reference: Editable,
        flow: Flow,
        sets: Sets,
        make_judge: Callable[[Examples], Judge],
        folder: Path,
        progress: Progress,
    ) -> None:
        self.sets, self.progress, self._store = sets, progress, folder / "picking"
        self._reference = Session(reference)
        self.outputs = self._reference.outputs
        self._answers: dict[tuple[Samples, int], Outputs] = {}
        self._room = _ANSWER_BYTES
        first = reference.graph.inputs[0].shape
        self._copies = first[0] if first and isinstance(first[0], int) else 1  # of each sample, in a fixed batch
        self.examples = list(self._answered(sets.calibrating.first(_EXAMPLES), _EXAMPLE_BYTES))
        labelled = sets.certifying.first(_EXAMPLES).read("Reading labels", progress)
        # Only their labels are kept, which say what the task is and nothing of how well a plan does.
        labels = [sample.label for sample in labelled if sample.label is not None]
        examples = _examples(flow, self.outputs, self.examples)
        self.judge = make_judge(replace(examples, validation_labels=labels))
        self.picked = 0  # how many samples picked the plan

    @property
    def task(self) -> Task[Any]:
        return self.judge.task

    def calibration_samples(self) -> Iterator[Sample]:
        return map(self._with_checked_label, self.sets.calibrating.read("Calibrating", self.progress))

    def rank(self, step: str, session: Runner, count: int) -> float:
        return self.judge.estimate(self._records(step, session, iter(self.examples[:count])))

    def compare(self, step: str, model: Editable) -> Comparison:
        """Like `rank`, but on some of the samples that pick the plan: nothing was fitted to them."""
        records = list(self._records(step, _converted(model), islice(self._picking(), _FIRST_LOOK)))
        roots = [math.sqrt(max(self.judge.estimate([record]), 0)) for record in records]
        return Comparison(np.array(roots), self.judge.estimate(records))

    def pick(self, step: str, session: Runner) -> Judgement:
        return self.judge.judge(self._records(step, session, self._picking()))

    def pick_model(self, model: Editable) -> Judgement:
        """It stops early for a model that is far beyond the tolerance."""
        records = self._records("Trying a plan", _converted(model), self._picking())
        first = list(islice(records, _FIRST_LOOK))
        judgement = self.judge.judge(first)
        accuracy, tolerance = judgement.accuracy, self.judge.tolerance
        at_least = max(accuracy.loss_low or 0, accuracy.loss * len(first) / self.picked)  # even if the rest lose none
        is_hopeless = accuracy.loss > _HOPELESS * tolerance and at_least > tolerance
        return judgement if is_hopeless or len(first) == self.picked else self.judge.judge([*first, *records])

    def certify(self, model: Editable, *, has_int8: bool) -> Judgement:
        return self.certify_session(_converted(model), has_int8=has_int8)

    def certify_session(self, session: Runner, *, has_int8: bool) -> Judgement:
        answered = self._answered(self.sets.certifying if has_int8 else self.sets.certifying_alone, step="Certifying")
        return self.judge.judge(self._records(None, session, answered))

    def _records(self, step: str | None, session: Runner, answered: Iterator[Answered]) -> Iterator[Record | None]:
        for done, (sample, expected) in enumerate(answered, 1):
            if step is not None:
                self.progress(f"{step}: sample {done}")
            yield self.judge.record(expected, self._run(session, sample), self._with_checked_label(sample))

    def _with_checked_label(self, sample: Sample) -> Sample:
        if sample.label is not None:
            self.task.check_label(sample)
        return sample

    def _answered(self, subset: Subset, most_bytes: float = np.inf, step: str = "Running FP32") -> Iterator[Answered]:
        size = 0
        numbered = zip(sorted(subset.positions), subset.read(step, self.progress))  # it reads in their stored order
        for done, (position, sample) in enumerate(numbered, 1):
            outputs = self._answer(subset.samples, position, sample)
            yield sample, outputs
            size += sum(value.nbytes for value in (*sample.feed.values(), *outputs))
            if size > most_bytes and done > 1:
                return

    def _answer(self, samples: Samples, position: int, sample: Sample) -> Outputs:
        """Kept while there is room, as a second certificate needs it again."""
        if (samples, position) in self._answers:
            return self._answers[samples, position]
        outputs = self._run(self._reference, sample)
        self._room -= sum(value.nbytes for value in outputs)
        if self._room > 0:
            self._answers[samples, position] = outputs
        return outputs

    @cached_property
    def _stored_picking(self) -> Path:
        """Every plan that is tried needs them, so they are decoded and run in FP32 once."""
        with self._store.open("wb") as file:
            for answered in self._answered(self.sets.picking, _PICKING_BYTES):
                pickle.dump(answered, file)
                self.picked += 1
        return self._store

    def _picking(self) -> Iterator[Answered]:
        with self._stored_picking.open("rb") as file:
            for _ in range(self.picked):
                yield pickle.load(file)

    def _run(self, session: Runner, sample: Sample) -> list[Array]:
        outputs = [_as_array(value) for value in session.run(sample)]
        was_copied = self._copies > 1 and next(iter(sample.feed.values())).shape[:1] == (1,)
        return [value[:1] if was_copied and value.shape[:1] == (self._copies,) else value for value in outputs]


def _converted(model: Editable) -> Session:
    try:
        return Session(with_ready_weights(model), Optimization.NONE)
    except RooflineError as error:
        raise RooflineError(
            f"The original runs, but not once it is converted, so nothing was written. {error}"
        ) from error


def _as_array(value: Array | list[Array]) -> Array:
    """A sequence's items are laid end to end."""
    array = (
        np.concatenate([np.ravel(item) for item in value] or [np.empty(0)])
        if isinstance(value, list)
        else np.asarray(value)
    )
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _examples(flow: Flow, names: Sequence[str], answered: Sequence[Answered]) -> Examples:
    outputs = [
        Output(index, name, [values[index] for _, values in answered], _is_from_product(flow, tensor))
        for index, (name, tensor) in enumerate(zip(names, flow.workload.graph.outputs))
    ]
    nodes = [*flow.workload.graph.nodes, *flow.work]
    suppressions = [node for node in nodes if node.op == "NonMaxSuppression"]
    compared = [tensor for node in nodes if node.op in _COMPARISONS for tensor in node.inputs]
    return Examples(
        outputs,
        [sample for sample, _ in answered],
        _numbers([*(node.input(4) for node in suppressions), *compared]),
        _numbers([node.input(3) for node in suppressions]),
    )


def _numbers(tensors: Sequence[Tensor]) -> tuple[float, ...]:
    return tuple({float(tensor.value.item()) for tensor in tensors if tensor.size == 1 and tensor.value is not None})


def _is_from_product(flow: Flow, tensor: Tensor) -> bool:
    node: Node | None = flow.producer.get(flow.root(tensor))
    while node is not None and node.op in _AFTER_A_HEAD and flow.sources(node):
        node = flow.producer.get(flow.sources(node)[0])
    return node is not None and flow.family(node) in (Family.MATMUL, Family.CONV, Family.POOL)
