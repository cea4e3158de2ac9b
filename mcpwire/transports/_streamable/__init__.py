"""Streamable HTTP, in its stateless form and its session form, on one endpoint."""

import asyncio
import functools
import itertools
import types
from collections.abc import Awaitable, Generator
from typing import Any

from mcpwire._backends.bus import NodeGone, Op
from mcpwire._protocol import framing, revisions
from mcpwire._protocol.codes import STATELESS_STATUS, bad_request
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import Headers, check_standard
from mcpwire._protocol.methods import is_long_lived
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import InsufficientScope, Source
from mcpwire._session.outbox import Outbox
from mcpwire._session.peer import CANCELLED
from mcpwire._session.pump import Pump
from mcpwire.errors import MCPError
from mcpwire.transports import _http
from mcpwire.transports._http import Answer, HeaderList, HttpRequest, Response, Stream, bearer
from mcpwire.transports._streamable.replay import Replay, StreamLog, priming_event
from mcpwire.transports._streamable.sessions import Directory, HttpSession
from mcpwire.transports._streamable.streams import Streams

# Stands for a message that has gone, whole, to another process.
_FORWARDED = object()


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    """What `asyncio.sleep(0)` does, without two more coroutines."""
    yield


def _as_events(write: _http.WriteEvents, batch: list[bytes]) -> Awaitable[None]:
    return write(_http.events(batch))


def _header_revision(headers: Headers, runtime: Runtime) -> revisions.Revision:
    """Refuses a revision that is not supported."""
    if (raw := headers.get(b"mcp-protocol-version")) is None:
        return revisions.ASSUMED
    version = raw.decode("latin-1").strip()
    if version not in revisions.REVISIONS:
        raise revisions.unsupported_version(version, runtime.settings.revisions)
    return revisions.REVISIONS[version]


