"""The console in Chromium.

With SCREENSHOT=docs/img/console.png, the demo's test also renews the picture in the README.
"""

import contextlib
import json
import os
import re
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from fastapi import FastAPI
from playwright.async_api import expect
from pydantic import BaseModel, Field

from mcpwire import Context, Server, ToolError
from tests.browser.app import OPERATOR, TOKEN, Tokens, build
from tests.browser.support import chart, entry, press, serve, sign_in
from tests.support import ROOT, serving, until

pytestmark = pytest.mark.anyio

MARKUP = '<img src="/loaded" onerror="document.title=1"><b>bold</b>'


@contextlib.asynccontextmanager
async def console(page, server):
    async with serving(server.asgi()) as address:
        await page.goto(f"http://{address}/")
        yield address


async def test_the_demo_trades_and_follows_and_loads_nothing_from_elsewhere(page):
    urls, complaints = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("websocket", lambda socket: urls.append(socket.url))
    page.on("console", lambda message: complaints.append(message.text))
    assert "examples/ticker.py --console" in (ROOT / "scripts/demo").read_text()
    with serve("examples/ticker.py", "--console") as running:
        await page.goto(f"http://{running.address}/")
        await expect(page.locator("h1")).to_have_text("ticker 1.0")
        names = ["get_quote", "buy", "portfolio://holdings", "quote://{symbol}", "trade.executed"]
        await expect(page.locator("summary code")).to_have_text(names)

        quote = await press(await entry(page, "quote://{symbol}", symbol="ACME"), "Follow")
        await expect(quote.locator("pre")).not_to_have_text(await quote.locator("pre").inner_text())
        trades = await press(await entry(page, "trade.executed"), "Follow")
        await expect(chart(page, "Subscriptions")).to_have_text("2")
        buy = await press(await entry(page, "buy", symbol="ACME", shares="5"), "Call")
        await buy.get_by_label("Place the order").check()
        if path := os.getenv("SCREENSHOT"):
            await page.set_viewport_size({"width": 1280, "height": 1036})
            await page.evaluate("scrollTo(0, 0)")
            await page.screenshot(path=path)
        await press(buy, "Accept")
        await expect(buy.locator("pre").first).to_contain_text("Bought 5 ACME")
        await expect(trades.locator("li")).to_contain_text('"shares":5')

        await page.set_viewport_size({"width": 390, "height": 800})
        assert await page.evaluate("document.documentElement.scrollWidth") == 390
        await press(quote, "Stop")
        await expect(chart(page, "Subscriptions")).to_have_text("1")
        assert f"http://{running.address}/mcp/console" in running.output
        assert {url.split("/")[2] for url in urls} == {running.address} and complaints == []


async def test_every_text_from_the_server_is_shown_as_text(page):
    about = {"title": MARKUP, "description": MARKUP}
    server = Server(MARKUP, version=MARKUP, instructions=MARKUP, console=True, **about)

    class Marked(BaseModel):
        choice: Literal[MARKUP] = Field(MARKUP, **about)
        text: str = Field(MARKUP, **about)

    server.event("marked", description=MARKUP)(Marked)

    @server.tool(**about)
    async def ask(given: Marked, ctx: Context) -> Marked:
        await ctx.report_progress(1, 2, MARKUP)
        await ctx.elicit(MARKUP, Marked)
        await server.emit(given)
        return given

    @server.tool
    async def fail() -> None:
        raise ToolError(MARKUP)

    @server.prompt(**about)
    @server.resource("page://html", mime_type="text/html", **about)
    async def html() -> str:
        return MARKUP

    urls = []
    page.on("request", lambda request: urls.append(request.url))
    async with console(page, server):
        events = await press(await entry(page, "marked"), "Follow")
        await until(lambda: server.stats()["subscriptions"])
        tool = await press(await entry(page, "ask"), "Call")
        for place in (".asked", ".status", ".about", ".question label", ".question p.hint"):
            await expect(tool.locator(place).first).to_contain_text(MARKUP)
        await expect(tool.locator(".question option").last).to_have_text(MARKUP)
        assert await page.locator("body img, body b").count() == 0
        await press(tool, "Accept")
        for place in (tool.locator("pre").first, events.locator("li")):
            await expect(place).to_contain_text(json.dumps(MARKUP))
        for name, button in (("fail", "Call"), ("page://html", "Read"), ("html", "Get")):
            opened = await press(await entry(page, name), button)
            await expect(opened.locator(".panel")).to_contain_text(MARKUP)
        for place in ("#name", "#version", "#about"):
            await expect(page.locator(place)).to_contain_text(MARKUP)
        assert await page.locator("body img, body b").count() == 0
        assert not [url for url in urls if "loaded" in url]
        # The policy would stop a later mistake too.
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>'")


