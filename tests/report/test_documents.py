"""The pages of sweep, size, diff, llm and quantize."""

import pytest
from playwright.sync_api import expect

from roofline.report.documents import document_of
from roofline.result.studies import LayerChange, folded_changes
from roofline.units import rough, rough_duration
from tests.report.results import result_of

NAMED = {
    "sweep": ("resnet50.onnx", "T4"),
    "size": ("resnet50.onnx", "--hw"),
    "diff": ("vit_base_patch16_224.onnx", "H100"),
    "llm": ("llama", "L4"),
    "quantize": ("net.onnx", "T4"),
}


@pytest.mark.parametrize("name", NAMED)
def test_each_opens_with_the_model_the_device_and_the_answer(opened, name):
    page = opened(result_of(name), viewport={"width": 1280, "height": 720})
    opening = page.inner_text("h1") + page.inner_text(".verdict p")
    assert all(word in opening for word in NAMED[name])
    expect(page.locator(".verdict")).to_be_in_viewport(ratio=1)
    assert all(table.explanation for table in document_of(result_of(name)).tables if table.rows)


def test_sweep_marks_the_best_and_the_budget(opened):
    sweep = result_of("sweep")
    page = opened(sweep)
    for point, row in zip(sweep.chosen, page.locator(".rows >> nth=0 >> .chosen").all(), strict=True):
        for figure in (rough_duration(point.forecast_ms), rough(point.per_second)):
            expect(row).to_contain_text(figure)
            expect(page.locator(".verdict")).to_contain_text(figure)
    expect(page.locator("#chart-0 .ring.chosen")).to_have_count(2)
    expect(page.locator("#chart-0 .chart-key")).to_contain_text("Budget")


def test_size_llm_and_quantize_mark_their_choice(opened):
    def choice(name):
        return opened(result_of(name)).locator(".rows .chosen").first.inner_text()

    assert result_of("size").smallest.removeprefix("Jetson ") in choice("size")
    assert "FP16 most that fits\t8\t" in choice("llm")  # 64 caches of 168 MB and 16 GB of weights pass 24 GB
    assert choice("quantize").startswith("plan written\t29\t1.2 ms\t1.32 ms")


def test_diff_folds_repeated_blocks_and_filters_the_slower(opened):
    page = opened(result_of("diff"))
    layers = page.locator(".table").last
    expect(layers.locator("th").nth(1)).to_have_text("A, measured")
    expect(layers).to_contain_text("mlp/fc1/MatMul and 11 like it")
    page.get_by_label("Only the slower rows").check()
    changes = layers.locator("tr:visible td[data-column=Change]").all_inner_texts()
    assert changes and all(change.startswith("+") for change in changes)


def test_one_block_that_got_slower_is_not_folded_away():
    def change(block, after_ms):
        times = {"before_ms": 1.0, "after_ms": after_ms, "delta_ms": after_ms - 1}
        return LayerChange(name=f"/h.{block}/fc/MatMul", before=(), after=(), nodes=(), **times)

    first, rest = folded_changes([change(0, 1.01), change(1, 1.02), change(2, 1.5), change(3, 1.01)])
    assert (first.name, rest.name) == ("/h.2/fc/MatMul", "/h.0/fc/MatMul and 2 like it")
    assert (rest.before_ms, rest.delta_ms) == (3, pytest.approx(0.04))
