"""Sets the limits of a model's tensors, and keeps the repairs that help it.

All is fitted to the samples that calibrate. The repairs are then compared on samples that pick the plan.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from roofline.ir import Array
from roofline.layers.flow import Flow
from roofline.layers.placement import Placement
from roofline.quantization.balance import Balance, fp8_losses
from roofline.quantization.calibration import BY_EFFECT, REPAIRED_FORMAT, Calibration, Repairs
from roofline.quantization.check import Checker, Comparison
from roofline.quantization.effects import Effects, Subject, measure_effects
from roofline.quantization.emphasis import Emphasis
from roofline.quantization.histogram import Histogram
from roofline.quantization.moments import Moments
from roofline.quantization.repairs import graph_shapes, streams_of
from roofline.quantization.survey import Observers, Survey, take_survey
from roofline.rewrite.channels import Stream, rescaled
from roofline.rewrite.editable import Editable, stored_operand
from roofline.rewrite.qdq import channel_axis
from roofline.rewrite.rounding import has_own_weight, input_axis, packed_moves
from roofline.rewrite.shifts import find_shifts
from roofline.terms import DType

_TRACING_MACS = 1e11  # about what the samples that are back-propagated may have together
_TRACED = (12, 32)  # the fewest and the most of them
_LOWEST_BUNCH = 0.4  # SiLU, GELU, Mish and HardSwish stay above its negative
_CLEARLY = 0.5  # of the loss with no repair. Where all together leave more, each is tried without the others.
_TIED = 1.15  # A few layers that will move back anyway can hide what a repair does for the rest. Estimates then decide.

Judged = Callable[[Calibration], Comparison]  # gives the fastest plan's loss


@dataclass(frozen=True)
class Method:
    name: str
    percentile: float

    @property
    def needs_histograms(self) -> bool:
        return self.name not in (BY_EFFECT, "minmax")


class Calibrator:
    def __init__(self, model: Editable, flow: Flow, checker: Checker, everything: Placement, method: Method) -> None:
        """`everything` has all the inputs and weights that may be quantized."""
        self.model, self.flow, self.checker, self.method = model, flow, checker, method
        self._subject = Subject(model, everything, {})
        self._tensors = self._subject.tensors
        # The FP32 form of an FP16 export has other names for some tensors than the user's graph, which the limits use.
        inputs = {(node.name, index): tensor for node in flow.nodes for index, tensor in enumerate(node.inputs)}
        self._own_tensors = {name: inputs[edge] for edge, name in self._tensors.items()}
        self._moments: dict[str, Moments] = {}
        self._streams: list[Stream] = []
        self._histograms: dict[str, Histogram] = {}
        self._survey = Survey({}, {}, {})

    def survey(self, repairable: Placement) -> dict[str, tuple[float, float]]:
        """The first step. It gives each tensor's range, and gathers what repairing that placement's layers takes."""
        products = [node for node in self.model.graph if (node.name, 1) in self._subject.placement.weights]
        read = ((self._tensors[node.name or "", 0], input_axis(node)) for node in products)
        axes = {name: axis for name, axis in read if axis is not None and len(self._own_tensors[name].shape) > 1}
        if repairable.quantizes:
            streams = streams_of(self.model, self.flow.workload.graph).values()
            self._streams = [stream for stream in streams if self._is_useful(stream, repairable)]
            axes |= {name: axis for stream in self._streams for name, axis in stream.axes.items()}
        self._subject = replace(self._subject, axes=axes)
        observers: dict[str, list[Callable[[Array], None]]] = {name: [] for name in self._tensors.values()}
        if self.method.needs_histograms:
            for name, each in observers.items():
                each.append(self._histograms.setdefault(name, Histogram()).add)
        for node in products:
            if (node.name, 1) in repairable.weights and has_own_weight(node):
                self._moments[node.name or ""] = moments = Moments(node, len(self.checker.sets.calibrating))
                observers[self._tensors[node.name or "", 0]].append(moments.add)
        self._survey = self._take_survey(_watched(self.flow), observers)
        ranges = self._survey.ranges({})
        rescalable = {name for stream in self._streams for name in stream.axes}
        bunched = (name for name, (low, high) in ranges.items() if 0 < -low < min(high, _LOWEST_BUNCH))
        self._subject = replace(self._subject, bunched=frozenset(bunched) - rescalable)
        return ranges

    @cached_property
    def plain(self) -> Calibration:
        """Of the model's own weights."""
        if self.method.name == BY_EFFECT:
            self._balance.start(shifted=(), compensated=())
        ranges = self._survey.ranges({})
        return Calibration(
            model="",
            method=self.method.name,
            limits=self._limits(ranges, self._histograms),
            ranges=ranges,
            percentile=self.method.percentile if self.method.name == "percentile" else None,
        )

    def best_repaired(self, fastest: Placement, judged: Judged) -> Calibration:
        """Or the plain one, if no repair lowers the fastest plan's loss."""
        own = replace(self.plain, sensitivity=self.sensitivity(self.plain.limits))
        plain = judged(own)
        trials = [(plain, own)]
        for rescaling, rounding in ((True, True), (False, True), (True, False)):
            calibration = self._repaired(fastest, rescaling=rescaling, rounding=rounding)
            if calibration.is_repaired and all(calibration.repairs != each.repairs for _, each in trials):
                trials.append((judged(calibration), calibration))
            if trials[-1][0].typical < _CLEARLY * plain.typical:
                break
        bound = _TIED * min(comparison.typical for comparison, _ in trials)
        tied = [trial for trial in trials if trial[0].typical <= bound]
        least, best = min(tied, key=lambda trial: sum(trial[1].sensitivity.values()))
        if best is own:
            return best
        return replace(best, repairs=replace(best.repairs, losses=(plain.loss, least.loss)))

    def sensitivity(self, limits: Mapping[str, float]) -> dict[str, float]:
        """Of each node, with the model's weights as they are."""
        if self._subject.placement.dtype == DType.FP8:
            return fp8_losses(self._effects)
        self._balance.start(shifted=(), compensated=())
        return self._losses(limits)

    def _repaired(self, fastest: Placement, *, rescaling: bool, rounding: bool) -> Calibration:
        """A shift changes ranges as rescaling does, so the two go together."""
        shifts = find_shifts(self.model, fastest) if rescaling else []
        rounded = [name for name in self._moments if rounding and (name, 1) in fastest.weights]
        self._balance.start({self._tensors[edge] for shift in shifts for edge in shift.edges}, rounded)
        streams = [stream for stream in self._streams if rescaling and self._is_useful(stream, fastest)]
        changes, quantized = [], {self._tensors[edge] for edge in fastest.activations}
        for done, stream in enumerate(streams, 1):
            self.checker.progress(f"Balancing channels: {done} of {len(streams)}")
            if (factors := self._balance.rescale(stream, quantized)) is not None:
                changes.append((stream, factors.tolist()))
        ranges = self._survey.ranges(self._divisors([each for each in changes if not each[0].needs_mul]))
        limits = self._limits(self._survey.ranges(self._balance.divisors), self._rescaled_histograms(changes))
        repairs = Repairs(
            factors={stream.name: factors for stream, factors in changes},
            shifts=bool(shifts),
            moves=self._moves(rescaled(self.model, changes), rounded),
            own_limits=self.plain.limits,
            own_ranges=self.plain.ranges if changes else {},
        )
        found = replace(self.plain, limits=limits, ranges=ranges, sensitivity=self._losses(limits))
        return replace(found, format=REPAIRED_FORMAT, repairs=repairs)

    def _moves(self, model: Editable, names: Collection[str]) -> dict[str, bytes]:
        moves: dict[str, bytes] = {}
        for node in model.graph:
            if (name := node.name or "") in names and (tensor := stored_operand(node, 1)) is not None:
                self.checker.progress(f"Rounding weights: {len(moves) + 1} of {len(names)}")
                weight, divisors = tensor.numpy(), self._balance.divisors[self._tensors[name, 0]]
                moves[name] = packed_moves(weight, channel_axis(node), self._moments[name].steps(weight, divisors))
        return moves

    def _limits(
        self, ranges: Mapping[str, tuple[float, float]], histograms: Mapping[str, Histogram]
    ) -> dict[str, float]:
        if self.method.name == BY_EFFECT:
            limits = self._balance.limits()
        elif self.method.needs_histograms:
            limits = {name: each.limit(self.method.name, self.method.percentile) for name, each in histograms.items()}
        else:
            limits = {name: max(-ranges[name][0], ranges[name][1]) for name in self._survey.peaks if name in ranges}
        return {self._own_tensors[name].name: limit for name, limit in limits.items()}

    def _losses(self, limits: Mapping[str, float]) -> dict[str, float]:
        return self._balance.losses({name: limits.get(own.name, 0.0) for name, own in self._own_tensors.items()})

    def _rescaled_histograms(self, changes: Sequence[tuple[Stream, list[float]]]) -> dict[str, Histogram]:
        changed = {name: Histogram() for stream, _ in changes for name in stream.axes if name in self._histograms}

        def observe(name: str, values: Array) -> None:
            changed[name].add(np.moveaxis(values, self._subject.axes[name], -1) / self._balance.divisors[name])

        if changed:
            self._take_survey((), {name: [partial(observe, name)] for name in changed})
        return self._histograms | changed

    def _divisors(self, changes: Sequence[tuple[Stream, list[float]]]) -> dict[str, Array]:
        divisors: dict[str, Array] = {}
        for stream, factors in changes:
            for name, start in stream.spans:
                if name in self._survey.lows:
                    each = divisors.setdefault(name, np.ones(len(self._survey.lows[name])))
                    each[start : start + stream.width] *= factors
        return divisors

    def _is_useful(self, stream: Stream, placement: Placement) -> bool:
        """Where a Mul leaves the tensor as it is for other readers, they must not need its limit too."""
        readers = {product.node for product in stream.products}
        others = any(node not in readers for name in stream.axes for node in self._readers[name])
        return any((node, 1) in placement.weights for node in readers) and not (stream.needs_mul and others)

    @cached_property
    def _readers(self) -> Mapping[str, list[str]]:
        """The nodes that may quantize each tensor."""
        readers = defaultdict(list)
        for (node, _), name in self._tensors.items():
            readers[name].append(node)
        return readers

    def _take_survey(self, watched: Collection[str], observers: Observers) -> Survey:
        shapes = graph_shapes(self.flow.workload.graph) | {name: t.shape for name, t in self._own_tensors.items()}
        ranks = {name: len(shapes[name]) for name in self._subject.axes}
        reductions = {
            name: [other for other in range(ranks[name]) if other != axis % ranks[name]]
            for name, axis in self._subject.axes.items()
        }
        return take_survey(self.model, self.checker.calibration_samples(), watched, reductions, observers)

    @cached_property
    def _effects(self) -> Effects:
        workload = self.flow.workload
        count = int(np.clip(_TRACING_MACS * (workload.graph.batch or 1) / max(workload.macs, 1), *_TRACED))
        samples = self.checker.sets.calibrating.first(count).read("Tracing errors", self.checker.progress)
        return measure_effects(self._subject, self._survey.peaks, Emphasis(self.checker), samples)

    @cached_property
    def _balance(self) -> Balance:
        return Balance(self._subject, self._effects)


def _watched(flow: Flow) -> list[str]:
    outputs = [tensor for node in flow.nodes if node not in flow.workload.trips for tensor in node.outputs]
    return [tensor.name for tensor in (*flow.workload.graph.inputs, *outputs)]
