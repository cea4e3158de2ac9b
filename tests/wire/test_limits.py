"""Each limit refuses quickly, names itself, and leaves everyone else working."""

import asyncio
import dataclasses
import json
import re
import sys

import psutil
import pytest
import websockets

from mcpwire import Limits, Server
from tests.behaviour.links import NETWORK, POST, TRANSPORTS, connected, dial, socket_to
from tests.behaviour.wire import BATCHING, SESSION, STATELESS, text_of, tool, unique
from tests.support import PATIENCE, ROOT, launched
from tests.wire.requests import (
    ECHO,
    address_of,
    limit_of,
    limited,
    open_session,
    raw_post,
    stateless,
    stream,
)

pytestmark = pytest.mark.anyio

everywhere = pytest.mark.parametrize("transport", TRANSPORTS)
FIELDS = dataclasses.fields(Limits)


def sized(wire, size, id):
    empty = len(json.dumps(wire.build("tools/call", tool("ignore", value=""), id)))
    return wire.build("tools/call", tool("ignore", value="x" * (size - empty)), id)


@everywhere
async def test_max_message_bytes(transport):
    async with connected(transport, limits={"max_message_bytes": 2000}) as wire:
        await wire.send(sized(wire, 2000, "fits"))
        assert "result" in await wire.reply("fits")
        # On HTTP the status says which request it was.
        id = None if transport in ("sse", "http") else "over"
        for size in (2001, 1_000_000):
            request = sized(wire, size, "over")
            id_last = {key: request[key] for key in ("method", "params", "jsonrpc", "id")}
            for sent in (request, id_last):
                await wire.send(sent)
                assert limit_of(await wire.reply(id)) == "max_message_bytes"
        await wire.send({"jsonrpc": "2.0", "id": "an answer", "result": {"a": "x" * 2000}})
        assert limit_of(await wire.reply(None)) == "max_message_bytes"
        assert len(await wire.text("repeat", text="x", times=5000)) == 5000


@pytest.mark.parametrize("path", ["/mcp", "/mcp/messages?session_id=a.b"])
async def test_a_large_body_is_refused_before_it_has_all_come(address, path):
    async with raw_post(address, POST | {"Content-Length": str(2**24 + 1)}, path=path) as reader:
        assert b" 413 " in await reader.readline()
    async with limited(max_message_bytes=15) as http:
        chunked, chunk = POST | {"Transfer-Encoding": "chunked"}, b"10\r\n" + b" " * 16 + b"\r\n"
        async with raw_post(address_of(http), chunked, chunk, path) as reader:
            assert b" 413 " in await reader.readline()


async def test_a_long_line_on_stdio_is_not_held_in_memory():
    async with connected("stdio", limits={"max_message_bytes": 2000}) as wire:
        server = psutil.Process(wire.process.pid)
        before = server.memory_info().rss
        for _ in range(64):
            wire.process.stdin.write(b"x" * 2**20)
            await wire.process.stdin.drain()
        assert server.memory_info().rss - before < 2**24
        await wire.send(b"")
        assert limit_of(await wire.reply(None)) == "max_message_bytes"
        await wire.assert_served()


async def test_serve_closes_a_websocket_with_too_large_a_frame():
    code = "from tests.behaviour.server import build; build().serve(port={port})"
    with launched(sys.executable, "-c", code, MCPWIRE_MAX_MESSAGE_BYTES="2000") as server:
        async with socket_to(server.address) as socket, dial("websocket", server.address) as other:
            await socket.send("x" * 2001)
            with pytest.raises(websockets.ConnectionClosed):
                await socket.recv()
            assert socket.close_code == 1009
            await other.assert_served()
        assert "Traceback" not in server.output


@everywhere
@pytest.mark.parametrize("text", ["", f'"{"x" * 100_000}"'], ids=["short", "long"])
async def test_max_depth(transport, text):
    async with connected(transport, limits={"max_depth": 10}) as wire:
        template = json.dumps(wire.build("tools/call", tool("ignore", value="here"), "deep"))
        # The message, its params and its arguments are three of the levels.
        for levels in (7, 8, 100_000):
            wire.asked["deep"] = [("tools/call", SESSION)]
            await wire.send(template.replace('"here"', "[" * levels + text + "]" * levels).encode())
            reply = await wire.reply("deep")
            assert "result" in reply if levels == 7 else limit_of(reply) == "max_depth"
        assert not (await wire.call("ignore", value=[{"[": "{" * 50}] * 50)).get("isError")


@everywhere
async def test_max_batch_length(transport):
    async with connected(transport, BATCHING, limits={"max_batch_length": 3}) as wire:
        await wire.send([wire.build("ping") for _ in range(4)])
        assert limit_of(await wire.reply(None)) == "max_batch_length"
        await wire.send([wire.build("ping") for _ in range(3)])
        assert len(await wire.take(lambda each: type(each) is list)) == 3


