import numpy as np
import pytest

import roofline
from benches.fusion import matched_time
from roofline.target.target import load_target
from roofline.trt.files import joined_rows, read_recording
from roofline.variants import Variants
from tests.models import (
    DATA,
    EFFICIENTNET,
    ENCODER,
    RESNET50,
    groups,
    ints,
    layers,
    model,
    random_cnn,
    small_cnn,
    workload,
)

MAP = "(float[8,32,28,28] x) => (float y)"
ROWS = "(float[8,64,256] x) => (float y)"
ONE = np.float32(1)


def test_a_convolution_takes_its_norm_residual_and_activation():
    body = "c = Conv(x, w) n = BatchNormalization(c, v, v, v, v) s = Add(n, x) y = Relu(s)"
    (layer,) = layers(model(MAP, body, w=(32, 32, 1, 1), v=(32,)))
    assert layer.nodes == ("c", "n", "s", "y")
    assert layer.bytes == (2 * 8 * 32 * 784 + 32 * 32 + 32) * 4


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("operands", ["a, b", "b, a"])
@pytest.mark.parametrize(
    ("a", "b", "taker"),  # channels, window and stride, and what TensorRT 8.6 made of each pair on an H100
    [
        ((64, 1, 1), (64, 1, 1), "first"),
        ((64, 1, 1), (128, 1, 1), "first"),
        ((64, 3, 1), (64, 3, 2), "first"),
        ((64, 1, 1), (32, 1, 2), "a"),
        ((128, 1, 1), (8, 3, 1), "a"),
        ((64, 3, 1), (256, 1, 1), "b"),
    ],
)
def test_which_of_two_convolutions_takes_their_sum(a, b, taker, operands, order):
    inputs, lines, weights = [], [], {}
    for name in order:
        channels, window, stride = {"a": a, "b": b}[name]
        inputs.append(f"float[2,{channels},{8 * stride},{8 * stride}] x{name}")
        lines.append(f"{name} = Conv<strides={[stride] * 2}, pads={[window // 2] * 4}>(x{name}, w{name})")
        weights[f"w{name}"] = (64, channels, window, window)
    proto = model(
        f"({', '.join(inputs)}) => (float y)", f"{' '.join(lines)} s = Add({operands}) y = Relu(s)", **weights
    )
    assert {order[0] if taker == "first" else taker, "s", "y"} in groups(proto)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_basic_blocks_shortcut_takes_the_sum_so_that_its_3x3_can_use_hoppers_kernels(precision):
    """As in ResNet-18's engines from TensorRT 8.6 and 10."""
    body = """
        a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, u) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, v)
        c = Conv<strides=[2,2]>(x, w) s = Add(b, c) t = Relu(s) y = Conv<pads=[1,1,1,1]>(t, v)
    """
    weights = {"u": (256, 128, 3, 3), "v": (256, 256, 3, 3), "w": (256, 128, 1, 1)}
    proto = model("(float[32,128,28,28] x) => (float y)", body, **weights)
    (run,) = roofline.analyze(proto, "h100", precision=precision, pin={"*": precision}).runs
    assert {layer.nodes for layer in run.layers if layer.precision == precision} >= {("b",), ("c", "s", "t")}


def test_a_tensor_that_others_read_ends_the_group():
    proto = model("(float[8,32,28,28] x) => (float y, float c)", "c = Conv(x, w) y = Relu(c)", w=(32, 32, 1, 1))
    assert groups(proto) == [{"c"}, {"y"}]
    assert (
        "also an output" in next(f for f in roofline.analyze(proto, "t4").advice.findings if f.topic == "fusion").reason
    )


def test_silu_joins_a_dense_convolution_but_not_a_depthwise_one():
    body = "c = Conv<group={}>(x, w) s = Sigmoid(c) y = Mul(c, s)"
    assert groups(model(MAP, body.format(1), w=(32, 32, 3, 3))) == [{"c", "s", "y"}]
    assert groups(model(MAP, body.format(32), w=(32, 1, 3, 3))) == [{"c"}, {"s", "y"}]


