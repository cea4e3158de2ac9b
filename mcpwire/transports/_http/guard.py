"""Refuses requests from foreign pages, and answers the preflights of allowed ones."""

import functools
from fnmatch import fnmatchcase

from mcpwire._protocol.codes import FORBIDDEN, Refusal, quoted
from mcpwire._protocol.headers import Headers, is_loopback
from mcpwire._session.settings import Settings
from mcpwire.transports._http import HeaderList, HttpRequest

_EXPOSED = b"Mcp-Session-Id, MCP-Protocol-Version, WWW-Authenticate, Retry-After"
_ALLOWED = (
    b"Accept, Authorization, Content-Type, Last-Event-ID, "
    b"MCP-Protocol-Version, Mcp-Session-Id, Mcp-Method, Mcp-Name"
)


def without_port(authority: str) -> str:
    name, colon, port = authority.rpartition(":")
    return name if colon and port.isdigit() else authority


def _listed(value: str, patterns: tuple[str, ...]) -> bool:
    """A pattern may hold `*`, and one that ends in `:*` also fits the default port."""
    for pattern in patterns:
        pattern = pattern.lower().rstrip("/").replace("[", "[[]")
        if fnmatchcase(value, pattern) or fnmatchcase(value, pattern.removesuffix(":*")):
            return True
    return False


def _refusal(header: str, value: str) -> str:
    setting = f"allowed_{header.lower()}s"
    return (
        f"The {header} {quoted(value)} is not allowed. To allow it, add it to "
        f"Server({setting}=[...]) or MCPWIRE_{setting.upper()}."
    )


@functools.lru_cache(maxsize=256)
def _objection(
    raw_host: bytes | None,
    raw_origin: bytes | None,
    address: str,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
) -> str | None:
    host = (raw_host or b"").decode("latin-1").lower()
    name = without_port(host)
    local = is_loopback(name)
    known = local or _listed(host, hosts) or _listed(name, hosts)
    if raw_host is not None and not known and (hosts or is_loopback(address)):
        return _refusal("Host", host)
    if raw_origin is None:
        return None
    origin = raw_origin.decode("latin-1").lower()
    scheme, _, authority = origin.partition("://")
    is_page = scheme in ("http", "https")
    # A page that DNS rebinding points here has the same origin, so the host must be a known one.
    if is_page and (
        (known and authority == host) or (local and is_loopback(without_port(authority)))
    ):
        return None
    return None if _listed(origin, origins) else _refusal("Origin", origin)


def check(request: HttpRequest, settings: Settings) -> None:
    headers, address = request.headers, request.address
    host, origin = headers.get(b"host"), headers.get(b"origin")
    problem = _objection(host, origin, address, settings.allowed_hosts, settings.allowed_origins)
    if problem is not None:
        raise Refusal(403, FORBIDDEN, problem)


def cors(origin: bytes) -> HeaderList:
    return [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", _EXPOSED),
        (b"vary", b"Origin"),
    ]


def preflight(headers: Headers) -> HeaderList:
    # `Mcp-Param-*` names are the tools' to choose, so whatever is asked for is allowed.
    asked = headers.get(b"access-control-request-headers")
    return [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", _ALLOWED + b", " + asked if asked else _ALLOWED),
        (b"access-control-max-age", b"600"),
    ]
