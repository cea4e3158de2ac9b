"""The command only. What passes through a bridge is tested with the bridge."""

import json

import pytest

from mcpwire import Client
from tests.cli.support import SERVER, invoke, is_gone, mcpwire, refusal
from tests.support import MCPWIRE, PATIENCE, ROOT, free_port, launched

pytestmark = pytest.mark.anyio


async def test_a_network_server_on_stdio(guarded_url):
    flags = ["--header", "Authorization: Bearer s3cret", "--allowed-tools", "add"]
    command = [*MCPWIRE, "bridge", guarded_url.replace("http", "ws"), *flags]
    async with Client(command, cwd=ROOT) as client:
        assert client.server_info.name == "sample"
        assert [tool.name for tool in (await client.list_tools()).tools] == ["add"]
        assert (await client.call_tool("add", {"a": 1})).content[0].text == "2"


def test_a_stdio_server_on_a_port():
    flags = [
        "--port",
        "{port}",
        "--path",
        "/x",
        "--max-connections",
        "1",
        "--disallowed-tools",
        "add",
    ]
    with launched(*MCPWIRE, "bridge", SERVER, *flags) as bridge:
        urls = [
            f"http://{bridge.address}/x",
            f"ws://{bridge.address}/x",
            f"http://{bridge.address}/x/sse",
        ]
        [child] = {json.loads(invoke("call", url, "process").stdout)["pid"] for url in urls}
        assert "has no tool add" in refusal(invoke("call", urls[0], "add", "a=1"))
        bridge.process.terminate()
        assert bridge.process.wait(PATIENCE) == 0
        assert is_gone(child)
        assert bridge.output.startswith("Serving sample\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [([], "127.0.0.1"), (["--port", "0"], "127.0.0.1"), (["--path", "/x"], "--path needs --port")],
)
def test_a_bridge_that_cannot_start_says_why_in_one_line(flags, words):
    assert words in refusal(mcpwire("bridge", f"ws://127.0.0.1:{free_port()}/mcp", *flags))
