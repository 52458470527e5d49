"""The browser in which the report page is looked at."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["quic", "gpu", "background-networking", "component-update", "sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no chromium on PATH to look at the page with.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{feature}" for feature in QUIET])


@pytest.fixture
def look(browser):
    """Opens a file. The test fails if the page logs anything, breaks its own policy, or asks for another resource."""
    faults, pages = [], []

    def open_page(file, **options):
        page, uri = browser.new_page(offline=True, **options), Path(file).as_uri()
        page.on("console", lambda message: "getImageData" in message.text or faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url == uri or faults.append(request.url))
        page.goto(uri)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
