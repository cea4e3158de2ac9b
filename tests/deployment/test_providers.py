"""What an OAuth client is told, and the manual's settings with each provider's kind of token."""

import re
import time

import pytest
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount

from mcpwire import Client, Context, Limits, MCPError, Server
from mcpwire.auth import AccessToken, AuthSettings, JWTVerifier
from tests.cli.support import SERVER
from tests.deployment.peers import TRANSPORTS, WAYS, Peer, bearer, client, http, stateless, text
from tests.deployment.test_auth import GUARDED, WELL_KNOWN, knock, make
from tests.deployment.test_jwt import issuing, sign
from tests.support import MCPWIRE, ROOT, launched, serving, until

pytestmark = pytest.mark.anyio
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)
SHOP = "https://shop.example.com/mcp"
MANUAL = (ROOT / "docs/auth.md").read_text()
# Nothing fetches it: these tests send no token.
NO_KEYS = "http://127.0.0.1:1/jwks"


def field(challenge, name):
    return re.search(f'[ ,]{name}="(.*?)"', challenge)[1]


async def metadata_at(address, path=f"{WELL_KNOWN}/mcp", headers=None):
    async with http(headers=headers) as web:
        return (await web.get(f"http://{address}{path}")).json()


@each_transport
async def test_a_first_sign_in_is_offered_every_scope_but_offline_access(transport):
    auth = AuthSettings(required_scopes=["mcp"], scopes_supported="admin offline_access mcp")
    async with serving(make(auth=auth).asgi()) as address:
        for headers in ({}, bearer("invalid")):
            status, challenge = await knock(transport, address, headers)
            assert (status, field(challenge, "scope")) == (401, "mcp admin")
        assert (await metadata_at(address))["scopes_supported"] == ["mcp", "admin"]


async def test_a_403_names_only_what_that_call_needs():
    auth = AuthSettings(required_scopes=["mcp"], scopes_supported=["admin", "billing"])
    async with serving(make(auth=auth).asgi()) as address, http() as web:
        for scopes, needed in (("other", "mcp"), ("mcp", "mcp admin")):
            web.headers.update(bearer(f"ada/{scopes}/"))
            response = await web.post(f"http://{address}/mcp", **stateless(*GUARDED[0]))
            assert field(response.headers["www-authenticate"], "scope") == needed


@pytest.mark.parametrize("way", WAYS)
async def test_every_refusal_names_a_scope_as_the_client_must_ask_for_it(way):
    server = make(auth=AuthSettings(scope_prefix="api://app/"))
    async with (
        serving(server.asgi()) as address,
        Peer(way, address, headers=bearer("ada/other/")) as peer,
    ):
        replies = [await peer.request(*each) for each in GUARDED]
        for reply in [*replies, await peer.subscribe("secret://plan")]:
            assert reply["error"]["data"] == {"requiredScopes": ["api://app/admin"]}


@each_transport
async def test_challenges_have_the_prefix_except_on_openid_scopes(transport):
    auth = AuthSettings(required_scopes="mcp", scopes_supported="openid", scope_prefix="api://app/")
    async with serving(make(auth=auth).asgi()) as address:
        for headers, scope in (({}, "api://app/mcp openid"), (bearer("ada//"), "api://app/mcp")):
            assert field((await knock(transport, address, headers))[1], "scope") == scope


class Prefixed:
    """Reads a token as its scopes."""

    checks = 0

    async def verify_token(self, token):
        self.checks += 1
        return AccessToken(token=token, client_id="app", scopes=token)


async def test_only_this_servers_prefix_is_taken_off_a_tokens_scopes():
    server = make(token_verifier=Prefixed(), auth=AuthSettings(scope_prefix="shop/"))
    async with serving(server.asgi()) as address:
        for scope, status in (("shop/admin", 200), ("admin", 200), ("bank/admin", 403)):
            async with Peer("http", address, headers=bearer(scope)) as peer:
                assert (await peer.call("wipe"))["status"] == status


