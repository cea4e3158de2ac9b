"""MCP middleware and logs."""

import asyncio
import logging
import sys
import traceback

import pytest
from pydantic import BaseModel

from mcpwire import Client, Context, MCPError, Server, ToolError
from mcpwire.auth import StaticToken
from tests.deployment.peers import WAYS, Peer, bearer, text
from tests.support import PATIENCE, ROOT, serving

pytestmark = pytest.mark.anyio
each_era = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])


def layered():
    seen = []

    async def outer(ctx, call_next):
        seen.append(ctx.method)
        if ctx.params.get("name") == "barred":
            raise MCPError(4001, "Barred")
        result = await call_next(ctx)
        if ctx.method == "tools/call":
            result["content"][0]["text"] += " outer"
        return result

    server = Server("layered", middleware=[outer])

    @server.middleware
    async def inner(ctx, call_next):
        if ctx.method == "tools/call":
            ctx.params["arguments"]["word"] += " inner"
        return await call_next(ctx)

    @server.tool
    async def echo(word: str) -> str:
        return word

    return server, seen


@pytest.mark.parametrize("way", WAYS)
async def test_middleware_wraps_every_request_in_order(way):
    server, seen = layered()
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        assert text(await peer.call("echo", word="word")) == "word inner outer"
        assert (await peer.call("barred"))["error"] == {"code": 4001, "message": "Barred"}
        await peer.request("no/such")
        await peer.subscribe("item://a")
    calls = ["tools/call", "tools/call", "no/such"]
    in_session = ["initialize", *calls, "resources/subscribe"]
    assert seen == ([*calls, "subscriptions/listen"] if peer.stateless else in_session)


@pytest.mark.parametrize("transport", ["memory", "stdio"])
async def test_middleware_wraps_requests_off_the_network_too(transport):
    command = [sys.executable, "-c", f"import {__name__} as it; it.layered()[0].run()"]
    async with Client(command if transport == "stdio" else layered()[0], cwd=ROOT) as client:
        result = await client.call_tool("echo", {"word": "word"})
    assert result.content[0].text == "word inner outer"


class Approval(BaseModel):
    ok: bool


@each_era
async def test_middleware_can_ask_before_a_tool_that_asks_too(mode):
    server, asked, answers = Server("careful"), [], [True, True, False]

    @server.middleware
    async def approve(ctx, call_next):
        if ctx.method == "tools/call" and not (await ctx.elicit("Run it?", Approval)).data.ok:
            raise ToolError("Not approved")
        return await call_next(ctx)

    @server.tool
    async def wipe(ctx: Context) -> str:
        return (await ctx.elicit("Backups too?", Approval)).action

    async def answer(_, params):
        asked.append(params.message)
        return {"action": "accept", "content": {"ok": answers.pop(0)}}

    async with (
        Client(server, mode=mode, elicitation_callback=answer) as client,
        asyncio.timeout(PATIENCE),
    ):
        assert (await client.call_tool("wipe")).content[0].text == "accept"
        with pytest.raises(MCPError, match="Not approved"):
            await client.call_tool("wipe")
    assert asked == ["Run it?", "Backups too?", "Run it?"]


@each_era
async def test_what_middleware_changes_in_a_list_stays_in_that_result(mode):
    server, _ = layered()

    @server.middleware
    async def tailor(ctx, call_next):
        result = await call_next(ctx)
        if hidden := ctx.params.get("hide"):
            del result["tools"][0]["inputSchema"]["properties"][hidden]
        return result

    async with Client(server, mode=mode) as client:
        for params, expected in (({"hide": "word"}, []), ({}, ["word"])):
            [tool] = (await client.request("tools/list", params))["tools"]
            assert list(tool["inputSchema"]["properties"]) == expected


@each_era
async def test_middleware_that_drops_the_result_is_an_error_that_says_so(mode, caplog):
    async def forgetful(ctx, call_next):
        result = await call_next(ctx)
        return None if ctx.method == "tools/list" else result

    async with Client(Server("x", middleware=[forgetful]), mode=mode) as client:
        with pytest.raises(MCPError, match="Internal error"):
            await client.list_tools()
    assert "Middleware must return the result" in caplog.text


def test_middleware_must_be_async():
    with pytest.raises(TypeError, match="async"):
        Server("x", middleware=[lambda ctx, call_next: call_next(ctx)])


async def test_without_middleware_nothing_stands_between_the_dispatcher_and_a_handler():
    server = Server("bare")

    @server.method("test/callers")
    async def callers(ctx):
        return {"files": [frame.filename for frame in traceback.extract_stack()]}

    async with Client(server) as client:
        files = (await client.request("test/callers"))["files"]
    assert any(file.endswith("dispatch.py") for file in files)
    assert not any(file.endswith(("_server/middleware.py", "telemetry.py")) for file in files)


@pytest.mark.parametrize("way", WAYS)
async def test_no_token_or_argument_is_logged(way, caplog):
    class Verifier(StaticToken):
        async def verify_token(self, token):
            if token.endswith("crash"):
                raise ValueError(token)
            return await super().verify_token(token)

    secret = "hunter2"
    server = Server("quiet", token_verifier=Verifier(secret))

    @server.tool
    async def broken(password: str, tries: int = 1) -> str:
        raise OSError("no database")

    caplog.set_level(logging.INFO)
    async with serving(server.asgi()) as address:
        async with Peer(way, address, headers=bearer(secret)) as peer:
            await peer.call("broken", password=secret)
            await peer.call("broken", password=secret, tries=secret)
            await peer.call("unknown", password=secret)
        for token in (f"{secret}-wrong", f"{secret}-crash"):
            async with Peer("http", address, headers=bearer(token)) as peer:
                assert (await peer.call("broken"))["status"] in (401, 503)
    assert "no database" in caplog.text
    assert "The token verifier raised ValueError" in caplog.text
    assert secret not in caplog.text
