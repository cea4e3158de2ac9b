"""JWTs, checked against a JWKS server on loopback."""

import asyncio
import contextlib
import datetime
import ipaddress
import logging
import time

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from starlette.responses import JSONResponse, RedirectResponse

from mcpwire import Client, Context, MCPError, Server
from mcpwire.auth import JWTVerifier
from tests.deployment.peers import TRANSPORTS, WAYS, Peer, bearer, http, text
from tests.deployment.test_auth import knock
from tests.support import serving

pytestmark = pytest.mark.anyio

ISSUER, AUDIENCE = "https://issuer.example", "https://shop.example/mcp"
SECRET = "a shared secret that is long enough"
KEYS = {
    "rsa": ("RS256", rsa.generate_private_key(65537, 2048)),
    "old": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "new": ("ES256", ec.generate_private_key(ec.SECP256R1())),
    "edwards": ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
    "p384": ("ES384", ec.generate_private_key(ec.SECP384R1())),
    "ed448": ("EdDSA", ed448.Ed448PrivateKey.generate()),
    "shared": ("HS256", SECRET),
    "none": ("none", None),
}


def sign(key="old", kid="same", alg=None, header=None, **claims):
    algorithm, private = KEYS[key]
    usual = {"iss": ISSUER, "aud": AUDIENCE, "exp": time.time() + 600, "sub": "ada"}
    claims = {name: value for name, value in (usual | claims).items() if value is not None}
    headers = {} if kid is None else {"kid": key if kid == "same" else kid}
    return jwt.encode(claims, private, alg or algorithm, headers | (header or {}))


class Issuer:
    def __init__(self):
        self.fetches, self.status, self.redirects = 0, 200, {}
        self.publish(old="old")

    def publish(self, **keys):
        self.keys = []
        for kid, key in keys.items():
            algorithm, private = KEYS[key]
            public = private if key == "shared" else private.public_key()
            jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True)
            self.keys.append({**jwk, "kid": kid})

    async def __call__(self, scope, receive, send):
        if location := self.redirects.get(scope["path"]):
            await RedirectResponse(location, 301)(scope, receive, send)
            return
        self.fetches += 1
        await JSONResponse({"keys": self.keys}, self.status)(scope, receive, send)

    def verifier(self, **options):
        options = {"issuer": ISSUER, "audience": AUDIENCE, "refetch_seconds": 0, **options}
        return JWTVerifier(self.url, **options)


@contextlib.asynccontextmanager
async def issuing(**tls):
    issuer = Issuer()
    async with serving(issuer, lifespan="off", **tls) as address:
        issuer.url = f"{'https' if tls else 'http'}://{address}/jwks"
        yield issuer


@pytest.fixture
async def issuer():
    async with issuing() as issuer:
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
        {"iss": ISSUER[:-1]},
        {"iss": ISSUER + "/"},
        {"iss": ""},
        {"iss": None},
        {"aud": "https://other.example"},
        {"aud": AUDIENCE[:-1]},
        {"aud": []},
        {"aud": {AUDIENCE: 1}},
        {"aud": None},
        {"exp": 1},
        {"exp": None},
        {"exp": "soon"},
        {"exp": float("nan")},
        {"nbf": 2**40},
        {"nbf": "now"},
        {"sub": 7},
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


async def well_known(verifier, token):
    """After a few uses, its signature is no longer checked."""
    for _ in range(3):
        assert await verifier.verify_token(token)


async def test_a_token_in_use_expires_on_time(issuer, monkeypatch):
    expiry = time.time() + 600
    await well_known(verifier := issuer.verifier(), token := sign(exp=expiry))
    monkeypatch.setattr(time, "time", lambda: expiry)
    assert await verifier.verify_token(token) is None


async def test_a_token_in_use_ends_with_its_key_even_if_the_next_has_the_same_id(issuer):
    await well_known(verifier := issuer.verifier(), token := sign())
    issuer.publish(old="new")
    assert await verifier.verify_token(sign("new", kid="old"))
    assert await verifier.verify_token(token) is None


async def test_a_token_in_use_does_not_put_off_the_next_fetch(issuer, monkeypatch):
    await well_known(verifier := issuer.verifier(cache_seconds=2), token := sign())
    issuer.publish(new="new")
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 2)
    assert await verifier.verify_token(token) is None


