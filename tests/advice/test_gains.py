"""What the advice promises, and what it took for granted."""

import pytest

import roofline
from tests.models import DATA, RESNET50, model
from tests.ops.test_caches import grouped_query


def test_a_plans_gain_is_before_accuracy_and_a_quantized_graphs_is_not():
    assert "before accuracy" in roofline.analyze(RESNET50, "t4", batch=32).advice.verdict[1]
    placed = roofline.analyze(DATA / "resnet50_residual_qdq.onnx", "t4", batch=32).advice.verdict[1]
    assert "well placed" in placed
    assert "before accuracy" not in placed


@pytest.mark.parametrize("tensorrt", [8, 10, 11])
@pytest.mark.parametrize(("hw", "batch"), [("t4", 1), ("l40s", 64), ("h100", 32), ("orin", 8)])
def test_the_pairs_savings_add_up_to_no_more_than_the_plan_gains(hw, batch, tensorrt):
    options = {"hw": hw, "batch": batch, "tensorrt": tensorrt}
    naive = roofline.analyze(DATA / "resnet50_qdq.onnx", **options)
    savings = [finding.saving_ms for finding in naive.advice.findings if finding.topic == "qdq"]
    gain_ms = naive.run("int8").ms - roofline.analyze(RESNET50, **options).run("int8").ms
    assert gain_ms / 2 < sum(savings) <= gain_ms * 1.001


def test_a_cache_of_unknown_length_gets_a_note_whose_option_works():
    (note,) = roofline.analyze(grouped_query(8192), "a100").model.notes[:1]
    assert "all its 8,192 slots count as full" in note
    assert note.endswith("--value total:N")
    given = roofline.analyze(grouped_query(8192), "a100", values={"total": [128]}).model
    assert given.macs == 2 * 64 * 128
    assert not any("KV cache" in note for note in given.notes)


def test_so_does_onnx_attention_on_a_padded_cache():
    signature = "(float[2,4,1,16] q, float[2,2,512,16] k, float[2,2,512,16] v, int32[2] live) => (float y)"
    proto = model(signature, "n = Cast<to=7>(live) y = Attention(q, k, v, , , , n)", opset=24)
    assert roofline.analyze(proto, "a100").model.notes[0].endswith("--value live:N,N...")
    assert roofline.analyze(proto, "a100", values={"live": [128, 128]}).model.macs == 2 * 2 * 64 * 128
