import asyncio
import contextlib
import re
import time
from typing import Literal

import pytest
import websockets
from starlette.applications import Starlette
from starlette.routing import Mount

from mcpwire import Client, Context, MCPError, Server
from mcpwire.auth import AccessToken, AuthSettings, StaticToken
from mcpwire.types import CacheHint
from tests.deployment.peers import TRANSPORTS, WAYS, Peer, bearer, http, stateless, text
from tests.support import serving

pytestmark = pytest.mark.anyio
each_way = pytest.mark.parametrize("way", WAYS)
WELL_KNOWN = "/.well-known/oauth-protected-resource"


class Verifier:
    """Reads a token as `subject/scope,scope/expiry`."""

    async def verify_token(self, token):
        if token.count("/") != 2:
            return None
        subject, scopes, expiry = token.split("/")
        return AccessToken(
            token=token,
            client_id="app",
            subject=subject,
            scopes=scopes.split(","),
            expires_at=float(expiry) if expiry else None,
        )


def make(**options):
    server = Server("guarded", **{"token_verifier": Verifier(), **options})

    @server.tool
    async def caller(ctx: Context) -> str:
        return ctx.access_token.token

    @server.tool(scopes=["admin"])
    async def wipe() -> str:
        return "wiped"

    @server.prompt(scopes=["admin"])
    async def audit(area: Literal["pay"]) -> str:
        return area

    @server.resource("secret://plan", scopes=["admin"], cache=CacheHint(ttl_ms=9, scope="public"))
    async def plan() -> str:
        return "plan"

    @server.resource("secret://files/{area}", scopes=["admin"])
    async def file(area: Literal["pay"]) -> str:
        return area

    return server


async def knock(transport, address, headers, path="/mcp"):
    """The status and challenge with which a transport's first request is met."""
    if transport == "ws":
        try:
            async with Peer("ws", address, path, headers):
                return 200, None
        except websockets.InvalidStatus as error:
            return error.response.status_code, error.response.headers.get("www-authenticate")
    url = f"http://{address}{path}"
    async with http(headers=headers) as web:
        if transport == "sse":
            exchange = web.stream("GET", f"{url}/sse")
        else:
            exchange = web.stream("POST", url, **stateless("tools/list"))
        async with exchange as response:
            return response.status_code, response.headers.get("www-authenticate")


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_static_token_from_the_environment_guards_each_transport(transport, monkeypatch):
    monkeypatch.setenv("MCPWIRE_TOKEN", "secret")
    async with serving(make(token_verifier=None).asgi()) as address:
        metadata = f'resource_metadata="http://{address}{WELL_KNOWN}/mcp"'
        missing, wrong = f"Bearer {metadata}", f'Bearer error="invalid_token", {metadata}'
        for header, expected in {
            "": (401, missing),
            "Basic secret": (401, missing),
            "Bearer": (401, missing),
            "Bearer secrets": (401, wrong),
            "Bearer secret": (200, None),
            "bearer  secret": (200, None),
        }.items():
            assert await knock(transport, address, {"Authorization": header}) == expected
        assert (await knock("http", address, {}, "/mcp?access_token=secret"))[0] == 401


async def test_a_static_token_has_the_scopes_in_the_environment(monkeypatch):
    monkeypatch.setenv("MCPWIRE_TOKEN", "secret")
    monkeypatch.setenv("MCPWIRE_TOKEN_SCOPES", "read, admin")
    async with (
        serving(make(token_verifier=None).asgi()) as address,
        Peer("http", address, headers=bearer("secret")) as peer,
    ):
        assert text(await peer.call("wipe")) == "wiped"


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_required_scopes_and_expiry_are_checked_at_the_door(transport):
    async with serving(make(auth=AuthSettings(required_scopes=["mcp"])).asgi()) as address:
        status, challenge = await knock(transport, address, bearer("ada/other/"))
        assert status == 403
        assert challenge.startswith('Bearer error="insufficient_scope", scope="mcp", ')
        assert (await knock(transport, address, bearer("ada/mcp/1")))[0] == 401
        assert (await knock(transport, address, bearer("ada/mcp/")))[0] == 200


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("prefix", "root_path", "location"),
    [
        ("", "", f"{WELL_KNOWN}/tools/mcp"),
        ("/api", "", f"/api/tools/mcp{WELL_KNOWN}"),
        ("", "/proxy", f"/proxy/tools/mcp{WELL_KNOWN}"),
        ("/api", "/proxy", f"/proxy/api/tools/mcp{WELL_KNOWN}"),
    ],
)
async def test_a_challenge_leads_to_the_metadata(transport, prefix, root_path, location):
    app = Starlette()
    auth = AuthSettings(issuer_url="https://issuer.example", scopes_supported=["admin"])
    make(auth=auth).mount(app, "/tools/mcp")
    app = Starlette(routes=[Mount(prefix, app)]) if prefix else app
    async with serving(app, root_path=root_path) as address, http() as web:
        _, challenge = await knock(transport, address, {}, f"{prefix}/tools/mcp")
        url = re.search('resource_metadata="(.*?)"', challenge)[1]
        assert url == f"http://{address}{location}"
        assert (await web.get(url.replace("/proxy", ""))).json() == {
            "resource": f"http://{address}{root_path}{prefix}/tools/mcp",
            "resource_name": "guarded",
            "authorization_servers": ["https://issuer.example"],
            "scopes_supported": ["admin"],
            "bearer_methods_supported": ["header"],
        }


