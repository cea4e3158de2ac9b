"""What did not run is sent again, what may have run never is, and subscriptions outlive faults."""

import asyncio
import contextlib
import signal
import sys
import time
from pathlib import Path

import httpx2
import pytest
from starlette.responses import PlainTextResponse

from mcpwire import Client, ConnectionClosedError, Context, Limits, MCPError, RateLimitError, Server
from tests.client import peer
from tests.client.network import Proxy
from tests.client.test_client import ERAS, URLS, text
from tests.client.test_failures import SERVE, start_holding
from tests.deployment.cluster import Cluster
from tests.support import MCPWIRE, PATIENCE, environment, launched, serving, until
from tests.wire.requests import stateless

pytestmark = pytest.mark.anyio
everywhere = pytest.mark.parametrize(
    ("url", "mode"), [(url, mode) for url in URLS.values() for mode in ERAS]
)


class Gate:
    """Refuses the next requests whose body has `marker` in it, as a proxy would."""

    def __init__(self, app):
        self.app, self.marker, self.refusals, self.times = app, b"tools/call", [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        first = [await receive()]
        if self.marker in scope["method"].encode() + first[0].get("body", b""):
            self.times.append(time.monotonic())
            if self.refusals:
                status, headers = self.refusals.pop(0)
                return await PlainTextResponse("Not now", status, headers)(scope, receive, send)

        async def again():
            return first.pop() if first else await receive()

        return await self.app(scope, again, send)


@contextlib.asynccontextmanager
async def gated(url=URLS["http"], server=None, **options):
    gate = Gate((server or peer.build()).asgi())
    async with serving(gate) as address, Client(url.format(address), **options) as client:
        yield gate, client


@everywhere
async def test_a_subscribe_then_read_loop_survives_a_rolling_deploy(url, mode):
    with contextlib.ExitStack() as stack:
        old, new = [stack.enter_context(launched(*SERVE)) for _ in range(2)]
        async with (
            Proxy([old.port]) as proxy,
            Client(url.format(proxy.address), mode=mode) as client,
            client.subscribe("note://a") as updates,
            Client(f"ws://{old.address}/mcp") as other,
        ):
            # It keeps the old worker in its grace period, in which it refuses all new work.
            held = await start_holding(other, "x")
            old.process.terminate()
            async with httpx2.AsyncClient(trust_env=False) as web:
                while (
                    await web.post(f"http://{old.address}/mcp", **stateless("tools/list"))
                ).is_success:
                    pass
            reading = asyncio.create_task(client.read_resource("note://a"))
            assert not (await asyncio.wait([reading], timeout=0.5))[0]
            proxy.ports = [new.port]
            assert (await reading).text == "About a" and not held.done()
            old.process.kill()
            await asyncio.gather(held, return_exceptions=True)
            assert (await client.read_resource(await anext(updates))).text == "About a"


@everywhere
async def test_a_call_during_a_restart_waits_for_the_server(url, mode):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(launched(*SERVE))
        async with Client(url.format(first.address), mode=mode) as client:
            first.process.terminate()
            await asyncio.to_thread(first.process.wait)
            call = asyncio.create_task(text(client, "echo", text="hi"))
            await asyncio.to_thread(stack.enter_context, launched(*SERVE, port=first.port))
            assert await call == "hi"


@everywhere
async def test_subscribing_is_the_first_thing_after_a_restart(url, mode):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(launched(*SERVE))
        async with Client(url.format(first.address), mode=mode) as client:
            first.process.kill()
            first.process.wait()
            stack.enter_context(launched(*SERVE, port=first.port))
            async with client.subscribe("note://a") as updates:
                await client.call_tool("touch", {"uri": "note://a"})
                assert await anext(updates) == "note://a"


@everywhere
async def test_a_server_that_stays_away_fails_the_call_as_not_run(url, mode):
    with launched(*SERVE) as server:
        async with Client(url.format(server.address), mode=mode, retry_seconds=0.5) as client:
            server.process.terminate()
            await asyncio.to_thread(server.process.wait)
            with pytest.raises(ConnectionClosedError, match="Cannot connect") as caught:
                await client.call_tool("pid")
    assert not caught.value.may_have_run


@everywhere
async def test_a_call_that_a_shutdown_cuts_short_is_not_sent_again(url, mode):
    with launched(*SERVE, MCPWIRE_SHUTDOWN_GRACE="0.2") as old, launched(*SERVE) as new:
        async with (
            Proxy([old.port]) as proxy,
            Client(url.format(proxy.address), mode=mode) as client,
        ):
            held = await start_holding(client, "x")
            proxy.ports = [new.port]
            old.process.terminate()
            with pytest.raises(MCPError, match="cut the call short") as caught:
                await held
            await asyncio.to_thread(old.process.wait)
            assert (await client.call_tool("history")).structured_content["started"] == []
    assert caught.value.may_have_run


async def test_any_client_can_tell_a_refusal_from_a_call_cut_short():
    hang = stateless("tools/call", {"name": "hold", "arguments": {"name": "x"}})
    with launched(*SERVE, MCPWIRE_SHUTDOWN_GRACE="2") as server:
        url = f"http://{server.address}/mcp"
        async with (
            httpx2.AsyncClient(trust_env=False, timeout=PATIENCE) as web,
            Client(url) as client,
        ):
            running = asyncio.create_task(web.post(url, **hang))
            while not (await client.call_tool("history")).structured_content["started"]:
                pass
            server.process.terminate()
            while (refused := await web.post(url, **stateless("tools/list"))).is_success:
                pass
            cut = await running
    assert (refused.json()["error"]["ran"], refused.headers["retry-after"]) == (False, "1")
    assert cut.status_code == 503 and "ran" not in cut.json()["error"]
    assert "retry-after" not in cut.headers


@pytest.mark.parametrize("url", URLS.values())
async def test_a_tool_that_lets_out_another_servers_refusal_runs_once(url):
    inner, outer, runs = peer.build(limits=Limits(max_in_flight=1)), Server("outer"), []

    @outer.tool
    async def relay(limited: bool) -> None:
        runs.append(limited)
        if limited:
            raise RateLimitError(1)
        await behind.call_tool("pid")

    async with (
        Client(inner, retry_seconds=0) as behind,
        serving(outer.asgi()) as address,
        Client(url.format(address)) as client,
    ):
        held = await start_holding(behind, "x")
        for limited in (False, True):
            with pytest.raises(MCPError, match="Too many") as caught:
                await client.call_tool("relay", {"limited": limited})
            assert caught.value.may_have_run
        held.cancel()
    assert runs == [False, True]


async def test_calls_past_the_limit_in_flight_wait_their_turn():
    server = Server("narrow", limits=Limits(max_in_flight=2))

    @server.tool
    async def nap(number: int) -> int:
        await asyncio.sleep(0.05)
        return number

    async with Client(server) as client:
        naps = (text(client, "nap", number=number) for number in range(6))
        assert await asyncio.gather(*naps) == [*"012345"]


@pytest.mark.parametrize("url", [URLS["http"], URLS["sse"]])
async def test_a_proxys_invitation_is_taken_and_its_other_errors_are_not_retried(url):
    async with gated(url) as (gate, client):
        gate.refusals = [(429, {}), (503, {"Retry-After": "1"})]
        assert await text(client, "echo", text="hi") == "hi"
        assert gate.times[2] - gate.times[1] >= 1
        for status, headers in [
            (500, {}),
            (502, {}),
            (503, {}),
            (504, {}),
            (429, {"Retry-After": "600"}),
        ]:
            gate.refusals, gate.times = [(status, headers)], []
            with pytest.raises(ConnectionClosedError, match=f"HTTP {status}") as caught:
                await client.call_tool("pid")
            assert (len(gate.times), caught.value.may_have_run) == (1, status != 429)


@pytest.mark.parametrize("url", [URLS["http"], URLS["sse"]])
async def test_an_answer_is_retried_and_its_call_ends_if_it_cannot_be_delivered(url):
    answer = {"action": "accept", "content": {"word": "a"}}
    options = {"elicitation_callback": lambda *_: answer, "retry_seconds": 1}
    async with gated(url, mode="legacy", **options) as (gate, client):
        gate.marker, gate.refusals = b'"action"', [(503, {}), (502, {})]
        assert await text(client, "chatter", mark="x") == "aa"
        gate.refusals = [(503, {})] * 100
        with pytest.raises(ConnectionClosedError, match=r"did not reach.*HTTP 503"):
            await client.call_tool("chatter", {"mark": "x"})
        assert await text(client, "echo", text="hi") == "hi"


async def test_an_answer_outlasts_a_redis_that_restarts_empty():
    def answer(client, params):
        cluster.kill_redis()
        restarts.append(asyncio.create_task(asyncio.to_thread(cluster.start_redis)))
        return {"action": "accept", "content": {"word": "a"}}

    with Cluster() as cluster:
        cluster.start_redis()
        server, restarts = cluster.enter_context(launched(*SERVE, MCPWIRE_REDIS=cluster.url)), []
        url = f"http://{server.address}/mcp"
        async with Client(url, mode="legacy", elicitation_callback=answer) as client:
            assert await text(client, "chatter", mark="x") == "aa"
        await asyncio.gather(*restarts)


async def test_resuming_is_retried_and_a_failure_at_it_says_that_the_call_ran():
    server = peer.build()

    @server.tool
    async def hang_up(ctx: Context) -> str:
        await ctx.close_sse_stream()
        await asyncio.sleep(0.2)
        return "done"

    async with gated(server=server, mode="legacy", retry_seconds=2) as (gate, client):
        gate.marker, gate.refusals = b"GET", [(503, {}), (502, {})]
        assert await text(client, "hang_up") == "done"
        gate.refusals = [(429, {})] * 100
        with pytest.raises(ConnectionClosedError, match="HTTP 429") as caught:
            await client.call_tool("hang_up")
    assert caught.value.may_have_run


async def test_a_watch_reads_again_but_not_for_ever(monkeypatch):
    monkeypatch.setattr("mcpwire._client.updates._REREAD_SECONDS", 1)
    async with gated() as (gate, client), client.watch("note://a", "note://b") as contents:
        gate.marker, gate.refusals = b"resources/read", [(502, {})] * 2
        assert (await anext(contents))[1].text == "About a"
        gate.refusals = [(504, {})] * 100
        with pytest.raises(ConnectionClosedError, match="HTTP 504"):
            await anext(contents)


@everywhere
async def test_a_long_outage_under_a_subscription_is_logged_once(url, mode, monkeypatch, caplog):
    monkeypatch.setattr("mcpwire._client.failures._LONG_OUTAGE", 0.2)
    with launched(*SERVE) as server:
        async with (
            Client(url.format(server.address), mode=mode) as client,
            client.subscribe("note://a"),
        ):
            server.process.kill()
            await until(lambda: "Still trying to" in caplog.text)
            await asyncio.sleep(1)
    assert caplog.text.count("Still trying to") == 1


async def test_a_subscriber_that_enters_as_another_leaves_is_not_left_deaf():
    server = peer.build()
    async with (
        serving(server.asgi()) as address,
        Proxy([int(address.partition(":")[2])]) as proxy,
        Client(f"http://{proxy.address}/mcp", mode="legacy") as client,
    ):
        proxy.jitter = 0.01
        for number in range(20):
            uri, leaving = f"note://{number}", contextlib.AsyncExitStack()
            await leaving.enter_async_context(client.subscribe(uri))
            left = asyncio.create_task(leaving.aclose())
            await asyncio.sleep(0.001)
            async with client.subscribe(uri) as updates:
                await left
                server.notify_updated(uri)
                assert await asyncio.wait_for(anext(updates), PATIENCE) == uri


@pytest.mark.parametrize(
    ("url", "mode"), [(URLS["http"], ERAS[0]), (URLS["http"], ERAS[1]), (URLS["sse"], ERAS[0])]
)
async def test_silenced_connections_are_noticed_and_their_calls_end(url, mode):
    server = peer.build(limits=Limits(keepalive_interval=0.5))
    async with (
        serving(server.asgi()) as address,
        Proxy([int(address.partition(":")[2])]) as proxy,
        Client(url.format(proxy.address), mode=mode) as client,
        client.subscribe("note://a") as updates,
        asyncio.timeout(2 * PATIENCE),
    ):
        streaming = await start_holding(client, "x")
        await client.call_tool("pid")
        proxy.silence()
        # This one takes a connection from the pool, and no response ever begins.
        swallowed = asyncio.create_task(client.call_tool("pid"))
        assert await anext(updates) == "note://a"
        server.notify_updated("note://a")
        assert await anext(updates) == "note://a"
        with pytest.raises(ConnectionClosedError, match="silent"):
            await swallowed
        await client.call_tool("release", {"name": "x"})
        if (url, mode) == (URLS["http"], ERAS[0]):
            assert (await streaming).text == "x"
        else:
            with pytest.raises(ConnectionClosedError, match="silent"):
                await streaming


@pytest.mark.parametrize("url", [URLS["http"], URLS["sse"]])
async def test_a_tool_that_blocks_its_server_is_not_taken_for_a_silenced_stream(url, tmp_path):
    (app := tmp_path / "app.py").write_text("""
import asyncio, time
from mcpwire import Context, Server
server = Server("blocking")
@server.tool
async def block(ctx: Context) -> str:
    await ctx.report_progress(1)
    await asyncio.sleep(0.1)
    time.sleep(9)
    await asyncio.sleep(2)
    return "done"
""")
    with launched(
        *MCPWIRE, "serve", app, "--port", "{port}", MCPWIRE_KEEPALIVE_INTERVAL="0.5"
    ) as server:
        async with Client(url.format(server.address)) as client:
            assert (await client.call_tool("block", {}, None, lambda *_: None)).text == "done"


async def test_a_call_on_a_server_that_never_wakes_ends_all_the_same(monkeypatch):
    monkeypatch.setattr("mcpwire._client.streams._SHORTEST_SILENCE", 0.5)
    with launched(*SERVE, MCPWIRE_KEEPALIVE_INTERVAL="0.2") as server:
        async with Client(f"http://{server.address}/mcp") as client:
            held = await start_holding(client, "x")
            server.process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(ConnectionClosedError, match="silent") as caught:
                    await asyncio.wait_for(held, PATIENCE)
            finally:
                server.process.send_signal(signal.SIGCONT)
    assert caught.value.may_have_run


async def test_a_request_that_crosses_the_closing_of_its_socket_is_sent_again():
    with launched(*SERVE) as old, launched(*SERVE) as new:
        async with Proxy([old.port]) as proxy, Client(f"ws://{proxy.address}/mcp") as client:
            proxy.ports, proxy.swallows_next = [new.port], True
            call = asyncio.create_task(text(client, "pid"))
            await until(lambda: not proxy.swallows_next)
            old.process.terminate()
            assert await call == str(new.process.pid)


async def test_a_bridge_asks_again_for_a_subscription_that_its_server_has_come_to_refuse(tmp_path):
    (app := tmp_path / "app.py").write_text(f"""
import os
from tests.client.peer import server
server.on_subscribe(lambda uri, ctx: not os.path.exists({str(closed := tmp_path / "closed")!r}))
""")
    async with (
        Client([*MCPWIRE, "bridge", str(app)], env=environment()) as client,
        client.subscribe("note://a") as updates,
        asyncio.timeout(PATIENCE),
    ):
        closed.touch()
        with pytest.raises(MCPError):
            await client.call_tool("crash")
        assert await anext(updates) == "note://a"
        closed.unlink()
        assert await anext(updates) == "note://a"
        await client.call_tool("touch", {"uri": "note://a"})
        assert await anext(updates) == "note://a"


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
async def test_the_system_watches_the_connection_of_a_call_that_has_no_stream():
    def timers():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        return {
            row[5][:2] for row in rows if row[2].endswith(f":{server.port:04X}") and row[3] == "01"
        }

    with launched(*SERVE) as server:
        async with Client(f"http://{server.address}/mcp"):
            # Timer 02 is the one for keep-alive probes.
            await until(lambda: timers() == {"02"})


async def test_a_call_on_sse_outlives_two_sessions_that_end_before_it():
    server, refused = Server("a"), []
    inner = server.asgi()

    @server.tool
    async def hello() -> str:
        return "hi"

    async def app(scope, receive, send):
        if scope.get("method") != "POST":
            return await inner(scope, receive, send)
        event = await receive()
        while event.get("more_body"):
            more = await receive()
            event = {**more, "body": event["body"] + more["body"]}
        if b"tools/call" in event["body"] and len(refused) < 2:
            refused.append(scope["query_string"])
            scope = {**scope, "query_string": scope["query_string"] + b"gone"}

        async def again():
            return event

        return await inner(scope, again, send)

    async with serving(app) as address, Client(f"http://{address}/mcp/sse") as client:
        assert (await client.call_tool("hello")).content[0].text == "hi"
    assert len(set(refused)) == 2
