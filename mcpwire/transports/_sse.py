"""HTTP+SSE of 2024-11-05: one stream for all that the server says, and a POST for each message."""

import secrets
from typing import Any
from urllib.parse import parse_qs, quote

from starlette.types import Receive, Send

from mcpwire._backends.memory import NodeGone
from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_request, over_limit
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import FIRST
from mcpwire._session.host import Host
from mcpwire._session.outbox import Outbox, Pump
from mcpwire._session.session import Session, Source
from mcpwire.auth import AccessToken
from mcpwire.errors import MCPError
from mcpwire.transports._body import Bodies
from mcpwire.transports._http import (
    KEEPALIVE,
    Watch,
    events,
    mount_point,
    refuse,
    require_events,
    respond,
)


def _unknown_session() -> MCPError:
    return bad_request("Unknown session: its stream has ended. Open a new one", 404)


class Sse:
    def __init__(self, host: Host, bodies: Bodies) -> None:
        self._host = host
        self._bodies = bodies
        self._streams: dict[str, tuple[Session, Source]] = {}
        host.backend.responders["sse"] = self._forwarded

    async def open(self, source: Source, receive: Receive, send: Send) -> None:
        from mcpwire.transports._sse_response import stream

        require_events(source.headers)
        host = self._host
        session = Session(host, Outbox(host.limits.max_queued_bytes))
        session.revision = FIRST
        pump = Pump(session.outbox, host.limits)
        # The prefix tells any process where a POST belongs.
        session_id = f"{host.backend.node}.{secrets.token_urlsafe(24)}"
        endpoint = f"{quote(mount_point(source.scope, '/sse'))}/messages?session_id={session_id}"

        async def produce(write: Any) -> bool:
            await write(f"event: endpoint\ndata: {endpoint}\n\n".encode())
            await pump.run(lambda batch: write(events(batch) or KEEPALIVE))
            return not pump.broken

        self._streams[session_id] = (session, source)
        host.sessions.add(session)
        try:
            with Watch(source, session.close):
                await stream(produce, source.scope, receive, send, host)
        finally:
            del self._streams[session_id]
            session.close()

    async def post(self, source: Source, receive: Receive, send: Send) -> None:
        host, query = self._host, source.scope["query_string"].decode("latin-1")
        session_id = query.removeprefix("session_id=")
        if session_id not in self._streams:
            session_id = parse_qs(query).get("session_id", [""])[0]
        if not session_id:
            raise bad_request("POST to the URL that the stream's endpoint event gave")
        node = session_id.partition(".")[0]
        body = await self._bodies.read(source.headers, receive)
        try:
            message = framing.decode(body, host.limits.max_depth)
        except MCPError as error:
            await refuse(send, error, framing.refused_id(body, error))
            return
        if node == host.backend.node:
            self._deliver(session_id, message, source)
        else:
            forwarded = {
                "session": session_id,
                "message": message,
                "headers": [[part.decode("latin-1") for part in p] for p in source.headers.items()],
                "token": source.token and _token_fields(source.token),
            }
            try:
                await host.backend.ask(node, "sse", forwarded)
            except NodeGone:
                raise _unknown_session() from None
        await respond(send, 202)

    def _deliver(self, session_id: str, message: Any, source: Source) -> None:
        session, opener = self._streams.get(session_id, (None, source))
        if session is None or session.closed or opener.caller != source.caller:
            raise _unknown_session()
        outbox = session.outbox
        if outbox.size > 2 * outbox.limit:
            raise over_limit("Too many unread replies", "max_queued_bytes", outbox.limit, 429)
        session.accept(message, outbox, source)

    async def _forwarded(self, payload: Object) -> Object:
        if payload["session"] not in self._streams:
            raise _unknown_session()
        _, opener = self._streams[payload["session"]]
        headers = [(n.encode("latin-1"), v.encode("latin-1")) for n, v in payload["headers"]]
        source = Source({**opener.scope, "method": "POST", "headers": headers}, dict(headers))
        source.token = payload["token"] and AccessToken(**payload["token"])
        self._deliver(payload["session"], payload["message"], source)
        return {}


def _token_fields(token: AccessToken) -> Object:
    fields = {name: getattr(token, name) for name in AccessToken.__dataclass_fields__}
    return {**fields, "scopes": list(token.scopes), "claims": dict(token.claims or {})}
