"""A result from forecasts alone."""

from collections.abc import Sequence
from dataclasses import replace

from roofline.advice.advise import advise
from roofline.advice.unquantized import why_unquantized
from roofline.analysis.assumptions import model_summary
from roofline.analysis.collector import collector_paused, release_freed_memory
from roofline.cost.roofs import predicted_run
from roofline.layers.unfused import unfused
from roofline.result.analysis import Result, Run
from roofline.target.target import Target
from roofline.terms import Precision
from roofline.variants import Variants


@collector_paused()
def predict(
    variants: Variants, target: Target, precisions: Sequence[Precision], *, fusion: bool = True, findings: bool = True
) -> Result:
    names = precisions or variants.default_precisions(target)
    # What needs much memory only for a while comes before the runs, which keep theirs.
    model = model_summary(variants.flow.workload)
    for variant in [variants.get(name, target) for name in names]:
        variant.forecasts(target)
    release_freed_memory()
    runs = [forecast_run(variants, name, target, fusion) for name in names]
    if not fusion:
        model = replace(model, notes=(*model.notes, "Each node stands alone here. The advice is for the fused model."))
    advice = advise(variants, target, runs if fusion else [], findings=findings)
    return Result(model=model, hardware=target.hardware.summary(), runs=tuple(runs), advice=advice)


def forecast_run(variants: Variants, precision: Precision, target: Target, fusion: bool = True) -> Run:
    variant = variants.get(precision, target)
    unquantized = variant.planned and not variant.placement.quantizes
    notes = [why_unquantized(variants, variant)] if unquantized and not variants.flow.workload.uncounted else []
    if not fusion:
        return predicted_run(precision, unfused(variant.engine, variant.layers), target, notes)
    return predicted_run(precision, variant.layers, target, notes, variant.forecasts(target))
