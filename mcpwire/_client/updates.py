"""What `subscribe` and `watch` yield: the URIs that have changed, or their contents."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self

from mcpwire import types
from mcpwire._client.failures import FAILURES, Backoff, is_busy, is_transient
from mcpwire._client.follow import Follower
from mcpwire._protocol import codes
from mcpwire.errors import MCPError

# A read that breaks the connection each time must not be tried for ever.
_MOST_CUT_READS = 5


class Updates:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._unread: dict[str, None] = {}
        self._stirred = asyncio.Event()
        follower.on_change, follower.on_end = self.add, self._stirred.set

    def add(self, uri: str) -> None:
        self._unread[uri] = None
        self._stirred.set()

    def check(self) -> None:
        """Raises what has ended the subscription."""
        if self._follower.error is not None:
            raise self._follower.error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not self._unread:
            self.check()
            self._stirred.clear()
            await self._stirred.wait()
        uri = next(iter(self._unread))
        del self._unread[uri]
        return uri


class Contents:
    def __init__(
        self, updates: Updates, read: Callable[[str], Awaitable[types.ReadResourceResult]]
    ) -> None:
        self._updates = updates
        self._read = read

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, types.ReadResourceResult | None]:
        uri = await anext(self._updates)
        try:
            return uri, await self._insist(uri)
        except (asyncio.CancelledError, TimeoutError):
            # Whoever asks again still gets this change.
            self._updates.add(uri)
            raise

    async def _insist(self, uri: str) -> types.ReadResourceResult | None:
        backoff, cuts = Backoff(), 0
        while True:
            try:
                return await self._read(uri)
            except FAILURES as error:
                if isinstance(error, MCPError) and codes.is_not_found(error):
                    return None
                is_outage = is_busy(error) or not (
                    isinstance(error, MCPError) and error.may_have_run
                )
                cuts += error.may_have_run and error.status is None
                if not (is_outage and is_transient(error)) or cuts == _MOST_CUT_READS:
                    raise
                said = getattr(error, "data", None)
            pause = said.get("retryAfter") if isinstance(said, dict) else None
            self._updates.check()
            await backoff.wait(pause if isinstance(pause, int) else 0)
