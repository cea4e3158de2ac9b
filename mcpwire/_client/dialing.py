"""Picks the transports that an endpoint may be on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import Failure, HttpStatus
from mcpwire._client.link import Link
from mcpwire._protocol.codes import FORBIDDEN, UNAVAILABLE
from mcpwire.errors import MCPError

Dial: TypeAlias = Callable[[], Link]


def dials(endpoint: Endpoint) -> list[Dial]:
    target: Any = endpoint.address
    if hasattr(target, "running"):
        from mcpwire._client.memory import MemoryLink

        return [functools.partial(MemoryLink, target, endpoint)]
    if isinstance(target, Sequence) and target and not isinstance(target, str | bytes):
        from mcpwire._client.stdio import StdioLink

        return [functools.partial(StdioLink, [str(part) for part in target], endpoint)]
    url = urlsplit(target if isinstance(target, str) else "")
    if url.scheme not in ("http", "https", "ws", "wss") or not url.hostname:
        raise ValueError(
            f"Client takes an http(s) or ws(s) URL, a command as a list, a Server or an ASGI app, "
            f"not {target!r}"
        )
    if url.scheme in ("ws", "wss"):
        from mcpwire._client.websocket import WebSocketLink

        return [functools.partial(WebSocketLink, url.geturl(), endpoint)]
    from mcpwire._client.sse import SseLink
    from mcpwire._client.streamable import StreamableLink

    choices: dict[str, Dial] = {
        "http": functools.partial(StreamableLink, url.geturl(), endpoint),
        "sse": functools.partial(SseLink, url.geturl(), endpoint),
    }
    if (transport := endpoint.transport) is None:
        order = ("sse", "http") if url.path.rstrip("/").endswith("/sse") else ("http", "sse")
        return [choices[name] for name in order]
    if transport not in choices:
        raise ValueError(f"transport must be 'http' or 'sse', not {transport!r}")
    return [choices[transport]]


def may_be_another_transport(link: Link, error: Failure) -> bool:
    if isinstance(error, HttpStatus):
        return error.status in (200, 301, 302, 303, 400, 404, 405)
    if not isinstance(error, MCPError) or error.code in (FORBIDDEN, UNAVAILABLE):
        return False
    return error.status in (400, 404, 405) or not link.last_opening
