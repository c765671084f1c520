"""Fused attention operators: two batched products around a Softmax. A causal mask earns no discount."""

from roofline.ir import ABSENT, Form, Node, Tensor
from roofline.ops.normalization import SOFTMAX_FLOPS
from roofline.ops.registry import MICROSOFT, register
from roofline.ops.shaping import like, same_shape
from roofline.opspec import Product, Trait, Use, Work
from roofline.terms import Family

_QUERY_KEY_VALUE = (Use.FACTOR, Use.FACTOR, Use.FACTOR)


def _attend(node: Node, heads: int, keys: int, head_size: int, *projections: Product) -> Work:
    """`heads` counts those of the whole batch. The output tells the number of queries and the width of a value."""
    y = node.outputs[0]
    queries = y.shape[-2]
    value_size = y.size // max(heads * queries, 1)
    scores = Product(queries, keys, head_size, batch=heads)
    mix = Product(queries, value_size, keys, batch=heads)
    flops = (SOFTMAX_FLOPS + 1) * heads * queries * keys + sum(p.m * p.n for p in projections)
    return Work.of(Family.ATTENTION, *projections, scores, mix, vector_flops=flops)


def _cached(past: Tensor) -> int:
    return 0 if past is ABSENT else past.shape[-2]


@register("Attention", uses=_QUERY_KEY_VALUE, traits=[Trait.HEAVY])
def attention(node: Node) -> Work:
    query, key = node.inputs[0].shape, node.inputs[1].shape
    if len(query) == 4:
        batch, heads, _, head_size = query
    else:
        batch, heads = query[0], node.attrs["q_num_heads"]
        head_size = query[2] // heads
    if (lengths := node.input(6).value) is None:
        return _attend(node, batch * heads, key[-2] + _cached(node.input(4)), head_size)
    # The keys and values are whole caches, which are live only this far.
    live = min(int(lengths.max()), key[-2])
    reads = {position: node.inputs[position].size * live // key[-2] for position in (1, 2)}
    return _attend(node, batch * heads, live, head_size)._replace(reads=reads)


def _projected(node: Node) -> tuple[int, int, int]:
    """The number of keys, and the widths of a key and of a value over all heads."""
    length, cached = node.inputs[0].shape[1], _cached(node.input(4 if node.op == "Attention" else 8))
    keys = max(cached, length) if node.attrs.get("past_present_share_buffer") else cached + length
    _, key_width, value_width = node.attrs.get("qkv_hidden_sizes") or [node.inputs[1].shape[1] // 3] * 3
    return keys, key_width, value_width


def _projected_shapes(node: Node) -> list[Form]:
    (batch, length, _), heads = node.inputs[0].shape, node.attrs["num_heads"]
    keys, key_width, value_width = _projected(node)
    typed = node.inputs[0 if node.op == "Attention" else 2]
    return [like(typed, (batch, length, value_width)), like(typed, (2, batch, heads, keys, key_width // heads))]


@register("Attention", domain=MICROSOFT, shapes=_projected_shapes, uses=(Use.FACTOR, Use.FACTOR, Use.BIAS))
@register(
    "QAttention",
    domain=MICROSOFT,
    shapes=_projected_shapes,
    uses=(Use.FACTOR, Use.FACTOR, Use.BIAS),
    traits=[Trait.INTEGER],
)
def attention_with_projection(node: Node) -> Work:
    (batch, length, width), heads = node.inputs[0].shape, node.attrs["num_heads"]
    keys, key_width, _ = _projected(node)
    projection = Product(batch * length, node.inputs[1].shape[1], width)
    return _attend(node, batch * heads, keys, key_width // heads, projection)


def _multi_head(node: Node) -> tuple[int, int]:
    """The number of keys and the size of a head. With no key, the query holds all three."""
    query, key = node.inputs[0].shape, node.input(1)
    head_size = query[4] if len(query) == 5 else query[2] // node.attrs["num_heads"]
    keys = query[1] if key is ABSENT else key.shape[2 if len(key.shape) == 4 else 1]
    return keys + _cached(node.input(6)), head_size


def _multi_head_shapes(node: Node) -> list[tuple[int, ...]]:
    (batch, length, *_), value, heads = node.inputs[0].shape, node.input(2), node.attrs["num_heads"]
    keys, head_size = _multi_head(node)
    value_size = head_size if value is ABSENT else value.shape[-1] // (heads if len(value.shape) == 3 else 1)
    return [(batch, length, heads * value_size), (batch, heads, keys, head_size), (batch, heads, keys, value_size)]


@register("MultiHeadAttention", domain=MICROSOFT, shapes=_multi_head_shapes, uses=_QUERY_KEY_VALUE)
def multi_head_attention(node: Node) -> Work:
    return _attend(node, node.inputs[0].shape[0] * node.attrs["num_heads"], *_multi_head(node))


def _group_query_shapes(node: Node) -> list[tuple[int, ...]]:
    (batch, length, width), key = node.inputs[0].shape, node.input(1)
    heads, kv_heads = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    head_size = width // (heads + 2 * kv_heads if key is ABSENT else heads)  # with no key, the query holds all three
    present = (batch, kv_heads, max(_cached(node.input(3)), _live_keys(node)), head_size)
    return [(batch, length, heads * head_size), present, present]


def _live_keys(node: Node) -> int:
    """With the new ones. Where the lengths are not known before the run, every slot of the cache is taken as live."""
    lengths, total = node.input(5).value, node.input(6).value
    if total is not None:
        return int(total.item())
    if lengths is not None:
        return int(lengths.max()) + 1
    return _cached(node.input(3)) + node.inputs[0].shape[1]


@register(
    "GroupQueryAttention",
    domain=MICROSOFT,
    shapes=_group_query_shapes,
    uses=(*_QUERY_KEY_VALUE, Use.DATA, Use.DATA, Use.DATA, Use.DATA, Use.SETTING, Use.SETTING),  # then rotary tables
)
def group_query_attention(node: Node) -> Work:
    """It reads only what is live and in the window. A cache with room to spare is updated in place."""
    batch, length, width = node.outputs[0].shape
    heads, window = node.attrs["num_heads"], node.attrs.get("local_window_size", -1)
    live, slots = _live_keys(node), _cached(node.input(3))
    keys = min(live, window + length - 1) if window > 0 else live
    work = _attend(node, batch * heads, keys, width // heads)
    if live > slots:  # `present` is a longer copy
        return work
    a_token = batch * node.attrs["kv_num_heads"] * (width // heads)
    earlier, new = max(keys - length, 0) * a_token, length * a_token
    return work._replace(reads={3: earlier, 4: earlier}, writes={1: new, 2: new})


@register("LinearAttention", uses=_QUERY_KEY_VALUE)
def linear_attention(node: Node) -> Work:
    """For each token, a head adds key x value to its state and reads it with the query. A delta rule reads it twice."""
    batch, tokens, _ = node.inputs[0].shape
    key_size = node.inputs[1].shape[2] // node.attrs["kv_num_heads"]
    value_width, output_width = node.inputs[2].shape[2], node.outputs[0].shape[2]
    update_rule = node.attrs.get("update_rule", "gated_delta")
    update = Product(batch * tokens, value_width, key_size, batch=2 if "delta" in update_rule else 1)
    decay = batch * tokens * key_size * value_width if "gated" in update_rule else 0
    return Work.of(Family.MATMUL, update, Product(batch * tokens, output_width, key_size), vector_flops=decay)


def _rotary(node: Node, ids: Tensor, tables: tuple[int, int]) -> Work:
    """With position ids, only those rows of the sine and cosine tables are read."""
    rows = max(ids.size, node.inputs[0].shape[-2])
    reads = {} if ids is ABSENT else {position: rows * node.inputs[position].shape[-1] for position in tables}
    return Work(vector_flops=3 * node.outputs[0].size, family=Family.POINTWISE, reads=reads)


@register("RotaryEmbedding")
def rotary(node: Node) -> Work:
    return _rotary(node, node.input(3), (1, 2))


@register("RotaryEmbedding", domain=MICROSOFT, shapes=same_shape)
def microsoft_rotary(node: Node) -> Work:
    return _rotary(node, node.input(1), (2, 3))
