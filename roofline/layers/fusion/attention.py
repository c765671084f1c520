"""Q x K, its scale and mask, Softmax, and the product with V."""

from collections.abc import Sequence

from roofline.ir import Node
from roofline.layers.flow import Flow
from roofline.layers.fusion.groups import Groups
from roofline.opspec import Trait
from roofline.terms import DType, Family

_PROJECTING = (Family.MATMUL, Family.POINTWISE)  # a product, or its bias
_MOST_BEFORE_SOFTMAX = 6  # pointwise nodes


def fuse_attention(groups: Groups, softmax: Node) -> None:
    flow = groups.flow
    if softmax.op != "Softmax" or softmax.attrs.get("axis", -1) not in (-1, len(softmax.inputs[0].shape) - 1):
        return
    before = _from_scores(groups, softmax, _MOST_BEFORE_SOFTMAX)
    after = groups.chain(softmax, lambda node, new: True)
    mix = groups.only_reader(after[-1].outputs[0])
    if not before or mix is None or flow.family(mix) != Family.MATMUL or not groups.can_join(mix, softmax):
        return
    if _has_kernel(groups, before[0], mix):
        scales = _operand_scales(groups, before[0])
        splits = _splits_into_heads(groups, [*scales, before[0], mix]) if groups.rules.attention_splits_heads else []
        groups.start([*splits, *scales, *before, *after, mix, *_merge_of_heads(groups, mix)])


def parts_of_attention(flow: Flow, nodes: Sequence[Node]) -> list[list[Node]]:
    """Unfused: the product of Q and K, the Softmax, and the product with V, each with what leads to it alone."""
    parts: list[list[Node]] = []
    home: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        readers = [home[reader] for reader in flow.readers[node.outputs[0]] if reader in home]
        if not readers or flow.family(node) in (Family.MATMUL, Family.SOFTMAX):
            parts.append([])
        home[node] = parts[-1] if not parts[-1] else readers[0]
        home[node].insert(0, node)
    return parts[::-1]


def multiplies_activations(flow: Flow, node: Node) -> bool:
    return flow.family(node) == Family.MATMUL and not any(operand.constant for operand in node.inputs)


def _from_scores(groups: Groups, node: Node, most: int) -> list[Node]:
    """The product of two activations that leads to this node, and the pointwise nodes on the way."""
    for position, tensor in enumerate(node.inputs):
        feeder = groups.feeder(node, position) if tensor.size == node.outputs[0].size else None
        if feeder is None:
            continue
        if multiplies_activations(groups.flow, feeder):
            return [feeder]
        family = groups.flow.family(feeder)
        if family == Family.POINTWISE and most and (found := _from_scores(groups, feeder, most - 1)):
            return [*found, feeder]
    return []


def _has_kernel(groups: Groups, scores: Node, mix: Node) -> bool:
    rules, placement = groups.rules, groups.placement
    if scores.name in placement.fp32 or mix.name in placement.fp32:
        return False
    head_size, query = groups.flow.work[scores].products[0].k, (scores.name, 0)
    if query in placement.activations and placement.dtype_of(query) == DType.INT8:
        tokens = max(scores.outputs[0].shape[-2:])
        return head_size in rules.int8_attention_heads and tokens <= rules.int8_attention_tokens
    return head_size in rules.attention_heads


def _operand_scales(groups: Groups, scores: Node) -> list[Node]:
    """The kernel scales Q and K as it reads them."""
    feeders = (groups.feeder(scores, 0), groups.feeder(scores, 1))
    return [
        node
        for node in feeders
        if node and node.has(Trait.SCALES) and node.inputs[1].constant and node.outputs[0] not in groups.quantized
    ]


def _splits_into_heads(groups: Groups, readers: list[Node]) -> list[Node]:
    """The kernel reads each head where a projection left it."""
    flow = groups.flow
    feeders = dict.fromkeys(groups.feeder(reader, position) for reader in readers for position in (0, 1))
    transposes = [
        node for node in feeders if node and node.op == "Transpose" and node.outputs[0] not in groups.quantized
    ]
    return [
        node
        for node in transposes
        if (source := flow.producer.get(flow.root(node.inputs[0]))) and flow.family(source) in _PROJECTING
    ]


def _merge_of_heads(groups: Groups, mix: Node) -> list[Node]:
    """The kernel writes its heads in any order."""
    reader = groups.only_reader(mix.outputs[0])
    return [reader] if reader and reader.op == "Transpose" and mix.outputs[0] not in groups.quantized else []
