"""An ONNX model as plain Python objects: read once, then resolved for any number of input shapes."""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, inliner, numpy_helper

from roofline.errors import RooflineError
from roofline.files import PathLike
from roofline.graph.modules import SCOPES_KEY
from roofline.graph.reader import ExternalData, read_proto, text_of
from roofline.held import Held
from roofline.ir import DTYPE_NAMES, Form, Shape, Tensor, size_in_bytes
from roofline.ops.registry import spec_of
from roofline.opspec import OpSpec
from roofline.terms import DType

MAX_NODES = 2_000_000
# Values are kept only where they may decide a shape, a branch or a scale.
_KEPT_ELEMENTS = {
    DType.INT64: 1024,
    DType.INT32: 1024,
    DType.BOOL: 1024,
    DType.FP32: 64,
    DType.FP16: 64,
    DType.FP64: 64,
    DType.INT8: 1,
    DType.UINT8: 1,
}
_CONSTANT_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


@dataclass(eq=False, slots=True)
class Operation:
    """A node before its shapes are known."""

    name: str
    op: str
    domain: str
    spec: OpSpec
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]  # a tensor is a Form, a subgraph a Block
    same_as: str  # the name of the first node that computes the same function
    proto: onnx.NodeProto
    captures: tuple[str, ...] = ()  # tensors that its subgraphs read from outside


@dataclass(frozen=True, eq=False)
class Block:
    """The main graph or a subgraph."""

    operations: tuple[Operation, ...]  # sorted
    initializers: dict[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]
    proto: onnx.GraphProto


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    block: Block
    opsets: dict[str, int]
    held: Held
    scopes: dict[str, str]  # by the node's name
    inferred: dict[Any, tuple[Form, ...]] = field(default_factory=dict, repr=False)  # the shape rules' memo


ModelSource = PathLike | onnx.ModelProto | Model


