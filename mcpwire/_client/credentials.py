"""Where a client gets its bearer token, and a new one when the server refuses that."""

import asyncio
import contextlib
import inspect
import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from mcpwire._client.failures import FAILURES, Failure, HttpStatus, NotDelivered, explain
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

T = TypeVar("T")

# A person may have to find a password and a phone.
SIGN_IN_SECONDS = 300
_MOST_RENEWALS = 3
# In `WWW-Authenticate`: a parameter, or else the scheme that begins a challenge.
_PART = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"((?:\\.|[^"\\])*)"|([^\s,]*)))?')


class OAuthFlowError(HttpStatus):
    """Signing in failed, and trying again as things stand will not help."""

    may_have_run = False

    def __init__(self, message: str) -> None:
        super().__init__(message, 401)


class Challenge(NamedTuple):
    """What a server asks of the next token."""

    # Whether it took the token, and only wants more scopes.
    steps_up: bool = False
    scopes: tuple[str, ...] = ()
    metadata_url: str | None = None


def challenge_in(status: int, header: str | None) -> Challenge | None:
    """None if another token would not help."""
    fields, scheme = {}, ""
    for name, in_quotes, bare in (part.groups() for part in _PART.finditer(header or "")):
        if in_quotes is None and bare is None:
            scheme = name.lower()
        elif scheme == "bearer":
            fields[name.lower()] = re.sub(r"\\(.)", r"\1", in_quotes or bare or "")
    steps_up = fields.get("error") == "insufficient_scope"
    if status != 401 and not (status == 403 and steps_up):
        return None
    scopes = tuple(fields.get("scope", "").split())
    return Challenge(steps_up, scopes, fields.get("resource_metadata"))


def challenge_of(error: Failure) -> Challenge | None:
    """A socket has no 403, so a mcpwire server also names the missing scopes in its error."""
    if (asked := challenge_in(error.status or 0, error.challenge)) is not None:
        return asked
    data = error.data if isinstance(error, MCPError) else None
    scopes = data.get("requiredScopes") if type(data) is dict else None
    return Challenge(True, tuple(map(str, scopes))) if type(scopes) is list else None


class Credentials:
    """Of one server. These have no token."""

    # The extensions that they make the client declare.
    extensions: Object = {}  # noqa: RUF012
    _at_work = 0
    _idle_since = 0.0

    async def token(self) -> str | None:
        return None

    async def renew(self, refused: str | None, challenge: Challenge) -> bool:
        """Whether `token` now gives a better one."""
        return False

    async def release(self) -> None:
        """A client has closed. Work that must not be cut, such as a refresh, finishes first."""

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._at_work += 1
        try:
            yield
        finally:
            self._at_work -= 1
            self._idle_since = time.monotonic()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """A limit on the server's time, which starts again after a sign-in."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            left = seconds if self._at_work else self._idle_since + seconds - time.monotonic()
            if left > 0:
                timer = loop.call_later(left, check)
            else:
                deadline.reschedule(0)

        async with asyncio.timeout(None) as deadline:
            timer = loop.call_later(seconds, check)
            try:
                yield
            finally:
                timer.cancel()


class Renewals:
    """Those of one request. A server that repeats its challenge is not going to be satisfied."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._met: set[Challenge] = set()

    async def meet(self, refused: str | None, challenge: Challenge | None) -> bool:
        if challenge is None or challenge in self._met or len(self._met) == _MOST_RENEWALS:
            return False
        self._met.add(challenge)
        return await self._credentials.renew(refused, challenge)


class Shared(Generic[T]):
    """One run at a time, whose outcome goes to all who ask meanwhile."""

    def __init__(self, *, ends_unheard: bool) -> None:
        """With `ends_unheard`, it is cancelled once nobody waits for it."""
        self._ends_unheard = ends_unheard
        self._task: asyncio.Task[T] | None = None
        self._waiting = 0

    @property
    def running(self) -> "asyncio.Task[T] | None":
        task = self._task
        if task is None or task.done():
            return None
        return task if task.get_loop() is asyncio.get_running_loop() else None

    def start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> "asyncio.Task[T]":
        if (task := self.running) is None:
            task = self._task = asyncio.create_task(work())
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return task

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self.start(work)
        self._waiting += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiting -= 1
            if self._ends_unheard:
                self.end_if_unheard()

    def end_if_unheard(self) -> None:
        if not self._waiting and (task := self.running) is not None:
            task.cancel()
            self._task = None


def checked_token(token: object) -> str:
    """As people paste it, or as a file holds it."""
    if not isinstance(token, str):
        raise TypeError(f"A token is a string, not {type(token).__name__}")
    token = re.sub(r"(?i)^bearer(\s+|$)", "", token.strip())
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("A token must be one line of ASCII, and not empty")
    return token


@contextlib.contextmanager
def getting_a_token() -> Iterator[None]:
    """For users' own code. A failure of the network may pass, and any other is final."""
    try:
        yield
    except (*FAILURES, StopAsyncIteration):
        raise
    except Exception as error:
        libraries = filter(None, map(sys.modules.get, ("httpx", "httpx2")))
        passing = (ConnectionError, TimeoutError, *(each.TransportError for each in libraries))
        kind = NotDelivered if isinstance(error, passing) else OAuthFlowError
        raise kind(f"Cannot get a token: {explain(error)}") from error


class FixedToken(Credentials):
    def __init__(self, token: str) -> None:
        self._token = checked_token(token)

    async def token(self) -> str:
        return self._token


class TokenFunction(Credentials):
    """Asks the function for the first token, and again each time that the server refuses one."""

    def __init__(self, function: Callable[[], Awaitable[str] | str]) -> None:
        self._function = function
        self._token: str | None = None
        self._asking = Shared[str](ends_unheard=True)

    async def token(self) -> str:
        return self._token or await self._asking.run(self._ask)

    async def renew(self, refused: str | None, challenge: Challenge) -> bool:
        if self._token == refused:
            self._token = None
        return await self.token() != refused

    async def _ask(self) -> str:
        with self.working(), getting_a_token():
            async with asyncio.timeout(SIGN_IN_SECONDS):
                given = self._function()
                self._token = checked_token(await given if inspect.isawaitable(given) else given)
        return self._token


class HttpxAuth(Credentials):
    """An `Auth` of httpx or httpx2. It has a flow of its own, which `http.py` drives."""

    def __init__(self, auth: Any) -> None:
        self.flow = auth.async_auth_flow
