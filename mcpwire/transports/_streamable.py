"""Streamable HTTP, in its stateless form and its session form, on one endpoint."""

import asyncio
import itertools
from typing import Any

from starlette.types import Receive, Send

from mcpwire._backends.memory import NodeGone
from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_request
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import Headers, check_standard
from mcpwire._protocol.revisions import (
    ASSUMED,
    LATEST,
    REVISIONS,
    Revision,
    claims_stateless,
    unsupported_version,
)
from mcpwire._session.host import Host
from mcpwire._session.outbox import Outbox
from mcpwire._session.peer import CANCELLED
from mcpwire._session.session import Session, Source
from mcpwire.errors import MCPError
from mcpwire.transports._body import Bodies
from mcpwire.transports._exchange import Exchange
from mcpwire.transports._http import Accepts, accepts, refuse, respond
from mcpwire.transports._sessions import Directory, HttpSession
from mcpwire.transports._streams import Streams

# Stands for a message that has gone, whole, to another process.
_FORWARDED = object()


def _header_revision(headers: Headers) -> Revision:
    """Refuses a revision that is not supported."""
    if (raw := headers.get(b"mcp-protocol-version")) is None:
        return ASSUMED
    version = raw.decode("latin-1").strip()
    if version not in REVISIONS:
        raise unsupported_version(version)
    return REVISIONS[version]


class Streamable:
    def __init__(self, host: Host, bodies: Bodies) -> None:
        self._host = host
        self._bodies = bodies
        self._directory = Directory(host)
        self._streams = Streams(host, self._directory)
        self._stream_numbers = itertools.count(1)
        # A stateless client cannot be told anything outside of its requests.
        self._nowhere = Outbox(0)
        self._nowhere.close()
        host.backend.listeners["cancel"] = self._cancelled_elsewhere
        host.backend.responders["deliver"] = self._answered_elsewhere

    async def post(self, source: Source, receive: Receive, send: Send) -> None:
        headers, limits = source.headers, self._host.limits
        accepted = accepts(headers.get(b"accept"))
        if not (accepted.json or accepted.events):
            raise bad_request("Accept must allow application/json or text/event-stream", 406)
        body = await self._bodies.read(headers, receive)
        try:
            message = framing.decode(body, limits.max_depth)
        except MCPError as error:
            return await refuse(send, error, framing.refused_id(body, error))
        fields: Object = message if type(message) is dict else {}
        params = fields.get("params")
        params = params if type(params) is dict else {}
        try:
            if claims_stateless(params.get("_meta")) or _header_revision(headers).stateless:
                if "id" in fields and type(method := fields.get("method")) is str:
                    check_standard(headers, method, params)
                await self._stateless(message, source, accepted, receive, send)
            elif fields.get("method") == "initialize":
                await self._initialize(message, source, accepted, receive, send)
            elif b"mcp-session-id" in headers:
                session = await self._directory.find(source)
                if self._host.backend.shared:
                    message = await self._forward(session, message)
                exchange = Exchange(session, source, accepted)
                await self._in_session(session, message, exchange, source, receive, send)
            else:
                raise bad_request(
                    "The request has no Mcp-Session-Id. Send initialize first, or name the "
                    f"revision {LATEST.version} in _meta and in the headers"
                )
        except MCPError as error:
            await refuse(send, error, framing.id_of(message) if "method" in fields else None)

    async def _stateless(
        self, message: Any, source: Source, accepted: Accepts, receive: Receive, send: Send
    ) -> None:
        source.mirrored = True
        session = Session(self._host, self._nowhere)
        session.revision = LATEST
        exchange = Exchange(session, source, accepted)
        self._host.sessions.add(session)
        try:
            if not session.accept(message, exchange, source):
                await exchange.acknowledge(send)
                await session.wait_below(1)
                return
            # Most handlers finish in their first turn, which spares a watch for a disconnect.
            await asyncio.sleep(0)
            if exchange.is_plain:
                await exchange.respond_whole(send)
            else:
                await exchange.respond_in_time(receive, send)
        finally:
            # With no session to come back to, a disconnect is a cancellation.
            if session.in_flight:
                session.close()
            self._host.sessions.discard(session)

    async def _initialize(
        self, message: Any, source: Source, accepted: Accepts, receive: Receive, send: Send
    ) -> None:
        session = self._directory.new(source)
        exchange = Exchange(session, source, accepted)
        exchange.headers = [(b"mcp-session-id", session.id.encode())]
        try:
            await self._in_session(session, message, exchange, source, receive, send)
        finally:
            if exchange.error is not None or not session.stored:
                self._directory.release(session)

    async def _in_session(
        self,
        session: HttpSession,
        message: Any,
        exchange: Exchange,
        source: Source,
        receive: Receive,
        send: Send,
    ) -> None:
        if message is _FORWARDED or not session.accept(message, exchange, source):
            await exchange.acknowledge(send)
            return
        await asyncio.sleep(0)
        if exchange.is_plain:
            await exchange.respond_whole(send)
            return
        name = f"{self._host.backend.node}.{next(self._stream_numbers)}"
        with self._directory.streaming(session):
            await exchange.respond_in_time(receive, send, session.replay, name)

    async def _forward(self, session: HttpSession, message: Any) -> Any:
        """Pass on what belongs to another process, and return the rest."""
        backend, rest = self._host.backend, []
        for item in message if type(message) is list else [message]:
            method = item.get("method") if type(item) is dict else ""
            node, dot, _ = str(framing.id_of(item)).partition(".")
            if method is None and dot and node != backend.node:
                try:
                    await backend.ask(node, "deliver", {"session": session.id, "message": item})
                except NodeGone:
                    raise bad_request("The process that asked this question is gone", 410) from None
                continue
            if method == CANCELLED:
                request_id = framing.id_of(item.get("params"), "requestId")
                if request_id not in session.in_flight:
                    await backend.broadcast("cancel", {"session": session.id, "id": request_id})
            rest.append(item)
        if message != [] and not rest:
            return _FORWARDED
        return rest if type(message) is list else message

    def _cancelled_elsewhere(self, message: Object) -> None:
        if (session := self._directory.live.get(message["session"])) is not None:
            session.cancel(message["id"])

    async def _answered_elsewhere(self, payload: Object) -> Object:
        if (session := self._directory.live.get(payload["session"])) is not None:
            session.accept(payload["message"], self._nowhere)
        return {}

    async def get(self, source: Source, receive: Receive, send: Send) -> None:
        _header_revision(source.headers)
        await self._streams.serve(await self._directory.find(source), source, receive, send)

    async def delete(self, source: Source, send: Send) -> None:
        _header_revision(source.headers)
        await self._directory.delete(await self._directory.find(source))
        await respond(send, 200)
