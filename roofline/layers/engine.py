"""Kernels and a placement in, the engine's layers out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from roofline.ir import Node, Tensor
from roofline.layers.flow import Flow
from roofline.layers.formats import Format, Layout, Signature, Wanted, also, quantized_format
from roofline.layers.fusion.attention import parts_of_attention
from roofline.layers.fusion.stem import stem_pools
from roofline.layers.kernel import Kernel, describe, only_casts
from roofline.layers.layer import Layer, conversion, kernel_layer, operand_of
from roofline.layers.placement import Edge, Placement, combine
from roofline.layers.reformats import reformats
from roofline.layers.signatures import Signatures
from roofline.opspec import Trait
from roofline.target.tensorrt import Release
from roofline.terms import BITS, FLOATS, DType, Family, Kind, Role


class Engine:
    """Kernels in one float type (None for the graph's own), ready to be laid out under any placement."""

    def __init__(self, flow: Flow, kernels: list[Kernel], floats: DType | None, tensorrt: Release) -> None:
        self.flow, self.kernels, self.floats, self.tensorrt = flow, kernels, floats, tensorrt
        self.signatures = Signatures(flow, kernels, floats, tensorrt.kernels)
        self._built: dict[tuple[Signature, tuple[Node, ...]], dict[Kernel, Layer]] = defaultdict(dict)

    def layers(self, placement: Placement) -> list[Layer]:
        if self._loses_fp16(placement):
            return self._unattended.lay_out(replace(placement, fp32=placement.fp32 | self._attending))
        return self.lay_out(placement)

    def _loses_fp16(self, placement: Placement) -> bool:
        if self.tensorrt.kernels.quantized_regions_take_fp16 or not placement.activations or not self._attending:
            return False
        return any(self.signatures.multiplies_in(k, placement) for k in self.kernels if k.family == Family.MATMUL)

    @cached_property
    def _attending(self) -> frozenset[str]:
        return frozenset(node.name for k in self.kernels if k.family == Family.ATTENTION for node in k.nodes)

    @cached_property
    def _unattended(self) -> "Engine":
        """With each attention as its products and its Softmax."""
        kernels = []
        for kernel in self.kernels:
            if kernel.family == Family.ATTENTION:
                kernels += [describe(self.flow, part) for part in parts_of_attention(self.flow, kernel.nodes)]
            else:
                kernels.append(kernel)
        return Engine(self.flow, kernels, self.floats, self.tensorrt)

    def lay_out(self, placement: Placement) -> list[Layer]:
        placement = self.propagated(placement)
        wanted = self.wanted(placement)
        layers = []
        for tensor in self.flow.workload.graph.inputs:
            layers += self.layers_of_input(tensor, wanted[tensor])
        for kernel in self._with_stem_pools(placement, wanted):
            layers += self.layers_of_kernel(kernel, placement, [wanted[access.tensor] for access in kernel.outputs])
        return layers

    def layers_of_input(self, tensor: Tensor, wanted: Wanted) -> list[Layer]:
        layers = reformats(self.flow, tensor, "", (self._bound(tensor, Layout.PLAIN),), wanted)
        return [layer._replace(external=(tensor.name,)) for layer in layers]

    def _bound(self, tensor: Tensor, layout: Layout) -> Format:
        """Of an input or an output, which has this layout unless it is a 16-bit feature map."""
        dtype = self.flow.bound_as(tensor)
        is_linear = dtype in (DType.FP16, DType.BF16) and self.flow.is_laid_out_anew(tensor)
        return Format(dtype, Layout.LINEAR if is_linear else layout)

    def layers_of_kernel(self, kernel: Kernel, placement: Placement, wanted: Sequence[Wanted]) -> list[Layer]:
        return self.layers_as(kernel, self.signatures.of(kernel, placement, wanted), wanted)

    def layers_as(self, kernel: Kernel, signature: Signature, wanted: Sequence[Wanted]) -> list[Layer]:
        """One kernel, after any dequantizing of its inputs and before the reformats of its outputs."""
        before = [
            conversion(
                operand_of(access, Role.INPUT, want.dtype),
                access.tensor.size,
                dtype,
                f"{kernel.lead.name} reads it as {dtype.upper()}",
            )
            for access, want, dtype in zip(kernel.inputs, signature.wants, signature.reads)
            if dtype != want.dtype
        ]
        after = []
        for access, written, formats in zip(kernel.outputs, signature.writes, wanted):
            after += reformats(self.flow, access.tensor, kernel.lead.name, written, formats)
        # Placements differ in only some kernels, and the planner has tried most of those.
        elsewhere = tuple([node for reformat in after for node in reformat.nodes])
        built = self._built[signature, elsewhere]
        if (layer := built.get(kernel)) is None:
            layer = built[kernel] = self._layer(kernel, signature, elsewhere)
        layers = [*before, *after] if _does_nothing(kernel, layer) else [*before, layer, *after]
        return layers if kernel.trips == 1 else [each._replace(trips=kernel.trips) for each in layers]

    def _layer(self, kernel: Kernel, signature: Signature, elsewhere: tuple[Node, ...]) -> Layer:
        """With the views and Q/DQ nodes on its outputs, but for those that are `elsewhere`."""
        operands = [operand_of(access, Role.INPUT, dtype) for access, dtype in zip(kernel.inputs, signature.reads)]
        operands += [operand_of(access, Role.WEIGHT, dtype) for access, dtype in zip(kernel.weights, signature.weights)]
        views: list[Node] = []
        for access, written in zip(kernel.outputs, signature.writes):
            operands += [operand_of(access, Role.OUTPUT, given.dtype) for given in written]
            views += [node for node in self.flow.views.get(access.tensor, ()) if node not in elsewhere]
        layer = kernel_layer(kernel, signature.precision, tuple(operands), tuple(views))
        if kernel.family == Family.MOVE and kernel not in self.signatures.on_feature_maps:
            layer = layer._replace(on_feature_map=False)
        if only_casts(kernel) and signature.writes:
            result = signature.writes[-1][-1]
            if result.quantized or result.dtype in FLOATS:
                reason = "the graph casts it"
                return layer._replace(kind=Kind.OVERHEAD, family=Family.REFORMAT, precision=result.dtype, reason=reason)
        return layer

    def wanted(self, placement: Placement) -> dict[Tensor, Wanted]:
        """The formats in which each tensor's readers want it."""
        wanted = self.wanted_outside(placement)
        for kernel in self.kernels:
            for access, want in zip(kernel.inputs, self.signatures.wants(kernel, placement)):
                wanted[access.tensor] = also(wanted[access.tensor], want)
        return wanted

    def wanted_outside(self, placement: Placement) -> dict[Tensor, Wanted]:
        """By the graph's outputs, and by nodes that are in no kernel."""
        flow = self.flow
        wanted: dict[Tensor, Wanted] = defaultdict(frozenset)
        for output in flow.workload.graph.outputs:
            root = flow.root(output)
            if BITS[output.dtype] == 8 and flow.is_real(root):
                wanted[root] |= {quantized_format(placement.dtype)}
            elif root.dtype in FLOATS:
                wanted[root] |= {self._bound(root, Layout.ANY)}
            else:
                wanted[root] |= {Format(self.signatures.dtype(root), Layout.ANY)}
        for node in self._outside:
            for source in flow.sources(node):
                wanted[source] |= {Format(self.signatures.handed_as(source, placement))}
        return wanted

    @cached_property
    def _outside(self) -> list[Node]:
        return [node for node in self.flow.nodes if self.flow.family(node) in (Family.CONTROL, Family.UNCOUNTED)]

    def propagated(self, placement: Placement) -> Placement:
        """TensorRT moves a Q node up through the layers that only pick values, if all their readers have one."""
        if not placement.activations or not self._commuting:
            return placement
        wanted = self.wanted_outside(placement)
        moved: list[Placement] = []
        for kernel in reversed(self.kernels):
            wants = self.signatures.wants(kernel, placement)
            if kernel in self._commuting and len(formats := wanted[kernel.outputs[0].tensor]) == 1:
                (result,) = formats
                if result.quantized:
                    edges: list[Edge] = [edge for access in kernel.inputs for edge in access.edges]
                    moved.append(Placement(result.dtype, frozenset(edges)))
                    wants = (result,) * len(wants)
            for access, want in zip(kernel.inputs, wants):
                wanted[access.tensor] = also(wanted[access.tensor], want)
        return combine(placement.dtype, [placement, *moved], placement.fp32) if moved else placement

    @cached_property
    def _commuting(self) -> set[Kernel]:
        return set(filter(_commutes, self.kernels))

    @cached_property
    def _stem_pools(self) -> list[tuple[Kernel, Kernel, Kernel]]:
        rule = self.tensorrt.fusion.stem_pool
        return list(stem_pools(self.flow, self.kernels, rule)) if rule else []

    def _with_stem_pools(self, placement: Placement, wanted: Mapping[Tensor, Wanted]) -> list[Kernel]:
        kernels = self.kernels
        if not placement.activations:
            return kernels
        for conv, pool, fused in self._stem_pools:
            writes_int8 = wanted[fused.outputs[0].tensor] == {quantized_format(DType.INT8)}
            if writes_int8 and self.signatures.multiplies_in(conv, placement) == DType.INT8:
                kernels = [fused if kernel is conv else kernel for kernel in kernels if kernel is not pool]
        return kernels


def _commutes(kernel: Kernel) -> bool:
    """A Concat that has to copy is a generated kernel, and quantizes as it writes."""
    alone = len(kernel.nodes) == len(kernel.outputs) == 1
    return alone and kernel.lead.has(Trait.COMMUTES) and kernel.family in (Family.CONCAT, Family.POOL)


def _does_nothing(kernel: Kernel, layer: Layer) -> bool:
    """A Concat or Split in place, or a Cast to the type that the tensor already has in this run."""
    if layer.family in (Family.CONCAT, Family.SPLIT):
        return not layer.bytes
    casts = layer.family in (Family.POINTWISE, Family.REFORMAT) and not layer.vector_flops
    copies = casts and any(node.has(Trait.PICKS) for node in kernel.nodes)  # as the Concat of a KV cache after a Cast
    return casts and not copies and len({operand.dtype for operand in layer.operands}) == 1
