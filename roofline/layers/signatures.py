"""Each kernel's precision, and the formats that it reads and writes, by TensorRT's rules for Q/DQ.

A library kernel, such as a convolution, has one float type and one quantized type. A generated kernel converts as it
reads and writes, so it takes any.
"""

from collections.abc import Hashable, Sequence

from roofline.ir import Tensor
from roofline.layers.flow import Flow
from roofline.layers.formats import Format, Layout, Signature, Wanted, quantized_format
from roofline.layers.kernel import CONTRACTIONS, CONVOLUTIONS, Access, Kernel, own_precision
from roofline.layers.placement import Placement
from roofline.opspec import Trait
from roofline.target.rules import KernelRules
from roofline.terms import BITS, DType, Family

_ON_FEATURE_MAPS = (*CONVOLUTIONS, Family.POOL, Family.RESIZE, Family.CONCAT, Family.SPLIT)


class Signatures:
    def __init__(self, flow: Flow, kernels: list[Kernel], floats: DType | None, rules: KernelRules) -> None:
        """With no `floats`, each tensor keeps the graph's own type."""
        self.flow, self.floats, self.rules = flow, floats, rules
        self.on_feature_maps = _on_feature_maps(kernels)
        self._signatures: dict[Hashable, Signature] = {}
        self._wanted: dict[Hashable, tuple[Format, ...]] = {}

    def situation(self, kernel: Kernel, placement: Placement) -> Hashable:
        """All that the rules here read of a kernel and a placement. They run once for each different one."""
        found: list[Hashable] = [kernel.likeness, kernel in self.on_feature_maps]
        if placement.activations or placement.weights:
            found += [_quantized_to(access, placement) for access in kernel.inputs]
            found += [_stored_as(access, placement) for access in kernel.weights]
        if placement.fp32:
            handed = [self.handed_as(access.tensor, placement) for access in (*kernel.inputs, *kernel.outputs)]
            found.append((kernel.has_any(placement.fp32), *handed))
        return tuple(found)

    def of(self, kernel: Kernel, placement: Placement, wanted: Sequence[Wanted]) -> Signature:
        """`wanted` says how the readers of each of its outputs want it."""
        key = self.situation(kernel, placement), *wanted
        if (signature := self._signatures.get(key)) is None:
            signature = self._signatures[key] = self._signature(kernel, placement, wanted)
        return signature

    def _signature(self, kernel: Kernel, placement: Placement, wanted: Sequence[Wanted]) -> Signature:
        library, wide = self._is_library(kernel), kernel.has_any(placement.fp32)
        multiplies_in = self.multiplies_in(kernel, placement)
        wants = self._wants(kernel, placement, multiplies_in)
        # A residual has the type of the result, so one float input or one float reader makes both float.
        throughout = _one_quantized_type(wants, wanted)
        quantized = multiplies_in if kernel.family in CONTRACTIONS else throughout
        if not quantized:
            throughout = None

        reads = []
        for access, want in zip(kernel.inputs, wants):
            takes_quantized = not library or throughout or (quantized and access.multiplied)
            reads.append(self.dtype(access.tensor, wide) if want.quantized and not takes_quantized else want.dtype)

        layout = Layout.BLOCKED if quantized and kernel.family in CONVOLUTIONS else Layout.PLAIN
        writes: list[tuple[Format, ...]] = []
        for access, formats in zip(kernel.outputs, wanted):
            if not library:
                writes.append(self._generated_writes(kernel, access.tensor, placement, formats))
            elif throughout:
                writes.append((quantized_format(throughout),))
            else:
                writes.append((Format(self.dtype(access.tensor, wide), layout),))

        weights = [self._weight_dtype(kernel, access, placement, wide) for access in kernel.weights]
        floats = DType.FP32 if wide else self.floats or own_precision(kernel)
        return Signature(quantized or floats, wants, tuple(reads), tuple(weights), tuple(writes))

    def wants(self, kernel: Kernel, placement: Placement) -> tuple[Format, ...]:
        """How each input must arrive. It does not depend on the kernel's readers."""
        key = self.situation(kernel, placement)
        if (wants := self._wanted.get(key)) is None:
            wants = self._wanted[key] = self._wants(kernel, placement, self.multiplies_in(kernel, placement))
        return wants

    def _wants(self, kernel: Kernel, placement: Placement, multiplies_in: DType | None) -> tuple[Format, ...]:
        layout = Layout.ANY if multiplies_in else Layout.PLAIN
        wants = []
        for access in kernel.inputs:
            tensor = access.tensor
            if dtype := _quantized_to(access, placement):
                wants.append(quantized_format(dtype))
            elif tensor not in self.flow.producer and kernel.lead.has(Trait.CASTS):  # the graph converts its input
                wants.append(Format(self.flow.bound_as(tensor), layout))
            elif self._is_library(kernel):
                wants.append(Format(self.dtype(tensor, kernel.has_any(placement.fp32)), layout))
            else:
                wants.append(Format(self.handed_as(tensor, placement), layout))
        return tuple(wants)

    def multiplies_in(self, kernel: Kernel, placement: Placement) -> DType | None:
        """The quantized type of a contraction whose factors all have one."""
        if not placement.activations or kernel.family not in CONTRACTIONS or not self.can_quantize(kernel):
            return None
        dtypes = {_quantized_to(access, placement) for access in kernel.inputs if access.multiplied}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        if dtype is None:
            return None
        stored = [_stored_as(access, placement) for access in kernel.weights if access.multiplied]
        return dtype if all(weight and BITS[weight] == BITS[dtype] for weight in stored) else None

    def can_quantize(self, kernel: Kernel) -> bool:
        if kernel.family == Family.DEPTHWISE:
            return all(product.taps <= self.rules.int8_depthwise_taps for product in kernel.products)
        return True

    def dtype(self, tensor: Tensor, wide: bool = False) -> DType:
        """A tensor's type where it is not quantized. `wide` is for a kernel that is held in FP32."""
        if not self.flow.is_real(tensor):
            return tensor.dtype
        if wide:
            return DType.FP32
        return self.floats or (tensor.dtype if BITS[tensor.dtype] > 8 else DType.FP32)

    def handed_as(self, tensor: Tensor, placement: Placement) -> DType:
        """Among kernels that take any type. Between nodes that are held in FP32, a tensor stays FP32."""
        if not placement.fp32:
            return self.dtype(tensor)
        ends = [*self.flow.readers[tensor], self.flow.producer.get(tensor)]
        return self.dtype(tensor, all(node is None or node.name in placement.fp32 for node in ends))

    def _is_library(self, kernel: Kernel) -> bool:
        return kernel in self.on_feature_maps or kernel.family in (Family.MATMUL, Family.RECURRENT)

    def _generated_writes(
        self, kernel: Kernel, tensor: Tensor, placement: Placement, wanted: Wanted
    ) -> tuple[Format, ...]:
        quantized = sorted(want for want in wanted if want.quantized)
        if quantized and len(quantized) == len(wanted):
            return tuple(quantized)
        converts_output = tensor in self.flow.exits and kernel.lead.has(Trait.CASTS) and not self.flow.readers[tensor]
        dtype = self.flow.bound_as(tensor) if converts_output else self.handed_as(tensor, placement)
        return (*quantized, Format(dtype))

    def _weight_dtype(self, kernel: Kernel, access: Access, placement: Placement, wide: bool) -> DType:
        if stored := _stored_as(access, placement):
            return stored
        if self.floats and kernel.lead.has(Trait.INTEGER):  # the float model that this one came from
            return self.floats
        return self.dtype(access.tensor, wide)


