"""What the page of an analysis shows."""

import random
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

import roofline
from benches.recordings import counted
from roofline import units
from roofline.result.analysis import repeated_blocks
from tests.dynamo import dynamo_blocks
from tests.models import EFFICIENTNET, ENCODER, RESNET50, ROOT, model, small_cnn

HOSTILE = "</script><img src=x onerror=console.error(1)><a href='//example.invalid'>x</a><!--"
ROWS = "#layers tbody tr"


def count(page, selector):
    return page.locator(selector).count()


def test_the_first_screen_has_the_answer(opened, resnet):
    page = opened(resnet, viewport={"width": 1280, "height": 720})
    for selector in (".verdict", ".card.best", ".actions li"):
        expect(page.locator(selector).first).to_be_in_viewport(ratio=1)
    expect(page.locator(".card.best")).to_contain_text("INT8")
    assert page.evaluate("byId('layers').scrollWidth <= byId('views').clientWidth")


def test_one_figure_has_one_value(opened, resnet):
    page = opened(resnet)
    run = resnet.run("fp16")
    for place in (".verdict", ".card:nth-child(2) .time", ".actions li >> nth=0", "#gap .total >> nth=-1"):
        expect(page.locator(place)).to_contain_text(units.rough_duration(run.ms))
    slowest = repeated_blocks(run.layers)[0]
    time = units.rough_duration(sum(layer.ms for layer in slowest))
    expect(page.locator(ROWS).first).to_contain_text(time)
    assert time in next(x.reason for x in resnet.advice.findings if x.is_detail and slowest[0].name in x.layers)


def test_the_script_writes_numbers_as_python_does(opened, resnet):
    draw = random.Random(0)
    values = [
        0,
        0.125,
        0.145,
        1.25,
        2.5,
        0.995,
        0.9995,
        999.5,
        -0.0456,
        *(10 ** draw.uniform(-5, 5) for _ in range(500)),
    ]
    written = opened(resnet).evaluate("(all) => all.map((ms) => [duration(ms), roughDuration(ms), figure(ms)])", values)
    assert written == [[units.duration(ms), units.rough_duration(ms), units.figure(ms)] for ms in values]


def test_one_selection_drives_every_view(opened, resnet):
    page = opened(resnet)
    page.check("#arrows")
    before = [count(page, selector) for selector in ("#roofline > svg .point", "#roofline .arrow", "#by-module tr")]
    page.select_option("#bound", "compute")
    chosen = [layer for layer in resnet.run("fp16").layers if layer.bound == "compute"]
    time = units.rough_duration(sum(layer.ms for layer in chosen))
    expect(page.locator("#count")).to_contain_text(f"{len(chosen)} of {len(resnet.run('fp16').layers)} layers")
    expect(page.locator(ROWS)).to_have_count(len(repeated_blocks(chosen)))
    assert 0 < count(page, "#roofline > svg .point") < before[0]
    assert 0 < count(page, "#roofline .arrow") < before[1]
    for place in ("#count", "#by-family tr", "#gap .total >> nth=-1"):
        expect(page.locator(place)).to_contain_text(time)
    lit = page.eval_on_selector_all("#timeline .float[opacity='1']", "(all) => all.map((x) => x.getAttribute('d'))")
    assert "".join(lit).count("M") == len(chosen)

    page.click("#clear")
    page.get_by_role("button", name="layer2.*/conv3").first.click()
    expect(page.locator("#count")).to_contain_text("4 of")
    expect(page.locator(ROWS)).to_have_count(1)


def test_a_filter_drops_a_chosen_layer_that_it_excludes_and_survives_back(opened, resnet):
    page = opened(resnet)
    page.locator(ROWS, has_text="/maxpool/MaxPool").click()
    page.select_option("#family", "conv")
    assert count(page, ".selected, #roofline .chosen, #detail.chosen") == 0
    page.get_by_role("button", name="INT8", exact=True).click()
    shown = page.inner_text("#count")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#family")).to_have_value("conv")
    expect(page.locator("#count")).to_have_text(shown)


def test_sorting_and_the_switch(opened, resnet):
    page = opened(resnet)
    page.click("#sort-order")
    expect(page.locator(ROWS).first).to_contain_text("input to fp16")
    assert count(page, "#roofline > svg path.point") == 0
    page.get_by_role("button", name="INT8", exact=True).click()
    expect(page.locator(ROWS).first).to_contain_text("input to int8")
    assert count(page, "#roofline > svg path.point") > 10  # diamonds, where floats are circles


