"""Gets the client an id at an authorization server: given, by a document, or by registering."""

import contextlib
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from mcpwire._client.credentials import OAuthFlowError
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import NotDelivered
from mcpwire._client.oauth.discovery import Authority, checked_url, fetch, is_outage
from mcpwire._client.oauth.grants import Refused
from mcpwire._client.oauth.storage import Registration, Saved
from mcpwire._client.urls import is_local
from mcpwire._protocol.framing import present

_BASIC, _POST = "client_secret_basic", "client_secret_post"


@dataclass
class Identity:
    """What the user says of their client."""

    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    issuer: str | None = None
    metadata_url: str | None = None
    name: str = "mcpwire"

    def __post_init__(self) -> None:
        if self.client_secret and not self.client_id:
            raise ValueError("A client secret needs its client id")
        document = urlsplit(self.metadata_url or "")
        if self.metadata_url and not (document.scheme == "https" and document.path.strip("/")):
            raise ValueError("A client metadata URL must start with https, and have a path")

    def owns(self, saved: Saved) -> bool:
        is_client = self.client_id in (None, saved.client.client_id)
        return is_client and self.issuer in (None, saved.issuer)

    def bound_issuer(self, saved: Saved | None) -> str | None:
        """A given id belongs to one issuer. A server must not have its secret sent to another."""
        is_given = saved is not None and saved.client.kind == "given"
        return self.issuer or (saved.issuer if saved and is_given else None)

    def bind(self, issuer: str) -> None:
        if self.client_id is not None:
            if self.issuer not in (None, issuer):
                raise OAuthFlowError(f"The client is registered with {self.issuer}, not {issuer}")
            self.issuer = issuer


def _secret_method(authority: Authority) -> str:
    methods = authority.lists("token_endpoint_auth_methods_supported")
    return _POST if _POST in methods and _BASIC not in methods else _BASIC


def given(identity: Identity, authority: Authority) -> Registration:
    return Registration(
        kind="given",
        client_id=str(identity.client_id),
        client_secret=identity.client_secret,
        auth_method=_secret_method(authority) if identity.client_secret else "none",
    )


async def register(
    identity: Identity,
    authority: Authority,
    known: Registration | None,
    redirect_uri: str,
    scopes: list[str],
    endpoint: Endpoint,
) -> Registration:
    """In the specification's order. `known` is that of an earlier sign-in with this issuer."""
    if identity.client_id is not None:
        return given(identity, authority)
    if known is not None and known.kind == "given":
        return known.model_copy()
    if identity.metadata_url and authority.metadata.get("client_id_metadata_document_supported"):
        return Registration(kind="document", client_id=identity.metadata_url)
    # Some issuers hold a client to the scopes that it registered, and refuse any that they lack.
    wanted, listed = [*scopes, *authority.scopes], authority.lists("scopes_supported")
    wanted = [each for each in dict.fromkeys(wanted) if each in listed or not listed]
    if known is not None and _serves(known, redirect_uri, set(wanted) & set(scopes)):
        return known
    if wanted and set(listed) > set(wanted):
        # To a server, a new client is a new caller. So it tries for all that a step-up may need.
        with contextlib.suppress(Refused):
            return await _dynamic(identity, authority, redirect_uri, listed, endpoint)
    return await _dynamic(identity, authority, redirect_uri, wanted, endpoint)


def _serves(known: Registration, redirect_uri: str, scopes: set[str]) -> bool:
    has_expired = known.expires_at is not None and known.expires_at < time.time()
    has_scopes = known.scopes is None or scopes.issubset(known.scopes)
    return known.redirect_uri == redirect_uri and has_scopes and not has_expired


async def _dynamic(
    identity: Identity,
    authority: Authority,
    redirect_uri: str,
    scopes: list[str],
    endpoint: Endpoint,
) -> Registration:
    what, issuer = "the issuer's registration_endpoint", authority.issuer
    if (url := authority.metadata.get("registration_endpoint")) is None:
        advice = "Register one there, and give its client_id (--client-id)"
        raise OAuthFlowError(f"{issuer} does not let clients register themselves. {advice}")
    methods = authority.lists("token_endpoint_auth_methods_supported")
    method = "none" if "none" in methods or not methods else _secret_method(authority)
    is_web = redirect_uri.startswith("https") and not is_local(redirect_uri)
    grants = ["authorization_code", "refresh_token"]
    offered = authority.lists("grant_types_supported") or grants
    wanted = {
        "client_name": identity.name,
        "application_type": "web" if is_web else "native",
        "redirect_uris": [redirect_uri],
        "grant_types": grants if "refresh_token" in offered else grants[:1],
        "response_types": ["code"],
        "token_endpoint_auth_method": method,
        "scope": " ".join(scopes) or None,
    }
    url = checked_url(url, what, str(endpoint.address))
    response, said = await fetch(url, what, endpoint, present(wanted))
    if is_outage(response):
        raise NotDelivered(f"{url} answered HTTP {response.status_code}")
    if not response.is_success or type(said.get("client_id")) is not str:
        said.setdefault("error", f"HTTP {response.status_code}")
        raise Refused(issuer, f"to register a client for {redirect_uri}", said)
    secret, expiry = said.get("client_secret"), said.get("client_secret_expires_at")
    if (agreed := said.get("token_endpoint_auth_method")) not in ("none", _BASIC, _POST):
        agreed = _secret_method(authority) if secret and "none" not in methods else "none"
    return Registration(
        kind="dynamic",
        client_id=said["client_id"],
        client_secret=str(secret) if secret else None,
        auth_method=str(agreed),
        redirect_uri=redirect_uri,
        scopes=said["scope"].split() if type(said.get("scope")) is str else None,
        expires_at=expiry if expiry and isinstance(expiry, int | float) else None,
    )
