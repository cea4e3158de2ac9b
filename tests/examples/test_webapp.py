"""The web app as a process, and its page. Its tests in memory are in examples/webapp/test_app.py.

With SCREENSHOT=docs/img/webapp.png, the first test also renews the picture in the docs.
"""

import asyncio
import os
import subprocess
import sys

import pytest
from playwright.async_api import expect

from mcpwire import Client
from tests.browser.support import Distant, chromium
from tests.deployment.conftest import cluster  # noqa: F401
from tests.examples.launch import EXAMPLES, by_cli, data, failure
from tests.support import MCPWIRE, PATIENCE, environment, launched

pytestmark = pytest.mark.anyio

APP = EXAMPLES / "webapp/app.py"
REPORTS = [
    {"name": "api", "status": "up", "message": "Version 4.12 is out in every region"},
    {"name": "checkout", "status": "degraded", "message": "Card payments are taking up to 8 s"},
    {"name": "search", "status": "down", "message": "Rebuilding the index, 64% done"},
]
INCIDENT = "Search finds nothing in Europe"
MARKUP = "<img src=x onerror=\"document.title='run'\"> & <b>bold</b>"


@pytest.fixture(autouse=True)
def throwaway_database(monkeypatch):
    monkeypatch.delenv("DATABASE_URL", raising=False)


def webapp(**options):
    return launched(sys.executable, APP, PORT="{port}", **options)


def agent(running, tenant):
    headers = {"Authorization": f"Bearer demo-{tenant}-admin"}
    return Client(f"http://{running.address}/mcp", headers=headers)


@pytest.fixture
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture
def lasting(cluster, tmp_path):  # noqa: F811
    return {"MCPWIRE_REDIS": cluster.url, "DATABASE_URL": f"sqlite+aiosqlite:///{tmp_path}/db"}


async def visit(browser, running):
    """A page with cookies of its own."""
    context = await browser.new_context(
        viewport={"width": 880, "height": 610}, device_scale_factor=2
    )
    page = await context.new_page()
    await page.goto(f"http://{running.address}")
    return page


async def sign_in(page, tenant):
    await page.get_by_label("Key").fill(f"demo-{tenant}-admin")
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.locator("#tenant")).to_have_text(tenant)
    await expect(page.locator("#link")).to_have_text("Live")


async def test_the_page_follows_the_board_live_and_shows_text_as_text(browser):
    with webapp() as running:
        page = await visit(browser, running)
        await sign_in(page, "acme")
        async with agent(running, "acme") as acme:
            for report in REPORTS:
                assert (await page.request.post(f"{page.url}webhook", data=report)).ok
            incident = await data(acme, "open_incident", title=INCIDENT)
            await expect(page.locator("#services p")).to_have_text([r["message"] for r in REPORTS])
            await expect(page.locator("#incidents h2")).to_have_text([INCIDENT])
            if path := os.getenv("SCREENSHOT"):
                await page.screenshot(path=path)

            async with acme.subscribe("status://acme/services") as updates:
                await page.get_by_label("Name").fill(MARKUP)
                await page.get_by_label("Message").fill(MARKUP)
                await page.get_by_role("button", name="Send").click()
                await anext(updates)
            await data(acme, "resolve_incident", id=incident["id"])
            await data(acme, "open_incident", title=MARKUP)
        first = page.locator("#services li").first
        await expect(first.locator("h2, p")).to_have_text([MARKUP] * 2)
        await expect(page.locator("#incidents h2")).to_have_text([MARKUP])
        assert await page.locator("li img, li b").count() == 0

        await page.set_viewport_size({"width": 360, "height": 740})
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        assert (await page.request.post(f"{page.url}webhook", data={"name": "x"})).status == 422


async def test_the_page_keeps_up_with_20_updates_a_second_over_a_100_ms_round_trip(browser):
    with webapp() as running:
        async with Distant([running.port]) as distant, agent(running, "acme") as acme:
            page = await visit(browser, distant)
            await sign_in(page, "acme")
            shown, sent = set(), 0

            async def report():
                nonlocal sent
                service = {"name": "api", "status": "up", "message": str(sent := sent + 1)}
                await data(acme, "report_status", service=service)

            async def look():
                shown.update(await page.locator("#services p").all_inner_texts())

            # The updates do not pause until the page has shown ten of them.
            while len(shown) < 10:
                assert sent < 100, shown
                await asyncio.gather(report(), look(), asyncio.sleep(0.05))
            await expect(page.locator("#services p")).to_have_text(str(sent))


