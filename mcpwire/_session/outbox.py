"""What waits to be written to one peer, and the loop that writes it."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from mcpwire._log import logger
from mcpwire._protocol.framing import RequestId
from mcpwire._protocol.topics import notice
from mcpwire._session.settings import Limits
from mcpwire.errors import MCPError

# Takes whole messages. An empty list asks for a keep-alive.
Write: TypeAlias = Callable[[list[bytes]], Awaitable[None]]

# Keeps a slow reader that still makes progress from looking stalled.
_BATCH_BYTES = 256 * 1024
# Unsent notices about one parent's children, past which one about the parent stands for them all.
MOST_CHILDREN = 1000


class Outbox:
    """Sending never waits. Those who can wait check `full` and then await `room()`."""

    # False where the way back carries a reply and nothing else.
    streams = True
    # True where it carries only a stream whose own heartbeats stand in for keep-alives.
    has_heartbeats = False
    # Since when it has held more than one write takes, which keeps notices waiting. Else 0.
    backlog_since = 0.0

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.closed = False
        self.batches = 0
        self.messages: deque[bytes] | list[bytes] = []
        self.feeds: dict[Feed, None] = {}
        self.waiter: asyncio.Future[None] | None = None
        self._room: asyncio.Event | None = None

    @property
    def full(self) -> bool:
        return self.size > self.limit

    def send(self, data: bytes) -> None:
        if not self.closed:
            self.messages.append(data)
            self.size += len(data)
            if self.waiter is not None:
                self.wake()

    def reply(self, data: bytes | None, error: MCPError | None = None) -> None:
        """Called once for each request; with None if it was cancelled."""
        if data is not None:
            self.send(data)

    def decline(self, error: MCPError) -> None:
        """A notification was dropped. JSON-RPC has no way to say so, but HTTP has."""

    def hang_up(self) -> None:
        """End the connection but not the request, where the client can resume it."""

    def wake(self) -> None:
        if (waiter := self.waiter) is not None:
            self.waiter = None
            if not waiter.done():
                waiter.set_result(None)

    async def room(self, limit: int | None = None) -> None:
        while self.size > (limit or self.limit) and not self.closed:
            self._room = self._room or asyncio.Event()
            await self._room.wait()

    def take(self) -> list[bytes]:
        batch = self.messages
        if self.size > _BATCH_BYTES or isinstance(batch, deque):
            batch = self._take_front()
        else:
            self.messages, self.size = [], 0
        if self._room is not None and not self.full:
            self._room.set()
            self._room = None
        if self.feeds and not self.messages:
            feeds, self.feeds = self.feeds, {}
            for feed in feeds:
                batch += feed.take(self.batches + 1)
        if batch:
            self.batches += 1
        return batch

    def _take_front(self) -> list[bytes]:
        # An empty deque is ten times an empty list, so only a backlog is kept in one.
        queue = self.messages if isinstance(self.messages, deque) else deque(self.messages)
        batch, floor = [], self.size - _BATCH_BYTES
        while queue and self.size > floor:
            batch.append(queue.popleft())
            self.size -= len(batch[-1])
        self.messages = queue or []
        self.backlog_since = (self.backlog_since or time.monotonic()) if queue else 0
        return batch

    def close(self) -> None:
        """Takes nothing more. What is queued can still be written."""
        self.closed = True
        self.wake()
        if self._room is not None:
            self._room.set()


class Feed:
    """One subscriber's topics. Notices that it has not been sent merge into one for each topic."""

    __slots__ = ("children", "outbox", "pending", "subscription", "topics")

    def __init__(self, outbox: Outbox, subscription: RequestId | None = None) -> None:
        self.outbox = outbox
        self.subscription = subscription
        # Each topic, and the batch that carried its last notice (0 for none).
        self.topics: dict[str, int] = {}
        self.pending: dict[str, None] = {}
        # By topic, the children that it has yet to be told of.
        self.children: dict[str, dict[str, None]] | None = None

    def mark(self, topic: str) -> None:
        self.pending[topic] = None
        self.outbox.feeds[self] = None
        self.outbox.wake()

    def mark_child(self, child: str, topic: str) -> None:
        self.children = self.children or {}
        children = self.children.setdefault(topic, {})
        if len(children) < MOST_CHILDREN or child in children:
            children[child] = None
        else:
            self.pending[topic] = None
        self.outbox.feeds[self] = None
        self.outbox.wake()

    def forget(self, topic: str) -> None:
        self.pending.pop(topic, None)
        if self.children:
            self.children.pop(topic, None)

    def take(self, batch: int) -> list[bytes]:
        notices = self._take_children(batch) if self.children else []
        for topic in self.pending:
            self.topics[topic] = batch
            notices.append(notice(topic, self.subscription))
        self.pending.clear()
        return notices

    def _take_children(self, batch: int) -> list[bytes]:
        parents: dict[str, list[str]] = {}
        for topic, children in (self.children or {}).items():
            self.topics[topic] = batch
            for child in children:
                parents.setdefault(child, []).append(topic)
        self.children = None
        for child in parents.keys() & self.pending:
            del self.pending[child]
            self.topics[child] = batch
        return [notice(child, self.subscription, topics) for child, topics in parents.items()]


