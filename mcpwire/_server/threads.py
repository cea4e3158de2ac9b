"""Makes a user's function awaitable. A plain one runs in a worker thread."""

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from mcpwire._server.asking import IN_WORKER


class OwnThreads:
    """The threads of one piece of long work, which must not use up those of ordinary calls."""

    def __init__(self, limiter: Any) -> None:
        self.limiter = limiter
        # A cancellation does not end these.
        self.running: set[concurrent.futures.Future[None]] = set()


THREADS: ContextVar[OwnThreads | None] = ContextVar("mcpwire.threads", default=None)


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
                    _in_worker, work, abandon_on_cancel=True, limiter=_limiter()
                )
        else:
            result = function(*args, **kwargs)
        # A plain wrapper around an async function hands back its coroutine.
        return await result if inspect.isawaitable(result) else result

    return call


def _limiter() -> Any:
    return None if (own := THREADS.get()) is None else own.limiter


def _in_worker(work: Callable[[], Any]) -> Any:
    IN_WORKER.set(True)
    if (own := THREADS.get()) is None:
        return work()
    own.running.add(ended := concurrent.futures.Future[None]())
    ended.set_running_or_notify_cancel()
    try:
        return work()
    finally:
        own.running.remove(ended)
        ended.set_result(None)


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
        return await run_sync(unless_cancelled, abandon_on_cancel=True, limiter=_limiter())
    except asyncio.CancelledError:
        if not running.cancel():
            await asyncio.wrap_future(running)
        raise
