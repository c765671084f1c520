"""A connected run of pointwise, copy, norm and reduction nodes, for which TensorRT generates one kernel."""

from roofline.ir import Node
from roofline.layers.fusion.groups import Group, Groups
from roofline.layers.kernel import joins_channels, parts_channels
from roofline.opspec import Trait
from roofline.terms import Family

_GENERATED = (Family.POINTWISE, Family.MOVE, Family.GATHER, Family.REDUCE, Family.NORM, Family.SOFTMAX)


def fuse_generated(groups: Groups, node: Node) -> None:
    """Joins the group that reads all of this node's outputs, or starts one. Its readers must be grouped already."""
    flow = groups.flow
    generated = flow.family(node) in _GENERATED and not joins_channels(flow, node) and not parts_channels(flow, node)
    group = (_only_reading_group(groups, node) or _scale_after_norm(groups, node)) if generated else None
    if group and group.generated and groups.run_together(node, group.nodes[0]):
        group.nodes.append(node)
        groups.of[node] = group
    else:
        groups.start([node], generated=generated)


def _scale_after_norm(groups: Groups, node: Node) -> Group | None:
    """A norm's kernel can write a second, scaled copy of its result. TensorRT-RTX compiles it so."""
    flow = groups.flow
    if flow.family(node) != Family.NORM or node.outputs[0] in groups.quantized:
        return None
    scales = [r for r in flow.readers[node.outputs[0]] if r.has(Trait.AFFINE) and len(flow.sources(r)) == 1]
    return next((groups.of[r] for r in scales if r in groups.of and groups.of[r].nodes == [r]), None)


def _only_reading_group(groups: Groups, node: Node) -> Group | None:
    flow = groups.flow
    if not flow.exits.isdisjoint(node.outputs) or not groups.quantized.isdisjoint(node.outputs):
        return None
    reading = {groups.of.get(reader) for tensor in node.outputs for reader in flow.readers[tensor]}
    return reading.pop() if len(reading) == 1 else None
