"""What the written graph looks like for each runtime, on the graphs that once broke one."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import roofline
from roofline.layers.placement import Placement
from roofline.rewrite.convert import in_fp32, rewrite
from roofline.rewrite.load import open_model
from roofline.rewrite.save import save_model
from roofline.target.tensorrt import TENSORRT_10, find_release
from tests.models import model, run, run_optimized, small_cnn, workload
from tests.rewrite.test_generated import error


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def types(editable):
    return {node.name: node.outputs[0].dtype for node in editable.nodes()}


def in_int8(proto, activations, weights, tensorrt=10):
    placement = Placement("int8", frozenset(activations), {(name, 1): "int8" for name in weights})
    return rewrite(open_model(proto), find_release(tensorrt), "fp16", placement, lambda edge: 5.0)


def default_error(proto, written, feeds, tmp_path):
    save_model(written, path := tmp_path / "out.onnx")
    return error(run(proto, feeds), run_optimized(path, feeds))


@pytest.mark.parametrize("tensorrt", [8, 10])
def test_a_bias_survives_a_default_session(tensorrt, tmp_path):
    weights = normal(16, 16, 1, 1) / 4
    weights[0] *= 1e-12  # a dead channel, as trained MobileNets have
    body = "c = Conv(x, w, b) r = Relu(c) y = Conv(r, w)"
    proto = model("(float[1,16,8,8] x) => (float[1,16,8,8] y)", body, w=weights, b=np.linspace(4, -1, 16, dtype="f"))
    placement = Placement("int8", frozenset({("c", 0), ("y", 0)}), {("c", 1): "int8", ("y", 1): "int8"})
    limits = {("c", 0): 0.5, ("y", 0): 5.0}
    written = rewrite(open_model(proto), find_release(tensorrt), "fp16", placement, limits.get)
    assert default_error(proto, written, {"x": normal(1, 16, 8, 8) / 8}, tmp_path) < 0.03


def test_only_layers_between_pairs_are_fp32_and_no_cast_touches_a_pair(tmp_path):
    body = """a = Conv(x, w) s = Sigmoid(a) m = Mul(a, s) k = Concat<axis=1>(m, x) p = GlobalAveragePool(k)
              f = Flatten(p) y = Gemm(f, v)"""
    proto = model("(float[1,16,8,8] x) => (float[1,32] y)", body, w=(16, 16, 1, 1), v=(32, 32))
    edges = [("a", 0), ("s", 0), ("m", 0), ("k", 0), ("k", 1), ("p", 0), ("y", 0)]
    written = in_int8(proto, edges, "ay")
    assert [types(written)[name] for name in "asmkpfy"] == [TensorProto.FLOAT] * 7
    assert not [node for node in written.nodes() if node.op_type == "Cast"]
    assert default_error(proto, written, {"x": normal(1, 16, 8, 8) + 1}, tmp_path) < 0.05


def test_a_residual_keeps_the_type_of_its_convolution():
    written = in_int8(small_cnn(), [("c1", 0), ("c2", 0), ("sum", 1), ("pool", 0)], ["c1", "c2"])
    assert [types(written)[name] for name in ("c1", "c2", "sum")] == [TensorProto.FLOAT, *[TensorProto.FLOAT16] * 2]
    assert not any(node.op_type == "Cast" for value in written.graph.node("sum").inputs for node in [value.producer()])


def test_a_transposed_sequence_does_not_crash_a_default_session(tmp_path):
    proto = model(
        "(float[time,n,8] x) => (float[n,time,8] y)", "t = Transpose<perm=[1,0,2]>(x) y = MatMul(t, w)", w=(8, 8)
    )
    roofline.quantize(proto, tmp_path / "out.onnx", precision="fp16", dims={"time": 3, "n": 2})
    code = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out.onnx"]).returncode == 0


def test_a_model_that_fails_in_a_default_session_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("roofline.rewrite.convert.find_islands", lambda model: set())
    monkeypatch.setattr("roofline.rewrite.convert.apply_workarounds", lambda model: None)
    body = "c = Conv(x, w, b) r = Relu(c) y = Conv(r, w)"
    proto = model("(float[n,16,8,8] x) => (float[n,16,8,8] y)", body, w=(16, 16, 1, 1), b=normal(16) * 9)
    options = {"samples": normal(40, 16, 8, 8) / 8, "hw": "t4", "pin": {"*": "int8"}, "tolerance": 0.1}
    with pytest.raises(roofline.RooflineError, match="default ONNX Runtime session"):
        roofline.quantize(proto, tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_an_old_softmax_that_a_branch_reads(tmp_path):
    body = """c = Conv(x, w) p = Softmax<axis=1>(c)
              y = If(yes) <then_branch = a () => (float[1,8,4,4] t) { t = Neg(p) },
                           else_branch = b () => (float[1,8,4,4] e) { e = Identity(p) }>"""
    proto = model("(float[1,8,4,4] x, bool yes) => (float[1,8,4,4] y)", body, 12, w=(8, 8, 1, 1))
    feeds = {"x": normal(1, 8, 4, 4), "yes": np.array(True)}
    assert default_error(proto, in_int8(proto, [("c", 0)], "c"), feeds, tmp_path) < 0.03


def test_nodes_that_a_new_opset_replaces_keep_their_names_and_guards():
    body = "c = Conv(x, w) u = Upsample(c, scales) m = Mul(u, u) y = Softmax<axis=1>(m)"
    proto = model("(float[1,8,4,4] x) => (float[1,8,8,8] y)", body, 9, w=(8, 8, 1, 1), scales=np.float32([1, 1, 2, 2]))
    placement = Placement("int8", frozenset({("c", 0), ("u", 0)}), {("c", 1): "int8"}, frozenset("my"))
    written = rewrite(open_model(proto), TENSORRT_10, "fp16", placement)
    assert written.graph.node("u").inputs[0].producer().op_type == "DequantizeLinear"
    after = written.nodes()[written.nodes().index(written.graph.node("m")) :]
    assert {node.outputs[0].dtype for node in after} == {TensorProto.FLOAT, TensorProto.INT64}


MISPARSED = {  # the node, and the releases in which it must stay FP32
    "GRU<hidden_size=8>(x, w3, w3, , , h)": ["10.3"],
    "LSTM<hidden_size=8>(x, w4, w4, , , h, h)": [],
    "LSTM<hidden_size=8>(x, w4, w4)": ["10.3", "10.4"],
    "LSTM<hidden_size=8>(x, w4, w4, , lengths, h, h)": ["10.3", "10.4", "11", "rtx"],
    "MeanVarianceNormalization<axes=[2]>(x)": ["10.3", "10.4", "11", "rtx"],
    "Gemm<alpha=0.5>(flat, w)": ["10.3", "10.4"],
    "Gemm(flat, w)": [],
}


@pytest.mark.parametrize("node", MISPARSED)
@pytest.mark.parametrize("tensorrt", ["10.3", "10.4", "11", "rtx"])
def test_what_the_parser_misreads_stays_fp32_and_is_reported(node, tensorrt, tmp_path):
    weights = {"w3": (1, 24, 8), "w4": (1, 32, 8), "h": (1, 1, 8), "w": (8, 8), "lengths": np.int32([2])}
    proto = model("(float[3,1,8] x) => (float y)", f"flat = Flatten(x) y = {node}", **weights)
    result = roofline.quantize(proto, tmp_path / "out.onnx", precision="fp16", tensorrt=tensorrt)
    held = tensorrt in MISPARSED[node]
    assert types(open_model(tmp_path / "out.onnx"))["y"] == (TensorProto.FLOAT if held else TensorProto.FLOAT16)
    assert [guard.nodes for guard in result.guards] == ([("y",)] if held else [])


@pytest.mark.parametrize("floats", ["fp16", "bf16"])
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("tensorrt", [8, 10, 11])
def test_the_opset_stays_within_what_the_release_documents(tensorrt, weights, floats):
    proto = model("(float[2,128] x) => (float[2,8] y)", "y = MatMul(x, w)", 11, w=(128, 8))
    written = rewrite(open_model(proto), find_release(tensorrt), floats, Placement(weights={("y", 1): weights}))
    assert written.opset <= {8: 17, 10: 20, 11: 24}[tensorrt]


def test_modelopts_pairs_come_out_or_stay_beside_their_layer():
    body = "q = trt.TRT_FP8QuantizeLinear(r, s) d = trt.TRT_FP8DequantizeLinear(q, s) y = MatMul(d, w)"
    proto = model("(float[2,8] x) => (float[2,8] y)", f"r = Relu(x) {body}", s=np.float32(0.1), w=(8, 8))
    proto.opset_import.add(domain="trt", version=1)
    source = open_model(proto, workload(proto).graph)
    assert [node.op_type for node in in_fp32(source).nodes()] == ["Relu", "MatMul"]
    kept = rewrite(source, TENSORRT_10, "fp16", Placement("fp8", frozenset({("y", 0)})), keep_pairs=True)
    assert [node.name for node in kept.nodes()][1:-1] == ["r", "q", "d", "y"]
    assert kept.graph.node("d").inputs[1].dtype == types(kept)["y"] == TensorProto.FLOAT16


def test_a_tied_weight_is_stored_once_in_fp16():
    body = "e = Gather(w, ids) t = Transpose(w) y = MatMul(e, t)"
    written = rewrite(open_model(model("(int64[2] ids) => (float[2,64] y)", body, w=(64, 32))), TENSORRT_10, "fp16")
    assert {name: value.dtype for name, value in written.graph.initializers.items()} == {"w": TensorProto.FLOAT16}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("tensorrt", [8, 10])
def test_memory_stays_near_one_weight(tensorrt, external, tmp_path):
    weights = {f"w{index}": (512, 512) for index in range(32)}  # 1 MiB each
    body = " ".join(f"t{index + 1} = MatMul(t{index}, w{index})" for index in range(32))
    proto = model("(float[1,512] t0) => (float[1,512] t32)", body, **weights)
    expected = run(proto, feeds := {"t0": normal(1, 512)})
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=external)
    tracemalloc.start()
    save_model(rewrite(open_model(tmp_path / "in.onnx"), find_release(tensorrt), "fp16"), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20
    assert error(expected, run(tmp_path / "out.onnx", feeds)) < 0.01


def test_external_data_that_is_cut_short_is_refused(tmp_path):
    onnx.save(small_cnn(), tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[:-1])
    with pytest.raises(roofline.RooflineError, match="cut short"):
        open_model(tmp_path / "in.onnx")


@pytest.mark.parametrize("side", [8, 128])
def test_a_weight_with_too_little_data_is_refused(side, tmp_path):
    proto = model(f"(float[1,{side}] x) => (float y)", "y = MatMul(x, w)", w=(side, side), after=(side, side))
    proto.graph.initializer[0].raw_data = proto.graph.initializer[0].raw_data[:-4]
    onnx.save(proto, tmp_path / "in.onnx")
    with pytest.raises(roofline.RooflineError, match="less data than its shape needs"):
        open_model(tmp_path / "in.onnx")


def test_a_download_caches_links_are_followed(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    onnx.save(small_cnn(), blobs / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "another name").hardlink_to(blobs / "weights")
    for name in ("m.onnx", "weights"):
        (snapshot / name).symlink_to(blobs / name)
    opened = open_model(snapshot / "m.onnx")
    assert opened.files == {(blobs / "m.onnx").resolve(), (blobs / "weights").resolve()}
    assert default_error(small_cnn(), opened, {"x": normal(1, 3, 32, 32)}, tmp_path) < 1e-5


def test_a_loop_carries_fp16_with_no_cast_in_its_body(tmp_path):
    body = """y = Loop(trips, , x) <body = b (int64 i, bool c, float[2,8] s) => (bool d, float[2,8] t) {
                  d = Identity(c) m = MatMul(s, w) t = Add(m, x) }>"""
    proto = model("(float[2,8] x) => (float[2,8] y)", body, trips=np.int64(3), w=(8, 8))
    written = rewrite(open_model(proto), TENSORRT_10, "fp16")
    assert [node.op_type for node in written.nodes()] == ["Cast", "Loop", "Identity", "MatMul", "Add", "Cast"]
    assert default_error(proto, written, {"x": normal(2, 8)}, tmp_path) < 0.005


def test_outputs_that_are_inputs_constants_or_read_again(tmp_path):
    body = "k = Constant<value = float[1] {3}>() r = Relu(x) y = Mul(r, k)"
    proto = model("(float[2] x) => (float[2] y, float[2] r, float[1] k, float[2] w, float[2] x)", body, w=(2,))
    written = rewrite(open_model(proto), TENSORRT_10, "fp16")
    assert default_error(proto, written, {"x": np.float32([1, -2])}, tmp_path) < 0.001
    assert list(onnx.load(tmp_path / "out.onnx").graph.output) == list(proto.graph.output)


@pytest.mark.parametrize("tensorrt", [10, 11, "rtx"])
def test_an_int8_product_never_holds_its_sums_in_fp16(tensorrt):
    """512 terms of 127 x 127 are far past 65,504. On an H100, TensorRT-RTX gave infinities."""
    proto = model("(float[8,512] x) => (float y)", "p = MatMul(x, w) e = Erf(p) y = Gemm(e, w)", w=(512, 512))
    written = types(in_int8(proto, [("p", 0), ("y", 0)], "py", tensorrt))
    assert (written["p"], written["e"], written["y"]) == (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.FLOAT)


def test_no_convolution_is_planned_in_int8_for_tensorrt_rtx():
    result = roofline.analyze(small_cnn(256), "t4", batch=64, tensorrt="rtx")
    assert {layer.precision for layer in result.run("int8").layers if layer.family == "conv"} == {"fp16"}
    assert "builds no INT8 convolution" in result.run("int8").notes[0]


def test_a_processor_whose_int8_sums_saturate_does_not_fail_the_model(tmp_path):
    """Every product is near 255 x 127 once ONNX Runtime makes the inputs unsigned. Two of those are past 16 bits."""
    body = "a = Conv(x, w) r = Relu(a) y = Conv(r, w)"
    proto = model("(float[n,64,4,4] x) => (float[n,64,4,4] y)", body, w=np.full((64, 64, 1, 1), 1 / 64, "f"))
    feeds = {"x": 3 + normal(10, 64, 4, 4) / 10}
    options = {"hw": "t4", "tensorrt": 8, "pin": {"*": "int8"}, "task": "tensors"}
    assert roofline.quantize(proto, path := tmp_path / "out.onnx", samples=feeds, **options).int8_layers
    assert error(run(proto, feeds), run_optimized(path, feeds)) < 0.01
