"""A session's GET: its standing stream for change notices, or the resumption of a POST's."""

import asyncio
import re
import secrets

from starlette.types import Receive, Send

from mcpwire._backends.memory import NodeGone
from mcpwire._protocol.codes import INVALID_REQUEST, Refusal, bad_request, quoted, shutting_down
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import is_uri
from mcpwire._session.host import Host
from mcpwire._session.outbox import Pump
from mcpwire._session.session import Source
from mcpwire.errors import MCPError
from mcpwire.transports._http import EventStream, Watch, events, require_events, respond
from mcpwire.transports._replay import event, priming_event
from mcpwire.transports._sessions import STREAMED, Directory, HttpSession

_EVENT_ID = re.compile(r"([0-9a-f]{12})\.([0-9]{1,18})\.([0-9]{1,18})")
_STANDING = "0"
# How long one read of a resumed stream waits, so that a process that dies is soon noticed.
_POLL_SECONDS = 1.0


class Streams:
    def __init__(self, host: Host, directory: Directory) -> None:
        self._host = host
        self._directory = directory
        host.backend.responders["read"] = self._read_here

    async def serve(
        self, session: HttpSession, source: Source, receive: Receive, send: Send
    ) -> None:
        require_events(source.headers)
        node, stream, number = "", _STANDING, "0"
        if last_id := source.headers.get(b"last-event-id", b"").decode("latin-1"):
            if not (match := _EVENT_ID.fullmatch(last_id)):
                raise bad_request(f"Last-Event-ID {quoted(last_id)} is not from this server")
            node, stream, number = match.groups()
        with self._directory.streaming(session):
            if stream == _STANDING:
                seen = int(number) if node == self._host.backend.node else 0
                await self._standing(session, seen, source, receive, send)
            else:
                query = {"session": session.id, "stream": f"{node}.{stream}", "after": int(number)}
                await self._resume(node, query, source, receive, send)

    async def _standing(
        self, session: HttpSession, seen: int, source: Source, receive: Receive, send: Send
    ) -> None:
        host, outbox, feed = self._host, session.outbox, session.feed
        # A session follows the lists from its start, unless the server pushes nothing at all.
        if not feed.topics:
            allow = [(b"allow", b"POST, DELETE")]
            raise Refusal(405, INVALID_REQUEST, "This server pushes nothing", headers=allow)
        if host.closing:
            raise shutting_down()
        reopened = session.streamed
        await session.update({STREAMED: "1"})
        if host.backend.shared:
            session.apply(await host.backend.load(session.id) or {})
        # A client that comes back may leave a connection that only looks alive.
        if session.pump is not None:
            session.pump.stop()
        session.pump = pump = Pump(outbox, host.limits)
        session.follow(wanted=True)
        # Notices merge, so in place of a log, whatever may have gone unheard is announced again.
        for topic, batch in feed.topics.items():
            if batch > seen if session.saw_everything else reopened or is_uri(topic):
                feed.mark(topic)
        stream, name = EventStream(send), f"{host.backend.node}.{_STANDING}"

        async def write(batch: list[bytes]) -> None:
            # Only a batch's last event has an id, so an id shows that all of it arrived.
            last = event(f"{name}.{outbox.batches}", batch.pop()) if batch else b""
            await stream.write(events(batch) + last)

        try:
            with Watch(source, pump.stop, receive):
                await stream.start()
                primed = session.revision.primed_streams
                await stream.write(priming_event(f"{name}.{seen}") if primed else b"")
                await pump.run(write)
        finally:
            if session.pump is pump:
                session.pump = None
                session.follow(wanted=False)
        if not pump.broken:
            await stream.end(host.limits.send_timeout)

    async def _resume(
        self, node: str, query: Object, source: Source, receive: Receive, send: Send
    ) -> None:
        limits = self._host.limits
        query |= {"reader": secrets.token_hex(8), "wait": 0}
        page = await self._read(node, query)
        if page["ended"] and not page["events"]:
            # The status with which SSE says that there is no more to come back for.
            await respond(send, 204)
            return
        stream, left = EventStream(send), asyncio.Event()
        await stream.start()
        with Watch(source, left.set, receive):
            while not left.is_set():
                async with asyncio.timeout(limits.send_timeout):
                    await stream.write("".join(page["events"]).encode())
                if page["ended"]:
                    break
                query |= {"after": query["after"] + len(page["events"]), "wait": _POLL_SECONDS}
                try:
                    page = await self._read(node, query)
                except MCPError:
                    # The client's next attempt gets this error as a response of its own.
                    break
        await stream.end(limits.send_timeout)

    async def _read(self, node: str, query: Object) -> Object:
        backend = self._host.backend
        if node == backend.node:
            return await self._read_here(query)
        try:
            return await backend.ask(node, "read", query)
        except NodeGone:
            raise bad_request("The process that ran this stream is gone", 410) from None

    async def _read_here(self, query: Object) -> Object:
        if (session := self._directory.live.get(query["session"])) is None:
            raise bad_request("Last-Event-ID names a stream that is unknown or forgotten", 410)
        found, ended = await session.replay.read(
            query["stream"], query["after"], query["reader"], query["wait"]
        )
        return {"events": [each.decode() for each in found], "ended": ended}
