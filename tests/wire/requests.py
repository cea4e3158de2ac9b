"""Single HTTP requests, for tests that look at statuses, headers and SSE events."""

import asyncio
import contextlib
import json

from mcpwire import Limits
from tests.behaviour import server as subject
from tests.behaviour.links import POST, events, http_client, mirrored
from tests.behaviour.wire import SESSION, STATELESS, hello, message, tool, unique
from tests.support import PATIENCE, serving

ECHO = tool("echo", text="hi")
INITIALIZE = message("initialize", hello(), 1)
PING = message("ping", id=1)


@contextlib.asynccontextmanager
async def limited(**limits):
    """An HTTP client of a test server with these limits."""
    app = subject.build(limits=Limits(**limits)).asgi()
    async with serving(app) as address, http_client(address) as http:
        yield http


def address_of(http):
    return http.base_url.netloc.decode()


def stateless(method, params=None, headers=None):
    """The arguments of a POST. A header given as None is left out."""
    sent = message(method, params, 1, STATELESS)
    headers = POST | mirrored(sent) | (headers or {})
    return {"json": sent, "headers": {k: v for k, v in headers.items() if v is not None}}


async def call(http, name, /, **arguments):
    response = await http.post("/mcp", **stateless("tools/call", tool(name, **arguments)))
    assert not response.json()["result"].get("isError")


async def open_session(http, revision=SESSION, path="/mcp"):
    """The headers for its requests."""
    response = await http.post(path, json=message("initialize", hello(revision), 1), headers=POST)
    return POST | {"Mcp-Session-Id": response.raise_for_status().headers["mcp-session-id"]}


async def status_of(http, session):
    return (await http.post("/mcp", json=message("ping", id=unique()), headers=session)).status_code


@contextlib.asynccontextmanager
async def stream(http, method, path="/mcp", **options):
    """Yields the events of an SSE response."""
    async with asyncio.timeout(PATIENCE), http.stream(method, path, **options) as response:
        assert response.status_code == 200, await response.aread()
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["x-accel-buffering"] == "no"
        assert "no-cache" in response.headers["cache-control"]
        async with contextlib.aclosing(events(response)) as found:
            yield found


async def next_message(found):
    """The id and the message of the next event that has one."""
    async for event in found:
        if event.get("data"):
            return event.get("id"), json.loads(event["data"])
    raise AssertionError("The stream ended")


async def rest_of(found):
    return [json.loads(event["data"]) async for event in found if event.get("data")]


@contextlib.asynccontextmanager
async def raw_post(address, headers, body=b"", path="/mcp"):
    """Sends exactly these bytes, whatever the headers promise. Yields the reader."""
    host, port = address.split(":")
    reader, writer = await asyncio.open_connection(host, port)
    lines = [f"POST {path} HTTP/1.1", f"Host: {address}", *map(": ".join, headers.items())]
    writer.write("\r\n".join([*lines, "", ""]).encode("latin-1") + body)
    try:
        async with asyncio.timeout(PATIENCE):
            await writer.drain()
            yield reader
    finally:
        writer.close()
        await writer.wait_closed()


def limit_of(reply):
    error = reply["error"]
    assert error["code"] == -31001 and error["data"]["limit"] in error["message"]
    return error["data"]["limit"]
