"""Which tasks a runtime runs: new ones, queued ones, and those of a worker that died."""

import asyncio
import contextlib
import contextvars
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any

import anyio

from mcpwire._backends.tasks import Task
from mcpwire._log import logger
from mcpwire._protocol.codes import LIMIT_EXCEEDED, Refusal
from mcpwire._server.threads import THREADS
from mcpwire._tasks import states
from mcpwire._tasks.board import Board
from mcpwire._tasks.run import UNWIND_SECONDS, Run

# Taken from the queue in one go. Few, so that idle workers share a burst.
_TAKE = 8
# Time for Redis to take one change.
_STORE_SECONDS = 2
# Turns of the event loop that a reply needs to reach its socket.
_REPLY_TURNS = 6


class Worker:
    def __init__(self, board: Board, tools: Callable[[], Collection[str]]) -> None:
        self.board = board
        self._runtime = runtime = board.runtime
        self._limits = runtime.limits
        self._tools = tools
        # Whether a client of this runtime has had to do with tasks.
        self.is_used = False
        self._runs: set[Run] = set()
        # The places that are taken, by share, and those that are kept for what `take` brings.
        self._running: Counter[str] = Counter()
        self._kept = 0
        self._jobs: set[asyncio.Task[None]] = set()
        self._may_have_work = False
        self._taker: asyncio.Task[None] | None = None
        self._threads = anyio.CapacityLimiter(self._limits.max_running_tasks)
        board.on_queued = self.wake
        runtime.on_drain.append(self._wind_down)
        runtime.spawn(self._patrol())

    def _job(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[None]":
        """Work that a shutdown waits for."""
        context = contextvars.Context()
        context.run(THREADS.set, self._threads)
        job = self._runtime.spawn(work, context)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    @property
    def _room(self) -> int:
        if self._runtime.closing or not self._runtime.settings.run_tasks:
            return 0
        return self._limits.max_running_tasks - self._running.total() - self._kept

    def _occupy(self, task: Task) -> bool:
        most = self._limits.max_running_tasks_per_caller
        if has_room := self._room > 0 and self._running[task.share] < most:
            self._running[task.share] += 1
        return has_room

    def _vacate(self, task: Task) -> None:
        if self._running[task.share] >= self._limits.max_running_tasks_per_caller:
            # Its caller's lanes were passed over.
            self._may_have_work = True
        self._running -= Counter([task.share])
        if self._may_have_work:
            self.wake()

    async def submit(self, task: Task, call: bytes) -> Task:
        """Returns once it is stored. Unless it has `retries`, it never runs if this raises."""
        has_place = self._occupy(task)
        starts = False
        try:
            starts = await self.board.store.add(task, call, has_place)
        except BaseException as error:
            if getattr(error, "code", None) != LIMIT_EXCEEDED:
                self._runtime.spawn(self._discard(task))
            raise
        finally:
            if has_place and not starts:
                self._vacate(task)
        if starts:
            self._start(task, call, after_reply=True)
            return task
        release = self._job(self.board.insist(task, partial(states.handed_back, task.run)))
        await asyncio.wait([release], timeout=_STORE_SECONDS)
        return task

    async def _discard(self, task: Task) -> None:
        """Redis may have stored it, though nobody will know its id."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.task_lease):
                await self.board.insist(task, states.cancelled)

    def _start(self, task: Task, call: bytes, *, after_reply: bool = False) -> None:
        async def perform() -> None:
            try:
                # The client gets the id first, even if the function then blocks the event loop.
                for _ in range(_REPLY_TURNS if after_reply else 0):
                    await asyncio.sleep(0)
                await run.perform(call)
            finally:
                self._runs.remove(run)
                self._vacate(task)

        self._runs.add(run := Run(self.board, task))
        self._job(perform())

    def wake(self) -> None:
        self._may_have_work = True
        # A process that one client launched must not take others' tasks, only to end with them.
        is_worker = self.is_used or not self._runtime.brief
        if is_worker and self._room > 0 and (self._taker is None or self._taker.done()):
            self._taker = self._job(self._take())

    async def _take(self) -> None:
        while self._may_have_work and self._room > 0:
            self._may_have_work, count = False, min(_TAKE, self._room)
            self._kept = count
            try:
                taken = await self.board.store.take(self._tools(), count, self._running)
            except Refusal:
                return
            finally:
                self._kept = 0
            self._may_have_work |= len(taken) == count
            for task, call in taken:
                if self._occupy(task):
                    self._start(task, call)
                else:
                    self._job(self.board.insist(task, states.requeued))

    async def _patrol(self) -> None:
        """Every process does this, also one that runs no tasks."""
        lease, heard_at, judge_from = self._limits.task_lease, -math.inf, 0.0
        while not self._runtime.closing:
            try:
                await self.board.store.load("")
                # After an outage, live workers need time to renew before they are taken for dead.
                if (now := time.monotonic()) - heard_at > 0.4 * lease:
                    judge_from = now + 0.3 * lease
                heard_at = now
                self.wake()
                if now >= judge_from:
                    await self._recover()
            except Refusal:
                pass
            except Exception:
                logger.exception("Could not look for the tasks of dead workers")
            await asyncio.sleep(lease / 10)

    async def _recover(self) -> None:
        while late := await self.board.store.overdue():
            changes = filter(None, (states.overdue(self._limits.task_ttl, each) for each in late))
            for outcome in await asyncio.gather(*map(self._swap, changes), return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

    async def _swap(self, task: Task) -> None:
        if await self.board.swap(task) and task.runs:
            logger.warning("The task %s of %s: %s", task.id[:8], task.tool, task.message)

    async def _wind_down(self, grace: float) -> None:
        """Queued tasks stay queued. Running ones may finish, and are interrupted if they do not."""
        await self._wait_for_jobs(grace)
        for run in list(self._runs):
            run.close()
        await self._wait_for_jobs(UNWIND_SECONDS + _STORE_SECONDS)
        jobs, self._jobs = self._jobs, set()
        for job in jobs:
            job.cancel()

    async def _wait_for_jobs(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._jobs:
                    await asyncio.wait(self._jobs)