def test_the_chart_and_the_table_are_linked_both_ways(opened, resnet):
    page = opened(resnet)
    page.fill("#search", "maxpool")
    page.locator("#roofline > svg .point").click()
    expect(page.locator("#layers .selected")).to_contain_text("/maxpool/MaxPool")
    page.fill("#search", "Gemm")
    page.locator(ROWS).click()
    expect(page.locator("#detail")).to_contain_text("32 rows x 1,000 outputs x 2,048 inputs = 65,536,000")
    assert count(page, "#roofline .chosen") == count(page, "#timeline .chosen") == 1


def test_a_drag_zooms(opened, resnet):
    page = opened(resnet)
    page.locator("#roofline").scroll_into_view_if_needed()
    box, ticks = page.locator("#roofline").bounding_box(), page.locator("#roofline > svg").text_content()
    page.mouse.move(box["x"] + 300, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 450, box["y"] + 200)
    page.mouse.up()
    assert page.locator("#roofline > svg").text_content() != ticks
    page.get_by_role("button", name="Zoom out").click()
    assert page.locator("#roofline > svg").text_content() == ticks


def test_advice_selects_its_layers_and_its_command_copies_exactly(opened, resnet):
    page = opened(resnet, permissions=["clipboard-read", "clipboard-write"])
    page.locator(".copy").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == resnet.advice.findings[0].command
    finding = next(finding for finding in resnet.advice.findings if finding.layers)
    page.locator("[data-finding]").first.click()
    expect(page.locator("#count")).to_contain_text(f"{len(finding.layers)} of")


def test_an_opaque_region_is_shown_as_estimates(opened, recorded):
    result = roofline.analyze(ENCODER, "h100", profile=recorded("encoder_base-fp16-b32"))
    page = opened(result)
    expect(page.locator(".card").first).to_contain_text("2.00 ms measured")
    for place in (f"{ROWS} >> nth=0", "#by-family tr >> nth=0", "#by-module tr >> nth=0", "#roofline"):
        expect(page.locator(place)).to_contain_text("estimate")
    region = result.runs[0].regions()[0]
    expect(page.locator("#detail")).to_contain_text(f"a measured {units.duration(region.measured_ms)} in all")
    limit, share = next(iter(result.runs[0].limit_shares().items()))  # as in the headline
    page.select_option("#limit", limit)
    expect(page.locator("#count")).to_contain_text(
        f"an estimated {units.rough_duration(share * result.runs[0].layers_ms)}"
    )


def test_a_measured_layer_has_its_causes_and_what_is_unexplained(opened):
    engine = counted("h100")["resnet50-fp16-b1"]
    result = roofline.analyze(engine.model, "h100", profile=engine.folder)
    layer = next(layer for layer in result.runs[0].layers if layer.lead == "/fc/Gemm")
    page = opened(result)
    page.fill("#search", "/fc/Gemm")
    rows = dict(
        page.eval_on_selector_all(
            "#detail .gap tr", "(all) => all.map((r) => [r.cells[0].innerText, r.cells[2].innerText])"
        )
    )
    assert (rows["Roofline"], rows["Measured"]) == (units.duration(layer.roofline_ms), units.duration(layer.ms))
    assert rows["Unexplained"][1:] == units.rough_duration(abs(layer.ms - layer.forecast_ms))
    assert rows["Starting kernels"] == f"+{units.rough_duration(layer.demand.launch_ms)}"


def test_the_plan_has_the_recommended_card_where_the_graph_is_to_change(opened, shared):
    result = roofline.analyze(shared / "models/resnet50_qdq.onnx", "a100", batch=32)
    page = opened(result)
    expect(page.locator(".card.best")).to_contain_text("INT8, planned")
    assert page.inner_text(".card.best .time") in next(line for line in result.advice.verdict if "Use INT8" in line)
    expect(page.locator(".card:not(.best)", has_text="INT8, its own Q/DQ")).to_have_count(1)


def test_a_precision_that_was_not_asked_for_has_its_card(opened):
    page = opened(roofline.analyze(RESNET50, "t4", batch=32, precision="fp16"))
    expect(page.locator(".card.best")).to_contain_text("INT8")


