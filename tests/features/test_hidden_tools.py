"""Tools that the patterns hide leave no empty page behind, whoever makes the pages."""

import sys

import pytest

from mcpwire import Client, Limits, Server, lowlevel, types
from tests.features.common import both_eras, refusal
from tests.support import MCPWIRE, ROOT

pytestmark = pytest.mark.anyio

NAMES = ["drop_a", "drop_b", "get_a", "drop_c", "get_b", "get_c", "drop_d", "drop_e"]
SHOWN = ["get_a", "get_b", "get_c"]


def decorated():
    server = Server("shop", limits=Limits(page_size=2))
    for name in NAMES:
        server.add_tool(lambda: "done", name=name)
    return server


def by_table():
    server = lowlevel.Server("shop")

    @server.list_tools()
    async def page(request):
        start = int(request.params.cursor or 0)
        tools = [types.Tool(name=name, input_schema={}) for name in NAMES[start : start + 2]]
        more = NAMES[start + 2 :]
        return types.ListToolsResult(tools=tools, next_cursor=str(start + 2) if more else None)

    @server.call_tool()
    async def call(name, arguments):
        return "done"

    return server


async def pages_of(client):
    pages, params = [], {}
    while params is not None:
        page = await client.request("tools/list", params)
        pages.append([tool["name"] for tool in page["tools"]])
        params = {"cursor": page["nextCursor"]} if "nextCursor" in page else None
    return pages


@both_eras
@pytest.mark.parametrize(
    ("build", "pages"),
    [(decorated, [SHOWN[:2], SHOWN[2:]]), (by_table, [SHOWN[:1], SHOWN[1:], []])],
    ids=["decorators", "handler table"],
)
async def test_no_page_before_the_last_is_empty(monkeypatch, mode, build, pages):
    monkeypatch.setenv("MCPWIRE_DISALLOWED_TOOLS", "drop_*")
    async with Client(build(), mode=mode) as client:
        assert await pages_of(client) == pages
        assert not (await client.call_tool("get_c")).is_error
        assert (await refusal(client.call_tool("drop_a"))).message == "Unknown tool: 'drop_a'"


async def test_the_bridge_skips_a_page_that_its_patterns_empty():
    upstream = f"{sys.executable} -c 'from {__name__} import decorated; decorated().run()'"
    command = [*MCPWIRE, "bridge", upstream, "--disallowed-tools", "drop_*"]
    async with Client(command, cwd=ROOT) as client:
        assert await pages_of(client) == [SHOWN[:1], SHOWN[1:], []]
