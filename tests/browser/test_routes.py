"""The files that a page loads, the token that it offers, and who gets the numbers."""

import base64
import json

import httpx2
import pytest
import websockets
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException
from starlette.responses import PlainTextResponse

from mcpwire import Client, MCPError, Server
from mcpwire.auth import AccessToken
from tests.browser.app import OPERATOR, TOKEN, Tokens, build
from tests.support import serving

pytestmark = pytest.mark.anyio

META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


async def get(address, path, method="GET", **headers):
    async with httpx2.AsyncClient(trust_env=False) as http:
        return await http.request(method, f"http://{address}{path}", headers=headers)


def offer(token):
    return "mcp.bearer." + base64.urlsafe_b64encode(token.encode()).decode().rstrip("=")


def opened(address, *offers, **headers):
    options = {"subprotocols": ["mcp", *offers], "additional_headers": headers, "proxy": None}
    return websockets.connect(f"ws://{address}/mcp", **options)


async def numbers(address, *offers, **headers):
    """The reply to `mcpwire/stats`."""
    request = {"jsonrpc": "2.0", "id": 1, "method": "mcpwire/stats", "params": {"_meta": META}}
    async with opened(address, *offers, **headers) as socket:
        assert socket.subprotocol == "mcp"
        await socket.send(json.dumps(request))
        return json.loads(await socket.recv())


async def test_the_console_and_its_numbers_are_off_by_default():
    async with serving(build().asgi()) as address:
        for path in ("/", "/mcp/console", "/mcp/console/console.js"):
            assert (await get(address, path)).status_code == 404
        assert (await numbers(address))["error"]["code"] == -32601


async def test_the_client_needs_no_token_and_is_sent_only_when_it_has_changed():
    async with serving(build(token_verifier=Tokens()).asgi()) as address:
        first = await get(address, "/mcp/client.js")
        again = await get(address, "/mcp/client.js", **{"If-None-Match": first.headers["etag"]})
    assert first.headers["content-type"].startswith("text/javascript")
    assert (first.status_code, again.status_code) == (200, 304)


@pytest.mark.parametrize("path", ["/", "/mcp/client.js", "/mcp/console", "/mcp/console/dom.js"])
@pytest.mark.parametrize("header", [{"Host": "other.test"}, {"Origin": "https://other.test"}])
async def test_the_files_obey_the_host_and_origin_guards(path, header):
    async with serving(build(console=True).asgi()) as address:
        assert (await get(address, path, **header)).status_code == 403


async def test_the_root_leads_to_the_console_unless_the_server_has_a_route_there():
    server = build(console=True)
    async with serving(server.asgi(), root_path="/api") as address:
        assert (await get(address, "/")).headers["location"] == "/api/mcp/console"
        assert "The MCP endpoint is /mcp" in (await get(address, "/", "POST")).text

    server.custom_route("/")(lambda request: PlainTextResponse("ours"))
    async with serving(server.asgi()) as address:
        assert (await get(address, "/")).text == "ours"


@pytest.mark.parametrize("route", ["/mcp/client.js", "/mcp/{name}", None])
@pytest.mark.parametrize("included", [False, True])
async def test_an_apps_own_route_is_kept_but_a_catch_all_hides_nothing(route, included):
    app = FastAPI()
    Server("mounted", console=True).mount(app, "/mcp")
    router = APIRouter() if included else app
    if route:
        router.get(route)(lambda: "own")
    router.get("/{rest:path}")(lambda: "catch-all")
    if included:
        app.include_router(router)
    async with serving(app) as address:
        assert ((await get(address, "/mcp/client.js")).text == '"own"') == bool(route)
        assert "export const connect" in (await get(address, "/mcp/console/client.js")).text
        assert (await get(address, "/")).text == '"catch-all"'


@pytest.mark.parametrize(
    "offers",
    [[], [offer("wrong")], ["mcp.bearer.!"], [offer(TOKEN + "\r\n")], [offer(TOKEN), offer("b")]],
)
async def test_a_bad_offer_of_a_token_is_refused(offers):
    async with serving(build(token_verifier=Tokens()).asgi()) as address:
        with pytest.raises(websockets.InvalidStatus, match="401"):
            await opened(address, *offers)


async def test_a_header_outranks_the_offer():
    async with serving(build(console=True, token_verifier=Tokens()).asgi()) as address:
        assert "error" in await numbers(address, offer(OPERATOR), Authorization=f"Bearer {TOKEN}")
        assert "result" in await numbers(address, offer(OPERATOR), Authorization="Basic YTpi")


async def test_an_apps_dependency_gets_the_offer_as_a_header_and_grants_the_numbers():
    async def caller(authorization: str = Header(""), sec_websocket_protocol: str = Header("")):
        if not authorization.startswith("Bearer ") or sec_websocket_protocol != "mcp":
            raise HTTPException(401)
        return AccessToken(subject="ada", scopes=[authorization.removeprefix("Bearer ")])

    Server("mounted", console=True).mount(app := FastAPI(), "/mcp", dependencies=[Depends(caller)])
    async with serving(app) as address:
        assert (await numbers(address, offer("mcpwire:stats")))["result"]["calls_in_flight"] == 0
        assert (await numbers(address, offer("orders")))["error"]["code"] == -31003


@pytest.mark.parametrize("header", ["X-Forwarded-Proto", "Forwarded", "Via", "X-Real-IP"])
async def test_with_no_auth_the_numbers_are_only_for_a_caller_that_no_proxy_brought(header):
    async with serving(build(console=True).asgi()) as address:
        assert (await numbers(address))["result"]["connections"]["websocket"] == 1
        assert (await numbers(address, **{header: "http"}))["error"]["code"] == -31003


async def test_with_no_auth_another_machine_gets_no_numbers():
    app = build(console=True).asgi()

    async def from_afar(scope, receive, send):
        await app({**scope, "client": ("192.0.2.1", 5000)}, receive, send)

    async with serving(from_afar) as address:
        assert (await numbers(address))["error"]["code"] == -31003


async def test_a_trusted_caller_gets_the_numbers_if_the_servers_dependencies_agree():
    def closed():
        raise MCPError(-31003, "Closed")

    async with Client(Server("open", console=True)) as client:
        assert "subscribers" in await client.request("mcpwire/stats")
    async with Client(Server("shut", console=True, dependencies=[Depends(closed)])) as client:
        with pytest.raises(MCPError, match="Closed"):
            await client.request("mcpwire/stats")
