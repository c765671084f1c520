"""In a typed graph, the layers that both read and write 8 bits are typed FP32, and so are their scales.

With FP16 scales, ONNX Runtime's default passes round a bias in FP16, which overflows, and fuse operators that take FP32
scales only. And TensorRT 10.16 on Orin cannot compile a pointwise layer that dequantizes by an FP16 scale
(NVIDIA/TensorRT issue 4832).
"""

import onnx_ir as ir

from roofline.layers.placement import Placement
from roofline.opspec import Trait
from roofline.rewrite.editable import Editable, has, is_pair, operands
from roofline.rewrite.float_types import float_type, static_nodes


def find_islands(model: Editable) -> set[str]:
    """The names of the nodes that lie between DequantizeLinears and QuantizeLinears within one layer."""
    static = static_nodes(model)
    found: set[ir.Node] = set()
    for node in model.graph:
        if node in static or is_pair(node) or node in found:
            continue
        sources = _float_sources(node, static)
        if not sources or not all(source is not None and has(source, Trait.DEQUANTIZES) for source in sources):
            continue
        if has(node, Trait.ELEMENTWISE):
            found |= _pointwise_layer(node, static)
        elif (tail := _way_to_quantizers(node)) is not None:
            found |= {node, *tail}
    return {node.name or "" for node in found}


def quantized_products(model: Editable, placement: Placement) -> set[str]:
    """They are typed FP32 whatever reads them. TensorRT-RTX 1.6 stores INT8's and FP8's sums in the product's own type
    and scales them afterwards, so in FP16 a sum past 65,504 becomes infinite."""
    quantized = {name for name, _ in placement.activations} & {name for name, _ in placement.weights}
    return {node.name for node in model.graph if node.name in quantized and node.op_type in ("MatMul", "Gemm")}


def _float_sources(node: ir.Node, static: set[ir.Node]) -> list[ir.Node | None]:
    """The producers of a node's run-time floats. None stands for an input of the graph."""
    floats = [value for _, value in operands(node) if float_type(value) and not value.is_initializer()]
    return [value.producer() for value in floats if value.producer() not in static]


def _readers(node: ir.Node) -> list[ir.Node]:
    return [reader for value in node.outputs for reader in value.consumers() if not has(reader, Trait.READS_SHAPE)]


def _pointwise_layer(first: ir.Node, static: set[ir.Node]) -> set[ir.Node]:
    """With the pointwise nodes after it that read nothing but its results and dequantized tensors."""
    layer = [first]
    for member in layer:
        for reader in _readers(member):
            sources = _float_sources(reader, static)
            inside = all(source in layer or (source and has(source, Trait.DEQUANTIZES)) for source in sources)
            if inside and has(reader, Trait.ELEMENTWISE) and reader not in layer:
                layer.append(reader)
    return {*layer, *(node for member in layer for node in _way_to_quantizers(member) or ())}


def _way_to_quantizers(node: ir.Node) -> list[ir.Node] | None:
    """The nodes after this one that ONNX Runtime sees a QuantizeLinear through; None if a float goes elsewhere."""
    way = [node]
    for member in way:
        if any(value.is_graph_output() for value in member.outputs):
            return None
        for reader in _readers(member):
            if has(reader, Trait.QUANTIZES):
                continue
            if not any(has(reader, trait) for trait in (Trait.CLAMPS, Trait.PICKS, Trait.CASTS)):
                return None
            way.append(reader)
    return way[1:]
