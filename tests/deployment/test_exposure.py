"""What `run` and `serve` expose, and to whom."""

import sys

import pytest

from mcpwire import Client, MCPError
from tests.deployment.peers import WAYS, client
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
