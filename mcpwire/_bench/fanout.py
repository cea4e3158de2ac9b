"""Subscribers, and rounds in which one call reaches them all. Only notices that arrive count."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from time import perf_counter

from mcpwire._bench.caller import REPLY_SECONDS, Caller, Message, result_of
from mcpwire._bench.http import HttpLink, SseLink
from mcpwire._bench.link import BenchError
from mcpwire._protocol import events
from mcpwire._protocol.revisions import SUBSCRIPTION_KEY

Join = Callable[[int, Caller], Awaitable[None]]

AT_ONCE = 64  # clients that come or go together
UPDATED = "notifications/resources/updated"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


def _params_for(id: int | None, notice: Message) -> Message | None:
    """None unless the notice belongs to the subscription that this request opened."""
    try:
        params: Message = notice["params"]
        return params if params.get("_meta", {}).get(SUBSCRIPTION_KEY) == id else None
    except (KeyError, AttributeError):
        return None


async def _agreement(opening: asyncio.Queue[Message]) -> Message:
    try:
        first = await asyncio.wait_for(opening.get(), REPLY_SECONDS)
    except TimeoutError:
        raise BenchError(f"No answer to the subscription in {REPLY_SECONDS} s.") from None
    if "method" not in first:
        raise BenchError(f"The subscription ended at once: {str(result_of(first))[:300]}")
    params: Message = first["params"]
    return params


async def subscribe(caller: Caller, uris: list[str], on_update: Callable[[str], None]) -> None:
    """Subscribe as the caller's era does, and return once the server has agreed."""
    id, is_agreed = None, False
    opening: asyncio.Queue[Message] = asyncio.Queue()

    def on_notice(notice: Message) -> None:
        nonlocal is_agreed
        if (params := _params_for(id, notice)) is None:
            caller.unexpected(notice)
        elif notice["method"] == UPDATED:
            on_update(params.get("uri", ""))
        elif notice["method"] == ACKNOWLEDGED:
            is_agreed = True
            opening.put_nowait(notice)

    def on_end(reply: Message) -> None:
        if is_agreed:
            caller.fail(f"A subscription ended: {str(reply)[:300]}")
        opening.put_nowait(reply)

    caller.on_notice = on_notice
    if caller.stateless:
        params = {"notifications": {"resourceSubscriptions": uris}}
        id = caller.start(caller.template("subscriptions/listen", params), on_end)
        await _agreement(opening)
        return
    for uri in uris:
        await caller.request("resources/subscribe", {"uri": uri})
    if isinstance(link := caller.link, HttpLink):
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                await (link.settle() if isinstance(link, SseLink) else link.listen())
        except TimeoutError:
            raise BenchError(f"The session's stream did not open in {REPLY_SECONDS} s.") from None
        link.trim()  # one socket for each subscriber


async def open_stream(
    caller: Caller, params: Message, on_event: Callable[[Message], None]
) -> Message:
    """Open an `events/stream`, and return what the server granted."""
    id = None
    opening: asyncio.Queue[Message] = asyncio.Queue()

    def on_notice(notice: Message) -> None:
        if (params := _params_for(id, notice)) is None:
            caller.unexpected(notice)
        elif notice["method"] == events.EVENT:
            on_event(params.get("data", {}))
        elif notice["method"] == events.ACTIVE:
            opening.put_nowait(notice)
        elif notice["method"] != events.HEARTBEAT:
            caller.unexpected(notice)

    def on_end(reply: Message) -> None:
        caller.fail(f"A stream ended: {str(reply)[:300]}")
        opening.put_nowait(reply)

    caller.on_notice = on_notice
    id = caller.start(caller.template("events/stream", params), on_end)
    return await _agreement(opening)


@asynccontextmanager
async def crowd(
    callers: Sequence[Caller], join: Join, *, say_goodbye: bool = False
) -> AsyncIterator[None]:
    """Holds the callers open. Without a goodbye, their sessions stay on the server."""
    opened: list[Caller] = []

    async def enter(index: int) -> None:
        opened.append(await callers[index].open())
        await join(index, callers[index])

    def check() -> None:
        if failure := next((caller.failure for caller in callers if caller.failure), ""):
            raise BenchError(failure)

    try:
        for first in range(0, len(callers), AT_ONCE):
            batch = map(enter, range(first, min(len(callers), first + AT_ONCE)))
            # Each is awaited, or one that is still connecting would outlive the clean-up.
            for outcome in await asyncio.gather(*batch, return_exceptions=True):
                if outcome is not None:
                    raise outcome
        check()
        yield
        check()
    finally:
        try:
            for first in range(0, len(opened) * say_goodbye, AT_ONCE):
                await asyncio.gather(*(each.close() for each in opened[first : first + AT_ONCE]))
        finally:
            for caller in callers:
                caller.link.abort()


class Rounds(ABC):
    """One call at a time, so that nothing merges and every subscriber has one notice to hear."""

    def __init__(self, count: int, patience: float) -> None:
        self.latencies: list[float] = []
        self.round = self.waiting = 0
        self.idle_seconds = 0.0
        """Time spent only in waiting for notices that never came."""
        self._patience = patience
        self._last_heard = [0] * count
        self._began = self._last_notice = 0.0
        self._complete = asyncio.Event()

    @abstractmethod
    async def trigger(self, publisher: Caller) -> None:
        """Make the call. It may set `waiting` to 0, if there is nothing to wait for."""

    @abstractmethod
    def missed(self, count: int) -> None:
        """So many subscribers heard nothing of this round."""

    def hear(self, index: int) -> bool:
        """Whether this subscriber was still owed a notice."""
        if not self.waiting or self._last_heard[index] == self.round:
            return False
        self._last_notice = now = perf_counter()
        self.latencies.append(now - self._began)
        self._last_heard[index] = self.round
        self.waiting -= 1
        if not self.waiting:
            self._complete.set()
        return True

    async def run(self, publisher: Caller, seconds: float, at_least: int) -> None:
        end, last = perf_counter() + seconds, self.round + at_least
        while perf_counter() < end or self.round < last:
            self.round, self.waiting = self.round + 1, len(self._last_heard)
            self._complete.clear()
            self._began = perf_counter()
            await self.trigger(publisher)
            returned = perf_counter()
            try:
                if self.waiting:
                    await asyncio.wait_for(self._complete.wait(), self._patience)
            except TimeoutError:
                self.idle_seconds += perf_counter() - max(returned, self._last_notice)
                count, self.waiting = self.waiting, 0
                self.missed(count)
