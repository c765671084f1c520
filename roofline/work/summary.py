"""A model's totals, and how to complete them where they are partial."""

import shlex
from collections import Counter
from collections.abc import Iterator

from roofline.ir import UNRANKED, Tensor
from roofline.opspec import Trait
from roofline.result.analysis import ModelSummary
from roofline.terms import FLOATS, DType, Family
from roofline.units import dims
from roofline.work.count import Workload


def summarize(workload: Workload) -> ModelSummary:
    graph = workload.graph
    return ModelSummary(
        name=graph.name,
        macs=workload.macs,
        flops=workload.flops,
        parameters=_parameters(workload),
        complete=not workload.uncounted,
        uncounted=tuple(workload.uncounted),
        inputs={tensor.name: tensor.shape for tensor in graph.inputs},
        batch=graph.batch,
        modules=workload.modules,
        notes=(*graph.notes, *_how_to_complete(workload)),
    )


def _how_to_complete(workload: Workload) -> Iterator[str]:
    if not workload.uncounted:
        return
    if workload.graph.unvalued:
        options = [f"--value {shlex.quote(f'{name}:NxN...')}" for name in workload.graph.unvalued]
        yield f"To complete the total, give the values of the inputs that set shapes: {' '.join(options)}"
    elif tensors := _unknowable(workload):
        options = [f"--shape {shlex.quote(f'{tensor.name}:{_template(tensor)}')}" for tensor in tensors]
        yield f"To complete the total, give the shapes that only a run can tell: {' '.join(options)}"


def _unknowable(workload: Workload) -> list[Tensor]:
    """The tensors whose shapes no rule can give, even once the others are known. First, those that hold back most."""
    blocked: Counter[str] = Counter()
    unruled: set[Tensor] = set()
    for node, work in workload.work.items():
        if work.family == Family.UNCOUNTED:
            blocked.update({tensor.cause for tensor in (*node.inputs, *node.outputs) if tensor.size < 0})
            if node.problem or node.spec.work is None or node.has(Trait.SIZED_BY_VALUES):
                unruled.update(tensor for tensor in node.outputs if tensor.size < 0)
    tensors = [*workload.folded, *(tensor for node in workload.work for tensor in node.outputs)]
    found = [
        tensor for tensor in tensors if tensor in unruled or (tensor.cause == tensor.name and blocked[tensor.name])
    ]
    return sorted(found, key=lambda tensor: -blocked[tensor.name])


def _template(tensor: Tensor) -> str:
    return "NxN..." if tensor.shape == UNRANKED else dims(tensor.shape).replace("?", "N")


def _parameters(workload: Workload) -> int:
    """The stored values that the model computes with, each tensor once. Scales, shapes and indices are not."""
    # Several of these weights are packed into each stored byte.
    sizes = {n.inputs[1]: n.attrs["N"] * n.attrs["K"] for n in workload.work if n.has(Trait.PACKED)}
    seen = set(sizes)
    pending = [tensor for node in workload.work for _, tensor in node.data_inputs() if tensor.constant]
    while pending:
        tensor = pending.pop()
        if tensor in seen or tensor.dtype in (DType.INT64, DType.BOOL):
            continue
        seen.add(tensor)
        if producer := workload.folded.get(tensor):
            pending += [source for _, source in producer.data_inputs() if source.constant]
        elif tensor.size > 1 or (tensor.size == 1 and tensor.shape and tensor.dtype in FLOATS):
            sizes[tensor] = tensor.size
    return sum(sizes.values())
