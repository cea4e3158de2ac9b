"""The recent events of a session's POST streams, kept so that a client can resume one."""

import asyncio
import itertools
import time
from collections import deque

from mcpwire._protocol.codes import bad_request, over_limit
from mcpwire._session.outbox import Pump

RETRY_MS = 500
# What keeping an event or a stream costs beyond its bytes, roughly.
_EVENT_OVERHEAD, _STREAM_OVERHEAD = 50, 1000
_KEEP_SECONDS = 300


def event(event_id: str, data: bytes) -> bytes:
    return b"id: %b\nevent: message\ndata: %b\n\n" % (event_id.encode(), data)


def priming_event(event_id: str) -> bytes:
    return b"id: %b\nretry: %d\ndata:\n\n" % (event_id.encode(), RETRY_MS)


class StreamLog:
    def __init__(self, name: str) -> None:
        self.name = name
        self.events: deque[bytes] = deque()
        self.count = 0
        self.ended_at: float | None = None
        # The connection that now carries the stream. A resumption takes its place.
        self.pump: Pump | None = None
        self.reader = ""
        self.grown = asyncio.Event()

    def signal(self) -> None:
        self.grown.set()
        self.grown.clear()


class Replay:
    """Event ids are `node.stream.number`. The oldest events go first, and never the newest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._streams: dict[str, StreamLog] = {}

    def open(self, name: str) -> StreamLog:
        log = self._streams[name] = StreamLog(name)
        self._size += _STREAM_OVERHEAD
        return log

    def append(self, log: StreamLog, batch: list[bytes]) -> bytes:
        added = [event(f"{log.name}.{log.count + n}", data) for n, data in enumerate(batch, 1)]
        log.count += len(added)
        log.events += added
        self._size += sum(map(len, added)) + _EVENT_OVERHEAD * len(added)
        if self._size > self._limit:
            self._trim(log)
        log.signal()
        return b"".join(added)

    def end(self, log: StreamLog) -> None:
        log.ended_at, log.pump = time.monotonic(), None
        log.signal()

    def _trim(self, newest: StreamLog) -> None:
        emptied = []
        for log in self._streams.values():
            while self._size > self._limit and len(log.events) > (log is newest):
                self._size -= len(log.events.popleft()) + _EVENT_OVERHEAD
            if self._size <= self._limit:
                break
            if log.ended_at is not None and not log.events:
                emptied.append(log.name)
                self._size -= _STREAM_OVERHEAD
        for name in emptied:
            del self._streams[name]

    def forget_old(self) -> None:
        horizon = time.monotonic() - _KEEP_SECONDS
        for log in list(self._streams.values()):
            if log.ended_at is not None and log.ended_at < horizon:
                del self._streams[log.name]
                events = sum(map(len, log.events)) + _EVENT_OVERHEAD * len(log.events)
                self._size -= events + _STREAM_OVERHEAD

    async def read(
        self, name: str, after: int, reader: str, wait: float
    ) -> tuple[list[bytes], bool]:
        """The events that follow number `after`, and whether that is all for this reader.

        With no `wait`, the reader takes the stream over.
        """
        log = self._streams.get(name)
        if log is None or after > log.count:
            raise bad_request("Last-Event-ID names a stream that is unknown or forgotten", 410)
        if not wait:
            log.reader = reader
            log.signal()
            if log.pump is not None:
                log.pump.stop()
        elif after == log.count and log.ended_at is None and log.reader == reader:
            try:
                async with asyncio.timeout(wait):
                    await log.grown.wait()
            except TimeoutError:
                pass
        if log.reader != reader:
            return [], True
        skip = after - (log.count - len(log.events))
        if skip < 0:
            what = "Events after Last-Event-ID are no longer held"
            raise over_limit(what, "max_replay_bytes", self._limit, 410)
        return list(itertools.islice(log.events, skip, None)), log.ended_at is not None
