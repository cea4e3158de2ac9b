"""Keeps a Streamable HTTP session's GET open, on which the server speaks apart from any request."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from mcpwire._client.failures import (
    FAILURES,
    Backoff,
    Failure,
    NotDelivered,
    Outage,
    is_denial,
    is_transient,
)
from mcpwire._client.link import Link
from mcpwire._client.streams import Cursor, WentSilent
from mcpwire._protocol.codes import METHOD_NOT_FOUND
from mcpwire.errors import MCPError

# Some servers hold back the response's head until they have something to say.
_HEAD_SECONDS = 2


class PushStream:
    def __init__(
        self, link: Link, listen: Callable[[Cursor, Callable[[], None]], Awaitable[None]]
    ) -> None:
        """`listen` reads one GET to its end, and calls back once that is a stream."""
        # Whether the server refused the token, so that a later subscription should try afresh.
        self.was_denied = False
        self._link, self._listen = link, listen
        self._cursor, self._backoff = Cursor(), Backoff()
        self._outage = Outage(f"listen to {link.where}")
        self._tried = asyncio.Event()
        self._has_opened = self._is_absent = self._has_gap = False
        self._failure: Failure | None = None

    async def is_there(self) -> bool:
        """False if the server has no such stream. Raises while it is refusing one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_SECONDS):
                await self._tried.wait()
        if self._link.lost.is_set():
            raise NotDelivered(self._link.reason)
        if self._failure is not None and not self._is_absent:
            raise self._failure.with_traceback(None)
        return not self._is_absent

    async def run(self) -> None:
        while not (self._link.lost.is_set() or self._is_absent or self.was_denied):
            try:
                await self._listen(self._cursor, self._opened)
            except FAILURES as error:
                self._failed(error)
            self._has_gap = True
            self._tried.set()
            await self._backoff.wait(at_least=self._cursor.retry or 0)

    def _opened(self) -> None:
        self._has_opened, self._failure = True, None
        self._tried.set()
        self._backoff.connected()
        self._outage.end()
        if self._has_gap:
            self._link.on_gap()

    def _failed(self, error: Failure) -> None:
        link = self._link
        if link.lost.is_set():
            return
        # A server that holds back the head may also be given up as silent, and has refused nothing.
        self._failure = None if isinstance(error, WentSilent) else error
        is_final = not is_transient(error) or error.status in (200, 404, 501)
        if is_denial(error):
            self.was_denied = True
            link.on_deafness(error)
        elif not is_final:
            self._outage.note(error)
        elif not self._has_opened:
            self._is_absent = True
            problem = f"{link.where} does not push changes: {error}"
            link.on_deafness(MCPError(METHOD_NOT_FOUND, problem))
        elif self._cursor.last_id:
            self._cursor.last_id = ""
        else:
            # It has lost the session, or believes that the last stream is still open.
            link.lost.set()
