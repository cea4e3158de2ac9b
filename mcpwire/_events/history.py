"""An author's own table, read as a log."""

import hashlib
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from mcpwire._backends.eventlog import PAGE_BYTES, Log, Page, Record
from mcpwire._events.kinds import EventKind
from mcpwire._server.threads import as_async
from mcpwire.events import EventPage, StoredEvent

_ROWS = 200
# A cursor that is more pages than this behind `max_age` goes straight to the table's end.
_SKIPPED_PAGES = 50


class History(Log):
    longest_wait = 1

    def __init__(self, kind: EventKind, function: Callable[..., Any]) -> None:
        super().__init__(hashlib.sha256(f"history:{kind.key}".encode()).hexdigest()[:8])
        self.use(kind, function)

    def use(self, kind: EventKind, function: Callable[..., Any]) -> None:
        self._kind, self._function = kind, as_async(function)

    async def read(self, after: str | None, max_age: float | None = None) -> Page:
        position = (after or "").removeprefix(self.prefix).rpartition(".")[0]
        if after == self._cursor(position):
            for _ in range(_SKIPPED_PAGES):
                page = await self._fetch(position)
                position, rows = str(page.start), page.events
                while rows and max_age is not None and _age(rows[0]) > max_age:
                    position, rows = str(rows[0].position), rows[1:]
                if rows or not page.events:
                    # The author may have returned fewer than it could, so only none is the end.
                    return Page(self._cursor(position), self._records(position, rows), bool(rows))
        return Page(self._cursor((await self._fetch(None)).start))

    def _cursor(self, position: str | int) -> str:
        """With a checksum, so that one that was damaged is a gap and not the author's error."""
        return f"{self.prefix}{position}.{zlib.crc32(str(position).encode()):08x}"

    async def _fetch(self, after: str | None) -> EventPage:
        page = await self._function(after, _ROWS)
        if not isinstance(page, EventPage) or page.start is None:
            raise TypeError(f"history of {self._kind.key} must return an EventPage with a start")
        return page

    def _records(self, start: str, rows: Sequence[StoredEvent]) -> list[Record]:
        cursors = [self._cursor(each) for each in (start, *(row.position for row in rows))]
        if len(set(cursors)) < len(cursors):
            raise ValueError(f"history of {self._kind.key} must give each event a new position")
        bodies, size = [], 0
        for row in rows:
            bodies.append(self._kind.encode(row.event, row.event_id or row.position, row.timestamp))
            if (size := size + len(bodies[-1])) >= PAGE_BYTES:
                break
        return list(map(Record, cursors, cursors[1:], bodies))


def _age(row: StoredEvent) -> float:
    return time.time() - row.timestamp.timestamp()
