"""Judges the very graph that will be written, or its engine, on samples that had no part in making it."""

from collections.abc import Iterable
from dataclasses import replace

from roofline.errors import RooflineError
from roofline.quantization.check import Checker
from roofline.quantization.job import Conversion, Job
from roofline.quantization.judge import Judgement


def certified(job: Job, picked: Conversion, fallbacks: Iterable[Conversion], checker: Checker) -> Conversion:
    """The last of the `fallbacks` has no 8 bits but the user's pins.

    One before it is a second try on the same samples. Lest chance pass it, it must hold with room to spare.
    """
    conversion, judgement, tolerance = picked, _certificate(job, picked, checker), checker.judge.tolerance
    if not (first := judgement.accuracy).loss <= tolerance:
        for fallback in fallbacks:
            conversion, judgement = replace(fallback, refused=first), _certificate(job, fallback, checker)
            if judgement.cautious_loss <= tolerance:
                break
    accuracy, has_int8 = judgement.accuracy, conversion.outcome.plan.placement.quantizes
    simulated = checker.certify(conversion.model, has_int8=has_int8).accuracy if conversion.engine else None
    if checker.judge.passes(accuracy, has_int8=has_int8):
        return replace(conversion, accuracy=accuracy, simulated=simulated)
    left = "only the pinned layers" if has_int8 else "nothing"
    remedy = "pin fewer layers to 8 bits" if has_int8 else "keep more nodes in FP32 with --pin"
    cause = ""
    if simulated and checker.judge.passes(simulated, has_int8=has_int8):
        cause = f" ONNX Runtime loses only {simulated.loss:.3%}, so FP16 overflows on the GPU, or TensorRT is at fault."
    raise RooflineError(
        f"The tolerance of {tolerance:.2%} cannot be met: with {left} quantized, the loss is still "
        f"{accuracy.loss:.3%} ({accuracy.measure}).{cause} No model was written. Raise --tolerance, or {remedy}."
    )


def _certificate(job: Job, conversion: Conversion, checker: Checker) -> Judgement:
    has_int8 = conversion.outcome.plan.placement.quantizes
    if job.rules is None or conversion.engine is None:
        return checker.certify(conversion.model, has_int8=has_int8)
    with job.rules.workshop.running(conversion.engine) as session:
        return checker.certify_session(session, has_int8=has_int8)
