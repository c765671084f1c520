import numpy as np
import pytest

import roofline
from tests.models import model, shapes, workload

PRODUCT = 4 * 8 * 8
BRANCHES = """y = If(c) <
    then_branch = t () => (float[4,8] p) { p = MatMul(x, w) },
    else_branch = e () => (float[4,8] q) { h = MatMul(x, w) q = MatMul(h, w) }>"""


def test_if_counts_its_dearer_branch():
    assert workload(model("(float[4,8] x, bool c) => (float y)", BRANCHES, w=(8, 8))).macs == 2 * PRODUCT


def test_if_with_a_known_condition_counts_the_branch_taken():
    assert workload(model("(float[4,8] x) => (float y)", BRANCHES, w=(8, 8), c=np.array(True))).macs == PRODUCT


def loop(limit, condition, going, signature="(float[4,8] x)", **weights):
    body = f"""y, all = Loop({limit}, {condition}, x) <body = b (int64 i, bool go, float[4,8] h)
        => (bool on, float[4,8] g, float[4,8] each) {{ g = MatMul(h, w) each = Relu(g) {going} }}>"""
    return model(f"{signature} => (float y, float all)", body, w=(8, 8), yes=np.array(True), **weights)


@pytest.mark.parametrize("trips", [0, 1, 5, 10**7])
def test_a_for_loop_counts_its_body_on_every_trip(trips):
    proto = loop("n", "yes", "on = Identity(go)", n=np.array(trips))
    result = roofline.analyze(proto, "t4", precision="fp32")
    assert result.model.macs == sum(layer.macs for layer in result.runs[0].layers) == trips * PRODUCT
    assert not trips or shapes(proto)["all"] == (trips, 4, 8)


def test_a_while_loop_on_a_counter_is_followed():
    counted = workload(loop("most", "yes", "on = Less(i, last)", most=np.array(2**63 - 1), last=np.array(6)))
    assert (counted.macs, counted.uncounted) == (7 * PRODUCT, [])


@pytest.mark.parametrize(
    "proto",
    [
        loop("n", "yes", "on = Identity(go)", "(float[4,8] x, int64 n)"),
        loop("n", "yes", "s = ReduceSum<keepdims=0>(g) on = Greater(s, z)", n=np.array(9), z=np.array(0, np.float32)),
    ],
    ids=["count from an input", "stops on its data"],
)
def test_an_unknown_trip_count_is_partial(proto):
    counted = workload(proto)
    assert counted.macs == PRODUCT
    assert [(item.node, item.op) for item in counted.uncounted] == [("y", "Loop")]


def test_a_loop_whose_state_grows_counts_each_trip_at_its_size():
    body = """y = Loop(n, yes, x) <body = b (int64 i, bool go, float[?,8] h) => (bool on, float[?,8] g)
        { p = MatMul(h, w) g = Concat<axis=0>(p, x) on = Identity(go) }>"""
    proto = model("(float[4,8] x) => (float y)", body, w=(8, 8), n=np.array(3), yes=np.array(True))
    assert (workload(proto).macs, shapes(proto)["y"]) == ((1 + 2 + 3) * PRODUCT, (16, 8))


def test_scan_counts_a_trip_for_each_slice():
    body = """last, y = Scan(h0, x) <num_scan_inputs = 1, body = b (float[4,8] h, float[4,8] row)
        => (float[4,8] g, float[4,8] out) { s = Add(h, row) g = MatMul(s, w) out = Identity(g) }>"""
    proto = model("(float[11,4,8] x) => (float last, float y)", body, w=(8, 8), h0=(4, 8))
    assert (workload(proto).macs, shapes(proto)["y"]) == (11 * PRODUCT, (11, 4, 8))


def test_local_functions_are_inlined():
    function = '<domain: "custom", opset_import: ["" : 17]> Dense (a, b) => (c) { p = MatMul(a, b) c = Relu(p) }'
    proto = model(
        "(float[4,8] x) => (float y)", "h = custom.Dense(x, w) y = custom.Dense(h, w)", extra=function, w=(8, 8)
    )
    assert workload(proto).macs == 2 * PRODUCT
