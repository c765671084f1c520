"""Every page works on A4 paper, on a phone by touch, and by keyboard."""

import io
import itertools
import re
import unicodedata

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from tests.report.results import PAGES, result_of

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
A4_WIDTH = 703  # in pixels, inside the margins
BOXES = "(all) => all.map((x) => x.getBoundingClientRect().toJSON()).filter((box) => box.width)"
FOCUS_IS_IN_SIGHT = """() => {
    const focused = document.activeElement, box = focused.getClientRects()[0];
    const heights = [0.05, 0.5, 0.95].map((part) => box.top + part * box.height);
    const seen = heights.map((y) => focused.contains(document.elementFromPoint(box.left + box.width / 2, y)));
    return box.height > 100 ? seen.some(Boolean) : seen[1];
}"""


def assert_nothing_is_cut(page, width):
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert max(box["right"] for box in page.eval_on_selector_all("td, th, pre, .chart", BOXES)) <= width + 1
    for chart in page.locator(".chart > svg").all():
        frame, labels = chart.bounding_box(), chart.locator("text").evaluate_all(BOXES)
        assert all(frame["x"] - 1 <= box["left"] and box["right"] <= frame["x"] + frame["width"] + 1 for box in labels)
        for a, b in itertools.combinations(labels, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 2


def squeezed(text):
    return re.sub(r"\s", "", unicodedata.normalize("NFKC", text))


@pytest.mark.parametrize("name", PAGES)
def test_paper_has_every_row_and_whole_charts(opened, name):
    page = opened(result_of(name))
    printed = squeezed("".join(sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages))
    wanted = page.locator("h1, h2, .verdict p, #layers .name button, .rows td:first-child, .roof-label, .actions b")
    assert [text for text in wanted.all_text_contents() if squeezed(text) not in printed] == []

    page.set_viewport_size({"width": A4_WIDTH, "height": 1000})
    page.emulate_media(media="print", color_scheme="dark")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert_nothing_is_cut(page, A4_WIDTH)
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.parametrize("name", PAGES)
def test_a_phone_shows_every_number(opened, name):
    page = opened(result_of(name), **PHONE, color_scheme="dark")
    assert_nothing_is_cut(page, 390)
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 27)")
    row = page.locator("#layers tbody tr, .rows tbody tr").first
    assert re.search(r"\d", "".join(row.locator(".number:visible").all_inner_texts()))
    buttons = page.eval_on_selector_all("button:not(.link), select, summary", BOXES)
    assert all(box["height"] >= 40 for box in buttons)


@pytest.mark.parametrize("name", ["forecast", "sweep"])
def test_a_swipe_over_a_chart_scrolls_and_a_tap_reads_a_point(opened, name):
    page = opened(result_of(name), **PHONE)
    chart = page.locator(".chart > svg").first
    chart.evaluate("(chart) => chart.scrollIntoView({ block: 'center' })")
    box, ticks, scrolled = chart.bounding_box(), chart.text_content(), page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for kind, rise in [("touchStart", 0), *(("touchMove", 15 * step) for step in range(1, 9))]:
        finger = {"x": 200, "y": box["y"] + 200 - rise}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    page.wait_for_function("(before) => scrollY > before + 50", arg=scrolled)
    assert chart.text_content() == ticks

    chart.locator(".point").last.tap(force=True)
    expect(page.locator("#detail.chosen" if name == "forecast" else ".tip >> nth=0")).to_be_in_viewport()


def test_a_tapped_row_opens_its_panel(opened):
    page = opened(result_of("measured"), **PHONE)
    expect(page.locator("#detail")).to_be_hidden()
    page.locator("#layers tbody tr").first.tap()
    expect(page.locator("#detail .gap")).to_be_in_viewport()
    page.locator("#close").tap()
    expect(page.locator("#detail")).to_be_hidden()


@pytest.mark.parametrize("name", PAGES)
def test_the_keyboard_reaches_every_control_and_the_focus_stays_in_sight(opened, name):
    page = opened(result_of(name), viewport={"width": 1280, "height": 600})
    controls = page.locator(":is(a, button, input, select, summary, [tabindex]):visible").count()
    for key, presses in (("Tab", controls), ("Shift+Tab", controls - 1)):
        for _ in range(presses):
            page.keyboard.press(key)
            assert page.evaluate("document.activeElement !== document.body")
            assert page.evaluate(FOCUS_IS_IN_SIGHT), page.evaluate("document.activeElement.outerHTML.slice(0, 200)")


def test_the_keyboard_works_the_chart_and_the_table(opened):
    page = opened(result_of("forecast"))
    page.locator("#roofline").press("ArrowRight")
    expect(page.locator(".tip")).to_contain_text("a forecast")
    page.keyboard.press("Enter")
    expect(page.locator("#layers .selected")).to_have_count(1)
    expect(page.locator("#roofline")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#layers .selected")).to_have_count(0)

    shown = page.locator("#layers tbody tr:visible").count()
    page.locator("#more").press("Enter")
    expect(page.locator("#more")).to_be_hidden()
    expect(page.locator("#layers tbody button").nth(shown)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#detail.chosen")).to_be_visible()
    expect(page.locator("#layers tbody button").nth(shown)).to_be_focused()
    page.locator("#sort-order").press("Enter")
    expect(page.locator("#sort-order")).to_be_focused()
