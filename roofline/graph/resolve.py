"""Walks a model from its inputs, giving every tensor its shape."""

import difflib
import functools
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any

import onnx

from roofline.errors import RooflineError
from roofline.graph.control import CONTROL
from roofline.graph.inputs import (
    Inputs,
    Sizes,
    declared_inputs,
    declared_shape,
    evaluate,
    is_static,
    resolve_inputs,
    shape_tensors,
)
from roofline.graph.model import Block, Model, Operation
from roofline.graph.shapes import NoRuleError, infer
from roofline.ir import ABSENT, DTYPE_NAMES, UNRANKED, Body, Form, Graph, Node, Tensor
from roofline.opspec import ContradictionError, Trait
from roofline.terms import DType
from roofline.units import dims

Scope = MutableMapping[str, Tensor]


def resolve(model: Model, sizes: Sizes = Sizes()) -> Graph:  # noqa: B008 (frozen)
    inputs = resolve_inputs(model, sizes)
    walker = _Walker(model, inputs, {k: tuple(v) for k, v in sizes.shapes.items() if k not in model.block.inputs})
    body = walker.run({"": ABSENT}, model.block, inputs.tensors, "")
    if unused := sorted(walker.given.keys() - walker.used):
        raise _no_such_tensor(model, body, unused[0])
    if inputs.rebatched:
        _refuse_fixed_batch(model, body, inputs.batch)
    given = {tensor.name for tensor in inputs.tensors if tensor.constant}
    unvalued = tuple(name for name in shape_tensors(model) if name not in given)
    return Graph(
        model.name,
        body.nodes,
        inputs.tensors,
        body.outputs,
        inputs.batch,
        inputs.notes,
        unvalued,
        inputs.batch_assumed,
        model.held,
        model.scopes,
    )


def _no_such_tensor(model: Model, body: Body, name: str) -> RooflineError:
    names = [*model.block.inputs, *(tensor.name for node in body.nodes[:5000] for tensor in node.outputs)]
    near = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, names, 1))
    listed = ", ".join(model.block.inputs)
    return RooflineError(f"--shape {name}: the model has no such tensor. Its inputs are: {listed}.{near}")


