"""Makes a user's function awaitable. A plain one runs in a worker thread."""

import asyncio
import concurrent.futures
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from mcpwire._server.context import Context, request_of
from mcpwire._server.pool import Job, Pool
from mcpwire._server.request import CURRENT, Request
from mcpwire._server.turns import Function

_USUAL_RESULTS = frozenset({str, dict, list, int, float, bool, type(None)})


class OwnThreads:
    """The threads of one piece of long work, which must not use up those of ordinary calls."""

    def __init__(self, limiter: Any) -> None:
        self.limiter = limiter
        # A cancellation does not end these.
        self.running: set[concurrent.futures.Future[None]] = set()

    def add(self) -> "concurrent.futures.Future[None]":
        """Counts one more as running, until the future is given its result."""
        over: concurrent.futures.Future[None] = concurrent.futures.Future()
        over.set_running_or_notify_cancel()
        self.running.add(over)
        over.add_done_callback(self.running.discard)
        return over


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
    key = Function(id(function), getattr(function, "__qualname__", type(function).__name__))

    async def on_the_loop(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return await result if _is_awaitable(result) else result

    async def in_a_thread(*args: Any, **kwargs: Any) -> Any:
        request, own = _request(), THREADS.get()
        pool = _pool(request)
        job = Job(pool.loop, function, args, kwargs)
        if own is not None:
            limiter, over = own.limiter, own.add()
        else:
            limiter = pool.turns.limiter
            if not pool.turns.take_if_free():
                await pool.turns.take(key, _client(request))
        try:
            result = await pool.run(job, limiter)
        except asyncio.CancelledError:
            if patient and job.runs_on is not None:
                await asyncio.wrap_future(job.runs_on)
            raise
        finally:
            if own is None:
                pool.turns.give_back_after(job.runs_on, key)
            elif job.runs_on is None:
                over.set_result(None)
            else:
                job.runs_on.add_done_callback(lambda _: over.set_result(None))
        return await result if _is_awaitable(result) else result

    return in_a_thread if thread else on_the_loop


async def without_turn(function: Callable[..., Any], *args: Any) -> Any:
    """Calls it in a worker thread at once, outside the bound on threads."""
    pool = _pool(_request())
    return await pool.run(Job(pool.loop, function, args, {}), None)


def _is_awaitable(result: object) -> bool:
    """A plain wrapper around an async function hands back its coroutine."""
    return type(result) not in _USUAL_RESULTS and inspect.isawaitable(result)


def _request() -> Request | None:
    current = CURRENT.get(None)
    return request_of(current) if isinstance(current, Context) else current


def _pool(request: Request | None) -> Pool:
    """Only a runtime's pool keeps idle workers, since the runtime's end dismisses them."""
    pool: Pool | None = None if request is None else request.runtime.extensions.get(Pool)
    if pool is not None and pool.is_here():
        return pool
    # A plain function may run a loop of its own, which inherits its request.
    if request is None or (runtime := request.runtime).loop is not asyncio.get_running_loop():
        return Pool(_spawn, keeps_workers=False)
    if pool is None:
        pool = runtime.extensions[Pool] = Pool(runtime.spawn, keeps_workers=not runtime.closing)
        runtime.on_stop.append(pool.keep_no_workers)
    return pool


def _spawn(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    return asyncio.create_task(work, context=contextvars.Context())


def _client(request: Request | None) -> object:
    """None for all stateless POSTs, since nothing tells which of them come from one client."""
    if request is None:
        return None
    session = request.channel.session
    return session if session.id or session.source else None
