"""The types of a model's inputs and outputs, under `--io`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from roofline.errors import RooflineError
from roofline.ir import Node, Tensor
from roofline.layers.flow import Flow
from roofline.opspec import Trait, Use
from roofline.terms import FLOATS, DType

_RETYPED = (DType.FP32, DType.FP16, DType.BF16)


@dataclass(frozen=True)
class Interface:
    changed: dict[str, DType] = field(default_factory=dict)  # by the name of the input or output
    kept: tuple[str, ...] = ()  # those that were asked for in FP16, which would lose what FP32 holds

    def summary(self) -> str:
        dtype = next(iter(self.changed.values())).upper()
        return f"Inputs and outputs that --io makes {dtype}: {_listed(list(self.changed))}."

    def notes(self) -> list[str]:
        if not self.kept:
            return []
        return [f"Left in FP32, beside a node that is held in FP32 or as sizes or indices: {_listed(self.kept)}."]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def parse_io(io: str | None) -> DType | None:
    if io is not None and io.lower() not in (DType.FP32, DType.FP16):
        raise RooflineError(f"--io takes fp32 or fp16, not {io!r}.")
    return None if io is None else DType(io.lower())


def interface_for(flow: Flow, io: DType | None, fp32: Collection[str]) -> Interface:
    """`fp32` names the nodes that are held in FP32. No cast stands beside one, so FP16 there would only lose digits."""
    if io is None:
        return Interface()
    graph = flow.workload.graph
    others = [tensor for tensor in dict.fromkeys((*graph.inputs, *graph.outputs)) if tensor.dtype in _RETYPED]
    others = [tensor for tensor in others if tensor.dtype != io]
    kept = [tensor.name for tensor in others if tensor.dtype == DType.FP32 and _needs_fp32(flow, tensor, fp32)]
    return Interface({tensor.name: io for tensor in others if tensor.name not in kept}, tuple(kept))


def _needs_fp32(flow: Flow, tensor: Tensor, fp32: Collection[str]) -> bool:
    root = flow.root(tensor)
    if tensor.constant:  # sizes, and what follows from them
        return True
    if producer := flow.producer.get(root):
        return producer.name in fp32 or (producer.has(Trait.CASTS) and producer.inputs[0].dtype not in FLOATS)
    return any(reader.name in fp32 or _reads_exactly(flow, reader, root) for reader in flow.readers[root])


def _reads_exactly(flow: Flow, reader: Node, tensor: Tensor) -> bool:
    """As a size or an index."""
    if reader.has(Trait.CASTS) and reader.outputs[0].dtype not in FLOATS:
        return True
    return any(flow.root(source) is tensor for _, source in reader.inputs_for(Use.SHAPE))
