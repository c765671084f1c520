"""Shape rules for the operators that ONNX has none for: ONNX Runtime's, sequences, and a few of its own."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from roofline.graph.fold import HOLE
from roofline.graph.ir import DTYPE_NAMES, UNRANKED, Form, Shape
from roofline.graph.model import Operation

ShapeRule = Callable[[Operation, list[Form]], Sequence[Form]]  # an absent input has shape (0,)
SHAPE_RULES: dict[tuple[str, str], ShapeRule] = {}
MICROSOFT = "com.microsoft"


class ContradictionError(Exception):
    """The node cannot run on inputs of these shapes."""


def _rule(*ops: str, domain: str = MICROSOFT) -> Callable[[ShapeRule], ShapeRule]:
    def add(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update({(domain, op): rule for op in ops})
        return rule

    return add


def _like(form: Form, shape: Sequence[int] | None = None) -> Form:
    return Form(form.dtype, form.shape if shape is None else tuple(shape))


def _optional(inputs: list[Form], position: int) -> Form | None:
    return inputs[position] if position < len(inputs) and inputs[position].dtype != "undefined" else None


@_rule("GroupNormalization", "MeanVarianceNormalization", domain="")
@_rule("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasAdd", "BiasSoftmax", "RotaryEmbedding", "Trilu")
@_rule("GroupNorm", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
def _same_shape(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[0])]


@_rule("LayerNormalization", "SimplifiedLayerNormalization", domain="")  # ONNX Runtime writes them at any opset
def _layer_norm(node: Operation, inputs: list[Form]) -> list[Form]:
    shape = inputs[0].shape
    axis = node.attrs.get("axis", -1) % len(shape)
    statistics = Form("fp32", shape[:axis] + (1,) * (len(shape) - axis))
    return [_like(inputs[0]), statistics, statistics]


@_rule("Dropout", domain="")
def _dropout(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[0]), Form("bool", inputs[0].shape)]


@_rule("GreaterOrEqual", "LessOrEqual", domain="")
def _compare(node: Operation, inputs: list[Form]) -> list[Form]:
    a, b = inputs
    return [Form("bool", np.broadcast_shapes(a.shape, b.shape) if a.known and b.known else UNRANKED)]


@_rule("Range", domain="")  # runtimes also take vectors of one value, which ONNX's rule refuses
def _range(node: Operation, inputs: list[Form]) -> list[Form]:
    values = [value.item() for form in inputs if (value := form.value) is not None and value.item() != HOLE]
    if len(values) < 3:
        return [_like(inputs[0], (-1,))]
    start, limit, delta = values
    return [_like(inputs[0], (max(math.ceil((limit - start) / delta), 0),))]


@_rule("Upsample", domain="")
def _upsample(node: Operation, inputs: list[Form]) -> list[Form]:
    scales = inputs[1].value if len(inputs) > 1 else node.attrs["scales"]
    if scales is None or not inputs[0].known:
        return [_like(inputs[0], UNRANKED)]
    return [_like(inputs[0], scaled_shape(inputs[0].shape, scales, None))]


def scaled_shape(shape: Shape, scales: Iterable[float], axes: Sequence[int] | None) -> Shape:
    """In FP32, as runtimes compute it: 10 x 0.7 is 7 there, and 6 by ONNX's own rule."""
    sizes = list(shape)
    for axis, scale in zip(axes or range(len(shape)), scales):
        sizes[axis] = int(np.float32(sizes[axis]) * np.float32(scale))
    return tuple(sizes)


def einsum_labels(equation: str, shapes: Sequence[Shape]) -> tuple[list[dict[str, int]], list[str]]:
    """Each operand's size for each label, and the output's labels. An ellipsis's axes are numbered from its right."""

    def labels(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *map(str, range(hidden if dots else 0, 0, -1)), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    operands = [dict(zip(labels(term, n), shape, strict=True)) for term, n, shape in zip(terms, hidden, shapes)]
    implicit = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return operands, labels(right if arrow else implicit, max(hidden))


@_rule("Einsum", domain="")  # ONNX's rule does not broadcast
def _einsum(node: Operation, inputs: list[Form]) -> list[Form]:
    if not all(form.known for form in inputs):
        return [Form(inputs[0].dtype)]
    operands, output = einsum_labels(node.attrs["equation"], [form.shape for form in inputs])
    sizes: dict[str, int] = {}
    for label, size in (item for operand in operands for item in operand.items()):
        if size != 1 and sizes.setdefault(label, size) != size:
            raise ContradictionError(f"its operands disagree on the size of {label!r}")
    return [_like(inputs[0], [sizes.get(label, 1) for label in output])]


@_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_layer_norm(node: Operation, inputs: list[Form]) -> list[Form]:
    statistics = Form("fp32", (*inputs[0].shape[:-1], 1))
    return [_like(inputs[0]), statistics, statistics, _like(inputs[0])]


@_rule("SkipGroupNorm")
def _skip_group_norm(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[0])] * 2


