"""`quantize` from end to end: which samples do what, and what is never written."""

import json
import re
import shutil
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import roofline
from roofline import RooflineError
from roofline.cli import run as run_command
from roofline.held import Held
from roofline.quantization.check import Checker
from roofline.quantization.feeds import Input
from roofline.quantization.samples import Reader, Samples
from roofline.quantization.sets import split
from roofline.terms import DType
from tests.models import DATA, model, run, small_cnn
from tests.quantization.test_quantize import PLAN, normal

X = normal(20, 3, 32, 32)


def quantize(folder, source=None, **options):
    return roofline.quantize(source or small_cnn(), folder / "out.onnx", **{"samples": X, **PLAN, **options})


def sets_of(values, validation=None):
    reader = Reader({"x": Input(DType.FP32, ("batch", 1), True)}, None)
    given = [None if v is None else Samples(np.array(v, np.float32)[:, None], reader) for v in (values, validation)]
    sets = split(*given, lambda message: None)
    subsets = (sets.calibrating, sets.picking, sets.certifying)
    return [{sample.feed["x"].item() for sample in subset.read("", lambda message: None)} for subset in subsets]


@pytest.mark.parametrize(("count", "sizes"), [(3, [1, 1, 1]), (5, [1, 2, 2]), (20, [8, 6, 6]), (40, [16, 12, 12])])
def test_the_three_sets_share_no_sample_in_any_order_or_with_copies(count, sizes):
    sets = sets_of(range(count))
    assert (list(map(len, sets)), len(set().union(*sets))) == (sizes, count)
    assert sets_of([*reversed(range(count)), 0, 1]) == sets


def test_a_validation_set_alone_certifies():
    calibrating, picking, certifying = sets_of(range(10), range(8, 14))
    assert (len(calibrating), len(picking), certifying) == (5, 5, {10, 11, 12, 13})
    with pytest.raises(RooflineError, match="separate set"):
        sets_of(range(10), range(5))


@pytest.mark.parametrize("count", [2, 5])
def test_a_few_samples_work_and_are_called_too_few(count, tmp_path):
    proto = model("(float[batch,64,16,16] x) => (float[batch,64,16,16] y)", "y = Conv(x, w)", w=(64, 64, 1, 1))
    result = quantize(tmp_path, proto, samples=normal(count, 64, 16, 16), pin={"*": "int8"})
    assert result.int8_layers == ("y",)
    assert not result.accuracy.certain
    assert any("too few" in sentence for sentence in result.verdict)


def test_the_certifying_samples_see_a_plan_and_its_reserve_and_then_fp16(tmp_path, monkeypatch):
    seen, certify = [], Checker.certify

    def watched(checker, converted, **options):
        seen.append(any(node.op_type == "QuantizeLinear" for node in converted.nodes()))
        return certify(checker, converted, **options)

    monkeypatch.setattr(Checker, "certify", watched)
    result = quantize(tmp_path, validation=normal(6, 3, 32, 32, seed=1) * 20)  # past every range that was calibrated
    assert seen == [True, True, False]
    assert (result.precision, result.tradeoffs[0].written) == ("fp16", False)
    assert "failed on the samples that certify" in result.verdict[1]
    written = onnx.load(tmp_path / "out.onnx")
    assert all(node.op_type != "QuantizeLinear" for node in written.graph.node)
    held = Held.from_metadata({entry.key: entry.value for entry in written.metadata_props})
    assert {"c1", "c2"} <= set(result.moved_back) <= set(held.fp16)


def test_fp8_is_refused(tmp_path):
    with pytest.raises(RooflineError, match="one 8-bit type"):
        quantize(tmp_path, hw="h100", pin={"c1": "fp8"})


