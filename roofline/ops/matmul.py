"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from roofline.ir import ABSENT, Form, Node, Shape, Tensor
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import like
from roofline.opspec import ContradictionError, Product, Trait, Use, Work
from roofline.terms import Family

BIASED = (Use.FACTOR, Use.FACTOR, Use.BIAS)
_SCALED_FACTOR = (Use.FACTOR, Use.SETTING, Use.SETTING)  # with its scale and zero point
QLINEAR = (*_SCALED_FACTOR, *_SCALED_FACTOR, Use.SETTING, Use.SETTING)


def second_factor(node: Node) -> Tensor:
    """The weights, in a layer that has them."""
    return node.inputs[node.spec.uses.index(Use.FACTOR, 1)]


def fused_activation(node: Node) -> tuple[int, int]:
    """The FLOPs and the transcendentals of a product's own bias and activation."""
    size, activation = node.outputs[0].size, node.attrs.get("activation")
    steps = len(node.inputs_for(Use.BIAS)) + (activation is not None)
    return steps * size, size if activation in ("Sigmoid", "Tanh") else 0


def _check_gemm(node: Node) -> None:
    a, b = node.inputs[0].shape, node.inputs[1].shape
    depth = b[-1] if node.attrs.get("transB") else b[-2]
    if (a[-2] if node.attrs.get("transA") else a[-1]) != depth:
        raise ContradictionError(f"its second operand takes {depth} features")


def _product_shape(node: Node) -> Shape:
    a, b = node.inputs[0].shape, second_factor(node).shape
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        raise ValueError("transposed batches")
    rows = a[-1:] if node.attrs.get("transA") and len(a) > 1 else a[-2:-1]
    columns = b[-2:-1] if node.attrs.get("transB") else b[-1:]
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *rows, *(columns if len(b) > 1 else ()))


def _product_shapes(node: Node) -> list[Shape]:
    return [_product_shape(node)]


def _dequantized_product_shapes(node: Node) -> list[Form]:
    return [like(node.inputs[2], _product_shape(node))]


def _qgemm_shapes(node: Node) -> list[Form]:
    """With no zero point for its output, it gives floats."""
    zero = node.input(8)
    return [like(node.inputs[1] if zero is ABSENT else zero, _product_shape(node))]


