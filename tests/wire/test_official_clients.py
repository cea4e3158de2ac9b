"""The official Python SDK's clients list, call and receive a push."""

import asyncio
import json
import subprocess
import warnings

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client

from tests.behaviour.links import STDIO
from tests.behaviour.wire import SESSION, STATELESS, UPDATED
from tests.support import PATIENCE, ROOT, TOOLS, environment, need

pytestmark = pytest.mark.anyio

URI = "test://text"


@pytest.mark.parametrize(
    ("transport", "mode", "revision"),
    [
        ("stdio", "auto", STATELESS),
        ("stdio", "legacy", SESSION),
        ("http", "auto", STATELESS),
        ("http", "legacy", SESSION),
        ("sse", "auto", STATELESS),
        ("sse", "legacy", SESSION),
    ],
)
async def test_the_2x_client(address, transport, mode, revision):
    updates = asyncio.Queue()

    async def heard(message):
        if getattr(message, "method", None) == UPDATED:
            updates.put_nowait(message.params)

    target = {
        "stdio": StdioServerParameters(command=STDIO[0], args=STDIO[1:], cwd=ROOT),
        "http": f"http://{address}/mcp",
        "sse": sse_client(f"http://{address}/mcp/sse"),
    }[transport]
    async with (
        asyncio.timeout(PATIENCE),
        Client(target, mode=mode, message_handler=heard) as client,
    ):
        assert client.protocol_version == revision
        assert "add" in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.call_tool("add", {"a": 1, "b": 2})).structured_content == {"result": 3}
        if revision == STATELESS:
            async with client.listen(resource_subscriptions=[URI]) as subscription:
                await client.call_tool("touch", {"uri": URI})
                update = await anext(aiter(subscription))
        else:
            # The SDK warns that this belongs to the older era.
            with warnings.catch_warnings(action="ignore"):
                await client.subscribe_resource(URI)
            await client.call_tool("touch", {"uri": URI})
            update = await updates.get()
        assert update.uri == URI


async def test_the_1x_client_on_all_four_transports(address):
    python = need(str(TOOLS / "sdk1/bin/python"))
    command = [python, "-m", "tests.wire.sdk1_client", address, *STDIO]
    options = {"cwd": ROOT, "env": environment(), "timeout": 2 * PATIENCE, "capture_output": True}
    done = await asyncio.to_thread(subprocess.run, command, **options)
    assert done.returncode == 0, done.stderr.decode()
    expected = [True, {"result": 3}, URI]
    assert json.loads(done.stdout) == dict.fromkeys(["stdio", "http", "sse", "websocket"], expected)
