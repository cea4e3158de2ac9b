"""Reads a stream of server-sent events, and notices when something on the way has silenced it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Self

import httpx2

from mcpwire._client.http import read_events
from mcpwire._protocol.headers import KEEPALIVE_HEADER
from mcpwire._session.settings import Limits
from mcpwire.errors import ConnectionClosedError

# A stream is dead after this many checks in a row have found nothing new. They are counted, not
# timed, so that a pause of this process is not taken for the server's.
_QUIET_CHECKS, _CHECKS_PER_KEEPALIVE = 5, 2
# By then httpx has dropped its idle connections, which may have been silenced too.
_SHORTEST_SILENCE = 5.5
# One comment may be a greeting. It counts as a keep-alive if it comes this late, or is repeated.
_LATE_COMMENT, _SHORTEST_GAP = 5.0, 0.05


class WentSilent(ConnectionClosedError):
    pass


class EventStream:
    """Holds a request and the reading of its response, and ends both if keep-alives stop."""

    # Seconds between keep-alives, once the server has said or shown that it sends them.
    interval: float | None = None
    announced = False

    def __init__(self, where: str, limits: Limits, patience: float | None = None) -> None:
        """`patience` is how long it may be silent until an interval is known."""
        self._where, self._limits, self._patience = where, limits, patience
        self._deadline = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_checks = self._comments = 0
        self._comment_at = self._longest_gap = 0.0

    async def __aenter__(self) -> Self:
        await self._deadline.__aenter__()
        self._schedule()
        return self

    async def __aexit__(self, *failure: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        try:
            await self._deadline.__aexit__(*failure)  # type: ignore[arg-type]
        except TimeoutError:
            problem = f"The stream from {self._where} was silent for {self.silence:g} s"
            raise WentSilent(problem) from None

    @property
    def silence(self) -> float | None:
        """What counts as dead."""
        if self.interval is None:
            return self._patience
        return max(_SHORTEST_SILENCE, self.interval * _QUIET_CHECKS / _CHECKS_PER_KEEPALIVE)

    def _schedule(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (silence := self.silence) is not None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(silence / _QUIET_CHECKS, self._check)

    def _check(self) -> None:
        self._quiet_checks += 1
        if self._quiet_checks > _QUIET_CHECKS:
            self._deadline.reschedule(0)
        else:
            self._schedule()

    def events(
        self, response: httpx2.Response, *, watched: bool = True
    ) -> AsyncIterator[httpx2.ServerSentEvent]:
        return read_events(response, self._limits, self._watch(response) if watched else None)

    async def _watch(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        said = None
        with contextlib.suppress(ValueError):
            said = float(response.headers.get(KEEPALIVE_HEADER.decode(), ""))
        self._comment_at = time.monotonic()
        async for chunk in response.aiter_bytes():
            self._quiet_checks = 0
            if said is None:
                if chunk.startswith(b":") or b"\n:" in chunk:
                    self._learn_interval()
            elif self.interval is None:
                # Not before now: a proxy that holds back the body lets no keep-alive through.
                self.interval, self.announced = said, True
                self._schedule()
            yield chunk

    def _learn_interval(self) -> None:
        gap, self._comment_at = time.monotonic() - self._comment_at, time.monotonic()
        self._comments += gap > _SHORTEST_GAP
        self._longest_gap = max(self._longest_gap, gap)
        if self._comments > 1 or gap > _LATE_COMMENT:
            self.interval = self._longest_gap
            self._schedule()
