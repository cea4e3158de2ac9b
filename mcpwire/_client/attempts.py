"""Decides after each failure of a request whether to send it again, and gets ready to."""

from typing import Protocol

from mcpwire._client.credentials import Renewals, challenge_of
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import Failure, Forgotten, Retries, is_busy, is_transient
from mcpwire._client.link import Link
from mcpwire._protocol.codes import LIMIT_EXCEEDED
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError


class Server(Protocol):
    """A `Remote`, as its requests and subscriptions see it."""

    endpoint: Endpoint
    current: Link | None
    closed: bool

    async def link(self) -> Link: ...
    async def learn_from(self, error: MCPError, method: str) -> bool: ...
    def stamped(self, link: Link, params: Object) -> Object: ...


class Attempts:
    def __init__(self, remote: Server, seconds: float | None = None) -> None:
        endpoint = remote.endpoint
        self._remote = remote
        self._retries = Retries(min(endpoint.retry_seconds, seconds or endpoint.retry_seconds))
        self._renewals = Renewals(endpoint.credentials)
        self._has_learned = self._has_reconnected = False
        self._times_forgotten = 0

    async def go_on_after(self, error: Failure, link: Link | None = None, method: str = "") -> bool:
        remote = self._remote
        if remote.closed:
            return False
        if isinstance(error, MCPError):
            if link is not None and await self._step_up(error, link):
                return True
            if not self._has_learned and await remote.learn_from(error, method):
                self._has_learned = True
                return True
        if error.may_have_run:
            return False
        if isinstance(error, Forgotten):
            # If a new session gets the same answer, that answer means something else.
            # But a stream's session ends with its worker, and a deploy may stop the next one too.
            self._times_forgotten += 1
            return self._times_forgotten <= (3 if link is not None and link.is_socket else 1)
        is_stale = link is not None and link.lost.is_set() and is_transient(error)
        if is_stale and not self._has_reconnected:
            self._has_reconnected = True
            return True
        # A wrong address, or a program that does not start, is best reported at once.
        may_come_back = remote.current is not None and not remote.current.is_process
        was_answered = is_busy(error) or getattr(error, "code", None) == LIMIT_EXCEEDED
        return (may_come_back or was_answered) and await self._retries.wait_after(error)

    async def _step_up(self, error: MCPError, link: Link) -> bool:
        # `Http` has met any challenge that came with a status.
        if error.may_have_run or error.status is not None or not link.is_socket:
            return False
        if has_more := await self._renewals.meet(link.token, challenge_of(error)):
            link.took_new_token()
        return has_more
