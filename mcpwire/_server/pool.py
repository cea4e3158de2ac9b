"""Hands plain functions to worker threads, and their results back, a batch at a time.

Waking a thread or the event loop costs several times as much as a quick call. So a worker stays in
one of anyio's threads, where `anyio.from_thread` works, and takes one job after another.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from mcpwire._server.asking import IN_WORKER
from mcpwire._server.turns import Turns

if TYPE_CHECKING:
    from anyio import CancelScope, CapacityLimiter

# Short, since a program that exits without ending its loop's tasks may wait twice this long.
_IDLE_SECONDS = 0.25

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]


class Job:
    __slots__ = ("_call", "context", "done", "error", "result", "runs_on", "worker")

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._call, self.context = (function, args, kwargs), contextvars.copy_context()
        self.done: asyncio.Future[None] = loop.create_future()
        self.result: Any = None
        self.error: BaseException | None = None
        # Set only while it runs.
        self.worker: _Worker | None = None
        # If it was running when its call was cancelled, this tells when it has ended.
        self.runs_on: concurrent.futures.Future[None] | None = None

    def run(self) -> None:
        """In a worker thread, and in its `context`."""
        function, args, kwargs = self._call
        try:
            IN_WORKER.set(True)
            # As anyio does, so that the function may start an event loop of its own.
            if sniffio := sys.modules.get("sniffio"):
                sniffio.current_async_library_cvar.set(None)
            self.result = function(*args, **kwargs)
        except BaseException as error:
            self.error = error


class _Worker:
    # What `anyio.from_thread` sees in its thread. Once this is cancelled, it takes no more jobs.
    scope: "CancelScope"

    def __init__(self) -> None:
        self.started = self.dismissed = False
        # Whether it has been the free worker for some job, since it last looked.
        self.needed = False
        self.job: Job | None = None
        # An idle worker waits to acquire this.
        self.alarm = threading.Lock()
        self.alarm.acquire()


class Pool:
    """There is a free worker for each queued job, so none waits for a job that blocks.

    Only one of them is woken at a time, and it wakes the next if it leaves jobs in the queue.
    By then it has often done them all. A caller keeps to the bound by taking one of `turns`.
    """

    def __init__(self, spawn: Spawn, *, keeps_workers: bool) -> None:
        import anyio.to_thread

        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self.turns = Turns.of(self.loop)
        self._anyio, self._spawn = anyio, spawn
        self._idle_seconds = _IDLE_SECONDS if keeps_workers else 0
        # Jobs from this turn of the loop, which no worker sees yet.
        self._new: list[Job] = []
        # For what follows, and for the fields of workers and of the jobs that they see.
        self._lock = threading.Lock()
        self._queue: deque[Job] = deque()
        self._finished: list[Job] = []
        # The last goes first. So calls in turn share a thread, as an SQLite connection needs.
        self._idle: list[_Worker] = []
        self._waking: _Worker | None = None
        self._starting = 0

    def is_here(self) -> bool:
        """Cheaper than asking for the running loop, which is a system call in Python 3.11."""
        return self._thread == threading.get_ident() and self.loop.is_running()

    def keep_no_workers(self) -> None:
        self._idle_seconds = 0

    async def run(self, job: Job, limiter: "CapacityLimiter | None") -> Any:
        """The call holds one of the limiter's tokens, as in `anyio.to_thread.run_sync`."""
        if limiter is not None:
            try:
                limiter.acquire_on_behalf_of_nowait(job)
            except self._anyio.WouldBlock:
                await limiter.acquire_on_behalf_of(job)
        try:
            if not self._new:
                self.loop.call_soon(self._dispatch)
            self._new.append(job)
            await job.done
            if job.error is not None:
                raise job.error
            return job.result
        except asyncio.CancelledError:
            self._abandon(job)
            raise
        finally:
            # Its traceback leads back to the job.
            job.error = None
            if limiter is not None:
                limiter.release_on_behalf_of(job)

    def _abandon(self, job: Job) -> None:
        by_cancel_scope = self._anyio.current_effective_deadline() == -math.inf
        with self._lock:
            if job.worker is not None:
                job.runs_on = concurrent.futures.Future()
                job.runs_on.set_running_or_notify_cancel()
                if by_cancel_scope:
                    job.worker.scope.cancel()
            elif job in self._queue:
                self._queue.remove(job)

    def _dispatch(self) -> None:
        new = [job for job in self._new if not job.done.cancelled()]
        self._new.clear()
        with self._lock:
            self._queue += new
            for worker in itertools.islice(reversed(self._idle), len(self._queue)):
                worker.needed = True
            free = len(self._idle) + (self._waking is not None) + self._starting
            missing = max(0, len(self._queue) - free)
            self._starting += missing
            self._wake_one()
        for _ in range(missing):
            self._hire()

    def _hire(self) -> None:
        worker = _Worker()
        task = self._spawn(self._lend_thread(worker))
        task.add_done_callback(lambda _: self._dismiss(worker), context=contextvars.Context())

    async def _lend_thread(self, worker: _Worker) -> None:
        anyio = self._anyio
        # Not the app's limiter, which an idle worker must not use up.
        worker.scope, own = anyio.CancelScope(), anyio.CapacityLimiter(1)
        try:
            with worker.scope:
                await anyio.to_thread.run_sync(
                    self._work, worker, abandon_on_cancel=True, limiter=own
                )
        except Exception as error:
            self._fail_one(error)

    def _fail_one(self, error: Exception) -> None:
        """The system has no thread to give."""
        with self._lock:
            if self._queue:
                self._queue[-1].error = error
                self._finished.append(self._queue.pop())
        self._deliver()

    def _dismiss(self, worker: _Worker) -> None:
        """Its task has ended. If that was cancelled, the worker may be at any stage."""
        with self._lock:
            worker.dismissed = True
            if not worker.started:
                self._starting -= 1
            elif worker in self._idle:
                self._idle.remove(worker)
                worker.alarm.release()
        if self._queue:
            self._dispatch()

    def _deliver(self) -> None:
        with self._lock:
            finished, self._finished = self._finished, []
        for job in finished:
            if job.done.cancelled():
                job.error = None
            else:
                job.done.set_result(None)

    def _wake_one(self) -> None:
        """With the lock held."""
        if self._queue and self._idle and self._waking is None:
            self._waking = self._idle.pop()
            self._waking.alarm.release()

    def _work(self, worker: _Worker) -> None:
        """A worker's thread. It holds a job only as `worker.job`, and so none while it is idle."""
        with self._lock:
            if worker.dismissed:
                return
            worker.started = True
            self._starting -= 1
            stays = self._assign(worker)
        while stays:
            stays = self._wait(worker) if worker.job is None else self._do(worker, worker.job)

    def _do(self, worker: _Worker, job: Job) -> bool:
        job.context.run(job.run)
        with self._lock:
            job.worker = worker.job = None
            opens_batch = not self._finished
            self._finished.append(job)
            # Before the loop hears of the result, so that the next call finds this worker free.
            stays = not worker.scope.cancel_called and self._assign(worker)
        if job.runs_on is not None:
            job.runs_on.set_result(None)
        if opens_batch:
            # The loop may have closed while an abandoned job ran.
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._deliver)
        return stays

    def _wait(self, worker: _Worker) -> bool:
        woken = worker.alarm.acquire(timeout=self._idle_seconds)
        with self._lock:
            if worker is self._waking:
                self._waking = None
                if not woken:
                    worker.alarm.acquire()
            elif worker.dismissed:
                return False
            elif worker.needed:
                worker.needed = False
                return True
            else:
                self._idle.remove(worker)
                if not self._queue:
                    return False
            return self._assign(worker)

    def _assign(self, worker: _Worker) -> bool:
        """With the lock held, gives it a job or makes it idle. False if it leaves instead."""
        while self._queue:
            job = self._queue.popleft()
            if not job.done.cancelled():
                job.worker, worker.job = worker, job
                self._wake_one()
                return True
        if not worker.dismissed:
            self._idle.append(worker)
        return not worker.dismissed
