"""stdio: one message on each line, on descriptors that the user's code cannot reach."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncGenerator
from typing import TypeAlias

from mcpwire._protocol.framing import LineSplitter
from mcpwire._runtime import process
from mcpwire._runtime.runtime import Runtimes
from mcpwire._runtime.session import Connection, Session
from mcpwire._runtime.source import Trusted
from mcpwire.transports._stdio.pipes import Wire, chunks, claim, exit_with_host, writer

Lines: TypeAlias = AsyncGenerator[list[bytes | None], None]


def run(runtimes: Runtimes) -> None:
    process.run(serve(runtimes, claim()))


async def run_on_this_loop(runtimes: Runtimes, wire: Wire) -> None:
    with process.leaving_what_is_stuck(asyncio.get_running_loop(), own=False):
        await serve(runtimes, wire)


async def serve(runtimes: Runtimes, wire: Wire) -> None:
    limits = runtimes.settings.limits
    host_gone = exit_with_host(wire)
    async with runtimes.running(brief=True) as runtime:
        connection = Connection(runtime, Trusted(), patient=True)
        connection.session.transport = "stdio"
        host_gone.add_done_callback(lambda _: connection.abandon())
        write = writer(wire)

        async def write_lines(batch: list[bytes]) -> None:
            await write(b"\n".join([*batch, b""]))

        lines = _lines(wire, limits.max_message_bytes)
        if batch_run := wire.is_batch:
            lines = _paced(lines, connection.session)
        with process.draining_at(runtime, signal.SIGTERM):
            await connection.run(lines, write_lines, None if batch_run else limits.stdin_grace)
    if runtime.failure is not None:
        # Its traceback is in the log. The host must not take this for a clean end.
        raise RuntimeError(f"The lifespan of {runtime.name} failed")


async def _lines(wire: Wire, limit: int) -> Lines:
    splitter = LineSplitter(limit, excerpts=True)
    async with contextlib.aclosing(chunks(wire)) as received:
        async for chunk in received:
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