def test_bad_calibration_is_repaired_or_refused(tmp_path):
    assert not quantize(tmp_path, method="percentile", percentile=60).int8_layers
    (tmp_path / "out.onnx").unlink()
    with pytest.raises(RooflineError, match="cannot be met"):
        quantize(tmp_path, method="percentile", percentile=60, pin={"*": "int8"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("gain", "held"), [(1, set()), (500, {"joined", "y"})])
def test_very_different_ranges_never_share_a_scale(gain, held, tmp_path):
    large, small = normal(2, 64, 64, 3, 3) / 24
    weight = np.concatenate([large / gain, small], 1)
    body = "a = Conv(x, large) b = Conv(x, small) joined = Concat<axis=1>(a, b) y = Conv(joined, w)"
    proto = model("(float[batch,64,20,20] x) => (float[?,?,?,?] y)", body, large=large * gain, small=small, w=weight)
    result = quantize(tmp_path, proto, samples=normal(10, 64, 20, 20), tolerance=0.9)
    dequantized = {n.output[0] for n in onnx.load(tmp_path / "out.onnx").graph.node if n.op_type == "DequantizeLinear"}
    readers = {n.name for n in onnx.load(tmp_path / "out.onnx").graph.node if dequantized & set(n.input)}
    assert ("y" in readers, "y" in result.unlike_ranges) == (not held, bool(held))
    assert readers.isdisjoint(held)


@pytest.mark.parametrize("samples", [X * 0, X[[0] * 9], np.ones_like(X) * X[:, :1, :1, :1]])
def test_constant_samples_are_refused(samples, tmp_path):
    with pytest.raises(RooflineError, match="are constant"):
        quantize(tmp_path, samples=samples)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.arange(20) + 900, "is 9.., but the model's classes are 0 to 9"),
        (np.append(np.zeros(19), 10), "is 10, but"),
        (np.zeros((20, 32, 32)), "is 32x32, but the model gives one of 10 classes"),
        (np.full(20, 0.5), "class numbers"),
    ],
)
def test_labels_that_do_not_suit_the_model_are_refused(labels, message, tmp_path):
    with pytest.raises(RooflineError, match=message):
        quantize(tmp_path, labels=labels, precision="fp16")


def test_images_need_their_preprocessing_and_the_command_takes_users_functions(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "m.onnx")
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"images/{index}.png")
    code = """
import numpy as np
def signed(image): return np.asarray(image).transpose(2, 0, 1) / 127.5 - 1
def error(expected, actual): return np.abs(expected["y"] - actual["y"]).max()
def score(expected, actual): return float(np.array_equal(expected["y"], actual["y"]))
"""
    (tmp_path / "mine.py").write_text(code)
    command = "quantize m.onnx --precision fp16 --samples images -o out.onnx".split()
    assert run_command(command) == 1
    assert re.search("imagenet.*letterbox.*--mean", capsys.readouterr().err, re.DOTALL)
    command += ["--preprocess", "mine.py:signed", "--metric"]
    assert run_command([*command, "mine.py:score"]) == 1
    assert run_command([*command, "mine.py:error", "--json", "mine.py"]) == 1
    assert ((tmp_path / "mine.py").read_text(), (tmp_path / "out.onnx").exists()) == (code, False)
    assert run_command([*command, "mine.py:error", "--json", "r.json"]) == 0
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["task"], result["preprocessing"], result["accuracy"]["measure"]) == (
        "metric",
        "by signed()",
        "error()",
    )


def test_an_int8_result_is_saved_as_json_and_html(tmp_path):
    result = quantize(tmp_path, labels=np.eye(10)[np.arange(20) % 10])
    roofline.write_report(result, json=tmp_path / "r.json", html=tmp_path / "r.html")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["sample_counts"] == {"calibrating": 8, "picking": 6, "certifying": 6}
    assert saved["sensitivity"] == result.sensitivity


def test_a_cache_of_other_samples_or_settings_is_not_used_and_never_changed(tmp_path):
    cache = tmp_path / "c.json"
    quantize(tmp_path, cache=cache, percentile=99.999)
    saved = cache.read_bytes()
    assert not quantize(tmp_path, cache=cache, tolerance=1e-5).notes
    assert "99.999, not 99.9" in quantize(tmp_path, cache=cache, percentile=99.9).notes[0]
    with pytest.raises(RooflineError, match=r"99\.999, not 99\.9\."):
        quantize(tmp_path, cache=cache, percentile=99.9, samples=None)
    large = quantize(tmp_path, cache=cache, samples=X * 6000, precision="fp16")
    assert "other samples" in large.notes[0]
    assert large.guards == quantize(tmp_path, samples=X * 6000, precision="fp16").guards != ()
    assert cache.read_bytes() == saved


