"""The OAuth resource server: checks tokens, issues challenges and describes itself."""

import time
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from mcpwire._log import logger
from mcpwire._protocol.codes import FORBIDDEN, Refusal, unavailable
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import bearer_in, is_loopback
from mcpwire._runtime.source import InsufficientScope
from mcpwire._session.settings import Settings
from mcpwire.auth import AccessToken, TokenVerifier
from mcpwire.transports._http import HeaderList, HttpRequest
from mcpwire.transports._http.guard import without_port

WELL_KNOWN = "/.well-known/oauth-protected-resource"


async def authenticate(
    request: HttpRequest, verifier: TokenVerifier, settings: Settings
) -> AccessToken:
    if not (value := bearer_in(request.headers)):
        headers = challenge(request, settings, None, _offered(settings))
        raise Refusal(401, FORBIDDEN, "This server needs a bearer token", headers=headers)
    request.note_check()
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


def invalid(request: HttpRequest, settings: Settings, message: str) -> Refusal:
    headers = challenge(request, settings, "invalid_token", _offered(settings))
    return Refusal(401, FORBIDDEN, message, headers=headers)


def accepted(token: AccessToken | None, request: HttpRequest, settings: Settings) -> AccessToken:
    if token is None or has_expired(token):
        raise invalid(request, settings, "The token is invalid or has expired")
    token = settings.with_short_scopes(token)
    if not set(settings.auth.required_scopes) <= set(token.scopes):
        refusal = InsufficientScope(settings.auth.required_scopes, settings)
        refusal.headers = challenge(request, settings, "insufficient_scope")
        raise refusal
    return token


def _offered(settings: Settings) -> list[str]:
    """What a first sign-in should ask for. A client never sees the tools that need anything else.

    A refresh token is between a client and its issuer, so `offline_access` is not offered.
    """
    return [each for each in settings.auth.scopes_supported if each != "offline_access"]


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
        "scope": " ".join(settings.advertised([*settings.auth.required_scopes, *scopes])),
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
    return _origin(request, settings) + quote(_endpoint(request))


def _origin(request: HttpRequest, settings: Settings) -> str:
    """The scheme and host that the client used, which a proxy may have changed.

    Anyone can send the `X-Forwarded` headers, so they only choose https, or one of our audiences.
    """
    host = quote(request.headers.get(b"host", b"localhost"), safe=":[]")
    ours = _audience_origins(settings)
    forwarded = _first(request, b"x-forwarded-host")
    if _plain(f"https://{forwarded}") in ours:
        host = forwarded
    secure, insecure = _plain(f"https://{host}"), _plain(f"http://{host}")
    # On the developer's own machine, an https audience is only a name.
    by_audience = secure in ours and insecure not in ours and not is_loopback(without_port(host))
    if by_audience or _first(request, b"x-forwarded-proto") in ("https", "wss"):
        return secure
    return f"{'https' if request.location().secure else 'http'}://{host}"


def _first(request: HttpRequest, header: bytes) -> str:
    """Each proxy adds its value, and the first is nearest to the client."""
    return request.headers.get(header, b"").split(b",")[0].strip().decode("latin-1").lower()


def _plain(origin: str) -> str:
    return origin.lower().removesuffix(":443" if origin.startswith("https") else ":80")


def _audience_origins(settings: Settings) -> set[str]:
    # The verifier may be the author's own, with anything under this name.
    given = getattr(settings.verifier, "audience", None)
    audiences = given if isinstance(given, list | tuple) else [given]
    return {_plain("/".join(str(each).split("/")[:3])) for each in audiences}


def metadata(request: HttpRequest, settings: Settings, name: str) -> Object:
    fields = {
        "resource": resource_url(request, settings),
        "resource_name": name,
        "authorization_servers": settings.issuer and [settings.issuer],
        "scopes_supported": settings.advertised(
            [*settings.auth.required_scopes, *_offered(settings)]
        ),
        "bearer_methods_supported": ["header"],
    }
    return {key: value for key, value in fields.items() if value}
