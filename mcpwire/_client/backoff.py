"""Waits between attempts to reconnect."""

import asyncio
import random
import time

_FIRST, _LONGEST = 0.1, 5.0
# A connection that lasts this long was a success, not a server that hangs up at once.
_STEADY = 1.0


class Backoff:
    def __init__(self) -> None:
        self._delay = _FIRST
        self._connected_at: float | None = None

    def connected(self) -> None:
        self._connected_at = time.monotonic()

    async def wait(self, at_least: float = 0) -> None:
        if self._connected_at is not None and time.monotonic() - self._connected_at > _STEADY:
            self._delay = _FIRST
        self._connected_at = None
        # The spread keeps a restarted server from meeting all of its clients at once.
        await asyncio.sleep(max(at_least, self._delay * random.uniform(0.5, 1)))
        self._delay = min(2 * self._delay, _LONGEST)