class Exchange(Outbox):
    """One POST's way back: plain JSON if the reply comes first and soon, or else an SSE stream."""

    error: MCPError | None = None
    # Sent with a successful response.
    headers: HeaderList = ()
    _pump: Pump | None = None
    _hung_up = False
    _gone = _expired = _overdue = False
    _replied = False

    def __init__(self, session: Session, request: HttpRequest, accepts: _http.Accepts) -> None:
        super().__init__(session.limits.max_queued_bytes, session.limits.max_buffered_bytes)
        self.session = session
        self.streams = accepts.events
        self._json = accepts.json
        self.request = request

    def reply(self, data: bytes | None, error: MCPError | None = None) -> None:
        if data is not None:
            self.send(data)
            # A traceback would keep the call and its arguments, in a cycle through this.
            self._replied, self.error = True, error and error.with_traceback(None)
        self.close()

    def decline(self, error: MCPError) -> None:
        self.error = error.with_traceback(None)

    def acknowledgement(self) -> Response:
        """For a POST that holds no request."""
        response = Response(202) if self.error is None else _http.refusal(self.error)
        if isinstance(self.session, _OneRequest):
            # With no session, a notification's handler lasts only as long as its POST.
            response.then = lambda: self.session.wait_below(1)
        return response

    def hang_up(self) -> None:
        if self.streams and not self.session.forgetful:
            self._hung_up = True
            self.wake()
            if self._pump is not None:
                self._pump.stop()

    def _leave(self) -> None:
        self._gone = True
        self.wake()
        if self._pump is not None:
            self._pump.stop()

    def _expire(self) -> None:
        self._expired = True
        self._leave()

    def _stop_waiting(self) -> None:
        self._overdue = True
        self.wake()

    def whole(self) -> Answer | None:
        """The answer, if there is a reply and nothing else, with nothing more to wait for."""
        if not self._replied or len(self.messages) != 1 or self.feeds:
            return None
        status, headers = (200, self.headers) if self.error is None else self._status(self.error)
        if self._json or status != 200:
            body = self.messages[0]
            if self.hold is not None:
                # The driver counts it from here on.
                self.discard()
            return Response(status, body, headers)
        return Stream(self._write_one_event, headers)

    def _status(self, error: MCPError) -> tuple[int, HeaderList]:
        if isinstance(error, InsufficientScope):
            request, settings = self.request, self.session.runtime.settings
            return 403, bearer.challenge(request, settings, "insufficient_scope", error.scopes)
        if (own := _http.own_status(error, self.request.message)) is not None:
            return own
        return STATELESS_STATUS.get(error.code, 200) if self.request.mirrored else 200, ()

    async def _write_one_event(self, write: _http.WriteEvents) -> bool:
        if self.hold is None:
            await write(_http.events(self.messages))
            return True
        event = _http.events(self.messages)
        self.discard()
        return await _http.deliver(event, write, self.request, self.session.runtime)

    async def in_time(self, replay: Replay | None = None, name: str = "") -> Answer:
        """For a call that is not over at once. With a `replay` it outlives its connection."""
        self.request.cleanups.append(self.discard)
        self.request.at_hangup(self._leave)
        # An admitted call runs to its end, but a subscription has none.
        if is_long_lived(str((self.request.message or {}).get("method"))):
            _http.at_expiry(self.request, self._expire)
        loop, timer = self.session.loop, None
        # `initialize` cannot stream, since its outcome decides a header.
        if self.streams and not self.headers and not self.messages:
            timer = loop.call_later(self.session.limits.keepalive_interval, self._stop_waiting)
        try:
            while not (
                self.messages or self.closed or self._gone or self._hung_up or self._overdue
            ):
                await self._woken()
        finally:
            if timer is not None:
                timer.cancel()
        if not self._hung_up and (answer := self.whole()) is not None:
            return answer
        if self._gone and not self._expired:
            await self._outlive(replay, None)
            raise _http.ClientGone
        return self._stream(replay, name) if self.streams else Response(204)

    def _woken(self) -> "asyncio.Future[None]":
        self.waiter = self.session.loop.create_future()
        return self.waiter

    def _stream(self, replay: Replay | None, name: str) -> Stream:
        limits, pumps = self.session.limits, self.session.runtime.pumps
        self._pump = pump = Pump(self, limits, pumps, self.request)
        # No refusal can follow, and a listener would keep it for days.
        self.request.message = None
        if replay is None or (self.closed and not self.messages):
            # With no closures, since each listener keeps what is made here.
            self.request.cleanups.append(self._drop_pump)
            return Stream(self._produce, self.headers)
        log = replay.open(name)

        async def produce(write: _http.WriteEvents) -> bool:
            log.pump = pump
            if self.session.revision.primed_streams:
                await write(priming_event(f"{name}.0"))
            if not (self._gone or self._hung_up):
                await pump.run(lambda batch: write(replay.append(log, batch)))
            return not pump.broken

        self.request.cleanups += (lambda: replay.end(log), self._drop_pump)
        return Stream(produce, self.headers, then=lambda: self._outlive(replay, log))

    async def _produce(self, write: _http.WriteEvents) -> bool:
        assert self._pump is not None
        if not self._gone:
            await self._pump.run(functools.partial(_as_events, write))
        return not self._pump.broken

    def _drop_pump(self) -> None:
        # Without this cycle, the exchange is freed at once.
        self._pump = None

    async def _outlive(self, replay: Replay | None, log: StreamLog | None) -> None:
        """In a session a disconnect cancels nothing, and the client may come back for the rest."""
        while replay is not None and (self.messages or not self.closed):
            if not self.messages:
                await self._woken()
            elif log is None:
                self.take()
            else:
                replay.append(log, self.take())
            self.recount()


class _OneRequest(Session):
    """Stands for a stateless client during one POST."""

    revision = revisions.LATEST
    transport = "streamable_http"

    def hand_over(self) -> None:
        """Its connection closes after the response."""

    def leave(self) -> None:
        # With no session to come back to, a disconnect is a cancellation.
        if self.in_flight:
            self.close()
        self.runtime.sessions.discard(self)


