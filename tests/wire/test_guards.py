"""The Origin and Host guards, and CORS. Every request goes to the test's own loopback server."""

import contextlib
import socket as sockets

import pytest
import websockets

from mcpwire import Server
from tests.behaviour.links import NETWORK, POST, http_client
from tests.support import serving
from tests.wire.requests import INITIALIZE, address_of, limited, open_session, status_of

pytestmark = pytest.mark.anyio


async def verdict(address, transport, host=None, origin=None):
    """None if the client gets in, or else the text of its 403."""
    headers = {"Host": host or address} | ({} if origin is None else {"Origin": origin})
    if transport == "websocket":
        connection = sockets.create_connection(tuple(address.split(":")))
        uri = f"ws://{host or address}/mcp"
        try:
            async with websockets.connect(uri, sock=connection, origin=origin, proxy=None):
                return None
        except websockets.InvalidStatus as refusal:
            assert refusal.response.status_code == 403
            return refusal.response.body.decode()
    method, path = ("GET", "/mcp/sse") if transport == "sse" else ("POST", "/mcp")
    async with (
        http_client(address) as http,
        http.stream(method, path, json=INITIALIZE, headers=headers) as response,
    ):
        if response.status_code == 200:
            return None
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
        return (await response.aread()).decode()


@pytest.mark.parametrize("transport", NETWORK)
async def test_a_foreign_origin_is_refused_by_name(address, transport):
    for origin in (None, f"http://{address}", "http://localhost:3000", "https://app.example"):
        assert await verdict(address, transport, origin=origin) is None
    for origin in (
        "https://other.example",
        "null",
        "http://app.example",
        "https://app.example:8443",
        "https://app.example.other.example",
        "http://localhost.other.example",
        "http://127.0.0.1.other.example",
        "file://",
    ):
        text = await verdict(address, transport, origin=origin)
        assert origin in text and "allowed_origins" in text and "MCPWIRE_ALLOWED_ORIGINS" in text


@pytest.mark.parametrize("transport", NETWORK)
async def test_a_foreign_host_is_refused_by_name_on_loopback(address, transport):
    for host in ("localhost", "localhost:1", "127.0.0.1:1", "[::1]:1"):
        assert await verdict(address, transport, host) is None
    for host in ("other.example", "localhost.other.example:1", "127.0.0.1.other.example"):
        text = await verdict(address, transport, host, f"http://{host}")
        assert host in text and "allowed_hosts" in text and "MCPWIRE_ALLOWED_HOSTS" in text


@pytest.mark.parametrize("by", ["option", "variable"])
async def test_settings_let_hosts_and_origins_in(by, monkeypatch):
    settings = {"allowed_hosts": ["a.example", "*.b.example:*"], "allowed_origins": ["app://*"]}
    if by == "variable":
        for name in list(settings):
            monkeypatch.setenv(f"MCPWIRE_{name.upper()}", ", ".join(settings.pop(name)))
    async with serving(Server("guarded", **settings).asgi()) as address:
        for host in ("A.example", "a.example:8000", "x.b.example", "x.b.example:1", "localhost"):
            assert await verdict(address, "http", host, f"https://{host}") is None
        assert await verdict(address, "http", "a.example", "app://editor") is None
        assert await verdict(address, "http", "b.example")
        assert await verdict(address, "http", "a.example", "http://localhost:3000")


async def test_off_loopback_any_host_passes_but_its_pages_do_not():
    app = Server("public").asgi()

    async def as_if_public(scope, receive, send):
        await app({**scope, "server": ("192.0.2.1", 80)}, receive, send)

    async with serving(as_if_public) as address:
        assert await verdict(address, "http", "any.example") is None
        assert "Origin" in await verdict(address, "http", "any.example", "http://any.example")


async def test_a_refused_request_takes_no_session_and_ends_none():
    async with limited(max_sessions=1) as http:
        session = await open_session(http)
        assert await verdict(address_of(http), "http", origin="https://other.example")
        for method in ("GET", "POST", "DELETE", "OPTIONS"):
            foreign = session | {"Origin": "https://other.example"}
            assert (await http.request(method, "/mcp", headers=foreign)).status_code == 403
        assert await status_of(http, session) == 200


@pytest.mark.parametrize("path", ["/mcp", "/mcp/sse", "/mcp/messages"])
async def test_a_preflight_from_an_allowed_origin_passes(http, path):
    asked = "authorization, content-type, mcp-session-id, mcp-protocol-version, mcp-param-region"
    headers = {
        "Origin": "https://app.example",
        "Access-Control-Request-Method": "DELETE",
        "Access-Control-Request-Headers": asked,
    }
    response = await http.options(path, headers=headers)
    assert response.status_code == 204
    assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert "DELETE" in response.headers["access-control-allow-methods"]
    allowed = response.headers["access-control-allow-headers"].lower().split(", ")
    assert {*asked.split(", "), "mcp-method", "mcp-name", "last-event-id"} <= set(allowed)


async def test_an_allowed_page_can_read_answers_errors_and_streams(http):
    page = POST | {"Origin": "https://app.example"}
    async with contextlib.AsyncExitStack() as stack:
        for response in (
            await http.post("/mcp", json=INITIALIZE, headers=page),
            await http.post("/mcp", content=b"{", headers=page),
            await stack.enter_async_context(http.stream("GET", "/mcp/sse", headers=page)),
        ):
            assert response.headers["access-control-allow-origin"] == "https://app.example"
            assert "Mcp-Session-Id" in response.headers["access-control-expose-headers"]
            assert response.headers["vary"] == "Origin"
