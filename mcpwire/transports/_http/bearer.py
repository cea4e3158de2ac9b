"""The OAuth resource server: checks tokens, issues challenges and describes itself."""

import time
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from mcpwire._log import logger
from mcpwire._protocol.codes import FORBIDDEN, Refusal, unavailable
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import bearer_in
from mcpwire._runtime.source import InsufficientScope
from mcpwire._session.settings import Settings
from mcpwire.auth import AccessToken, TokenVerifier
from mcpwire.transports._http import HeaderList, HttpRequest

WELL_KNOWN = "/.well-known/oauth-protected-resource"


async def authenticate(
    request: HttpRequest, verifier: TokenVerifier, settings: Settings
) -> AccessToken:
    if not (value := bearer_in(request.headers)):
        headers = challenge(request, settings)
        raise Refusal(401, FORBIDDEN, "This server needs a bearer token", headers=headers)
    try:
        token = await verifier.verify_token(value)
    except Refusal:
        raise
    except Exception as error:
        # The exception's text may hold the token.
        logger.error("The token verifier raised %s", type(error).__name__)
        logger.debug("The token verifier's traceback", exc_info=True)
        raise unavailable("The token could not be checked") from None
    return accepted(token, request, settings)


def has_expired(token: AccessToken) -> bool:
    return token.expires_at is not None and token.expires_at <= time.time()


def accepted(token: AccessToken | None, request: HttpRequest, settings: Settings) -> AccessToken:
    if token is None or has_expired(token):
        headers = challenge(request, settings, "invalid_token")
        raise Refusal(401, FORBIDDEN, "The token is invalid or has expired", headers=headers)
    if not set(settings.auth.required_scopes) <= set(token.scopes):
        refusal = InsufficientScope(settings.auth.required_scopes)
        refusal.headers = challenge(request, settings, "insufficient_scope")
        raise refusal
    return token


def challenge(
    request: HttpRequest, settings: Settings, error: str | None = None, scopes: Sequence[str] = ()
) -> HeaderList:
    resource = urlsplit(resource_url(request, settings))
    path = resource.path.rstrip("/")
    # Under a prefix, the root of the site may belong to some other app.
    at_root = not request.location().root and path == quote(_endpoint(request))
    location = WELL_KNOWN + path if at_root else path + WELL_KNOWN
    fields = {
        "error": error,
        "scope": " ".join(dict.fromkeys([*settings.auth.required_scopes, *scopes])),
        "resource_metadata": f"{resource.scheme}://{resource.netloc}{location}",
    }
    quoted = (f'{key}="{_escape(value)}"' for key, value in fields.items() if value)
    return [(b"www-authenticate", f"Bearer {', '.join(quoted)}".encode())]


def metadata_paths(path: str, settings: Settings) -> list[str]:
    """Wherever a challenge may send a client."""
    url = settings.auth.resource_server_url
    whole_site = url and not urlsplit(str(url)).path.rstrip("/")
    return [WELL_KNOWN + path, path + WELL_KNOWN, *([WELL_KNOWN] if whole_site else [])]


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')


def _endpoint(request: HttpRequest) -> str:
    return request.mount_point().replace(WELL_KNOWN, "", 1)


def resource_url(request: HttpRequest, settings: Settings) -> str:
    if settings.auth.resource_server_url:
        return str(settings.auth.resource_server_url)
    scheme = "https" if request.location().secure else "http"
    host = quote(request.headers.get(b"host", b"localhost"), safe=":[]")
    return f"{scheme}://{host}{quote(_endpoint(request))}"


def metadata(request: HttpRequest, settings: Settings, name: str) -> Object:
    auth = settings.auth
    issuer = auth.issuer_url or getattr(settings.verifier, "issuer", None)
    fields = {
        "resource": resource_url(request, settings),
        "resource_name": name,
        "authorization_servers": [str(issuer)] if issuer else None,
        "scopes_supported": list(auth.scopes_supported or auth.required_scopes),
        "bearer_methods_supported": ["header"],
    }
    return {key: value for key, value in fields.items() if value}
