"""What pages need of ASGI: their token as a header, and routes that give way to an app's own."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Scope

from mcpwire._protocol.headers import bearer_in

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.routing import BaseRoute

_PROTOCOLS, _AUTHORIZATION = b"sec-websocket-protocol", b"authorization"
_BEARER = b"mcp.bearer."
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")


def move_token(scope: Scope) -> None:
    """A page cannot set a WebSocket's headers, so it offers its token as a subprotocol.

    This makes that an `Authorization` header. It leaves no copy where a log would not hide one.
    """
    headers = scope["headers"]
    offered = [
        each.strip() for name, value in headers if name == _PROTOCOLS for each in value.split(b",")
    ]
    if not (tokens := [each for each in offered if each.startswith(_BEARER)]):
        return
    others = [each for each in offered if not each.startswith(_BEARER)]
    headers = [each for each in headers if each[0] != _PROTOCOLS]
    if others:
        headers.append((_PROTOCOLS, b", ".join(others)))
    # A gateway's own token stands. A browser's remembered Basic password gives way, as in fetch().
    if len(tokens) == 1 and not bearer_in(dict(headers)) and (token := _decoded(tokens[0])):
        headers = [each for each in headers if each[0] != _AUTHORIZATION]
        headers.append((_AUTHORIZATION, b"Bearer " + token))
    scope["headers"] = headers
    scope["subprotocols"] = [each.decode("latin-1") for each in others]


def _decoded(protocol: bytes) -> bytes | None:
    text = protocol.removeprefix(_BEARER)
    try:
        token = base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        return None
    return None if _CONTROL.search(token) else token


def is_taken(routes: Iterable["BaseRoute"], scope: Scope, endpoint: str, path: str) -> bool:
    """Whether one of these routes is for `path`, and not merely for every path."""
    endpoint = endpoint.rstrip("/")
    elsewhere = re.sub(r"[^/]+", "elsewhere", endpoint) + path.removeprefix(endpoint)
    is_below = bool(endpoint) and path.startswith(endpoint)
    for route in routes:
        found = _found_at(route, scope, path)
        if found is not None and not (is_below and found == _found_at(route, scope, elsewhere)):
            return True
    return False


def _found_at(route: "BaseRoute", scope: Scope, path: str) -> list[Any] | None:
    from starlette.routing import Match

    plain = {"type": "http", "method": scope["method"], "headers": scope["headers"]}
    match, child = route.matches({**plain, "path": path, "root_path": ""})
    return _endpoints_in(child) if match is Match.FULL else None


def _endpoints_in(value: Any) -> list[Any]:
    """An included FastAPI router is one route, whose match has the real one's deep inside."""
    if isinstance(value, dict):
        return [value["endpoint"]] if "endpoint" in value else _endpoints_in((*value.values(),))
    parts = value if isinstance(value, tuple) else ()
    return [endpoint for part in parts for endpoint in _endpoints_in(part)]


def yielding_routes(app: "Starlette", path: str, drivers: Mapping[str, ASGIApp]) -> list[Any]:
    """They go before the app's catch-alls, and give way to its other routes, old or new."""
    from starlette.routing import Match, Route

    class Yielding(Route):
        # Not told by its class, since each mount makes its own.
        gives_way = True

        def matches(self, scope: Scope) -> tuple[Match, Scope]:
            match, child = super().matches(scope)
            if match is not Match.FULL:
                return Match.NONE, {}
            theirs = (each for each in app.router.routes if not hasattr(each, "gives_way"))
            return (Match.NONE, {}) if is_taken(theirs, scope, path, self.path) else (match, child)

    return [Yielding(*each, methods=["GET"], include_in_schema=False) for each in drivers.items()]
