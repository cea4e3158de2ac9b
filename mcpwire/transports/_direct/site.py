"""What the connections to one port share, and what their requests need of a connection."""

import asyncio
import contextvars
import re
from collections.abc import Callable, MutableMapping
from http import HTTPStatus
from typing import Any, Protocol, TypeAlias

from mcpwire._runtime.runtime import Runtimes
from mcpwire.transports._direct.gathering import Gathering
from mcpwire.transports._direct.usual import Heads
from mcpwire.transports._http import HeaderList
from mcpwire.transports._network import Rules, routes

Scope: TypeAlias = MutableMapping[str, Any]

_STATUS_LINES = {each: b"HTTP/1.1 %d %b\r\n" % (each, each.phrase.encode()) for each in HTTPStatus}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Site:
    # uvicorn's: its connections and tasks, which it waits for at a stop, and its `Date` header.
    # It gives this with the first connection.
    state: Any = None
    # Makes uvicorn's own protocol for a connection.
    new_fallback: Callable[[], asyncio.Protocol]

    def __init__(
        self,
        runtimes: Runtimes,
        path: str,
        trust_proxy: Callable[[Scope], None],
    ) -> None:
        """`trust_proxy` applies the `X-Forwarded` headers in a scope, if their sender may."""
        self.runtimes, self.rules = runtimes, Rules(runtimes, None)
        self.trust_proxy = trust_proxy
        # Each request starts from these variables, whatever the one before it has set.
        self.context = contextvars.copy_context()
        self.heads = Heads(
            routes(path, runtimes.settings), runtimes.settings.limits.max_header_bytes
        )
        self._dated: HeaderList = ()
        self._openings: dict[int, bytes] = {}

    def opening(self, status: int) -> bytes:
        """A response's status line and date."""
        if self._dated is not (dated := self.state.default_headers):
            self._dated, self._openings = dated, {}
        if (opening := self._openings.get(status)) is None:
            line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status  # type: ignore[call-overload]
            opening = self._openings[status] = line + header_lines(dated)
        return opening


def header_lines(headers: HeaderList) -> bytes:
    lines: list[bytes] = []
    for name, value in headers:
        if _CONTROL.search(value):
            raise ValueError(f"The header {name.decode()} has a control character")
        lines += name, b": ", value, b"\r\n"
    return b"".join(lines)


class Wire(Protocol):
    """A connection, as its requests see it."""

    site: Site
    loop: asyncio.AbstractEventLoop
    transport: asyncio.Transport
    # Writes and closes go through this.
    out: Gathering
    # Its two ends. The client's is unknown if that reset it at once.
    server: tuple[Any, ...]
    client: tuple[Any, ...] | None
    # Whether another request may follow this one.
    keep_alive: bool
    # There while the client has too much to read, and done when it has not.
    drained: "asyncio.Future[None] | None"

    def read_soon(self) -> None:
        """The request wants more of its body."""

    def answered(self) -> None:
        """The request's whole answer has been written."""

    def upgrade(self, protocol: asyncio.Protocol) -> None: ...

    def refuse_head(self) -> None:
        """It is past `max_header_bytes`."""
