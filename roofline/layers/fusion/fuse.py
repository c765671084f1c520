"""Runs the patterns in TensorRT's order."""

from roofline.ir import Node, Tensor
from roofline.layers.flow import Flow
from roofline.layers.fusion.attention import fuse_attention
from roofline.layers.fusion.epilogue import fuse_epilogue
from roofline.layers.fusion.generated import fuse_generated
from roofline.layers.fusion.groups import Groups
from roofline.layers.fusion.siblings import merge_siblings
from roofline.layers.kernel import CONVOLUTIONS, Kernel, describe
from roofline.layers.placement import Placement
from roofline.target.rules import FusionRules
from roofline.terms import Family


def fuse(flow: Flow, placement: Placement, rules: FusionRules, *, attention: bool) -> list[Kernel]:
    """The kernels, in execution order. TensorRT fuses `attention` only below FP32."""
    groups = Groups(flow, placement, rules)
    for node in flow.nodes:
        if attention and flow.family(node) == Family.SOFTMAX:
            fuse_attention(groups, node)
    for node in _by_claim_to_residual(flow):
        if node not in groups.of:
            fuse_epilogue(groups, node)
    for node in reversed(flow.nodes):
        if node not in groups.of and flow.family(node) not in (Family.CONTROL, Family.UNCOUNTED):
            fuse_generated(groups, node)
    ordered = sorted(merge_siblings(groups), key=lambda nodes: _ready_at(flow, nodes))
    return [describe(flow, nodes) for nodes in ordered]


def _by_claim_to_residual(flow: Flow) -> list[Node]:
    """Where two meet in an Add, the first here takes it.

    Of convolutions, that is an unstrided 1x1, or else the one nearest the input. Of matrix products, the main branch's.
    """
    depth: dict[Node | None, int] = {None: 0}
    for node in flow.nodes:
        depth[node] = 1 + max((depth.get(flow.producer.get(source), 0) for source in flow.sources(node)), default=0)
    by_depth = sorted(flow.nodes, key=depth.__getitem__)
    convolutions = [node for node in by_depth if flow.family(node) in CONVOLUTIONS]
    convolutions.sort(key=lambda node: not _is_unstrided_1x1(flow, node))
    return [*(node for node in reversed(by_depth) if flow.family(node) == Family.MATMUL), *convolutions]


def _is_unstrided_1x1(flow: Flow, node: Node) -> bool:
    unstrided = all(stride == 1 for stride in node.attrs.get("strides", ()))
    return unstrided and all(product.taps == 1 for product in flow.work[node].products)


def _ready_at(flow: Flow, nodes: list[Node]) -> int:
    """A group can run once the last of its inputs from outside has a reader in it."""
    inner = {tensor for node in nodes for tensor in node.outputs}
    first_reader: dict[Tensor, int] = {}
    for node in nodes:
        for source in flow.sources(node):
            if source not in inner:
                first_reader.setdefault(source, flow.order[node])
    return max(first_reader.values(), default=flow.order[nodes[0]])
