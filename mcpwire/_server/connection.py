"""A call as an HTTP request, which is how an app's dependencies see it on every transport."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

from mcpwire._protocol import framing
from mcpwire._server.request import Request

Scope: TypeAlias = MutableMapping[str, Any]
Body: TypeAlias = Callable[[], Awaitable[bytes]]

_HTTP_SCHEMES = {"ws": "http", "wss": "https"}


def blank_scope(headers: Mapping[bytes, bytes]) -> Scope:
    """For a call that did not come over the network."""
    return {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "server": ("localhost", 80),
        "path": "/",
        "query_string": b"",
        "headers": [*headers.items()],
    }


def app_of(request: Request) -> Any:
    """The app that the request came through, or else the one that the server is mounted in."""
    return (request.source.scope or {}).get("app") or request.runtime.settings.mounted_in


def as_http(outer: Scope) -> Scope:
    """A new request's scope. The frameworks' notes on the outer one would be wrong for it."""
    scope = {
        key: each for key, each in outer.items() if not key.startswith(("fastapi", "starlette"))
    }
    if scope["type"] != "http":
        scheme = _HTTP_SCHEMES.get(scope.get("scheme", "ws"), "http")
        scope |= {"type": "http", "method": "GET", "scheme": scheme}
    return scope


def connection_of(
    request: Request, body: Body | None
) -> tuple[Scope, Callable[[], Awaitable[Any]]]:
    """An ASGI scope, and a `receive`. Unless `body` gives another, the body is the call's JSON."""
    request.personal = True
    outer = request.source.scope or blank_scope({})
    state = outer.setdefault("state", dict(request.runtime.settings.app_state))
    scope = as_http(outer)
    scope.setdefault("app", request.runtime.settings.mounted_in)
    if body is None and request.source.lasting:
        # A connection's calls run side by side, and each may keep its own things there.
        scope["state"] = dict(state)
        if request.source.scope is not None:
            request.source = copy.copy(request.source)
            request.source.scope = {**outer, "state": scope["state"]}
    unread = True

    async def receive() -> Any:
        nonlocal unread
        if not unread:
            await asyncio.Event().wait()
        unread, call = False, request.channel.call
        data = await body() if body else framing.request(call.id or 0, call.method, request.params)
        return {"type": "http.request", "body": data}

    return scope, receive
