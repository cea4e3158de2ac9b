"""The loop that writes an outbox to its connection."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from mcpwire._log import logger
from mcpwire._session.budget import UNCOUNTED
from mcpwire._session.outbox import Outbox, Reader
from mcpwire._session.settings import Limits

# Takes whole messages. An empty list asks for a keep-alive.
Write: TypeAlias = Callable[[list[bytes]], Awaitable[None]]

_DROPPED = "Dropped a peer that read nothing for send_timeout (%g s)"
# Checks are spread over so many moments, so that keep-alives do not all go out at once.
_GROUPS = 32


def _between_checks(limits: Limits) -> float:
    return min(limits.keepalive_interval, limits.send_timeout) / 3


class Pumps:
    """Those that run for one server on one event loop."""

    def __init__(self, on_stall: Callable[[], None]) -> None:
        self.running: set[Pump] = set()
        self.on_stall = on_stall
        self._due: dict[float, set[Pump]] = {}

    def check_later(self, pump: "Pump", delay: float) -> "set[Pump]":
        """Returns the group that shares its timer. One for each would be 0.7 KiB a subscriber."""
        loop, step = asyncio.get_running_loop(), delay / _GROUPS
        when = (loop.time() + delay) // step * step
        if (group := self._due.get(when)) is None:
            group = self._due[when] = set()
            loop.call_at(when, self._check, when, context=contextvars.Context())
        group.add(pump)
        return group

    def _check(self, when: float) -> None:
        for pump in list(self._due.pop(when)):
            pump.check()


class Pump:
    """Writes an outbox to one connection, with keep-alives, and gives up on a stalled reader."""

    def __init__(
        self,
        outbox: Outbox,
        limits: Limits | None,
        among: Pumps | None = None,
        reader: Reader = Outbox.reader,
    ) -> None:
        """Without `limits`, it sends no keep-alives and waits for ever."""
        self.stopped = False
        # Whether a write was cut short, so that nothing more may follow it.
        self.broken = False
        self.outbox = outbox
        # Whether there is a batch that the peer has yet to take.
        self.writing = False
        self._reader = reader
        self._limits = limits
        self._among = among or Pumps(lambda: None)
        self._loop = asyncio.get_running_loop()
        self._deadline = asyncio.timeout(None)
        self._group: set[Pump] | None = None
        self._keepalive_due = False
        # Whether the last check found a write that had made no progress since the check before.
        self._stalled = False
        self._position: object = None
        # Not the loop's time, which under uvloop stands still for another thread that reads it.
        self._active_at = self._moved_at = time.monotonic()

    @property
    def waiting_since(self) -> float:
        """While it writes: when the oldest message or notice began to wait."""
        return (self.outbox.feeds and self.outbox.backlog_since) or self._active_at

    async def run(self, write: Write) -> None:
        """Returns when the outbox is closed and empty, the peer is gone, or after `stop()`."""
        outbox, loop = self.outbox, self._loop
        outbox.reader = self._reader
        self._among.running.add(self)
        self.check()
        try:
            async with self._deadline:
                while not self.stopped:
                    batch = outbox.take()
                    if batch or self._keepalive_due:
                        self.writing, self._active_at = True, time.monotonic()
                        outbox.writing = size = sum(map(len, batch))
                        if size > UNCOUNTED:
                            outbox.recount()
                        # A transport that makes a copy to send should hold only that.
                        written, batch = write(batch), []
                        await written
                        self.writing, self._keepalive_due, outbox.writing = False, False, 0
                        if outbox.hold is not None:
                            outbox.recount()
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
            self._end()

    def _end(self) -> None:
        self.stopped, self.writing = True, False
        self.outbox.writing, self.outbox.reader = 0, Outbox.reader
        self.outbox.recount()
        self._among.running.discard(self)
        if self._group is not None:
            self._group.discard(self)
            self._group = None
        # Told here, as the kernel or the ASGI server may be the first to give up on it.
        if self._stalled and self._limits is not None:
            self._among.on_stall()
            # Its last progress was noticed up to one check late.
            if self._quiet() + _between_checks(self._limits) >= self._limits.send_timeout:
                logger.warning(_DROPPED, self._limits.send_timeout)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self.outbox.wake()
            if self.writing:
                self._deadline.reschedule(0)

    def _quiet(self) -> float:
        return time.monotonic() - max(self._active_at, self._moved_at)

    def check(self) -> None:
        """Runs at intervals, which costs less than a timer for each write."""
        if (limits := self._limits) is None:
            return
        writing, delay = self.writing, _between_checks(limits)
        if writing and (position := self._reader.progress()) != self._position:
            self._position, self._moved_at = position, time.monotonic()
        quiet = self._quiet()
        self._stalled = writing and quiet >= delay / 2
        if writing and quiet >= limits.send_timeout * self._reader.patience:
            self._reader.abort()
            self.stop()
            return
        idle = not writing and quiet >= limits.keepalive_interval * 0.6
        if idle and not self.outbox.has_heartbeats:
            self._keepalive_due = True
            self.outbox.wake()
        self._group = self._among.check_later(self, delay)
