"""Where a graph is quantized: what its Q/DQ nodes say, what the plan decides, and what the rewriter writes."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from roofline.ir import Node, Tensor
from roofline.layers.flow import TRANSPARENT, Flow
from roofline.ops.quantization import stored_dtype
from roofline.opspec import Trait
from roofline.terms import BITS, FLOATS, INTEGERS, DType

INT4_BLOCK = 64  # weights along the depth that share a scale
_QUANTIZING = frozenset({Trait.QUANTIZES, Trait.DEQUANTIZES, Trait.INTEGER})
Edge = tuple[str, int]  # a node's name, and the position of one of its inputs


@dataclass(frozen=True, slots=True)
class Placement:
    dtype: DType = DType.INT8  # of the activations, but for the `exceptions`
    activations: frozenset[Edge] = frozenset()  # the inputs that are read through a Q/DQ pair
    weights: Mapping[Edge, DType] = field(default_factory=dict)  # the constant inputs that are stored quantized
    fp32: frozenset[str] = frozenset()  # the nodes that must not run in 16 bits
    exceptions: Mapping[Edge, DType] = field(default_factory=dict)  # the activations of another type

    @property
    def quantizes(self) -> bool:
        return bool(self.activations or self.weights)

    def dtype_of(self, edge: Edge) -> DType:
        return self.exceptions.get(edge, self.dtype)

    def without(self, edges: Collection[Edge]) -> "Placement":
        """With no pair on these inputs, nor on the weights of the nodes that read them."""
        readers = {name for name, _ in edges}
        weights = {edge: dtype for edge, dtype in self.weights.items() if edge[0] not in readers}
        return replace(self, activations=self.activations.difference(edges), weights=weights)


UNQUANTIZED = Placement()


def combine(dtype: DType, parts: Iterable[Placement], fp32: frozenset[str] = frozenset()) -> Placement:
    """Where two parts quantize the same input, the later one says how."""
    activations: dict[Edge, DType] = {}
    weights: dict[Edge, DType] = {}
    for part in parts:
        activations |= {edge: part.dtype_of(edge) for edge in part.activations}
        weights |= part.weights
    return _placement(dtype, activations, weights, fp32)


def _placement(
    dtype: DType, activations: Mapping[Edge, DType], weights: Mapping[Edge, DType], fp32: frozenset[str]
) -> Placement:
    exceptions = {edge: found for edge, found in activations.items() if found != dtype}
    return Placement(dtype, frozenset(activations), weights, fp32, exceptions)


def existing_placement(flow: Flow) -> Placement:
    """What the graph's own Q/DQ nodes and integer operators quantize."""
    if all(_QUANTIZING.isdisjoint(node.spec.traits) for node in (*flow.work, *flow.workload.folded.values())):
        return UNQUANTIZED
    activations: dict[Edge, DType] = {}
    weights: dict[Edge, DType] = {}
    for node in flow.nodes:
        for position, tensor in node.data_inputs():
            stored = _quantized_type(flow, node, tensor)
            if stored is None:
                continue
            if tensor.constant:
                weights[node.name, position] = stored
            elif BITS[stored] == 8 or stored == DType.FP4:
                activations[node.name, position] = computed_as(stored)
        if node.has(Trait.QUANTIZES):  # it quantizes its own input
            activations[node.name, 0] = DType.INT8
    commonest = Counter(activations.values()).most_common(1)
    return _placement(commonest[0][0] if commonest else DType.INT8, activations, weights, frozenset())


def computed_as(stored: DType) -> DType:
    """Signed or not, and whatever its exponent, a quantized type meets the roof of its width."""
    if BITS[stored] == 8:
        return DType.INT8 if stored in INTEGERS else DType.FP8
    return DType.INT4 if stored == DType.UINT4 else stored


def _quantized_type(flow: Flow, reader: Node, tensor: Tensor) -> DType | None:
    if tensor.dtype not in FLOATS and reader.has(Trait.INTEGER):
        return tensor.dtype
    if node := quantizer(flow, tensor):
        return stored_dtype(node)
    if tensor.dtype in (DType.INT8, DType.UINT8) and flow.is_real(flow.root(tensor)):
        return tensor.dtype
    return None


def quantizer(flow: Flow, tensor: Tensor) -> Node | None:
    """The nearest Q or DQ node that a tensor came through unchanged."""
    while True:
        if tensor.constant:  # TensorRT folds whatever only rearranges a weight
            node = flow.workload.folded.get(tensor)
            passes = node is not None and (node.has(Trait.PICKS) or node.has(Trait.CASTS))
        else:
            node = flow.producer.get(tensor)
            passes = node is not None and flow.family(node) in TRANSPARENT
        if node is None:
            return None
        if (node.has(Trait.QUANTIZES) or node.has(Trait.DEQUANTIZES)) and not node.has(Trait.INTEGER):
            return node
        if not passes:
            return None
        tensor = node.inputs[0]