def test_a_cache_alone_puts_nothing_in_int8_that_was_never_checked(tmp_path):
    quantize(tmp_path, cache=tmp_path / "c.json", precision="fp16", percentile=60)
    result = quantize(tmp_path, cache=tmp_path / "c.json", samples=None)
    assert (result.precision, "c1" in result.moved_back) == ("fp16", True)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda expected, actual: 1, "would pass any model"),
        (lambda expected, actual: expected["y"].sum(), "would pass any model"),
        (lambda expected, actual, label: actual["y"].argmax() == label, "give --labels"),
        (lambda expected, actual: sys.exit(0), "raised SystemExit"),
        (max, "raised TypeError"),
    ],
)
def test_a_metric_that_measures_nothing_is_refused(metric, message, tmp_path):
    with pytest.raises(RooflineError, match=message):
        quantize(tmp_path, metric=metric, precision="fp16")


def test_a_metric_of_right_and_wrong_leaves_room_for_rare_failures(tmp_path):
    result = quantize(tmp_path, metric=lambda a, b: a["y"].argmax() == b["y"].argmax(), precision="fp16")
    assert result.accuracy.loss_high == pytest.approx(1 - 0.05 ** (1 / 12))


def test_the_validation_sets_labels_tell_the_task(tmp_path):
    proto = model("(float[batch,16] x) => (float[batch,1] y)", "y = MatMul(x, w)", w=(16, 1))
    held_out = normal(30, 16, seed=1)
    labels = run(proto, {"x": held_out})[0].ravel() > 0
    options = {"samples": normal(10, 16), "validation": ({"x": held_out}, labels), "precision": "fp16"}
    assert quantize(tmp_path, proto, **options).accuracy.fp32_accuracy == 1


@pytest.mark.parametrize(("shape", "count"), [((20, 16), 20), ((5, 8, 16), 5)])
def test_a_fixed_batch_takes_single_samples_or_whole_batches(shape, count, tmp_path):
    body = "scaled = Mul(x, gain) y = MatMul(scaled, w)"
    proto = model("(float[8,16] x, float[8,1] gain) => (float[8,10] y)", body, w=(16, 10))
    samples = {"x": normal(*shape), "gain": normal(*shape[:-1], 1)}
    counts = roofline.quantize(proto, tmp_path / "out.onnx", samples=samples, precision="fp16").sample_counts
    assert counts.calibrating + counts.certifying == count


def test_a_mapped_array_and_a_functions_neighbour_are_inputs_too(tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "neighbour_of_mine.py").write_text("def error(a, b): return abs(a['y'] - b['y']).max()")
    (tmp_path / "mine.py").write_text("from neighbour_of_mine import error")
    with pytest.raises(RooflineError, match="never overwritten"):
        quantize(tmp_path, samples=np.load(tmp_path / "x.npy", mmap_mode="r"), exclude_list=tmp_path / "x.npy")
    with pytest.raises(RooflineError, match="never overwritten"):
        quantize(tmp_path, metric=f"{tmp_path}/mine.py:error", exclude_list=tmp_path / "neighbour_of_mine.py")


def test_a_cache_of_the_first_release_still_rebuilds(tmp_path):
    cache = shutil.copy(DATA / "released/calibration.json", tmp_path)
    saved = json.loads((DATA / "released/calibration.json").read_text())
    result = quantize(tmp_path, cache=cache, samples=None, trt_cache=tmp_path / "trt.cache")
    assert saved["moved_back"]
    assert set(saved["moved_back"]).isdisjoint(result.int8_layers)
    scale = re.search("^x: (.*)", (tmp_path / "trt.cache").read_text(), re.MULTILINE)[1]
    assert np.frombuffer(bytes.fromhex(scale), ">f4") * 127 == pytest.approx(saved["limits"]["x"])
    assert "does not record its samples" in quantize(tmp_path, cache=cache).notes[0]


@pytest.mark.parametrize(("tensorrt", "header"), [("8.6", "TRT-8601"), ("10", "TRT-100300"), ("10.13", "TRT-101300")])
def test_tensorrts_cache_is_headed_for_its_release(tensorrt, header, tmp_path):
    quantize(tmp_path, samples=X[:5], tensorrt=tensorrt, method="minmax", trt_cache=tmp_path / "trt.cache")
    assert (tmp_path / "trt.cache").read_text().startswith(f"{header}-EntropyCalibration2\n")