async def test_the_prefix_holds_for_events_and_when_a_stream_is_checked_again():
    verifier, auth = Prefixed(), AuthSettings(scope_prefix="shop/")
    server = make(token_verifier=verifier, auth=auth, limits=Limits(recheck_interval=0.01))

    @server.event("paid", scopes=["admin"])
    class Paid(BaseModel):
        number: int

    async with serving(server.asgi()) as address:
        async with Peer("ws", address, headers=bearer("other")) as peer:
            refusal = await peer.request("events/poll", {"name": "paid"})
            assert refusal["error"]["data"] == {"requiredScopes": ["shop/admin"]}
        async with Peer("ws", address, headers=bearer("shop/admin")) as peer:
            await peer.send("events/stream", {"name": "paid"})
            await peer.heard("notifications/events/active")
            await until(lambda: verifier.checks > 4)
            await server.emit(Paid(number=1))
            await peer.heard("notifications/events/event")


def variables_under(heading):
    block = re.search(f"# {heading}\n.*?```sh\n(.*?)```", MANUAL, re.S)[1]
    return dict(line.split("=", 1) for line in block.splitlines())


KEYCLOAK = {"iss": "https://login.example.com/realms/REALM", "azp": "host"}
AUTH0 = {"iss": "https://TENANT.us.auth0.com/"}
ENTRA = {"iss": "https://login.microsoftonline.com/TENANT_ID/v2.0"}
COGNITO = {"iss": "https://cognito-idp.REGION.amazonaws.com/POOL_ID"}
COGNITO_ACCESS = COGNITO | {"client_id": "APP_CLIENT_ID", "token_use": "access"}
# An access token's claims, its claim for scopes, what that leaves off them, and an ID token's.
SHAPES = {
    "Keycloak": (
        KEYCLOAK | {"aud": [SHOP, "account"], "typ": "Bearer"},
        "scope",
        "",
        KEYCLOAK | {"aud": ["host", SHOP], "typ": "ID"},
    ),
    "Auth0": (AUTH0 | {"aud": SHOP, "azp": "host"}, "scope", "", AUTH0 | {"aud": "host"}),
    "Entra ID": (
        ENTRA | {"aud": "APP_ID", "azp": "host"},
        "scp",
        f"{SHOP}/",
        ENTRA | {"aud": "host"},
    ),
    "Cognito": (
        COGNITO_ACCESS | {"aud": None},
        "scope",
        "",
        COGNITO | {"aud": "APP_CLIENT_ID", "token_use": "id"},
    ),
}


def shop():
    server = Server("shop")

    @server.tool(scopes=["orders:write"])
    async def cancel_order(ctx: Context) -> str:
        return " ".join(ctx.access_token.scopes)

    return server


@pytest.mark.parametrize("provider", SHAPES)
async def test_a_client_that_asks_for_what_it_is_offered_reaches_the_tools(provider, monkeypatch):
    access, claim, left_off, identity = SHAPES[provider]
    variables = variables_under("Providers") | variables_under(provider)
    async with issuing() as issuer:
        issuer.publish(rsa="rsa")
        for name, value in (variables | {"MCPWIRE_JWKS_URL": issuer.url}).items():
            monkeypatch.setenv(name, value)
        async with serving(shop().asgi()) as address:
            offered = field((await knock("http", address, {}))[1], "scope").split()
            prefix = variables.get("MCPWIRE_SCOPE_PREFIX", "")
            assert offered == [f"{prefix}mcp", f"{prefix}orders:write"]
            metadata = await metadata_at(address)
            assert metadata["scopes_supported"] == offered
            sign_in_at = variables.get("MCPWIRE_ISSUER_URL", access["iss"])
            assert metadata["authorization_servers"] == [sign_in_at]

            granted = {claim: " ".join(each.removeprefix(left_off) for each in offered)}
            headers = bearer(sign("rsa", nbf=int(time.time()) + 2, **access, **granted))
            for way in WAYS:
                async with Peer(way, address, headers=headers) as peer:
                    assert text(await peer.call("cancel_order")) == "mcp orders:write"
            for transport in TRANSPORTS:
                refused = await knock(transport, address, bearer(sign("rsa", **identity)))
                assert refused[0] == 401


async def test_an_apps_roles_open_tools_by_a_variable(monkeypatch):
    token = sign(**SHAPES["Entra ID"][0], roles=["mcp", "orders:write"])
    variables = variables_under("Providers") | variables_under("Entra ID")
    async with issuing() as issuer:
        for name, value in (variables | {"MCPWIRE_JWKS_URL": issuer.url}).items():
            monkeypatch.setenv(name, value)
        async with serving(shop().asgi()) as address:
            assert (await knock("http", address, bearer(token)))[0] == 403
        monkeypatch.setenv("MCPWIRE_SCOPE_CLAIMS", "scp,roles")
        async with serving(shop().asgi()) as address:
            for way in WAYS:
                async with client(way, address, headers=bearer(token)) as caller:
                    assert not (await caller.call_tool("cancel_order")).is_error


