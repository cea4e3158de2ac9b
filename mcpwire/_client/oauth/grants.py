"""Plain OAuth, which Authlib speaks: the authorization URL, and the token endpoint."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from authlib.integrations.base_client import OAuthError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7523 import PrivateKeyJWT
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from mcpwire._client.credentials import OAuthFlowError, checked_token
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import NotDelivered
from mcpwire._client.http import http_settings
from mcpwire._client.oauth.discovery import ANSWER_SECONDS, is_outage, reaching
from mcpwire._client.oauth.storage import Saved
from mcpwire._protocol.codes import quoted
from mcpwire._protocol.framing import Object, present

_PASSING = ("temporarily_unavailable", "server_error", "slow_down", "too_many_requests")
# Some servers take none that lives longer than five minutes.
_ASSERTION_SECONDS = 120


class Refused(OAuthFlowError):
    def __init__(self, issuer: str, what: str, said: Object) -> None:
        self.reason = said.get("error")
        detail = f": {quoted(said['error_description'])}" if said.get("error_description") else ""
        super().__init__(f"{issuer} refused {what} with {quoted(self.reason)}{detail}")


def authorization_url(url: str, saved: Saved, redirect_uri: str, state: str, verifier: str) -> str:
    # OpenID Connect gives a refresh token only with this.
    extra: Object = {"prompt": "consent"} if "offline_access" in saved.scopes else {}
    return prepare_grant_uri(
        url,
        saved.client.client_id,
        "code",
        redirect_uri=redirect_uri,
        scope=saved.scopes,
        state=state,
        code_challenge=create_s256_code_challenge(verifier),
        code_challenge_method="S256",
        resource=saved.resource,
        **extra,
    )


def signer(issuer: str, algorithm: str) -> PrivateKeyJWT:
    """The audience is the issuer, so no other server can be given the assertion to use."""
    return PrivateKeyJWT(issuer, alg=algorithm, expires_in=_ASSERTION_SECONDS)


def _checked(response: httpx2.Response) -> httpx2.Response:
    """Authlib reads any JSON as an answer, even a gateway's that only asks for patience."""
    if is_outage(response) or b'"error"' not in response.content:
        response.raise_for_status()
    return response


@contextlib.asynccontextmanager
async def _client(
    url: str, saved: Saved, endpoint: Endpoint, proof: tuple[Any, Any] | None = None
) -> AsyncIterator[AsyncOAuth2Client]:
    secret, method = proof or (saved.client.client_secret, saved.client.auth_method)
    client = AsyncOAuth2Client(
        saved.client.client_id, secret, method, method, timeout=None, **http_settings(url, endpoint)
    )
    client.register_compliance_hook("access_token_response", _checked)
    with reaching(url):
        async with asyncio.timeout(ANSWER_SECONDS), client:
            yield client


async def with_tokens(
    saved: Saved, endpoint: Endpoint, grant: Object, proof: tuple[Any, Any] | None = None
) -> Saved:
    """`proof` is the client's secret and how to send it, where the sign-in does not hold them."""
    asked_at, url = time.time(), saved.token_endpoint
    try:
        async with _client(url, saved, endpoint, proof) as client:
            issued = await client.fetch_token(url, resource=saved.resource, **present(grant))
        if str(issued.get("token_type", "bearer")).lower() != "bearer":
            raise ValueError(f"its type is {quoted(issued['token_type'])}, not Bearer")
        life = issued.get("expires_in")
        tokens = {
            "access_token": checked_token(issued.get("access_token", "")),
            "refresh_token": issued.get("refresh_token") or grant.get("refresh_token"),
            "issued_at": asked_at,
            "expires_at": asked_at + float(life) if life else None,
        }
        return Saved.model_validate(saved.model_dump() | tokens)
    except OAuthError as error:
        said = {"error": error.error, "error_description": error.description}
        refused = Refused(saved.issuer, "a token", said)
        raise (NotDelivered(str(refused)) if error.error in _PASSING else refused) from None
    except (ValueError, TypeError) as error:
        # The text of pydantic's own error would hold the tokens.
        why = "it is malformed" if hasattr(error, "errors") else error
        raise OAuthFlowError(f"The token from {saved.issuer} cannot be used: {why}") from None


async def revoke(saved: Saved, url: str, endpoint: Endpoint) -> None:
    kind = "refresh_token" if saved.refresh_token else "access_token"
    async with _client(url, saved, endpoint) as client:
        response = await client.revoke_token(url, saved.refresh_token or saved.access_token, kind)
        response.raise_for_status()