@pytest.mark.parametrize("tensorrt", ["11", "rtx"])
def test_a_release_with_no_calibrator_gets_no_cache(tensorrt, tmp_path):
    with pytest.raises(RooflineError, match="no calibration cache"):
        quantize(tmp_path, tensorrt=tensorrt, trt_cache=tmp_path / "trt.cache")


def test_nameless_nodes_are_excluded_by_modelopts_names(tmp_path):
    body = "a = Conv(x, w) b = Relu(a) c = Conv(b, w) y = Relu(c)"
    proto = model("(float[1,8,4,4] x) => (float[1,8,4,4] y)", body, w=(8, 8, 1, 1))
    for node in proto.graph.node[:3]:
        node.name = ""
    roofline.quantize(proto, tmp_path / "out.onnx", precision="fp16", exclude_list=tmp_path / "skip")
    assert (tmp_path / "skip").read_text().split() == ["^Conv_2$", "^Relu_2$", "^Conv_3$", "^y$"]


def test_the_trtexec_line_takes_a_profile(tmp_path):
    ranges = [roofline.ShapeRange(*({"x": (batch, 3, 32, 32)} for batch in (1, 8, 64)))]
    line = roofline.quantize(small_cnn(), tmp_path / "out.onnx", precision="fp16", ranges=ranges).trtexec
    assert "--minShapes=x:1x3x32x32 --optShapes=x:8x3x32x32 --maxShapes=x:64x3x32x32" in line


def test_a_detector_with_its_own_nms_is_judged_on_its_boxes(tmp_path):
    body = """logits = Conv(x, w) scores = Sigmoid(logits) flat = Reshape(scores, shape)
              chosen = NonMaxSuppression(anchors, flat, most, overlap, lowest)
              index = Gather<axis=1>(chosen, two) labels = Gather<axis=1>(chosen, one)
              each = Squeeze(anchors) boxes = Gather(each, index) confidences = GatherND(flat, chosen)"""
    corners = np.stack(np.meshgrid(np.arange(8), np.arange(8)), -1).reshape(1, 64, 2) * 20.0
    constants = {"anchors": np.concatenate([corners, corners + 18], -1).astype(np.float32), "w": (3, 16, 1, 1)}
    constants |= {"shape": np.array([1, 3, 64]), "most": np.array([100]), "one": np.array(1), "two": np.array(2)}
    constants |= {"overlap": np.float32([0.5]), "lowest": np.float32([0.8])}
    proto = model("(float[1,16,8,8] x) => (float[?,4] boxes, float[?] confidences, int64[?] labels)", body, **constants)
    samples = normal(40, 16, 8, 8)
    result = roofline.quantize(proto, tmp_path / "out.onnx", samples=samples, precision="fp16")
    assert (result.task, result.accuracy.loss < 1e-4) == ("detection", True)
    assert len(run(proto, {"x": samples[:1]})[0]) > 5
    with pytest.raises(RooflineError, match="detects nothing"):
        roofline.quantize(proto, tmp_path / "out.onnx", samples=samples / 255, precision="fp16")


def test_a_detectors_scores_survive_beside_its_boxes(tmp_path):
    body = """a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a) offsets = Conv(b, wb) logits = Conv(b, ws, bias)
              boxes = Add(offsets, grid) scores = Sigmoid(logits) both = Concat<axis=1>(boxes, scores)
              y = Reshape(both, shape)"""
    grid = np.stack([*np.meshgrid(np.arange(16) * 40, np.arange(16) * 40), *np.full((2, 16, 16), 36)])[None]
    constants = {"w": (64, 64, 3, 3), "wb": (4, 64, 1, 1), "ws": (4, 64, 1, 1), "bias": np.full(4, -3, np.float32)}
    constants |= {"grid": grid.astype(np.float32), "shape": np.array([0, 8, 256])}
    proto = model("(float[batch,64,16,16] x) => (float[batch,8,256] y)", body, **constants)
    samples = normal(12, 64, 16, 16) * 1.5
    result = quantize(tmp_path, proto, samples=samples, tolerance=0.1, pin={"a": "int8"})
    before, after = (run(source, {"x": samples})[0][:, 4:] for source in (proto, tmp_path / "out.onnx"))
    assert (result.task, result.precision) == ("detection", "int8")
    assert np.sum(before > 0.3) > 100
    assert np.abs(before - after).max() < 0.05
