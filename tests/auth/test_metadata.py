"""What a sign-in refuses to believe. The conformance suite has the specification's own cases."""

import hashlib
import json
from pathlib import Path
from unittest.mock import ANY
from urllib.parse import parse_qsl

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from mcpwire import Client, ConnectionClosedError
from mcpwire.oauth import OAuthClientProvider, OAuthFlowError
from tests.client import peer
from tests.support import serving

pytestmark = pytest.mark.anyio


class Site:
    """A server that is its own issuer, and whose documents a test may spoil."""

    def __init__(self):
        self.app, self.requests, self.token_status = peer.build().asgi(), [], 200

    def describe(self, url):
        self.url, self.challenge = url, f'Bearer resource_metadata="{url}/resource"'
        self.resource = {"resource": f"{url}/mcp", "authorization_servers": [url]}
        self.token = {"access_token": "good", "token_type": "bearer"}
        self.issuer = {
            "issuer": url,
            "code_challenge_methods_supported": ["S256"],
            **{
                f"{name}_endpoint": f"{url}/{name}"
                for name in ("authorization", "token", "registration")
            },
        }

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer good") in scope["headers"]:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        said, path = request.query_params, scope["path"]
        self.requests.append((path, dict(said) or dict(parse_qsl((await request.body()).decode()))))
        documents = {
            "/resource": self.resource,
            "/.well-known/oauth-authorization-server": self.issuer,
            "/registration": {"client_id": "new"},
            "/token": self.token,
        }
        if path == "/authorization":
            answer = RedirectResponse(f"{said['redirect_uri']}?code=c&state={said['state']}")
        elif path == "/mcp":
            answer = Response(status_code=401, headers={"WWW-Authenticate": self.challenge})
        else:
            status = self.token_status if path == "/token" else 200
            answer = (
                JSONResponse(documents[path], status) if path in documents else Response("<html>")
            )
        return await answer(scope, receive, send)


@pytest.fixture
async def site():
    async with serving(site := Site()) as address:
        site.describe(f"http://{address}")
        yield site


async def sign_in(site, person, **options):
    auth = OAuthClientProvider(redirect_handler=person, **options)
    async with Client(f"{site.url}/mcp", auth=auth) as client:
        return client.server_info.name


