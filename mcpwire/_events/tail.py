"""Reads a log once for all the subscribers in this process, and lets those who lag catch up."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable

from mcpwire._backends.eventlog import PAGE_LENGTH, RECORD_OVERHEAD, Log, Page, Record
from mcpwire._events.kinds import EventKind, Occurrence, Selection
from mcpwire._log import logger
from mcpwire._protocol.codes import INTERNAL_ERROR
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.tally import Reading
from mcpwire.errors import MCPError

_RECENT_BYTES = 2 * 1024 * 1024
_RETRY_SECONDS = 0.5
# Other work gets a turn after this many deliveries.
_BURST = 10_000
# How often the time of an event's arrival is noted, and how many such notes are kept.
_ARRIVAL_SECONDS, _ARRIVALS = 0.25, 4096


class Tail:
    """It runs while it has a subscriber."""

    def __init__(self, runtime: Runtime, name: str, log: Log) -> None:
        self.runtime = runtime
        self.name = name
        self.log = log
        # Every subscriber that is not behind has been offered all up to here.
        self.position: str | None = None
        # Why its event type is no longer offered, if it is not.
        self.withdrawn: MCPError | None = None
        self.subscribers: set[Subscriber] = set()
        # By the fields that they filter on, and then by the values that they want.
        self._index: dict[tuple[str, ...], dict[Hashable, set[Subscriber]]] = {}
        # By the cursor before each, so that one who lags a little need not read the log.
        self._recent: OrderedDict[str, Record] = OrderedDict()
        self._recent_bytes = 0
        # When some events came, by the cursor before each. From these a subscriber knows its lag.
        self.arrivals: OrderedDict[str, float] = OrderedDict()
        self._arrival_due = 0.0
        self._moved = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, subscriber: "Subscriber") -> None:
        selection = subscriber.selection
        by_values = self._index.setdefault(selection.names, {})
        by_values.setdefault(selection.values, set()).add(subscriber)
        self.subscribers.add(subscriber)
        self._task = self._task or self.runtime.spawn(self._run())

    def remove(self, subscriber: "Subscriber") -> None:
        names, values = subscriber.selection.names, subscriber.selection.values
        self.subscribers.remove(subscriber)
        self._index[names][values].remove(subscriber)
        if not self._index[names][values]:
            del self._index[names][values]
        if not self._index[names]:
            del self._index[names]
        if not self.subscribers and self._task is not None:
            self._task.cancel()
            self._task = None
            self._restart_at(None)

    def _restart_at(self, position: str | None) -> None:
        self.position, self._recent_bytes = position, 0
        self._recent.clear()
        self.arrivals.clear()

    async def _run(self) -> None:
        failing, task = False, asyncio.current_task()
        # An author's history, or a library, may swallow a cancellation.
        while self._task is task:
            try:
                after = self.position
                page = await (self.log.read(None) if after is None else self.log.follow(after))
            except Exception as error:
                if not failing:
                    self._report(error)
                failing = True
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                failing = False
                if self._task is task:
                    await self._hand_out(page)

    def _report(self, error: Exception) -> None:
        trace = None if isinstance(error, MCPError) else error
        logger.warning("Cannot read %s; trying again: %s", self.name, error, exc_info=trace)
        for subscriber in self.subscribers:
            subscriber.interrupted(MCPError(INTERNAL_ERROR, "The events cannot be read for now"))

    async def _hand_out(self, page: Page) -> None:
        if page.start != self.position:
            for subscriber in self.subscribers:
                if subscriber.stay_or_fall_behind():
                    subscriber.miss(subscriber.cursor, page.start)
            self._restart_at(page.start)
        if page.records and (now := time.monotonic()) > self._arrival_due:
            self.arrivals[page.start], self._arrival_due = now, now + _ARRIVAL_SECONDS
            if len(self.arrivals) > _ARRIVALS:
                self.arrivals.popitem(last=False)
        offers = 0
        for record in page.records:
            occurrence = Occurrence(record)
            for names, by_values in self._index.items():
                wanting = by_values.get(occurrence.values_of(names), ())
                offers += len(wanting)
                for subscriber in wanting:
                    if subscriber.stay_or_fall_behind():
                        subscriber.take(occurrence)
            self.position = record.cursor
            self._remember(record)
            if offers > _BURST:
                offers = 0
                await asyncio.sleep(0)
        self._moved.set()
        self._moved.clear()
        if page.more:
            await asyncio.sleep(0)

    def _remember(self, record: Record) -> None:
        self._recent[record.previous] = record
        self._recent_bytes += len(record.body) + 2 * RECORD_OVERHEAD
        while self._recent and self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= (
                len(self._recent.popitem(last=False)[1].body) + 2 * RECORD_OVERHEAD
            )

    async def read(self, after: str) -> Page:
        records: list[Record] = []
        cursor = after
        while len(records) < PAGE_LENGTH and (record := self._recent.get(cursor)):
            records.append(record)
            cursor = record.cursor
        return Page(after, records, more=True) if records else await self.log.read(after)

    async def reach(self, cursor: str) -> None:
        """Waits, though not for long, until it has got as far as a subscriber who read ahead."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                while cursor != self.position and cursor not in self._recent:
                    await self._moved.wait()


