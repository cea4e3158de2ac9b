"""Streamable HTTP, in its stateless form and its session form, on one endpoint."""

import itertools
import types
from collections.abc import Generator
from typing import Any

from mcpwire._backends.bus import NodeGone, Op
from mcpwire._protocol import framing, revisions
from mcpwire._protocol.codes import bad_request
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import Headers, check_standard
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import Source
from mcpwire._session.outbox import Outbox
from mcpwire._session.peer import CANCELLED
from mcpwire.transports import _http
from mcpwire.transports._http import Accepts, Answer, Bodies, HttpRequest, Response
from mcpwire.transports._streamable.exchange import Exchange
from mcpwire.transports._streamable.sessions import Directory, HttpSession
from mcpwire.transports._streamable.streams import Streams

# Stands for a message that has gone, whole, to another process.
_GONE = object()


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    """What `asyncio.sleep(0)` does, without two more coroutines."""
    yield


def _header_revision(headers: Headers) -> revisions.Revision:
    """Refuses a revision that is not supported."""
    if (raw := headers.get(b"mcp-protocol-version")) is None:
        return revisions.ASSUMED
    version = raw.decode("latin-1").strip()
    if version not in revisions.REVISIONS:
        raise revisions.unsupported_version(version)
    return revisions.REVISIONS[version]


class _OneRequest(Session):
    """Stands for a stateless client during one POST."""

    revision = revisions.LATEST

    def leave(self) -> None:
        # With no session to come back to, a disconnect is a cancellation.
        if self.in_flight:
            self.close()
        self.runtime.sessions.discard(self)


class Streamable:
    def __init__(self, runtime: Runtime, bodies: Bodies) -> None:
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
        if revisions.claims_stateless(params.get("_meta")) or _header_revision(headers).stateless:
            if "id" in fields and type(method) is str:
                check_standard(headers, method, params)
            request.mirrored = True
            alone = _OneRequest(self._runtime, self._nowhere)
            self._runtime.sessions.add(alone)
            request.cleanups.append(alone.leave)
            exchange = Exchange(alone, request, accepted)
        elif method == "initialize":
            exchange = self._open_session(request, accepted)
        elif b"mcp-session-id" in headers:
            found = await self._directory.find(request)
            if (
                self._runtime.bus.shared
                and (message := await self._forward(found, message)) is _GONE
            ):
                return Response(202)
            exchange = Exchange(found, request, accepted)
        else:
            raise bad_request(
                "The request has no Mcp-Session-Id. Send initialize first, or name the "
                f"revision {revisions.LATEST.version} in _meta and in the headers"
            )
        session = exchange.session
        if not session.accept(message, exchange, request):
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

    def _open_session(self, request: HttpRequest, accepted: Accepts) -> Exchange:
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
            return _GONE
        return rest if type(message) is list else message

    def _cancelled_elsewhere(self, message: Object) -> None:
        if (session := self._directory.live.get(message["session"])) is not None:
            session.cancel(message["id"])

    async def _answered_elsewhere(self, payload: Object) -> Object:
        if (session := self._directory.live.get(payload["session"])) is not None:
            session.accept(payload["message"], self._nowhere, Source())
        return {}

    async def get(self, request: HttpRequest) -> Answer:
        _header_revision(request.headers)
        return await self._streams.answer(await self._directory.find(request), request)

    async def delete(self, request: HttpRequest) -> Response:
        _header_revision(request.headers)
        await self._directory.delete(await self._directory.find(request))
        return Response(200)
