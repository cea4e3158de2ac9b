"""What the client needs to know of a URL."""

import contextlib
import ipaddress
import socket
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


def as_http(url: str) -> str:
    scheme, colon, rest = url.partition(":")
    return _AS_HTTP.get(scheme, scheme) + colon + rest


def is_local(url: str) -> bool:
    """Whether its host is this machine, in any spelling."""
    host = (urlsplit(url).hostname or "").removesuffix(".")
    with contextlib.suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host))
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def covers(resource: str, url: str) -> bool:
    """Whether a token for `resource` is meant for the server at `url`, which may lie below it."""
    try:
        is_below = (canonical(url) + "/").startswith(canonical(resource) + "/")
        return is_below and urlsplit(resource).query in ("", urlsplit(url).query)
    except ValueError:
        return False
