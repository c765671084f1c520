import json

import numpy as np
import onnx
import pytest

import roofline
from tests.models import DATA, RESNET50, model, small_cnn


def findings(source, hw, topic, **options):
    return [f for f in roofline.analyze(source, hw, **options).advice.findings if f.topic == topic]


def test_placement_decides_as_it_did_on_the_h100():
    good, naive = (
        roofline.analyze(DATA / f"resnet50_{name}.onnx", "h100", batch=32) for name in ("residual_qdq", "qdq")
    )
    assert good.run("int8").forecast_ms < naive.run("fp16").forecast_ms < naive.run("int8").forecast_ms
    assert not [finding for finding in good.advice.findings if finding.topic == "qdq"]


def test_the_five_missing_pairs_are_named():
    missing = [f for f in findings(DATA / "resnet50_qdq.onnx", "h100", "qdq", batch=32) if "missing" in f.action]
    # In the engine recorded from this file, these are the convolutions that write a float residual.
    skips = {"/layer1/layer1.0/conv3/Conv", *(f"/layer{n}/layer{n}.0/downsample/downsample.0/Conv" for n in (2, 3, 4))}
    assert {finding.layers[0] for finding in missing} == skips | {"/layer4/layer4.2/relu_2/Relu"}
    assert all(finding.saving_ms > 0 for finding in missing)


def pair(zero):
    body = "c = Conv(x, w) q = QuantizeLinear(c, s, z) d = DequantizeLinear(q, s, z) y = Relu(d)"
    return model("(float[32,64,56,56] x) => (float y)", body, w=(64, 64, 1, 1), s=np.float32(0.1), z=zero)


def test_a_pair_that_blocks_a_fusion_is_harmful():
    assert findings(pair(np.int8(0)), "a100", "qdq")[0].action == "Remove the harmful Q/DQ pair before y"


@pytest.mark.parametrize(("zero", "rejected"), [(np.int8(0), 0), (np.int8(3), 1), (np.uint8(0), 1)])
def test_asymmetric_pairs_are_rejected(zero, rejected):
    assert len(findings(pair(zero), "a100", "rejected")) == rejected


def test_qoperator_forms_are_rejected():
    proto = model("(uint8[3,4] a) => (int32[3,5] y)", "y = MatMulInteger(a, w)", w=np.ones((4, 5), np.int8))
    assert "MatMulInteger" in findings(proto, "a100", "rejected")[0].reason


def test_bottlenecks_are_grouped_and_ranked():
    found = findings(RESNET50, "a100", "precision", batch=32)
    assert [f.saving_ms for f in found] == sorted((f.saving_ms for f in found), reverse=True)
    assert all(set(f.bounds) == {"fp32", "fp16", "int8"} for f in found)
    assert max(len(f.layers) for f in found) >= 5


def test_alignment_names_the_channel_count():
    proto = model("(float[32,100,56,56] x) => (float y)", "y = Conv(x, w)", w=(128, 100, 3, 3))
    assert findings(proto, "a100", "alignment", pin={"y": "fp16"})[0].action.startswith(
        "Use 96 or 104 channels, not 100"
    )


def test_each_bound_has_its_own_advice():
    assert findings(small_cnn(8, 8), "h100", "launch")
    assert findings(model("(float[1,4096] x) => (float y)", "y = MatMul(x, w)", w=(4096, 4096)), "t4", "batch")
    assert findings(RESNET50, "a100", "sparsity", batch=64)
    assert not findings(RESNET50, "t4", "sparsity", batch=64)


def test_numerical_risks():
    body = "p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) s = Sqrt(m) n = Div(x, s) e = Exp(n) y = Softmax(e)"
    found = findings(model("(float[8,64] x) => (float y)", body, two=np.float32(2)), "t4", "accuracy")
    assert [finding.layers for finding in found] == [("p", "m", "s", "n"), ("e",), ("y",)]


def test_findings_on_a_measured_engine(recorded, tmp_path):
    folder = recorded("resnet50_qdq-int8-b32")
    (reformats,) = findings(DATA / "resnet50_qdq.onnx", "h100", "reformat", profile=folder)
    assert 0.25 < reformats.saving_ms / 1.229 < 0.4

    folder = recorded("resnet50-fp16-b32")
    info = json.loads((folder / "layers.json").read_text(), strict=False)
    profile = json.loads((folder / "profile.json").read_text())
    info["Layers"][4]["TacticName"] = "sm80_xmma_fprop_implicit_gemm_f32f32_ffma"
    info["Layers"][6]["Inputs"][0]["Format/Datatype"] = "Row major linear FP32"
    profile[9]["medianMs"] *= 10
    for name, data in (("layers.json", info), ("profile.json", profile)):
        (tmp_path / name).write_text(json.dumps(data))
    found = {f.topic: f.layers for f in roofline.analyze(RESNET50, "h100", profile=tmp_path).advice.findings}
    assert found["tensor-cores"] == (profile[5]["name"],)
    assert found["fallback"] == (profile[7]["name"],)
    assert found["efficiency"] == (profile[9]["name"],)


