"""From a float model and its samples to a converted one that holds the tolerance: calibrate, guard, pick, certify."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from roofline.errors import RooflineError
from roofline.held import Held
from roofline.ir import Node
from roofline.layers.kernel import CONVOLUTIONS
from roofline.layers.placement import UNQUANTIZED, Placement
from roofline.plan.candidates import candidates
from roofline.plan.corrections import Corrections
from roofline.plan.hazards import Hazard
from roofline.plan.interface import Interface, interface_for
from roofline.quantization.agreement import require_default_session
from roofline.quantization.cache import other_settings, read_cache
from roofline.quantization.calibration import Calibration, calibrate
from roofline.quantization.check import Checker
from roofline.quantization.contest import OPTIMISM, Contest, Rules, Standings
from roofline.quantization.engines import Built
from roofline.quantization.guards import find_guards
from roofline.quantization.options import CalibrationOptions
from roofline.quantization.plans import Plan, Plans
from roofline.quantization.repairs import with_repairs, with_rescaled_channels
from roofline.quantization.scales import shared_limits
from roofline.quantization.search import Build, Outcome, Search
from roofline.result.quantized import Accuracy
from roofline.rewrite.convert import rewrite, with_capped_softmax
from roofline.rewrite.digest import digest
from roofline.rewrite.editable import Editable
from roofline.rewrite.interface import with_interface
from roofline.rewrite.rounding import with_compensated_weights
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

    def plans(self, variants: Variants, calibration: Calibration) -> Plans | None:
        if not self.dtype or not self.target:
            return None
        plans = Plans(variants, self.target, calibration, self.dtype)
        if self.rules and not plans.fastest.placement.quantizes:  # the GPU may disagree, so search what it would try
            return plans.chosen_by(Corrections(plans.cost).cost(min(OPTIMISM)))
        return plans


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


def find_calibrations(job: Job, options: CalibrationOptions, notes: list[str]) -> list[Calibration]:
    """Those to choose from, the usual one first. A cache is used only if it is of these samples and settings."""
    path, checker = options.existing_cache, job.checker
    if path is None:
        return _calibrate(job, checker, options) if checker else [Calibration(model="", method="minmax", limits={})]
    tensors = {t.name for node in job.variants.flow.workload.graph.nodes for t in (*node.inputs, *node.outputs)}
    cached = read_cache(path, digest(job.source), tensors)
    difference = other_settings(cached, options.method, options.percentile)
    if job.dtype and cached.is_repaired and not options.allows_repairs:
        difference = "is of a repaired model, which --no-repair and --exclude-list rule out"
    if checker is None:
        if difference:
            raise RooflineError(f"{path} {difference}. Give --samples, and name a new file.")
        return [cached]
    if not difference and not cached.model:  # TensorRT's has the scales, but no ranges for the FP16 guards
        (ranged,) = calibrate(job.reference, checker.calibration_samples(), (), _watched(job), ["minmax"], 100)
        return [replace(cached, ranges=ranged.ranges)]
    if not difference and cached.samples != checker.sets.digest:
        difference = "is of other samples" if cached.samples else "does not record its samples"
    if not difference:
        return [cached]
    notes.append(f"The cache {difference}, so the model was calibrated afresh. The file is unchanged: name a new one.")
    return _calibrate(job, checker, options)


def _calibrate(job: Job, checker: Checker, options: CalibrationOptions) -> list[Calibration]:
    flow = job.variants.flow
    quantizable: list[str] = []
    if job.dtype or options.cache:
        nodes = {node.name: node for node in flow.nodes}
        engine = job.variants.engine(job.release, DType.FP16, UNQUANTIZED)
        placements = candidates(engine, job.dtype or DType.INT8).values()
        quantizable = sorted({nodes[name].inputs[i].name for option in placements for name, i in option.activations})
    convolved = sum(work.macs for work in flow.work.values() if work.family in CONVOLUTIONS)
    if options.method or options.percentile:
        methods = [options.method or "percentile"]
    elif job.dtype == DType.FP8:  # its steps grow with the value, so clipping gains the small ones nothing
        methods = ["minmax"]
    elif 2 * convolved > flow.workload.macs:
        methods = ["entropy", "percentile", "minmax"]
    else:
        methods = ["minmax", "percentile"]
    samples, percentile = checker.calibration_samples(), options.percentile or _PERCENTILE
    found = calibrate(job.reference, samples, quantizable, _watched(job), methods, percentile)
    if job.dtype == DType.INT8 and job.target and options.tries_repairs:
        safe = guarded(job.variants, find_guards(flow, found[0].ranges, job.reference, job.release))
        if plans := job.plans(safe, found[0]):
            found = with_repairs(plans, job.reference, checker, found)
    return [replace(calibration, samples=checker.sets.digest) for calibration in found]


def _watched(job: Job) -> list[str]:
    flow = job.variants.flow
    outputs = [tensor for node in flow.nodes if node not in flow.workload.trips for tensor in node.outputs]
    return [tensor.name for tensor in (*flow.workload.graph.inputs, *outputs)]


def convert(job: Job, calibrations: list[Calibration], clip_softmax: float | None) -> Conversion:
    first, checker = calibrations[0], job.checker
    own, means = job.reference, first.repairs.means
    rescaled = with_rescaled_channels(own, job.variants.flow.workload.graph, first.repairs.factors)
    guards = _guards(job, first, rescaled)
    safe = guarded(job.variants, guards)
    interface = interface_for(safe.flow, job.io, safe.pins.fp32)
    if clip_softmax is not None:
        own, rescaled = with_capped_softmax(own, clip_softmax), with_capped_softmax(rescaled, clip_softmax)

    def build(placement: Placement, calibration: Calibration) -> Editable:
        limits = shared_limits(safe.flow, placement, calibration.all_limits())
        model = with_compensated_weights(rescaled, placement, means) if placement.quantizes else own
        return rewrite(with_interface(model, interface.changed), job.release, DType.FP16, placement, limits.__getitem__)

    plans = job.plans(safe, first)
    if plans is None:
        outcome = Outcome(Plan(Placement(fp32=safe.pins.fp32)), first)
    elif checker is None:
        outcome = Outcome(_cached_plan(plans, first), first)
    elif plans.fastest.placement.quantizes:
        outcome = Search(plans, rescaled, checker, means).run(calibrations, build)
    else:
        outcome = Outcome(plans.fastest, first)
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
    if plans and conversion.engine:
        fp16 |= set(plans.layers(plans.fastest.placement)).difference(plans.layers(plan.placement))
    return Held(fp16=tuple(sorted(fp16)), fp32=tuple(sorted(plan.placement.fp32)))


def _cached_plan(plans: Plans, cached: Calibration) -> Plan:
    """With no samples, only what was checked when the cache was written may be INT8, or what the user pins."""
    plan = plans.without(plans.free.intersection(cached.moved_back))
    if cached.checked is None:
        return plan
    unchecked = plans.free.difference(cached.checked)
    return plan if unchecked.isdisjoint(plans.layers(plan.placement)) else plans.without(unchecked)


def _guards(job: Job, calibration: Calibration, rescaled: Editable) -> dict[Hazard, list[Node]]:
    """Those of the rescaled model, and of the user's own, which is the one written if no INT8 is kept."""
    guards = find_guards(job.variants.flow, calibration.unrepaired().ranges, job.reference, job.release)
    if calibration.repairs.factors:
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