class _Walker:
    def __init__(self, model: Model, inputs: Inputs, given: dict[str, tuple[int, ...]]) -> None:
        self.model, self.inputs, self.given = model, inputs, given
        self.used: set[str] = set()
        self.stored: dict[Block, dict[str, onnx.ValueInfoProto]] = {}

    def run(self, outer: Scope, block: Block, inputs: Sequence[Tensor], suffix: str) -> Body:
        local = {**block.initializers, **dict(zip(block.inputs, inputs))}
        scope: Scope = (
            outer | local if block is self.model.block and isinstance(outer, dict) else ChainMap(local, outer)
        )
        nodes = []
        for operation in block.operations:
            node = self._node(operation, scope, block, suffix)
            for tensor in node.outputs:
                scope[tensor.name] = tensor
            nodes.append(node)
        return Body(tuple(nodes), tuple(scope[name] for name in block.outputs))

    def _node(self, operation: Operation, scope: Scope, block: Block, suffix: str) -> Node:
        op = operation.op
        inputs = tuple([scope[name] for name in operation.inputs])
        traits = operation.spec.traits
        constant = Trait.READS_SHAPE in traits or (Trait.RANDOM not in traits and all(t.constant for t in inputs))
        bodies: tuple[Body, ...] = ()
        problem = ""
        if op in CONTROL and not operation.domain:
            try:
                control = CONTROL[op](operation, inputs, lambda b, given, s: self.run(scope, b, given, suffix + s))
            except (KeyError, IndexError, ValueError) as error:
                raise RooflineError(f"Node {operation.name!r} ({op}) does not fit its subgraph.") from error
            forms, bodies, problem = control.outputs, control.bodies, control.problem
            forms += (Form(),) * (len(operation.outputs) - len(forms))
            constant = constant and all(tensor.constant for body in bodies for tensor in body.outputs)
        else:
            try:
                forms = self._infer(operation, inputs)
            except NoRuleError as error:
                forms, problem, constant = self._stored_forms(operation, inputs, block), str(error), False
        outputs = tuple([self._tensor(name, form, inputs, constant) for name, form in zip(operation.outputs, forms)])
        return Node(
            operation.name + suffix,
            op,
            operation.domain,
            operation.spec,
            operation.attrs,
            inputs,
            outputs,
            bodies,
            problem,
        )

    def _infer(self, operation: Operation, inputs: tuple[Tensor, ...]) -> tuple[Form, ...]:
        key: tuple[Any, ...] = (operation.same_as, *[tensor.form for tensor in inputs])
        forms = self.model.inferred.get(key)
        if forms is None:
            try:
                forms = self.model.inferred[key] = infer(operation, inputs, self.model.opsets)
            except ContradictionError as error:
                shapes = ", ".join(dims(tensor.shape) for tensor in inputs if tensor is not ABSENT)
                fix = _FIXED_BATCH if self.inputs.rebatched else "Check the input shapes against the model."
                raise RooflineError(
                    f"Node {operation.name!r} ({operation.op}) cannot take {shapes}: {str(error).rstrip('.')}. {fix}"
                ) from error
        return forms

    def _tensor(self, name: str, form: Form, inputs: tuple[Tensor, ...], constant: bool) -> Tensor:
        if not name:
            return ABSENT
        if name in self.given:
            form = self._given_form(name, form, inputs)
        tensor = Tensor(name, form, constant)
        if tensor.size < 0 or (constant and inputs):
            tensor.cause = next((source.cause for source in inputs if source.cause), name if tensor.size < 0 else "")
        return tensor

    def _given_form(self, name: str, form: Form, inputs: tuple[Tensor, ...]) -> Form:
        self.used.add(name)
        shape = self.given[name]
        if form.shape != UNRANKED and not (
            len(shape) == len(form.shape) and all(a in (-1, b) for a, b in zip(form.shape, shape))
        ):
            raise RooflineError(f"Tensor {name!r} is {dims(form.shape)} in the model, so it cannot be {dims(shape)}.")
        dtype = inputs[0].dtype if form.dtype == DType.UNDEFINED and inputs else form.dtype
        return form._replace(dtype=dtype, shape=shape)

    def _stored_forms(self, operation: Operation, inputs: tuple[Tensor, ...], block: Block) -> tuple[Form, ...]:
        """For an operator with no rule, the shapes that the file states, unless they may be stale."""
        if block not in self.stored:
            graph = block.proto
            self.stored[block] = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
        stored = self.stored[block]

        def form(name: str) -> Form:
            if name not in stored:
                return Form()
            declared = declared_shape(stored[name])
            shape = UNRANKED if declared is None else tuple(evaluate(size, self.inputs.symbols) for size in declared)
            return Form(DTYPE_NAMES.get(stored[name].type.tensor_type.elem_type, DType.UNDEFINED), shape)

        stated = [(form(t.name), t.shape) for t in inputs if not t.constant and form(t.name).known]
        agrees = all(found.shape == shape for found, shape in stated) and not self.inputs.rebatched
        return tuple(
            form(name)
            # Plain numbers in a dynamic model are left over from the export's example input.
            if agrees and name in stored and (self._static or not is_static(declared_shape(stored[name])))
            else Form(form(name).dtype)
            for name in operation.outputs
        )

    @functools.cached_property
    def _static(self) -> bool:
        return all(map(is_static, declared_inputs(self.model).values()))


_FIXED_BATCH = "The graph holds its batch of 1 as a constant: export the model again with a dynamic batch."


def _refuse_fixed_batch(model: Model, body: Body, batch: int | None) -> None:
    """A Reshape to [1, -1, ...] takes any batch, but folds it into another axis and so changes the model."""
    declared = [declared_shape(value) or () for value in model.block.proto.output]
    lost = [t for t, shape in zip(body.outputs, declared) if t.size >= 0 and t.shape[:1] == (1,) and len(shape) != 1]
    if not lost:
        return
    for node in body.nodes:
        reshapes = node.op == "Reshape" and not node.inputs[0].constant
        if reshapes and (node.inputs[0].shape[:1], node.outputs[0].shape[:1]) == ((batch,), (1,)):
            raise RooflineError(f"Node {node.name!r} (Reshape) cannot take a batch of {batch}. {_FIXED_BATCH}")
