"""Tensors that must share one INT8 scale, or TensorRT would add a kernel to convert between them."""

import math
from collections.abc import Mapping

from roofline.ir import Node, Tensor
from roofline.layers.flow import Flow
from roofline.layers.placement import Edge, Placement
from roofline.opspec import Trait

_KEEP_RANGES = ("AveragePool", "GlobalAveragePool", "Relu", "LeakyRelu")  # about, besides those that only pick values
_PARTING = ("Split", "Slice", "Gather")
_WIDEST_RATIO = 16  # of two ranges that share a scale. At that, the smaller has 8 of INT8's 127 steps.


def shared_limits(flow: Flow, placement: Placement, limits: Mapping[str, float]) -> dict[Edge, float]:
    """For each quantized input: the widest limit among those that its values are only moved to or from."""
    inputs = {
        (n.name, i): t for n in flow.nodes for i, t in enumerate(n.inputs) if (n.name, i) in placement.activations
    }
    groups: dict[Tensor, set[Tensor]] = {flow.root(tensor): {flow.root(tensor)} for tensor in inputs.values()}
    for node in flow.nodes:
        if node.has(Trait.PICKS) and (node.name, 0) in placement.activations:
            merged = set().union(*(groups.get(tensor, ()) for tensor in (*flow.sources(node), *node.outputs)))
            groups.update(dict.fromkeys(merged, merged))
    own: dict[Tensor, float] = {}
    for tensor in inputs.values():
        root = flow.root(tensor)
        own[root] = max(own.get(root, 0.0), limits.get(tensor.name, limits.get(root.name, 0.0)))
    return {edge: max(own[member] for member in groups[flow.root(tensor)]) for edge, tensor in inputs.items()}


def unlike_ranges(flow: Flow, extents: Mapping[str, float]) -> set[str]:
    """The nodes that would put tensors of very different ranges on one scale, if they were quantized.

    They are those that join or part such tensors, and those that read a tensor which holds both.
    """
    groups: dict[Tensor, set[Tensor]] = {}
    narrowest: dict[Tensor, float] = {}  # the smallest range among the tensors that were joined into each
    found: list[Node] = []

    def extent(tensor: Tensor) -> float:
        return extents.get(tensor.name, 0.0)

    for node in flow.nodes:
        sources = flow.sources(node)
        if any(extent(source) > _WIDEST_RATIO * narrowest[source] for source in sources if source in narrowest):
            found.append(node)
        parts = [min(narrowest.get(source, math.inf), extent(source)) for source in sources if extent(source)]
        if parts and node.op not in _PARTING and (node.has(Trait.PICKS) or node.op in _KEEP_RANGES):
            narrowest[node.outputs[0]] = min(parts)
        if node.has(Trait.PICKS):
            merged = set().union(*(groups.get(tensor, {tensor}) for tensor in (*sources, *node.outputs)))
            sizes = [size for size in map(extent, merged) if size]
            if sizes and max(sizes) > _WIDEST_RATIO * min(sizes):
                found.append(node)
            else:
                groups.update(dict.fromkeys(merged, merged))
    return {node.name for node in found}
