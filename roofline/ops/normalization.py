"""Norms and Softmax."""

from roofline.ir import Form, Node
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import like, same_shape
from roofline.opspec import Trait, Use, Work, WorkRule
from roofline.terms import DType, Family

SOFTMAX_FLOPS = 5  # max, subtract, exp, sum, divide


def _norm(flops: int) -> WorkRule:
    """`flops` is for each input element."""
    return lambda node: Work(vector_flops=flops * node.inputs[0].size, family=Family.NORM)


def _layer_norm_shapes(node: Node) -> list[Form]:
    """ONNX Runtime writes these at any opset."""
    x = node.inputs[0]
    axis = node.attrs.get("axis", -1) % len(x.shape)
    statistics = Form(DType.FP32, x.shape[:axis] + (1,) * (len(x.shape) - axis))
    return [like(x), statistics, statistics]


def _skip_layer_norm_shapes(node: Node) -> list[Form]:
    return [*_layer_norm_shapes(node), like(node.inputs[0])]


_ANY_SIZE = [Trait.PARTIAL_SHAPES]
_AFFINE = [*_ANY_SIZE, Trait.ENDS_AFFINE]

register("LpNormalization")(_norm(3))
register("RMSNormalization", traits=[Trait.ENDS_AFFINE])(_norm(4))
register("SimplifiedLayerNormalization", shapes=_layer_norm_shapes, traits=_ANY_SIZE)(_norm(4))
register("MeanVarianceNormalization", shapes=same_shape, traits=_ANY_SIZE)(_norm(5))
register("LayerNormalization", shapes=_layer_norm_shapes, traits=_AFFINE)(_norm(7))
register("InstanceNormalization", shapes=same_shape, traits=[*_AFFINE, Trait.PER_CHANNEL])(_norm(7))
register("GroupNormalization", shapes=same_shape, traits=_ANY_SIZE)(_norm(7))
register("GroupNorm", domain=MICROSOFT, shapes=same_shape)(_norm(7))
register("SkipSimplifiedLayerNormalization", domain=MICROSOFT, shapes=_skip_layer_norm_shapes)(_norm(5))
register("SkipLayerNormalization", domain=MICROSOFT, shapes=_skip_layer_norm_shapes)(_norm(8))
register("SkipGroupNorm", domain=MICROSOFT, shapes=lambda node: 2 * same_shape(node))(_norm(8))


def _embed_layer_norm_shapes(node: Node) -> list[Form]:
    ids, table = node.inputs[0], node.inputs[2]
    output = like(table, (*ids.shape, table.shape[1]))
    return [output, Form(DType.INT32, ids.shape[:1]), output]


@register("EmbedLayerNormalization", domain=MICROSOFT, shapes=_embed_layer_norm_shapes, uses=(Use.INDEX, Use.INDEX))
def embed_layer_norm(node: Node) -> Work:
    """It reads a row of words and of segments for each token, and the positions once for the batch."""
    size, batch = node.outputs[0].size, max(node.inputs[0].shape[0], 1)
    return Work(vector_flops=9 * size, family=Family.NORM, reads={2: size, 3: size // batch, 4: size})


@register("LRN")
def local_response_norm(node: Node) -> Work:
    window = min(node.attrs["size"], node.inputs[0].shape[1])
    return Work(vector_flops=(2 * window + 3) * node.outputs[0].size)


@register("Softmax", traits=[Trait.GATES])
@register("LogSoftmax")
@register("QLinearSoftmax", domain=MICROSOFT, shapes=same_shape, traits=[Trait.INTEGER])
def softmax(node: Node) -> Work:
    return Work(vector_flops=SOFTMAX_FLOPS * node.inputs[0].size, family=Family.SOFTMAX)


@register("BiasSoftmax", domain=MICROSOFT, shapes=same_shape)
def bias_softmax(node: Node) -> Work:
    return Work(vector_flops=(SOFTMAX_FLOPS + 1) * node.inputs[0].size, family=Family.SOFTMAX)


@register("SoftmaxCrossEntropyLoss")
def cross_entropy(node: Node) -> Work:
    return Work(vector_flops=SOFTMAX_FLOPS * node.inputs[0].size)


@register("NegativeLogLikelihoodLoss", uses=(Use.DATA, Use.INDEX))
def log_likelihood(node: Node) -> Work:
    """It picks one score for each target, and negates and sums it. To ignore a class, it compares and selects too."""
    targets = node.inputs[1].size
    return Work(vector_flops=(4 if "ignore_index" in node.attrs else 2) * targets, reads={0: targets})
