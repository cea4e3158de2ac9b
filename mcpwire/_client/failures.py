"""Why a request failed, whether it may have run, and when to try again."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeAlias, TypeGuard

from mcpwire._log import logger
from mcpwire._protocol import codes, framing
from mcpwire._session.peer import read_error
from mcpwire.errors import ConnectionClosedError, MCPError

Failure: TypeAlias = MCPError | ConnectionClosedError
FAILURES = (MCPError, ConnectionClosedError)

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
# A caller is waiting, so its tries come closer together than a subscription's.
_LONGEST_CALL_DELAY = 1.0
# A connection that lasts this long was a success, not a server that hangs up at once.
_STEADY = 1.0
_LONG_OUTAGE = 30
# A proxy answers 404 while it has no route to a new release.
_PASSING_CLIENT_ERRORS = (404, 408, 429)


class NotDelivered(ConnectionClosedError):
    """The request certainly did not run, so a new connection may take it."""

    may_have_run = False


class Forgotten(NotDelivered):
    """The server no longer knows the session, or the revision."""

    status = 404


class Unanswered(ConnectionClosedError):
    """The server ended its response in good order, with no reply in it."""


class HttpStatus(ConnectionClosedError):
    """An HTTP error that is not an MCP server's own."""

    status: int
    retry_after = 0.0

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def refusal(where: str, status: int, body: bytes, headers: Mapping[str, str]) -> Failure:
    try:
        message = framing.decode(body)
    except MCPError:
        message = None
    error: Failure
    if isinstance(message, dict) and "jsonrpc" in message and "error" in message:
        error = read_error(message)
    else:
        text = " ".join(body[:200].decode(errors="replace").split())
        error = HttpStatus(f"{where} answered HTTP {status}{': ' if text else ''}{text}", status)
        error.retry_after = _seconds_until(headers.get("retry-after", ""))
    error.status, error.challenge = status, headers.get("www-authenticate")
    # mcpwire gives these statuses to a tool's own errors too, and says itself what did not run.
    is_ours = isinstance(error, MCPError) and error.code in codes.OWN
    invites = status == 429 or (status == 503 and "retry-after" in headers)
    if status == 401 or (status == 403 and error.challenge) or (invites and not is_ours):
        error.may_have_run = False
    return error


def _seconds_until(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def is_busy(error: Exception) -> bool:
    """Whether something did answer, and said to come back."""
    is_down = isinstance(error, MCPError) and error.code == codes.UNAVAILABLE
    return is_down or (isinstance(error, FAILURES) and error.status in (429, 503))


def is_transient(error: Exception) -> bool:
    """Whether trying again later may work."""
    if isinstance(error, MCPError):
        return error.code in codes.TRANSIENT or error.data == codes.EXPIRED or is_busy(error)
    if isinstance(error, ConnectionClosedError) and error.status is not None:
        return not 300 <= error.status < 500 or error.status in _PASSING_CLIENT_ERRORS
    return isinstance(error, OSError)


def is_denial(error: Exception | None) -> TypeGuard[Failure]:
    return isinstance(error, FAILURES) and error.status in (401, 403)


@contextlib.contextmanager
def after_running() -> Iterator[None]:
    """For the later requests of one call, whose refusal does not undo the first."""
    try:
        yield
    except FAILURES as error:
        error.may_have_run = True
        raise


def explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


class Backoff:
    """Waits between attempts to reconnect."""

    def __init__(self, longest: float = _LONGEST_DELAY) -> None:
        self._delay, self._longest = _FIRST_DELAY, longest
        self._connected_at: float | None = None

    def connected(self) -> None:
        self._connected_at = time.monotonic()

    def next_delay(self, at_least: float = 0) -> float:
        if self._connected_at is not None and time.monotonic() - self._connected_at > _STEADY:
            self._delay = _FIRST_DELAY
        self._connected_at = None
        # The spread keeps a restarted server from meeting all of its clients at once.
        delay = self._delay * random.uniform(0.5, 1)
        self._delay = min(2 * self._delay, self._longest)
        return max(at_least, delay)

    async def wait(self, at_least: float = 0) -> None:
        await asyncio.sleep(self.next_delay(at_least))


class Outage:
    """Warns once when something that is retried without end has failed for longer than a deploy."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._since: float | None = None

    def note(self, error: Exception) -> None:
        logger.debug("Trying to %s again, after: %s", self._action, error)
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since > _LONG_OUTAGE:
            logger.warning("Still trying to %s: %s", self._action, error)
            self._since = math.inf

    def end(self) -> None:
        self._since = None


class Retries:
    """Waits between attempts at something that must end within `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._backoff = Backoff(_LONGEST_CALL_DELAY)

    async def wait_after(self, error: Exception) -> bool:
        """False, at once, if the error is final or the next try would come too late."""
        delay = self._backoff.next_delay(error.retry_after if isinstance(error, HttpStatus) else 0)
        if not is_transient(error) or time.monotonic() + delay >= self._deadline:
            return False
        await asyncio.sleep(delay)
        return True
