"""uvicorn's WebSocket protocol for `serve`, with limits on what it holds and a cheaper way out."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from websockets.protocol import State

from mcpwire._protocol.codes import Refusal
from mcpwire._runtime.runtime import Runtimes
from mcpwire._session import budget
from mcpwire._session.budget import UNCOUNTED, Hold
from mcpwire.transports._http.sending import LINGER_SECONDS, unsent

if TYPE_CHECKING:
    from uvicorn.protocols.websockets.websockets_sansio_impl import (
        WebSocketsSansIOProtocol as _WebSocket,
    )
else:
    from uvicorn.protocols.websockets.auto import AutoWebSocketsProtocol as _WebSocket

TRY_AGAIN_LATER = 1013
_MOST_UNREAD_PONGS = 1000
_MOST_AT_ONCE = 0xFFFF


def _text_header(length: int) -> bytes:
    """Of a whole text frame, with a length of 7 or 16 bits."""
    return b"\x81%c" % length if length < 126 else b"\x81\x7e" + length.to_bytes(2)


class _BoundedWebSocket(_WebSocket):
    runtimes: Runtimes
    # Counts the message that is on its way in.
    _hold: Hold | None = None
    _fragment_bytes = _unread_pongs = _ahead_of_ping = 0

    def connection_lost(self, exc: Exception | None) -> None:
        self._hold, self.frames = None, []
        self.conn.reader.discard()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        earlier = self.frames
        _WebSocket.data_received(self, data)
        size = len(self.conn.reader.buffer)
        if self.frames:
            self._fragment_bytes = len(data) + (self.frames is earlier and self._fragment_bytes)
            size = max(size, self._fragment_bytes)
        if size <= UNCOUNTED:
            self._hold = None
            return
        self._hold = self._hold or Hold()
        self._hold.resize(size)
        if not budget.has_room(
            limit := self.runtimes.settings.limits.max_buffered_bytes, size, size
        ):
            self._hold = None
            self._refuse(budget.spent(limit))

    def _refuse(self, error: Refusal) -> None:
        """Part of a message has no id to answer, and the parser cannot skip the rest."""
        self.runtimes.tally.answered_with(error)
        self.frames = []
        self.conn.fail(TRY_AGAIN_LATER, error.message)
        self.conn.reader.discard()
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_sent = True
        self.loop.call_later(LINGER_SECONDS, self.transport.close)

    def send_small(self, texts: list[bytes]) -> bool:
        """False if they must go one by one through ASGI, which costs an eighth of a quick call."""
        is_open = self.conn.state is State.OPEN and not self.transport.is_closing()
        if not (is_open and self.writable.is_set()) or sum(map(len, texts)) > _MOST_AT_ONCE:
            return False
        self.transport.write(b"".join([_text_header(len(text)) + text for text in texts]))
        return True

    def handle_ping(self) -> None:
        self._unread_pongs = 0 if self.writable.is_set() else self._unread_pongs + 1
        if self._unread_pongs > _MOST_UNREAD_PONGS:
            self.conn.data_to_send()
        else:
            super().handle_ping()

    def send_keepalive_ping(self) -> None:
        self._ahead_of_ping = unsent(self.transport)
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        """The ping waits behind what was sent before it, which the client may still be reading."""
        ahead, self._ahead_of_ping = self._ahead_of_ping, unsent(self.transport)
        if ahead and ahead != self._ahead_of_ping and self.ping_timeout is not None:
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            super().keepalive_timeout()


def _uses(protocol: type, names: Iterable[str]) -> bool:
    """Whether the class has, or its methods refer to, all of these."""
    codes = [getattr(getattr(protocol, name), "__code__", None) for name in dir(protocol)]
    return set(names) <= {
        *dir(protocol),
        *(name for code in codes if code for name in code.co_names),
    }


_OF_WEBSOCKET = (
    *("handle_ping", "send_keepalive_ping", "keepalive_timeout", "pong_timer", "ping_timeout"),
    *("conn", "frames", "close_sent", "writable", "transport", "loop"),
)


def options(runtimes: Runtimes) -> dict[str, Any]:
    """For `uvicorn.Config`. Its other protocols have limits of their own, or are looser."""
    if not _uses(_WebSocket, _OF_WEBSOCKET):
        return {}
    return {"ws": type("WebSocket", (_BoundedWebSocket,), {"runtimes": runtimes})}