class Pumps:
    """Those that run for one server on one event loop."""

    def __init__(self, on_stall: Callable[[], None]) -> None:
        self.running: set[Pump] = set()
        self.on_stall = on_stall


class Pump:
    """Writes an outbox to one connection, with keep-alives, and gives up on a stalled reader."""

    def __init__(self, outbox: Outbox, limits: Limits | None, among: Pumps | None = None) -> None:
        """Without `limits`, it sends no keep-alives and waits for ever."""
        self.stopped = False
        # Whether a write was cut short, so that nothing more may follow it.
        self.broken = False
        self.outbox = outbox
        # The batch that the peer has yet to take.
        self.writing: list[bytes] | None = None
        self._limits = limits
        self._among = among or Pumps(lambda: None)
        self._loop = asyncio.get_running_loop()
        self._deadline = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._keepalive_due = False
        # Whether the last check found a write that had waited since the check before.
        self._stalled = False
        # Not the loop's time, which under uvloop stands still for another thread that reads it.
        self._active_at = time.monotonic()

    @property
    def waiting_since(self) -> float:
        """While it writes: when the oldest message or notice began to wait."""
        return (self.outbox.feeds and self.outbox.backlog_since) or self._active_at

    async def run(self, write: Write) -> None:
        """Returns when the outbox is closed and empty, the peer is gone, or after `stop()`."""
        outbox, loop = self.outbox, self._loop
        self._among.running.add(self)
        self._check()
        try:
            async with self._deadline:
                while not self.stopped:
                    batch = outbox.take()
                    if batch or self._keepalive_due:
                        self.writing, self._active_at = batch, time.monotonic()
                        await write(batch)
                        self.writing, self._keepalive_due = None, False
                    elif outbox.closed:
                        self._stalled = False
                        break
                    else:
                        outbox.waiter = loop.create_future()
                        await outbox.waiter
        except OSError:
            # The deadline passed, or the peer is gone.
            self.broken = True
        finally:
            self.stopped, self.writing = True, None
            self._among.running.discard(self)
            # Counted here, as the kernel or the ASGI server may be the first to give up on it.
            if self._stalled:
                self._among.on_stall()
            if self._timer is not None:
                self._timer.cancel()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self.outbox.wake()
            if self.writing is not None:
                self._deadline.reschedule(0)

    def _check(self) -> None:
        # One timer for the connection's life costs less than one for each write.
        if (limits := self._limits) is None:
            return
        quiet, writing = time.monotonic() - self._active_at, self.writing is not None
        delay = min(limits.keepalive_interval, limits.send_timeout) / 3
        self._stalled = writing and quiet >= delay
        if writing and quiet >= limits.send_timeout:
            logger.warning("Dropped a peer that read nothing for send_timeout (%.0f s)", quiet)
            self.stop()
            return
        idle = not writing and quiet >= limits.keepalive_interval * 0.6
        if idle and not self.outbox.has_heartbeats:
            self._keepalive_due = True
            self.outbox.wake()
        self._timer = self._loop.call_later(delay, self._check)
