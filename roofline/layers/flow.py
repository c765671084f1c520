"""Who reads each tensor, once views and Q/DQ nodes, which hold no data of their own, are seen through."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property

from roofline.ir import Node, Tensor
from roofline.opspec import Trait
from roofline.terms import FLOATS, DType, Family
from roofline.work.count import Workload

TRANSPARENT = (Family.VIEW, Family.QDQ)
_NOT_ON_MAPS = (Family.MOVE, Family.GATHER, Family.SCATTER, Family.MATMUL, Family.ATTENTION)


class Flow:
    def __init__(self, workload: Workload, io: Mapping[str, DType] | None = None) -> None:
        """`io` gives other types to inputs and outputs, by name."""
        self.workload = workload
        self.work = workload.work
        self.nodes: list[Node] = []  # all but the transparent ones
        self.order = {node: index for index, node in enumerate(workload.work)}
        self.producer: dict[Tensor, Node] = {}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)  # by root
        self.views: dict[Tensor, list[Node]] = defaultdict(list)  # the transparent nodes on each root
        self.likenesses: dict[Hashable, int] = {}  # numbers the different kernels, for `describe`
        self._roots: dict[Tensor, Tensor] = {}
        self._sources: dict[Node, tuple[Tensor, ...]] = {}
        for node, work in workload.work.items():
            for tensor in node.outputs:
                self.producer[tensor] = node
            if work.family in TRANSPARENT:
                root = self.root(node.inputs[0])
                self.views[root].append(node)
                # A dynamic quantizer's second output, its scales, goes with the same data.
                for tensor in node.outputs if work.family == Family.QDQ else node.outputs[:1]:
                    self._roots[tensor] = root
            else:
                self.nodes.append(node)
                for source in self.sources(node):
                    self.readers[source].append(node)
        self.exits = {self.root(tensor) for tensor in workload.graph.outputs}
        ends = (*workload.graph.inputs, *workload.graph.outputs)
        self._bound = {self.root(tensor): io[tensor.name] for tensor in ends if tensor.name in io} if io else {}

    def bound_as(self, tensor: Tensor) -> DType:
        """The type in which the engine takes an input or gives an output."""
        return self._bound.get(tensor, tensor.dtype)

    def is_laid_out_anew(self, tensor: Tensor) -> bool:
        """Whether an input or output needs a reformat even in 16 bits, where convolutions keep channels last."""
        return len(tensor.shape) >= 4 and self._convolves and self.is_feature_map(tensor)

    @cached_property
    def _convolves(self) -> bool:
        return any(self.family(node) in (Family.CONV, Family.DEPTHWISE) for node in self.nodes)

    def root(self, tensor: Tensor) -> Tensor:
        """The tensor that holds this one's data."""
        return self._roots.get(tensor, tensor)

    def sources(self, node: Node) -> tuple[Tensor, ...]:
        """The roots of a node's run-time inputs, each once."""
        if node not in self._sources:
            roots = tuple({self._roots.get(t, t): None for t in node.inputs if not t.constant})
            self._sources[node] = node.inputs if roots == node.inputs else roots  # one tuple fewer for most nodes
        return self._sources[node]

    def family(self, node: Node) -> Family:
        return self.work[node].family

    def is_feature_map(self, tensor: Tensor) -> bool:
        """A KV cache has four axes too, but only copies and products at its ends."""
        for node in (self.producer.get(tensor), *self.readers[tensor]):
            if node is not None and self.work[node].family not in _NOT_ON_MAPS:
                return True
        return False

    def is_real(self, tensor: Tensor) -> bool:
        """Whether a tensor stands for real numbers, and so takes the precision of the run, unlike an index or mask."""
        if tensor.dtype in FLOATS:
            return True
        producer = self.producer.get(tensor)
        while producer is not None and producer.has(Trait.PICKS) and tensor.dtype in (DType.INT8, DType.UINT8):
            tensor = producer.inputs[0]  # between QLinear operators
            producer = self.producer.get(tensor)
            if producer is not None and producer.has(Trait.QUANTIZES):
                return True
        return producer is not None and producer.has(Trait.INTEGER)
