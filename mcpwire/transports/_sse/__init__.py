"""HTTP+SSE of 2024-11-05: one stream for all that the server says, and a POST for each message."""

import copy
import secrets
from typing import Any
from urllib.parse import parse_qs, quote

from mcpwire._backends.bus import NodeGone, Op
from mcpwire._protocol.codes import bad_request, over_limit
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import FIRST
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session, SessionAdmission
from mcpwire._runtime.source import Caller, Source
from mcpwire._session import budget
from mcpwire._session.pump import Pump
from mcpwire.auth import AccessToken, LooseToken
from mcpwire.errors import MCPError
from mcpwire.transports import _http
from mcpwire.transports._http import Bodies, HttpRequest, Response, Stream, WriteEvents

_ACCEPTED = Response(202)


def _unknown_session() -> MCPError:
    return bad_request("Unknown session: its stream has ended. Open a new one", 404)


class Sse:
    def __init__(self, runtime: Runtime, bodies: Bodies) -> None:
        self._runtime = runtime
        self._bodies = bodies
        self._streams: dict[str, SessionAdmission] = {}
        runtime.bus.responders[Op.SSE] = self._forwarded

    async def open(self, request: HttpRequest) -> Stream:
        _http.require_events(request)
        runtime = self._runtime
        session = Session(runtime)
        session.revision, session.transport = FIRST, "sse"
        pump = Pump(session.outbox, runtime.limits, runtime.pumps, request)
        # The prefix tells any process where a POST belongs.
        session.id = session_id = f"{runtime.bus.node}.{secrets.token_urlsafe(24)}"
        endpoint = f"{quote(request.mount_point())}/messages?session_id={session_id}"
        if request.query:
            # As on the other transports, each call comes with the query that the client gave.
            endpoint += "&" + quote(request.query, safe="%&=+/:@,;?!$'()*")

        async def produce(write: WriteEvents) -> bool:
            await write(f"event: endpoint\ndata: {endpoint}\n\n".encode())
            await pump.run(lambda batch: write(_http.events(batch)))
            return not pump.broken

        self._streams[session_id] = admission = SessionAdmission(session, request)
        runtime.sessions.add(session)
        session.source = request
        runtime.rechecks.hold(admission)
        request.cleanups += (session.outbox.discard, session.close)
        request.cleanups.append(lambda: self._streams.pop(session_id))
        request.cleanups.append(lambda: runtime.rechecks.release(admission))
        _http.at_expiry(request, session.expire)
        return Stream(produce, stop=pump.stop)

    async def post(self, request: HttpRequest) -> Response:
        runtime, query = self._runtime, request.query.decode("latin-1")
        session_id = query.removeprefix("session_id=")
        if session_id not in self._streams:
            session_id = parse_qs(query).get("session_id", [""])[0]
        if not session_id:
            raise bad_request("POST to the URL that the stream's endpoint event gave")
        node = session_id.partition(".")[0]
        message = await self._bodies.read(request)
        if node == runtime.bus.node:
            self._deliver(session_id, message, request)
        else:
            headers = [[part.decode("latin-1") for part in p] for p in request.headers.items()]
            forwarded = {
                "session": session_id,
                "message": message,
                "headers": headers,
                "token": request.token and _token_fields(request.token),
                "user": _user_fields(request.caller) if request.caller.by_app else None,
            }
            try:
                await runtime.bus.ask(node, Op.SSE, forwarded)
            except NodeGone:
                raise _unknown_session() from None
            except MCPError as error:
                # It may have reached the other process, so it is no refusal at the door.
                runtime.tally.answered_with(error)
                return _http.refusal(error, request.message)
        return _ACCEPTED

    def _deliver(self, session_id: str, message: Any, source: Source) -> None:
        if (admission := self._streams.get(session_id)) is None:
            raise _unknown_session()
        session, opener = admission.session, admission.source
        mine = opener.caller is source.caller or source.caller.may_use(opener.caller.identity)
        if session.closed or not mine:
            raise _unknown_session()
        if source.caller.by_app:
            # The first to sign in on an anonymous stream has it from then on.
            opener.caller = source.caller
        if source.token is not None and source.token != opener.token:
            admission.source = session.source = _with_credentials_of(source, opener)
        outbox = session.outbox
        if outbox.size > 2 * outbox.limit:
            raise over_limit("Too many unread replies", "max_queued_bytes", outbox.limit, 429)
        if outbox.overflowing:
            raise budget.spent(outbox.budget)
        session.accept(message, outbox, source, source.hold)

    async def _forwarded(self, payload: Object) -> Object:
        if payload["session"] not in self._streams:
            raise _unknown_session()
        opener = self._streams[payload["session"]].source
        headers = [(n.encode("latin-1"), v.encode("latin-1")) for n, v in payload["headers"]]
        source = Source()
        source.headers = dict(headers)
        source.scope = {**(opener.scope or {}), "method": "POST", "headers": headers}
        if payload["token"]:
            source.identify(LooseToken.or_plain(**payload["token"]))
        if user := payload.get("user"):
            source.caller = Caller(**user, signed_in=True, by_app=True)
        self._deliver(payload["session"], payload["message"], source)
        return {}


def _with_credentials_of(post: Source, opener: Source) -> Source:
    """A stream cannot be opened again with a newer token, so it is checked with its last POST's."""
    source = copy.copy(opener)
    source.token, source.caller, source.headers = post.token, post.caller, post.headers
    source.scope = {**(opener.scope or {}), "headers": [*post.headers.items()]}
    return source


def _user_fields(caller: Caller) -> Object:
    return {"subject": caller.subject, "client_id": caller.client_id, "scopes": [*caller.scopes]}


def _token_fields(token: AccessToken) -> Object:
    fields = {name: getattr(token, name) for name in AccessToken.__dataclass_fields__}
    if type(token) is LooseToken:
        fields["client_id"] = ""
    return {**fields, "scopes": list(token.scopes), "claims": dict(token.claims or {})}
