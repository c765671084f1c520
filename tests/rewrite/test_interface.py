"""`quantize --io`."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import roofline
from roofline.live.builder import BuildOptions, TensorRT
from roofline.rewrite.load import open_model
from tests.models import model, run, run_optimized, small_cnn
from tests.rewrite.generated import generate
from tests.rewrite.test_generated import SEEDS, error, needs_rtx

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


def types_of(path):
    graph = onnx.load(path).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}


def as_it_takes(path, feeds):
    types = types_of(path)
    return {name: value.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, value in feeds.items()}


def written(seed, tensorrt, folder):
    proto, feeds = generate(seed)
    int8 = {"hw": "orin", "samples": feeds, "method": "minmax", "tolerance": 1e9, "pin": {"*": "int8"}}
    options = int8 if seed % 2 else {"precision": "fp16"}
    result = roofline.quantize(proto, path := folder / "out.onnx", tensorrt=tensorrt, io="fp16", **options)
    return proto, feeds, path, result


def test_no_cast_is_left_and_fp32_brings_them_back(tmp_path):
    result = roofline.quantize(small_cnn(), half := tmp_path / "half.onnx", precision="fp16", io="fp16")
    assert (types_of(half), result.retyped) == ({"x": HALF, "y": HALF}, {"x": "fp16", "y": "fp16"})
    assert [node.name for node in onnx.load(half).graph.node] == [node.name for node in small_cnn().graph.node]
    for io, wanted in ((None, HALF), ("fp32", FLOAT)):
        roofline.quantize(half, again := tmp_path / "again.onnx", precision="fp16", io=io)
        assert types_of(again) == {"x": wanted, "y": wanted}
    assert sum(node.op_type == "Cast" for node in onnx.load(again).graph.node) == 2
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)}
    assert error(run(small_cnn(), feeds), run(again, feeds)) < 0.002


def test_what_fp16_cannot_hold_stays_fp32(tmp_path):
    signature = "(float[n,64] pascals, float[n,64] x, float[n] row) => (float[n,64] y, float[n,64] e, float[n] best)"
    body = """a = Sub(pascals, sea) i = Cast<to=7>(row) g = Gather(w, i) s = Sum(a, x, g) y = MatMul(s, w)
              e = Exp(x2) top = ArgMax<axis=1, keepdims=0>(y) best = Cast<to=1>(top)"""
    proto = model(signature, f"x2 = Neg(x) {body}", sea=np.float32(101325), w=(64, 64))
    noise = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    samples = {"pascals": 101325 + noise, "x": noise, "row": np.arange(8, dtype=np.float32)}
    result = roofline.quantize(proto, path := tmp_path / "out.onnx", precision="fp16", io="fp16", samples=samples)
    assert {name for name, dtype in types_of(path).items() if dtype == HALF} == {"x", "y"}
    assert any(note.endswith("pascals, row, e, best.") for note in result.notes)


@pytest.mark.parametrize("tensorrt", [8, 10])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_default_session_agrees(seed, tensorrt, tmp_path):
    proto, feeds, path, result = written(seed, tensorrt, tmp_path)
    onnx.checker.check_model(path, full_check=True)
    before = {value.name: value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output)}
    assert list(types_of(path).items()) == list((before | dict.fromkeys(result.retyped, HALF)).items())
    expected, given = run(proto, feeds), as_it_takes(path, feeds)
    default = error(expected, run_optimized(path, given))
    assert default < (min(0.5, 0.01 + 1.5 * error(expected, run(path, given))) if result.int8_layers else 0.02)


@needs_rtx
@pytest.mark.parametrize("seed", SEEDS)
def test_tensorrt_rtx_builds_it(seed, tmp_path):
    proto, feeds, path, _ = written(seed, "rtx", tmp_path)
    options = BuildOptions(target="SM89", profiles=[{name: (value.shape,) * 3 for name, value in feeds.items()}])
    try:
        TensorRT().build(open_model(proto), options)
    except roofline.RooflineError:
        pytest.skip("TensorRT-RTX does not build the original either")
    assert TensorRT().build(open_model(path), options)


def test_another_type_is_refused(tmp_path):
    with pytest.raises(roofline.RooflineError, match="--io takes fp32 or fp16"):
        roofline.quantize(small_cnn(), tmp_path / "out.onnx", precision="fp16", io="int8")
