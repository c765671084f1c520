"""What a count took for granted, where only the user can know better."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from roofline.ir import ABSENT, Node, Tensor
from roofline.result.analysis import ModelSummary
from roofline.work.count import Workload
from roofline.work.summary import summarize


def model_summary(workload: Workload) -> ModelSummary:
    summary = summarize(workload)
    return replace(summary, notes=(*summary.notes, *_full_caches(workload)))


def _full_caches(workload: Workload) -> Iterator[str]:
    assumed = [found for node in workload.work if (found := _cache_of_unknown_length(node))]
    if not assumed:
        return
    cache, lengths = max(assumed, key=lambda found: found[0].size)
    note = f"The live length of the KV cache is not known, so all its {cache.shape[-2]:,} slots count as full."
    if given := _inputs_behind(workload, lengths):
        options = " ".join(f"--value {shlex.quote(f'{tensor.name}:{_template(tensor)}')}" for tensor in given)
        note += f" If it has room to spare, give the length: {options}"
    yield note


def _cache_of_unknown_length(node: Node) -> tuple[Tensor, Tensor] | None:
    """An attention's cache of keys, and the input that would say how far it is live."""
    if node.op == "GroupQueryAttention" and node.input(5).value is None:
        cache, lengths = node.input(3), node.input(6)
    elif node.op == "Attention" and not node.domain:
        cache, lengths = node.input(1), node.input(6)
    else:
        return None
    unknown = lengths is not ABSENT and lengths.value is None and cache.size > 0
    return (cache, lengths) if unknown else None


def _inputs_behind(workload: Workload, tensor: Tensor) -> list[Tensor]:
    """The model's inputs that a tensor is computed from, if they are short enough to type."""
    behind = {tensor}
    for node in reversed(workload.graph.nodes):
        if not behind.isdisjoint(node.outputs):
            behind.update(source for source in node.inputs if not source.constant)
    inputs = [source for source in workload.graph.inputs if source in behind]
    return inputs if all(len(source.shape) <= 1 for source in inputs) else []


def _template(tensor: Tensor) -> str:
    return "N" if tensor.size == 1 else "N,N..."