class Streamable:
    def __init__(self, runtime: Runtime, bodies: _http.Bodies) -> None:
        self._runtime = runtime
        self._bodies = bodies
        self._directory = Directory(runtime)
        self._streams = Streams(runtime, self._directory)
        self._stream_numbers = itertools.count(1)
        # A stateless client cannot be told anything outside of its requests.
        self._nowhere = Outbox(0)
        self._nowhere.close()
        runtime.bus.listeners[Op.CANCEL] = self._cancelled_elsewhere
        runtime.bus.responders[Op.DELIVER] = self._answered_elsewhere

    async def post(self, request: HttpRequest) -> Answer:
        headers = request.headers
        accepted = _http.accepts(headers.get(b"accept"))
        if not (accepted.json or accepted.events):
            raise bad_request("Accept must allow application/json or text/event-stream", 406)
        message = await self._bodies.read(request)
        fields: Object = message if type(message) is dict else {}
        method, params = fields.get("method"), fields.get("params")
        params = params if type(params) is dict else {}
        request.message = fields
        is_claimed = revisions.claims_stateless(params.get("_meta"))
        if is_claimed or _header_revision(headers, self._runtime).stateless:
            if "id" in fields and type(method) is str:
                check_standard(headers, method, params)
            request.mirrored = True
            alone = _OneRequest(self._runtime, self._nowhere)
            self._runtime.sessions.add(alone)
            request.cleanups.append(alone.leave)
            exchange = Exchange(alone, request, accepted)
        elif self._runtime.settings.stateless_http:
            exchange = Exchange(self._forgetful_session(request), request, accepted)
        elif method == "initialize":
            exchange = self._open_session(request, accepted)
        elif b"mcp-session-id" in headers:
            found = await self._directory.find(request)
            if self._runtime.bus.shared:
                message = await self._forward(found, message)
            if message is _FORWARDED:
                return Response(202)
            exchange = Exchange(found, request, accepted)
        else:
            raise bad_request(
                "The request has no Mcp-Session-Id. Send initialize first, or name the "
                f"revision {revisions.LATEST.version} in _meta and in the headers"
            )
        session = exchange.session
        if not session.accept(message, exchange, request, request.hold):
            return exchange.acknowledgement()
        # Most handlers finish in their first turn, which spares a watch for a disconnect.
        await _next_turn()
        if (answer := exchange.whole()) is not None:
            return answer
        if not isinstance(session, HttpSession):
            return await exchange.in_time()
        self._directory.keep_busy(session, request)
        name = f"{self._runtime.bus.node}.{next(self._stream_numbers)}"
        return await exchange.in_time(session.replay, name)

    def _forgetful_session(self, request: HttpRequest) -> Session:
        session = _OneRequest(self._runtime, self._nowhere)
        session.revision = _header_revision(request.headers, self._runtime)
        session.forgetful = True
        self._runtime.sessions.add(session)
        request.cleanups.append(session.leave)
        return session

    def _open_session(self, request: HttpRequest, accepted: _http.Accepts) -> Exchange:
        session = self._directory.new(request)
        exchange = Exchange(session, request, accepted)
        exchange.headers = [(b"mcp-session-id", session.id.encode())]

        def release_if_failed() -> None:
            if exchange.error is not None or not session.stored:
                self._directory.release(session)

        request.cleanups.append(release_if_failed)
        return exchange

    async def _forward(self, session: HttpSession, message: Any) -> Any:
        """Pass on what belongs to another process, and return the rest."""
        bus, rest = self._runtime.bus, []
        for item in message if type(message) is list else [message]:
            method = item.get("method") if type(item) is dict else ""
            node, dot, _ = str(framing.id_of(item)).partition(".")
            if method is None and dot and node != bus.node:
                try:
                    await bus.ask(node, Op.DELIVER, {"session": session.id, "message": item})
                except NodeGone:
                    raise bad_request("The process that asked this question is gone", 410) from None
                continue
            if method == CANCELLED:
                request_id = framing.id_of(item.get("params"), "requestId")
                if request_id not in session.in_flight:
                    await bus.broadcast(Op.CANCEL, {"session": session.id, "id": request_id})
            rest.append(item)
        if message != [] and not rest:
            return _FORWARDED
        return rest if type(message) is list else message

    def _cancelled_elsewhere(self, message: Object) -> None:
        if (session := self._directory.live.get(message["session"])) is not None:
            session.cancel(message["id"])

    async def _answered_elsewhere(self, payload: Object) -> Object:
        if (session := self._directory.live.get(payload["session"])) is not None:
            session.accept(payload["message"], self._nowhere, Source())
        return {}

    async def get(self, request: HttpRequest) -> Answer:
        _header_revision(request.headers, self._runtime)
        return await self._streams.answer(await self._directory.find(request), request)

    async def delete(self, request: HttpRequest) -> Response:
        _header_revision(request.headers, self._runtime)
        await self._directory.delete(await self._directory.find(request))
        return Response(200)
