"""Makes a user's function awaitable. A plain one runs in a worker thread."""

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from mcpwire._server.asking import IN_WORKER

# anyio's limiter, for work that must not use up the threads of ordinary calls.
THREADS: ContextVar[Any] = ContextVar("mcpwire.threads", default=None)


def is_async(function: Any) -> bool:
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def as_async(
    function: Callable[..., Any], *, thread: bool = True, patient: bool = False
) -> Callable[..., Awaitable[Any]]:
    """A plain function runs in a worker thread, unless it must stay on the loop's.

    If `patient`, a cancellation waits for that thread, which may be using a dependency.
    """
    if is_async(function):
        return function

    async def call(*args: Any, **kwargs: Any) -> Any:
        if thread:
            from anyio.to_thread import run_sync

            work = functools.partial(function, *args, **kwargs)
            if patient:
                result = await _to_its_end(work)
            else:
                result = await run_sync(
                    _in_worker, work, abandon_on_cancel=True, limiter=THREADS.get()
                )
        else:
            result = function(*args, **kwargs)
        # A plain wrapper around an async function hands back its coroutine.
        return await result if inspect.isawaitable(result) else result

    return call


def _in_worker(work: Callable[[], Any]) -> Any:
    IN_WORKER.set(True)
    return work()


async def _to_its_end(work: Callable[[], Any]) -> Any:
    from anyio.to_thread import run_sync

    running: concurrent.futures.Future[None] = concurrent.futures.Future()

    def unless_cancelled() -> Any:
        if not running.set_running_or_notify_cancel():
            return None
        try:
            return _in_worker(work)
        finally:
            running.set_result(None)

    try:
        return await run_sync(unless_cancelled, abandon_on_cancel=True, limiter=THREADS.get())
    except asyncio.CancelledError:
        if not running.cancel():
            await asyncio.wrap_future(running)
        raise
