"""Keeps a subscription to events going, by push or by poll, and hands them out in order."""

import asyncio
import inspect
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self

from mcpwire import types
from mcpwire._client.callbacks import Callback
from mcpwire._client.failures import Backoff, is_transient
from mcpwire._client.link import Ear
from mcpwire._client.reading import read_result
from mcpwire._client.remote import Remote
from mcpwire._log import logger
from mcpwire._protocol import codes, events, framing
from mcpwire._protocol.framing import Object, present
from mcpwire._protocol.revisions import CAPABILITIES_KEY, LATEST
from mcpwire._session.peer import read_error
from mcpwire.errors import ConnectionClosedError, MCPError

# With this much unread, the subscription pauses, and goes on from its cursor once that is read.
_MOST_UNREAD_BYTES, _ITEM_OVERHEAD = 8 * 1024 * 1024, 1024
_REMEMBERED_IDS = 10_000
_USUAL_HEARTBEAT, _ANSWER_SECONDS = 30.0, 30.0


def may_pass(error: Exception) -> bool:
    return is_transient(error) or getattr(error, "code", None) == events.RESOURCE_EXHAUSTED


def seconds_in(message: Object, name: str, default: float) -> float:
    value = message.get(name)
    return min(value, 1e9) / 1000 if isinstance(value, int | float) and value > 0 else default


async def report_gap(name: str, on_gap: Callback | None) -> None:
    if on_gap is None:
        logger.warning("Some events of %s may have been missed", name)
    elif inspect.isawaitable(result := on_gap()):
        await result


async def send(remote: Remote, method: str, params: Object, ear: Ear | None = None) -> Object:
    extensions = {**remote.capabilities.get("extensions", {}), events.EXTENSION: {}}
    meta = {CAPABILITIES_KEY: remote.capabilities | {"extensions": extensions}}
    return await remote.request(method, present(params) | {"_meta": meta}, ear)


async def list_types(remote: Remote) -> types.ListEventsResult:
    link = await remote.link()
    if link.revision.stateless and not link.offers_events:
        # Its first type may have been declared since.
        link.introduction = await remote.request("server/discover", {})
    if not link.offers_events:
        era = "" if link.revision.stateless else f" here; they need revision {LATEST.version}"
        raise MCPError(codes.METHOD_NOT_FOUND, f"{link.where} offers no events{era}")
    return read_result(types.ListEventsResult, await remote.list_all("events/list"))


async def choose_mode(remote: Remote, name: str, wanted: tuple[str, ...]) -> str:
    offered = {each.name: each.delivery for each in (await list_types(remote)).events}
    # The server says best why a type is not listed: it may only lack a scope.
    modes = offered.get(name, wanted)
    if (mode := next((each for each in wanted if each in modes), None)) is None:
        problem = f"{name} is delivered by {' or '.join(modes)}, not by {' or '.join(wanted)}"
        raise MCPError(events.UNSUPPORTED, problem, {"feature": "deliveryMode", "value": wanted[0]})
    return mode


class _Unread(NamedTuple):
    """An event, a gap, or only a later cursor."""

    cursor: str | None
    event: types.Event | None = None
    gap: bool = False
    size: int = _ITEM_OVERHEAD


class Inbox:
    """What `Client.events` yields: the events that have come, without repeats."""

    def __init__(self, name: str, cursor: str | None, on_gap: Callback | None) -> None:
        # Safe to save once all events that were taken are handled. It moves in quiet times too.
        self.cursor = cursor
        self.on_read: Callable[[], object] = lambda: None
        self._name = name
        self._on_gap = on_gap
        self._unread: deque[_Unread] = deque()
        self._unread_bytes = 0
        self._seen: OrderedDict[str, None] = OrderedDict()
        self._after_gap = False
        self._error: Exception | None = None
        self._stirred = asyncio.Event()

    @property
    def full(self) -> bool:
        return self._unread_bytes > _MOST_UNREAD_BYTES

    def put_event(self, occurrence: Any, cursor: str | None) -> None:
        try:
            event = read_result(types.Event, occurrence)
        except MCPError as error:
            # Asking again would bring the same one.
            logger.warning("Left out an event of %s: %s", self._name, error)
            self.put_cursor(cursor, gap=True)
            return
        event.cursor = cursor
        if event.event_id in self._seen:
            self.put_cursor(cursor)
            return
        self._seen[event.event_id] = None
        if len(self._seen) > _REMEMBERED_IDS:
            self._seen.popitem(last=False)
        self._put(_Unread(cursor, event, size=_ITEM_OVERHEAD + len(framing.encode(occurrence))))

    def put_cursor(self, cursor: str | None, *, gap: bool = False) -> None:
        if self._unread and self._unread[-1].event is None:
            gap = self._take(self._unread.pop()).gap or gap
        if self._unread or gap or self._hides_gap:
            self._put(_Unread(cursor, gap=gap))
        else:
            self.cursor = cursor

    @property
    def _hides_gap(self) -> bool:
        """With no callback, the next event is the first that the caller hears of a gap."""
        return self._after_gap and self._on_gap is None

    def _put(self, item: _Unread) -> None:
        self._unread.append(item)
        self._unread_bytes += item.size
        self._stirred.set()

    def _take(self, item: _Unread) -> _Unread:
        self._unread_bytes -= item.size
        if not self._unread:
            self.on_read()
        return item

    def end(self, error: Exception) -> None:
        self._error = self._error or error
        self._stirred.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> types.Event:
        while True:
            while not self._unread:
                if self._error is not None:
                    raise self._error
                self._stirred.clear()
                await self._stirred.wait()
            cursor, event, gap, _ = self._take(self._unread.popleft())
            if event is not None:
                event.after_gap, self._after_gap, self.cursor = self._after_gap, False, cursor
                return event
            if gap:
                self._after_gap = True
                await report_gap(self._name, self._on_gap)
            if not self._hides_gap:
                self.cursor = cursor


