import pytest

from mcpwire import Client, MCPError, Server

SESSION, STATELESS = "2025-11-25", "2026-07-28"
both_eras = pytest.mark.parametrize("mode", [SESSION, STATELESS])


def server_with(function, **options):
    server = Server("test")
    server.add_tool(function, **{"name": "tool"} | options)
    return server


async def try_tool(function, arguments=None, mode=STATELESS, **options):
    """The tool as it is listed, and the result of one call."""
    async with Client(server_with(function, **options), mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        return tool, await client.call_tool(tool.name, arguments)


def text_of(result, *, error=False):
    assert result.is_error == error, result.content
    [block] = result.content
    return block.text


async def refusal(request):
    with pytest.raises(MCPError) as caught:
        await request
    return caught.value
