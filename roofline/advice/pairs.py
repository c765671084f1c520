"""A review of where a graph's own Q/DQ pairs are, against where the plan would put them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from roofline.advice.context import NOTICEABLE, Context, label
from roofline.cost.forecast import total_ms
from roofline.grouping import grouped
from roofline.ir import Tensor
from roofline.layers.placement import Edge, Placement
from roofline.opspec import Trait
from roofline.result.analysis import Finding
from roofline.terms import DType, Precision, Source
from roofline.units import counted, scaled

_MOST = 12  # findings of each kind; pricing one means laying out the whole graph again


def review_pairs(context: Context) -> Iterator[Finding]:
    variants, dtype = context.variants, context.variants.existing.dtype
    if not variants.existing.activations or dtype not in (DType.INT8, DType.FP8):
        return
    if not context.target.hardware.supports(dtype) or any(node.has(Trait.INTEGER) for node in variants.flow.nodes):
        return
    review = _Review(context, Precision(dtype))
    findings = list(review.floats_around_pairs())
    if review.own_ms - review.plan_ms >= NOTICEABLE * review.own_ms:
        findings += [*review.missing_pairs(), *review.harmful_pairs()]
    if review.gain_ms > 0:
        yield from _sharing(findings, review.gain_ms)


def _sharing(findings: list[Finding], gain_ms: float) -> list[Finding]:
    """Each fault is priced as if it were the only one, but two of them often cost the same conversion."""
    savings = [max(finding.saving_ms or 0.0, 0.0) for finding in findings]
    share = gain_ms / max(sum(savings), gain_ms)
    return [replace(finding, saving_ms=saving * share) for finding, saving in zip(findings, savings)]


class _Review:
    def __init__(self, context: Context, precision: Precision) -> None:
        self.variants, self.target, self.flow = context.variants, context.target, context.variants.flow
        self.floats, self.precision = context.floats, precision
        self.own = self.variants.get(precision, self.target)
        self.plan = self.variants.planned(precision, self.target)
        if not self.variants.pays(self.plan, self.target):
            self.plan = self.variants.get(Precision(self.floats), self.target)
        self.built_ms, self.plan_ms = self.own.forecast_ms(self.target), self.plan.forecast_ms(self.target)
        # The pairs are judged with the plan's floats around them, as the graph's floats have their own finding.
        self.own_ms = self.built_ms if self.own.scheme.floats else self._time(self.own.placement)
        self.anchoring = context.predicted(precision).ms / self.built_ms
        self.gain_ms = context.best_known(precision).ms - context.forecast(self.plan).ms
        self.recorded = context.best_known(precision).source == Source.MEASURED  # then its types are as recorded
        self.nodes = {node.name: node for node in self.flow.nodes}

    def floats_around_pairs(self) -> Iterator[Finding]:
        cost = (self.built_ms - self.own_ms) * self.anchoring
        if not self.recorded and cost > NOTICEABLE * self.built_ms and self.variants.own_floats == {DType.FP32}:
            yield Finding(
                topic="qdq",
                action=f"Convert the rest of the graph to {self.floats.upper()}, as `roofline quantize` writes it",
                reason=f"{self.target.tensorrt} takes its types from the graph, so all around the Q/DQ pairs stays "
                "FP32.",
                saving_ms=cost,
            )

    def missing_pairs(self) -> Iterator[Finding]:
        paired = {self._root(edge) for edge in self.own.placement.activations}
        missing = self.plan.placement.activations - self.own.engine.propagated(self.own.placement).activations
        if bypassing := self._in_order(edge for edge in missing if self._root(edge) in paired):
            readers = _readers(bypassing)
            yield Finding(
                topic="qdq",
                action=f"Feed {label(readers)} from the Q/DQ pair that the input already has",
                reason=f"{counted(len(readers), 'node')} read the float tensor instead. So it is written in "
                f"{self.floats.upper()}, and quantized by a kernel of its own.",
                saving_ms=self._cost_of_missing(bypassing),
                layers=readers,
            )
        for edges in self._in_groups(edge for edge in missing if self._root(edge) not in paired):
            tensors, readers = list(dict.fromkeys(map(self._root, edges))), _readers(edges)
            writers = tuple(self.flow.producer[tensor].name for tensor in tensors if tensor in self.flow.producer)
            yield Finding(
                topic="qdq",
                action=f"Add the missing Q/DQ pair on {label([tensor.name for tensor in tensors])}",
                reason=f"Without it, {readers[0]} reads {scaled(tensors[0].size)} values as {self.floats.upper()}.",
                saving_ms=self._cost_of_missing(edges),
                layers=writers + readers,
            )

    def harmful_pairs(self) -> Iterator[Finding]:
        for edges in self._in_groups(self.own.placement.activations - self.plan.placement.activations):
            cost = (self.own_ms - self._time(self.own.placement.without(edges))) * self.anchoring
            if cost > NOTICEABLE / 10 * self.own_ms:
                yield Finding(
                    topic="qdq",
                    action=f"Remove the harmful Q/DQ pair before {label(_readers(edges))}",
                    reason=f"It blocks a fusion, or its {self.precision.upper()} kernel and conversions are slower "
                    f"than {self.floats.upper()}.",
                    saving_ms=cost,
                    layers=_readers(edges),
                )

    def _cost_of_missing(self, edges: list[Edge]) -> float:
        return (self._time(self.plan.placement.without(edges)) - self.plan_ms) * self.anchoring

    def _time(self, placement: Placement) -> float:
        return total_ms(
            self.variants.engine(self.target.tensorrt, self.floats, placement).layers(placement), self.target
        )

    def _root(self, edge: Edge) -> Tensor:
        name, position = edge
        return self.flow.root(self.nodes[name].inputs[position])

    def _in_order(self, edges: Iterable[Edge]) -> list[Edge]:
        return sorted(edges, key=lambda edge: (self.flow.order[self.nodes[edge[0]]], edge[1]))

    def _in_groups(self, edges: Iterable[Edge]) -> list[list[Edge]]:
        """By tensor, or where those are many, by operator and shape. The largest come first."""
        ordered = self._in_order(edges)
        groups = grouped(ordered, self._root)
        if len(groups) > _MOST:
            groups = grouped(ordered, lambda edge: (self.nodes[edge[0]].op, self._root(edge).shape))
        return sorted(groups, key=lambda group: -sum(self._root(edge).size for edge in group))[:_MOST]


def _readers(edges: list[Edge]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name, _ in edges))
