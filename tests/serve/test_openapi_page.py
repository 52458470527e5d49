"""The OpenAPI page in a real browser, for which no address but the service's resolves."""

import json
import shutil
import socket

import pytest
from local_front import QUERY, with_front
from playwright.async_api import async_playwright

FLAGS = [f"--disable-{feature}" for feature in ("quic", "gpu", "background-networking", "component-update", "sync")]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def test_a_search_can_be_tried_with_the_token_and_no_request_leaves_the_service(stored, monkeypatch):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no chromium on PATH to look at the page with.")
    monkeypatch.setenv("UCAN_TOKEN", "made-up")
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    origin, asked, faults = f"http://127.0.0.1:{port}", [], []

    async def test(front):
        async with async_playwright() as playwright:
            page = await (await playwright.chromium.launch(executable_path=chromium, args=FLAGS)).new_page()
            page.on("request", lambda request: asked.append(request.url))
            page.on("pageerror", faults.append)
            await page.goto(f"{origin}/docs")
            await page.get_by_role("button", name="Authorize", exact=True).click()
            await page.locator(".auth-container input").fill("made-up")
            await page.locator(".auth-container button.authorize").click()
            await page.locator(".auth-container button.btn-done").click()
            await page.locator("#operations-default-search .opblock-summary-control").click()
            await page.get_by_role("button", name="Try it out").click()
            await page.locator("textarea.body-param__text").fill(json.dumps(QUERY))
            await page.get_by_role("button", name="Execute").click()
            shown = await page.locator(".live-responses-table .response-col_description pre").first.inner_text()
        assert json.loads(shown)["release"] == stored.new
        assert (await front.status())[2] == []  # so none of the page's files was refused
        assert (await front.call("/docs/static/../../domains"))[0] == 404

    with_front(stored.folder, test, listen=True, port=port)
    assert f"{origin}/docs/static/swagger-ui-bundle.js" in asked
    assert ([url for url in asked if not url.startswith((f"{origin}/", "data:"))], faults) == ([], [])
