"""From a float model and its samples to a converted one that holds the tolerance: calibrate, guard, pick, certify."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from roofline.errors import RooflineError
from roofline.held import Held
from roofline.ir import Node
from roofline.layers.placement import UNQUANTIZED, Placement, combine
from roofline.plan.candidates import candidates
from roofline.plan.hazards import Hazard
from roofline.plan.interface import Interface, interface_for
from roofline.quantization.agreement import require_default_session
from roofline.quantization.cache import other_settings, read_cache
from roofline.quantization.calibration import BY_EFFECT, Calibration
from roofline.quantization.calibrator import Calibrator, Method
from roofline.quantization.check import Checker, Comparison
from roofline.quantization.contest import Contest, Rules, Standings, worth_timing
from roofline.quantization.engines import Built
from roofline.quantization.guards import find_guards
from roofline.quantization.options import CalibrationOptions
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.repairs import repaired, with_rescaled_channels
from roofline.quantization.search import Build, Outcome, Search
from roofline.quantization.trials import best_repaired
from roofline.result.quantized import Accuracy
from roofline.rewrite.convert import rewrite, with_capped_softmax
from roofline.rewrite.digest import digest
from roofline.rewrite.editable import Editable
from roofline.rewrite.interface import with_interface
from roofline.target.target import Target
from roofline.target.tensorrt import Release
from roofline.terms import DType
from roofline.variants import Variants, guarded

_PERCENTILE = 99.99


@dataclass(frozen=True)
class Job:
    source: Editable
    reference: Editable  # in FP32
    variants: Variants
    release: Release
    target: Target | None
    dtype: DType | None  # INT8 or FP8; None for FP16 alone
    checker: Checker | None  # None with no samples
    io: DType | None = None
    rules: Rules | None = None  # of --measure

    def plans(self, variants: Variants, calibration: Calibration | None) -> Plans | None:
        if not self.dtype or not self.target:
            return None
        plans = Plans(variants, self.target, calibration, self.dtype)
        return worth_timing(plans) if self.rules else plans


@dataclass(frozen=True)
class Conversion:
    model: Editable
    outcome: Outcome
    guards: Mapping[Hazard, list[Node]]
    variants: Variants  # with the guards
    plans: Plans | None  # None where FP16 alone was asked for
    accuracy: Accuracy | None
    refused: Accuracy | None = None  # of the plan that was picked, if it failed its certificate
    interface: Interface = field(default_factory=Interface)
    standings: Standings | None = None  # of --measure
    simulated: Accuracy | None = None  # in ONNX Runtime, where `accuracy` is an engine's

    @property
    def engine(self) -> Built | None:
        return self.standings.engine_of(self.outcome.plan.placement) if self.standings else None

    @property
    def chosen_on_gpu(self) -> bool:
        """By this run, or by the one whose cache it was rebuilt from with no samples."""
        return self.engine is not None or (self.outcome.calibration.measured and self.accuracy is None)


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
    standings = None
    if job.rules and checker:
        contest = Contest(job.rules, safe, checker, lambda placement: build(placement, outcome.calibration))
        standings = contest.run(outcome, plans)
        if standings.winner:
            outcome = replace(outcome, plan=Plan(standings.winner.placement, standings.held))
    model = build(outcome.plan.placement, outcome.calibration)
    conversion = Conversion(model, outcome, guards, safe, plans, None, interface=interface, standings=standings)
    if checker is not None:
        conversion = _certified(job, conversion, checker, build)
        require_default_session(conversion.model, job.source, checker)
    return replace(conversion, model=conversion.model.with_metadata(_held(conversion).to_metadata()))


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


def _certified(job: Job, conversion: Conversion, checker: Checker, build: Build) -> Conversion:
    """The very graph that will be written, or its engine, is judged on samples that had no part in making it.

    They see one plan only. If it fails, trying the next would let them pick after all, so the model gets no 8 bits.
    """
    plans, outcome, tolerance = conversion.plans, conversion.outcome, checker.judge.tolerance
    accuracy = _certificate(job, conversion, checker)
    if plans and plans.safest.placement != outcome.plan.placement and not accuracy.loss <= tolerance:
        model = build(plans.safest.placement, outcome.calibration)
        conversion = replace(conversion, model=model, outcome=replace(outcome, plan=plans.safest), refused=accuracy)
        accuracy = _certificate(job, conversion, checker)
    has_int8 = conversion.outcome.plan.placement.quantizes
    simulated = checker.certify(conversion.model, has_int8=has_int8) if conversion.engine else None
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


def _certificate(job: Job, conversion: Conversion, checker: Checker) -> Accuracy:
    has_int8 = conversion.outcome.plan.placement.quantizes
    if job.rules is None or conversion.engine is None:
        return checker.certify(conversion.model, has_int8=has_int8)
    with job.rules.workshop.running(conversion.engine) as session:
        return checker.certify_session(session, has_int8=has_int8)
