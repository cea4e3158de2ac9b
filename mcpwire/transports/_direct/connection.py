"""One client's socket: cuts its bytes into requests, one at a time, and bounds what is held."""

import asyncio
import functools
from typing import Any

from mcpwire._protocol import framing
from mcpwire._protocol.codes import Refusal, over_limit
from mcpwire._runtime import open_files
from mcpwire._session.budget import UNCOUNTED
from mcpwire.transports import _http
from mcpwire.transports._direct.gathering import Gathering
from mcpwire.transports._direct.head import Head, body_length
from mcpwire.transports._direct.request import Request
from mcpwire.transports._direct.site import Site, header_lines
from mcpwire.transports._direct.unusual import Lent, Unusual
from mcpwire.transports._direct.usual import Usual
from mcpwire.transports._http import Response, sending

# An idle connection outlasts a proxy's own limit, so that the proxy never reuses it just as this
# side closes it. A timer after each response would cost a twentieth of a quick call.
SWEEP_SECONDS, IDLE_SWEEPS = 10, 8
# The most that is read before it is wanted, give or take one read.
_AHEAD_BYTES = 64 * 1024


@functools.lru_cache(maxsize=16)
def _shared(address: tuple[Any, ...]) -> tuple[Any, ...]:
    """One copy for all the connections that came in at it."""
    return address


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    out: Gathering
    server: tuple[Any, ...]
    client: tuple[Any, ...] | None

    def __init__(self, site: Site) -> None:
        self.site, self.loop = site, asyncio.get_running_loop()
        self.keep_alive = True
        self.drained: asyncio.Future[None] | None = None
        # From its head until it has been both read and answered.
        self.request: Request | Unusual | None = None
        # Whether its last request went to uvicorn's protocol.
        self.has_passed_on = False
        self._lent: Lent | None = None
        self._unread, self._at = b"", 0
        # One that has come only in part.
        self._head: Head | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_paused = self._is_refused = False
        self._idle_sweeps = 0

    def connection_made(self, transport: Any) -> None:
        self.transport, self.out = transport, Gathering(transport)
        self.server = _shared((transport.get_extra_info("sockname") or ("", 0))[:2])
        # One tuple for all of its requests, by which the bridge knows the connection.
        self.client = (transport.get_extra_info("peername") or ())[:2] or None
        self.site.state.connections.add(self)
        open_files.check()

    def connection_lost(self, exc: Exception | None) -> None:
        self.site.state.connections.discard(self)
        self._stop_timer()
        self.resume_writing()
        if self.request is not None:
            self.request.lost()
        if self._lent is not None:
            # Given an error, it would leave its idle timer running.
            self._lent.protocol.connection_lost(None)
        self.request = self._head = self._lent = None
        self._unread = b""

    def pause_writing(self) -> None:
        self.drained = self.loop.create_future()
        if self._lent is not None:
            self._lent.protocol.pause_writing()

    def resume_writing(self) -> None:
        if self.drained is not None:
            self.drained.set_result(None)
            self.drained = None
            self.read_soon()
            if self._lent is not None:
                self._lent.protocol.resume_writing()

    def data_received(self, data: bytes) -> None:
        if not self._is_refused:
            self._unread = self._unread[self._at :] + data if self._unread else data
            self._at = 0
            self._read()

    def read_soon(self) -> None:
        if self._unread:
            self.loop.call_soon(self._read, context=self.site.context)

    def _read(self) -> None:
        """Whatever keeps bytes unread here calls `read_soon` when it ends."""
        if not self._unread or self.transport.is_closing():
            return
        if (request := self.request) is not None:
            if request.is_arriving:
                self._read_body(request)
        elif self._head is not None:
            self._read_head()
        elif self.drained is None:
            if known := self.site.heads.recall(self._unread, self._at):
                self._start(*known)
            else:
                self._read_head()
        if self._unread or self._is_paused:
            # A head has a limit of its own, which may be higher.
            self._pause(len(self._unread) - self._at > _AHEAD_BYTES and self._head is None)

    def _read_body(self, request: Request | Unusual) -> None:
        self._took(request.feed(self._unread, self._at))
        if request.is_answered and not request.is_arriving:
            self.request = None
            self.read_soon()

    def _took(self, end: int) -> None:
        if end < len(self._unread):
            self._at = end
        else:
            self._unread = b""

    def _pause(self, is_ahead: bool) -> None:
        if is_ahead != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_ahead
            (self.transport.pause_reading if is_ahead else self.transport.resume_reading)()

    def _read_head(self) -> None:
        data, start, limits = self._unread, self._at, self.site.runtimes.settings.limits
        head = self._head or Head()
        if head.read(data, start, limits.max_header_bytes):
            if self._head is not None:
                self._head = None
                self._stop_timer()
            end, headers = start + head.size, _http.joined(head.fields)
            if (usual := self.site.heads.usual(head, headers)) is None:
                self._pass_on(head, headers, data[start:end], end)
            else:
                self.site.heads.remember(data[start:end], usual)
                self._start(usual, headers, body_length(headers), end)
        elif len(data) - start > limits.max_header_bytes:
            self.refuse_head()
        else:
            self._head = head
            # Some clients end a body with a line break, which begins nothing.
            if self._timer is None and data[start:].strip():
                slow = over_limit(
                    "The headers came too slowly", "body_timeout", limits.body_timeout, 408
                )
                self._timer = self.loop.call_later(limits.body_timeout, self._refuse, slow)

    def _start(self, usual: Usual, headers: dict[bytes, bytes], length: int, end: int) -> None:
        self.request = request = Request(self, usual, headers)
        self.keep_alive, self.has_passed_on = usual.keep_alive, False
        if length <= UNCOUNTED and end + length <= len(self._unread):
            request.small_body = self._unread[end : end + length]
            end += length
        else:
            request.expect(length)
        self._took(end)
        request.step()

    def _pass_on(self, head: Head, headers: dict[bytes, bytes], raw: bytes, end: int) -> None:
        self._lent = lent = self._lent or Lent(self, self.site.new_fallback())
        self.request = request = Unusual(self, lent)
        self.has_passed_on = True
        self._took(end)
        request.start(head, headers, raw)
        if lent.is_upgraded:
            early, self._unread = self._unread[self._at :], b""
            if early:
                lent.protocol.data_received(early)
        elif request.is_arriving:
            self._read()

    def upgrade(self, protocol: asyncio.Protocol) -> None:
        self._pause(False)
        self.transport.set_protocol(protocol)
        self.site.state.connections.discard(self)
        self.request = self._lent = None

    def answered(self) -> None:
        self._idle_sweeps = 0
        if not self.keep_alive:
            self.out.close()
        elif self.request is not None and not self.request.is_arriving:
            self.request = None
        if self._unread:
            self.read_soon()

    @property
    def is_idle(self) -> bool:
        return self.request is None or self.request.is_answered

    def sweep(self) -> None:
        if self.is_idle:
            self._idle_sweeps += 1
            if self._idle_sweeps > IDLE_SWEEPS:
                self.out.close()

    def shutdown(self) -> None:
        """uvicorn calls this at a stop."""
        self.keep_alive = False
        if self.is_idle:
            self.out.close()
        elif isinstance(self.request, Unusual):
            self._lent.protocol.shutdown()  # type: ignore[union-attr]

    def refuse_head(self) -> None:
        limit = self.site.runtimes.settings.limits.max_header_bytes
        self._refuse(over_limit("The headers are too large", "max_header_bytes", limit, 431))

    def _refuse(self, error: Refusal) -> None:
        self._is_refused, self._unread, self._head = True, b"", None
        self.site.runtimes.tally.answered_with(error)
        self._stop_timer()
        if self.request is not None:
            # They were its trailers.
            self.out.close()
        elif not self.transport.is_closing():
            response = Response(error.status or 400, framing.error(None, error), [_http.CLOSE])
            lines = header_lines(sending.response_headers(response))
            self.out.write(self.site.opening(response.status) + lines + b"\r\n" + response.body)
            self._timer = self.loop.call_later(sending.LINGER_SECONDS, self.out.close)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
