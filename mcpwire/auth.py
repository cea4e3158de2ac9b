"""Bearer tokens: what a server learns from one, and the ways to check one."""

import hmac
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mcpwire._log import logger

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


class LooseToken(AccessToken):
    """One whose client is no part of its caller's identity. Not public.

    A caller whose client is only in `cid` or `appid` is stored with none, as the owner of
    sessions, tasks, webhooks and request state. With another identity they would lose those.
    """

    @classmethod
    def or_plain(cls, **fields: Any) -> AccessToken:
        """`client_id` is that of the identity."""
        named = fields["claims"].get("cid") or fields["claims"].get("appid")
        if fields["client_id"] or not named:
            return AccessToken(**fields)
        fields["client_id"] = str(named)
        return cls(**fields)


class TokenVerifier(Protocol):
    async def verify_token(self, token: str) -> AccessToken | None:
        """Return None for a token that is not valid for this server."""


@dataclass(frozen=True, kw_only=True)
class AuthSettings:
    """What the protected-resource metadata says, and the scopes that every request needs.

    Clients are told each scope with `scope_prefix` before it. The server's code leaves it off.
    """

    issuer_url: str | None = None
    resource_server_url: str | None = None
    required_scopes: Sequence[str] = ()
    scopes_supported: Sequence[str] = ()
    scope_prefix: str = ""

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


def _several(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


class JWTVerifier:
    """Accepts JWTs signed by a key at `jwks_url`, from `issuer`, for `audience`, until expiry.

    With `allowed_clients`, a token must be from one of those clients, and may then lack `aud`.
    `token_type` must be its `typ` or `token_use`. Its scopes are all that is in `scope_claims`.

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
        allowed_clients: str | Sequence[str] | None = None,
        token_type: str | None = None,
        scope_claims: str | Sequence[str] | None = None,
    ) -> None:
        try:
            from mcpwire import _jwt
        except ImportError:
            raise ImportError("JWTVerifier needs mcpwire's extra 'auth' (PyJWT)") from None
        # An unset variable gives None or "", which would match a token that lacks the claim.
        if not (jwks_url and issuer and audience and any(_several(audience))):
            raise ValueError("JWTVerifier needs a jwks_url, an issuer and an audience")
        clients = None if allowed_clients is None else _several(allowed_clients)
        if clients is not None and not (clients and all(clients)):
            raise ValueError("allowed_clients needs at least one client id, and no empty one")
        self.issuer = issuer
        self.audience = tuple(filter(None, _several(audience)))
        self._scope_claims = None if scope_claims is None else _several(scope_claims)
        self._keys = _jwt.Keys(jwks_url, cache_seconds, refetch_seconds)
        self._checks = _jwt.Checks(_several(issuer), self.audience, clients, token_type)
        self._warnings = _jwt.Warnings()

    async def verify_token(self, token: str) -> AccessToken | None:
        from mcpwire import _jwt

        try:
            header, claims = await self._keys.open(token)
            self._checks.require(header, claims)
            expiry = _jwt.time_in(claims, "exp")
        except _jwt.Refused as refused:
            self._warnings.log(refused)
            return None
        if expiry <= time.time():
            logger.debug("Refused a token: it has expired")
            return None
        if (names := self._scope_claims) is None:
            names = ("scope" if claims.get("scope") else "scp",)
        return LooseToken.or_plain(
            token=token,
            client_id=str(claims.get("client_id") or claims.get("azp") or ""),
            subject=claims.get("sub"),
            scopes=tuple(scope for name in names for scope in _jwt.scopes_in(claims.get(name))),
            expires_at=expiry,
            claims=claims,
        )
