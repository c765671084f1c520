"""A graph with its shapes resolved."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from roofline.held import Held
from roofline.opspec import OpSpec, Trait, Use
from roofline.terms import BITS, DType

Array = NDArray[Any]
Shape = tuple[int, ...]  # a negative size is unknown
UNRANKED: Shape = (-2,)
# Stands for an unknown size in the value of a Shape node, so that the known sizes can still be picked out.
HOLE = np.iinfo(np.int64).min + 7

_SHORT_NAMES = {
    "FLOAT": "fp32",
    "FLOAT16": "fp16",
    "BFLOAT16": "bf16",
    "DOUBLE": "fp64",
    "FLOAT8E4M3FN": "fp8",
    "FLOAT4E2M1": "fp4",
}
_ONNX_CODES = {_SHORT_NAMES.get(name, name.lower()): code for name, code in TensorProto.DataType.items()}
DTYPE_CODES: dict[DType, int] = {dtype: _ONNX_CODES[dtype] for dtype in DType if dtype in _ONNX_CODES}
DTYPE_NAMES = {code: dtype for dtype, code in DTYPE_CODES.items()}


@functools.lru_cache(maxsize=4096)
def _elements(shape: Shape) -> int:
    return math.prod(shape) if min(shape, default=0) >= 0 else -1


@functools.lru_cache(maxsize=4096)
def size_in_bytes(elements: int, dtype: DType) -> int:
    return (elements * BITS[dtype] + 7) // 8


class Form(NamedTuple):
    """All that is known of a tensor before the model runs. Hashable, so that repeated blocks are inferred once."""

    dtype: DType = DType.UNDEFINED
    shape: Shape = UNRANKED
    data: bytes | None = None  # the values, of a small tensor only
    parts: tuple[Shape, ...] | None = None  # a sequence: its items' shapes, with `shape` their total size

    @classmethod
    def of(cls, value: Array) -> "Form":
        return cls(DTYPE_NAMES[helper.np_dtype_to_tensor_dtype(value.dtype)], value.shape, value.tobytes())

    @property
    def known(self) -> bool:
        return not self.shape or min(self.shape) >= 0

    @property
    def has_holes(self) -> bool:
        return self.dtype == DType.INT64 and (value := self.value) is not None and bool((value == HOLE).any())

    @property
    def value(self) -> Array | None:
        if self.data is None:
            return None
        return np.frombuffer(self.data, helper.tensor_dtype_to_np_dtype(DTYPE_CODES[self.dtype])).reshape(self.shape)


@dataclass(eq=False, slots=True)
class Tensor:
    name: str
    form: Form
    constant: bool = False  # the same on every run: weights, shapes, and what follows from them
    cause: str = ""  # the tensor whose unknown shape leaves this one unknown
    dtype: DType = field(init=False)
    shape: Shape = field(init=False)
    size: int = field(init=False)  # elements, or -1

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.form.dtype, self.form.shape
        self.size = _elements(self.shape)

    @property
    def value(self) -> Array | None:
        return self.form.value


ABSENT = Tensor("", Form(shape=(0,)), constant=True)  # an optional input or output that is left out


DATA_USES = (Use.DATA, Use.FACTOR, Use.BIAS, Use.INDEX)


@dataclass(eq=False, slots=True)
class Node:
    name: str  # unique in the model
    op: str
    domain: str
    spec: OpSpec
    attrs: dict[str, Any]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    bodies: tuple["Body", ...] = ()  # If: the branches that can run. Loop and Scan: the trips.
    problem: str = ""  # why the node cannot be counted

    def input(self, position: int) -> Tensor:
        return self.inputs[position] if position < len(self.inputs) else ABSENT

    def has(self, trait: Trait) -> bool:
        return trait in self.spec.traits

    def inputs_for(self, *uses: Use) -> list[tuple[int, Tensor]]:
        """With their positions."""
        use = self.spec.use
        return [(i, tensor) for i, tensor in enumerate(self.inputs) if tensor is not ABSENT and use(i) in uses]

    def data_inputs(self) -> list[tuple[int, Tensor]]:
        """Those that it computes with: not its scales, nor those that only set shapes."""
        return self.inputs_for(*DATA_USES)


@dataclass(frozen=True)
class Body:
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    trips: int = 1


@dataclass(frozen=True)
class Graph:
    name: str
    nodes: tuple[Node, ...]  # producers before consumers
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    batch: int | None
    notes: tuple[str, ...]  # what was assumed
    unvalued: tuple[str, ...]  # the shape tensors that were given no values
    batch_assumed: bool = False  # it is dynamic, and was not given
    held: Held = Held()
    scopes: Mapping[str, str] = field(default_factory=dict)  # what PyTorch recorded of each node's module, by name
