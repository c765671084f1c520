"""Counts a graph. Every node is counted, known to be free, or uncounted with a reason."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from roofline.graph.control import CONTROL
from roofline.graph.modules import modules_of
from roofline.ir import ABSENT, Body, Graph, Node, Tensor
from roofline.opspec import Work
from roofline.result.analysis import Uncounted
from roofline.terms import Family

_CONTROL = Work(family=Family.CONTROL)
_UNCOUNTED = Work(family=Family.UNCOUNTED)


@dataclass(frozen=True)
class Workload:
    """The nodes that run, in order, with the bodies of If, Loop and Scan laid out among them."""

    graph: Graph
    work: dict[Node, Work] = field(default_factory=dict)  # of one execution
    trips: dict[Node, int] = field(default_factory=dict)  # for the nodes inside a body
    folded: dict[Tensor, Node] = field(default_factory=dict)  # the producer of each computed constant
    uncounted: list[Uncounted] = field(default_factory=list)

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """By the node's name, where its exporter left the module out of that."""
        return modules_of(self.graph.nodes, self.graph.scopes)

    @property
    def macs(self) -> int:
        return sum(work.macs * self.trips.get(node, 1) for node, work in self.work.items())

    @property
    def flops(self) -> int:
        return sum(
            (2 * work.macs + work.vector_flops) * self.trips.get(node, 1)
            for node, work in self.work.items()
            if work.family != Family.QDQ
        )


def count(graph: Graph) -> Workload:
    workload = Workload(graph)
    _count_nodes(workload, graph.nodes, graph.outputs, None)
    return workload


def _count_nodes(workload: Workload, nodes: Iterable[Node], outputs: Iterable[Tensor], trips: int | None) -> None:
    like: dict[tuple[str, int, int], Work] = {}
    for node in _needed(list(nodes), outputs):
        if not node.bodies and all(t.constant or t.form.data is not None for t in node.outputs):
            if node.op != "Constant":
                workload.folded.update(dict.fromkeys(node.outputs, node))
            continue
        if node.op in CONTROL and not node.domain:
            bodies = (
                [max(node.bodies, key=lambda b: _branch_work(workload.graph, b))] if node.op == "If" else node.bodies
            )
            for body in bodies:
                _count_nodes(workload, body.nodes, body.outputs, (trips or 1) * body.trips)
            # It reads its bodies' results, so that no fusion hides them.
            node = replace(node, inputs=(*node.inputs, *(tensor for body in bodies for tensor in body.outputs)))
            work, reason = _CONTROL, node.problem
        else:
            work, reason = _work(node)
        earlier = like.setdefault((node.op, work.macs, work.vector_flops), work)
        workload.work[node] = earlier if earlier == work else work  # repeated blocks share one, to save memory
        if trips is not None:
            workload.trips[node] = trips
        if reason:
            op = f"{node.domain}.{node.op}" if node.domain else node.op
            workload.uncounted.append(Uncounted(node.name, op, reason))


def _needed(nodes: list[Node], outputs: Iterable[Tensor]) -> Iterator[Node]:
    """Without the nodes that no output depends on, which no runtime executes."""
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(_all_inputs(node) if node.bodies else node.inputs)
            wanted.discard(ABSENT)
    return reversed(kept)


def _all_inputs(node: Node) -> Iterator[Tensor]:
    yield from node.inputs
    for body in node.bodies:
        yield from body.outputs
        for inner in body.nodes:
            yield from _all_inputs(inner)


def _branch_work(graph: Graph, body: Body) -> tuple[int, int]:
    branch = Workload(graph)
    _count_nodes(branch, body.nodes, body.outputs, None)
    return branch.flops, len(branch.work)


def _work(node: Node) -> tuple[Work, str]:
    rule = node.spec.work
    if rule is None:
        return _UNCOUNTED, "no rule for this operator"
    for tensor in (*node.inputs, *node.outputs):
        if tensor.size < 0:
            if tensor.cause == tensor.name and tensor in node.outputs:
                return _UNCOUNTED, node.problem or "its output shape depends on input values"
            return _UNCOUNTED, f"the shape of {tensor.cause or tensor.name!r} is not known"
    try:
        return rule(node), ""
    except (IndexError, KeyError, ValueError, ZeroDivisionError) as error:
        return _UNCOUNTED, f"its inputs or attributes do not fit its rule ({error!r})"
