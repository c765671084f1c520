"""The module that each node belongs to, for exporters that leave it out of the node's name.

PyTorch's dynamo exporter calls a node `node_addmm_3`. A fresh export records its module in the node's metadata, and
where that was stripped, the names of its weights still tell it.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from roofline.ir import Node, Tensor
from roofline.paths import path_of

SCOPES_KEY = "pkg.torch.onnx.name_scopes"  # the only metadata that is read: the stack traces beside it hold paths
_INNERMOST_SCOPE = re.compile(r"'([\w.-]+)', '[^']*'\]$")  # the last entry is the node itself
_PARAMETER = re.compile(r"([\w.-]+)\.[A-Za-z_]\w*(?:/[^.]*)?")  # h.0.mlp.weight, and h.0.mlp.weight/dq
_Path = tuple[str, ...]


def modules_of(nodes: Sequence[Node], scopes: Mapping[str, str]) -> dict[str, str]:
    """By the node's name, as "transformer.h.0.attn". `scopes` has the metadata under SCOPES_KEY, by that name too.

    A node whose name is a path already is left out, and so is one that nothing places.
    """
    running = [node for node in nodes if node.outputs and not node.outputs[0].constant]
    pathless = [node for node in running if "/" not in node.name]
    if 2 * len(pathless) <= len(running):
        return {}
    weighted = _by_weights(nodes)
    modules = {}
    for node, guessed in zip(pathless, _filled([weighted.get(node) for node in pathless])):
        module = ".".join(guessed)
        # A convolution that took in its BatchNorm has the norm's scope, so its own weights know better.
        if node.name in scopes and node not in weighted:
            scope = _INNERMOST_SCOPE.search(scopes[node.name])
            module = scope[1] if scope else ""
        if module:
            modules[node.name] = module
    return modules


def spellings(name: str, module: str) -> Iterator[str]:
    """A node's path as a user may write it: as our reports do, with every level apart, or with PyTorch's dots."""
    yield path_of(name, module)
    yield f"/{module.replace('.', '/')}/{name}"
    yield f"{module}.{name}"


def _by_weights(nodes: Iterable[Node]) -> dict[Node, _Path]:
    """A weight that several nodes read, as a tied embedding, places only the first, or the last if it is a head's."""
    folded: dict[Tensor, Tensor] = {}  # a constant, and the stored one that it was made from
    products: dict[Tensor, Node] = {}
    owners: dict[Tensor, Node] = {}
    found: dict[Node, _Path] = {}
    for node in nodes:
        if not node.inputs or not node.outputs:
            continue
        if node.outputs[0].constant:
            folded[node.outputs[0]] = folded.get(node.inputs[0], node.inputs[0])
            continue
        weights = (folded.get(tensor, tensor) for tensor in node.inputs if tensor.constant)
        for weight in weights:
            parameter = _PARAMETER.fullmatch(weight.name)
            if parameter and weight in owners and parameter[1].endswith("head"):
                del found[owners.pop(weight)]
            if parameter and weight not in owners:
                owners[weight] = node
                found[node] = tuple(parameter[1].split("."))
                break
        if node.op == "MatMul" and node not in found:
            products[node.outputs[0]] = node
        elif node.op == "Add" and node in found:  # a Linear's weight loses its name to a transpose, but not its bias
            found |= {products[tensor]: found[node] for tensor in node.inputs if tensor in products}
    return found


def _filled(paths: Sequence[_Path | None]) -> Iterator[_Path]:
    """A node with no weights goes with those on both sides of it."""
    places = [place for place, path in enumerate(paths) if path]
    yield from itertools.repeat((), places[0] if places else len(paths))
    for start, end in zip(places, [*places[1:], len(paths)]):
        before, after = paths[start] or (), paths[end] if end < len(paths) else ()
        yield before
        yield from itertools.repeat(_between(before, after or ()), end - start - 1)


def _between(before: _Path, after: _Path) -> _Path:
    """The module that holds both. What ends a numbered block, such as its residual Add, stays in that block."""
    shared = next((level for level, (a, b) in enumerate(zip(before, after)) if a != b), min(len(before), len(after)))
    block = max((level + 1 for level, part in enumerate(before) if part.isdigit()), default=0)
    return before[: max(shared, block)]
