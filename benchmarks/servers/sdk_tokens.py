"""The Python SDK has no JWT verifier of its own, and takes one such as this, on PyJWT."""

from typing import Any

import jwt
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings

from benchmarks.servers import AUDIENCE, ISSUER, JWKS_URL


class Verifier:
    def __init__(self) -> None:
        self._keys = jwt.PyJWKClient(JWKS_URL, cache_keys=True)

    async def verify_token(self, token: str) -> AccessToken | None:
        try:
            key = self._keys.get_signing_key_from_jwt(token)
            claims = jwt.decode(token, key, ["RS256"], audience=AUDIENCE, issuer=ISSUER)
        except jwt.PyJWTError:
            return None
        client, scopes = claims["client_id"], claims["scope"].split()
        return AccessToken(token=token, client_id=client, scopes=scopes, expires_at=claims["exp"])


def options() -> dict[str, Any]:
    # The verifier has checked the audience.
    auth = {"issuer_url": ISSUER, "resource_server_url": AUDIENCE, "validate_token_resource": False}
    return {"token_verifier": Verifier(), "auth": AuthSettings.model_validate(auth)}
