"""With SCREENSHOT=docs/img/webapp.png, the first test also renews the picture in the docs."""

import json
import os
import sys

import pytest
from playwright.async_api import async_playwright, expect

from mcpwire import Client
from tests.examples.launch import EXAMPLES, by_cli, data
from tests.support import PATIENCE, launched, need

pytestmark = pytest.mark.anyio

REPORTS = [
    {"service": "api", "status": "up", "message": "Version 4.12 is out in every region"},
    {"service": "checkout", "status": "degraded", "message": "Card payments are taking up to 8 s"},
    {"service": "database", "status": "up", "message": "The replica has caught up"},
    {"service": "search", "status": "down", "message": "Rebuilding the index, 64% done"},
]
MARKUP = "<img src=x onerror=\"document.title='run'\"> & <b>bold</b>"


def webapp(port=None):
    return launched(sys.executable, EXAMPLES / "webapp/app.py", port=port, PORT="{port}")


@pytest.fixture
async def page():
    expect.set_options(timeout=PATIENCE * 1000)
    chromium = need("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        yield await browser.new_page(viewport={"width": 880, "height": 610}, device_scale_factor=2)


async def test_the_page_follows_the_board_live_and_outlasts_a_restart(page):
    with webapp() as running:
        await page.goto(f"http://{running.address}")
        await expect(page.locator("#link")).to_have_text("Live")
        for report in REPORTS:
            assert (await page.request.post(f"{page.url}webhook", data=report)).ok
        await expect(page.locator("li p")).to_have_text([each["message"] for each in REPORTS])
        if path := os.getenv("SCREENSHOT"):
            await page.screenshot(path=path)

        async with (
            Client(f"http://{running.address}/mcp") as client,
            client.subscribe("status://services") as updates,
        ):
            await page.get_by_label("Service").fill(MARKUP)
            await page.get_by_label("Message").fill(MARKUP)
            await page.get_by_role("button").click()
            await anext(updates)
            await expect(page.locator("li").first.locator("h2, p")).to_have_text([MARKUP] * 2)
            assert await page.locator("li img, li b").count() == 0

            await data(client, "report_status", report={"service": "search", "status": "up"})
            await expect(page.locator("li .badge").last).to_have_text("up")
        refused = await page.request.post(f"{page.url}webhook", data={"service": "x"})
        assert refused.status == 422

    await expect(page.locator("#link")).to_have_text("Reconnecting")
    with webapp(running.port):
        await page.request.post(f"{page.url}webhook", data=REPORTS[0])
        await expect(page.locator("li h2")).to_have_text(["api"])


async def test_the_same_file_serves_on_stdio():
    async with by_cli("webapp/app.py") as client:
        await data(client, "report_status", report=REPORTS[0])
        [board] = (await client.read_resource("status://services")).contents
    assert json.loads(board.text)[0]["service"] == "api"
