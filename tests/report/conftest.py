"""Reports in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import roofline
from tests.models import RESNET50


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a result's report. The test fails if the page logs an error or makes a request."""
    problems, pages = [], []

    def open_page(result, **options):
        path = tmp_path / "report.html"
        path.write_text(result) if isinstance(result, str) else roofline.write_report(result, html=path)
        pages.append(page := browser.new_page(**options))
        page.set_default_timeout(20_000)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture(scope="module")
def resnet():
    return roofline.analyze(RESNET50, "a100", batch=32)