@_rule("EmbedLayerNormalization")
def _embed_layer_norm(node: Operation, inputs: list[Form]) -> list[Form]:
    ids, table = inputs[0], inputs[2]
    output = _like(table, (*ids.shape, table.shape[1]))
    return [output, Form("int32", ids.shape[:1]), output]


@_rule("BiasSplitGelu")
def _split_gelu(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[0], (*inputs[0].shape[:-1], inputs[0].shape[-1] // 2))]


@_rule("Attention", "QAttention")
def _attention(node: Operation, inputs: list[Form]) -> list[Form]:
    batch, length, _ = inputs[0].shape
    heads = node.attrs["num_heads"]
    _, key_width, value_width = node.attrs.get("qkv_hidden_sizes") or [inputs[1].shape[1] // 3] * 3
    like = inputs[0] if node.op == "Attention" else inputs[2]
    past = _optional(inputs, 4 if node.op == "Attention" else 8)
    total = past.shape[3] + length * (not node.attrs.get("past_present_share_buffer")) if past else length
    return [_like(like, (batch, length, value_width)), _like(like, (2, batch, heads, total, key_width // heads))]


@_rule("MultiHeadAttention")
def _multi_head_attention(node: Operation, inputs: list[Form]) -> list[Form]:
    query, key, value, past = inputs[0], _optional(inputs, 1), _optional(inputs, 2), _optional(inputs, 6)
    batch, length = query.shape[:2]
    heads = node.attrs["num_heads"]
    head = query.shape[4] if len(query.shape) == 5 else query.shape[2] // heads
    value_head = head if value is None else value.shape[-1] // (heads if len(value.shape) == 3 else 1)
    total = (length if key is None else key.shape[2 if len(key.shape) == 4 else 1]) + (past.shape[2] if past else 0)
    present = [_like(query, (batch, heads, total, size)) for size in (head, value_head)]
    return [_like(query, (batch, length, heads * value_head)), *present]


@_rule("GroupQueryAttention")
def _group_query_attention(node: Operation, inputs: list[Form]) -> list[Form]:
    query, key, past = inputs[0], _optional(inputs, 1), _optional(inputs, 3)
    batch, length, width = query.shape
    heads, kv_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    head = width // (heads if key else heads + 2 * kv_heads)  # with no key, the query holds all three
    cached = past.shape[2] if past else 0
    stated = inputs[6].value if len(inputs) > 6 else None
    total = cached + (key.shape[1] if key else length) if stated is None else max(cached, stated.item())
    return [_like(query, (batch, length, heads * head)), *[_like(query, (batch, kv_heads, total, head))] * 2]


@_rule("MatMulNBits", "MatMulBnb4")
def _matmul_n_bits(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[0], (*inputs[0].shape[:-1], node.attrs["N"]))]


@_rule("FusedMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "GemmFastGelu")
def _fused_matmul(node: Operation, inputs: list[Form]) -> list[Form]:
    a, b = inputs[0].shape, inputs[1].shape
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        raise ValueError("transposed batches")
    rows = a[-1:] if node.attrs.get("transA") and len(a) > 1 else a[-2:-1]
    columns = () if len(b) == 1 else b[-2:-1] if node.attrs.get("transB") else b[-1:]
    like = inputs[2] if node.op == "MatMulIntegerToFloat" else inputs[0]
    return [_like(like, (*np.broadcast_shapes(a[:-2], b[:-2]), *rows, *columns))]


@_rule("QGemm", "FusedGemm")
def _gemm(node: Operation, inputs: list[Form]) -> list[Form]:
    a, b = inputs[0], inputs[3 if node.op == "QGemm" else 1]
    like = a if node.op == "FusedGemm" else _optional(inputs, 8) or inputs[1]
    return [_like(like, (a.shape[node.attrs.get("transA", 0)], b.shape[1 - node.attrs.get("transB", 0)]))]


def _windows(node: Operation, sizes: Shape, kernel: Sequence[int]) -> list[int]:
    rank = len(sizes)
    strides, dilations = node.attrs.get("strides", [1] * rank), node.attrs.get("dilations", [1] * rank)
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        return [-(-size // stride) for size, stride in zip(sizes, strides)]
    pads = node.attrs.get("pads", [0] * 2 * rank)
    rounded = math.ceil if node.attrs.get("ceil_mode") else math.floor
    spans = [sizes[i] + pads[i] + pads[rank + i] - dilations[i] * (kernel[i] - 1) - 1 for i in range(rank)]
    return [rounded(span / stride) + 1 for span, stride in zip(spans, strides)]


@_rule("FusedConv")
def _fused_conv(node: Operation, inputs: list[Form]) -> list[Form]:
    x, weight = inputs[0].shape, inputs[1].shape
    return [_like(inputs[0], (x[0], weight[0], *_windows(node, x[2:], weight[2:])))]


@_rule("QLinearGlobalAveragePool", "QLinearAveragePool")
def _quantized_pool(node: Operation, inputs: list[Form]) -> list[Form]:
    x, last = inputs[0].shape, node.attrs.get("channels_last")
    sizes = x[1:-1] if last else x[2:]
    pooled = _windows(node, sizes, node.attrs.get("kernel_shape", sizes))
    return [_like(inputs[0], (x[0], *pooled, x[-1]) if last else (*x[:2], *pooled))]


@_rule("QLinearAdd", "QLinearMul")
def _quantized_binary(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[0], np.broadcast_shapes(inputs[0].shape, inputs[3].shape))]


@_rule("QLinearConcat")
def _quantized_concat(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[2], _joined([form.shape for form in inputs[2::3]], node.attrs["axis"]))]


@_rule("QuantizeLinear")
def _quantize(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(_optional(inputs, 2) or Form("uint8"), inputs[0].shape)]


@_rule("DequantizeLinear")
def _dequantize(node: Operation, inputs: list[Form]) -> list[Form]:
    return [_like(inputs[1], inputs[0].shape)]


@_rule("GatherBlockQuantized")
def _gather_quantized(node: Operation, inputs: list[Form]) -> list[Form]:
    table, axis = list(inputs[0].shape), node.attrs.get("gather_axis", 0) % len(inputs[0].shape)
    if inputs[0].dtype == "uint8":  # several values to a byte
        table[-1] *= 8 // node.attrs.get("bits", 4)
    return [_like(inputs[2], (*table[:axis], *inputs[1].shape, *table[axis + 1 :]))]


def _joined(shapes: Sequence[Shape], axis: int) -> Shape:
    joined = list(shapes[0])
    joined[axis] = sum(shape[axis] for shape in shapes)
    return tuple(joined)


def _sequence(dtype: str, parts: Sequence[Shape]) -> list[Form]:
    if any(size < 0 for part in parts for size in part):
        return [Form(dtype)]
    return [Form(dtype, (sum(map(math.prod, parts)),), parts=tuple(parts))]


@_rule("SequenceEmpty", "SequenceConstruct", domain="")
def _new_sequence(node: Operation, inputs: list[Form]) -> list[Form]:
    dtype = inputs[0].dtype if inputs else DTYPE_NAMES[node.attrs.get("dtype", 1)]
    return _sequence(dtype, [form.shape for form in inputs])


@_rule("SplitToSequence", domain="")
def _split_to_sequence(node: Operation, inputs: list[Form]) -> list[Form]:
    data, given = inputs[0], _optional(inputs, 1)
    split = np.array(1) if given is None else given.value
    if split is None or not data.known:
        return [Form(data.dtype)]
    axis = node.attrs.get("axis", 0) % len(data.shape)
    length = data.shape[axis]
    sizes = split.tolist() if split.ndim else [min(int(split), length - i) for i in range(0, length, int(split))]
    keep = given is not None or node.attrs.get("keepdims", 1)
    return _sequence(data.dtype, [(*data.shape[:axis], *[size] * keep, *data.shape[axis + 1 :]) for size in sizes])


@_rule("SequenceInsert", "SequenceErase", "SequenceAt", "SequenceLength", "ConcatFromSequence", domain="")
def _use_sequence(node: Operation, inputs: list[Form]) -> list[Form]:
    dtype, known = inputs[0].dtype, inputs[0].parts
    if known is None:
        return [Form("int64", ()) if node.op == "SequenceLength" else Form(dtype)]
    parts = list(known)
    if node.op == "SequenceLength":
        return [Form.of(np.array(len(parts), np.int64))]
    if node.op == "ConcatFromSequence":
        axis = node.attrs["axis"]
        if node.attrs.get("new_axis"):
            axis %= len(parts[0]) + 1
            parts = [(*part[:axis], 1, *part[axis:]) for part in parts]
        return [Form(dtype, _joined(parts, axis))]
    given = _optional(inputs, 2 if node.op == "SequenceInsert" else 1)
    if given is not None and given.data is None and len(set(parts)) > 1:
        return [Form(dtype)]
    position = None if given is None or given.value is None else given.value.item()
    if node.op == "SequenceInsert":
        parts.insert(len(parts) if position is None else position, inputs[1].shape)
        return _sequence(inputs[1].dtype, parts)
    item = parts.pop(-1 if position is None else position)
    return [Form(dtype, item)] if node.op == "SequenceAt" else _sequence(dtype, parts)
