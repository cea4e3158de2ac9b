"""A socket that sends what was written in one turn of the loop with one system call."""

import asyncio
import functools

_MOST_BYTES = 64 * 1024


class Gathering:
    """A stream's head, events and end would each cost a call, as would each WebSocket frame.

    The calls of all sockets come together, after the work, which spares the processor's caches.
    """

    __slots__ = ("_chunks", "_loop", "_size", "_transport", "_written")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._written = _written_on(self._loop)
        self._chunks: list[bytes] = []
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > _MOST_BYTES:
            # Flow control must see a backlog at once.
            self.flush()
            if not self._transport.is_closing():
                self._transport.write(data)
            return
        if not self._chunks:
            if not self._written:
                self._loop.call_soon(_flush_all, self._written)
            self._written.append(self)
        self._chunks.append(data)

    def flush(self) -> None:
        chunks, self._chunks, self._size = self._chunks, [], 0
        if chunks and not self._transport.is_closing():
            self._transport.write(b"".join(chunks))

    def close(self) -> None:
        self.flush()
        self._transport.close()


@functools.lru_cache(maxsize=1)
def _written_on(loop: asyncio.AbstractEventLoop) -> list[Gathering]:
    """The sockets that were written to in this turn of the loop. One callback flushes them all."""
    return []


def _flush_all(written: list[Gathering]) -> None:
    sockets, written[:] = written.copy(), ()
    for each in sockets:
        each.flush()