@pytest.mark.parametrize("path", ["/mcp", ""])
async def test_a_public_url_can_be_given(path):
    auth = AuthSettings(resource_server_url=f"https://shop.example{path}")
    async with serving(make(auth=auth).asgi()) as address, http() as web:
        _, challenge = await knock("http", address, {})
        assert f'"https://shop.example{WELL_KNOWN}{path}"' in challenge
        metadata = (await web.get(f"http://{address}{WELL_KNOWN}{path}")).json()
        assert metadata["resource"] == f"https://shop.example{path}"


ARGUMENT = {"name": "area", "value": ""}
TEMPLATE = {"type": "ref/resource", "uri": "secret://files/{area}"}
GUARDED = [
    ("tools/call", {"name": "wipe"}),
    ("prompts/get", {"name": "audit", "arguments": {"area": "pay"}}),
    ("resources/read", {"uri": "secret://plan"}),
    ("resources/read", {"uri": "secret://files/pay"}),
    ("completion/complete", {"ref": {"type": "ref/prompt", "name": "audit"}, "argument": ARGUMENT}),
    ("completion/complete", {"ref": TEMPLATE, "argument": ARGUMENT}),
]
LISTED = {"tools": "wipe", "prompts": "audit", "resources": "plan", "resources/templates": "file"}


@each_way
@pytest.mark.parametrize("scope", ["admin", "other"])
async def test_scopes_govern_every_way_to_reach_a_thing(way, scope):
    async with (
        serving(make().asgi()) as address,
        Peer(way, address, headers=bearer(f"ada/{scope}/")) as peer,
    ):
        for kind, name in LISTED.items():
            result = (await peer.request(f"{kind}/list"))["result"]
            assert (f"'name': '{name}'" in str(result)) == (scope == "admin")
        replies = [await peer.request(*each) for each in GUARDED]
        replies += [await peer.subscribe(uri) for uri in ("secret://plan", "secret://files/pay")]
    for reply in replies:
        if scope == "admin":
            assert "error" not in reply
        else:
            assert reply["error"]["data"] == {"requiredScopes": ["admin"]}
            assert not way.startswith("http") or reply["status"] == 403


class Introspector:
    """Gives scopes as an introspection endpoint does, in one string."""

    async def verify_token(self, token):
        if token == "crash":
            raise MCPError(4001, "The directory is down")
        return AccessToken(token=token, client_id="app", scopes=f"mcp {token}")


@pytest.mark.parametrize(("scope", "status"), [("admin", 200), ("admin:read", 403)])
async def test_scopes_in_one_string_count_only_whole(scope, status):
    for verifier in (Introspector(), StaticToken(scope, scopes=f"mcp {scope}")):
        for auth in (None, AuthSettings(required_scopes="mcp")):
            async with (
                serving(make(token_verifier=verifier, auth=auth).asgi()) as address,
                Peer("http", address, headers=bearer(scope)) as peer,
            ):
                assert (await peer.call("wipe"))["status"] == status


async def test_any_exception_from_a_verifier_gives_503():
    async with serving(make(token_verifier=Introspector()).asgi()) as address:
        assert await knock("http", address, bearer("crash")) == (503, None)


async def test_a_verifier_that_is_an_empty_collection_still_guards():
    class Keys(dict):
        async def verify_token(self, token):
            return self.get(token)

    async with serving(make(token_verifier=Keys()).asgi()) as address:
        assert (await knock("http", address, {}))[0] == 401


