"""Takes the process's standard streams for the protocol, and reads and writes them."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import select
import stat
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple

from mcpwire._runtime import process

_CHUNK_BYTES = 256 * 1024
# Seconds from the host's end to ours, if the orderly way out is stuck.
_ORPHAN_SECONDS = 2.5


class Wire(NamedTuple):
    source: int
    sink: int

    @property
    def is_batch(self) -> bool:
        """Whether requests come from a file or replies go to one, so that no host waits."""
        return any(stat.S_ISREG(os.fstat(fd).st_mode) for fd in (self.source, self.sink))


@functools.cache
def claim() -> Wire:
    """From here on, stdout is stderr and stdin is empty, for Python, C code and children alike."""
    wire = Wire(os.dup(0), os.dup(1))
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), 0)
    os.dup2(2, 1)
    # What was printed earlier, and is still buffered, goes to stderr as well.
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return wire


def _is_pollable(fd: int) -> bool:
    """Windows pipes, files and terminals need a thread. So does a pipe that stderr shares."""
    return sys.platform != "win32" and _is_stream(fd) and not os.path.sameopenfile(fd, 2)


def _is_stream(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def in_thread(function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
    """A daemon thread, since a pool's would keep the process alive in a read that never ends."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*args))
        except OSError as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def chunks(wire: Wire) -> AsyncGenerator[bytes, None]:
    read: Callable[[int], Awaitable[bytes]] = functools.partial(in_thread, os.read, wire.source)
    transport = None
    if _is_pollable(wire.source):
        reader = asyncio.StreamReader(_CHUNK_BYTES)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(os.dup(wire.source), "rb", 0)
        )
        read = reader.read
    try:
        while chunk := await read(_CHUNK_BYTES):
            yield chunk
    except BlockingIOError:
        raise
    except OSError:
        # A reset socket, or a terminal that has hung up.
        return
    finally:
        if transport is not None:
            transport.close()


def writer(wire: Wire) -> Callable[[bytes], Awaitable[None]]:
    fd, loop = wire.sink, asyncio.get_running_loop()
    pollable = _is_pollable(fd)
    if pollable:
        os.set_blocking(fd, False)

    async def write(data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                written = os.write(fd, rest) if pollable else await in_thread(os.write, fd, rest)
                rest = rest[written:]
            except BlockingIOError:
                writable = asyncio.Event()
                loop.add_writer(fd, writable.set)
                try:
                    await writable.wait()
                finally:
                    loop.remove_writer(fd)

    return write


def exit_with_host(wire: Wire) -> "asyncio.Future[None]":
    """Done when nobody can read the process any more. It then ends, even if the loop is blocked."""
    loop = asyncio.get_running_loop()
    gone: asyncio.Future[None] = loop.create_future()
    if not hasattr(select, "poll") or not _is_stream(wire.sink):
        return gone

    def wait_for_hangup() -> int:
        poller = select.poll()
        poller.register(wire.sink, 0)
        poller.poll()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(gone.set_result, None)
        return 1

    process.exit_after(wait_for_hangup, _ORPHAN_SECONDS)
    return gone