async def test_a_form_sends_each_type_as_it_was_written_and_leaves_out_the_rest(page):
    server, got = Server("forms", console=True), []

    @server.tool
    async def take(
        big: int,
        ratio: Annotated[float, Field(le=1)],
        rows: list[int],
        side: Literal["buy", "sell"],
        urgent: bool = False,
        note: str | None = None,
    ) -> None:
        got.append((big, ratio, rows, side, urgent, note))

    async with console(page, server):
        tool = await entry(page, "take", big=str(2**63 + 1), ratio="0.5", rows="[1,")
        await tool.get_by_label("side").select_option("sell")
        await tool.get_by_label("urgent").check()
        await press(tool, "Call")
        await expect(tool.locator("textarea:invalid")).to_have_value("[1,")
        await tool.get_by_label("rows").fill("[1, 2]")
        await press(tool, "Call")
        await expect(tool.get_by_role("status")).to_contain_text("Done")
    assert got == [(2**63 + 1, 0.5, [1, 2], "sell", True, None)]


@pytest.mark.parametrize("name", ["greet", "greet_as_task"])
async def test_a_question_is_answered_or_declined(page, name):
    async with console(page, build(console=True)):
        tool = await press(await entry(page, name), "Call")
        await tool.get_by_label("name").fill("Ada")
        await press(tool, "Accept")
        await expect(tool.locator("pre").first).to_have_text("Hello, Ada")
        await press(await press(tool, "Call"), "Decline")
        await expect(tool.locator("pre").first).to_have_text("decline")


@pytest.mark.parametrize("name", ["hold", "hold_as_task"])
async def test_a_call_shows_its_progress_and_can_be_cancelled(page, name):
    async with console(page, server := build(console=True)):
        tool = await press(await entry(page, name), "Call")
        await expect(tool.get_by_role("status")).to_have_text("1 of 2 · Holding")
        await expect(tool.get_by_role("progressbar")).to_have_attribute("value", "1")
        await expect(chart(page, "Tasks" if "task" in name else "Calls in flight")).to_have_text(
            "1"
        )
        await press(await press(tool, "Call"), "Cancel")
        await until(lambda: server.runs == {"hold": 1, "cancelled": 1})


async def test_the_lists_follow_the_server_and_can_be_filtered(page):
    async with console(page, server := build(console=True)):
        tool = await entry(page, "put", name="kept")
        server.add_tool(lambda: 1, name="late_arrival")
        await entry(page, "late_arrival")
        await expect(tool.get_by_label("name")).to_have_value("kept")
        await page.get_by_label("Filter").fill("ARRIV")
        await expect(page.locator("summary code:visible")).to_have_text(["late_arrival"])


