"""A layer: what the GPU runs, at one precision. Predicted and measured layers are both of this type."""

from collections.abc import Hashable
from typing import NamedTuple

from roofline.ir import Node, size_in_bytes
from roofline.layers.kernel import Access, Kernel
from roofline.opspec import Product
from roofline.result.analysis import Operand
from roofline.terms import DType, Family, Kind, Role


class Layer(NamedTuple):
    name: str
    family: Family
    precision: DType
    operands: tuple[Operand, ...]  # their bytes, like the work below, are of one trip
    nodes: tuple[Node, ...] = ()
    macs: int = 0
    vector_flops: int = 0
    transcendentals: int = 0
    products: tuple[Product, ...] = ()
    trips: int = 1
    kind: Kind = Kind.KERNEL
    reason: str = ""
    on_feature_map: bool = True  # any other tensor has no channels to pad or interleave
    external: tuple[str, ...] = ()  # the operands that are the model's inputs
    activated: bool = False  # these two are as a Kernel's
    mask_rows: int = 0

    @property
    def bytes(self) -> int:
        return sum([operand.bytes for operand in self.operands])

    @property
    def likeness(self) -> Hashable:
        """All that its cost depends on, but for its neighbours. Repeated blocks share it."""
        operands = [(operand.role, operand.shape, operand.dtype, operand.bytes) for operand in self.operands]
        work = self.macs, self.vector_flops, self.transcendentals, self.products, self.trips
        tail = self.activated, self.mask_rows, bool(self.external)
        return self.family, self.kind, self.precision, self.on_feature_map, work, tail, *operands


def operand_of(access: Access, role: Role, dtype: DType) -> Operand:
    return Operand(access.tensor.name, role, access.shape, dtype, size_in_bytes(access.elements, dtype))


def kernel_layer(
    kernel: Kernel, precision: DType, operands: tuple[Operand, ...], views: tuple[Node, ...] = ()
) -> Layer:
    return Layer(
        kernel.lead.name,
        kernel.family,
        precision,
        operands,
        kernel.nodes + views,
        kernel.macs,
        kernel.vector_flops,
        kernel.transcendentals,
        kernel.products,
        kernel.trips,
        external=kernel.external,
        activated=kernel.activated,
        mask_rows=kernel.mask_rows,
    )


def conversion(
    source: Operand, elements: int, dtype: DType, reason: str, nodes: tuple[Node, ...] = (), on_feature_map: bool = True
) -> Layer:
    """A pass over a tensor that only changes its type or its layout."""
    operands = (
        Operand(source.name, Role.INPUT, source.shape, source.dtype, size_in_bytes(elements, source.dtype)),
        Operand(source.name, Role.OUTPUT, source.shape, dtype, size_in_bytes(elements, dtype)),
    )
    name = f"{source.name} to {dtype}" if dtype != source.dtype else f"{source.name} relayout"
    return Layer(
        name, Family.REFORMAT, dtype, operands, nodes, kind=Kind.OVERHEAD, reason=reason, on_feature_map=on_feature_map
    )
