"""`analyze --io`."""

import numpy as np
import pytest

import roofline
from tests.models import DATA, RESNET50, layers, model, small_cnn

TOKENS = 1 << 16
CACHE = model(
    f"(float[1,8,{TOKENS},64] past, float[1,8,1,64] q, int64[1] ids) => (float[1,8,?,64] present, float[1,8,1,?] y)",
    "present = Concat<axis=2>(past, q) keys = Transpose<perm=[0,1,3,2]>(present) y = MatMul(q, keys)",
)


def overheads(proto, precision="fp16", **options):
    return {layer.name: layer for layer in layers(proto, precision, **options) if layer.kind == "overhead"}


def io_findings(result):
    return [finding for finding in result.advice.findings if finding.topic == "io"]


def test_a_caches_casts_go():
    assert overheads(CACHE)["past to fp16"].bytes == 8 * TOKENS * 64 * (4 + 2)
    assert not overheads(CACHE, io="fp16")
    assert overheads(CACHE, "fp32", io="fp16")["past to fp32"].bytes == 8 * TOKENS * 64 * (2 + 4)


def test_an_image_is_still_laid_out_or_quantized():
    pixels = 32 * 3 * 224 * 224
    assert [x.bytes for x in overheads(RESNET50, io="fp16", batch=32).values()] == [pixels * (2 + 2)]
    assert [x.bytes for x in overheads(RESNET50, "int8", io="fp16", batch=32).values()] == [pixels * (2 + 1)]


@pytest.mark.parametrize("proto", [CACHE, small_cnn()], ids=["cache", "cnn"])
@pytest.mark.parametrize("tensorrt", [8, 10])
def test_it_prices_what_quantize_writes(proto, tensorrt, tmp_path):
    options = {"hw": "t4", "precision": "fp16", "tensorrt": tensorrt}
    roofline.quantize(proto, tmp_path / "half.onnx", io="fp16", **options)
    roofline.quantize(proto, tmp_path / "wide.onnx", **options)
    written = roofline.analyze(tmp_path / "half.onnx", **options).runs[0].ms
    assert roofline.analyze(proto, io="fp16", **options).runs[0].ms == pytest.approx(written, rel=0.05)
    assert roofline.analyze(tmp_path / "wide.onnx", io="fp16", **options).runs[0].ms == pytest.approx(written, rel=0.05)


def test_fp32_brings_the_casts_back(tmp_path):
    roofline.quantize(CACHE, tmp_path / "half.onnx", precision="fp16", io="fp16")
    assert overheads(tmp_path / "half.onnx", io="fp32").keys() == overheads(CACHE).keys()


@pytest.mark.parametrize(
    "proto",
    [CACHE, model("(float[8,64,256,256] x) => (float y)", "y = Conv(x, w)", w=(64, 64, 1, 1))],
    ids=["kv", "conv"],
)
def test_the_advised_gain_is_what_the_option_shows(proto):
    wide, half = (roofline.analyze(proto, "l4", precision="fp16", io=io) for io in (None, "fp16"))
    (finding,) = io_findings(wide)
    assert "--io fp16" in finding.action
    assert finding.saving_ms == pytest.approx(wide.runs[0].ms - half.runs[0].ms, rel=0.2)
    assert not io_findings(half)


def test_an_output_that_fp16_would_break_is_neither_changed_nor_advised():
    proto = model("(int32[4096,4096] x) => (float y)", "c = Cast<to=1>(x) y = Exp(c)")
    assert not io_findings(roofline.analyze(proto, "t4"))
    assert roofline.analyze(proto, "t4", io="fp16").model.notes[0].endswith(": y.")


@pytest.mark.parametrize(
    ("tensorrt", "words"),
    [
        (8, "--fp16 --inputIOFormats=fp16:chw,fp16:chw,int32:chw --outputIOFormats=fp16:chw "),
        (10, "--fp16 --inputIOFormats=fp16:chw,fp16:chw,int64:chw --outputIOFormats=fp16:chw "),
        (11, "roofline quantize model.onnx --precision=fp16 --io=fp16 --tensorrt=11.0 -o model.fp16.onnx && "),
    ],
)
def test_the_trtexec_line_builds_that_engine(tensorrt, words):
    assert words in roofline.analyze(CACHE, "t4", io="fp16", tensorrt=tensorrt).advice.trtexec


def test_where_no_flag_can_ask_the_file_is_converted_or_the_line_says_so():
    masked = model("(float[8,8] x, bool[8,8] keep) => (float y)", "y = Where(keep, x, zero)", zero=np.float32(0))
    line = roofline.analyze(masked, "t4", io="fp16").advice.trtexec
    assert ("--io=fp16" in line, "--stronglyTyped" in line, "IOFormats" in line) == (True, True, False)
    quantized = roofline.analyze(DATA / "resnet50_qdq.onnx", "t4", io="fp16", tensorrt=11)
    assert any("keeps the file's own inputs and outputs" in note for note in quantized.model.notes)
