"""The JavaScript client in Chromium, against a server in this process."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect
from pydantic import BaseModel
from starlette.responses import HTMLResponse

from mcpwire import Limits, MCPError, RateLimitError
from tests.browser.app import TOKEN, Tokens, build
from tests.browser.support import (
    EVENTS,
    FOLLOW,
    Distant,
    connected,
    frames_of,
    port_of,
    press,
    serve,
)
from tests.client.network import Proxy
from tests.support import ROOT, serving, until

pytestmark = pytest.mark.anyio


def put(server, value, name="a"):
    server.values[name] = value
    server.notify_updated(f"value://{name}")


async def subscribed(server, count=1):
    await until(lambda: server.stats()["subscriptions"] >= count)


async def test_fifty_follows_and_a_call_share_one_socket_whose_url_has_no_token(page):
    server, urls = build(token_verifier=Tokens()), []
    page.on("websocket", lambda socket: urls.append(socket.url))
    async with connected(page, server, json.dumps({"token": TOKEN})) as address:
        await page.evaluate("""() => { for (let n = 0; n < 50; n++)
            mcp.follow(`value://${n}`, ([{ text }]) => (seen[n] = +text)) }""")
        await page.evaluate("mcp.call('put', { name: '49', value: 7 })")
        await page.wait_for_function("seen.join() === [...Array(49).fill(0), 7].join()")
        assert await page.evaluate("mcp.read('value://49').then(([each]) => each.text)") == "7"
    assert urls == [f"ws://{address}/mcp/"]


@pytest.mark.parametrize("options", ["{}", "{ token: 'wrong' }", "{ token: async () => 'wrong' }"])
async def test_a_page_that_is_not_signed_in_is_told_so(page, options):
    async with connected(page, build(token_verifier=Tokens()), options):
        [(state, why)] = await page.evaluate("states")
        assert state == "unauthorized" and "token" in why
        failure = await page.evaluate("failure(mcp.call('pid'))")
        assert (failure["code"], failure["mayHaveRun"]) == (-31003, False)


async def test_a_refused_token_is_asked_for_once_more_and_a_failure_to_get_one_is_retried(page):
    tokens = f"[() => Promise.reject(Error('offline')), () => 'stale', () => {json.dumps(TOKEN)}]"
    options = f"{{ token: ((left) => () => left.shift()())({tokens}) }}"
    async with connected(page, build(token_verifier=Tokens()), options):
        await page.wait_for_function("mcp.state === 'open'")
        first, second = await page.evaluate("states")
    assert first == ["reconnecting", "The page could not get a token: offline"]
    assert second == ["open", None]


async def test_a_server_that_is_down_is_waited_for_and_a_lost_log_is_a_gap(page):
    first, second = build(token_verifier=Tokens()), build(token_verifier=Tokens())
    async with connected(page, first, json.dumps({"token": TOKEN})) as address:
        await page.evaluate(EVENTS, {})
        await subscribed(first)
        await page.evaluate("mcp.call('count', { number: 1 })")
        await page.wait_for_function("seen.length")
    await page.wait_for_function("states.at(-1)[1] === 'The server cannot be reached'")
    await page.evaluate("void mcp.call('count', { number: 2 })")
    async with serving(second.asgi(), port_of(address)):
        await page.wait_for_function("seen.includes('gap')")
        await page.evaluate("mcp.call('count', { number: 3 })")
        await page.wait_for_function("seen.includes(3)")
        assert await page.evaluate("seen.filter((each) => each !== 2)") == [1, "gap", 3]
        assert {state for state, _ in await page.evaluate("states")} == {"open", "reconnecting"}


async def test_an_expiring_token_is_replaced_while_its_call_runs_on(page):
    server = build(token_verifier=Tokens())
    options = f"{{ token: async () => (states.length ? {json.dumps(TOKEN)} : 'brief:1') }}"
    async with connected(page, server, options):
        await page.evaluate(f"window.held = text('hold'); {FOLLOW}")
        await page.wait_for_function("states.length > 2 && mcp.state === 'open'")
        put(server, 5)
        await page.wait_for_function("seen.includes(5)")
        server.gate.set()
        assert (await page.evaluate("held")).isdigit()
        await until(lambda: server.stats()["connections"]["websocket"] == 1)
        assert await page.evaluate("errors") == [] and server.runs == {"hold": 1}


@pytest.mark.parametrize("tool", ["greet", "greet_as_task"])
async def test_progress_and_questions_reach_the_page(page, tool):
    call = """(tool) => text(tool, {}, { onProgress: (step) => seen.push(step),
      onQuestion: async ({ message }) => ({ action: "accept", content: { name: message } }) })"""
    async with connected(page, build()):
        assert await page.evaluate(call, tool) == "Hello, Who are you?"
        assert await page.evaluate("seen[0]") == {"progress": 1, "total": 2, "message": "Asking"}
        assert (await page.evaluate("failure(mcp.call('greet'))"))["code"] == -32021


@pytest.mark.parametrize("tool", ["hold", "hold_as_task"])
async def test_an_abort_cancels_the_call_on_the_server(page, tool):
    call = """(tool) => { const stop = new AbortController(), { signal } = stop;
      return failure(mcp.call(tool, {}, { signal, onProgress: () => stop.abort() })) }"""
    async with connected(page, server := build()):
        assert (await page.evaluate(call, tool))["name"] == "AbortError"
        await until(lambda: server.runs["cancelled"])


async def test_a_cut_call_is_not_sent_again_and_subscriptions_catch_up(page):
    async with connected(page, server := build(), through=Proxy) as proxy:
        await page.evaluate(f"window.held = failure(mcp.call('hold')); {FOLLOW}")
        await page.wait_for_function("seen.length")
        ports, proxy.ports = proxy.ports, []
        proxy.cut()
        failure = await page.evaluate("held")
        put(server, 9)
        proxy.ports = ports
        await page.wait_for_function("seen.at(-1) === 9")
        assert (failure["code"], failure["mayHaveRun"]) == (-31002, True)
        assert await page.evaluate("text('runs')") == "1"


async def test_a_call_that_was_refused_before_it_ran_is_sent_again(page):
    server, sent = build(limits=Limits(max_in_flight=1)), frames_of(page)
    async with connected(page, server):
        await page.evaluate("void (window.both = Promise.all([text('hold'), text('runs')]))")
        await until(lambda: sum('"runs"' in frame for frame in sent) > 1)
        server.gate.set()
        assert (await page.evaluate("both"))[1] == "1"


async def test_a_tools_own_error_is_never_taken_for_a_refusal(page):
    server = build()

    @server.tool
    async def fail() -> None:
        server.runs["fail"] += 1
        raise MCPError(-31002, "The server is shutting down")

    async with connected(page, server):
        assert (await page.evaluate("failure(mcp.call('fail'))"))["mayHaveRun"]
        assert server.runs["fail"] == 1 and await page.evaluate("states.length") == 1


async def test_a_socket_that_goes_silent_is_replaced(page):
    await page.clock.install()
    async with connected(page, server := build(), through=Proxy) as proxy:
        await page.evaluate(FOLLOW)
        await page.wait_for_function("seen.length")
        for _ in range(4):
            await page.clock.run_for(15_000)
            await page.evaluate("mcp.call('pid')")
        assert await page.evaluate("states.length") == 1
        proxy.silence()
        put(server, 3)
        await page.clock.run_for(45_000)
        await page.wait_for_function("seen.at(-1) === 3")
        assert await page.evaluate("states[1]") == ["reconnecting", "The server does not answer"]


async def test_a_follower_keeps_up_with_updates_that_outrun_the_round_trip(page):
    server, flying, most = build(), set(), []

    def sent(frame):
        if (message := json.loads(frame))["method"] == "resources/read":
            flying.add(message["id"])
            most.append(len(flying))

    def watch(socket):
        socket.on("framesent", sent)
        socket.on("framereceived", lambda frame: flying.discard(json.loads(frame).get("id")))

    page.on("websocket", watch)
    async with connected(page, server, through=Distant):
        await page.evaluate(FOLLOW)
        while await page.evaluate("new Set(seen).size") < 6:
            put(server, server.values["a"] + 1)
            await asyncio.sleep(0.02)
        put(server, 10**6)
        await page.wait_for_function("seen.at(-1) === 1e6")
        seen = await page.evaluate("seen")
    assert seen == sorted(seen) and max(most) == 1


async def test_a_read_that_fails_is_reported_and_made_again(page):
    server, failures = build(), [RateLimitError(1)]

    @server.middleware
    async def limit(ctx, call_next):
        if ctx.method == "resources/read" and failures:
            raise failures.pop()
        return await call_next(ctx)

    async with connected(page, server):
        await page.evaluate(FOLLOW)
        await page.wait_for_function("seen.length")
        assert await page.evaluate("errors.map((each) => each.data)") == [{"retryAfter": 1}]


async def test_a_refused_subscription_is_reported_and_not_made_again(page):
    server, asked = build(), []

    @server.on_subscribe
    async def refuse(uri, ctx):
        asked.append(uri)
        return False

    async with connected(page, server, through=Proxy) as proxy:
        await page.evaluate(FOLLOW)
        await page.wait_for_function("errors[0]?.code === -31003 && errors[0].ended")
        proxy.cut()
        await page.wait_for_function("states.length === 3")
        await page.evaluate("mcp.call('pid')")
        assert len(asked) == 1


async def test_stopping_and_closing_leave_nothing_on_the_server(page):
    async with connected(page, server := build()):
        await page.evaluate("""() => { window.stops = [
          mcp.follow("value://a", () => {}), mcp.events("counted", {}, () => {}) ] }""")
        await subscribed(server, 2)
        await page.evaluate("stops.forEach((stop) => stop())")
        await until(lambda: server.stats()["subscriptions"] == 0)
        await page.evaluate(f"{FOLLOW}; window.held = failure(mcp.call('hold')); mcp.close()")
        await until(lambda: server.stats()["connections"]["websocket"] == 0)
        assert await page.evaluate("held.then(({ name }) => [name, mcp.state, errors])") == [
            "MCPError",
            "closed",
            [],
        ]


async def test_events_are_filtered_lose_their_repeats_and_start_from_a_saved_cursor(page):
    count = "([number, kind, id]) => mcp.call('count', { number, kind, id })"
    async with connected(page, server := build()):
        await page.evaluate(EVENTS, {"filters": {"kind": "odd"}})
        await subscribed(server)
        for event in ([1, "odd", "a"], [1, "odd", "a"], [2, "even", "b"], [3, "odd", "c"]):
            await page.evaluate(count, event)
        await page.wait_for_function("seen.includes(3)")
        assert await page.evaluate("seen.splice(0)") == [1, 3]
        await page.evaluate(count, [4, "even", "d"])
        await page.evaluate(EVENTS, {"cursor": await page.evaluate("cursor")})
        await page.wait_for_function("seen.join() === '4'")


async def test_events_with_no_stream_are_polled(page):
    server, sent = build(), frames_of(page)

    @server.event("polled", delivery=["poll"])
    class Polled(BaseModel):
        number: int

    async with connected(page, server):
        await page.evaluate(EVENTS, {"name": "polled"})
        await until(lambda: any("events/poll" in frame for frame in sent))
        await page.evaluate("mcp.call('pid')")
        await server.emit(Polled(number=8))
        await page.wait_for_function("seen.join() === '8'")


async def test_a_page_of_another_origin_loads_the_client_and_learns_of_a_refusal(page):
    script = """async ([from, token]) => { const { connect } = await import(from);
      return new Promise((onState) => connect({ token, onState })) }"""
    async with (
        serving(build().asgi()) as home,
        serving(build(token_verifier=Tokens()).asgi()) as api,
    ):
        await page.goto(f"http://{home}/mcp/blank")
        assert await page.evaluate(script, [f"http://{api}/mcp/client.js", TOKEN]) == "open"
        assert await page.evaluate(script, [f"http://{api}/mcp/client.js", "x"]) == "unauthorized"


async def test_the_page_in_the_manual_works(page):
    html = re.search(r"```html\n(.*?)```", (ROOT / "docs/browsers.md").read_text(), re.DOTALL)[1]
    page.on("dialog", lambda dialog: dialog.accept())
    with serve("examples/ticker.py") as ticker:
        site = HTMLResponse(html.replace("127.0.0.1:8000", ticker.address))
        async with serving(site, lifespan="off") as address:
            await page.goto(f"http://{address}/")
            await expect(page.locator("#price")).to_have_text(re.compile(r"\d"))
            await press(page, "Buy 5")
            await expect(page.locator("#trade")).to_have_text("5 bought")


async def test_arguments_are_sent_as_they_were_when_the_page_called(page):
    calls = """() => { const form = { name: "a", value: JSON.rawJSON("9007199254740993") };
      const first = mcp.call("put", form);
      Object.assign(form, { name: "b", value: 2 });
      return Promise.all([first, mcp.call("put", form)]) }"""
    async with connected(page, server := build()):
        await page.evaluate(calls)
    assert server.values == {"a": 2**53 + 1, "b": 2}


@pytest.mark.parametrize("tool", ["greet", "greet_as_task"])
async def test_a_question_that_gets_no_answer_is_cancelled(page, tool):
    async with connected(page, build()):
        await page.evaluate("(it) => void text(it, {}, { onQuestion() {} }).then(onError)", tool)
        await page.wait_for_function("errors[0] === 'cancel'")


async def test_a_task_is_polled_when_there_is_no_room_to_listen_to_it(page):
    async with connected(page, server := build(limits=Limits(max_subscriptions=1))):
        await page.evaluate(FOLLOW)
        await subscribed(server)
        await page.evaluate("void text('hold_as_task', {}, { onProgress: onError }).then(onError)")
        await page.wait_for_function("errors.length")
        server.gate.set()
        await page.wait_for_function("errors[1] > 0")