async def test_a_refusal_for_scope_says_which_to_ask_for():
    server = make(auth=AuthSettings(required_scopes=["mcp"]))
    async with serving(server.asgi()) as address, http(headers=bearer("ada/mcp/")) as web:
        response = await web.post(f"http://{address}/mcp", **stateless(*GUARDED[0]))
    challenge = response.headers["www-authenticate"]
    assert challenge.startswith('Bearer error="insufficient_scope", scope="mcp admin", ')


async def test_scopes_close_a_thing_to_the_network_without_auth_but_not_to_a_local_client():
    server = make(token_verifier=None)
    async with serving(server.asgi()) as address, Peer("http", address) as peer:
        assert (await peer.call("wipe"))["status"] == 403
    async with Client(server) as client:
        assert (await client.call_tool("wipe")).content[0].text == "wiped"


@pytest.mark.parametrize("verifier", [Verifier(), None], ids=["auth", "no-auth"])
async def test_what_depends_on_the_caller_is_never_publicly_cacheable(verifier):
    public = CacheHint(ttl_ms=1000, scope="public")
    hints = {"tools/list": public, "resources/read": public}
    server = make(token_verifier=verifier, cache_hints=hints)

    @server.resource("open://same")
    async def same() -> str:
        return "same"

    @server.resource("open://mine")
    async def mine(ctx: Context) -> str:
        return ctx.headers["authorization"]

    async with (
        serving(server.asgi()) as address,
        Peer("http", address, headers=bearer("ada/admin/")) as peer,
    ):

        async def scope_of(method, **params):
            return (await peer.request(method, params))["result"]["cacheScope"]

        assert await scope_of("tools/list") == "private"
        assert await scope_of("resources/read", uri="open://mine") == "private"
        if verifier:
            assert await scope_of("resources/read", uri="secret://plan") == "private"
        else:
            assert await scope_of("resources/read", uri="open://same") == "public"


@pytest.mark.parametrize("way", ["http-session", "sse"])
async def test_a_session_is_its_callers_through_a_refresh_and_nobody_elses(way):
    async with (
        serving(make().asgi()) as address,
        Peer(way, address, headers=bearer("ada/first/")) as peer,
    ):
        peer.headers |= bearer("bob/admin/")
        assert (await peer.call("caller"))["status"] == 404
        if way == "http-session":
            for method in ("GET", "DELETE"):
                response = await peer.http.request(method, peer.url, headers=peer.headers)
                assert response.status_code == 404
        del peer.headers["Authorization"]
        assert (await peer.call("caller"))["status"] == 401
        peer.headers |= bearer("ada/admin/")
        assert text(await peer.call("caller")) == "ada/admin/"
        assert text(await peer.call("wipe")) == "wiped"
        peer.headers |= bearer("ada/first/")
        assert "error" in await peer.call("wipe")


async def test_streams_and_sockets_end_when_their_token_expires(caplog):
    server = make()
    async with serving(server.asgi()) as address, contextlib.AsyncExitStack() as stack:
        expiry = time.time() + 2
        headers = bearer(f"ada//{expiry}")
        peers = [await stack.enter_async_context(Peer(w, address, headers=headers)) for w in WAYS]
        for peer in peers:
            await peer.subscribe("item://a")
        for peer in peers:
            assert await peer.ended() is not False
            assert time.time() > expiry - 0.05
            if peer.way.startswith("ws"):
                assert peer.socket.close_code == 1008
        session = peers[WAYS.index("http-session")]
        server.notify_updated("item://a")
        session.headers |= bearer("ada//")
        await session.open_stream()
        await session.updated("item://a")
        await session.http.delete(session.url, headers=session.headers)
    assert "Traceback" not in caplog.text


@each_way
async def test_past_its_token_a_connection_carries_only_the_reply_to_an_admitted_call(way):
    server, expiry, release = make(), time.time() + 2, asyncio.Event()

    @server.tool
    async def slow() -> str:
        await release.wait()
        return "done"

    async with (
        serving(server.asgi()) as address,
        Peer(way, address, headers=bearer(f"ada//{expiry}")) as peer,
    ):
        await peer.subscribe("item://a")
        call = await peer.start("slow")
        await asyncio.sleep(expiry - time.time() + 0.2)
        server.notify_updated("item://a")
        if way.startswith("ws"):
            assert (await peer.call("caller"))["error"]["ran"] is False
        release.set()
        assert text(await peer.reply(call)) == "done"
        assert await peer.ended() is not False
        assert "notifications/resources/updated" not in str(peer.inbox)


def test_auth_settings_without_a_verifier_are_refused():
    with pytest.raises(ValueError, match="token_verifier"):
        Server("open", auth=AuthSettings(required_scopes=["mcp"]))
