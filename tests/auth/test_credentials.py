"""`auth=` and `verify=`, and what becomes of calls and subscriptions when a token expires."""

import asyncio
import contextlib
import ssl
import time

import httpx2
import pytest
import trustme
from starlette.responses import PlainTextResponse, RedirectResponse

from mcpwire import Client, ConnectionClosedError, MCPError
from mcpwire.auth import AccessToken
from mcpwire.oauth import OAuthClientProvider
from tests.auth.support import URLS, WAYS
from tests.client import peer
from tests.client.test_failures import start_holding
from tests.support import PATIENCE, serving

pytestmark = pytest.mark.anyio


class Tokens:
    """Issues tokens and checks them."""

    def __init__(self, seconds=600):
        self.seconds, self.issued = seconds, {}

    async def __call__(self):
        await asyncio.sleep(0.05)
        self.issued[token := f"t{len(self.issued)}"] = time.time() + self.seconds
        return token

    def revoke(self):
        self.issued = dict.fromkeys(self.issued, 0)

    async def verify_token(self, token):
        expiry = self.issued.get(token)
        return AccessToken(token=token, subject="ada", expires_at=expiry) if expiry else None


@contextlib.asynccontextmanager
async def guarded(tokens, transport, **options):
    server = peer.build(token_verifier=tokens)
    async with serving(server.asgi(), **options) as address:
        yield server, URLS[transport].format(address)


async def sent(client):
    return (await client.call_tool("header", {"name": "authorization"})).text


class Fetching(httpx2.Auth):
    """Like many, it reads each response and sends a request of its own after a 401."""

    requires_response_body = True

    def __init__(self, url):
        self.url, self.token = url, "stale"

    def auth_flow(self, request):
        request.headers["Authorization"] = f"Bearer {self.token}"
        if (yield request).status_code == 401:
            self.token = (yield httpx2.Request("POST", self.url)).text
            request.headers["Authorization"] = f"Bearer {self.token}"
            yield request


@pytest.mark.parametrize("transport", URLS)
async def test_a_token_a_function_and_an_httpx_auth_all_work(transport):
    tokens, seen_by_issuer = Tokens(), []

    async def issue(scope, receive, send):
        seen_by_issuer.extend(dict(scope["headers"]))
        await PlainTextResponse(await tokens())(scope, receive, send)

    async with guarded(tokens, transport) as (_, url), serving(issue, lifespan="off") as issuer:
        pasted = f"Bearer {await tokens()}\r\n"
        for number, auth in enumerate([pasted, tokens, Fetching(f"http://{issuer}/token")]):
            async with Client(url, auth=auth, headers={"X-Key": "secret"}) as client:
                assert await sent(client) == f"Bearer t{number}"
    assert b"x-key" not in seen_by_issuer


async def test_a_token_reaches_a_server_in_memory():
    tokens = Tokens()
    async with Client(peer.build(token_verifier=tokens), auth=tokens) as client:
        assert await sent(client) == "Bearer t0"


@pytest.mark.parametrize(("transport", "mode"), [w for w in WAYS if w[0] != "ws"])
async def test_concurrent_calls_share_one_new_token(transport, mode):
    tokens = Tokens()
    async with (
        guarded(tokens, transport) as (_, url),
        Client(url, mode=mode, auth=tokens) as client,
    ):
        tokens.revoke()
        assert await asyncio.gather(*(sent(client) for _ in range(20))) == ["Bearer t1"] * 20
    assert len(tokens.issued) == 2


