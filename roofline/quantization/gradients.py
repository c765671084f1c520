"""Back-propagation through an ONNX model: one pass shows how a small error anywhere would reach the outputs.

ONNX Runtime runs the model forwards. It also runs a copy of each node that is elementwise or only picks values: on a
nudged input, which gives its slope, or on the numbers of the input's places, which tells where each value came from.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from roofline.ir import Array
from roofline.ops.registry import spec_of
from roofline.opspec import Trait, Use
from roofline.quantization.derivatives import LINEAR, RULES, Step, of_like_size, summed_to
from roofline.quantization.runtime import Session
from roofline.quantization.samples import Sample
from roofline.rewrite.editable import Editable, has, name_of, operands, subgraphs
from roofline.rewrite.float_types import FP32
from roofline.rewrite.opset import require_opset

_ABSENT = np.empty(0, np.float32)
_NUDGE = (1 + 2.0**-10, 2.0**-13)  # a factor and a term

Seeder = Callable[[str, Array], Array]  # gives the gradient to start from, for an end's name and values


class Gradients(NamedTuple):
    step: Step
    of_inputs: dict[int, Array]  # by position, through this node alone


class Backward:
    def __init__(self, source: Editable, tensors: Collection[str]) -> None:
        """It goes back as far as the `tensors`."""
        self._model = model = source.copy()
        require_opset(model, 13)
        self._live = _downstream(model, tensors)
        self.ends = [name_of(value) for value in _ends(model) if value in self._live]
        self._nodes = [node for node in model.graph if not self._live.isdisjoint(_inputs(node))]
        self._nodes = [node for node in self._nodes if not self._live.isdisjoint(node.outputs)]
        self._aids: dict[tuple[ir.Value, int], ir.Value] = {}  # for a result and an input: its slopes, or its sources
        involved = {value: None for node in self._nodes for value in (*_inputs(node), *node.outputs) if value.name}
        self._stored = {value: value.const_value.numpy() for value in involved if value.const_value is not None}
        whole = {value for node in self._nodes for value in self._needed(node)}
        computed = [value for value in {**involved, **dict.fromkeys(_ends(model))} if value not in self._stored]
        self._whole = [v for v in computed if v in whole or v.name in tensors or v.name in self.ends]
        self._shapes = {value: self._add("Shape", value) for value in involved.keys() - self._stored - {*self._whole}}
        fetched = [*self._whole, *self._shapes.values(), *self._aids.values()]
        model.graph.outputs.extend([value for value in fetched if not value.is_graph_output()])
        self._fetched = fetched
        self._session = Session(model)

    def run(self, sample: Sample, seeder: Seeder) -> Iterator[Gradients]:
        """From the last node to the first."""
        values = dict(zip(self._fetched, self._session.run(sample, [name_of(value) for value in self._fetched])))
        values |= {value: np.broadcast_to(np.float32(0), values[shape]) for value, shape in self._shapes.items()}
        values |= self._stored
        pending = {value: seeder(name_of(value), values[value]) for value in self._whole if value.name in self.ends}
        for node in reversed(self._nodes):
            sources = [*node.inputs, *_captured(node)]
            inputs = [values.get(value, _ABSENT) if value else _ABSENT for value in sources]
            live = {i: value for i, value in enumerate(sources) if value in self._live and value and inputs[i].size}
            for result in node.outputs:
                if (gradient := pending.pop(result, None)) is None or not gradient.size:
                    continue
                step = Step(node, inputs, values[result], gradient)
                with np.errstate(all="ignore"):
                    found = {position: self._gradient(step, result, position, values) for position in live}
                for position, value in live.items():
                    pending[value] = pending[value] + found[position] if value in pending else found[position]
                yield Gradients(step, found)

    def _gradient(self, step: Step, result: ir.Value, position: int, values: Mapping[ir.Value, Array]) -> Array:
        node, x = step.node, step.inputs[position]
        if rule := None if node.domain else RULES.get(node.op_type):
            return rule(step, position)
        if has(node, Trait.RESHAPES):
            return step.gradient.reshape(x.shape)
        if (aid := self._aids.get((result, position))) is None:
            return of_like_size(step, position)
        if has(node, Trait.ELEMENTWISE):
            return summed_to(x.shape, step.gradient * np.nan_to_num(values[aid], posinf=0, neginf=0))
        sources = np.clip(np.nan_to_num(values[aid]), 0, x.size).astype(np.int64).ravel()  # 0 is none, as in padding
        return np.bincount(sources, step.gradient.ravel(), x.size + 1)[1:].astype(np.float32).reshape(x.shape)

    def _needed(self, node: ir.Node) -> list[ir.Value]:
        """The tensors whose values its gradients take, besides the aids that this adds to the graph."""
        inputs, live = _inputs(node), [position for position, value in operands(node) if value in self._live]
        if node.op_type in ("Relu", "Sigmoid", "Softmax", "LogSoftmax"):
            return list(node.outputs)
        if node.op_type in ("Mul", "MatMul"):
            return [inputs[1 - position] for position in live]
        if has(node, Trait.RESHAPES) or node.op_type in LINEAR:
            return [] if has(node, Trait.SUMS) or node.op_type == "Concat" else inputs[1:]
        if node.op_type not in RULES and has(node, Trait.ELEMENTWISE) and len(node.outputs) == 1:
            self._aids |= {(node.outputs[0], position): self._slopes(node, position) for position in live}
            return []
        if node.op_type not in RULES and has(node, Trait.PICKS) and live == [0]:
            copies = self._copy(node, 0, self._places(inputs[0]))
            self._aids |= {(result, 0): copy for result, copy in zip(node.outputs, copies)}
            return []
        return [*inputs, *node.outputs]

    def _slopes(self, node: ir.Node, position: int) -> ir.Value:
        x, (factor, term) = dict(operands(node))[position], (self._constant(np.float32(each)) for each in _NUDGE)
        nudged = self._add("Add", self._add("Mul", x, factor), term)
        rise = self._add("Sub", self._copy(node, position, nudged)[0], node.outputs[0])
        return self._add("Div", rise, self._add("Sub", nudged, x))

    def _places(self, value: ir.Value) -> ir.Value:
        """Numbered from 1."""
        one = self._constant(np.int64(1))
        numbers = self._add("Range", one, self._add("Add", self._add("Size", value), one), one)
        return self._add("Reshape", self._add("Cast", numbers, to=FP32), self._add("Shape", value))

    def _copy(self, node: ir.Node, position: int, value: ir.Value) -> list[ir.Value]:
        inputs = [value if index == position else each for index, each in enumerate(node.inputs)]
        results = [self._model.new_value(f"{each.name}/copy{position}", None) for each in node.outputs]
        self._model.graph.append(ir.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=results))
        return results

    def _add(self, op: str, *inputs: ir.Value, **attributes: ir.DataType) -> ir.Value:
        result = self._model.new_value(f"backward/{len(self._model.graph)}", None)
        self._model.graph.append(ir.node(op, inputs, attributes, outputs=[result], name=result.name))
        return result

    def _constant(self, number: np.generic) -> ir.Value:
        return self._model.add_constant(f"backward/constant{len(self._model.graph.initializers)}", np.array(number))


def _is_float(value: ir.Value) -> bool:
    return value.type == ir.TensorType(FP32)


def _captured(node: ir.Node) -> list[ir.Value]:
    """What its subgraphs read of the main graph."""
    inner = (each for graph in subgraphs(node) for each in graph.all_nodes())
    return list({value: None for each in inner for _, value in operands(each) if value.graph is node.graph})


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [*(value for _, value in operands(node)), *_captured(node)]


def _downstream(model: Editable, tensors: Collection[str]) -> set[ir.Value]:
    """The floats that are these tensors, or are computed from their values."""
    live = {value for value in model.graph.inputs if value.name in tensors}
    for node in model.graph:
        spec = spec_of(node.op_type, node.domain)
        data = [value for position, value in operands(node) if spec.use(position) not in (Use.SHAPE, Use.SETTING)]
        reached = not live.isdisjoint([*data, *_captured(node)])
        live.update(value for value in node.outputs if _is_float(value) and (reached or value.name in tensors))
    return live


def _ends(model: Editable) -> list[ir.Value]:
    """The float outputs. One of another type, such as an ArgMax's, is stood for by the last floats before it."""
    ends: dict[ir.Value, None] = {}
    pending, seen = list(model.graph.outputs), set()
    while pending:
        node = (value := pending.pop()).producer()
        if _is_float(value):
            ends[value] = None
        elif node is not None and node not in seen and not has(node, Trait.READS_SHAPE):
            seen.add(node)
            pending += _inputs(node)
    return list(ends)
