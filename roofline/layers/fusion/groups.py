"""The groups found so far, and the steps by which every pattern grows one."""

import heapq
from collections.abc import Callable, Set
from dataclasses import dataclass

from roofline.ir import Node, Tensor
from roofline.layers.flow import Flow
from roofline.layers.placement import Placement
from roofline.target.rules import FusionRules
from roofline.terms import Family

# Whether a node may come next in a chain, given the tensors from outside that it would bring in.
Accepts = Callable[[Node, list[Tensor]], bool]


@dataclass(eq=False, slots=True)
class Group:
    nodes: list[Node]
    generated: bool = False  # TensorRT writes its kernel, so it can take more nodes


class Groups:
    def __init__(self, flow: Flow, placement: Placement, rules: FusionRules) -> None:
        self.flow, self.placement, self.rules = flow, placement, rules
        self.of: dict[Node, Group] = {}
        # These have to be written out, so no group grows over them.
        self.quantized = {
            flow.root(tensor)
            for node in (flow.nodes if placement.activations else ())
            for position, tensor in enumerate(node.inputs)
            if (node.name, position) in placement.activations
        }

    def start(self, nodes: list[Node], *, generated: bool = False) -> None:
        group = Group(nodes, generated)
        for node in nodes:
            self.of[node] = group

    def run_together(self, a: Node, b: Node) -> bool:
        """Nodes inside a loop's body cannot join those outside it."""
        trips = self.flow.workload.trips
        return trips.get(a) == trips.get(b)

    def can_join(self, node: Node, member: Node) -> bool:
        return node not in self.of and self.run_together(node, member)

    def only_reader(self, tensor: Tensor) -> Node | None:
        readers = self.flow.readers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.flow.exits else None

    def feeder(self, node: Node, position: int) -> Node | None:
        """The ungrouped node that makes one of this node's inputs for it alone."""
        root = self.flow.root(node.input(position))
        producer = self.flow.producer.get(root)
        return producer if producer and self.can_join(producer, node) and self.only_reader(root) is node else None

    def chain(self, start: Node, accepts: Accepts, fences: Set[Tensor] = frozenset()) -> list[Node]:
        """`start` and the longest run of pointwise nodes after it that leaves one tensor for others to read."""
        flow, first = self.flow, start.outputs[0]
        chain, closed_length = [start], 1
        unread = {first: len(flow.readers[first])}  # how many readers of each result are still outside the chain
        side_inputs: list[Tensor] = []
        queue = [(flow.order[node], node) for node in flow.readers[first]]
        while queue and len(chain) < self.rules.epilogue_nodes:
            if not fences.isdisjoint(unread) or not flow.exits.isdisjoint(unread):
                break
            _, node = heapq.heappop(queue)
            sources, result = flow.sources(node), node.outputs[0]
            if flow.family(node) != Family.POINTWISE or result.size != first.size or not self.can_join(node, start):
                break
            new = [tensor for tensor in sources if tensor not in unread and tensor not in side_inputs]
            if len(side_inputs) + len(new) > 1 or not accepts(node, new):
                break
            chain.append(node)
            side_inputs += new
            for tensor in unread.keys() & sources:
                unread[tensor] -= 1
            if not any(unread.values()):
                closed_length = len(chain)
            unread[result] = len(flow.readers[result])
            for reader in flow.readers[result]:
                if (entry := (flow.order[reader], reader)) not in queue:
                    heapq.heappush(queue, entry)
        return chain[:closed_length]
