import asyncio
import functools
import math
from datetime import date
from typing import Annotated

import anyio
import httpx2
import pytest
from pydantic import BaseModel, Field

from mcpwire import Client, Context, Server
from mcpwire.types import Implementation
from tests.features.common import SESSION, STATELESS, both_eras, refusal, server_with, text_of
from tests.support import serving

pytestmark = pytest.mark.anyio


class Event(BaseModel):
    day: date = date(2030, 1, 2)


@both_eras
async def test_the_context_describes_the_request(mode):
    def tool(ctx: Context):
        return f"{ctx.protocol_version} {ctx.client_info['name']} {ctx.meta['a/b']} {ctx.request}"

    info = Implementation(name="host", version="1")
    async with Client(server_with(tool), mode=mode, client_info=info) as client:
        assert text_of(await client.call_tool("tool", meta={"a/b": 7})) == f"{mode} host 7 None"


@both_eras
async def test_progress_only_grows_and_can_come_from_a_thread(mode):
    def tool(ctx: Context):
        for done in (0, 1, 1, 0.5, math.nan, 2):
            anyio.from_thread.run(ctx.report_progress, done, 2, "working")
        return "done"

    heard = []
    async with Client(server_with(tool), mode=mode) as client:
        assert text_of(await client.call_tool("tool")) == "done"
        await client.call_tool("tool", progress_callback=lambda *told: heard.append(told))
    assert heard == [(done, 2, "working") for done in (0, 1, 2)]


@both_eras
async def test_logs_follow_the_level_and_take_any_value(mode):
    async def tool(ctx: Context):
        await ctx.info("too quiet")
        await ctx.warning(Event(), "calendar")
        await ctx.error(ValueError("odd"))

    logs = asyncio.Queue()
    options = {"log_level": "warning", "logging_callback": logs.put}
    async with Client(server_with(tool), mode=mode, **options) as client:
        assert not (await client.call_tool("tool")).is_error
        first, second = await logs.get(), await logs.get()
    assert (first.level, first.logger, first.data) == ("warning", "calendar", {"day": "2030-01-02"})
    assert (second.level, second.data) == ("error", "odd")


@both_eras
async def test_custom_methods_notifications_and_capabilities(mode):
    server = Server("test", experimental_capabilities={"acme/events": {"version": 1}})
    told, heard = asyncio.Queue(), asyncio.Queue()
    server.notification("acme/poke")(lambda ctx: told.put(ctx.params["n"]))
    server.method("acme/nothing")(lambda ctx: None)

    @server.method("acme/next")
    async def next_event(ctx: Context):
        await ctx.notify("acme/looking", {"after": ctx.params["after"]})
        return Event()

    async with Client(server, mode=mode, message_handler=lambda *m: heard.put(m)) as client:
        assert client.server_capabilities["experimental"] == {"acme/events": {"version": 1}}
        assert (await client.request("acme/next", {"after": 3}))["day"] == "2030-01-02"
        assert await heard.get() == ("acme/looking", {"after": 3})
        assert (await client.request("acme/nothing")).keys() <= {"resultType", "_meta"}
        assert (await refusal(client.request("acme/other"))).code == -32601
        await client.notify("acme/poke", {"n": 1})
        assert await told.get() == 1
        if mode == SESSION:
            server.broadcast("acme/news", {"n": 2})
            assert await heard.get() == ("acme/news", {"n": 2})


async def test_a_mirrored_parameter_must_match_its_header():
    def tool(
        region: Annotated[str | None, Field(json_schema_extra={"x-mcp-header": "Region"})] = None,
    ):
        return str(region)

    meta = {
        "io.modelcontextprotocol/protocolVersion": STATELESS,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "tool", "arguments": {"region": "eu"}, "_meta": meta}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"MCP-Protocol-Version": STATELESS, "Mcp-Method": "tools/call", "Mcp-Name": "tool"}
    async with (
        serving(server_with(tool).asgi()) as address,
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        Client(f"http://{address}/mcp") as client,
    ):
        assert text_of(await client.call_tool("tool", {"region": "Zürich"})) == "Zürich"
        assert text_of(await client.call_tool("tool")) == "None"
        post = functools.partial(http.post, f"http://{address}/mcp", json=body)
        assert (await post(headers={"Mcp-Param-Region": "eu"})).status_code == 200
        for wrong in ({}, {"Mcp-Param-Region": "us"}):
            response = await post(headers=wrong)
            assert (response.status_code, response.json()["error"]["code"]) == (400, -32020)
