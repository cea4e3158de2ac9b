"""stdio: one message on each line, on descriptors that the user's code cannot reach."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import TypeAlias

from mcpwire._protocol.framing import LineSplitter
from mcpwire._session.connection import Connection
from mcpwire._session.host import Service
from mcpwire._session.session import Session
from mcpwire.transports import _pipes
from mcpwire.transports._collector import calm_collector

Lines: TypeAlias = AsyncGenerator[list[bytes | None], None]


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def run(service: Service) -> None:
    wire = _pipes.claim()
    calm_collector()
    runner = asyncio.Runner(loop_factory=new_event_loop)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            runner.run(serve(service, wire))
    finally:
        with _pipes.exit_if_stuck():
            runner.close()


async def serve(service: Service, wire: _pipes.Wire) -> None:
    limits = service.settings.limits
    host_gone = _pipes.exit_with_host(wire)
    try:
        async with service.running() as host:
            connection = Connection(host, patient=True)
            host_gone.add_done_callback(lambda _: connection.abandon())
            write = _pipes.writer(wire)

            async def write_lines(batch: list[bytes]) -> None:
                await write(b"\n".join([*batch, b""]))

            lines = _lines(wire, limits.max_message_bytes)
            if wire.is_batch:
                lines = _paced(lines, connection.session)
            linger = None if wire.is_batch else limits.stdin_grace
            with _on_sigterm(host.drain):
                await connection.run(lines, write_lines, linger)
    finally:
        _pipes.leave_stuck_threads()


@contextlib.contextmanager
def _on_sigterm(callback: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(signal.SIGTERM, callback)
    except (NotImplementedError, RuntimeError, ValueError):
        # Windows has no such signal, and only the main thread can take one.
        yield
        return
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGTERM)


async def _lines(wire: _pipes.Wire, limit: int) -> Lines:
    splitter = LineSplitter(limit, excerpts=True)
    async with contextlib.aclosing(_pipes.chunks(wire)) as chunks:
        async for chunk in chunks:
            yield splitter.feed(chunk)
    yield splitter.feed(b"\n")


async def _paced(source: Lines, session: Session) -> Lines:
    """Nobody is there to retry a refusal, so a file is read only as fast as it is served."""
    async with contextlib.aclosing(source):
        async for lines in source:
            for line in lines:
                await session.wait_below(session.limits.max_in_flight + session.listens)
                await session.outbox.room()
                yield [line]
