"""One model at one shape, in each precision that can be asked for."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from roofline.advice.hazards import fp16_hazards
from roofline.advice.plan import Pinned, candidates, choose_plan, match_pins
from roofline.errors import RooflineError
from roofline.graph.ir import Node
from roofline.layers.flow import Flow
from roofline.layers.fusion import fuse
from roofline.layers.kernel import CONTRACTIONS, Kernel
from roofline.layers.layer import Layer
from roofline.layers.placement import UNQUANTIZED, Placement, existing_placement
from roofline.layers.precision import Engine
from roofline.roof.hardware import Hardware
from roofline.work.count import Workload

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8", "int4", "as-is")


@dataclass(frozen=True)
class Variant:
    precision: str
    engine: Engine
    placement: Placement
    planned: bool = False  # the placement is ours, not the graph's

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return self.engine.layers(self.placement)


def parse_precisions(asked: str | Sequence[str]) -> list[str]:
    names = [name.strip().lower() for name in (asked.split(",") if isinstance(asked, str) else asked)]
    for name in names:
        if name not in PRECISIONS:
            raise RooflineError(f"{name!r} is not a precision. Choose from: {', '.join(PRECISIONS)}.")
    return list(dict.fromkeys(names))


class Variants:
    def __init__(self, workload: Workload, pin: Mapping[str, str] | Pinned | None = None) -> None:
        self.flow = Flow(workload)
        self.existing = existing_placement(self.flow)
        self.pinned = pin if isinstance(pin, Pinned) else match_pins(self.flow, pin or {})
        self._kernels: dict[tuple[object, ...], list[Kernel]] = {}
        self._variants: dict[tuple[str, Hardware | None], Variant] = {}
        self._plans: dict[tuple[str, Hardware], Variant] = {}

    @functools.cached_property
    def own_floats(self) -> set[str]:
        """The float types that the graph multiplies in."""
        nodes = [node for node in self.flow.nodes if self.flow.family(node) in CONTRACTIONS] or self.flow.nodes
        return {t.dtype for node in nodes for t in node.outputs} & {"fp32", "fp16", "bf16"}

    def default_precisions(self, hardware: Hardware) -> list[str]:
        own = self.own_floats | ({self.existing.precision} if self.existing.activations else set())
        packed = any(node.op in ("MatMulNBits", "MatMulBnb4") for node in self.flow.nodes)
        reduced = bool(own - {"fp32"}) or self.existing.quantizes or packed
        listed = [name for name in ("fp32", "fp16", "int8") if hardware.supports(name)]
        return listed + ["as-is"] * (reduced and all(map(hardware.supports, own)))

    def get(self, precision: str, hardware: Hardware) -> Variant:
        if precision != "as-is":
            hardware.require(precision)
        key = (precision, hardware if precision in ("int8", "fp8", "int4") else None)
        if key not in self._variants:
            self._variants[key] = self._variant(precision, hardware)
        return self._variants[key]

    def _variant(self, precision: str, hardware: Hardware) -> Variant:
        if precision == "as-is":
            return Variant(precision, self.engine(None, self.existing), self.existing)
        if precision in ("fp32", "fp16", "bf16"):
            placement = replace(UNQUANTIZED, fp32=self.pinned.fp32 if precision != "fp32" else frozenset())
            return Variant(precision, self.engine(precision, placement), placement)
        if self.existing.quantizes and self.existing.precision == precision:
            placement = replace(self.existing, fp32=self.pinned.fp32)
            return Variant(precision, self.engine(rest_precision(hardware), placement), placement)
        return self.planned(precision, hardware)

    def planned(self, precision: str, hardware: Hardware) -> Variant:
        """With our own placement, whatever Q/DQ nodes the graph has."""
        if (precision, hardware) not in self._plans:
            engine = self.engine(rest_precision(hardware), replace(UNQUANTIZED, fp32=self.pinned.fp32))
            placement = choose_plan(engine, hardware, precision, self.pinned)
            self._plans[precision, hardware] = Variant(precision, engine, placement, planned=True)
        return self._plans[precision, hardware]

    def why_unquantized(self, variant: Variant) -> str:
        name, rest = variant.precision.upper(), str(variant.engine.floats).upper()
        if self.pinned.quantized or variant.precision == "int4" or not candidates(variant.engine, variant.precision):
            return f"The plan has no {name} form of these layers, so they stay in {rest}."
        return f"{name} would not pay, so every layer stays in {rest}. To force it: --pin '*=int8'."

    def engine(self, floats: str | None, placement: Placement) -> Engine:
        attention = floats != "fp32" if floats else bool(self.own_floats - {"fp32"})
        key = (attention and self._has_softmax, placement.activations, placement.fp32)
        if key not in self._kernels:
            self._kernels[key] = fuse(self.flow, placement, attention=attention)
        return Engine(self.flow, self._kernels[key], floats)

    @functools.cached_property
    def _has_softmax(self) -> bool:
        return any(node.op == "Softmax" for node in self.flow.nodes)


def guarded(
    variants: Variants, guards: Mapping[str, list[Node]] | None = None, moved_back: Iterable[str] = ()
) -> Variants:
    """As it is built and shipped: with the nodes that FP16 would break held in FP32, unless the user pins them.

    With no `guards` from samples, they are those that the graph's structure shows.
    """
    pinned = variants.pinned
    guards = fp16_hazards(variants.flow) if guards is None else guards
    fp32 = {node.name for nodes in guards.values() for node in nodes} - pinned.fp16 - pinned.quantized
    fp16 = set(moved_back) - pinned.quantized
    return Variants(variants.flow.workload, replace(pinned, fp16=pinned.fp16 | fp16, fp32=pinned.fp32 | fp32))


def rest_precision(hardware: Hardware) -> str:
    """Of the layers that are not quantized."""
    return "fp16" if hardware.supports("fp16") else "fp32"