async def test_a_token_in_use_vouches_for_no_other_and_at_no_other_verifier(issuer):
    await well_known(verifier := issuer.verifier(), token := sign())
    parts, other = token.split("."), sign("new", kid="old", sub="eve").split(".")
    for at in (1, 2):
        mixed = ".".join([*parts[:at], other[at], *parts[at + 1 :]])
        assert await verifier.verify_token(mixed) is None
    issuer.publish(new="new")
    assert await issuer.verifier().verify_token(token) is None


async def test_a_well_signed_token_for_another_server_is_refused_each_time(issuer):
    verifier, token = issuer.verifier(), sign(aud="https://other.example")
    assert [await verifier.verify_token(token) for _ in range(3)] == [None] * 3


async def test_a_change_to_one_requests_claims_does_not_reach_the_next(issuer):
    verifier, token = issuer.verifier(), sign(scp=["read"], team={"name": "é", "id": 2**70})
    for _ in range(4):
        access = await verifier.verify_token(token)
        assert access.claims == jwt.decode(token, options={"verify_signature": False})
        access.claims["scp"].append("write")
        access.claims["team"].clear()


@pytest.mark.parametrize("key", ["old", "new"])
async def test_a_good_header_on_a_broken_token_is_refused_with_no_fetch(issuer, key):
    await well_known(verifier := issuer.verifier(), sign())
    header, claims, signature = sign(key).split(".")
    for token in (header, f"{header}.{claims}", f"{header}.a.{signature}", f"{header}.{claims}.a"):
        assert await verifier.verify_token(token) is None
    assert issuer.fetches == 1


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


async def test_an_issuers_clock_may_be_ahead_but_expiry_is_exact(issuer):
    verifier, now = issuer.verifier(), time.time()
    assert await verifier.verify_token(sign(nbf=now + 2))
    assert await verifier.verify_token(sign(nbf=now + 120)) is None
    assert await verifier.verify_token(sign(exp=now - 0.01)) is None


