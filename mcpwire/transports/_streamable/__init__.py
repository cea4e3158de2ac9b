"""Streamable HTTP, in its stateless form and its session form, on one endpoint."""

import asyncio
import functools
import itertools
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
_FORWARDED = object()


def _header_revision(headers: Headers) -> revisions.Revision:
    """Refuses a revision that is not supported."""
    if (raw := headers.get(b"mcp-protocol-version")) is None:
        return revisions.ASSUMED
    version = raw.decode("latin-1").strip()
    if version not in revisions.REVISIONS:
        raise revisions.unsupported_version(version)
    return revisions.REVISIONS[version]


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
        message = await self._bodies.message(request)
        fields: Object = message if type(message) is dict else {}
        method, params = fields.get("method"), fields.get("params")
        params = params if type(params) is dict else {}
        request.message_id = framing.id_of(message) if "method" in fields else None
        if revisions.claims_stateless(params.get("_meta")) or _header_revision(headers).stateless:
            if "id" in fields and type(method) is str:
                check_standard(headers, method, params)
            return await self._stateless(message, request, accepted)
        if method == "initialize":
            return await self._initialize(message, request, accepted)
        if b"mcp-session-id" not in headers:
            raise bad_request(
                "The request has no Mcp-Session-Id. Send initialize first, or name the "
                f"revision {revisions.LATEST.version} in _meta and in the headers"
            )
        session = await self._directory.find(request)
        if self._runtime.bus.shared:
            message = await self._forward(session, message)
        return await self._in_session(session, message, Exchange(session, request, accepted))

    async def _stateless(self, message: Any, request: HttpRequest, accepted: Accepts) -> Answer:
        request.mirrored = True
        session = Session(self._runtime, self._nowhere)
        session.revision = revisions.LATEST
        exchange = Exchange(session, request, accepted)
        self._runtime.sessions.add(session)
        request.cleanups.append(functools.partial(self._end_stateless, session))
        if not session.accept(message, exchange, request):
            response = exchange.acknowledgement()
            response.then = functools.partial(session.wait_below, 1)
            return response
        # Most handlers finish in their first turn, which spares a watch for a disconnect.
        await asyncio.sleep(0)
        return exchange.whole() if exchange.is_plain else await exchange.in_time()

    def _end_stateless(self, session: Session) -> None:
        # With no session to come back to, a disconnect is a cancellation.
        if session.in_flight:
            session.close()
        self._runtime.sessions.discard(session)

    async def _initialize(self, message: Any, request: HttpRequest, accepted: Accepts) -> Answer:
        session = self._directory.new(request)
        exchange = Exchange(session, request, accepted)
        exchange.headers = [(b"mcp-session-id", session.id.encode())]

        def release_if_failed() -> None:
            if exchange.error is not None or not session.stored:
                self._directory.release(session)

        request.cleanups.append(release_if_failed)
        return await self._in_session(session, message, exchange)

    async def _in_session(self, session: HttpSession, message: Any, exchange: Exchange) -> Answer:
        if message is _FORWARDED or not session.accept(message, exchange, exchange.request):
            return exchange.acknowledgement()
        await asyncio.sleep(0)
        if exchange.is_plain:
            return exchange.whole()
        self._directory.keep_busy(session, exchange.request)
        name = f"{self._runtime.bus.node}.{next(self._stream_numbers)}"
        return await exchange.in_time(session.replay, name)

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
        _header_revision(request.headers)
        return await self._streams.answer(await self._directory.find(request), request)

    async def delete(self, request: HttpRequest) -> Response:
        _header_revision(request.headers)
        await self._directory.delete(await self._directory.find(request))
        return Response(200)
