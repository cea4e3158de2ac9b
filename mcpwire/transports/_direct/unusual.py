"""Passes a request that this driver does not take to uvicorn's protocol, and sees it end."""

import asyncio
import contextvars
import operator
import re
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

from mcpwire._runtime.port import MARK
from mcpwire.transports._direct.head import ChunkedBody, Head, body_length
from mcpwire.transports._direct.site import Scope, Wire

Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_UPGRADE_LINE = re.compile(rb"(?i)\r\nupgrade:[^\r]*")
# uvicorn's task for a request inherits this, which is how the app finds the request's connection.
_PASSED: "contextvars.ContextVar[Unusual | None]" = contextvars.ContextVar("passed", default=None)


class Lent:
    """The socket as uvicorn's protocol has it: only while that has a request, or for good."""

    __slots__ = ("_out", "_transport", "_wire", "is_lent", "is_paused", "is_upgraded", "protocol")

    def __init__(self, wire: Wire, protocol: asyncio.Protocol) -> None:
        self._transport, self._out = wire.transport, wire.out
        self._wire, self.protocol = wire, protocol
        self.is_lent = self.is_paused = self.is_upgraded = False
        protocol.connection_made(self)  # type: ignore[arg-type]

    write = property(operator.attrgetter("_out.write"))

    def close(self) -> None:
        # Its idle timer knows nothing of the requests that came after its own.
        if self.is_lent:
            self._out.close()

    def pause_reading(self) -> None:
        self.is_paused = True
        if self.is_upgraded:
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        self.is_paused = False
        if self.is_upgraded:
            self._transport.resume_reading()
        else:
            self._wire.read_soon()

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self.is_upgraded, self.protocol = True, protocol
        self._wire.upgrade(protocol)
        # A WebSocket may last for days, and needs nothing of what came before it.
        del self._wire


# The rest is the real socket's. `__getattr__` would slow down the class's own attributes too.
for _name in set(dir(asyncio.Transport)) - set(dir(Lent)):
    setattr(Lent, _name, property(operator.attrgetter(f"_transport.{_name}")))


class Unusual:
    started = is_answered = False
    _scope: Scope | None = None

    def __init__(self, wire: Wire, lent: Lent) -> None:
        self._wire, self._lent = wire, lent
        # Its body is one of these, or neither.
        self._bytes_left = 0
        self._chunked: ChunkedBody | None = None

    @property
    def is_own(self) -> bool:
        """Whether the rules answer it, and not a route of the user's."""
        return MARK in (self._scope or ())

    @property
    def is_arriving(self) -> bool:
        return self._chunked.parser is not None if self._chunked else self._bytes_left > 0

    def start(self, head: Head, headers: dict[bytes, bytes], raw: bytes) -> None:
        if head.offers_http2:
            # uvicorn would drop the body.
            raw = _UPGRADE_LINE.sub(b"", raw)
        has_length, is_coded = b"content-length" in headers, b"transfer-encoding" in headers
        if head.is_malformed or head.upgrades:
            # uvicorn reads no body here, and one must never be taken for the next request.
            ends_clearly = not (head.is_malformed or has_length or is_coded)
        elif has_length:
            self._bytes_left, ends_clearly = body_length(headers), not is_coded
        else:
            self._chunked, ends_clearly = ChunkedBody(raw) if is_coded else None, True
        self._wire.keep_alive = head.keep_alive and ends_clearly
        self._lent.is_lent = True
        context = self._wire.site.context.copy()
        context.run(_PASSED.set, self)
        context.run(self._lent.protocol.data_received, raw)

    def feed(self, data: bytes, at: int) -> int:
        if self._lent.is_paused:
            return at
        if self._chunked is None:
            end = min(len(data), at + self._bytes_left)
            self._bytes_left -= end - at
        else:
            end = self._chunked.read(data, at)
            if self._chunked.loose > self._wire.site.runtimes.settings.limits.max_header_bytes:
                self._wire.refuse_head()
                return end
        self._lent.protocol.data_received(data[at:end])
        self._lent.is_lent = not self.is_answered or self.is_arriving
        return end

    def lost(self) -> None:
        """uvicorn's protocol is told by the connection."""

    def watch(self, scope: Scope, send: Send) -> Send:
        self._scope = scope

        async def watched(message: MutableMapping[str, Any]) -> None:
            await send(message)
            self.started = True
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._end()

        return watched

    def _end(self) -> None:
        if not self.is_answered:
            self.is_answered, self._lent.is_lent = True, self.is_arriving
            # A route's background work comes next, and may hold the loop.
            self._wire.out.flush()
            self._wire.answered()


def watching(scope: Scope, send: Send) -> Send:
    """For the ASGI app to send through, so that the connection knows when to read on."""
    if (request := _PASSED.get()) is None:
        return send
    _PASSED.set(None)
    return request.watch(scope, send) if scope["type"] == "http" else send