def read_model(source: ModelSource) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        proto, name, folder = source, source.graph.name or "model", None
    else:
        proto, name, folder = read_proto(Path(source)), Path(source).name, Path(source).parent
    if not proto.HasField("graph") or not proto.opset_import:
        raise RooflineError(f"{name} is truncated, or is not an ONNX model: it has no graph or no opset.")
    if not proto.graph.output:
        raise RooflineError(f"{name} has no outputs, so it computes nothing.")
    if len(proto.graph.node) > MAX_NODES:
        raise RooflineError(f"{name} has {len(proto.graph.node):,} nodes; the limit is {MAX_NODES:,}.")
    proto = inline_functions(proto)
    parser = _Parser(folder)
    block = parser.block(proto.graph)
    if block.captures:
        raise RooflineError(f"{name} is damaged: it uses the tensor {block.captures[0]!r}, which nothing produces.")
    opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
    held = Held.from_metadata({text_of(entry.key): text_of(entry.value) for entry in proto.metadata_props})
    return Model(name, block, opsets, held, parser.scopes)


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    if not proto.functions:
        return proto
    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise RooflineError(f"The model's local functions cannot be inlined: {error}") from error


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Parser:
    def __init__(self, folder: Path | None) -> None:
        self.external = ExternalData(folder)
        self.scopes: dict[str, str] = {}
        self.uses: dict[str, int] = {}
        self.first_of: dict[Hashable, Operation] = {}  # of the nodes that compute one function

    def block(self, graph: onnx.GraphProto) -> Block:
        forms = {text_of(tensor.name): self._form(tensor) for tensor in graph.initializer}
        forms |= {text_of(sparse.values.name): _sparse_form(sparse) for sparse in graph.sparse_initializer}
        inputs = tuple(name for value in graph.input if (name := text_of(value.name)) not in forms)
        outputs = tuple(text_of(value.name) for value in graph.output)
        operations = [self._operation(node) for node in graph.node]
        defined = {"", *forms, *inputs, *(name for operation in operations for name in operation.outputs)}
        used = [name for operation in operations for name in operation.inputs + operation.captures]
        captures = tuple(dict.fromkeys(name for name in [*used, *outputs] if name not in defined))
        if not _is_in_order(operations):
            operations = list(_in_order(operations))
        initializers = {name: Tensor(name, form, constant=True) for name, form in forms.items()}
        return Block(tuple(operations), initializers, inputs, outputs, captures, graph)

    def _operation(self, node: onnx.NodeProto) -> Operation:
        inputs, outputs = tuple(map(text_of, node.input[:])), tuple(map(text_of, node.output[:]))
        # TensorRT calls a nameless node this too, so its profiles match.
        name = self._unique(text_of(node.name) or f"node_of_{outputs[0] if outputs else text_of(node.op_type)}")
        for entry in node.metadata_props or ():  # far quicker than to iterate an empty field
            if entry.key == SCOPES_KEY:
                self.scopes[name] = text_of(entry.value)
        attributes = node.attribute[:]
        # A large attribute is not worth comparing with others, so its node is like no other.
        settings = [name] if any(map(_is_large, attributes)) else map(AttributeProto.SerializeToString, attributes)
        key = (node.op_type, node.domain, *map(bool, outputs), *settings)
        if first := self.first_of.get(key):
            return Operation(name, first.op, first.domain, first.spec, inputs, outputs, first.attrs, first.name, node)
        op, domain = text_of(node.op_type), _domain(text_of(node.domain))
        attrs = self._attributes(op, attributes)
        captures = tuple(n for value in attrs.values() if isinstance(value, Block) for n in value.captures)
        operation = Operation(name, op, domain, spec_of(op, domain), inputs, outputs, attrs, name, node, captures)
        self.first_of[key] = operation
        return operation

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self.uses:
            self.uses[name] += 1
            unique = f"{name}#{self.uses[name]}"
        self.uses[unique] = 1
        return unique

    def _attributes(self, op: str, attributes: Sequence[AttributeProto]) -> dict[str, Any]:
        attrs = {item.name: self._attribute(item) for item in attributes if item.type in _ATTRIBUTE_TYPES}
        if op != "Constant":
            return attrs
        key, value = next(iter(attrs.items()), ("", None))
        if key in _CONSTANT_TYPES:
            value = self._form(numpy_helper.from_array(np.array(value, _CONSTANT_TYPES[key])))
        return {
            "value": value
            if isinstance(value, Form)
            else Form(DType.STRING, (len(value),) if isinstance(value, list) else ())
        }

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._form(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return _sparse_form(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self.block(attribute.g)
            case AttributeProto.STRING:
                return text_of(attribute.s)
        return helper.get_attribute_value(attribute)

    def _form(self, tensor: TensorProto) -> Form:
        form, length = _stored_form(tensor.data_type, tuple(tensor.dims[:]))
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self.external.read(tensor, length or 0)
        elif length is None:
            return form
        elif not (data := tensor.raw_data):
            try:
                return Form.of(numpy_helper.to_array(tensor))
            except ValueError:  # fewer values than its shape says
                return form
        return Form(form.dtype, form.shape, data) if len(data) == length else form


@functools.lru_cache(maxsize=1024)  # repeated blocks share their forms
def _stored_form(data_type: int, shape: Shape) -> tuple[Form, int | None]:
    """Without its values, and the bytes of those if they are kept."""
    form, size = Form(DTYPE_NAMES.get(data_type, DType.UNDEFINED), shape), math.prod(shape)
    kept = form.known and size <= _KEPT_ELEMENTS.get(form.dtype, -1)
    return form, size_in_bytes(size, form.dtype) if kept else None


_ATTRIBUTE_TYPES = frozenset(AttributeProto.AttributeType.values()) - {AttributeProto.UNDEFINED}


def _is_large(attribute: AttributeProto) -> bool:
    if attribute.type == AttributeProto.TENSOR:
        return math.prod(attribute.t.dims[:]) > 1024
    return attribute.type == AttributeProto.GRAPH


def _sparse_form(sparse: onnx.SparseTensorProto) -> Form:
    return Form(DTYPE_NAMES.get(sparse.values.data_type, DType.UNDEFINED), tuple(sparse.dims))


def _is_in_order(operations: list[Operation]) -> bool:
    """ONNX demands it, and nearly every file is."""
    written_later: set[str] = set()
    for operation in reversed(operations):
        written_later.update(filter(None, operation.outputs))
        if not written_later.isdisjoint(operation.inputs + operation.captures):
            return False
    return True


def _in_order(operations: list[Operation]) -> Iterator[Operation]:
    """Producers before consumers, and otherwise in the file's order."""
    producer = {name: index for index, operation in enumerate(operations) for name in operation.outputs if name}
    followers = defaultdict(list)
    waiting = []
    for index, operation in enumerate(operations):
        sources = [producer[name] for name in operation.inputs + operation.captures if name in producer]
        waiting.append(len(sources))
        for source in sources:
            followers[source].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        index = heapq.heappop(ready)
        yield operations[index]
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if any(waiting):
        stuck = next(operation for operation, count in zip(operations, waiting) if count)
        raise RooflineError(f"The graph has a cycle, at or before node {stuck.name!r}. An ONNX graph cannot have one.")
