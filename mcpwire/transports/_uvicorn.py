"""uvicorn, changed where it does not suit long-lived streams and many short calls."""

import asyncio
import contextlib
import functools
import operator
import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mcpwire._session.host import Service
from mcpwire.transports._collector import calm_collector
from mcpwire.transports._pipes import exit_if_stuck, leave_stuck_threads
from mcpwire.transports._signals import abort_stalled

# Sweeps are ten seconds apart. An idle connection outlasts a proxy's own limit, so that the proxy
# never reuses it just as this side closes it.
_TICKS_IN_SWEEP, _IDLE_SWEEPS = 100, 8
_GATHER_BYTES = 64 * 1024


class _Gathering:
    """A socket that sends what was written in one turn of the loop with one system call.

    uvicorn makes a call for a response's head, another for its body, and one for each WebSocket
    frame. Those are a quarter of a quick call's cost.
    """

    __slots__ = ("_chunks", "_size", "_transport", "_turn")

    def __init__(self, transport: asyncio.Transport, turn: "_Turn") -> None:
        self._transport = transport
        self._turn = turn
        self._chunks: list[bytes] = []
        self._size = 0

    def write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > _GATHER_BYTES:
            # Flow control must see a backlog at once.
            self.flush()
            self._transport.write(data)
            return
        if not self._chunks:
            self._turn.add(self)
        self._chunks.append(data)

    def flush(self) -> None:
        chunks, self._chunks, self._size = self._chunks, [], 0
        if chunks and not self._transport.is_closing():
            self._transport.write(b"".join(chunks))

    def close(self) -> None:
        self.flush()
        self._transport.close()


# The rest is the real socket's. `__getattr__` would slow down the class's own attributes too.
for _name in set(dir(asyncio.Transport)) - set(dir(_Gathering)):
    setattr(_Gathering, _name, property(operator.attrgetter(f"_transport.{_name}")))


class _Turn:
    """The sockets that were written to in this turn of the loop. One callback flushes them all."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._written: list[_Gathering] = []

    def add(self, socket: _Gathering) -> None:
        if not self._written:
            self._loop.call_soon(self._flush)
        self._written.append(socket)

    def _flush(self) -> None:
        written, self._written = self._written, []
        for each in written:
            each.flush()


_turn_of = functools.lru_cache(maxsize=1)(_Turn)


class Http(HttpToolsProtocol):
    """Gathers its writes, also after an upgrade, and leaves idle connections to a sweep.

    uvicorn's way with those is a timer after each response, which costs a twentieth of a quick
    call, holds on to a connection that was reset, and never ends one that sends no request.
    """

    idle_sweeps = 0

    def connection_made(self, transport: Any) -> None:
        gathering: Any = _Gathering(transport, _turn_of(self.loop))
        super().connection_made(gathering)

    def on_response_complete(self) -> None:
        self.idle_sweeps = 0
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:
            self.flow.resume_reading()

    def sweep(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.idle_sweeps += 1
            if self.idle_sweeps > _IDLE_SWEEPS:
                self.transport.close()


class Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, started: Callable[[], object]):
        super().__init__(config)
        self._service = service
        self._started = started
        self._closing = contextlib.ExitStack()

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            with self._closing:
                super().run(sockets)
        finally:
            leave_stuck_threads()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await super().serve(sockets)
        self._closing.enter_context(exit_if_stuck())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        calm_collector()
        self._started()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_IN_SWEEP == 0:
            for connection in list(self.server_state.connections):
                if isinstance(connection, Http):
                    connection.sweep()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's own, this does not raise the signal again: a clean stop exits with 0.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn would close WebSockets at once, with their calls still running.
        host = await self._service.host()
        drained, deadline = host.drain(), host.loop.time() + host.limits.shutdown_grace
        while not (drained.done() or self.force_exit):
            await asyncio.wait([drained], timeout=0.1)
        abort_stalled(self, deadline)
        await super().shutdown(sockets)
