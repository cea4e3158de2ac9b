"""A session's GET: its standing stream for change notices, or the resumption of a POST's."""

import asyncio
import re
import secrets
import time

from mcpwire._backends.bus import NodeGone, Op
from mcpwire._protocol.codes import INVALID_REQUEST, Refusal, bad_request, quoted, shutting_down
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import is_uri
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import SessionAdmission
from mcpwire._session.pump import Pump
from mcpwire.errors import MCPError
from mcpwire.transports import _http
from mcpwire.transports._http import Answer, HttpRequest, Response, Stream, WriteEvents
from mcpwire.transports._streamable.replay import RETRY, event, priming_event
from mcpwire.transports._streamable.sessions import STREAMED, Directory, HttpSession

_EVENT_ID = re.compile(r"([0-9a-f]{12})\.([0-9]{1,18})\.([0-9]{1,18})")
_STANDING = "0"
# How long one read of a resumed stream waits, so that a process that dies is soon noticed.
_POLL_SECONDS = 1.0


class _StreamAdmission(SessionAdmission):
    """The session outlives its stream."""

    reopens = True
    pump: Pump

    def end(self, why: Refusal) -> None:
        self.pump.stop()


class Streams:
    def __init__(self, runtime: Runtime, directory: Directory) -> None:
        self._runtime = runtime
        self._directory = directory
        runtime.bus.responders[Op.READ] = self._read_here

    async def answer(self, session: HttpSession, request: HttpRequest) -> Answer:
        _http.require_events(request)
        await request.enter_task()
        node, stream, number = "", _STANDING, "0"
        if last_id := request.headers.get(b"last-event-id", b"").decode("latin-1"):
            if not (match := _EVENT_ID.fullmatch(last_id)):
                raise bad_request(f"Last-Event-ID {quoted(last_id)} is not from this server")
            node, stream, number = match.groups()
        self._directory.keep_busy(session, request)
        if stream == _STANDING:
            seen = int(number) if node == self._runtime.bus.node else 0
            return await self._standing(session, seen, request)
        query = {"session": session.id, "stream": f"{node}.{stream}", "after": int(number)}
        return await self._resume(node, query, request)

    async def _standing(self, session: HttpSession, seen: int, request: HttpRequest) -> Stream:
        runtime, outbox, feed = self._runtime, session.outbox, session.feed
        # A session follows the lists from its start, unless the server pushes nothing at all.
        if not feed.topics:
            allow = [(b"allow", b"POST, DELETE")]
            raise Refusal(405, INVALID_REQUEST, "This server pushes nothing", headers=allow)
        if runtime.closing:
            raise shutting_down()
        reopened = session.streamed
        await session.update({STREAMED: "1"})
        if runtime.bus.shared:
            session.apply(await runtime.session_store.load(session.id) or {})
        admission = _StreamAdmission(session, request)
        # Its token may have fewer scopes than the one that subscribed.
        await runtime.rechecks.check_before_opening(admission)
        if session.refusal is not None:
            raise session.refusal()
        # A client that comes back may leave a connection that only looks alive.
        if session.pump is not None:
            session.pump.stop()
        session.pump = admission.pump = pump = Pump(outbox, runtime.limits, runtime.pumps, request)
        runtime.rechecks.hold(admission)
        session.source = request
        session.follow(wanted=True)
        # Notices merge, so in place of a log, whatever may have gone unheard is announced again.
        for topic, batch in feed.topics.items():
            if batch > seen if session.saw_everything else reopened or is_uri(topic):
                feed.mark(topic)
        name = f"{runtime.bus.node}.{_STANDING}"

        def with_id(batch: list[bytes]) -> bytes:
            # Only a batch's last event has an id, so an id shows that all of it arrived.
            last = event(f"{name}.{outbox.batches}", batch[-1]) if batch else b""
            return _http.events(batch[:-1]) + last

        def opening() -> bytes:
            # An earlier copy of the session may have used the low numbers.
            lowest = 0 if session.saw_everything else time.time_ns() // 1000
            outbox.batches = max(outbox.batches + 1, lowest)
            if not session.revision.primed_streams:
                return b""
            # An id would say that the notices which come next have arrived.
            return RETRY if outbox.feeds else priming_event(f"{name}.{outbox.batches}")

        async def produce(write: WriteEvents) -> bool:
            await write(opening())
            await pump.run(lambda batch: write(with_id(batch)))
            return not pump.broken

        def finish() -> None:
            runtime.rechecks.release(admission)
            if session.pump is pump:
                session.pump = session.source = None
                session.follow(wanted=False)

        request.cleanups.append(finish)
        request.at_hangup(pump.stop)
        _http.at_expiry(request, pump.stop)
        return Stream(produce)

    async def _resume(self, node: str, query: Object, request: HttpRequest) -> Answer:
        query |= {"reader": secrets.token_hex(8), "wait": 0}
        first = await self._read(node, query)
        if first["ended"] and not first["events"]:
            # The status with which SSE says that there is no more to come back for.
            return Response(204)

        async def produce(write: WriteEvents) -> bool:
            page, left = first, asyncio.Event()
            request.at_hangup(left.set)
            while not left.is_set():
                if not await _http.deliver(
                    "".join(page["events"]).encode(), write, request, self._runtime
                ):
                    return False
                if page["ended"]:
                    break
                query.update(after=query["after"] + len(page["events"]), wait=_POLL_SECONDS)
                try:
                    page = await self._read(node, query)
                except MCPError:
                    # The client's next attempt gets this error as a response of its own.
                    break
            return True

        return Stream(produce)

    async def _read(self, node: str, query: Object) -> Object:
        bus = self._runtime.bus
        if node == bus.node:
            return await self._read_here(query)
        try:
            return await bus.ask(node, Op.READ, query)
        except NodeGone:
            raise bad_request("The process that ran this stream is gone", 410) from None

    async def _read_here(self, query: Object) -> Object:
        if (session := self._directory.live.get(query["session"])) is None:
            raise bad_request("Last-Event-ID names a stream that is unknown or forgotten", 410)
        found, ended = await session.replay.read(
            query["stream"], query["after"], query["reader"], query["wait"]
        )
        return {"events": [each.decode() for each in found], "ended": ended}