@register("MatMul", uses=BIASED, traits=[Trait.HEAVY, Trait.INT8, Trait.WEIGHS])
@register("Gemm", check=_check_gemm, uses=BIASED, traits=[Trait.HEAVY, Trait.INT8, Trait.WEIGHS])
@register("MatMulInteger", uses=(Use.FACTOR, Use.FACTOR), rest=Use.SETTING, traits=[Trait.HEAVY, Trait.INTEGER])
@register("QLinearMatMul", uses=QLINEAR, traits=[Trait.HEAVY, Trait.INTEGER])
@register("FusedMatMul", "FusedGemm", domain=MICROSOFT, shapes=_product_shapes, uses=BIASED)
@register(
    "QGemm",
    domain=MICROSOFT,
    shapes=_qgemm_shapes,
    uses=(*_SCALED_FACTOR, *_SCALED_FACTOR, Use.BIAS),
    rest=Use.SETTING,
    traits=[Trait.INTEGER],
)
@register(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    shapes=_dequantized_product_shapes,
    uses=(Use.FACTOR, Use.FACTOR, Use.SETTING, Use.SETTING, Use.SETTING, Use.SETTING, Use.BIAS),
    traits=[Trait.INTEGER],
)
@register(
    "DynamicQuantizeMatMul",
    domain=MICROSOFT,
    shapes=_product_shapes,
    uses=(Use.FACTOR, *_SCALED_FACTOR, Use.BIAS),
    traits=[Trait.INTEGER, Trait.QUANTIZES],
)
def matmul(node: Node) -> Work:
    a, b, y = node.inputs[0].shape, second_factor(node).shape, node.outputs[0]
    depth = a[-2] if node.attrs.get("transA") and len(a) > 1 else a[-1]
    columns = y.shape[-1] if len(b) > 1 else 1
    # Rows that meet the same right-hand matrix make one product.
    count = math.prod(b[:-2])
    product = Product(y.size // max(columns * count, 1), columns, depth, batch=count)
    flops, transcendentals = fused_activation(node)
    return Work.of(Family.MATMUL, product, vector_flops=flops, transcendentals=transcendentals)


@register("GemmFastGelu", domain=MICROSOFT, shapes=_product_shapes, uses=BIASED)
def matmul_with_gelu(node: Node) -> Work:
    work, size = matmul(node), node.outputs[0].size
    return work._replace(vector_flops=work.vector_flops + 8 * size, transcendentals=2 * size)


def _packed_shapes(node: Node) -> list[Shape]:
    return [(*node.inputs[0].shape[:-1], node.attrs["N"])]


@register(
    "MatMulNBits",
    domain=MICROSOFT,
    shapes=_packed_shapes,
    uses=(Use.FACTOR, Use.FACTOR, Use.BLOCK_SCALES, Use.SETTING, Use.SETTING, Use.BIAS),
    traits=[Trait.PACKED],
)
@register(
    "MatMulBnb4",
    domain=MICROSOFT,
    shapes=_packed_shapes,
    uses=(Use.FACTOR, Use.FACTOR, Use.BLOCK_SCALES),
    traits=[Trait.PACKED],
)
def packed_matmul(node: Node) -> Work:
    columns, depth = node.attrs["N"], node.attrs["K"]
    flops, _ = fused_activation(node)
    return Work.of(Family.MATMUL, Product(node.inputs[0].size // depth, columns, depth), vector_flops=flops)


@register("GroupedMatMul", uses=(Use.FACTOR, Use.FACTOR, Use.INDEX, Use.BIAS))
def grouped_matmul(node: Node) -> Work:
    """A mixture of experts. Tokens are taken to spread over as many experts as they can, which reads most weights."""
    tokens, chosen, columns = node.outputs[0].shape
    depth, experts = node.inputs[0].shape[1], node.inputs[1].shape[0]
    flops, _ = fused_activation(node)
    reads = {1: min(tokens * chosen, experts) * depth * columns}
    return Work.of(Family.MATMUL, Product(tokens * chosen, columns, depth), vector_flops=flops, reads=reads)


def _einsum_labels(equation: str, shapes: Sequence[Shape]) -> tuple[list[dict[str, int]], list[str]]:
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


def _einsum_shapes(node: Node) -> list[list[int]]:
    """ONNX's rule does not broadcast."""
    operands, output = _einsum_labels(node.attrs["equation"], [tensor.shape for tensor in node.inputs])
    sizes: dict[str, int] = {}
    for operand in operands:
        for label, size in operand.items():
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ContradictionError(f"its operands disagree on the size of {label!r}")
    return [[sizes.get(label, 1) for label in output]]


@register("Einsum", shapes=_einsum_shapes, rest=Use.FACTOR, traits=[Trait.HEAVY])
def einsum(node: Node) -> Work:
    """Contracts the operands in pairs, left to right."""
    operands, output = _einsum_labels(node.attrs["equation"], [tensor.shape for tensor in node.inputs])
    products, flops = [], 0
    left = operands[0]
    for position, right in enumerate(operands[1:], 2):
        kept = set(output).union(*operands[position:])
        for one, other in ((left, right), (right, left)):
            if one.keys() - other.keys() - kept:  # a label that only this operand has is summed first
                flops += math.prod(one.values())
        sizes = {label: max(left.get(label, 1), right.get(label, 1)) for label in left | right}
        shared = left.keys() & right.keys()
        rows = math.prod(sizes[label] for label in (left.keys() - shared) & kept)
        columns = math.prod(sizes[label] for label in (right.keys() - shared) & kept)
        count = math.prod(sizes[label] for label in shared & kept)
        if summed := shared - kept:
            products.append(Product(rows, columns, math.prod(sizes[label] for label in summed), batch=count))
        else:  # an outer or elementwise product
            flops += rows * columns * count
        left = {label: size for label, size in sizes.items() if label in kept}
    if len(operands) == 1 and left.keys() - set(output):
        flops = math.prod(left.values())
    if products:
        return Work.of(Family.MATMUL, *products, vector_flops=flops)
    return Work(vector_flops=flops, family=Family.REDUCE if flops else Family.MOVE)
