"""The OAuth providers, against an authorization server that others wrote."""

import asyncio
import contextlib
import json
import sys
import time
from urllib.parse import parse_qs, urlsplit

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives import serialization

from mcpwire import Client, ConnectionClosedError, Context, MCPError
from mcpwire.oauth import ClientCredentialsOAuthProvider, OAuthClientProvider, OAuthFlowError
from tests.auth.support import SIGNER_KEY, URLS, WAYS, Tick, issuing, open_shop
from tests.support import PATIENCE, ROOT, free_port, launched
from tests.test_docs import code_of

pytestmark = pytest.mark.anyio

PEM = SIGNER_KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)


def asked(url):
    return {name: value for name, [value] in parse_qs(urlsplit(url).query).items()}


async def expiry_of(client):
    token = (await client.call_tool("token")).text
    return jwt.decode(token, options={"verify_signature": False})["exp"]


def expire(saved):
    for key, text in saved.items():
        saved[key] = json.dumps(json.loads(text) | {"access_token": "old", "expires_at": 1})


@pytest.mark.parametrize(("transport", "mode"), WAYS)
async def test_a_subscriber_signs_in_once_and_stays_across_two_expiries(
    hasty_issuer, person, transport, mode
):
    auth = OAuthClientProvider(redirect_handler=person)
    async with (
        open_shop(hasty_issuer) as shop,
        Client(URLS[transport].format(shop.address), mode=mode, auth=auth) as client,
        client.subscribe("order://1") as updates,
    ):
        for _ in range(2):
            # With no call meanwhile, so that the streams renew the token by themselves.
            await asyncio.sleep(await expiry_of(client) - time.time() + 0.1)
            async with asyncio.timeout(PATIENCE):
                assert await anext(updates) == "order://1"
                shop.notify_updated("order://1")
                assert await anext(updates) == "order://1"
        assert (await client.call_tool("whoami")).text == "ada"
    seen = hasty_issuer.seen()
    assert seen[:2] == ["registered", "authorization_code"] and set(seen[2:]) == {"refresh_token"}
    assert len(seen) >= 4 and len(person.shown) == 1


@pytest.mark.parametrize(("transport", "mode"), WAYS)
async def test_no_call_fails_while_tokens_expire(hasty_issuer, person, transport, mode):
    auth, tokens = OAuthClientProvider(redirect_handler=person), set()

    async def keep_calling():
        while len(tokens) < 3:
            tokens.add((await client.call_tool("token")).text)

    async with (
        open_shop(hasty_issuer) as shop,
        Client(URLS[transport].format(shop.address), mode=mode, auth=auth) as client,
        asyncio.timeout(PATIENCE),
    ):
        await asyncio.gather(*(keep_calling() for _ in range(4)))
    assert "invalid_grant" not in hasty_issuer.seen()


@pytest.mark.parametrize("transport", ["http", "ws"])
async def test_no_event_is_lost_or_repeated_across_expiries(hasty_issuer, person, transport):
    async def emit():
        for number in range(70):
            await shop.emit(Tick(number=number))
            await asyncio.sleep(0.1)

    auth = OAuthClientProvider(redirect_handler=person)
    async with (
        open_shop(hasty_issuer) as shop,
        Client(URLS[transport].format(shop.address), auth=auth) as client,
        client.events("tick") as events,
    ):
        emitter = asyncio.create_task(emit())
        assert [(await anext(events)).data["number"] for _ in range(70)] == [*range(70)]
        await emitter
    assert hasty_issuer.seen().count("refresh_token") >= 2


async def test_the_request_has_pkce_a_resource_and_the_offered_scopes(shop, person):
    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=person)):
        said = asked(*person.shown)
    assert (said["code_challenge_method"], said["resource"]) == ("S256", shop.url)
    assert said["scope"] == "mcp orders:write offline_access"
    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=person, scope="mcp")):
        assert asked(person.shown[1])["scope"] == "mcp offline_access"


