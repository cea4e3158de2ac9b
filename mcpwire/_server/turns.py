"""Who gets the next worker thread.

anyio's limiter alone serves in order of arrival, and forgets a thread whose call was cancelled.
"""

import asyncio
import concurrent.futures
import contextlib
import weakref
from collections import Counter, OrderedDict
from typing import NamedTuple

from mcpwire._log import logger

_WITH_RESERVE = 1.25
_Turn = asyncio.Future[None]
_ByClient = OrderedDict[object, OrderedDict[_Turn, None]]
_by_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Turns]" = (
    weakref.WeakKeyDictionary()
)


class Function(NamedTuple):
    """Stands for a user's callable, which need not be hashable."""

    id: int
    name: str


class Turns:
    """As many as anyio's default limiter has tokens, which a program may change."""

    def __init__(self) -> None:
        from anyio.to_thread import current_default_thread_limiter

        self.limiter = current_default_thread_limiter()
        self._taken = 0
        # By function, the threads that run on though their calls are over.
        self._abandoned: Counter[Function] = Counter()
        # By function and then by client. Whoever has been served goes to the back.
        self._waiting: OrderedDict[Function, _ByClient] = OrderedDict()

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Turns":
        return _by_loop.get(loop) or _by_loop.setdefault(loop, Turns())

    def take_if_free(self) -> bool:
        if self._waiting or self._abandoned or self._taken >= self.limiter.total_tokens:
            return False
        self._taken += 1
        return True

    async def take(self, function: Function, client: object) -> None:
        turn = asyncio.get_running_loop().create_future()
        clients = self._waiting.setdefault(function, OrderedDict())
        clients.setdefault(client, OrderedDict())[turn] = None
        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._forget(function, client, turn)
            else:
                self.give_back()
            raise

    def give_back(self) -> None:
        self._taken -= 1
        if self._waiting:
            self._hand_out()

    def give_back_after(
        self, thread: "concurrent.futures.Future[None] | None", function: Function
    ) -> None:
        """`thread` is one that runs on though its call is over, if there is any."""
        if thread is None or thread.done():
            self.give_back()
        else:
            self._abandon(thread, function)

    def _abandon(self, thread: "concurrent.futures.Future[None]", function: Function) -> None:
        loop, was_hung = asyncio.get_running_loop(), self._is_hung(function)

        def ended() -> None:
            self._abandoned -= Counter([function])
            self.give_back()

        def tell_the_loop(_: object) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(ended)

        self._abandoned[function] += 1
        if self._is_hung(function) and not was_hung:
            logger.warning(
                "%d threads still run %s after their calls were cancelled or timed out. "
                "Its further calls wait until some end",
                self._abandoned[function],
                function.name,
            )
        thread.add_done_callback(tell_the_loop)
        self._hand_out()

    def _is_hung(self, function: Function) -> bool:
        """Such a function leaves the other half of the threads to the rest."""
        return self._abandoned[function] >= self.limiter.total_tokens / 2

    def _may_start(self, function: Function) -> bool:
        most = self.limiter.total_tokens
        if self._taken < most:
            return not self._is_hung(function)
        # A burst may have taken them all before it was seen to hang.
        is_innocent = function not in self._abandoned and any(map(self._is_hung, self._abandoned))
        return is_innocent and self._taken < most * _WITH_RESERVE

    def _hand_out(self) -> None:
        while self._abandoned or self._taken < self.limiter.total_tokens:
            function = next(filter(self._may_start, self._waiting), None)
            if function is None:
                return
            clients = self._waiting[function]
            client, turns = next(iter(clients.items()))
            self._waiting.move_to_end(function)
            clients.move_to_end(client)
            self._forget(function, client, turn := next(iter(turns)))
            if not turn.cancelled():
                self._taken += 1
                turn.set_result(None)

    def _forget(self, function: Function, client: object, turn: _Turn) -> None:
        clients = self._waiting.get(function)
        if clients is not None and turn in clients.get(client, ()):
            del clients[client][turn]
            if not clients[client]:
                del clients[client]
            if not clients:
                del self._waiting[function]
