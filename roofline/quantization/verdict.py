"""What `quantize` did, as a result and in sentences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from roofline.cost.roofs import predicted_run
from roofline.files import PathLike
from roofline.ir import Node
from roofline.layers.placement import Placement
from roofline.plan.explanations import EXPLANATIONS
from roofline.plan.hazards import Hazard
from roofline.quantization.check import Checker
from roofline.quantization.guards import softmax_ranges
from roofline.quantization.job import Conversion, Job
from roofline.quantization.measurement import measurement_notes, measurement_of, what_was_measured
from roofline.quantization.repairs import applied_repairs, repairs_sentence
from roofline.result.analysis import Run
from roofline.result.quantized import Accuracy, Ending, Guard, Quantized, SampleCounts, TaskName, Tradeoff
from roofline.terms import DType
from roofline.units import counted, duration, rough_duration, rough_range, speedup
from roofline.variants import Variants


def summarize(
    job: Job, conversion: Conversion, output: PathLike, tolerance: float, preprocessing: str | None
) -> Quantized:
    """With no trtexec line yet."""
    outcome, plans, checker = conversion.outcome, conversion.plans, job.checker
    placement = outcome.plan.placement
    quantized = plans.quantized_kernels(placement) if plans else {}
    inside = {node for nodes in quantized.values() for node in nodes}
    fastest = plans.quantized_kernels(plans.fastest.placement) if plans else {}
    given_up = fastest.keys() - quantized.keys()
    if plans and conversion.chosen_on_gpu:  # the others are no faster in 8 bits
        given_up -= plans.quantized_kernels(plans.without(outcome.plan.held).placement).keys()
    moved_back = sorted(given_up, key=lambda name: (-outcome.sensitivity.get(name, 0), name))
    run = _forecast_run(job, conversion.variants, placement)
    result = Quantized(
        verdict=(),
        output=Path(output).name,
        model=job.variants.flow.workload.graph.name,
        hardware=job.target.hardware.name if job.target else None,
        precision=placement.dtype if quantized else DType.FP16,
        forecast_ms=run.forecast_ms if run else None,
        forecast_low_ms=run.forecast_low_ms if run else None,
        forecast_high_ms=run.forecast_high_ms if run else None,
        fp16_forecast_ms=_forecast(job, conversion.variants, Placement(fp32=placement.fp32)),
        int8_layers=tuple(quantized) if job.dtype == DType.INT8 else (),
        fp8_layers=tuple(quantized) if job.dtype == DType.FP8 else (),
        planned_type=job.dtype,
        excluded_nodes=tuple(node.name for node in job.variants.flow.nodes if node.name not in inside),
        moved_back=tuple(moved_back),
        unlike_ranges=tuple(plans.held_for_ranges) if plans else (),
        task=checker.task.name if checker else None,
        preprocessing=preprocessing,
        method=outcome.calibration.method if plans else None,
        repairs=applied_repairs(job.reference, job.variants.flow, placement, outcome.calibration.repairs),
        sample_counts=_sample_counts(checker, conversion.accuracy),
        accuracy=conversion.accuracy,
        tolerance=tolerance,
        sensitivity=outcome.sensitivity,
        tradeoffs=_tradeoffs(conversion),
        guards=tuple(_priced(job, hazard, nodes) for hazard, nodes in conversion.guards.items()),
        softmax_ranges=tuple(softmax_ranges(job.variants.flow, outcome.calibration.ranges, job.reference)),
        measurement=measurement_of(job, conversion, output),
        retyped=conversion.interface.changed,
        trtexec="",
        notes=(*conversion.interface.notes(), *measurement_notes(job, conversion)),
    )
    return replace(result, verdict=(*_what_was_written(result, conversion), *_how_it_was_judged(result, checker)))


def _sample_counts(checker: Checker | None, accuracy: Accuracy | None) -> SampleCounts | None:
    if checker is None or accuracy is None:
        return None
    return SampleCounts(calibrating=len(checker.sets.calibrating), picking=checker.picked, certifying=accuracy.samples)


def _tradeoffs(conversion: Conversion) -> tuple[Tradeoff, ...]:
    plans, outcome = conversion.plans, conversion.outcome
    if plans is None:
        return ()
    tradeoffs = (
        Tradeoff(
            int8_layers=len(plans.quantized_kernels(placement)) if plans.dtype == DType.INT8 else 0,
            fp8_layers=len(plans.quantized_kernels(placement)) if plans.dtype == DType.FP8 else 0,
            forecast_ms=plans.forecast_ms(placement),
            loss=loss if math.isfinite(loss) else 1.0,  # JSON has no infinity
            written=placement == outcome.plan.placement,
        )
        for placement, loss in outcome.tried
    )
    return tuple(dict.fromkeys(tradeoffs))


def _forecast_run(job: Job, variants: Variants, placement: Placement) -> Run | None:
    if job.target is None:
        return None
    engine = variants.engine(job.release, DType.FP16, Placement(fp32=placement.fp32))
    return predicted_run(placement.dtype if placement.quantizes else DType.FP16, engine.layers(placement), job.target)


def _forecast(job: Job, variants: Variants, placement: Placement) -> float | None:
    run = _forecast_run(job, variants, placement)
    return run.forecast_ms if run else None


def _priced(job: Job, hazard: Hazard, nodes: Sequence[Node]) -> Guard:
    names = tuple(node.name for node in nodes)
    held, free = (_forecast(job, job.variants, Placement(fp32=frozenset(kept))) for kept in (names, ()))
    cost_ms = None if held is None or free is None else max(held - free, 0)
    return Guard(reason=EXPLANATIONS[hazard], nodes=names, cost_ms=cost_ms)


def _what_was_written(result: Quantized, conversion: Conversion) -> Iterator[str]:
    name, measurement = str(result.planned_type).upper(), result.measurement
    measured = f": a measured {duration(measurement.measured_ms)}" if measurement else ""
    if result.quantized_layers:
        moved = f" {counted(len(result.moved_back), 'layer')} moved back to FP16." if result.moved_back else ""
        yield (
            f"Wrote {result.output} with {counted(len(result.quantized_layers), 'layer')} in {name}, calibrated by "
            f"{result.method}{measured}{_gain(result, conversion)}.{moved}"
        )
        if result.repairs:
            yield repairs_sentence(result.repairs, conversion.outcome.calibration.repairs.losses)
    elif conversion.plans is None:
        yield f"Wrote {result.output} in FP16{measured}."
    else:
        why = "" if conversion.refused else _why_unquantized(result)
        yield f"Wrote {result.output} in FP16, with no {name}{measured}.{why}"
    if measurement:
        yield from what_was_measured(measurement)
    if conversion.refused:
        is_reserve = conversion.plans and conversion.outcome.plan.placement != conversion.plans.safest.placement
        reserve = " This safer one held there, with room for chance." if is_reserve else ""
        yield (
            f"The {name} plan that was picked failed on the samples that certify it, with a loss of "
            f"{conversion.refused.loss:.2%} ({conversion.refused.measure}).{reserve} "
            "More samples pick a plan more surely."
        )


def _gain(result: Quantized, conversion: Conversion) -> str:
    floats = "FP16 with the same FP32 nodes" if conversion.outcome.plan.placement.fp32 else "FP16"
    if measurement := result.measurement:
        if measurement.engines[0].written:
            return ""
        baseline = "with only the pinned layers" if measurement.engines[0].quantized_layers else floats
        return f", {speedup(measurement.baseline_ms / measurement.measured_ms, measured=True)} as fast as {baseline}"
    if not result.forecast_ms or not result.fp16_forecast_ms:
        return ""
    gain = speedup(result.fp16_forecast_ms / result.forecast_ms)
    likely = rough_range(result.forecast_low_ms or result.forecast_ms, result.forecast_high_ms or result.forecast_ms)
    return f": a forecast {rough_duration(result.forecast_ms)} (likely {likely}), {gain} as fast as {floats}"


def _why_unquantized(result: Quantized) -> str:
    measurement = result.measurement
    if measurement and any(engine.loss is not None for engine in measurement.engines):
        return " No engine that was faster held the tolerance."
    if measurement and any(engine.measured_ms for engine in measurement.engines[1:]):
        return "" if measurement.ending == Ending.INTERRUPTED else " No engine with it was faster."
    if result.moved_back:
        return " No placement that pays was shown to hold the tolerance."
    if measurement and (measurement.engines[1:] or measurement.ending != Ending.COMPLETE):
        return " No engine with it was timed."
    return " The plan found no layer where it pays."


def _how_it_was_judged(result: Quantized, checker: Checker | None) -> Iterator[str]:
    accuracy = result.accuracy
    if checker is None or accuracy is None:
        yield "Its accuracy was not checked. Give --samples, which also show where FP16 would overflow."
        if result.moved_back:
            yield "The layers that stay in FP16 were not passed in 8 bits by the run that wrote the cache."
        return
    unseen = "neither calibrated it nor picked its plan" if result.quantized_layers else "calibration did not see"
    samples = f"{counted(accuracy.samples, 'sample')} that {unseen}"
    if accuracy.doubt:
        yield (
            f"Its accuracy could not be judged, as {accuracy.doubt}. Check the samples and their preprocessing. "
            f"Only its outputs were compared with FP32's, on {samples}, and those are within the tolerance."
        )
    else:
        yield (
            f"It loses {accuracy.loss:.2%} against FP32 (95% interval {accuracy.loss_low:.2%} to "
            f"{accuracy.loss_high:.2%}), by {accuracy.measure}, on {samples}."
        )
        if accuracy.loss > result.tolerance:
            yield (
                f"That is over the tolerance of {result.tolerance:.2%}, but it rests on so few boxes that it may be "
                "chance. The samples are too few to tell: give more, or a larger set with --validation."
            )
        elif not accuracy.certain:
            yield (
                f"The samples are too few to show that the loss is within {result.tolerance:.2%}. "
                "Give more, or a larger set with --validation."
            )
    if result.measurement:
        simulated = result.measurement.simulated
        yield f"The loss is the engine's own. On the same samples, ONNX Runtime gives the model {simulated.loss:.2%}."
    labelled = [measure for measure in accuracy.measures if measure.fp32_value is not None]
    against = "the labels" if labelled else "the FP32 model's answers"
    hint = "" if result.task == TaskName.METRIC else " --task or --metric sets another measure."
    yield f"It was judged as {checker.task.description}, against {against}.{hint}"
    for measure in labelled:
        if result.task != TaskName.LANGUAGE and (measure.fp32_value or 0) < 0.15:
            yield (
                f"The FP32 model's own {measure.name} is only {measure.fp32_value:.3f}. "
                "Check that the labels and the preprocessing are this model's."
            )
    if result.preprocessing:
        yield f"Images were preprocessed: {result.preprocessing}."