class Subscription(Ear):
    """Fills an inbox, across reconnections."""

    is_subscription = True
    min_poll_interval = 1.0

    def __init__(
        self, remote: Remote, params: Object, modes: tuple[str, ...], inbox: Inbox
    ) -> None:
        """`params` are those of the first request."""
        self.established: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._remote = remote
        self._params = params
        self._modes = modes
        self._inbox = inbox
        self._backoff = Backoff()
        self._read = asyncio.Event()
        inbox.on_read = self._read.set
        # Of the stream that is open: what ends it, and when it will count as dead.
        self._stopped: asyncio.Future[None] | None = None
        self._silence = self._dead_at = 0.0

    async def run(self) -> None:
        try:
            await self._keep_going()
        except BaseException as error:
            closed = ConnectionClosedError("The subscription is closed")
            failure = error if isinstance(error, Exception) else closed
            self._inbox.end(failure)
            if not self.established.done():
                self.established.set_exception(failure)

    async def _keep_going(self) -> None:
        follow: Callable[[], Awaitable[None]] | None = None
        while True:
            try:
                if follow is None:
                    mode = await choose_mode(self._remote, self._params["name"], self._modes)
                    follow = self._stream if mode == "push" else self._poll
                await follow()
            except _SchemaChanged:
                follow = None
            except (MCPError, OSError) as error:
                if self._remote.closed or not (self.established.done() and may_pass(error)):
                    raise
                logger.debug("Following %s again, after: %s", self._params["name"], error)
            if self._inbox.full:
                await self._room()
            else:
                await self._backoff.wait()

    async def _room(self) -> None:
        if self._inbox.full:
            self._read.clear()
            await self._read.wait()

    def _confirmed(self, cursor: str | None, *, gap: bool) -> None:
        self._advance(cursor)
        self._inbox.put_cursor(cursor, gap=gap)
        if not self.established.done():
            self.established.set_result(None)

    def _advance(self, cursor: str | None) -> None:
        # The age bounds only the first replay. Later ones must not skip what a pause left.
        self._params = {**self._params, "cursor": cursor, "maxAgeMs": None}

    async def _poll(self) -> None:
        self._backoff.connected()
        while True:
            await self._room()
            async with asyncio.timeout(_ANSWER_SECONDS):
                result = await send(self._remote, "events/poll", self._params)
            before, after, batch = (
                self._params["cursor"],
                result.get("cursor"),
                result.get("events"),
            )
            if result.get("truncated") and after is not None:
                self._inbox.put_cursor(before, gap=True)
            for number, occurrence in enumerate(batch or (), 1):
                # A poll has one cursor, which is safe to save only after its last event.
                self._inbox.put_event(occurrence, after if number == len(batch or ()) else before)
            self._confirmed(after, gap=False)
            if not result.get("hasMore") or after == before:
                await asyncio.sleep(
                    max(self.min_poll_interval, seconds_in(result, "nextPollMs", 0))
                )

    async def _stream(self) -> None:
        loop = asyncio.get_running_loop()
        self._stopped = stopped = loop.create_future()
        self._silence, self._dead_at = 0, loop.time() + _ANSWER_SECONDS
        request = asyncio.create_task(send(self._remote, "events/stream", self._params, self))
        try:
            waits: list[asyncio.Future[Any]] = [request, stopped]
            while not (request.done() or stopped.done()):
                if (left := self._dead_at - loop.time()) <= 0:
                    await self._remote.check_link(self._silence or _ANSWER_SECONDS)
                    raise TimeoutError("The stream has gone silent")
                await asyncio.wait(waits, timeout=min(left, 1), return_when="FIRST_COMPLETED")
            (stopped if stopped.done() else request).result()
        finally:
            stopped.cancel()
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)

    def notified(self, method: str, params: Object) -> None:
        if (stopped := self._stopped) is None or stopped.done():
            return
        try:
            self._hear(method, params)
        except (MCPError, _SchemaChanged) as error:
            stopped.set_exception(error)
            return
        self._dead_at = asyncio.get_running_loop().time() + (self._silence or _ANSWER_SECONDS)
        if self._inbox.full:
            stopped.set_result(None)

    def _hear(self, method: str, params: Object) -> None:
        cursor = params.get("cursor")
        if method == events.EVENT:
            self._inbox.put_event(params, cursor)
            self._advance(cursor)
        elif method == events.HEARTBEAT:
            self._confirmed(cursor, gap=False)
        elif method == events.ACTIVE:
            # With no cursor to come back with, whatever happened between two streams is lost.
            again = self.established.done() and not self._silence and not self._params["cursor"]
            self._silence = 3 * seconds_in(params, "heartbeatMs", _USUAL_HEARTBEAT)
            self._backoff.connected()
            self._confirmed(cursor, gap=again or bool(cursor and params.get("truncated")))
        elif method == events.TERMINATED:
            error = read_error(params)
            raise _SchemaChanged if error.code == events.UNSUPPORTED else error
        elif method == events.ERROR:
            logger.warning("The stream of %s reports: %s", self._params["name"], read_error(params))


class _SchemaChanged(Exception):
    """The event type must be looked up again."""
