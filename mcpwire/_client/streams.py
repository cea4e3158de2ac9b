"""Reads a stream of server-sent events, and notices when something on the way has silenced it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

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
# Until it answers a new request, a silent server may only be blocked, and gets this many.
_BLOCKED_CHECKS = 25
# Comments count as keep-alives once this many have come at even intervals. A subscription's stream
# loses nothing by a wrong guess, so it needs fewer, or one that comes late.
_EVEN_COMMENTS, _EVEN_ON_A_SUBSCRIPTION, _MOST_UNEVEN = 3, 2, 1.5
_LATE_COMMENT, _SHORTEST_GAP = 5.0, 0.05


@dataclass
class Cursor:
    """Where a stream has got to, and how long its server wants a client to wait."""

    last_id: str = ""
    retry: float | None = None


class WentSilent(ConnectionClosedError):
    pass


class EventStream:
    """Holds a request and the reading of its response, and ends both if keep-alives stop."""

    # Seconds between keep-alives, once the server has said or shown that it sends them.
    interval: float | None = None
    announced = False

    def __init__(
        self,
        where: str,
        limits: Limits,
        *,
        patience: float | None = None,
        probe: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """A subscription's stream has `patience`: how long it may be silent with no known interval.

        One that carries calls has a `probe`, which ends when the server answers a new request.
        """
        self.chunks = 0
        self._where, self._limits, self._patience, self._probe = where, limits, patience, probe
        self._deadline = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._probing: asyncio.Task[None] | None = None
        self._quiet_checks, self._is_doubted, self._comment_at = 0, False, 0.0
        self._gaps: deque[float] = deque(
            maxlen=_EVEN_COMMENTS if probe else _EVEN_ON_A_SUBSCRIPTION
        )

    async def __aenter__(self) -> Self:
        await self._deadline.__aenter__()
        self._schedule()
        return self

    async def __aexit__(self, *failure: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._probing is not None:
            self._probing.cancel()
        try:
            await self._deadline.__aexit__(*failure)  # type: ignore[arg-type]
        except TimeoutError:
            seconds = (self.silence or 0) * (self._quiet_checks - 1) / _QUIET_CHECKS
            problem = f"The stream from {self._where} was silent for {seconds:.0f} s"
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
        if self._probe is not None and self._quiet_checks == _QUIET_CHECKS - 1:
            self._probing = asyncio.create_task(self._probe())
        # A server that has just woken gets until the next check to send its keep-alive.
        if self._quiet_checks > (_QUIET_CHECKS if self._is_doubted else _BLOCKED_CHECKS):
            self._deadline.reschedule(0)
            return
        self._is_doubted = self._probing is None or self._probing.done()
        self._schedule()

    def events(
        self, response: httpx2.Response, *, watched: bool = True
    ) -> AsyncIterator[httpx2.ServerSentEvent]:
        return read_events(response, self._limits, self._watch(response) if watched else None)

    async def _watch(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        said = None
        with contextlib.suppress(ValueError):
            said = float(response.headers.get(KEEPALIVE_HEADER.decode(), ""))
        self._comment_at, ends_a_line = time.monotonic(), True
        async for chunk in response.aiter_bytes():
            self._quiet_checks, self.chunks = 0, self.chunks + 1
            if self._probing is not None:
                self._probing.cancel()
                self._probing = None
            if said is None:
                if (ends_a_line and chunk.startswith(b":")) or b"\n:" in chunk:
                    self._learn_interval()
                ends_a_line = chunk.endswith((b"\n", b"\r"))
            elif self.interval is None:
                # Not before now: a proxy that holds back the body lets no keep-alive through.
                self.interval, self.announced = said, True
                self._schedule()
            yield chunk

    def _learn_interval(self) -> None:
        gap, self._comment_at = time.monotonic() - self._comment_at, time.monotonic()
        if gap < _SHORTEST_GAP:
            return
        gaps = self._gaps
        gaps.append(gap)
        is_even = len(gaps) == gaps.maxlen and max(gaps) <= _MOST_UNEVEN * min(gaps)
        if is_even or (self._probe is None and gap > _LATE_COMMENT):
            self.interval = max(*gaps, self.interval or 0)
            self._schedule()
