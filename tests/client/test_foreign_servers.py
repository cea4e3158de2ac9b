"""The client against servers that others wrote."""

import contextlib
import sys
from pathlib import Path

import pytest

from mcpwire import Client
from tests.client.test_client import text
from tests.support import PATH, launched, need

pytestmark = pytest.mark.anyio

OFFICIAL = [sys.executable, str(Path(__file__).with_name("official.py"))]
# It listens on every interface, so on the network it is kept to loopback by this preamble.
LOOPBACK_ONLY = """
const { Server } = require("node:net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port, done) {
  return listen.call(this, port, "127.0.0.1", done);
};
"""


@pytest.mark.parametrize(
    ("transport", "path", "mode", "revision"),
    [
        ("stdio", None, "auto", "2026-07-28"),
        ("stdio", None, "legacy", "2025-11-25"),
        ("streamable-http", "/mcp", "auto", "2026-07-28"),
        ("streamable-http", "/mcp", "legacy", "2025-11-25"),
        ("sse", "/sse", "auto", "2025-11-25"),
    ],
)
async def test_the_official_python_server(transport, path, mode, revision):
    with contextlib.ExitStack() as stack:
        target = [*OFFICIAL, transport]
        if path:
            target = f"http://{stack.enter_context(launched(*target, '{port}')).address}{path}"
        async with Client(target, mode=mode) as client:
            assert client.protocol_version == revision
            assert [tool.name for tool in (await client.list_tools()).tools] == ["add", "touch"]
            steps = []
            result = await client.call_tool(
                "add", {"a": 1, "b": 2}, None, lambda *s: steps.append(s)
            )
            assert (result.structured_content, steps) == ({"result": 3}, [(1, 1, None)])
            assert (await client.read_resource("note://a")).contents[0].text == "A note."
            if revision == "2026-07-28":
                async with client.subscribe("note://a") as updates:
                    await client.call_tool("touch")
                    assert await anext(updates) == "note://a"


def sample(client, params):
    return {"role": "assistant", "model": "none", "content": {"type": "text", "text": "Sampled!"}}


async def exercise_everything(client):
    """Calls, progress, a question and a push, on the reference server."""
    assert "echo" in [tool.name for tool in (await client.list_tools()).tools]
    assert await text(client, "echo", message="hi") == "Echo: hi"
    steps = []
    arguments = {"duration": 0.2, "steps": 2}
    await client.call_tool(
        "trigger-long-running-operation", arguments, None, lambda *step: steps.append(step[0])
    )
    assert steps == [1, 2]
    assert "Sampled!" in await text(client, "trigger-sampling-request", prompt="Hi")
    assert (await client.get_prompt("simple-prompt")).messages
    uri = (await client.list_resources()).resources[0].uri
    assert (await client.read_resource(uri)).contents
    async with client.subscribe(uri) as updates:
        await client.call_tool("toggle-subscriber-updates")
        assert await anext(updates) == uri
        await client.call_tool("toggle-subscriber-updates")


@pytest.mark.parametrize(
    ("transport", "path"), [("stdio", None), ("streamableHttp", "/mcp"), ("sse", "/sse")]
)
async def test_the_reference_server(transport, path, tmp_path):
    with contextlib.ExitStack() as stack:
        target = [need("mcp-server-everything"), transport]
        if path:
            preamble = tmp_path / "loopback.cjs"
            preamble.write_text(LOOPBACK_ONLY)
            server = launched(*target, PORT="{port}", NODE_OPTIONS=f"--require {preamble}")
            target = f"http://{stack.enter_context(server).address}{path}"
        async with Client(target, env={"PATH": PATH}, sampling_callback=sample) as client:
            await exercise_everything(client)