@pytest.mark.parametrize(
    ("document", "key", "value", "problem"),
    [
        ("resource", "resource", "{url}/mc", "for another server"),
        ("resource", "resource", "{url}/mcp/other", "for another server"),
        ("resource", "resource", "http://[", "for another server"),
        ("resource", "authorization_servers", None, "names no authorization server"),
        ("resource", "resource", "{url}/mcp?tenant=other", "for another server"),
        ("issuer", "issuer", "{url}/", "whose metadata says"),
        ("issuer", "authorization_endpoint", "javascript:alert(1)", "must be an https URL"),
        ("issuer", "authorization_endpoint", "file://host/etc/passwd", "must be an https URL"),
        ("issuer", "authorization_endpoint", "http://login.invalid/", "must be an https URL"),
        ("issuer", "authorization_endpoint", "{url}/\x1b[2J", "must be an https URL"),
        ("issuer", "token_endpoint", None, "token_endpoint must be"),
        ("issuer", "registration_endpoint", None, "give its client_id"),
        ("issuer", "code_challenge_methods_supported", None, "assume_pkce"),
        ("issuer", "code_challenge_methods_supported", ["plain"], "PKCE by S256$"),
        ("issuer", "padding", "x" * 2_000_000, "publishes no metadata"),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_bad_metadata_is_named_before_any_browser_opens(
    site, person, document, key, value, problem
):
    getattr(site, document)[key] = value.replace("{url}", site.url) if type(value) is str else value
    with pytest.raises(OAuthFlowError, match=problem):
        await sign_in(site, person)
    assert person.shown == []


async def test_pkce_can_be_assumed_and_an_issuer_named_that_a_server_misspells(site, person):
    del site.issuer["code_challenge_methods_supported"]
    site.resource["authorization_servers"] = ["https://unused.invalid", f"{site.url}/"]
    assert await sign_in(site, person, assume_pkce=True, issuer=site.url) == "peer"
    assert "code_verifier" in dict(site.requests)["/token"]


@pytest.mark.parametrize(
    "challenge",
    [
        'Basic realm="a, scope=x", bearer scope="a b",resource_metadata={url}/resource',
        'DPoP scope="x", Bearer error_description="Say \\"scope=y\\"", Scope = "a b", '
        'resource_metadata="{url}/resource"',
    ],
)
async def test_a_challenge_is_read_among_others(site, person, challenge):
    site.challenge = challenge.format(url=site.url)
    assert await sign_in(site, person) == "peer"
    assert dict(site.requests)["/authorization"]["scope"] == "a b"


@pytest.mark.parametrize(
    ("issued", "problem"),
    [
        ({"token_type": "DPoP"}, "not Bearer"),
        ({"access_token": "good\r\nX: y"}, "one line"),
        ({"access_token": None}, "is a string"),
        ({"refresh_token": ["good"]}, "malformed"),
    ],
)
async def test_a_token_that_cannot_be_used_is_refused_unshown(site, person, issued, problem):
    site.token |= issued
    with pytest.raises(OAuthFlowError, match=problem) as caught:
        await sign_in(site, person)
    assert "good" not in str(caught.value)


async def test_a_challenge_with_no_url_in_it_is_named(site, person):
    site.challenge = 'Bearer resource_metadata="http://[bad"'
    with pytest.raises(OAuthFlowError, match="its metadata must be an https URL"):
        await sign_in(site, person)


async def test_a_lifetime_may_be_text(site, person):
    site.token |= {"expires_in": "3599"}
    assert await sign_in(site, person) == "peer"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost.", "127.1", "[::ffff:127.0.0.1]"])
async def test_a_server_elsewhere_cannot_aim_the_client_at_this_machine(
    site, person, monkeypatch, host
):
    """The site also plays a proxy, which lets it answer for a name that does not exist."""

    async def proxy(scope, receive, send):
        await site({**scope, "path": "/mcp"}, receive, send)

    site.challenge = site.challenge.replace("http://127.0.0.1", f"https://{host}")
    async with serving(proxy, lifespan="off") as address:
        monkeypatch.setenv("http_proxy", f"http://{address}")
        monkeypatch.setenv("no_proxy", "")
        client = Client(
            "http://shop.invalid/mcp", auth=OAuthClientProvider(redirect_handler=person)
        )
        with pytest.raises(OAuthFlowError, match="is on this machine"):
            await client.__aenter__()
    assert {path for path, _ in site.requests} == {"/mcp"}


def saved_sample(site, folder, **changes):
    text = Path(__file__).with_name("samples").joinpath("sign-in-v1.json").read_text()
    saved = json.loads(text.replace("http://SITE", site.url)) | changes
    path = folder / f"{hashlib.sha256(f'{site.url}/mcp'.encode()).hexdigest()[:32]}.json"
    path.write_text(json.dumps(saved))
    return path, saved


async def test_a_sign_in_of_version_1_opens_and_is_refreshed_whole(site, person, tmp_path):
    path, saved = saved_sample(site, tmp_path, from_a_later_release=[1])
    assert await sign_in(site, person, storage=tmp_path) == "peer"
    [(_, grant)] = site.requests
    assert grant == {
        "grant_type": "refresh_token",
        "refresh_token": "sample-refresh",
        "resource": f"{site.url}/mcp",
        "client_id": "sample",
        "client_secret": "sample-secret",
    }
    after = json.loads(path.read_text())
    assert after == saved | {"access_token": "good", "issued_at": ANY, "expires_at": None}


async def test_a_later_version_is_left_alone_and_a_damaged_file_is_replaced(
    site, person, tmp_path, caplog
):
    path, saved = saved_sample(site, tmp_path, version=2)
    with pytest.raises(OAuthFlowError, match="later release"):
        await sign_in(site, person, storage=tmp_path)
    assert json.loads(path.read_text()) == saved
    path.write_text('{"version": 1, "access_to')
    assert await sign_in(site, person, storage=tmp_path) == "peer"
    assert f"{path}, which is damaged" in caplog.text


@pytest.mark.parametrize(
    ("status", "said", "is_kept"),
    [
        (429, {"error": "rate_limit_exceeded"}, True),
        (429, {"message": "Too Many Requests"}, True),
        (403, {"message": "Blocked"}, True),
        (400, {"error": "invalid_request"}, True),
        (400, {"error": "invalid_grant"}, False),
    ],
)
async def test_only_a_definite_refusal_costs_the_refresh_token(
    site, person, tmp_path, status, said, is_kept
):
    path, _ = saved_sample(site, tmp_path)
    site.token_status, site.token = status, said
    with pytest.raises(ConnectionClosedError) as caught:
        await sign_in(site, person, storage=tmp_path)
    assert isinstance(caught.value, OAuthFlowError) == (status != 429)
    assert bool(json.loads(path.read_text())["refresh_token"]) == is_kept


async def test_a_saved_token_for_another_resource_is_not_sent(site, person, tmp_path):
    saved_sample(
        site, tmp_path, resource=f"{site.url}/mcp/sse", access_token="good", expires_at=None
    )
    assert await sign_in(site, person, storage=tmp_path) == "peer"
    assert len(person.shown) == 1
