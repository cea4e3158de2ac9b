"""The process around a server: its event loop, the signals that stop it, and how it exits."""

import asyncio
import contextlib
import contextvars
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from types import FrameType
from typing import Any

from mcpwire._runtime.handover import leave
from mcpwire._runtime.port import Port
from mcpwire._runtime.runtime import Runtime

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# At the end, neither a thread nor a client that makes no progress for this long is waited for.
_STUCK_SECONDS = 1
# Higher is hardly faster, and lets the garbage of failed calls, with their arguments, pile up.
_YOUNG_OBJECTS = 10_000


def run(main: Coroutine[Any, Any, None]) -> None:
    """Run a server that has the process to itself."""
    calm_collector()
    with (
        asyncio.Runner(loop_factory=new_event_loop) as runner,
        leaving_what_is_stuck(runner.get_loop(), own=True),
        contextlib.suppress(KeyboardInterrupt),
    ):
        runner.run(main)


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def calm_collector() -> None:
    """By default it runs in the middle of every batch of calls or notices, and finds nothing.

    What it then sees alive it promotes, until each fan-out pays for a scan of all subscribers.
    """
    young, *older = gc.get_threshold()
    if 0 < young < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS, *older)


def exit_after(wait: Callable[[], int | None], seconds: float) -> None:
    """End the process so long after `wait` has returned a status, even if the loop is blocked."""

    def watch() -> None:
        if (status := wait()) is not None:
            time.sleep(seconds)
            os._exit(status)

    threading.Thread(target=watch, name="mcpwire-exit", daemon=True).start()


@contextlib.contextmanager
def leaving_what_is_stuck(loop: asyncio.AbstractEventLoop, *, own: bool) -> Iterator[None]:
    """Closing a loop and exiting Python both wait for threads, and a cancelled tool may never end.

    A process that must be ended by force still tells of the block's failure, and has its status.
    A loop that is not our `own` counts as closing only once a failure has ended its tasks.
    """
    failure, status = "", 0

    def stuck(tasks: "set[asyncio.Task[Any]]") -> int | None:
        while not (loop.is_closed() or all(task.done() for task in tasks)):
            time.sleep(0.05)
        failed = (task.exception() for task in tasks if task.done() and not task.cancelled())
        closing, deadline = own or any(failed), time.monotonic() + _STUCK_SECONDS
        while closing and not loop.is_closed():
            if time.monotonic() > deadline:
                with contextlib.suppress(OSError, ValueError):
                    print(failure, end="", file=sys.stderr, flush=True)
                return status
            time.sleep(0.01)
        threading.main_thread().join()
        time.sleep(_STUCK_SECONDS)
        left = [each for each in threading.enumerate() if each.is_alive()]
        workers = any(each.name.startswith(("AnyIO", "asyncio_")) for each in left)
        # If nothing has caught the failure, the program's own threads are not waited for either.
        crashed = status and hasattr(sys, "last_value") and not all(each.daemon for each in left)
        return status if workers or crashed else None

    try:
        yield
    except Exception:
        failure, status = traceback.format_exc(), 1
        raise
    except SystemExit as asked:
        code = asked.code or 0
        failure, status = ("", code) if isinstance(code, int) else (f"{code}\n", 1)
        raise
    finally:
        exit_after(partial(stuck, asyncio.all_tasks(loop) if status and not own else set()), 0)


@contextlib.contextmanager
def draining_at(runtime: Runtime, number: int) -> Iterator[None]:
    """For a server that has no ASGI server around it."""
    with contextlib.ExitStack() as stack:
        # Windows has no such handlers, and only the main thread can take a signal.
        with contextlib.suppress(NotImplementedError, RuntimeError, ValueError):
            runtime.loop.add_signal_handler(number, runtime.drain)
            stack.callback(runtime.loop.remove_signal_handler, number)
        yield


def drain_before_asgi_server(runtime: Runtime) -> None:
    """ASGI servers wait for open connections before they tell an app to stop.

    A stream that nobody ends would hold them for ever, so the app listens for the same signals.
    """
    if threading.current_thread() is threading.main_thread():
        installed = [h for h in map(signal.getsignal, _SIGNALS) if isinstance(h, _Handler)]
        (installed[0] if installed else _Handler()).add(runtime)


class _Handler:
    """Stands in front of the ASGI server's handlers, for all the runtimes of the main thread."""

    def __init__(self) -> None:
        self._runtimes: set[Runtime] = set()
        self._previous: dict[int, Any] = {}
        self._signalled = False
        self._held: list[int] = []
        self._leaving: asyncio.Task[None] | None = None
        for number in _SIGNALS:
            previous = signal.getsignal(number)
            # With no handler of the server's there is no orderly shutdown to take part in.
            if callable(previous) and previous is not signal.default_int_handler:
                self._previous[number] = previous
                signal.signal(number, self)
        # sse-starlette finds uvicorn through this name, for the app's own streams.
        self.__self__: Any = getattr(self._previous.get(signal.SIGTERM), "__self__", None)
        ancestors = type(self.__self__).__mro__
        self._under_uvicorn = any(each.__module__.startswith("uvicorn.") for each in ancestors)

    def add(self, runtime: Runtime) -> None:
        if runtime not in self._runtimes:
            self._runtimes.add(runtime)
            runtime.on_stop.append(lambda: self._remove(runtime))
            if self._signalled:
                runtime.drain()

    def _remove(self, runtime: Runtime) -> None:
        self._runtimes.discard(runtime)
        for number, previous in self._previous.items():
            if not self._runtimes and signal.getsignal(number) is self:
                with contextlib.suppress(ValueError):
                    signal.signal(number, previous)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        loops = [runtime.loop for runtime in self._runtimes if runtime.loop.is_running()]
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
        self._leaving = asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        loop, server = asyncio.get_running_loop(), self.__self__
        runtimes = [runtime for runtime in self._runtimes if runtime.loop is loop]
        # Other ASGI servers have stopped listening already.
        port = getattr(server, "own_port", Port(server)) if self._under_uvicorn else None
        try:
            deadline = await leave(runtimes, port)
        finally:
            self._release()
        # Another ASGI server, or a uvicorn that has changed, waits out its own timeout.
        with contextlib.suppress(AttributeError):
            _abort_stalled(port or Port(server), deadline)

    def _release(self) -> None:
        held, self._held = self._held, []
        for number in held:
            self._previous[number](number, None)


def _abort_stalled(port: Port, deadline: float, before: dict[Any, int] | None = None) -> None:
    """uvicorn waits for ever to flush a connection, and ASGI has no way to abort one."""
    loop, unsent = asyncio.get_running_loop(), {}
    for connection in port.marked:
        size = connection.transport.get_write_buffer_size()
        if before is not None and (before.get(connection) == size or loop.time() > deadline):
            connection.transport.abort()
        else:
            unsent[connection] = size
    if unsent:
        loop.call_later(_STUCK_SECONDS, _abort_stalled, port, deadline, unsent)