@pytest.mark.parametrize("transport", URLS)
async def test_a_refusal_keeps_its_status_and_challenge(transport):
    async with guarded(Tokens(), transport) as (_, url):
        with pytest.raises(MCPError) as ours:
            await Client(url, auth="wrong").__aenter__()
    assert ours.value.status == 401 and 'error="invalid_token"' in ours.value.challenge

    async def gate(scope, receive, send):
        headers = {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="a"'}
        await PlainTextResponse("No.", 403, headers)(scope, receive, send)

    async with serving(gate, lifespan="off") as address:
        with pytest.raises(ConnectionClosedError) as theirs:
            await Client(URLS[transport].format(address), auth="any").__aenter__()
    assert theirs.value.status == 403 and 'scope="a"' in theirs.value.challenge


@pytest.mark.parametrize(("transport", "mode"), WAYS)
async def test_an_admitted_call_outlasts_its_token_and_its_subscription_does_not(transport, mode):
    tokens = Tokens(seconds=2)
    async with (
        guarded(tokens, transport) as (server, url),
        Client(url, mode=mode, auth=await tokens()) as client,
        client.subscribe("note://a") as updates,
    ):
        held = await start_holding(client, "x")
        with pytest.raises(MCPError, match="expired") as caught:
            await asyncio.wait_for(anext(updates), PATIENCE)
        assert caught.value.status == 401 and not held.done()
        with pytest.raises(MCPError, match="expired"):
            await client.call_tool("echo", {"text": "late"})
        async with Client(server) as other:
            await other.call_tool("release", {"name": "x"})
        assert (await held).text == "x"


@pytest.mark.parametrize(("transport", "mode"), WAYS)
async def test_with_a_new_token_all_goes_on_beside_a_call_that_has_the_old(transport, mode):
    tokens = Tokens(seconds=2)
    answer = {"action": "accept", "content": {"word": "yes"}}
    async with (
        guarded(tokens, transport) as (server, url),
        Client(url, mode=mode, auth=tokens, elicitation_callback=lambda *_: answer) as client,
        client.subscribe("note://a") as updates,
        asyncio.timeout(PATIENCE),
    ):
        tokens.seconds, running = 600, asyncio.Event()
        held = client.call_tool("ask_after", {"name": "x"}, None, lambda *_: running.set())
        held = asyncio.create_task(held)
        await running.wait()
        assert await anext(updates) == "note://a"
        server.notify_updated("note://a")
        assert await anext(updates) == "note://a"
        assert await sent(client) == "Bearer t1"
        await client.call_tool("release", {"name": "x"})
        assert (await held).text == "yes"


async def test_a_function_that_fails_ends_the_subscription_unless_it_is_the_network():
    tokens, failures = Tokens(seconds=1), []

    async def get_token():
        if failures:
            raise failures.pop()
        return await tokens()

    async with (
        guarded(tokens, "http") as (_, url),
        Client(url, auth=get_token) as client,
        client.subscribe("note://a") as updates,
    ):
        failures.append(httpx2.ConnectError("down"))
        assert await anext(updates) == "note://a" and not failures
        failures.append(cause := LookupError("The vault is empty"))
        with pytest.raises(ConnectionClosedError, match="The vault is empty") as caught:
            await anext(updates)
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize("transport", URLS)
async def test_a_token_follows_no_redirect_to_another_origin(transport):
    arrived = []

    async def elsewhere(scope, receive, send):
        arrived.append(scope)

    async with serving(elsewhere, lifespan="off") as other:
        away = RedirectResponse(URLS[transport].format(other))
        async with serving(away, lifespan="off") as address:
            with pytest.raises(ConnectionClosedError, match="another origin"):
                await Client(URLS[transport].format(address), auth="secret").__aenter__()
    assert arrived == []


@pytest.mark.parametrize("transport", URLS)
async def test_tls_takes_a_file_of_certificates_or_a_context_with_the_clients_own(
    transport, tmp_path
):
    authority, tokens = trustme.CA(), Tokens()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := tmp_path / "own.pem"
    )
    async with guarded(tokens, transport, ssl_certfile=own) as (_, url):
        url = url.replace("://", "s://")
        with pytest.raises(ConnectionClosedError, match=r"(?i)certificate"):
            await Client(url, auth=tokens).__aenter__()
        for verify in (trusted, str(trusted), False):
            async with Client(url, auth=tokens, verify=verify) as client:
                assert await sent(client)

    context = ssl.create_default_context(cafile=trusted)
    authority.issue_cert("client.test").configure_cert(context)
    mutual = {"ssl_certfile": own, "ssl_ca_certs": str(trusted), "ssl_cert_reqs": ssl.CERT_REQUIRED}
    async with guarded(tokens, transport, **mutual) as (_, url):
        url = url.replace("://", "s://")
        with pytest.raises(ConnectionClosedError):
            await Client(url, auth=tokens, verify=trusted).__aenter__()
        async with Client(url, auth=tokens, verify=context) as client:
            assert await sent(client)


URL = "http://127.0.0.1:1/mcp"


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [
        (URL, {"auth": ""}, "not empty"),
        (URL, {"auth": "a\r\nX-Admin: 1"}, "one line"),
        (URL, {"auth": ("user", "password")}, "not tuple"),
        (URL, {"auth": "a", "headers": {"authorization": "b"}}, "Authorization header"),
        (["program"], {"auth": "a"}, "env="),
        (peer.server, {"auth": OAuthClientProvider()}, "asgi"),
        (URL, {"verify": "missing.pem"}, "missing.pem"),
        (URL, {"verify": ""}, "certificates"),
        (URL, {"retry_seconds": -1}, "retry_seconds"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(target, options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Client(target, **options)
