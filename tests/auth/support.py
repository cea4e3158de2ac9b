"""An authorization server that is not ours, a browser for it, and a shop that trusts it."""

import contextlib
import json
from pathlib import Path

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel

from mcpwire import Context, Server
from mcpwire.auth import AuthSettings, JWTVerifier
from tests.support import TOOLS, free_port, launched, need, serving

SIGNER_KEY = ec.generate_private_key(ec.SECP256R1())
URLS = {"http": "http://{}/mcp", "ws": "ws://{}/mcp", "sse": "http://{}/mcp/sse"}
WAYS = [
    ("http", "2026-07-28"),
    ("http", "legacy"),
    ("ws", "2026-07-28"),
    ("ws", "legacy"),
    ("sse", "legacy"),
]


class Issuer:
    def __init__(self, launch):
        self.launch, self.url = launch, f"http://{launch.address}"

    def seen(self):
        """Each grant, refusal, registration and revocation so far."""
        return httpx2.get(f"{self.url}/seen", trust_env=False).json()


@contextlib.contextmanager
def issuing(seconds=600, port=None):
    if not (modules := TOOLS / "npm/node_modules").joinpath("oidc-provider").exists():
        pytest.skip("oidc-provider is not installed; .ci/run installs it")
    public = jwt.get_algorithm_by_name("ES256").to_jwk(SIGNER_KEY.public_key(), as_dict=True)
    variables = {"TOKEN_SECONDS": str(seconds), "SIGNER_KEY": json.dumps(public)}
    command = [need("node"), Path(__file__).with_name("issuer.cjs"), "{port}"]
    with launched(*command, port=port, NODE_PATH=str(modules), **variables) as launch:
        yield Issuer(launch)


class Person:
    """Opens each URL that they are shown, and follows the issuer back."""

    def __init__(self):
        self.shown, self.declines = [], False

    async def __call__(self, url):
        self.shown.append(url)
        headers = {"x-decline": "1"} if self.declines else {}
        async with httpx2.AsyncClient(
            follow_redirects=True, trust_env=False, headers=headers
        ) as browser:
            return await browser.get(url)

    async def far_away(self, url):
        """In a browser that cannot reach the program. Gives the address that it ends up at."""
        issuer = httpx2.URL(url).netloc
        async with httpx2.AsyncClient(trust_env=False) as browser:
            while httpx2.URL(url).netloc == issuer:
                url = str((await browser.get(url)).next_request.url)
        return url


class Tick(BaseModel):
    number: int


def shop(issuer, address):
    verifier = JWTVerifier(
        f"{issuer.url}/jwks", issuer=issuer.url, audience=f"http://{address}/mcp"
    )
    auth = AuthSettings(required_scopes=["mcp"], scopes_supported=["orders:write"])
    server = Server("shop", token_verifier=verifier, auth=auth)
    server.runs = []
    server.event("tick")(Tick)

    @server.tool
    async def whoami(ctx: Context) -> str:
        return ctx.access_token.subject

    @server.tool
    async def token(ctx: Context) -> str:
        return ctx.access_token.token

    @server.tool(scopes=["admin"])
    async def wipe() -> str:
        server.runs.append("wipe")
        return "wiped"

    @server.resource("order://{number}")
    async def order(number: int) -> str:
        return f"Order {number}"

    @server.resource("vault://key", scopes=["admin"])
    async def vault() -> str:
        return "key"

    return server


@contextlib.asynccontextmanager
async def open_shop(issuer, port=None):
    port = port or free_port()
    server = shop(issuer, f"127.0.0.1:{port}")
    async with serving(server.asgi(), port) as address:
        server.address, server.url = address, f"http://{address}/mcp"
        yield server