async def test_clients_that_start_together_share_one_sign_in_and_one_refresh(issuer, shop, person):
    async def call_from(urls, auth):
        async def call(url):
            async with Client(url.format(shop.address), auth=auth) as client:
                return await asyncio.gather(*(client.call_tool("token") for _ in range(5)))

        results = await asyncio.gather(*map(call, [*urls] * 2))
        return {result.text for each in results for result in each}

    saved = {}
    auth = OAuthClientProvider(redirect_handler=person, storage=saved)
    [first] = await call_from([URLS["http"], URLS["ws"]], auth)
    expire(saved)
    [second] = await call_from(URLS.values(), OAuthClientProvider(storage=saved))
    assert first != second
    assert issuer.seen() == ["registered", "authorization_code", "refresh_token"]


@pytest.mark.parametrize(("transport", "mode"), WAYS)
async def test_a_call_steps_up_once_and_keeps_the_earlier_scopes(shop, person, transport, mode):
    auth = OAuthClientProvider(redirect_handler=person)
    async with Client(URLS[transport].format(shop.address), mode=mode, auth=auth) as client:
        results = await asyncio.gather(*(client.call_tool("wipe") for _ in range(3)))
        assert [each.text for each in results] == ["wiped"] * 3 and len(shop.runs) == 3
    _, second = person.shown
    assert set(asked(second)["scope"].split()) == {"mcp", "orders:write", "admin", "offline_access"}


@pytest.mark.parametrize(("transport", "mode"), WAYS)
async def test_a_subscription_steps_up(shop, person, transport, mode):
    auth = OAuthClientProvider(redirect_handler=person)
    async with (
        Client(URLS[transport].format(shop.address), mode=mode, auth=auth) as client,
        client.subscribe("vault://key") as updates,
    ):
        shop.notify_updated("vault://key")
        assert await anext(updates) == "vault://key"


async def test_a_step_up_keeps_the_client_and_outlives_a_call_that_times_out(issuer, shop, person):
    shown = asyncio.Queue()

    async def first_at_once(url):
        await (shown.put(url) if person.shown else person(url))

    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=first_at_once)) as client:
        with pytest.raises(TimeoutError):
            await client.call_tool("wipe", {}, 1)
        await person(await shown.get())
        assert (await client.call_tool("wipe")).text == "wiped"
    assert issuer.seen() == ["registered", "authorization_code", "authorization_code"]


async def test_tokens_that_cannot_be_saved_are_not_lost(issuer, shop, person):
    class Flaky(dict):
        failures = 0

        def __setitem__(self, key, value):
            if self.failures:
                self.failures -= 1
                raise ConnectionError("The database is down")
            super().__setitem__(key, value)

    saved = Flaky()
    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=person, storage=saved)):
        pass
    for failures in (1, 0):
        expire(saved)
        saved.failures = failures
        async with Client(shop.url, auth=OAuthClientProvider(storage=saved)) as client:
            assert (await client.call_tool("whoami")).text == "ada"
    assert issuer.seen()[2:] == ["refresh_token"] * 2


async def test_a_declined_step_up_fails_that_call_alone(issuer, shop, person):
    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=person)) as client:
        person.declines = True
        with pytest.raises(OAuthFlowError, match="access_denied") as caught:
            await client.call_tool("wipe")
        assert "insufficient_scope" in caught.value.challenge and not caught.value.may_have_run
        assert (await client.call_tool("whoami")).text == "ada"
        person.declines = False
        assert (await client.call_tool("wipe")).text == "wiped"
    assert issuer.seen().count("registered") == 1


async def test_a_slow_person_is_not_taken_for_a_silent_server(shop, person):
    async def dawdle(url):
        await asyncio.sleep(5.5)
        await person(url)

    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=dawdle)) as client:
        assert (client.protocol_version, len(person.shown)) == ("2026-07-28", 1)


async def test_a_stray_request_to_the_callback_does_not_end_the_sign_in(shop, person):
    async def with_noise(url):
        async with httpx2.AsyncClient(trust_env=False) as other:
            for rest in ("?code=x&state=guess", "?error=<b>&state=", "/../favicon.ico"):
                page = await other.get(asked(url)["redirect_uri"] + rest)
                assert page.status_code == 404 and "<b>" not in page.text
        assert "close this tab" in (await person(url)).text

    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=with_noise)) as client:
        assert (await client.call_tool("whoami")).text == "ada"


