"""Bearer tokens: what a server learns from one, and the ways to check one."""

import asyncio
import contextlib
import hmac
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import unavailable

__all__ = ["AccessToken", "AuthSettings", "JWTVerifier", "StaticToken", "TokenVerifier"]


def _split(holder: object, name: str) -> None:
    """OAuth writes scopes as one string, in which `in` would also find a part of a scope."""
    if isinstance(scopes := getattr(holder, name), str):
        object.__setattr__(holder, name, tuple(scopes.split()))


@dataclass(frozen=True, kw_only=True)
class AccessToken:
    """A checked token. Tokens with one `subject` and `client_id` stand for the same caller."""

    token: str = field(default="", repr=False)
    client_id: str = ""
    subject: str | None = None
    scopes: Sequence[str] = ()
    expires_at: float | None = None
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        _split(self, "scopes")


class TokenVerifier(Protocol):
    async def verify_token(self, token: str) -> AccessToken | None:
        """Return None for a token that is not valid for this server."""


@dataclass(frozen=True, kw_only=True)
class AuthSettings:
    """What the protected-resource metadata says, and the scopes that every request needs."""

    issuer_url: str | None = None
    resource_server_url: str | None = None
    required_scopes: Sequence[str] = ()
    scopes_supported: Sequence[str] = ()

    def __post_init__(self) -> None:
        _split(self, "required_scopes")
        _split(self, "scopes_supported")


class StaticToken:
    """Accepts one shared secret."""

    def __init__(self, token: str, *, scopes: Sequence[str] = ()) -> None:
        if not token:
            raise ValueError("A static token cannot be empty")
        self._access = AccessToken(token=token, client_id="static", scopes=scopes)

    async def verify_token(self, token: str) -> AccessToken | None:
        matches = hmac.compare_digest(token.encode(), self._access.token.encode())
        return self._access if matches else None


class _UnknownKey(Exception):
    pass


class JWTVerifier:
    """Accepts JWTs signed by a key at `jwks_url`, from `issuer`, for `audience`, until expiry.

    Keys are fetched again after `cache_seconds`, and when no known key signed a token, but no
    sooner than `refetch_seconds` after the last try.
    """

    def __init__(
        self,
        jwks_url: str,
        *,
        issuer: str,
        audience: str | Sequence[str],
        cache_seconds: float = 300,
        refetch_seconds: float = 1,
    ) -> None:
        try:
            import jwt
        except ImportError:
            raise ImportError("JWTVerifier needs mcpwire's extra 'auth' (PyJWT)") from None
        # PyJWT takes None, as from an unset variable, to mean that any issuer will do.
        if not (jwks_url and issuer and audience):
            raise ValueError("JWTVerifier needs a jwks_url, an issuer and an audience")
        self.issuer = issuer
        self._jwks_url = jwks_url
        self._audience = audience
        self._cache_seconds = cache_seconds
        self._refetch_seconds = refetch_seconds
        self._keys: list[jwt.PyJWK] | None = None
        self._tried_at = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def verify_token(self, token: str) -> AccessToken | None:
        import jwt

        try:
            key_id = jwt.get_unverified_header(token).get("kid")
        except jwt.PyJWTError:
            return None
        if time.monotonic() - self._tried_at < self._cache_seconds:
            with contextlib.suppress(_UnknownKey):
                return self._check(token, key_id)
        await asyncio.shield(self._refresh())
        if self._keys is None:
            raise unavailable("The keys that sign access tokens could not be fetched")
        with contextlib.suppress(_UnknownKey):
            return self._check(token, key_id)
        return None

    def _check(self, token: str, key_id: str | None) -> AccessToken | None:
        import jwt

        for key in self._keys or ():
            if key_id not in (None, key.key_id):
                continue
            try:
                claims = jwt.decode(
                    token,
                    key,
                    algorithms=[key.algorithm_name],
                    issuer=self.issuer,
                    audience=self._audience,
                    # An issuer's clock may be a moment ahead of ours.
                    options={"require": ["exp", "iss", "aud"], "verify_iat": False},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                continue
            except jwt.PyJWTError as error:
                logger.debug("Refused a token: %s", type(error).__name__)
                return None
            return _from_claims(token, claims)
        raise _UnknownKey

    def _refresh(self) -> "asyncio.Task[None]":
        fetch = self._fetch
        if fetch is None or fetch.done() or fetch.get_loop() is not asyncio.get_running_loop():
            fetch = self._fetch = asyncio.create_task(self._fetch_keys())
        return fetch

    async def _fetch_keys(self) -> None:
        import httpx2
        import jwt

        # Waiting, not refusing, lets a fresh key in while made-up ids cannot flood the issuer.
        await asyncio.sleep(max(0, self._tried_at + self._refetch_seconds - time.monotonic()))
        try:
            async with httpx2.AsyncClient(timeout=5) as http:
                response = (await http.get(self._jwks_url)).raise_for_status()
            published = framing.decode(response.content)["keys"]
            keys = jwt.PyJWKSet(published).keys if published != [] else []
        except Exception as error:
            logger.warning("Could not fetch the keys at %s: %r", self._jwks_url, error)
        else:
            # A published symmetric key would let anyone sign.
            self._keys = [k for k in keys if k.key_type != "oct" and k.public_key_use != "enc"]
        self._tried_at = time.monotonic()


def _from_claims(token: str, claims: dict[str, Any]) -> AccessToken:
    scopes = claims.get("scope") or claims.get("scp") or ()
    return AccessToken(
        token=token,
        client_id=str(claims.get("client_id") or claims.get("azp") or ""),
        subject=claims.get("sub"),
        scopes=scopes if isinstance(scopes, str) else tuple(scopes),
        expires_at=float(claims["exp"]),
        claims=claims,
    )