def test_a_dynamo_export_folds(opened):
    page = opened(roofline.analyze(dynamo_blocks(12), "t4", batch=8, precision="fp16"))
    expect(page.locator("#by-module")).to_contain_text("h.*/mlp/fc ×12")
    row = page.locator(ROWS, has_text="/h.{0..11}/mlp/fc/")
    before = count(page, ROWS)
    row.click()
    expect(page.locator(ROWS)).to_have_count(before + 12)


def test_every_row_has_a_name_of_its_own(opened):
    page = opened(roofline.analyze(EFFICIENTNET, "orin", batch=8))
    names = page.locator("#layers .name button").all_text_contents()
    assert len(names) == len(set(names)) > 50
    assert not [name for name in names if "…" in name]


def test_hostile_names_stay_text(opened):
    proto = small_cnn()
    proto.graph.name = HOSTILE
    for node in proto.graph.node:
        node.name += HOSTILE
    result = roofline.analyze(proto, "t4")
    others = roofline.sweep(proto, "t4", batch=[1, 64]), roofline.diff(result, result, precision="fp32,fp16")
    for page in map(opened, (*others, result)):
        for chart in page.locator(".chart").all():
            chart.press("ArrowRight")
        assert count(page, "main img, main a[href*=example]") == 0
    page.locator(ROWS, has_text="onerror").first.click()
    expect(page.locator("#detail h3")).to_contain_text(HOSTILE)


def test_uncounted_nodes_are_in_plain_view(opened):
    page = opened(roofline.analyze(model("(float[8] x) => (float y)", "r = Relu(x) y = custom.Mystery(r)"), "t4"))
    expect(page.locator("#assumptions")).to_contain_text("1 node could not be counted")
    expect(page.locator("#uncounted")).to_contain_text("custom.Mystery")


def test_a_model_with_no_layers(opened):
    page = opened(roofline.analyze(model("(float[8] x) => (int64[1] y)", "y = Shape(x)"), "t4"))
    expect(page.locator("#count")).to_contain_text("0 of 0 layers")


def test_a_row_of_unknown_work_has_no_bound(opened, recorded):
    page = opened(roofline.analyze(None, "h100", profile=recorded("encoder_base-fp16-b32")))
    expect(page.locator(".card")).to_contain_text("100% unknown")
    expect(page.locator(ROWS).first).to_contain_text("unknown")
    expect(page.locator("#detail")).to_contain_text("it has no bound")


def test_it_shows_in_a_notebook(opened, resnet):
    frame = opened(f"<meta charset=utf-8><link rel=icon href=data:,>{resnet._repr_html_()}").frame_locator("iframe")
    expect(frame.locator("#count")).to_contain_text(f"of {len(resnet.run('fp16').layers)} layers")


@pytest.mark.parametrize("copies", [1, 400])
def test_the_file_is_small(opened, resnet, tmp_path, copies):
    def repeated(run):
        layers = (
            replace(x, name=f"/b.{i}{x.name}", nodes=(f"/b.{i}{x.name}",)) for i in range(copies) for x in run.layers
        )
        return replace(run, layers=tuple(layers))

    page = opened(replace(resnet, runs=tuple(map(repeated, resnet.runs))))
    expect(page.locator("#count")).to_contain_text(
        f"of {copies * len(resnet.run('fp16').layers):,} layers", timeout=30_000
    )
    assert (tmp_path / "report.html").stat().st_size < 1_500_000


def test_no_folder_or_host_name_leaks(recorded, tmp_path):
    traced = dynamo_blocks(2)
    for node in traced.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "{Path.home()}/model.py", line 1')
    results = [
        roofline.analyze(RESNET50, "h100", profile=recorded("resnet50-fp16-b32")),
        roofline.analyze(RESNET50, ROOT / "hardware/h100.toml"),
        roofline.analyze(traced, "t4"),
    ]
    for result in results:
        roofline.write_report(result, json=tmp_path / "r", html=tmp_path / "h")
        ours = (tmp_path / "r").read_text() + (tmp_path / "h").read_text()
        assert not [text for text in (f"{ROOT}/", f"{Path.home()}/", f'"{socket.gethostname()}') if text in ours]