async def test_a_page_neither_shows_nor_hears_another_tenant(browser):
    with webapp() as running:
        ours, theirs = await visit(browser, running), await visit(browser, running)
        heard = []
        ours.on("websocket", lambda socket: socket.on("framereceived", lambda f: heard.append(f)))
        await sign_in(ours, "globex")
        await sign_in(theirs, "acme")
        async with agent(running, "acme") as acme, agent(running, "globex") as globex:
            await data(acme, "report_status", service=REPORTS[0])
            await data(acme, "open_incident", title=INCIDENT)
            await expect(theirs.locator("li h2")).to_have_text([INCIDENT, "api"])
            # A notice of those changes would have come before the notice of this one.
            await data(globex, "report_status", service={"name": "mail", "status": "up"})
            await expect(ours.locator("li h2")).to_have_text(["mail"])
    assert sum("notifications/resources/updated" in frame for frame in heard) == 1
    assert not [frame for frame in heard if "acme" in frame or INCIDENT in frame]


async def test_signing_in_and_out_reaches_every_tab(browser):
    with webapp() as running:
        page = await visit(browser, running)
        await page.get_by_label("Key").fill("wrong")
        await page.get_by_role("button", name="Sign in").click()
        await expect(page.get_by_role("alert")).to_have_text("That key was not accepted.")
        await sign_in(page, "acme")
        assert await page.evaluate("document.cookie") == ""
        await page.request.post(f"{page.url}webhook", data=REPORTS[0])
        tab = await page.context.new_page()
        await tab.goto(page.url)
        await expect(tab.locator("li h2")).to_have_text(["api"])

        await page.get_by_role("button", name="Sign out").click()
        await expect(tab.get_by_label("Key")).to_be_visible()
        await sign_in(page, "globex")
        await page.request.post(f"{page.url}webhook", data=REPORTS[1])
        for each in (page, tab):
            await expect(each.locator("li h2")).to_have_text(["checkout"])


async def test_the_page_and_a_chosen_database_outlast_a_restart(browser, tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/board.db"
    with webapp(DATABASE_URL=url) as running:
        page = await visit(browser, running)
        await sign_in(page, "acme")
        await page.request.post(f"{page.url}webhook", data=REPORTS[0])
    await expect(page.locator("#link")).to_have_text("Reconnecting")
    with webapp(port=running.port, DATABASE_URL=url):
        await page.request.post(f"{page.url}webhook", data=REPORTS[1])
        await expect(page.locator("li h2")).to_have_text(["api", "checkout"])


async def test_the_default_database_leaves_nothing_behind(tmp_path):
    with webapp(cwd=tmp_path, TMPDIR=str(tmp_path)) as running:
        async with agent(running, "acme") as acme:
            await data(acme, "report_status", service=REPORTS[0])
        assert list(tmp_path.glob("*/board.db"))
    assert list(tmp_path.iterdir()) == []


def test_the_command_line_lists_it():
    listed = subprocess.run(
        [*MCPWIRE, "list", APP], env=environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert listed.returncode == 0, listed.stderr
    assert "open_incident" in listed.stdout and "status://{tenant}/services" in listed.stdout


async def test_on_stdio_nobody_is_signed_in():
    async with by_cli("webapp/app.py") as client:
        assert await failure(client, "open_incident", title=INCIDENT) == "Unknown key"


async def test_an_export_survives_a_restart(lasting):
    steps = asyncio.Queue()
    with webapp(**lasting, MCPWIRE_SHUTDOWN_GRACE="0.1") as first:
        async with agent(first, "acme") as acme, agent(first, "globex") as globex:
            await data(globex, "open_incident", title="Another tenant's")
            for title in ("=1+1", "a, b", "c", "d", "e"):
                await data(acme, "open_incident", title=title)
            progress = {"progress_callback": lambda *step: steps.put_nowait(step)}
            export = asyncio.create_task(acme.call_tool("export_incidents", **progress))
            await steps.get()
            first.process.terminate()
            await asyncio.to_thread(first.process.wait)
            assert not export.done()
            with webapp(**lasting, port=first.port):
                rows = (await export).content[0].text.splitlines()
    assert rows[:3] == ["id,title,resolved", "2,'=1+1,False", '3,"a, b",False'] and len(rows) == 6
