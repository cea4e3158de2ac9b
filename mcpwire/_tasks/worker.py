"""Which tasks a runtime runs: new ones, queued ones, and those of a worker that died."""

import asyncio
import contextlib
import contextvars
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from typing import Any

import anyio

from mcpwire._backends.tasks import Task
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import LIMIT_EXCEEDED, Refusal, not_run
from mcpwire._runtime.revocations import Revocation
from mcpwire._runtime.tally import Reading
from mcpwire._server.threads import THREADS, OwnThreads
from mcpwire._tasks import states
from mcpwire._tasks.board import Board
from mcpwire._tasks.run import UNWIND_SECONDS, Run

# Taken from the queue in one go. Few, so that idle workers share a burst.
_TAKE = 8
# Time for Redis to take one change.
_STORE_SECONDS = 2
# Time for a listener to hear of one.
_TELLING_SECONDS = 0.25
# Turns of the event loop that a reply needs to reach its socket.
_REPLY_TURNS = 6


class Worker:
    def __init__(self, board: Board, tools: Callable[[], Collection[str]]) -> None:
        self.board = board
        self._runtime = runtime = board.runtime
        self._limits = runtime.limits
        self._tools = tools
        # The queued tasks that a guest's own client is waiting for.
        self._awaited: dict[str, Task] = {}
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
        runtime.on_measure.append(self._measure)
        runtime.on_revoke.append(self._revoke)
        runtime.spawn(self._patrol())

    def _revoke(self, revocation: Revocation) -> None:
        """One that is queued is cancelled when its turn comes, or when it is asked about."""
        for run in self._runs:
            if self.board.is_revoked(run.task):
                run.cancel(run.task.id)

    def _measure(self, reading: Reading) -> None:
        # A server's event loops share one queue, so theirs do not add up.
        reading.queued_tasks = self.board.store.queued
        reading.running_tasks += len(self._runs)

    @property
    def _is_guest(self) -> bool:
        """A process that one client launched must not take others' tasks, only to end with them."""
        return self._runtime.brief and self._runtime.database is not None

    def _job(
        self, work: Coroutine[Any, Any, Any], context: contextvars.Context | None = None
    ) -> "asyncio.Task[None]":
        """Work that a shutdown waits for."""
        job = self._runtime.spawn(work, context)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    @property
    def _room(self) -> int:
        runtime = self._runtime
        leaves_them = runtime.closing or (runtime.draining and runtime.database is not None)
        if leaves_them or not runtime.settings.run_tasks:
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
        self._running[task.share] -= 1
        if not self._running[task.share]:
            del self._running[task.share]
        if self._may_have_work:
            self.wake()

    async def submit(self, task: Task, call: bytes) -> None:
        """Returns once it is stored. Unless it has `retries`, it never runs if this raises."""
        run, has_place, starts = Run(self.board, task), self._occupy(task), False
        try:
            starts = await run.add_task(call, has_place)
        except BaseException as error:
            run.release()
            if getattr(error, "code", None) != LIMIT_EXCEEDED:
                self._runtime.spawn(self._discard(task))
                if isinstance(error, Refusal) and not task.retries:
                    not_run(error)
            raise
        finally:
            if has_place and not starts:
                self._vacate(task)
        if starts:
            self._start(run, call, _REPLY_TURNS)
        else:
            await asyncio.wait([self._job(self._queue(run))], timeout=_STORE_SECONDS)

    async def _queue(self, run: Run) -> None:
        try:
            await run.hand_back()
        finally:
            run.release()
        self.await_turn(run.task)

    async def _discard(self, task: Task) -> None:
        """Redis may have stored it, though nobody will know its id."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.task_lease):
                await self.board.insist(task, states.cancelled)

    def _start(self, run: Run, call: bytes, turns: int = 0) -> None:
        async def perform() -> None:
            try:
                # The client gets the id first, even if the function then blocks the event loop.
                for _ in range(turns):
                    await asyncio.sleep(0)
                await run.perform(call)
            finally:
                run.release()
                self._runs.remove(run)
                self._vacate_when_over(run, threads)

        context, threads = contextvars.Context(), OwnThreads(self._threads)
        context.run(THREADS.set, threads)
        self._runs.add(run)
        self._job(perform(), context)

    def _vacate_when_over(self, run: Run, threads: OwnThreads) -> None:
        """A function that was cancelled or timed out keeps its place until it has ended."""

        async def wait() -> None:
            if run.call is not None:
                await asyncio.wait([run.call.task])
            await asyncio.gather(*map(asyncio.wrap_future, threads.running.copy()))
            self._vacate(run.task)

        if not threads.running and (run.call is None or run.call.task.done()):
            self._vacate(run.task)
        elif not self._runtime.closing:
            self._runtime.spawn(wait())

    def await_turn(self, task: Task) -> None:
        if self._is_guest and task.place == "queued" and task.tool in self._tools():
            self._awaited[task.id] = task
            self.wake()

    def wake(self) -> None:
        self._may_have_work = True
        if self._room > 0 and (self._taker is None or self._taker.done()):
            self._taker = self._job(self._take())

    async def _take(self) -> None:
        while self._may_have_work and self._room > 0:
            self._may_have_work, count = False, min(_TAKE, self._room)
            self._kept = count
            try:
                taken = await self._next(count)
            except Refusal:
                return
            finally:
                self._kept = 0
            self._may_have_work |= len(taken) == count
            for task, call in taken:
                if self._occupy(task):
                    self._start(Run(self.board, task), call)
                elif self._is_guest:
                    self._awaited = {task.id: task} | self._awaited
                else:
                    self._job(self.board.insist(task, states.requeued))

    async def _next(self, count: int) -> list[tuple[Task, bytes]]:
        store, most = self.board.store, self._limits.max_running_tasks_per_caller
        if not self._is_guest:
            return await store.take(self._tools(), count, self._running)
        own = [each for each in self._awaited.values() if self._running[each.share] < most][:count]
        calls = await asyncio.gather(*(store.call_of(self._awaited.pop(each.id)) for each in own))
        return [(task, call) for task, call in zip(own, calls, strict=True) if call]

    async def _patrol(self) -> None:
        """Every process does this, also one that runs no tasks."""
        lease, heard_at, judge_from = self._limits.task_lease, -math.inf, 0.0
        while not self._runtime.closing:
            try:
                await self.board.store.count_queued()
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
            await asyncio.gather(*map(self._swap, changes))

    async def _swap(self, task: Task) -> None:
        if not await self.board.swap(task):
            return
        if task.response and framing.decode(task.response)["error"]["code"] == LIMIT_EXCEEDED:
            self._runtime.tally.refused("task_ttl")
        if task.runs:
            logger.warning("The task %s of %s: %s", task.id[:8], task.tool, task.message)

    async def _wind_down(self, grace: float) -> None:
        """Running tasks may finish, and are interrupted if they do not."""
        if self._runtime.database is None:
            await self._abandon_queue()
            # Only this process can tell of an interruption, so it comes before connections close.
            grace -= min(_TELLING_SECONDS, grace / 2)
        await self._wait_for_jobs(grace)
        for run in list(self._runs):
            run.close()
        await self._wait_for_jobs(UNWIND_SECONDS + _STORE_SECONDS)
        jobs, self._jobs = self._jobs, set()
        for job in jobs:
            job.cancel()

    async def _abandon_queue(self) -> None:
        while self.board.is_alone and (taken := await self.board.store.take((), _TAKE, {})):
            for task, _ in taken:
                await self.board.change(task, states.abandoned)

    async def _wait_for_jobs(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._jobs:
                    await asyncio.wait(self._jobs)
