"""From a float model and its samples to a converted one that holds the tolerance: calibrate, guard, pick, certify."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from roofline.errors import RooflineError
from roofline.held import Held
from roofline.ir import Node
from roofline.layers.placement import UNQUANTIZED, Placement, combine
from roofline.plan.candidates import candidates
from roofline.plan.hazards import Hazard
from roofline.plan.interface import interface_for
from roofline.quantization.agreement import require_default_session
from roofline.quantization.cache import other_settings, read_cache
from roofline.quantization.calibration import BY_EFFECT, Calibration
from roofline.quantization.calibrator import Calibrator, Method
from roofline.quantization.certificate import certified
from roofline.quantization.check import Checker, Comparison
from roofline.quantization.contest import Contest
from roofline.quantization.guards import find_guards
from roofline.quantization.job import Conversion, Job
from roofline.quantization.options import CalibrationOptions
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.repairs import repaired, with_rescaled_channels
from roofline.quantization.retreats import layer_losses, reserve_plan
from roofline.quantization.search import Outcome, Search
from roofline.quantization.trials import best_repaired
from roofline.rewrite.convert import rewrite, with_capped_softmax
from roofline.rewrite.digest import digest
from roofline.rewrite.editable import Editable
from roofline.rewrite.interface import with_interface
from roofline.terms import DType
from roofline.variants import guarded

_PERCENTILE = 99.99


def find_calibration(job: Job, options: CalibrationOptions, notes: list[str]) -> Calibration:
    """A cache is used only if it is of these samples and settings."""
    path, checker = options.existing_cache, job.checker
    if path is None:
        return _calibrate(job, checker, options) if checker else Calibration(model="", method="minmax", limits={})
    tensors = {t.name for node in job.variants.flow.workload.graph.nodes for t in (*node.inputs, *node.outputs)}
    cached = read_cache(path, digest(job.source), tensors)
    difference = other_settings(cached, options.method, options.percentile)
    if job.dtype and cached.is_repaired and not options.allows_repairs:
        difference = "is of a repaired model, which --no-repair and --exclude-list rule out"
    if job.dtype not in (None, cached.dtype):
        difference = f"is for {cached.dtype.upper()}, not {str(job.dtype).upper()}"
    if checker is None:
        if difference:
            raise RooflineError(f"{path} {difference}. Give --samples, and name a new file.")
        return cached
    if not difference and cached.model and cached.samples != checker.sets.digest:
        difference = "is of other samples" if cached.samples else "does not record its samples"
    if not difference:
        return cached if cached.sensitivity else _completed(job, checker, cached)
    notes.append(f"The cache {difference}, so the model was calibrated afresh. The file is unchanged: name a new one.")
    return _calibrate(job, checker, options)


def _completed(job: Job, checker: Checker, cached: Calibration) -> Calibration:
    """An earlier release's cache has no sensitivities. TensorRT's lacks the ranges for the FP16 guards too."""
    if cached.ranges and not job.dtype:
        return cached
    flow = job.variants.flow
    model = with_rescaled_channels(job.reference, flow.workload.graph, cached.repairs.factors)
    calibrator = Calibrator(model, flow, checker, _quantizable(job), Method("minmax", 100))
    ranges = calibrator.survey(UNQUANTIZED)
    sensitivity = calibrator.sensitivity(cached.all_limits()) if job.dtype else {}
    return replace(cached, ranges=cached.ranges or ranges, sensitivity=sensitivity)


def _calibrate(job: Job, checker: Checker, options: CalibrationOptions) -> Calibration:
    flow, everything = job.variants.flow, _quantizable(job) if job.dtype or options.cache else UNQUANTIZED
    unguarded = job.plans(job.variants, None)
    hoped = unguarded.fastest.placement if unguarded else UNQUANTIZED
    # FP8's steps grow with the value, so clipping gains the small ones nothing, and nor does rescaling.
    is_int8 = hoped.quantizes and job.dtype == DType.INT8
    usual = BY_EFFECT if is_int8 or (options.cache and job.dtype != DType.FP8) else "minmax"
    method = Method(
        options.method or ("percentile" if options.percentile else usual), options.percentile or _PERCENTILE
    )
    calibrator = Calibrator(job.reference, flow, checker, everything, method)
    repairs = is_int8 and options.tries_repairs
    ranges = calibrator.survey(hoped if repairs else UNQUANTIZED)
    found = calibrator.plain
    plans = repairs and job.plans(guarded(job.variants, find_guards(flow, ranges, job.reference, job.release)), found)
    if plans and (fastest := plans.fastest.placement).quantizes:
        found = best_repaired(calibrator, fastest, partial(_loss, job, checker, fastest))
    if hoped.quantizes and not found.sensitivity:
        found = replace(found, sensitivity=calibrator.sensitivity(found.limits))
    return replace(found, samples=checker.sets.digest)


def _quantizable(job: Job) -> Placement:
    dtype = job.dtype or DType.INT8
    return combine(dtype, candidates(job.variants.engine(job.release, DType.FP16, UNQUANTIZED), dtype).values())


def _loss(job: Job, checker: Checker, placement: Placement, calibration: Calibration) -> Comparison:
    model, limits = repaired(job.reference, job.variants.flow, placement, calibration)
    return checker.compare("Trying repairs", rewrite(model, job.release, DType.FP16, placement, limits.__getitem__))


def convert(job: Job, calibration: Calibration, clip_softmax: float | None) -> Conversion:
    checker, guards = job.checker, _guards(job, calibration)
    safe = guarded(job.variants, guards)
    interface = interface_for(safe.flow, job.io, safe.pins.fp32)
    own = job.reference if clip_softmax is None else with_capped_softmax(job.reference, clip_softmax)

    def build(placement: Placement, calibration: Calibration) -> Editable:
        model, limits = repaired(own, safe.flow, placement, calibration)
        return rewrite(with_interface(model, interface.changed), job.release, DType.FP16, placement, limits.__getitem__)

    plans = job.plans(safe, calibration)
    if plans is None:
        outcome = Outcome(Plan(Placement(fp32=safe.pins.fp32)), calibration)
    elif checker is None:
        outcome = Outcome(_cached_plan(plans, calibration), calibration)
    elif plans.fastest.placement.quantizes:
        outcome = Search(plans, checker, calibration, build).run()
    else:
        outcome = Outcome(plans.fastest, calibration)
    contest = None
    if job.rules and checker:
        contest = Contest(job.rules, safe, checker, lambda placement: build(placement, outcome.calibration))
        if winner := contest.run(outcome, plans):
            outcome = replace(outcome, plan=winner)

    def converted(plan: Plan) -> Conversion:
        model, standings = build(plan.placement, outcome.calibration), contest.standings if contest else None
        chosen = replace(outcome, plan=plan)
        return Conversion(model, chosen, guards, safe, plans, None, interface=interface, standings=standings)

    conversion = converted(outcome.plan)
    if checker is not None:
        conversion = certified(job, conversion, map(converted, _fallbacks(outcome, plans, contest, checker)), checker)
        require_default_session(conversion.model, job.source, checker)
    return replace(conversion, model=conversion.model.with_metadata(_held(conversion).to_metadata()))


def _fallbacks(picked: Outcome, plans: Plans | None, contest: Contest | None, checker: Checker) -> Iterator[Plan]:
    """For a plan that fails its certificate. They are made only then, but from nothing that those samples showed."""
    if plans is None or picked.plan.placement == plans.safest.placement:
        return
    reserve = reserve_plan(plans, picked.plan, layer_losses(plans, picked.calibration), checker.progress)
    if reserve.placement != plans.safest.placement and (contest is None or contest.beats_baseline(reserve.placement)):
        yield reserve
    yield plans.safest


def _held(conversion: Conversion) -> Held:
    """With the layers that a GPU showed to be no faster in 8 bits, so that `analyze` does not advise those either."""
    plan, plans = conversion.outcome.plan, conversion.plans
    fp16 = plan.held | conversion.variants.pins.fp16
    if plans and conversion.chosen_on_gpu:
        fp16 |= set(plans.layers(plans.fastest.placement)).difference(plans.layers(plan.placement))
    return Held(fp16=tuple(sorted(fp16)), fp32=tuple(sorted(plan.placement.fp32)))


def _cached_plan(plans: Plans, cached: Calibration) -> Plan:
    """With no samples, only what was checked when the cache was written may have 8 bits, or what the user pins."""
    plan = plans.without(plans.free.intersection(cached.moved_back))
    if cached.measured and cached.checked is not None:
        return replace(plan, placement=plans.exactly(cached.checked))
    if cached.checked is None:
        return plan
    unchecked = plans.free.difference(cached.checked)
    return plan if unchecked.isdisjoint(plans.layers(plan.placement)) else plans.without(unchecked)


def _guards(job: Job, calibration: Calibration) -> dict[Hazard, list[Node]]:
    """Those of the rescaled model, and of the user's own, which is the one written if no INT8 is kept."""
    guards = find_guards(job.variants.flow, calibration.unrepaired().ranges, job.reference, job.release)
    if factors := calibration.repairs.factors:
        rescaled = with_rescaled_channels(job.reference, job.variants.flow.workload.graph, factors)
        for hazard, nodes in find_guards(job.variants.flow, calibration.ranges, rescaled, job.release).items():
            guards[hazard] = list(dict.fromkeys([*guards.get(hazard, ()), *nodes]))
    return guards
