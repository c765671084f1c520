"""A matched row as a layer: the work from its nodes, the types and bytes from the engine where it tells them."""

import math
import re
from dataclasses import replace

from roofline.ir import Node, size_in_bytes
from roofline.layers.flow import Flow
from roofline.layers.kernel import CONTRACTIONS, Access, Kernel, describe
from roofline.layers.layer import Layer, conversion, kernel_layer
from roofline.result.analysis import Operand
from roofline.terms import FLOATS, DType, Family, Kind, Role
from roofline.trt.kernel_names import multiplied_type
from roofline.trt.match import Match
from roofline.trt.reasons import EXPLANATIONS, Reason
from roofline.trt.recording import EngineTensor, Row, dtype_named

_PRECISIONS = (DType.INT8, DType.FP8, DType.FP16, DType.BF16, DType.FP32)


def engine_operand(tensor: EngineTensor, role: Role, elements: int | None = None) -> Operand:
    size = max(tensor.size, 0) if elements is None else elements
    return Operand(tensor.name, role, tensor.shape, tensor.dtype, size_in_bytes(size, tensor.dtype))


def row_precision(row: Row) -> DType | None:
    """That of its first operand: an INT8 convolution can write FP16."""
    tensors = [*row.inputs, *row.outputs]
    if row.type == "kgen" and "mha" not in row.name:  # it converts as it reads; the bulk of its data decides
        tensors.sort(key=lambda tensor: (-tensor.size, tensor.dtype not in (DType.FP16, DType.BF16)))
    return next((tensor.dtype for tensor in tensors if tensor.dtype in _PRECISIONS), multiplied_type(row.tactic))


def stored_weights(row: Row) -> DType | None:
    weights = row.details.get("Weights") or row.details.get("ConvWeights")
    if weights and weights.get("Count"):
        return dtype_named(weights["Type"])
    return max(row.constants, key=lambda tensor: tensor.size).dtype if row.constants else None


def bare_layer(match: Match, fallback: DType) -> Layer:
    """A row with no work of its own: only the bytes that the engine lists."""
    row = match.row
    idle = row.type in ("NoOp", "Constant") or row.ms == 0
    operands = [
        *(engine_operand(t, Role.INPUT) for t in row.inputs),
        *(engine_operand(t, Role.OUTPUT) for t in row.outputs),
    ]
    return Layer(
        row.name,
        Family.REFORMAT if match.kind == Kind.OVERHEAD else Family.OTHER,
        next((t.dtype for t in row.outputs if t.dtype in _PRECISIONS), fallback),
        () if idle else tuple(operands),
        tuple(match.named),
        kind=match.kind,
        reason=_explained(match),
    )


def _explained(match: Match) -> str:
    row = match.row
    if match.reason is Reason.REFORMAT and row.inputs and row.outputs:
        source, result = row.inputs[0], row.outputs[0]
        if source.dtype != result.dtype:
            return f"converts {source.dtype.upper()} to {result.dtype.upper()}"
        return f"changes layout to: {result.layout}"
    return EXPLANATIONS[match.reason or Reason.COUNTED_ELSEWHERE]


def inferred_reformat(match: Match, flow: Flow, layers: dict[str, Layer], floats: DType) -> Layer:
    """With no layer file, a reformat's name still tells which tensor it copies. Its types are then a guess."""
    layer = bare_layer(match, floats)
    declared = {tensor.name: tensor.dtype for tensor in (*flow.workload.graph.inputs, *flow.workload.graph.outputs)}
    named = re.match(r"Reformatting CopyNode for (Input|Output) Tensor (\d+) to (.*)", layer.name, re.DOTALL)
    quantized = [node.inputs[0] for node in match.named if node.op == "QuantizeLinear"]
    if named and named[3] in layers:
        operands = [operand for operand in layers[named[3]].operands if operand.role == named[1].lower()]
        if int(named[2]) >= len(operands):
            return layer
        source, dtype = operands[int(named[2])], operands[int(named[2])].dtype
    elif quantized:
        source, dtype = Operand(quantized[0].name, Role.INPUT, quantized[0].shape, floats, 0), DType.INT8
    else:
        return layer
    source = replace(source, dtype=declared.get(source.name, source.dtype))
    return layer._replace(operands=conversion(source, math.prod(source.shape), dtype, "").operands)


def measured_layer(match: Match, flow: Flow, predicted: dict[Node, Layer], fallback: DType) -> Layer:
    """`predicted` stands in for what the files do not say."""
    row = match.row
    counted = [node for node in match.owned if flow.family(node) not in (Family.UNCOUNTED, Family.CONTROL)]
    if not counted:
        return bare_layer(replace(match, reason=Reason.UNCOUNTED) if match.owned else match, fallback)
    kernel = describe(flow, counted, in_place=False)
    guess = predicted.get(kernel.lead)
    precision = row_precision(row) or (guess.precision if guess else fallback)
    guessed = {(o.name, o.role): o.dtype for o in guess.operands} if guess and not row.inputs else {}
    weight_type = stored_weights(row) if kernel.family in CONTRACTIONS else None

    def operand(role: Role, access: Access, dtype: DType | None) -> Operand:
        tensor = access.tensor
        if (tensor.name, role) in guessed:
            dtype = guessed[tensor.name, role]
        elif tensor.dtype in FLOATS:
            dtype = dtype or precision
        else:
            dtype = tensor.dtype
        return Operand(tensor.name, role, access.shape, dtype, size_in_bytes(access.elements, dtype))

    floats = precision if precision in FLOATS else DType.FP16
    weights = [operand(Role.WEIGHT, a, weight_type if a.multiplied else floats) for a in kernel.weights]
    if row.inputs and row.outputs and all(tensor.size >= 0 for tensor in (*row.inputs, *row.outputs)):
        inputs, outputs = _engine_activations(row, kernel)
    else:
        inputs = [operand(Role.INPUT, access, None) for access in kernel.inputs]
        outputs = [
            operand(Role.OUTPUT, access, row.outputs[0].dtype if row.outputs else None) for access in kernel.outputs
        ]
    layer = kernel_layer(kernel, precision, (*inputs, *weights, *outputs))
    nodes = sorted({*match.owned, *(node for node in match.named if node in flow.order)}, key=flow.order.__getitem__)
    on_feature_map = kernel.family != Family.MOVE or bool(guess and guess.on_feature_map)
    return layer._replace(name=row.name, nodes=tuple(nodes), on_feature_map=on_feature_map)


def _engine_activations(row: Row, kernel: Kernel) -> tuple[list[Operand], list[Operand]]:
    touched = {access.tensor.size: access.elements for access in kernel.inputs}
    # Early 10.x lists a generated kernel's weights among its inputs.
    inputs = {(t.name, t.shape): t for t in row.inputs if not any(mark in t.name for mark in ("_dconst", "_constant"))}
    return (
        [engine_operand(tensor, Role.INPUT, touched.get(tensor.size)) for tensor in inputs.values()],
        [engine_operand(tensor, Role.OUTPUT) for tensor in row.outputs],
    )
