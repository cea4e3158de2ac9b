"""Stands in for an identity provider: it signs tokens, and publishes its key on loopback."""

import json
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from benchmarks.servers import AUDIENCE, ISSUER
from mcpwire._bench.process import HOST, free_port, listening

KEY_ID = "bench"
TOKEN_SECONDS = 24 * 3600


@asynccontextmanager
async def issuer(log: IO[bytes]) -> AsyncIterator[tuple[str, Callable[[], str]]]:
    """Yields the URL of the keys, and what makes a new RS256 token."""
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    public = RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": KEY_ID, "alg": "RS256"}
    claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": "user", "client_id": "bench", "scope": "mcp"}

    def sign() -> str:
        own = {"jti": uuid.uuid4().hex, "exp": int(time.time()) + TOKEN_SECONDS}
        return jwt.encode(claims | own, key, "RS256", headers={"kid": KEY_ID})

    with TemporaryDirectory() as directory:
        Path(directory, "jwks.json").write_text(json.dumps({"keys": [public]}))
        port = free_port()
        command = [sys.executable, "-m", "http.server", "-b", HOST, "-d", directory, str(port)]
        async with listening(command, port, log):
            yield f"http://{HOST}:{port}/jwks.json", sign