@everywhere
async def test_max_in_flight_still_lets_pings_answers_and_cancellations_in(transport):
    async with connected(transport, limits={"max_in_flight": 3}) as wire:
        await wire.assert_served()
        held = [(await wire.hold())[0] for _ in range(2)]
        asking = await wire.start("tools/call", tool("roots"))
        question = await wire.next("roots/list")
        assert limit_of(await wire.request("tools/call", ECHO)) == "max_in_flight"
        pings = [await wire.start("ping") for _ in range(20)]
        assert [(await wire.reply(id))["result"] for id in pings] == [{}] * 20
        if transport != "stdio":
            async with dial(transport, wire.target) as other:
                await other.assert_served()
        await wire.cancel(held[0])
        await wire.assert_served()
        answer = {"roots": [{"uri": "file:///a"}]}
        await wire.send({"jsonrpc": "2.0", "id": question["id"], "result": answer})
        assert text_of((await wire.reply(asking))["result"]) == "file:///a"
        await wire.cancel(held[1])


@pytest.mark.parametrize("transport", ["memory", "stdio", "websocket"])
async def test_a_burst_of_quick_calls_is_not_refused(transport):
    async with connected(transport, limits={"max_in_flight": 100}) as wire:
        ids = [await wire.start("ping") for _ in range(500)]
        for id in ids:
            assert "result" in await wire.reply(id)


async def test_max_connections():
    async with limited(max_connections=2) as http:
        address = address_of(http)
        async with dial("websocket", address) as wire, stream(http, "GET", "/mcp/sse"):
            for response in (
                await http.post("/mcp", **stateless("tools/call", ECHO)),
                await http.get("/mcp/sse"),
            ):
                assert (response.status_code, limit_of(response.json())) == (503, "max_connections")
            with pytest.raises(websockets.InvalidStatus, match="503"):
                await socket_to(address)
            await wire.assert_served()
        async with asyncio.timeout(PATIENCE):
            while (await http.post("/mcp", **stateless("tools/call", ECHO))).status_code != 200:
                pass


async def test_body_timeout():
    async with limited(body_timeout=0.5) as http:
        async with raw_post(address_of(http), POST | {"Content-Length": "100"}, b"{") as reader:
            await open_session(http)
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        assert b" 408 " in head and limit_of(json.loads(body)) == "body_timeout"


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
async def test_page_size(revision):
    async with connected("memory", revision, limits={"page_size": 2}) as wire:
        first = await wire.result("prompts/list")
        last = await wire.result("prompts/list", {"cursor": first["nextCursor"]})
        assert (len(first["prompts"]), len(last["prompts"])) == (2, 1)
        assert "nextCursor" not in last
        assert (await wire.error("prompts/list", {"cursor": "made up"}))["code"] == -32602


@everywhere
async def test_ask_timeout_and_tool_timeout(transport):
    async with connected(transport, limits={"ask_timeout": 0.05, "tool_timeout": 0.5}) as wire:
        result = await wire.call("roots")
        assert result["isError"] and "ask_timeout" in text_of(result)
        question, withdrawal = (
            await wire.next("roots/list"),
            await wire.next("notifications/cancelled"),
        )
        assert withdrawal["params"]["requestId"] == question["id"]
        result = await wire.call("hold", key=(key := unique()))
        assert result["isError"] and "timeout" in text_of(result)
        await wire.call("wait", name=f"{key} cancelled")


async def test_stdin_grace():
    async with connected("stdio", limits={"stdin_grace": 0.5}) as wire:
        (stuck, _), (quick, key) = await wire.hold(), await wire.hold()
        await wire.start("tools/call", tool("mark", name=key))
        assert await wire.end_input() == 0
        assert "result" in await wire.reply(quick)
        assert limit_of(await wire.reply(stuck)) == "stdin_grace"


@pytest.mark.parametrize("transport", NETWORK)
async def test_a_variable_sets_a_limit_unless_the_code_has(transport, monkeypatch):
    monkeypatch.setenv("MCPWIRE_PAGE_SIZE", "1")
    for limits, expected in (({}, 1), ({"page_size": 2}, 2)):
        async with connected(transport, limits=limits) as wire:
            assert len((await wire.result("prompts/list"))["prompts"]) == expected


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.name)
def test_a_bad_limit_is_refused_by_name(field, monkeypatch):
    for value in (0, -1, "5", float("nan"), float("inf"), *[1.5] * (field.type is int)):
        with pytest.raises(ValueError, match=field.name):
            Limits(**{field.name: value})
    monkeypatch.setenv(variable := f"MCPWIRE_{field.name.upper()}", "10s")
    with pytest.raises(ValueError, match=variable):
        Server("misconfigured")


def test_the_documented_table_has_every_limit_with_its_default_and_variable():
    page = (ROOT / "docs/limits.md").read_text()
    row = r"^\| `(\w+)` \| `?([\d,]+|None)`?( [KM]iB)?[^|]*\| `(MCPWIRE_\w+)`"
    units = {"": 1, " KiB": 2**10, " MiB": 2**20}
    documented = [
        (name, None if count == "None" else int(count.replace(",", "")) * units[unit], variable)
        for name, count, unit, variable in re.findall(row, page, re.M)
    ]
    assert documented == [(f.name, f.default, f"MCPWIRE_{f.name.upper()}") for f in FIELDS]