async def test_an_in_memory_caller_is_told_the_prefixed_name_too():
    server = make(auth=AuthSettings(scope_prefix="api://app/"))
    async with Client(server, access_token=AccessToken(scopes=["other"])) as caller:
        with pytest.raises(MCPError, match="api://app/admin"):
            await caller.call_tool("wipe")


def proxied(audience):
    verifier = JWTVerifier(NO_KEYS, issuer="https://login.example.com", audience=audience)
    return make(token_verifier=verifier, allowed_hosts=["*"])


HOST, PROTO, FORWARDED = "Host", "X-Forwarded-Proto", "X-Forwarded-Host"


@pytest.mark.parametrize(
    ("audience", "headers", "origin"),
    [
        (SHOP, {HOST: "shop.example.com"}, "https://shop.example.com"),
        (SHOP, {HOST: "Shop.example.com:443"}, "https://shop.example.com"),
        ("https://shop.example.com/", {HOST: "shop.example.com"}, "https://shop.example.com"),
        ("https://a.example:8443/mcp", {HOST: "a.example:8443"}, "https://a.example:8443"),
        (["api://app", SHOP, "https://b.example/mcp"], {HOST: "b.example"}, "https://b.example"),
        (SHOP, {HOST: "mcp:8000", FORWARDED: "shop.example.com, edge"}, "https://shop.example.com"),
        ("api://app", {HOST: "shop.example.com", PROTO: "https, http"}, "https://shop.example.com"),
        (SHOP, {HOST: "staging.example", PROTO: "https"}, "https://staging.example"),
        (SHOP, {HOST: "localhost:8000"}, "http://localhost:8000"),
        ("https://localhost:8000/mcp", {HOST: "localhost:8000"}, "http://localhost:8000"),
        (SHOP, {HOST: "shop.example.com:8000"}, "http://shop.example.com:8000"),
        (SHOP, {HOST: "devbox", FORWARDED: "stranger.example"}, "http://devbox"),
        (["http://lan/mcp", "https://lan/mcp"], {HOST: "lan"}, "http://lan"),
        ("api://app", {HOST: "app"}, "http://app"),
    ],
)
async def test_the_public_url_is_found_behind_a_proxy_that_is_not_trusted(
    audience, headers, origin
):
    # uvicorn treats a proxy that is not on loopback as it does any with this option.
    async with serving(proxied(audience).asgi(), proxy_headers=False) as address:
        assert (await metadata_at(address, headers=headers))["resource"] == f"{origin}/mcp"
        for transport in ("http", "sse"):
            _, challenge = await knock(transport, address, headers)
            assert field(challenge, "resource_metadata") == f"{origin}{WELL_KNOWN}/mcp"


@each_transport
async def test_a_mount_under_a_prefix_keeps_its_own_path_behind_a_proxy(transport):
    inner, headers = Starlette(), {FORWARDED: "shop.example.com"}
    proxied(SHOP).mount(inner, "/mcp")
    async with serving(Starlette(routes=[Mount("/api", inner)]), proxy_headers=False) as address:
        _, challenge = await knock(transport, address, headers, "/api/mcp")
        metadata = await metadata_at(address, f"/api/mcp{WELL_KNOWN}", headers)
    assert metadata["resource"] == "https://shop.example.com/api/mcp"
    assert field(challenge, "resource_metadata") == metadata["resource"] + WELL_KNOWN


JWTS = {
    "MCPWIRE_JWKS_URL": NO_KEYS,
    "MCPWIRE_ISSUER": "https://a.example",
    "MCPWIRE_AUDIENCE": SHOP,
}


@pytest.mark.parametrize(("variables", "fixed"), [(JWTS, False), ({"MCPWIRE_TOKEN": "x"}, True)])
async def test_serve_prints_a_fixed_header_only_where_there_is_no_oauth(variables, fixed):
    with launched(*MCPWIRE, "serve", SERVER, "--port", "{port}", **variables) as server:
        await until(lambda: "mcpServers" in server.log.read_text())
        assert ("Authorization" in server.log.read_text()) == fixed
