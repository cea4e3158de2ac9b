"""Tells a listen request how its tasks stand: at first, and after each change."""

import asyncio
import contextlib
from functools import partial

from mcpwire._protocol import framing
from mcpwire._protocol.codes import Refusal
from mcpwire._protocol.revisions import SUBSCRIPTION_KEY
from mcpwire._protocol.tasks import NOTICE
from mcpwire._server.request import Request
from mcpwire._tasks import states
from mcpwire._tasks.board import RETRY_SECONDS, Board

# Unread bytes at which a listener is sent nothing more. Its changes then merge.
_WINDOW = 256 * 1024


class Following:
    def __init__(self, board: Board, request: Request, task_ids: list[str]) -> None:
        self._board = board
        self._channel = request.channel
        # The last revision sent of each task that has not ended.
        self._sent = dict.fromkeys(task_ids, 0)
        self._stale = dict.fromkeys(task_ids)
        self._stirred = asyncio.Event()
        self._leaving = False

    async def tell(self, ending: "asyncio.Future[None]") -> None:
        with contextlib.ExitStack() as stack:
            for task_id in self._sent:
                stack.enter_context(self._board.watching(task_id, partial(self._heard, task_id)))
            teller = self._board.runtime.spawn(self._keep_telling())
            stack.callback(teller.cancel)
            await asyncio.wait([ending, teller], return_when=asyncio.FIRST_COMPLETED)
            runtime = self._board.runtime
            if runtime.closing and runtime.database is None:
                # No other process will know how these tasks end.
                self._leaving = True
                self._stirred.set()
                await asyncio.wait([teller])

    def _heard(self, task_id: str, revision: int | None) -> None:
        if task_id in self._sent and (revision is None or revision > self._sent[task_id]):
            self._stale[task_id] = None
            self._stirred.set()

    async def _keep_telling(self) -> None:
        while self._sent or not self._leaving:
            if not self._stale:
                self._stirred.clear()
                await self._stirred.wait()
                continue
            await self._channel.outbox.room(_WINDOW)
            del self._stale[task_id := next(iter(self._stale))]
            try:
                if not await self._send(task_id):
                    # No notice can say that a task is gone. Its client finds out by asking.
                    return
            except Refusal:
                self._stale[task_id] = None
                await asyncio.sleep(RETRY_SECONDS)

    async def _send(self, task_id: str) -> bool:
        if (sent := self._sent.get(task_id)) is None:
            return True
        if sent == 0:
            await self._board.store.follow(task_id)
        if (task := await self._board.store.load(task_id, whole=True)) is None:
            return False
        if task.revision != sent:
            self._sent[task_id] = task.revision
            params = states.as_sent(task, self._board.runtime.limits.task_ttl)
            params["_meta"][SUBSCRIPTION_KEY] = self._channel.call.id
            self._channel.outbox.send(framing.notification(NOTICE, params))
        if task.place == "ended":
            del self._sent[task_id]
        return True
