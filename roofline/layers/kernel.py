"""A kernel: nodes that run as one, with the work inside and the tensors on its boundary. It has no precision yet."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from roofline.ir import ABSENT, DATA_USES, Node, Tensor
from roofline.layers.flow import TRANSPARENT, Flow
from roofline.layers.placement import Edge
from roofline.opspec import Product, Trait, Use
from roofline.terms import FLOATS, DType, Family

CONVOLUTIONS = (Family.CONV, Family.DEPTHWISE)
CONTRACTIONS = (Family.ATTENTION, Family.RECURRENT, *CONVOLUTIONS, Family.MATMUL)
_COMPUTED_FLOATS = (DType.FP32, DType.FP16, DType.BF16)
_READ = (*DATA_USES, Use.BLOCK_SCALES)
_WRITE_IN_PLACE = (*CONVOLUTIONS, Family.POINTWISE, Family.POOL)
_PLAIN_TAIL = (Trait.AFFINE, Trait.CLAMPS, Trait.JOINS)
# A kernel takes the family of whichever of its nodes comes first here.
_BY_RANK = (
    *CONTRACTIONS,
    Family.POOL,
    Family.NORM,
    Family.SOFTMAX,
    Family.REDUCE,
    Family.RESIZE,
    Family.OTHER,
    Family.SCATTER,
    Family.GATHER,
    Family.POINTWISE,
    Family.MOVE,
)
_RANK = {family: rank for rank, family in enumerate(_BY_RANK)}


@dataclass(eq=False, slots=True)
class Access:
    tensor: Tensor  # the root
    shape: tuple[int, ...]  # as the kernel sees it
    elements: int
    edges: tuple[Edge, ...] = ()
    multiplied: bool = False  # an operand of a contraction, as opposed to a bias or a residual


@dataclass(eq=False, slots=True)
class Kernel:
    nodes: tuple[Node, ...]
    lead: Node  # the node that names it
    family: Family
    macs: int  # as with all its work, of one trip
    vector_flops: int
    transcendentals: int  # evaluations of exp, erf and the like, which take many cycles each
    products: tuple[Product, ...]
    inputs: tuple[Access, ...]
    weights: tuple[Access, ...]
    outputs: tuple[Access, ...]
    trips: int
    external: tuple[str, ...]  # the inputs that are the model's own
    activated: bool = False  # a convolution is followed by more than a scale, a residual, a Relu or a Clip
    mask_rows: int = 0  # of what an attention adds to its scores: 1 for padding, more for a full mask or bias
    likeness: int = 0  # the same number for the kernels of a graph that differ only in their names

    def has_any(self, names: frozenset[str]) -> bool:
        return bool(names) and any(node.name in names for node in self.nodes)


def describe(flow: Flow, nodes: Sequence[Node], *, in_place: bool = True) -> Kernel:
    """`nodes` are in order. With `in_place`, a Concat copies only the parts that were not written straight into it."""
    computing = [node for node in nodes if flow.work[node].family not in TRANSPARENT]
    lead = min(computing, key=lambda node: _RANK.get(flow.work[node].family, len(_RANK)))
    family = _family(flow, lead, computing)
    reads, writes = _reads(flow, computing, lead), _writes(flow, computing)
    if in_place and family == Family.CONCAT and writes:
        for access in reads:
            if _written_in_place(flow, access):
                access.elements = 0
        writes[0].elements = sum(access.elements * len(access.edges) for access in reads)
    elif in_place and family == Family.SPLIT:
        for access in (*reads, *writes):
            access.elements = 0
    macs = vector_flops = transcendentals = 0
    products: list[Product] = []
    for node in computing:
        work = flow.work[node]
        macs += work.macs
        vector_flops += work.vector_flops
        transcendentals += work.transcendentals
        products += work.products
    inputs = tuple([access for access in reads if not access.tensor.constant])
    kernel = Kernel(
        nodes=tuple(nodes),
        lead=lead,
        family=family,
        macs=macs,
        vector_flops=vector_flops,
        transcendentals=transcendentals,
        products=_merged(family, products),
        inputs=inputs,
        weights=tuple([access for access in reads if access.tensor.constant]),
        outputs=tuple(writes),
        trips=flow.workload.trips.get(lead, 1),
        external=tuple([access.tensor.name for access in inputs if access.tensor not in flow.producer]),
    )
    if family == Family.CONV:
        kernel.activated = any(_activates(flow, node) for node in computing)
    elif family == Family.ATTENTION:
        kernel.mask_rows = _mask_rows(flow, kernel)
    kernel.likeness = flow.likenesses.setdefault(_outline(flow, kernel), len(flow.likenesses))
    return kernel


def _activates(flow: Flow, node: Node) -> bool:
    return flow.family(node) == Family.POINTWISE and node.spec.traits.isdisjoint(_PLAIN_TAIL)


def _mask_rows(flow: Flow, kernel: Kernel) -> int:
    """Where the attention is written out. A fused operator takes its mask as lengths."""
    scores = kernel.lead.outputs[0]
    on_scores = {
        n.name for n in kernel.nodes if flow.family(n) == Family.POINTWISE and n.outputs[0].size == scores.size
    }
    masks = [
        access.shape
        for access in (*kernel.inputs, *kernel.weights)
        if access.elements > 1 and not access.multiplied and any(name in on_scores for name, _ in access.edges)
    ]
    return max((shape[-2] if len(shape) > 1 else 1 for shape in masks), default=0)


def _outline(flow: Flow, kernel: Kernel) -> Hashable:
    """All that its signature and its layers take from a kernel and its graph, but for names."""
    lead = kernel.lead
    outline: list[Hashable] = [kernel.family, lead.op, lead.domain, only_casts(kernel), own_precision(kernel)]
    outline += kernel.macs, kernel.vector_flops, kernel.transcendentals, kernel.products, kernel.trips
    outline += kernel.activated, kernel.mask_rows
    for access in (*kernel.inputs, *kernel.weights, *kernel.outputs):
        tensor = access.tensor
        kind = tensor.constant, tensor in flow.producer, flow.is_real(tensor), flow.bound_as(tensor)
        outline.append((access.shape, access.elements, access.multiplied, tensor.dtype, tensor.size, kind))
    for access in kernel.outputs:
        tensor = access.tensor
        outline.append((tensor in flow.exits, not flow.readers[tensor], flow.is_feature_map(tensor)))
    return tuple(outline)


def own_precision(kernel: Kernel) -> DType:
    """The float type that the graph computes it in."""
    for tensor in (*kernel.lead.outputs, *kernel.lead.inputs):
        if tensor.dtype in _COMPUTED_FLOATS:
            return tensor.dtype
    return DType.FP32


def only_casts(kernel: Kernel) -> bool:
    if not kernel.lead.has(Trait.CASTS):
        return False
    return all(node.has(Trait.CASTS) and node.inputs[0].dtype in FLOATS for node in kernel.nodes)


def _reads(flow: Flow, nodes: list[Node], lead: Node) -> list[Access]:
    inner = {tensor for node in nodes for tensor in node.outputs}
    reads: dict[Tensor, Access] = {}
    for node in nodes:
        work = flow.work[node]
        absorbed = flow.work[lead].macs and flow.order[node] < flow.order[lead]  # a Pad or Transpose before a product
        for position, tensor in enumerate(node.inputs):
            root = flow.root(tensor)
            if root in inner or tensor is ABSENT or (use := node.spec.use(position)) not in _READ:
                continue
            access = reads.setdefault(root, Access(root, tensor.shape, 0))
            access.elements = min(access.elements + work.reads.get(position, tensor.size), tensor.size)
            access.edges += ((node.name, position),)
            if (work.macs and use == Use.FACTOR) or (absorbed and not tensor.constant):
                access.multiplied = True
    return list(reads.values())


def _writes(flow: Flow, nodes: list[Node]) -> list[Access]:
    members = set(nodes)
    return [
        Access(tensor, tensor.shape, flow.work[node].writes.get(position, tensor.size))
        for node in nodes
        for position, tensor in enumerate(node.outputs)
        if tensor in flow.exits or not members.issuperset(flow.readers[tensor])
    ]


def _merged(family: Family, products: list[Product]) -> tuple[Product, ...]:
    """Siblings that differ only in their number of outputs run as one wider product."""
    if len(products) > 1 and family in (Family.CONV, Family.MATMUL):
        first = products[0]
        if all(product._replace(n=first.n) == first for product in products):
            return (first._replace(n=sum(product.n for product in products)),)
    return tuple(products)


def _family(flow: Flow, lead: Node, nodes: list[Node]) -> Family:
    family = flow.family(lead)
    if len(nodes) == 1:
        if joins_channels(flow, lead):
            return Family.CONCAT
        return Family.SPLIT if parts_channels(flow, lead) else family
    if family == Family.MATMUL and any(flow.family(node) == Family.SOFTMAX for node in nodes):
        return Family.ATTENTION
    if family == Family.REDUCE and any(node.op == "Sqrt" for node in nodes):
        return Family.NORM
    return family


def _along_channels(node: Node, tensor: Tensor, default_axis: int) -> bool:
    rank = len(tensor.shape)
    return rank >= 4 and bool(node.attrs.get("axis", default_axis) % rank == 1)


def joins_channels(flow: Flow, node: Node) -> bool:
    """A Concat of feature maps, which their producers can write straight into."""
    if node.op != "Concat" or not _along_channels(node, node.outputs[0], 1):
        return False
    producers = (flow.producer.get(source) for source in flow.sources(node))
    return any(producer and flow.family(producer) in _WRITE_IN_PLACE for producer in producers)


def parts_channels(flow: Flow, node: Node) -> bool:
    """A Split of a convolution's result, whose parts can be read where they lie."""
    if node.op != "Split" or not _along_channels(node, node.inputs[0], 0):
        return False
    producer = flow.producer.get(node.inputs[0])
    return producer is not None and flow.family(producer) in _WRITE_IN_PLACE and flow.exits.isdisjoint(node.outputs)


def _written_in_place(flow: Flow, access: Access) -> bool:
    """Only where nothing else reads it. The suite's images have a copy of every part that has a second reader."""
    producer = flow.producer.get(access.tensor)
    if producer is None or access.tensor in flow.exits or len(access.edges) > 1:
        return False
    return (
        len(flow.readers[access.tensor]) == 1
        and flow.family(producer) in _WRITE_IN_PLACE
        and not producer.has(Trait.CASTS)
    )