@pytest.mark.parametrize(("pin", "mentioned"), [({}, False), ({"y": "fp32"}, True)])
def test_the_verdict_counts_the_layers_that_a_mixed_graph_keeps_in_fp32(pin, mentioned, tmp_path):
    body = "c = Conv(x, w) r = Relu(c) y = Conv(r, v)"
    source = model("(float[32,256,56,56] x) => (float y)", body, w=(256, 256, 3, 3), v=(256, 256, 3, 3))
    onnx.save(source, tmp_path / "m.onnx")
    roofline.quantize(tmp_path / "m.onnx", tmp_path / "half.onnx", precision="fp16", pin=pin)
    half = onnx.load(tmp_path / "half.onnx")
    del half.metadata_props[:]  # as another tool would write it
    result = roofline.analyze(half, "t4")
    assert any("keeps in FP32" in sentence for sentence in result.advice.verdict) == mentioned


def paired_concat(first, second, result):
    body = """a = Conv(x, w) b = Conv<pads=[1,1,1,1]>(x, v)
        qa = QuantizeLinear(a, s, z) da = DequantizeLinear(qa, s, z)
        qb = QuantizeLinear(b, t, z) db = DequantizeLinear(qb, t, z)
        c = Concat<axis=1>(da, db) qc = QuantizeLinear(c, u, z) dc = DequantizeLinear(qc, u, z) y = Conv(dc, k)"""
    scales = {"s": np.float32(first), "t": np.float32(second), "u": np.float32(result), "z": np.int8(0)}
    return model(
        "(float[8,32,56,56] x) => (float y)", body, w=(32, 32, 1, 1), v=(32, 32, 3, 3), k=(32, 64, 1, 1), **scales
    )


@pytest.mark.parametrize(
    ("scales", "said"), [((1, 1, 1), None), ((1, 4, 4), "4.00x, so 1 input"), ((1, 1, 2), "2.00x, so 2 inputs")]
)
def test_unequal_scales_at_a_concat(scales, said):
    reasons = [f.reason for f in findings(paired_concat(*scales), "t4", "qdq") if "one scale" in f.action]
    assert [said in reason for reason in reasons] == ([True] if said else [])


def test_a_typed_build_keeps_an_fp32_graph_in_fp32_around_its_pairs():
    flagged, typed = (
        roofline.analyze(DATA / "resnet50_qdq.onnx", "t4", batch=8, tensorrt=version) for version in (10, 11)
    )
    floats = [
        {x.precision for x in result.run("int8").layers if x.kind == "kernel"} - {"int8"} for result in (flagged, typed)
    ]
    assert floats == [{"fp16"}, {"fp32"}]
    assert [any("Convert the rest" in f.action for f in r.advice.findings) for r in (flagged, typed)] == [False, True]


def test_channels_are_named_as_the_model_has_them_where_siblings_merge():
    proto = model(
        "(float[32,64,80,80] x) => (float a, float b)",
        "a = Conv(x, w) b = Conv(x, v)",
        w=(64, 64, 3, 3),
        v=(80, 64, 3, 3),
    )
    (finding,) = findings(proto, "t4", "alignment", pin={"*": "int8"})
    assert finding.action == "Use 64 or 96 channels, not 80, in b"
    assert "one layer of 144" in finding.reason


@pytest.mark.parametrize(
    ("tail", "advised"),
    [
        ("y = Relu(picked)", True),
        ("y = MatMul(picked, w)", False),
        ("q = Cast<to=3>(picked) n = MatMulInteger(q, integers) y = Cast<to=1>(n)", False),
    ],
)
def test_no_precision_is_advised_while_a_product_is_uncounted(tail, advised):
    weights = {"w": np.ones((8, 8), np.float32), "integers": np.ones((8, 8), np.int8)}
    body = f"h = MatMul(x, w) picked = Compress<axis=0>(h, keep) {tail}"
    result = roofline.analyze(model("(float[4,8] x, bool[4] keep) => (float[n,8] y)", body, **weights), "a100")
    assert not result.model.complete
    assert (result.advice.precision is not None) == advised
