"""Changes the types of a model's inputs and outputs."""

from collections.abc import Mapping

import onnx_ir as ir

from roofline.ir import DTYPE_CODES
from roofline.rewrite.editable import Editable, name_of
from roofline.terms import DType


def with_interface(source: Editable, types: Mapping[str, DType]) -> Editable:
    """Each gets a Cast, which `set_floats` drops where the node beside it has that type anyway."""
    if not types:
        return source
    model = source.copy()
    graph = model.graph
    for value in graph.inputs:
        if name_of(value) in types:
            _retype_input(model, value, ir.DataType(DTYPE_CODES[types[name_of(value)]]))
    for value in dict.fromkeys(graph.outputs):
        if name_of(value) in types and not value.is_graph_input():
            dtype = ir.DataType(DTYPE_CODES[types[name_of(value)]])
            model.insert_before_output(graph, value, "Cast", dtype, to=dtype)
    return model


def _retype_input(model: Editable, value: ir.Value, dtype: ir.DataType) -> None:
    if uses := list(value.uses()):
        inner = model.new_value(f"{value.name}/inside", value.dtype)
        model.insert_before(model.graph[0], "Cast", [value], inner, to=value.dtype)
        for reader, position in uses:
            reader.replace_input_with(position, inner)
    value.type = ir.TensorType(dtype)
