"""A server that is held to some revisions."""

import mcp
import pytest

from mcpwire import Client, Context, MCPError, Server
from tests.deployment.peers import HELLO, LATEST, Peer, http, request, stateless
from tests.support import serving

pytestmark = pytest.mark.anyio

SESSIONS = ["2025-06-18", "2025-11-25"]


def make(**options):
    server = Server("shop", **options)

    @server.tool
    async def revision(ctx: Context) -> str:
        return ctx.protocol_version

    return server


async def spoken(client):
    return (await client.call_tool("revision", {})).content[0].text


@pytest.mark.parametrize(
    ("held", "agreed"),
    [(SESSIONS, "2025-11-25"), (["2025-03-26"], "2025-03-26"), ([LATEST], LATEST)],
)
async def test_clients_that_find_out_for_themselves_agree_on_one_that_is_offered(held, agreed):
    server = make(revisions=held)
    async with serving(server.asgi()) as address:
        for target in (server, f"http://{address}/mcp", f"ws://{address}/mcp"):
            async with Client(target) as client:
                assert await spoken(client) == agreed
        async with mcp.Client(f"http://{address}/mcp") as official:
            assert await spoken(official) == agreed


@pytest.mark.parametrize(("held", "mode"), [(SESSIONS, LATEST), ([LATEST], "legacy")])
async def test_a_client_of_the_other_era_is_told_what_the_server_speaks(held, mode):
    async with serving(make(revisions=held).asgi()) as address:
        for scheme in ("http", "ws"):
            with pytest.raises(MCPError, match=f"speaks only {held[-1]}"):
                async with Client(f"{scheme}://{address}/mcp", mode=mode):
                    pass


async def test_a_server_of_the_session_era_gives_no_error_of_the_stateless_one():
    async with serving(make(revisions=SESSIONS).asgi()) as address, http() as poster:
        answer = await poster.post(f"http://{address}/mcp", **stateless("tools/list"))
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, -32601)


async def test_discovery_and_refusals_list_only_what_is_offered():
    held = [LATEST, "2025-11-25"]
    server = make(revisions=held, stateless_http=True)
    async with serving(server.asgi()) as address, http(base_url=f"http://{address}") as poster:
        found = await poster.post("/mcp", **stateless("server/discover"))
        assert found.json()["result"]["supportedVersions"] == held
        hello = request("initialize", HELLO | {"protocolVersion": "2024-11-05"})
        agreed = (await poster.post("/mcp", json=hello)).json()["result"]["protocolVersion"]
        assert agreed == "2025-11-25"
        for version in ("2025-06-18", "2099-01-01"):
            headers = {"MCP-Protocol-Version": version}
            refused = await poster.post("/mcp", json=request("tools/list"), headers=headers)
            assert (refused.status_code, refused.json()["error"]["data"]["supported"]) == (
                400,
                held,
            )


async def test_a_client_that_skips_initialize_is_not_served_in_another_revision():
    async with serving(make(revisions=SESSIONS).asgi()) as address, Peer("ws", address) as peer:
        await peer.post(sent := request("tools/list"))
        assert "speaks only" in (await peer.reply(sent["id"]))["error"]["message"]


async def test_the_environment_holds_it_too(monkeypatch):
    monkeypatch.setenv("MCPWIRE_REVISIONS", "2024-11-05, 2025-06-18")
    async with Client(make()) as client:
        assert await spoken(client) == "2025-06-18"


@pytest.mark.parametrize("held", [[], ["2025"], "legacy"])
def test_an_unknown_revision_is_refused_with_the_known_ones(held):
    with pytest.raises(ValueError, match=f"revisions takes some of {LATEST}"):
        make(revisions=held)