async def test_a_caller_sees_only_what_their_token_allows(page):
    server = build(console=True, token_verifier=Tokens())
    server.add_tool(lambda: 1, name="for_operators", scopes=["mcpwire:stats"])
    async with console(page, server):
        await expect(page.locator("#state")).to_have_text("Not signed in")
        await sign_in(page, "wrong")
        await expect(page.locator("#problem")).to_contain_text("token")
        assert await page.locator(".entry").count() == 0 and await page.title() == "MCP console"

        await sign_in(page, OPERATOR)
        await entry(page, "for_operators")
        await expect(chart(page, "Connections")).to_have_text("1")
        stored = "localStorage.length + sessionStorage.length + document.cookie.length"
        assert await page.evaluate(stored) == 0 and OPERATOR not in page.url

        await press(page, "Sign out")
        await sign_in(page, TOKEN)
        await entry(page, "pid")
        await expect(page.locator("#numbers")).to_contain_text(re.compile("Not shown.*:stats"))
        assert await page.locator(".chart").count() == 0
        assert await page.get_by_text("for_operators").count() == 0


async def test_long_numbers_keep_their_digits_and_a_union_takes_plain_text(page):
    server, got, big = Server("exact", console=True), [], 2**63 - 1
    price = "12345678.123456789012"

    @server.event("made")
    class Made(BaseModel):
        id: int

    @server.tool
    async def make(price: Decimal, word: int | str, count: int | str, id: int = big) -> Made:
        got.append((price, word, count, id))
        await server.emit(Made(id=id))
        return Made(id=id)

    async with console(page, server):
        events = await press(await entry(page, "made"), "Follow")
        await until(lambda: server.stats()["subscriptions"])
        tool = await press(await entry(page, "make", price=price, word="abc", count="5"), "Call")
        for place in (tool.locator(".folded pre"), events.locator("li")):
            await expect(place).to_contain_text(str(big))
    assert got == [(Decimal(price), "abc", 5, big)]


@pytest.mark.parametrize(("variable", "name"), [("{name}", "a+b=@c"), ("{+name}", "c++/r&d e")])
async def test_a_template_is_followed_as_its_server_spells_it(page, variable, name):
    server, values = Server("spelt", console=True), {name: 1}

    @server.resource(f"value://{variable}")
    async def value(name: str) -> int:
        return values[name]

    async with console(page, server):
        followed = await press(await entry(page, f"value://{variable}", name=name), "Follow")
        await expect(followed.locator("pre")).to_have_text("1")
        values[name] = 2
        server.notify_updated(f"value://{name}")
        await expect(followed.locator("pre")).to_have_text("2")


async def test_a_tool_that_leaves_the_list_keeps_its_call_and_its_result(page):
    async with console(page, server := build(console=True)):
        tool = await press(await entry(page, "hold"), "Call")
        await until(lambda: server.runs["hold"])
        server.remove_tool("hold")
        await expect(tool).to_have_class(re.compile("outdated"))
        server.gate.set()
        await expect(tool.locator("pre").first).to_have_text(str(os.getpid()))
        server.add_tool(lambda: 1, name="late_arrival")
        await entry(page, "late_arrival")
        await tool.locator("summary code").click()
        await expect(tool).to_have_count(0)


async def test_it_works_at_the_root_of_a_mounted_app(page):
    (app := FastAPI()).mount("/mcp", build(console=True).asgi(path="/"))
    async with serving(app) as address:
        await page.goto(f"http://{address}/mcp/console")
        await press(await entry(page, "pid"), "Call")
        await expect(page.locator("#stuck")).to_have_count(0)
        default = """async () => { const { connect } = await import("/mcp/client.js");
          return new Promise((onState) => connect({ onState })) }"""
        assert await page.evaluate(default) == "open"


async def test_it_says_what_to_set_when_the_guard_refuses_its_script(page):
    app = build(console=True).asgi()

    async def by_another_name(scope, receive, send):
        headers = dict(scope["headers"]) | {b"host": b"box.test"}
        await app(
            {**scope, "headers": [*headers.items()], "server": ("0.0.0.0", 80)}, receive, send
        )

    async with serving(by_another_name, lifespan="off") as address:
        await page.goto(f"http://{address}/")
        await expect(page.get_by_text("allowed_hosts")).to_be_visible()
