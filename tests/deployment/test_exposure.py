"""What `run` and `serve` expose, and to whom."""

import sys

import pytest

from mcpwire import Client, MCPError
from tests.deployment.peers import WAYS, client, http, stateless, text
from tests.support import ROOT, launched

pytestmark = pytest.mark.anyio

IMPORT = "from tests.deployment.app import server"
NARROW = "allowed_tools=['pid', 'w*'], disallowed_tools=['work']"


async def is_narrowed(connection):
    async with connection as mcp:
        assert [tool.name for tool in (await mcp.list_tools()).tools] == ["pid", "whoami"]
        assert not (await mcp.call_tool("pid")).is_error
        for name in ("work", "big", "invented"):
            with pytest.raises(MCPError, match=f"^Unknown tool: '{name}'$"):
                await mcp.call_tool(name)


async def test_serve_narrows_the_tools():
    with launched(sys.executable, "-c", f"{IMPORT}; server.serve(port={{port}}, {NARROW})") as it:
        for way in WAYS:
            await is_narrowed(client(way, it.address))
        assert "WARNING" not in it.output


@pytest.mark.parametrize("by_variables", [False, True])
async def test_run_narrows_the_tools(by_variables):
    variables = {"MCPWIRE_ALLOWED_TOOLS": "pid,w*", "MCPWIRE_DISALLOWED_TOOLS": "work"}
    command = [sys.executable, "-c", f"{IMPORT}; server.run({'' if by_variables else NARROW})"]
    await is_narrowed(Client(command, cwd=ROOT, env=variables if by_variables else {}))


@pytest.mark.parametrize("token", ["", "secret"])
async def test_serving_beyond_loopback_without_auth_warns(token):
    script = "import mcpwire; mcpwire.Server('empty').serve(host='0.0.0.0', port={port})"
    with launched(sys.executable, "-c", script, MCPWIRE_TOKEN=token) as it:
        async with client("http", it.address, headers={"Authorization": "Bearer secret"}):
            assert ("NO AUTHENTICATION" in it.output) == (not token)
        assert "secret" not in it.output


async def test_serve_believes_a_proxy_on_loopback():
    call = stateless("tools/call", {"name": "origin"})
    with launched(sys.executable, "-m", "tests.deployment.app", "{port}") as server:
        async with http() as web:
            direct = await web.post(f"http://{server.address}/mcp", **call)
            call["headers"] |= {"X-Forwarded-Proto": "https", "X-Forwarded-For": "203.0.113.7"}
            proxied = await web.post(f"http://{server.address}/mcp", **call)
    assert text(direct.json()) == "http 127.0.0.1"
    assert text(proxied.json()) == "https 203.0.113.7"
