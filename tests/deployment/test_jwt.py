"""JWTs, checked against a JWKS server on loopback."""

import asyncio
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from starlette.responses import JSONResponse

from mcpwire import Context, Server
from mcpwire.auth import JWTVerifier
from tests.deployment.peers import WAYS, Peer, bearer, http, text
from tests.support import serving

pytestmark = pytest.mark.anyio

ISSUER, AUDIENCE = "https://issuer.example", "https://shop.example/mcp"
SECRET = "a shared secret that is long enough"
KEYS = {
    "rsa": ("RS256", rsa.generate_private_key(65537, 2048)),
    "old": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "new": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "edwards": ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    "shared": ("HS256", SECRET),
    "none": ("none", None),
}


def sign(key="old", kid="same", **claims):
    algorithm, private = KEYS[key]
    usual = {"iss": ISSUER, "aud": AUDIENCE, "exp": time.time() + 600, "sub": "ada"}
    claims = {name: value for name, value in (usual | claims).items() if value is not None}
    headers = {} if kid is None else {"kid": key if kid == "same" else kid}
    return jwt.encode(claims, private, algorithm, headers)


class Issuer:
    def __init__(self):
        self.fetches, self.status = 0, 200
        self.publish(old="old")

    def publish(self, **keys):
        self.keys = []
        for kid, key in keys.items():
            algorithm, private = KEYS[key]
            public = private if key == "shared" else private.public_key()
            jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True)
            self.keys.append({**jwk, "kid": kid})

    async def __call__(self, scope, receive, send):
        self.fetches += 1
        await JSONResponse({"keys": self.keys}, self.status)(scope, receive, send)

    def verifier(self, **options):
        options = {"refetch_seconds": 0, **options}
        return JWTVerifier(self.url, issuer=ISSUER, audience=AUDIENCE, **options)


@pytest.fixture
async def issuer():
    issuer = Issuer()
    async with serving(issuer, lifespan="off") as address:
        issuer.url = f"http://{address}/jwks"
        yield issuer


def make(**options):
    server = Server("jwt", **options)

    @server.tool(scopes=["read"])
    async def caller(ctx: Context) -> str:
        token = ctx.access_token
        return f"{token.subject} {token.client_id} {token.claims['team']}"

    return server


async def test_the_environment_sets_up_jwts_on_every_transport(issuer, monkeypatch):
    for name, value in {"JWKS_URL": issuer.url, "ISSUER": ISSUER, "AUDIENCE": AUDIENCE}.items():
        monkeypatch.setenv(f"MCPWIRE_{name}", value)
    headers = bearer(sign(scope="read write", azp="app", team="red"))
    async with serving(make().asgi()) as address, http() as web:
        for way in WAYS:
            async with Peer(way, address, headers=headers) as peer:
                assert text(await peer.call("caller")) == "ada app red"
        metadata = await web.get(f"http://{address}/.well-known/oauth-protected-resource/mcp")
    assert metadata.json()["authorization_servers"] == [ISSUER]
    assert issuer.fetches == 1


@pytest.mark.parametrize("missing", ["jwks_url", "issuer", "audience"])
def test_part_of_a_set_up_is_refused(missing, monkeypatch):
    given = {"jwks_url": "http://127.0.0.1/jwks", "issuer": ISSUER, "audience": AUDIENCE}
    with pytest.raises(ValueError, match=missing):
        JWTVerifier(**given | {missing: None})
    for name in given.keys() - {missing}:
        monkeypatch.setenv(f"MCPWIRE_{name.upper()}", given[name])
    with pytest.raises(ValueError, match=missing.upper()):
        make()


async def test_common_kinds_of_key_and_claim_are_accepted(issuer):
    issuer.publish(rsa="rsa", old="old", new="new", edwards="edwards")
    verifier = issuer.verifier()
    for token in (
        sign("rsa", scope="a b"),
        sign("edwards", scp=["a", "b"]),
        sign("new", kid=None, scp="a b"),
        sign(aud=["other", AUDIENCE], iat=time.time() + 5, scope="a b"),
    ):
        assert (await verifier.verify_token(token)).scopes == ("a", "b")
    assert issuer.fetches == 1


@pytest.mark.parametrize(
    "flaw",
    [
        {"key": "new", "kid": "old"},
        {"key": "new"},
        {"key": "none", "kid": "old"},
        {"key": "shared", "kid": "old"},
        {"key": "shared"},
        {"iss": "https://other.example"},
        {"iss": None},
        {"aud": "https://other.example"},
        {"aud": None},
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**40},
        "not.a.jwt",
    ],
    ids=str,
)
async def test_a_flawed_token_gets_401(issuer, flaw):
    issuer.publish(old="old", shared="shared")
    headers = bearer(flaw if isinstance(flaw, str) else sign(**flaw))
    async with (
        serving(make(token_verifier=issuer.verifier()).asgi()) as address,
        Peer("http", address, headers=headers) as peer,
    ):
        assert (await peer.request("tools/list"))["status"] == 401


@pytest.mark.parametrize("kid", ["new", "old", None])
async def test_a_new_key_is_accepted_at_once_and_a_retired_one_no_longer(issuer, kid):
    verifier = issuer.verifier()
    assert await verifier.verify_token(sign("old"))
    issuer.publish(**{kid or "new": "new"})
    assert await verifier.verify_token(sign("new", kid=kid))
    assert await verifier.verify_token(sign("old")) is None


@pytest.mark.parametrize("remaining", [{"new": "new"}, {}])
async def test_a_withdrawn_key_is_refused_once_the_cache_is_old(issuer, remaining):
    verifier = issuer.verifier(cache_seconds=0)
    assert await verifier.verify_token(sign("old"))
    issuer.publish(**remaining)
    assert await verifier.verify_token(sign("old")) is None


async def test_unknown_keys_do_not_flood_the_issuer(issuer):
    verifier, started = issuer.verifier(refetch_seconds=0.2), time.monotonic()
    for _ in range(2):
        tokens = [sign("new", kid=str(number)) for number in range(20)]
        assert await asyncio.gather(*map(verifier.verify_token, tokens)) == [None] * 20
    assert issuer.fetches == 2
    assert time.monotonic() - started > 0.19


async def test_a_failing_issuer_gives_503_only_until_keys_have_been_fetched(issuer):
    server = make(token_verifier=issuer.verifier(cache_seconds=0))
    async with (
        serving(server.asgi()) as address,
        Peer("http", address, headers=bearer(sign())) as peer,
    ):
        for issuer.status, expected in ((500, 503), (200, 200), (500, 200)):
            assert (await peer.request("tools/list"))["status"] == expected
