"""An ASGI request as HTTP's rules see it, and what can be seen of its connection."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from mcpwire._session.budget import UNCOUNTED
from mcpwire._session.settings import Limits
from mcpwire.transports import _http
from mcpwire.transports._asgi import browsers
from mcpwire.transports._http import HttpRequest, Location
from mcpwire.transports._http.sending import PIECE, unsent

# Where the connection cannot be seen, a slow reader shows progress only each megabyte or so.
_PATIENCE_WHEN_BLIND = 10
# Watching for a hang-up takes a task, and most calls that wait at all are over by then.
_UNWATCHED_SECONDS = 0.02


class AsgiRequest(HttpRequest):
    scope: Scope
    _peeked: bytes | None = None
    _pieces = 0

    def __init__(self, scope: Scope, receive: Receive, suffix: str) -> None:
        self.scope, self.receive, self.suffix = scope, receive, suffix
        self.cleanups = []
        self.method = scope["method"] if scope["type"] == "http" else None
        if self.method is None:
            browsers.move_token(scope)
        self.query = scope.get("query_string", b"")
        self.address = (scope.get("server") or ("",))[0]
        self.headers = _http.joined(scope["headers"])

    def location(self) -> Location:
        secure = self.scope.get("scheme") in ("https", "wss")
        return Location(secure, self.scope.get("root_path", ""), route_path(self.scope))

    async def body(self, limits: Limits) -> bytes:
        if (peeked := self._peeked) is not None:
            return peeked
        chunks, size = [], 0
        while (event := await self.receive())["type"] == "http.request":
            chunks.append(chunk := event.get("body", b""))
            if (size := size + len(chunk)) > UNCOUNTED or size > limits.max_message_bytes:
                self.count_body(size, limits)
            if not event.get("more_body"):
                return b"".join(chunks)
        raise _http.ClientGone

    async def peek(self, limits: Limits) -> bytes:
        """The body, which `body` can still give afterwards."""
        self._peeked = await self.body(limits) if self.method == "POST" else b""
        return self._peeked

    def at_hangup(self, end: Callable[[], object]) -> None:
        def watch() -> None:
            self.cleanups.append(asyncio.create_task(self._after_hangup(end)).cancel)

        self.cleanups.append(
            asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, watch).cancel
        )

    async def _after_hangup(self, end: Callable[[], object]) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        end()

    async def send_in_pieces(self, body: bytes, send: Send) -> None:
        self.expect_large_write()
        for start in range(0, len(body), PIECE):
            piece = body[start : start + PIECE]
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            self._pieces += 1

    # ASGI says nothing of a connection's backlog. uvicorn's `receive` is a method of what has it.

    def _of_server(self, name: str) -> Any:
        return getattr(getattr(self.receive, "__self__", None), name, None)

    def expect_large_write(self) -> None:
        if self._of_server("transport") is None:
            self.patience = _PATIENCE_WHEN_BLIND

    def progress(self) -> object:
        transport = self._of_server("transport")
        return self._pieces, unsent(transport) if hasattr(transport, "abort") else None

    def abort(self) -> None:
        if hasattr(transport := self._of_server("transport"), "abort"):
            transport.abort()

    def send_small(self, texts: list[bytes]) -> bool:
        """Whether the server has taken these WebSocket messages at once, as only `serve` can."""
        send = self._of_server("send_small")
        return send is not None and bool(send(texts))

    async def drained(self) -> None:
        """uvicorn takes a WebSocket message of any size, and waits only before the next."""
        if isinstance(writable := self._of_server("writable"), asyncio.Event):
            await writable.wait()


def route_path(scope: Scope) -> str:
    """Servers and frameworks differ on whether `path` includes `root_path`."""
    path: str = scope["path"]
    if root := scope.get("root_path"):
        root = root.rstrip("/")
        return path[len(root) :] if (path + "/").startswith(root + "/") else path
    return path