def _on_feature_maps(kernels: list[Kernel]) -> set[Kernel]:
    """The kernels of a CNN, and the pointwise and copy kernels among them."""
    found: set[Kernel] = set()
    maps: set[Tensor] = set()
    for kernel in kernels:
        among = (
            kernel.family in (Family.POINTWISE, Family.MOVE)
            and any(access.tensor in maps for access in kernel.inputs)
            and all(len(access.shape) >= 4 for access in kernel.outputs)
        )
        if among or kernel.family in _ON_FEATURE_MAPS:
            found.add(kernel)
            maps.update(access.tensor for access in kernel.outputs)
    return found


def _one_quantized_type(wants: tuple[Format, ...], wanted: Sequence[Wanted]) -> DType | None:
    """The type, if all a kernel's inputs and outputs are quantized alike."""
    if not wants or not wants[0].quantized:
        return None
    alike = all(want == wants[0] for want in wants) and all(formats == {wants[0]} for formats in wanted)
    return wants[0].dtype if alike else None


def _quantized_to(access: Access, placement: Placement) -> DType | None:
    for edge in access.edges:
        if edge in placement.activations:
            return placement.dtype_of(edge)
    return None


def _stored_as(access: Access, placement: Placement) -> DType | None:
    for edge in access.edges:
        if edge in placement.weights:
            return placement.weights[edge]
    return None
