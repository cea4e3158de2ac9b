"""Waits for a task, by push where it can and across reconnections, and answers its questions."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import anyio

from mcpwire import types
from mcpwire._client.callbacks import Callback, ProgressEar
from mcpwire._client.failures import Backoff, after_running, is_transient
from mcpwire._client.link import PROGRESS, Ear
from mcpwire._client.reading import ReadCall, read_call, read_result
from mcpwire._client.remote import Remote
from mcpwire._protocol import codes
from mcpwire._protocol.framing import Object
from mcpwire._protocol.tasks import FINAL, NOTICE, PROGRESS_KEY
from mcpwire._protocol.topics import ACKNOWLEDGED
from mcpwire._session.peer import read_error
from mcpwire.errors import ConnectionClosedError, MCPError

# Between polls: at least, if the server names no time, and as a check on a stream that pushes.
_SHORTEST_POLL, _USUAL_POLL, _POLL_BESIDE_PUSH = 0.05, 1.0, 15.0
# A server that asks for more than this, as FastMCP does by default, would hold up its short tasks.
# Its pause is reached by doubling.
_LONG_POLL, _FIRST_LONG_POLL = 2.0, 0.25
_TRIES_AT_AN_INTERNAL_ERROR = 4
_ANSWER_SECONDS = 30
# How long a server may be out of reach, as in a deploy.
_OUTAGE_SECONDS = 300
_ANSWER_AGAIN_SECONDS = 5
_CANCEL_SECONDS = 2


def _may_pass(error: Exception) -> bool:
    return is_transient(error) and getattr(error, "code", None) != codes.INTERNAL_ERROR


async def cancel_in_parting(cancel: Awaitable[object]) -> None:
    with anyio.move_on_after(_CANCEL_SECONDS, shield=True), contextlib.suppress(MCPError, OSError):
        await cancel


class Waiter(Ear):
    """`ear` hears the task's progress, and is asked its questions."""

    is_subscription = True

    def __init__(self, remote: Remote, task_id: str, ear: Ear) -> None:
        self.on_status: Callable[[Object], object] = lambda state: None
        self._remote, self._id, self._ear = remote, task_id, ear
        self._state: Object = {}
        self._progress: object = None
        self._messages = 0
        self._began = time.monotonic()
        self._pushed = self._cannot_push = False
        self._stirred = asyncio.Event()
        self._answering: dict[str, asyncio.Task[None]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def result_or_cancel(self) -> Object:
        """For a task whose id nobody else has, so that it would run on for nothing."""
        try:
            with after_running():
                return await self.result()
        except BaseException as error:
            is_over = self._state.get("status") in FINAL
            if not (is_over or isinstance(error, ConnectionClosedError)):
                await cancel_in_parting(self._remote.request("tasks/cancel", {"taskId": self._id}))
            raise

    async def result(self) -> Object:
        """The call's result. Raises its error."""
        listener = None
        try:
            await self._poll()
            while self._state.get("status") not in FINAL:
                listener = listener or asyncio.create_task(self._listen())
                self._answer_questions()
                if await self._is_quiet():
                    await self._poll()
        finally:
            for task in filter(None, (listener, *self._answering.values())):
                if not task.cancel() and not task.cancelled():
                    task.exception()
        if self._state["status"] == "cancelled":
            reason = self._state.get("statusMessage") or "The task was cancelled"
            raise MCPError(codes.TASK_CANCELLED, str(reason), {"taskId": self._id})
        if type(result := self._state.get("result")) is not dict:
            raise read_error(self._state)
        return result

    async def _is_quiet(self) -> bool:
        """Waits for news, or until a poll is due."""
        asked = self._state.get("pollIntervalMs")
        pause = asked / 1000 if isinstance(asked, int | float) else _USUAL_POLL
        if pause > _LONG_POLL:
            pause = min(pause, max(_FIRST_LONG_POLL, time.monotonic() - self._began))
        pause = max(pause, _POLL_BESIDE_PUSH if self._pushed else _SHORTEST_POLL)
        with contextlib.suppress(TimeoutError):
            # Not `wait_for`, which in Python 3.11 drops a cancellation that comes with the news.
            async with asyncio.timeout(min(pause, _OUTAGE_SECONDS)):
                await self._stirred.wait()
        is_quiet = not self._stirred.is_set()
        self._stirred.clear()
        return is_quiet

    async def _poll(self) -> None:
        before = self._state
        state = await self._request("tasks/get", {})
        if state.get("status") is None:
            raise MCPError(codes.INTERNAL_ERROR, "The server's task has no status")
        # What was pushed meanwhile may be newer.
        if self._state is before or state["status"] in FINAL:
            self._take(state)

    async def _request(self, method: str, params: Object) -> Object:
        """Each of these can safely be sent again."""
        remote, backoff, deadline = self._remote, Backoff(), time.monotonic() + _OUTAGE_SECONDS
        tries = _TRIES_AT_AN_INTERNAL_ERROR
        while True:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    return await remote.request(method, {"taskId": self._id, **params})
            except (MCPError, OSError) as error:
                is_internal = isinstance(error, MCPError) and error.code == codes.INTERNAL_ERROR
                tries -= is_internal
                if remote.closed or not (_may_pass(error) or (is_internal and tries)):
                    raise
                if time.monotonic() > deadline:
                    cause = str(error) or "no answer"
                    problem = f"Gave up on the task {self._id} after {_OUTAGE_SECONDS} s: {cause}"
                    raise ConnectionClosedError(problem) from error
                if isinstance(error, TimeoutError):
                    with contextlib.suppress(MCPError, OSError):
                        await remote.check_link(_CANCEL_SECONDS)
            await backoff.wait()

    async def _listen(self) -> None:
        backoff, wanted = Backoff(), {"notifications": {"taskIds": [self._id]}}
        while not self._cannot_push and not self._remote.closed:
            try:
                backoff.connected()
                await self._remote.request("subscriptions/listen", wanted, self)
            except (MCPError, OSError) as error:
                self._cannot_push = not _may_pass(error)
            # Polls take over, and find out whether the task is still there.
            self._pushed = False
            self._stirred.set()
            await backoff.wait()

    def notified(self, method: str, params: Object) -> None:
        if method == ACKNOWLEDGED:
            agreed = params.get("notifications")
            ids = agreed.get("taskIds") if isinstance(agreed, dict) else None
            self._cannot_push = not (isinstance(ids, list) and self._id in ids)
        elif method == NOTICE and params.get("taskId") == self._id:
            # Only now, since a server need not tell of what changed before the stream opened.
            self._pushed = True
            self._take(params)
            self._stirred.set()

    def _take(self, state: Object) -> None:
        before = self._state
        if before.get("status") in FINAL:
            return
        self._state = state
        if any(state.get(key) != before.get(key) for key in ("status", "statusMessage")):
            self.on_status(state)
        meta = state.get("_meta")
        progress = meta.get(PROGRESS_KEY) if isinstance(meta, dict) else None
        if isinstance(progress, dict):
            if progress and progress != self._progress:
                self._ear.notified(PROGRESS, progress)
        elif (progress := state.get("statusMessage")) and progress != self._progress:
            # Another kind of server has no numbers, so its messages are counted.
            self._messages += 1
            self._ear.notified(PROGRESS, {"progress": self._messages, "message": progress})
        self._progress = progress

    def _answer_questions(self) -> None:
        """Raises what a callback raised."""
        questions = self._state.get("inputRequests") or {}
        for key, task in list(self._answering.items()):
            if task.done():
                self._answering.pop(key).result()
            elif key not in questions:
                # It was withdrawn, or answered by another client. A new run may ask it again.
                self._answering.pop(key).cancel()
        for key in (each for each in questions if each not in self._answering):
            task = self._answering[key] = asyncio.create_task(self._answer(key, questions[key]))
            task.add_done_callback(lambda _: self._stirred.set())

    async def _answer(self, key: str, question: Object) -> None:
        # In turn, since a person may be the one to answer.
        async with self._one_at_a_time:
            try:
                answer = await self._ear.asked(question["method"], question.get("params") or {})
            except MCPError as error:
                if error.code != codes.METHOD_NOT_FOUND:
                    raise
                problem = f"The task asks {question['method']}, and this client cannot answer that"
                raise MCPError(codes.MISSING_CAPABILITY, problem, question) from None
        while key in (self._state.get("inputRequests") or ()):
            await self._request("tasks/update", {"inputResponses": {key: answer}})
            await self._poll()
            self._stirred.set()
            # If its worker died just then, the next run asks again and gets the same answer.
            await asyncio.sleep(_ANSWER_AGAIN_SECONDS)


def id_of(created: Object) -> str:
    if type(task_id := created.get("taskId")) is not str:
        raise MCPError(codes.INTERNAL_ERROR, "The server's task has no taskId")
    return task_id


class TaskHandle:
    """A tool call that may still be running. `id` is None if the server answered it at once."""

    def __init__(
        self,
        remote: Remote,
        task_id: str | None,
        result: Object | None = None,
        on_progress: Callback | None = None,
        read: ReadCall = read_call,
    ) -> None:
        self.id = task_id
        self._on_progress = on_progress or (lambda *_: None)
        self._remote = remote
        self._result = result
        self._read = read

    async def status(self) -> types.Task:
        """How it stands now."""
        if self.id is None:
            return types.Task(task_id="", status="completed", result=self._result)
        return read_result(types.Task, await self._remote.request("tasks/get", {"taskId": self.id}))

    async def result(
        self, progress_callback: Callback | None = None, *, status_callback: Callback | None = None
    ) -> types.CallToolResult:
        """Waits for it, and answers its questions. Cancelling this leaves the task running."""
        if self.id is None:
            return await self._read(self._result)
        async with ProgressEar(progress_callback or self._on_progress, self._remote) as ear:
            waiter = Waiter(self._remote, self.id, ear)
            if (tell := status_callback) is not None:
                waiter.on_status = lambda state: ear.relay.put(
                    lambda: tell(read_result(types.Task, state))
                )
            return await self._read(await waiter.result())

    async def cancel(self) -> None:
        """Asks the server to stop it. This does nothing to one that has ended."""
        if self.id is not None:
            await self._remote.request("tasks/cancel", {"taskId": self.id})
