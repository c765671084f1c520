"""Measures a model on the samples that calibrate, and sets the limits of its tensors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from roofline.ir import Array
from roofline.layers.flow import Flow
from roofline.layers.placement import Placement
from roofline.quantization.balance import Balance, fp8_losses
from roofline.quantization.calibration import BY_EFFECT, Calibration
from roofline.quantization.check import Checker
from roofline.quantization.effects import Effects, Subject, measure_effects
from roofline.quantization.emphasis import Emphasis
from roofline.quantization.histogram import Histogram
from roofline.quantization.moments import Moments
from roofline.quantization.repairs import graph_shapes, streams_of
from roofline.quantization.survey import Observers, Survey, take_survey
from roofline.rewrite.channels import Stream
from roofline.rewrite.editable import Editable
from roofline.rewrite.rounding import has_own_weight, input_axis
from roofline.terms import DType

_TRACING_MACS = 1e11  # about what the samples that are back-propagated may have together
_TRACED = (12, 32)  # the fewest and the most of them
_LOWEST_BUNCH = 0.4  # SiLU, GELU, Mish and HardSwish stay above its negative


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
        self.subject = Subject(model, everything, {})
        self.tensors = self.subject.tensors
        # The FP32 form of an FP16 export has other names for some tensors than the user's graph, which the limits use.
        inputs = {(node.name, index): tensor for node in flow.nodes for index, tensor in enumerate(node.inputs)}
        self._own_tensors = {name: inputs[edge] for edge, name in self.tensors.items()}
        self.moments: dict[str, Moments] = {}
        self.streams: list[Stream] = []
        self.histograms: dict[str, Histogram] = {}
        self.found = Survey({}, {}, {})

    def survey(self, repairable: Placement) -> dict[str, tuple[float, float]]:
        """The first step. It gives each tensor's range, and gathers what repairing that placement's layers takes."""
        products = [node for node in self.model.graph if (node.name, 1) in self.subject.placement.weights]
        read = ((self.tensors[node.name or "", 0], input_axis(node)) for node in products)
        axes = {name: axis for name, axis in read if axis is not None and len(self._own_tensors[name].shape) > 1}
        if repairable.quantizes:
            streams = streams_of(self.model, self.flow.workload.graph).values()
            self.streams = [stream for stream in streams if self.is_useful(stream, repairable)]
            axes |= {name: axis for stream in self.streams for name, axis in stream.axes.items()}
        self.subject = replace(self.subject, axes=axes)
        observers: dict[str, list[Callable[[Array], None]]] = {name: [] for name in self.tensors.values()}
        if self.method.needs_histograms:
            for name, each in observers.items():
                each.append(self.histograms.setdefault(name, Histogram()).add)
        for node in products:
            if (node.name, 1) in repairable.weights and has_own_weight(node):
                self.moments[node.name or ""] = moments = Moments(node, len(self.checker.sets.calibrating))
                observers[self.tensors[node.name or "", 0]].append(moments.add)
        self.found = self.run_samples(_watched(self.flow), observers)
        ranges = self.found.ranges({})
        rescalable = {name for stream in self.streams for name in stream.axes}
        bunched = (name for name, (low, high) in ranges.items() if 0 < -low < min(high, _LOWEST_BUNCH))
        self.subject = replace(self.subject, bunched=frozenset(bunched) - rescalable)
        return ranges

    @cached_property
    def plain(self) -> Calibration:
        """Of the model's own weights."""
        if self.method.name == BY_EFFECT:
            self.balance.start(shifted=(), compensated=())
        ranges = self.found.ranges({})
        return Calibration(
            model="",
            method=self.method.name,
            limits=self.limits(ranges, self.histograms),
            ranges=ranges,
            percentile=self.method.percentile if self.method.name == "percentile" else None,
        )

    def sensitivity(self, limits: Mapping[str, float]) -> dict[str, float]:
        """Of each node, with the model's weights as they are."""
        if self.subject.placement.dtype == DType.FP8:
            return fp8_losses(self._effects)
        self.balance.start(shifted=(), compensated=())
        return self.losses(limits)

    def limits(
        self, ranges: Mapping[str, tuple[float, float]], histograms: Mapping[str, Histogram]
    ) -> dict[str, float]:
        if self.method.name == BY_EFFECT:
            limits = self.balance.limits()
        elif self.method.needs_histograms:
            limits = {name: each.limit(self.method.name, self.method.percentile) for name, each in histograms.items()}
        else:
            limits = {name: max(-ranges[name][0], ranges[name][1]) for name in self.found.peaks if name in ranges}
        return {self._own_tensors[name].name: limit for name, limit in limits.items()}

    def losses(self, limits: Mapping[str, float]) -> dict[str, float]:
        return self.balance.losses({name: limits.get(own.name, 0.0) for name, own in self._own_tensors.items()})

    def is_useful(self, stream: Stream, placement: Placement) -> bool:
        """Where a Mul leaves the tensor as it is for other readers, they must not need its limit too."""
        readers = {product.node for product in stream.products}
        others = any(node not in readers for name in stream.axes for node in self._readers[name])
        return any((node, 1) in placement.weights for node in readers) and not (stream.needs_mul and others)

    @cached_property
    def _readers(self) -> Mapping[str, list[str]]:
        """The nodes that may quantize each tensor."""
        readers = defaultdict(list)
        for (node, _), name in self.tensors.items():
            readers[name].append(node)
        return readers

    def run_samples(self, watched: Collection[str], observers: Observers) -> Survey:
        shapes = graph_shapes(self.flow.workload.graph) | {name: t.shape for name, t in self._own_tensors.items()}
        ranks = {name: len(shapes[name]) for name in self.subject.axes}
        reductions = {
            name: [other for other in range(ranks[name]) if other != axis % ranks[name]]
            for name, axis in self.subject.axes.items()
        }
        return take_survey(self.model, self.checker.calibration_samples(), watched, reductions, observers)

    @cached_property
    def _effects(self) -> Effects:
        workload = self.flow.workload
        count = int(np.clip(_TRACING_MACS * (workload.graph.batch or 1) / max(workload.macs, 1), *_TRACED))
        samples = self.checker.sets.calibrating.first(count).read("Tracing errors", self.checker.progress)
        return measure_effects(self.subject, self.found.peaks, Emphasis(self.checker), samples)

    @cached_property
    def balance(self) -> Balance:
        return Balance(self.subject, self._effects)


def _watched(flow: Flow) -> list[str]:
    outputs = [tensor for node in flow.nodes if node not in flow.workload.trips for tensor in node.outputs]
    return [tensor.name for tensor in (*flow.workload.graph.inputs, *outputs)]
