"""What the client needs to know of a URL."""

import ipaddress
from urllib.parse import urlsplit

_AS_HTTP = {"ws": "http", "wss": "https"}
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def shown(url: str) -> str:
    """Without the password and query, which may be secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def origin(url: str) -> str:
    """In one spelling. A WebSocket's is that of its opening request."""
    parts = urlsplit(url)
    scheme = _AS_HTTP.get(parts.scheme, parts.scheme)
    host = parts.netloc.rpartition("@")[2].lower()
    return f"{scheme}://{host.removesuffix(_USUAL_PORTS.get(scheme, ''))}"


def canonical(url: str) -> str:
    """How OAuth names the server at a URL."""
    return origin(url) + urlsplit(url).path.rstrip("/")


def server_of(url: str) -> str:
    """One name for a server on all of its transports."""
    return canonical(url).removesuffix("/sse")


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def covers(resource: str, url: str) -> bool:
    """Whether a token for `resource` is meant for the server at `url`, which may lie below it."""
    try:
        return (canonical(url) + "/").startswith(canonical(resource) + "/")
    except ValueError:
        return False