@pytest.mark.parametrize("alg", ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"])
async def test_a_key_signs_with_its_alg_or_if_it_has_none_with_any_of_its_family(issuer, alg):
    issuer.publish(rsa="rsa")
    assert await issuer.verifier().verify_token(sign("rsa", alg=alg))
    issuer.keys[0]["alg"] = "PS384"
    assert bool(await issuer.verifier().verify_token(sign("rsa", alg=alg))) == (alg == "PS384")


@pytest.mark.parametrize("key", ["p384", "ed448"])
async def test_keys_that_cannot_be_used_do_not_hide_the_others(issuer, key):
    issuer.publish(**{key: key})
    issuer.keys[:0] = [7, {}, {"kty": "RSA"}, {"kty": "EC", "crv": "P-1"}, {"kty": ["RSA"]}]
    assert await issuer.verifier().verify_token(sign(key))


@pytest.mark.parametrize("stated", [{}, {"alg": "HS256"}, {"alg": "none"}])
async def test_no_key_makes_a_symmetric_or_unsigned_token_good(issuer, stated):
    issuer.publish(rsa="rsa", shared="shared")
    issuer.keys = [key | stated for key in issuer.keys]
    for key in ("shared", "none"):
        for kid in ("rsa", "shared", None):
            assert await issuer.verifier().verify_token(sign(key, kid)) is None


async def test_a_key_for_encryption_signs_nothing(issuer):
    issuer.keys[0]["use"] = "enc"
    assert await issuer.verifier().verify_token(sign()) is None


async def test_the_client_is_the_first_claim_that_names_one(issuer):
    verifier, claims = issuer.verifier(), {}
    assert (await verifier.verify_token(sign())).client_id == ""
    for name in ("appid", "cid", "azp", "client_id"):
        claims[name] = f"from {name}"
        assert (await verifier.verify_token(sign(**claims))).client_id == f"from {name}"


async def test_a_task_sees_a_client_that_is_only_in_cid(issuer):
    server = Server("tasks", token_verifier=issuer.verifier())

    @server.tool(task=True)
    async def client_id(ctx: Context) -> str:
        return ctx.access_token.client_id

    async with Client(server, auth=sign(cid="desk")) as client:
        assert (await client.call_tool("client_id")).text == "desk"


async def test_roles_count_as_scopes_only_when_named(issuer):
    token = sign(scp="a b", roles=["c"], scope=None)
    for names, scopes in ((None, "a b"), (["scp", "roles"], "a b c"), ("roles", "c")):
        found = await issuer.verifier(scope_claims=names).verify_token(token)
        assert found.scopes == tuple(scopes.split())


@pytest.mark.parametrize(
    ("claims", "good"),
    [
        ({"aud": None, "client_id": "ours"}, True),
        ({"client_id": "ours"}, True),
        ({"aud": "https://other.example", "client_id": "ours"}, False),
        ({"aud": None, "client_id": "our"}, False),
        ({"client_id": "theirs"}, False),
        ({"aud": None}, False),
        ({"aud": "ours"}, False),
    ],
    ids=str,
)
async def test_only_an_allowed_clients_token_may_lack_an_audience(issuer, claims, good):
    assert bool(await issuer.verifier(allowed_clients="ours").verify_token(sign(**claims))) == good


@pytest.mark.parametrize("clients", [[], "", [""], ["ours", None]])
def test_an_empty_client_is_not_an_allowed_one(clients):
    with pytest.raises(ValueError, match="allowed_clients"):
        JWTVerifier("http://127.0.0.1/", issuer=ISSUER, audience=AUDIENCE, allowed_clients=clients)


@pytest.mark.parametrize(
    ("token_type", "access", "identity"),
    [
        ("at+jwt", {"header": {"typ": "at+jwt"}}, {}),
        ("at+jwt", {"header": {"typ": "application/AT+JWT"}}, {"header": {"typ": None}}),
        ("access", {"token_use": "access"}, {"token_use": "id"}),
        ("Bearer", {"typ": "Bearer"}, {"typ": "ID"}),
    ],
)
async def test_a_token_type_refuses_id_tokens(issuer, token_type, access, identity):
    verifier = issuer.verifier(token_type=token_type)
    assert await verifier.verify_token(sign(**access))
    assert await verifier.verify_token(sign(**identity)) is None
    assert await issuer.verifier().verify_token(sign(**identity))


@pytest.mark.parametrize(
    "name", ["ALLOWED_CLIENTS", "TOKEN_TYPE", "SCOPE_CLAIMS", "REQUIRED_SCOPES", "ISSUER_URL"]
)
def test_an_option_with_no_verifier_does_not_leave_the_server_open(name, monkeypatch):
    monkeypatch.setenv(f"MCPWIRE_{name}", "some")
    with pytest.raises(ValueError, match="MCPWIRE_JWKS_URL"):
        make()


async def test_redirects_to_the_keys_are_followed_but_not_for_ever(issuer, caplog):
    issuer.redirects = {"/jwks": "/moved", "/moved": "/here"}
    assert await issuer.verifier().verify_token(sign())
    issuer.redirects["/here"] = "/jwks"
    with pytest.raises(MCPError, match="could not be fetched"):
        await issuer.verifier().verify_token(sign())
    assert "redirects" in caplog.text


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """uvicorn's options for a certificate that this process trusts."""
    key, now = KEYS["new"][1], datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, tmp_path / "loopback.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    return {"ssl_certfile": path}


async def test_a_redirect_never_leaves_https(issuer, tls, caplog):
    async with issuing(**tls) as secure:
        secure.redirects = {"/jwks": "/here"}
        assert await secure.verifier().verify_token(sign())
        secure.redirects["/here"] = issuer.url
        with pytest.raises(MCPError, match="could not be fetched"):
            await secure.verifier().verify_token(sign())
    assert issuer.fetches == 0
    assert "from https" in caplog.text


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_wrong_setting_is_logged_once_with_both_values(issuer, transport, caplog):
    caplog.set_level(logging.DEBUG, "mcpwire")
    tokens = ["junk", sign(exp=1), sign(iss=ISSUER + "/"), sign(aud=["account"])]
    async with serving(make(token_verifier=issuer.verifier()).asgi()) as address:
        for token in tokens * 3:
            assert (await knock(transport, address, bearer(token)))[0] == 401
    junk, wrong_issuer, wrong_audience = (w for w in warnings_in(caplog) if "Refused" in w)
    assert "not a signed JWT" in junk
    assert f"wrong issuer. It has '{ISSUER}/', and this server takes '{ISSUER}'" in wrong_issuer
    assert f"audience. It has ['account'], and this server takes '{AUDIENCE}'" in wrong_audience
    assert not any(token.split(".")[-1] in caplog.text for token in tokens)


async def test_a_strangers_text_is_logged_as_one_short_line(issuer, caplog):
    token = sign("new", iss="https://stranger.example\nERROR " + "x" * 5000)
    assert await issuer.verifier().verify_token(token) is None
    [line] = warnings_in(caplog)
    assert "stranger.example" in line and issuer.url in line
    assert "\n" not in line and len(line) < 350