class Subscriber(ABC):
    """A position in a log. It is handed new events while it has room, and else reads them later."""

    def __init__(self, tail: Tail, selection: Selection, cursor: str) -> None:
        self.tail = tail
        self.selection = selection
        self._cursor = cursor
        self._catching_up: asyncio.Task[None] | None = None
        # While it catches up: when the next event that it needs began to wait.
        self._behind_since = 0.0
        self._match_failed = False

    @abstractmethod
    def has_room(self) -> bool: ...

    @abstractmethod
    async def room(self) -> None: ...

    @abstractmethod
    def deliver(self, occurrence: Occurrence) -> None: ...

    @abstractmethod
    def gap(self, before: str, after: str) -> None:
        """Events between these cursors may have been missed."""

    def miss(self, before: str, after: str) -> None:
        self.tail.runtime.tally.dropped("event_gap")
        self.gap(before, after)

    def measure(self, reading: Reading) -> None:
        """Safe from any thread."""
        if self._catching_up is not None:
            reading.waits_since(self._behind_since)

    def interrupted(self, error: MCPError) -> None:  # noqa: B027
        """The log cannot be read. Delivery goes on when it can."""

    def replaced(self, kind: EventKind) -> None:
        """Its type has a successor that takes all the same arguments, and may match otherwise."""
        own = self.selection
        own.kind, own.match_arguments = (
            kind,
            kind.select(own.arguments, own.confined).match_arguments,
        )

    def terminate(self, error: MCPError) -> None:
        """Its type is withdrawn. A subscriber that can say so also does that."""
        self.stop()

    @property
    def cursor(self) -> str:
        """All that it wants up to here has been given to `deliver`."""
        if self._catching_up is None and self in self.tail.subscribers:
            return self.tail.position or self._cursor
        return self._cursor

    def start(self) -> None:
        self.tail.add(self)
        if self._cursor != self.tail.position:
            self._fall_behind()

    def _fall_behind(self) -> None:
        self._behind_since = time.monotonic()
        self._catching_up = self.tail.runtime.spawn(self._catch_up())

    def stop(self) -> None:
        if self in self.tail.subscribers:
            self._cursor = self.cursor
            self.tail.remove(self)
        if self._catching_up is not None:
            self._catching_up.cancel()

    def stay_or_fall_behind(self) -> bool:
        """True if it can take what is next. If it has no room, it starts to catch up by itself."""
        if self._catching_up is None and not self.has_room():
            self._cursor = self.cursor
            self._fall_behind()
        return self._catching_up is None

    def take(self, occurrence: Occurrence) -> None:
        try:
            refined = self.selection.refine(occurrence)
        except Exception:
            if not self._match_failed:
                logger.exception("match of %s failed; its subscriber is told a gap", self.tail.name)
            self._match_failed = True
            self.miss(occurrence.record.previous, occurrence.record.cursor)
        else:
            if refined is not None:
                self.deliver(refined)

    async def _catch_up(self) -> None:
        tail, failing = self.tail, False
        while self._cursor != tail.position and self in tail.subscribers:
            await self.room()
            try:
                more = await self._take_page(await tail.read(self._cursor))
            except Exception as error:
                if not (failing or isinstance(error, MCPError)):
                    logger.exception("Cannot read %s; trying again", tail.name)
                failing = True
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await (asyncio.sleep(0) if more else tail.reach(self._cursor))
        self._catching_up = None

    async def _take_page(self, page: Page) -> bool:
        if self not in self.tail.subscribers:
            return True
        if page.start != self._cursor:
            self.miss(self._cursor, page.start)
            self._cursor = page.start
        for record in page.records:
            if self.selection.includes(occurrence := Occurrence(record)):
                await self.room()
                self.take(occurrence)
            self._cursor = record.cursor
            self._behind_since = max(self._behind_since, self.tail.arrivals.get(record.cursor, 0))
        return page.more