def test_a_product_takes_its_bias_and_a_written_out_gelu():
    body = "p = MatMul(x, w) b = Add(p, v) d = Div(b, k) e = Erf(d) a = Add(e, k) m = Mul(b, a) y = Mul(m, k)"
    assert groups(model(ROWS, body, w=(256, 64), v=(64,), k=ONE)) == [set("pbdeamy")]


def test_a_written_out_layer_norm_is_one_layer():
    body = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, k) v = ReduceMean<axes=[-1]>(p)
              e = Add(v, k) s = Sqrt(e) n = Div(d, s) y = Mul(n, g)"""
    (layer,) = layers(model(ROWS, body, k=ONE, g=(256,)))
    assert (layer.family, layer.bytes) == ("norm", (2 * 8 * 64 * 256 + 256 + 1) * 4)


@pytest.mark.parametrize(("head", "precision", "kernels"), [(64, "fp16", 1), (64, "fp32", 3), (20, "fp16", 3)])
def test_attention_fuses_below_fp32_for_usual_heads(head, precision, kernels):
    signature = (
        f"(float[2,4,128,{head}] q, float[2,4,{head},128] k, float[2,4,128,{head}] v, "
        "float[2,1,1,128] mask) => (float y)"
    )
    body = "s = MatMul(q, k) t = Mul(s, c) u = Add(t, mask) p = Softmax(u) y = MatMul(p, v)"
    assert len(groups(model(signature, body, c=ONE), precision)) == kernels


def test_a_concat_of_convolutions_is_written_in_place():
    body = "a = Conv(x, u) b = Conv<pads=[1,1,1,1]>(x, v) c = Concat<axis=1>(a, b{}) y = Conv(c, w)"
    weights = {"u": (8, 32, 1, 1), "v": (8, 32, 3, 3)}
    assert len(layers(model(MAP, body.format(""), w=(8, 16, 1, 1), **weights))) == 3
    copied = layers(model(MAP, body.format(", x"), w=(8, 48, 1, 1), **weights))[2]
    assert (copied.name, copied.bytes) == ("c", 2 * 8 * 32 * 784 * 4)


def test_no_fusion_shows_each_node():
    raw = layers(small_cnn(), "fp16", fusion=False)
    assert [layer.nodes for layer in raw] == [(n.name,) for n in small_cnn().graph.node if n.op_type != "Flatten"]
    assert raw[1].bytes == 2 * 64 * 32 * 32 * 2


def test_fp16_converts_only_at_the_models_edges():
    found = layers(small_cnn(), "fp16")
    assert [layer.name for layer in found if layer.kind == "overhead"] == ["x to fp16", "y to fp32"]
    assert found[0].bytes == 3 * 32 * 32 * (4 + 2)


def test_fp16_ignores_the_graphs_pairs():
    assert [(x.macs, x.bytes) for x in layers(DATA / "resnet50_qdq.onnx", "fp16")] == [
        (x.macs, x.bytes) for x in layers(RESNET50, "fp16")
    ]


@pytest.mark.parametrize("seed", range(30))
def test_every_node_is_in_one_layer_after_those_that_feed_it(seed):
    proto = random_cnn(seed, steps=10)
    result = roofline.analyze(proto, "t4", batch=8)
    for run in result.runs:
        nodes = [node for layer in run.layers for node in layer.nodes]
        assert len(nodes) == len(set(nodes))
        assert sum(layer.flops for layer in run.layers) == result.model.flops
        place = {node: index for index, layer in enumerate(run.layers) for node in layer.nodes}
        for node in (node for node in proto.graph.node if node.name in place):
            assert all(place.get(source, 0) <= place[node.name] for source in node.input)


def test_unbinding_q_k_and_v_costs_one_pass():
    body = "t = Transpose<perm=[1,0,2]>(x) a = Gather(t, i) b = Gather(t, j) y = MatMul(a, w) z = MatMul(b, w)"
    proto = model("(float[64,2,32] x) => (float y, float z)", body, i=ints(0), j=ints(1), w=(32, 32))
    assert groups(proto)[0] == {"t", "a", "b"}


@pytest.mark.parametrize(
    ("path", "engine", "least"),
    [
        # The rest is the choice of which of two convolutions takes their Add, which TensorRT makes by timing.
        (RESNET50, "resnet50-fp16-b32", 0.9),
        (DATA / "resnet50_qdq.onnx", "resnet50_qdq-int8-b32", 0.9),
        (DATA / "resnet50_residual_qdq.onnx", "resnet50_residual_qdq-int8-b32", 0.99),
        (DATA / "mobilenet_v2.onnx", "mobilenet_v2-fp16-b1", 0.99),
        (EFFICIENTNET, "efficientnet_b0-fp16-b32", 0.75),
        (RESNET50, "resnet50-fp16-b8-rtx", 0.85),
        (ENCODER, "encoder_base-fp16-b32-rtx", 0.75),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_groups_are_those_that_tensorrt_ran(path, engine, least, recorded):
    recording = read_recording(recorded(engine))
    variants, rows = Variants(workload(path, shapes=recording.input_shapes)), joined_rows(recording)
    predicted = variants.get(recording.precision, load_target("h100", recording.release)).layers
    matched, total, _ = matched_time(variants.flow, predicted, rows)
    assert matched / total >= least
    assert len(predicted) == pytest.approx(sum(row.ms > 0 for row in rows), rel=0.05)


def test_each_release_has_its_own_rules():
    body = """p = MatMul(x, w) b = Add(p, v) e = Erf(b) q = MatMul(e, w) c = Add(q, v)
        s = Add(c, x) y = LayerNormalization(s, v)"""
    proto = model(ROWS, body, w=(256, 256), v=(256,))
    assert groups(proto, tensorrt=8) == [set("pb"), set("e"), set("qc"), set("sy")]
    assert groups(proto, tensorrt=10) == [set("pbe"), set("qcs"), set("y")]
    assert groups(proto, tensorrt="rtx") == [set("pbe"), set("q"), set("csy")]


@pytest.mark.parametrize(
    ("channels", "filters", "window", "fused"), [(3, 64, 7, True), (1, 32, 7, True), (3, 64, 3, False)]
)
def test_an_int8_stem_takes_its_pool_by_its_window(channels, filters, window, fused):
    body = "c = Conv<strides=[2,2]>(x, w) p = MaxPool<kernel_shape=[3,3], strides=[2,2]>(c) y = Conv(p, v)"
    proto = model(
        f"(float[8,{channels},224,224] x) => (float y)",
        body,
        w=(filters, channels, window, window),
        v=(64, filters, 3, 3),
    )
    assert ({"c", "p"} in groups(proto, "int8", pin={"*": "int8"})) == fused


def test_a_tensor_is_converted_once_for_each_format_that_its_readers_want():
    body = "a = Conv(x, w) b = Conv<pads=[1,1,1,1]>(a, v) c = Conv<strides=[2,2]>(a, w) d = Conv(a, v)"
    proto = model("(float[8,32,28,28] x) => (float b, float c, float d)", body, w=(32, 32, 1, 1), v=(32, 32, 3, 3))
    found = layers(proto, "fp16", pin={"b": "fp32", "c": "fp32"})
    assert [layer.name for layer in found if layer.kind == "overhead"] == ["x to fp16", "a to fp32", "d to fp32"]


def test_at_most_eight_sibling_convolutions_merge():
    outputs = ", ".join(f"float y{i}" for i in range(20))
    body = " ".join(f"y{i} = Conv(x, w)" for i in range(20))
    proto = model(f"(float[1,64,32,32] x) => ({outputs})", body, w=(64, 64, 3, 3))
    assert list(map(len, groups(proto))) == [8, 8, 4]