async def test_a_sign_in_that_is_given_up_frees_its_port(shop):
    shown = asyncio.Queue()
    client = Client(shop.url, auth=OAuthClientProvider(redirect_handler=shown.put))
    opening = asyncio.create_task(client.__aenter__())
    callback = asked(await shown.get())["redirect_uri"]
    opening.cancel()
    await asyncio.wait([opening])
    async with httpx2.AsyncClient(trust_env=False) as browser, asyncio.timeout(PATIENCE):
        with contextlib.suppress(httpx2.TransportError):
            while await browser.get(callback):
                pass
        with pytest.raises(httpx2.ConnectError):
            await browser.get(callback)


async def test_a_sign_in_that_nobody_finishes_ends(shop, monkeypatch):
    monkeypatch.setattr("mcpwire._client.oauth.browser.SIGN_IN_SECONDS", 1)
    client = Client(shop.url, auth=OAuthClientProvider(redirect_handler=lambda url: None))
    with pytest.raises(OAuthFlowError, match="Nobody signed in within 1 s"):
        await client.__aenter__()


async def test_a_web_app_takes_the_answer_at_its_own_route(issuer, shop, person):
    shown = asyncio.Queue()

    async def came_back():
        return await person.far_away(await shown.get())

    auth = OAuthClientProvider(
        client_id="desk",
        client_secret="desk-secret",
        redirect_uri="http://127.0.0.1:1/back",
        redirect_handler=shown.put,
        callback_handler=came_back,
    )
    async with Client(shop.url, auth=auth) as client:
        assert (await client.call_tool("whoami")).text == "ada"
    assert issuer.seen() == ["authorization_code"]


async def test_each_server_gets_a_token_of_its_own(issuer, shop, person):
    auth = OAuthClientProvider(redirect_handler=person)
    async with open_shop(issuer) as other:
        for server in (shop, other, shop):
            async with Client(server.url, auth=auth) as client:
                token = (await client.call_tool("token")).text
            assert jwt.decode(token, options={"verify_signature": False})["aud"] == server.url
    assert len(person.shown) == 2


async def test_a_secret_goes_to_no_second_issuer(shop):
    auth = ClientCredentialsOAuthProvider("robot", "s3cret: +/%")
    async with Client(shop.url, auth=auth) as client:
        assert (await client.call_tool("whoami")).text == "robot"
    with issuing() as stranger:
        async with open_shop(stranger) as other:
            with pytest.raises(OAuthFlowError, match="is registered with"):
                await Client(other.url, auth=auth).__aenter__()
        assert stranger.seen() == []


async def test_an_issuer_that_has_forgotten_the_client_gets_a_new_registration(person):
    saved, port, shops_port = {}, free_port(), free_port()
    for _ in range(2):
        with issuing(port=port) as issuer:
            auth = OAuthClientProvider(redirect_handler=person, storage=saved)
            async with open_shop(issuer, shops_port) as shop, Client(shop.url, auth=auth) as client:
                assert (await client.call_tool("whoami")).text == "ada"
            seen = issuer.seen()
    assert seen == ["invalid_client", "registered", "authorization_code"]


async def test_an_outage_of_the_issuer_loses_no_sign_in(issuer, shop, person):
    saved = {}
    async with Client(shop.url, auth=OAuthClientProvider(redirect_handler=person, storage=saved)):
        expire(saved)
    before = dict(saved)
    issuer.launch.process.kill()
    issuer.launch.process.wait()
    with pytest.raises(ConnectionClosedError, match=f"Cannot reach {issuer.url}/token") as caught:
        await Client(shop.url, auth=OAuthClientProvider(storage=saved)).__aenter__()
    assert not isinstance(caught.value, OAuthFlowError) and saved == before


@pytest.mark.parametrize(
    "client",
    [
        {"client_id": "robot", "client_secret": "s3cret: +/%"},
        {"client_id": "signer", "private_key": PEM, "algorithm": "ES256"},
    ],
    ids=["secret", "jwt"],
)
async def test_a_program_signs_itself_in_again_and_steps_up(hasty_issuer, client):
    auth, declared = ClientCredentialsOAuthProvider(**client, issuer=hasty_issuer.url), []
    async with open_shop(hasty_issuer) as shop, Client(shop.url, auth=auth) as ours:

        @shop.tool
        async def note(ctx: Context) -> None:
            declared.extend(ctx.client_capabilities["extensions"])

        await asyncio.sleep(await expiry_of(ours) - time.time())
        assert (await ours.call_tool("whoami")).text == client["client_id"]
        assert (await ours.call_tool("wipe")).text == "wiped"
        await ours.call_tool("note")
    assert set(hasty_issuer.seen()) == {"client_credentials"}
    assert "io.modelcontextprotocol/oauth-client-credentials" in declared


