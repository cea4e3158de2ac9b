"""One run of a task: the stored call, dispatched like any other, with the task as its channel."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from functools import partial

from mcpwire._backends.tasks import Task
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import Refusal, over_limit
from mcpwire._protocol.framing import Object
from mcpwire._runtime.session import Session
from mcpwire._server.asking import key_for, unanswered, without_elicitation_id
from mcpwire._server.request import Channel, Request
from mcpwire._server.sealing import fingerprint
from mcpwire._session.peer import Call
from mcpwire._tasks import states
from mcpwire._tasks.board import RETRY_SECONDS, Board, Change
from mcpwire._tasks.calls import StoredCall
from mcpwire.errors import MCPError

# Progress is stored at most this often, and a function waits at most this long for that.
_PROGRESS_SECONDS = 0.05
# How long an interrupted function gets to unwind before another worker may have its task.
UNWIND_SECONDS = 1


def new_run() -> str:
    return secrets.token_hex(8)


class Run(Session):
    """A session of one call. Each change names the run, so a stale one changes nothing."""

    runs_task = True
    stored: StoredCall
    call: Call | None = None

    def __init__(self, board: Board, task: Task) -> None:
        super().__init__(board.runtime)
        self.task = task
        self._board = board
        self._name = task.run or new_run()
        self._lost = False
        self._writing = asyncio.Lock()
        self._changed = asyncio.Event()
        # The highest revision that is known to exist. None if it must be read to be known.
        self._newest: int | None = 0
        self._reader: asyncio.Task[None] | None = None
        self._progress: Object = {}
        self._progress_due = 0.0
        self._reporter: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._seen: Counter[str] = Counter()
        self._reply: tuple[bytes | None, MCPError | None] = (None, None)
        # From now on, since the event loop may stand still before the function starts.
        self._holding = contextlib.ExitStack()
        self._holding.enter_context(board.watching(task.id, self._heard))
        self._holding.enter_context(board.store.leasing(task, self._name))

    def release(self) -> None:
        self._lose()
        self._holding.close()

    async def add_task(self, call: bytes, may_start: bool) -> bool:
        """Whether it starts here. A read that overtook this would take the task for lost."""
        async with self._writing:
            return await self._board.store.add(self.task, call, may_start)

    async def perform(self, stored: bytes) -> None:
        if self.task.run is None:
            start = partial(states.started, self._name)
            async with self._writing:
                self._adopt(await self._board.insist(self.task, start, by_its_run=True))
        await self._catch_up()
        if self._board.is_revoked(self.task):
            return await self._write(states.revoked)
        if self._lost or self.runtime.closing:
            return await self.hand_back()
        self.stored = StoredCall(stored, self.task.id, self.runtime.settings)
        params, source = self.stored.params, self.stored.source
        self.call = Call(self.task.id, "tools/call", params, self.outbox, self._replied, source)
        self.start(self.call)
        await self.wait_below(1)
        if self._reply[0] is None and self.task.retries:
            await asyncio.wait([self.call.task], timeout=UNWIND_SECONDS)
        return await self._write(self._outcome())

    async def hand_back(self) -> None:
        await self._write(states.handed_back)

    def _replied(self, response: bytes | None, error: MCPError | None) -> None:
        self._reply = response, error

    def _outcome(self) -> Change:
        (response, error), most = self._reply, self.limits.max_task_result_bytes
        if self._board.is_revoked(self.task):
            return states.revoked
        if response is None:
            return partial(states.interrupted, "its worker was stopped")
        if len(response) > most:
            what = f"The task ran, but its result of {len(response)} bytes is too large to keep"
            error = over_limit(what, "max_task_result_bytes", most)
            logger.error("%s: %s", self.task.tool, error)
            self.answered_with(error)
        if error is not None:
            return partial(states.failed, error)
        return partial(states.completed, response, self._progress)

    async def _write(self, change: Change) -> None:
        def if_ours(task: Task) -> Task | None:
            return change(task) if task.run == self._name else None

        async with self._writing:
            if not self._lost:
                self._adopt(await self._board.insist(self.task, if_ours, by_its_run=True))

    def _adopt(self, task: Task | None) -> None:
        if task is None or task.run != self._name:
            self._lose()
        self.task = task or self.task
        self._changed.set()

    def _lose(self) -> None:
        """The task has ended, or is another run's."""
        self._lost = True
        self.cancel(self.task.id)

    def _heard(self, revision: int | None) -> None:
        self._newest = None if None in (revision, self._newest) else revision
        if self._is_behind and (self._reader is None or self._reader.done()):
            self._reader = self.runtime.spawn(self._catch_up())

    @property
    def _is_behind(self) -> bool:
        return not self._lost and (self._newest is None or self._newest > self.task.revision)

    async def _catch_up(self) -> None:
        while self._is_behind:
            # The news may be of a change of its own, whose reply is on the way.
            async with self._writing:
                if not self._is_behind:
                    return
                self._newest = 0
                with contextlib.suppress(Refusal):
                    self._adopt(await self._board.store.load(self.task.id))
                    continue
            self._newest = None
            await asyncio.sleep(RETRY_SECONDS)

    async def report(self, params: Object) -> None:
        progress: Object = {key: params[key] for key in ("progress", "total") if key in params}
        if params.get("message") is not None:
            progress["message"] = states.shortened(params["message"])
        # What cannot be stored must fail here, in the function, as it does in any call.
        self._progress = framing.decode(framing.encode(progress))
        wait = self._progress_due - time.monotonic()
        if wait <= 0 and (writing := self._flush()):
            # In case the function now computes, and leaves the event loop no turn.
            await asyncio.wait([writing], timeout=_PROGRESS_SECONDS)
        else:
            self._timer = self._timer or self.loop.call_later(max(0, wait), self._flush)
        await asyncio.sleep(0)

    def _flush(self) -> "asyncio.Task[None] | None":
        """Returns the write that it starts. One that is under way takes the news along."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._progress_due = None, time.monotonic() + _PROGRESS_SECONDS
        if self._lost or (self._reporter is not None and not self._reporter.done()):
            return None
        self._reporter = self.runtime.spawn(self._store_progress())
        return self._reporter

    async def _store_progress(self) -> None:
        while not self._lost and self._progress != self.task.progress:
            await self._write(lambda task: states.progressed(self._progress, task))

    async def ask(self, method: str, params: Object, key: str | None) -> Object:
        """The answer that a round or an earlier run got to the same question is used again."""
        params = without_elicitation_id(params)
        question = fingerprint(method, params)
        name = key or key_for(question)
        self._seen[name] += 1
        if self._seen[name] > 1:
            name += f"-{self._seen[name]}"
        # A key must never stand for two questions.
        if self.task.asked.get(name, question) != question:
            name += f"-{key_for(question)}"
        put = partial(states.asking, name, {"method": method, "params": params}, question)
        try:
            async with asyncio.timeout(self.limits.ask_timeout):
                await self._write(put)
                while name not in self.task.answers:
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise unanswered(method, self.limits.ask_timeout) from None
        finally:
            if name not in self.task.answers and not self._lost:
                self.runtime.spawn(self._write(partial(states.withdrawn, name)))
        answer: Object = self.task.answers[name]
        return answer


class TaskChannel(Channel):
    """Progress becomes the task's status, and a question makes it `input_required`."""

    def __init__(self, run: Run, call: Call) -> None:
        super().__init__(run, call)
        self.task_id = run.task.id
        self._run = run

    async def notify(self, method: str, params: Object | None) -> None:
        # The extension has no way to carry any other.
        if method == "notifications/progress" and params and not self.call.done:
            await self._run.report(params)

    async def ask(self, request: Request, method: str, params: Object, key: str | None) -> Object:
        return await self._run.ask(method, params, key)
