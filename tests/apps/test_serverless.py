"""`stateless_http`: session-era clients on instances that share nothing."""

import asyncio
import contextlib
import itertools

import pytest
from pydantic import BaseModel

from mcpwire import Client, Context, Server
from tests.deployment.cluster import Cluster
from tests.deployment.peers import HELLO, Peer, client, http, request, text
from tests.features.common import refusal, text_of
from tests.support import MCPWIRE, PATIENCE, launched, serving

pytestmark = pytest.mark.anyio


class Yes(BaseModel):
    ok: bool


def instance(**options):
    server = Server("edge", **options)
    server.add_resource("a://b", lambda: "read")

    @server.tool
    async def work(ctx: Context) -> dict[str, str]:
        await ctx.info("Not offered")
        await ctx.close_sse_stream()
        await ctx.report_progress(1)
        return {"version": ctx.protocol_version}

    @server.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Sure?", Yes)).action

    return server


# For `mcpwire serve`.
server = instance()


def balanced():
    """Each request goes to the next of three instances."""
    apps = itertools.cycle([instance(stateless_http=True).asgi() for _ in range(3)])

    async def app(scope, receive, send):
        await next(apps)(scope, receive, send)

    return serving(app, lifespan="off")


@pytest.mark.parametrize("mode", ["2025-03-26", "2025-06-18", "2025-11-25"])
async def test_any_instance_serves_any_request_and_offers_only_what_works(mode):
    logs, steps = [], []
    options = {"logging_callback": logs.append, "elicitation_callback": lambda *_: None}
    async with balanced() as address, Client(f"http://{address}/mcp", mode=mode, **options) as peer:
        assert peer.server_capabilities == {
            "tools": {"listChanged": False},
            "prompts": {"listChanged": False},
            "resources": {"listChanged": False, "subscribe": False},
            "completions": {},
        }
        for _ in range(3):
            result = await peer.call_tool("work", progress_callback=lambda *p: steps.append(p))
            assert mode in text_of(result)
            assert (result.structured_content is None) == (mode == "2025-03-26")
        assert (await peer.read_resource("a://b")).contents[0].text == "read"
        assert "stateless_http" in text_of(await peer.call_tool("ask"), error=True)
        for method in ("resources/subscribe", "logging/setLevel"):
            error = await refusal(peer.request(method, {"uri": "a://b", "level": "info"}))
            assert error.code == -32601 and "stateless_http" in error.message
    assert (logs, len(steps)) == ([], 3)


async def test_there_is_no_session_id_and_a_stale_one_is_ignored():
    async with balanced() as address, http(base_url=f"http://{address}") as web:
        opened = await web.post("/mcp", json=request("initialize", HELLO))
        assert opened.status_code == 200 and "mcp-session-id" not in opened.headers
        stale = {"Mcp-Session-Id": "from-before-the-switch"}
        batch = await web.post("/mcp", json=[request("ping"), request("ping")], headers=stale)
        assert [each["result"] for each in batch.json()] == [{}, {}]
        ready = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        assert (await web.post("/mcp", json=ready)).status_code == 202
        for method, path in [("GET", "/mcp"), ("DELETE", "/mcp"), ("GET", "/mcp/sse")]:
            answer = await web.request(method, path, headers=stale)
            assert answer.status_code == 405 and "stateless_http" in answer.text


async def test_a_websocket_keeps_its_session():
    async with balanced() as address, Peer("ws-session", address) as peer:
        assert "result" in await peer.subscribe("a://b")


async def test_with_redis_sse_is_served():
    with Cluster() as cluster:
        cluster.start_redis()
        one, other = (instance(stateless_http=True, redis=cluster.url).asgi() for _ in range(2))
        async with serving(one) as first, serving(other) as second, Peer("sse", first) as peer:
            peer.address = second
            assert "version" in text(await peer.call("work"))


async def test_hanging_up_cancels_the_call():
    server, started, ended = Server("edge", stateless_http=True), asyncio.Event(), asyncio.Event()

    @server.tool
    async def wait() -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(ended.set)
            started.set()
            await asyncio.Event().wait()

    async with serving(server.asgi()) as address, client("http-session", address) as peer:
        call = asyncio.create_task(peer.call_tool("wait"))
        await started.wait()
        call.cancel()
        await asyncio.wait_for(ended.wait(), PATIENCE)


async def test_the_variable_lets_workers_run_without_redis_and_share_their_request_state():
    command = [*MCPWIRE, "serve", f"{__name__}:server", "--port", "{port}", "--workers", "2"]
    accept = {"action": "accept", "content": {"ok": True}}
    with launched(*command, MCPWIRE_STATELESS_HTTP="true") as running:
        async with Peer("http-session", running.address, headers={"Connection": "close"}) as old:
            assert all([text(await old.call("work")) for _ in range(10)])
        options = {"headers": {"Connection": "close"}, "elicitation_callback": lambda *_: accept}
        async with client("http", running.address, **options) as new:
            results = await asyncio.gather(*(new.call_tool("ask") for _ in range(30)))
    assert {text_of(each) for each in results} == {"accept"}


def test_a_variable_that_is_neither_true_nor_false_is_refused(monkeypatch):
    monkeypatch.setenv("MCPWIRE_STATELESS_HTTP", "maybe")
    with pytest.raises(ValueError, match="MCPWIRE_STATELESS_HTTP must be true or false"):
        Server("edge")
    Server("edge", stateless_http=False)
