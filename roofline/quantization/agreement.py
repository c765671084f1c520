"""The last check: a model must also work as users will open it, with all of ONNX Runtime's optimizations."""

import itertools

import numpy as np

from roofline.errors import RooflineError
from roofline.ir import Array
from roofline.quantization.check import Checker
from roofline.quantization.runtime import Optimization, Session, saturating_passes
from roofline.quantization.simulation import with_ready_weights
from roofline.rewrite.editable import Editable

_COMPARED = 4  # samples whose values are compared
_JUDGED = 16  # samples that the task judges, if the values differ
_SLACK = 0.02  # a relative error, or a loss, that is never held against a default session


def require_default_session(model: Editable, original: Editable, checker: Checker) -> None:
    """Passes where the original fails in such a session too, as the conversion is then not the cause."""
    checker.progress("Opening the model as users will")
    fault = _fault(model, original, checker)
    if fault is not None and _fault(original, original, checker) is None:
        raise RooflineError(
            f"The converted model fails in a default ONNX Runtime session, so nothing was written. {fault} "
            "Keep the nodes at fault in FP32 with --pin."
        )


def _fault(model: Editable, original: Editable, checker: Checker) -> str | None:
    samples = [sample for sample, _ in checker.examples[:_COMPARED]]
    expected = list(map(Session(original).run, samples))
    exact = Session(with_ready_weights(model), Optimization.NONE)
    try:
        default = Session(model, Optimization.DEFAULT)
        outputs = (zip(right, exact.run(sample), default.run(sample)) for right, sample in zip(expected, samples))
        if all(_is_as_close(*output) for output in itertools.chain.from_iterable(outputs)):
            return None
        if passes := saturating_passes():  # this processor's fault, which neither the model nor a GPU has
            default = Session(model, Optimization.DEFAULT, skip=passes)
        # Integer kernels round otherwise, which may move a box or reorder a list and still lose nothing.
        before, after = (checker.rank("Checking a default session", each, _JUDGED) for each in (exact, default))
    except RooflineError as error:
        return str(error)
    if after <= 2 * before + max(checker.judge.tolerance, _SLACK):
        return None
    return f"It loses {after:.1%} there, and {before:.1%} with no optimizations."


def _is_as_close(expected: Array, exact: Array, default: Array) -> bool:
    """Up to ONNX Runtime 1.23, a default session truncates FP16 as it quantizes, which doubles the error."""
    if not isinstance(expected, np.ndarray) or not expected.shape == exact.shape == default.shape:
        return False
    size, before, after = (np.linalg.norm(np.subtract(expected, each, dtype=float)) for each in (0, exact, default))
    return bool(after <= 3 * before + _SLACK * size)
