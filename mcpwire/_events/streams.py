"""`events/stream`: a subscriber whose events go out as notifications of its request."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from mcpwire._events.kinds import EventKind, Occurrence, Selection
from mcpwire._events.requests import cursor_in, max_age_in, number_in, staying_open, tag_of
from mcpwire._events.tail import Subscriber, Tail
from mcpwire._protocol import events, framing
from mcpwire._protocol.codes import Refusal
from mcpwire._protocol.framing import Object
from mcpwire._runtime.rechecks import verify_again
from mcpwire._runtime.tally import Reading
from mcpwire._server.request import Request
from mcpwire.errors import MCPError

# Checks the request's caller and arguments against its type as that is now.
Admit: TypeAlias = Callable[[], Awaitable[tuple[Selection, Tail]]]

_EVENT_HEAD = b'{"jsonrpc":"2.0","method":"%b","params":' % events.EVENT.encode()
# Unread bytes past which a stream falls behind, and more for each that shares its connection.
_WINDOW, _WINDOW_PER_STREAM = 64 * 1024, 1024
_FASTEST_HEARTBEAT_MS, _SLOWEST_HEARTBEAT_MS = 250, 60_000


class Stream(Subscriber):
    def __init__(
        self,
        tail: Tail,
        selection: Selection,
        cursor: str,
        request: Request,
        ending: "asyncio.Future[None]",
    ) -> None:
        super().__init__(tail, selection, cursor)
        self._outbox, self._session = request.channel.outbox, request.channel.session
        self._loop = request.runtime.loop
        self._ending = ending
        self._replaced: asyncio.Future[None] = self._loop.create_future()
        self._tag = tag_of(request)
        self._event_end = b",%b}" % framing.encode(self._tag)[1:]
        wanted = number_in(request, "heartbeatMs")
        wanted = request.runtime.limits.keepalive_interval * 1000 if wanted is None else wanted
        self._heartbeat_ms = int(max(_FASTEST_HEARTBEAT_MS, min(wanted, _SLOWEST_HEARTBEAT_MS)))
        self._sent_at = self._loop.time()
        self._timer = self._loop.call_later(self._heartbeat_ms / 1000, self._beat)

    @property
    def _window(self) -> int:
        window = _WINDOW + _WINDOW_PER_STREAM * self._session.listens
        # Past the outbox's own limit, the connection's other requests would be refused.
        return min(window, self._outbox.limit // 2 + 1)

    def has_room(self) -> bool:
        return not self._outbox.size or self._outbox.size <= self._window

    async def room(self) -> None:
        await self._outbox.room(self._window)

    def measure(self, reading: Reading) -> None:
        super().measure(reading)
        reading.subscribed.add(self._outbox)

    def deliver(self, occurrence: Occurrence) -> None:
        self._outbox.send(b"".join((_EVENT_HEAD, occurrence.unclosed, self._event_end)))
        self._sent_at = self._loop.time()

    def _send(self, method: str, params: Object) -> None:
        self._outbox.send(framing.notification(method, params | self._tag))
        self._sent_at = self._loop.time()

    def confirm(self, cursor: str, *, truncated: bool) -> None:
        state = {"cursor": cursor, "truncated": truncated, "heartbeatMs": self._heartbeat_ms}
        self._send(events.ACTIVE, state)

    def gap(self, before: str, after: str) -> None:
        self.confirm(after, truncated=True)

    def interrupted(self, error: MCPError) -> None:
        if self.has_room():
            self._send(events.ERROR, {"error": framing.error_object(error)})

    def _beat(self) -> None:
        interval = self._heartbeat_ms / 1000
        # A timer may fire a moment early.
        if (left := self._sent_at + interval - self._loop.time()) < 0.01:
            left = interval
            if self.has_room():
                self._send(events.HEARTBEAT, {"cursor": self.cursor})
        self._timer = self._loop.call_later(left, self._beat)

    def replaced(self, kind: EventKind) -> None:
        super().replaced(kind)
        if not self._replaced.done():
            self._replaced.set_result(None)

    async def lasts_until_recheck(self) -> bool:
        interval, waits = self.tail.runtime.limits.recheck_interval, [self._ending, self._replaced]
        await asyncio.wait(waits, timeout=interval, return_when=asyncio.FIRST_COMPLETED)
        self._replaced = self._loop.create_future()
        return not self._ending.done()

    def terminate(self, error: MCPError) -> None:
        if self in self.tail.subscribers:
            self._send(events.TERMINATED, {"error": framing.error_object(error)})
            self.stop()

    def shut_out(self, why: MCPError) -> None:
        self.terminate(events.forbidden(why))

    def stop(self) -> None:
        super().stop()
        self._timer.cancel()
        if not self._ending.done():
            self._ending.set_result(None)


async def stream(request: Request, admit: Admit) -> Object:
    with staying_open(request) as ending:
        selection, tail = await admit()
        after = cursor_in(request)
        start = (await tail.log.read(after, max_age_in(request))).start
        subscriber = Stream(tail, selection, start, request, ending)
        # A cancellation silences the stream at once, a turn before this task hears of it.
        request.channel.call.on_finish = subscriber.stop
        subscriber.confirm(start, truncated=after not in (None, start))
        subscriber.start()
        request.runtime.terminators[request.channel.call] = subscriber.shut_out
        try:
            if tail.withdrawn is not None:
                subscriber.terminate(tail.withdrawn)
            while await subscriber.lasts_until_recheck():
                await _recheck(subscriber, request, admit)
        finally:
            subscriber.stop()
            request.channel.call.on_finish = None
            del request.runtime.terminators[request.channel.call]
    return tag_of(request)


async def _recheck(subscriber: Stream, request: Request, admit: Admit) -> None:
    try:
        await _verify_again(request)
        new, old = (await admit())[0], subscriber.selection
    except MCPError as error:
        if error.code not in (events.FORBIDDEN, events.NOT_FOUND, events.UNSUPPORTED):
            raise
        subscriber.terminate(error)
        return
    if (new.names, new.values) != (old.names, old.values):
        # It is confined to other events now. The client comes back for those.
        subscriber.stop()


async def _verify_again(request: Request) -> None:
    source = request.channel.call.source
    try:
        await verify_again(source, request.runtime.settings)
    except Refusal as refusal:
        raise events.forbidden(refusal) from None
    request.source, request.caller, request.memory = source, source.caller, None
