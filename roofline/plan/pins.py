"""The nodes that the user, or an accuracy check, holds at a precision."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, replace

from roofline.errors import RooflineError
from roofline.graph.modules import spellings
from roofline.held import Held
from roofline.layers.flow import Flow
from roofline.layers.kernel import Kernel
from roofline.terms import DType

_PINNABLE = (DType.INT8, DType.FP8, DType.FP16, DType.FP32)


@dataclass(frozen=True)
class Pins:
    int8: frozenset[str] = frozenset()
    fp8: frozenset[str] = frozenset()
    fp16: frozenset[str] = frozenset()
    fp32: frozenset[str] = frozenset()

    @property
    def quantized(self) -> frozenset[str]:
        return self.int8 | self.fp8

    def quantized_types(self) -> list[DType]:
        return [dtype for dtype, names in ((DType.INT8, self.int8), (DType.FP8, self.fp8)) if names]

    def of(self, kernel: Kernel) -> DType | None:
        """Where its nodes are pinned differently, the widest type."""
        for dtype, names in zip(_PINNABLE[::-1], (self.fp32, self.fp16, self.fp8, self.int8)):
            if kernel.has_any(names):
                return dtype
        return None

    def holding(self, held: Held, flow: Flow) -> "Pins":
        """With these nodes too, where they are not pinned already.

        A pin to INT8 frees only a product from FP32. Any other node has no such form, and would run in FP16.
        """
        products = self.quantized and self.quantized & {node.name for node, work in flow.work.items() if work.macs}
        fp32 = self.fp32 | (set(held.fp32) - self.fp16 - products)
        return replace(self, fp16=self.fp16 | (set(held.fp16) - self.quantized), fp32=fp32)


def match_pins(flow: Flow, patterns: Mapping[str, str]) -> Pins:
    """A pattern is a node's name, an operator, or a glob over names. Of several that match, the last wins."""
    chosen: dict[str, str] = {}
    for pattern, precision in patterns.items():
        if precision not in _PINNABLE:
            raise RooflineError(f"--pin {pattern}={precision}: a layer can be pinned to int8, fp8, fp16 or fp32.")
        names = [n.name for n in flow.work if pattern == n.op or _names(pattern, n.name, flow.workload.modules)]
        if not names:
            raise RooflineError(f"--pin {pattern}: no node has that name or operator. Use * to match part of a name.")
        chosen |= dict.fromkeys(names, precision)
    return Pins(*(frozenset(name for name in chosen if chosen[name] == dtype) for dtype in _PINNABLE))


def _names(pattern: str, name: str, modules: Mapping[str, str]) -> bool:
    """A node whose name leaves out its module also goes by its path."""
    names = [name, *spellings(name, modules[name])] if name in modules else [name]
    return any(pattern == each or fnmatch.fnmatchcase(each, pattern) for each in names)