async def test_a_wrong_secret_is_named_and_not_shown(shop):
    with pytest.raises(OAuthFlowError, match="invalid_client") as caught:
        await Client(shop.url, auth=ClientCredentialsOAuthProvider("robot", "hunter2")).__aenter__()
    assert "hunter2" not in str(caught.value) and "resource_metadata" in caught.value.challenge


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: ClientCredentialsOAuthProvider("id"), "either"),
        (lambda: ClientCredentialsOAuthProvider("id", private_key=PEM), "algorithm RS256"),
        (lambda: OAuthClientProvider(client_secret="x"), "client id"),
        (lambda: OAuthClientProvider(client_metadata_url="https://app.example"), "path"),
        (lambda: OAuthClientProvider(redirect_uri="http://app.example/back"), "localhost"),
        (lambda: OAuthClientProvider(callback_handler=input), "redirect_uri"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(make, problem):
    with pytest.raises(ValueError, match=problem):
        make()


@contextlib.contextmanager
def the_manuals_shop(issuer, folder):
    port = free_port()
    code = code_of(ROOT / "docs/auth.md").rpartition('if __name__ == "__main__"')[0]
    code = code.replace("https://login.example.com/.well-known/jwks.json", f"{issuer.url}/jwks")
    code = code.replace("https://login.example.com", issuer.url)
    (folder / "shop.py").write_text(
        code.replace("https://shop.example.com", f"http://127.0.0.1:{port}")
    )
    command = [sys.executable, "-m", "mcpwire", "serve", folder / "shop.py", "--port", "{port}"]
    with launched(*command, port=port) as server:
        yield f"http://{server.address}/mcp"


def official_provider(url, person):
    from mcp.client import auth
    from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

    class Memory:
        tokens = client = None

        async def get_tokens(self):
            return self.tokens

        async def set_tokens(self, tokens):
            self.tokens = tokens

        async def get_client_info(self):
            return self.client

        async def set_client_info(self, client):
            self.client = client

    async def came_back():
        return AuthorizationCodeResult(**asked(await person.far_away(await shown.get())))

    shown = asyncio.Queue()
    metadata = OAuthClientMetadata(redirect_uris=["http://127.0.0.1:1/back"])
    return auth.OAuthClientProvider(url, metadata, Memory(), shown.put, came_back)


async def test_the_official_oauth_client_reaches_the_manuals_scoped_tool(issuer, person, tmp_path):
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    with the_manuals_shop(issuer, tmp_path) as url:
        async with (
            httpx2.AsyncClient(auth=official_provider(url, person), trust_env=False) as http,
            mcp.Client(streamable_http_client(url, http_client=http)) as client,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["cancel_order"]
            result = await client.call_tool("cancel_order", {"number": 7})
    assert result.content[0].text == "ada cancelled order 7"


@pytest.mark.parametrize("transport", URLS)
async def test_the_official_sdks_sign_in_serves_as_an_httpx_auth(shop, person, transport):
    from mcp.client.oauth import BrowserAuth

    # That class wants the URL to be the very resource, which it is not on SSE.
    auth = (
        official_provider(shop.url, person)
        if transport == "sse"
        else BrowserAuth("Test", open_url=person)
    )
    async with Client(URLS[transport].format(shop.address), auth=auth) as client:
        assert (await client.call_tool("whoami")).text == "ada"


async def test_a_token_that_the_server_never_takes_ends_in_its_refusal(issuer, person):
    async with open_shop(issuer) as shop:
        auth = OAuthClientProvider(redirect_handler=person)
        # The token is for this name, and the server's audience is its address.
        with pytest.raises(MCPError, match="invalid") as caught:
            await Client(shop.url.replace("127.0.0.1", "localhost"), auth=auth).__aenter__()
    assert caught.value.status == 401 and len(person.shown) == 1
