"""Learns of a shutdown when the ASGI server does.

ASGI servers wait for open connections before they tell an app to stop, and a stream that nobody
ends would hold them for ever. So the app listens for the same signals.
"""

import asyncio
import contextlib
import contextvars
import signal
import threading
from types import FrameType
from typing import Any

from mcpwire._session.host import Host

# Set in the scope of each request that is mcpwire's, to tell its connections from the app's.
MARK = "mcpwire"
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# At shutdown, a client that takes nothing for this long is not waited for.
_STALL_SECONDS = 1.0


def drain_on_exit_signal(host: Host) -> None:
    if threading.current_thread() is threading.main_thread():
        installed = [h for h in map(signal.getsignal, _SIGNALS) if isinstance(h, _Handler)]
        (installed[0] if installed else _Handler()).add(host)


class _Handler:
    """Stands in front of the ASGI server's handlers, for all the hosts of the main thread."""

    def __init__(self) -> None:
        self._hosts: set[Host] = set()
        self._previous: dict[int, Any] = {}
        self._signalled = False
        self._held: list[int] = []
        for number in _SIGNALS:
            previous = signal.getsignal(number)
            # With no handler of the server's there is no orderly shutdown to take part in.
            if callable(previous) and previous is not signal.default_int_handler:
                self._previous[number] = previous
                signal.signal(number, self)
        # sse-starlette finds uvicorn through this name, for the app's own streams.
        self.__self__: Any = getattr(self._previous.get(signal.SIGTERM), "__self__", None)
        self._under_uvicorn = hasattr(self.__self__, "server_state")

    def add(self, host: Host) -> None:
        if host not in self._hosts:
            self._hosts.add(host)
            host.on_stop.append(lambda: self._remove(host))
            if self._signalled:
                host.drain()

    def _remove(self, host: Host) -> None:
        self._hosts.discard(host)
        for number, previous in self._previous.items():
            if not self._hosts and signal.getsignal(number) is self:
                with contextlib.suppress(ValueError):
                    signal.signal(number, previous)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        loops = [host.loop for host in self._hosts if host.loop.is_running()]
        first, self._signalled = not self._signalled, True
        if first and loops:
            loops[0].call_soon_threadsafe(self._drain, context=contextvars.Context())
        # uvicorn would at once cut WebSockets, and refuse the answers that calls are waiting for.
        # It hears of the signal after the drain, or at a second Ctrl-C.
        hold = self._under_uvicorn and loops and (first or (self._held and number != signal.SIGINT))
        self._held.append(number)
        if not hold:
            self._release()

    def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        hosts = [host for host in self._hosts if host.loop is loop]
        deadline = loop.time() + max((host.limits.shutdown_grace for host in hosts), default=0)

        def drained(_: object) -> None:
            self._release()
            if self._under_uvicorn:
                abort_stalled(self.__self__, deadline)

        drains = asyncio.gather(*(host.drain() for host in hosts), return_exceptions=True)
        drains.add_done_callback(drained)

    def _release(self) -> None:
        held, self._held = self._held, []
        for number in held:
            self._previous[number](number, None)


def abort_stalled(uvicorn: Any, deadline: float, before: dict[Any, int] | None = None) -> None:
    """uvicorn waits for ever to flush a connection, and ASGI has no way to abort one."""
    loop, unsent = asyncio.get_running_loop(), {}
    for connection in list(uvicorn.server_state.connections):
        if MARK in (getattr(connection, "scope", None) or ()):
            size = connection.transport.get_write_buffer_size()
            if before is not None and (before.get(connection) == size or loop.time() > deadline):
                connection.transport.abort()
            else:
                unsent[connection] = size
    if unsent:
        loop.call_later(_STALL_SECONDS, abort_stalled, uvicorn, deadline, unsent)
