"""Pages against real workers, Redis and nginx."""

import asyncio
import json
import os
import re
import signal

import pytest
from playwright.async_api import expect

from tests.browser.app import OPERATOR, TOKEN
from tests.browser.support import chart, entry, load_client, nginx, press, serve, sign_in
from tests.deployment.conftest import cluster  # noqa: F401

pytestmark = pytest.mark.anyio

APP = "tests.browser.app:server"


@pytest.fixture
def redis(cluster):  # noqa: F811
    return ["--redis", cluster.url]


async def test_the_console_outlives_one_of_two_workers(page, redis):
    with serve(APP, "--console", "--workers", "2", *redis) as running:
        await page.goto(f"http://{running.address}/")
        await sign_in(page, OPERATOR)
        events = await press(await entry(page, "counted"), "Follow")
        await expect(chart(page, "Subscriptions")).to_have_text("1")
        note = page.locator("#numbers > p")
        await expect(note).to_contain_text("Redis is up")
        first = re.search(r"\d+", await note.inner_text())[0]

        os.kill(int(first), signal.SIGKILL)
        await expect(note).to_contain_text(re.compile(rf"process (?!{first}\b)"))
        await press(await entry(page, "count", number="7"), "Call")
        await expect(events.locator("li")).to_contain_text('"number":7')


async def test_stopping_a_worker_behind_nginx_fails_no_call_of_a_page(page, redis):
    calls = """() => { window.calls = (async () => {
      while (!window.enough) seen.push(+(await text("nap", { seconds: 0.02 })));
    })().catch(onError) }"""
    with (
        serve(APP, *redis) as a,
        serve(APP, *redis) as b,
        nginx(a.address, b.address) as address,
    ):
        await load_client(page, address)
        await page.evaluate(f"void start({json.dumps({'token': TOKEN})})")
        await page.evaluate(
            "void mcp.follow('worker://pid', ([it]) => (window.pid = +it.text), { onError })"
        )
        await page.evaluate(calls)
        await page.wait_for_function("seen.length && window.pid")
        old, new = (a, b) if await page.evaluate("pid") == a.process.pid else (b, a)
        old.process.terminate()
        await asyncio.to_thread(old.process.wait)
        await page.wait_for_function(f"pid === {new.process.pid} && seen.at(-1) === pid")
        assert (
            await page.evaluate("window.enough = true; calls.then(() => errors.map(String))") == []
        )


async def test_behind_nginx_a_server_with_no_auth_keeps_its_numbers(page):
    with serve("examples/ticker.py", "--console") as a, nginx(a.address, a.address) as address:
        await page.goto(f"http://{address}/mcp/console")
        await entry(page, "buy")
        await expect(page.locator("#numbers")).to_contain_text("Not shown")
