"""Where a graph is quantized: what the plan decides, and what the rewriter writes into the model."""

from dataclasses import dataclass

Edge = tuple[str, int]  # a node's unique name, and the position of one of its inputs


@dataclass(frozen=True)
class Placement:
    precision: str = "int8"  # of the Q/DQ pairs: int8 or fp8
    activations: frozenset[Edge] = frozenset()  # inputs read through a per-tensor pair
    weights: frozenset[Edge] = frozenset()  # constant inputs read through a per-channel pair
    fp32: frozenset[str] = frozenset()  # nodes that must not run in 16 bits
