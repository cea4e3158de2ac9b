"""What HTTP's rules take and give: a request, and a response, a stream or a socket.

The rules touch no socket. A driver, `_asgi` or `_direct`, presents the request and sends
the answer.
"""

import asyncio
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.codes import UNAVAILABLE, Refusal, bad_request, quoted, too_large, too_slow
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import CUSTOM, KNOWN_METHODS
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.source import Source
from mcpwire._session import budget
from mcpwire._session.budget import UNCOUNTED, Hold
from mcpwire._session.outbox import Outbox
from mcpwire._session.pump import Pump, Write
from mcpwire._session.settings import Limits
from mcpwire.errors import MCPError, RateLimitError

HeaderList: TypeAlias = Sequence[tuple[bytes, bytes]]
# Takes SSE events. No bytes at all ask for a keep-alive.
WriteEvents: TypeAlias = Callable[[bytes], Awaitable[None]]
Frames: TypeAlias = AsyncIterator[tuple[bytes]]

JSON = b"application/json"
KEEPALIVE = b": keep-alive\n\n"
CLOSE = (b"connection", b"close")
_EVENT = b"event: message\ndata: %b\n\n"
_TICKS_IN_TIMEOUT = 10
_LATE = -1


class ClientGone(Exception):
    pass


class _NoWait:
    __await__: Any = ().__iter__


# Costs less than a coroutine that does nothing.
NO_WAIT: Awaitable[None] = _NoWait()


class Location(NamedTuple):
    secure: bool
    # The prefix that a proxy or an outer app has taken, and the rest of the path.
    root: str
    path: str


class HttpRequest(Source, ABC):
    # None for the opening of a WebSocket.
    method: str | None
    # The part of the path that follows the endpoint's own.
    suffix: str
    query: bytes
    # The address at which it came in.
    address: str
    # The driver calls these when it is done with the request, however that ended; the last first.
    cleanups: list[Callable[[], object]]
    # As much of its JSON-RPC message as is known. A refusal repeats a request's id.
    message: Object | None = None
    # Its body, if that is too small to count and came with its head.
    small_body: bytes | None = None

    @abstractmethod
    def location(self) -> Location: ...

    @abstractmethod
    async def body(self, limits: Limits) -> bytes:
        """Raises what `count_body` does, or ClientGone."""

    @abstractmethod
    def at_hangup(self, end: Callable[[], object]) -> None:
        """Calls `end` if the client goes before the request is over."""

    def enter_task(self) -> Awaitable[None]:
        """A driver may start with no task. Await this before a timeout, Redis or users' code."""
        return NO_WAIT

    @property
    def lasting(self) -> bool:  # type: ignore[override]
        return self.method is None

    def count_body(self, size: int, limits: Limits) -> None:
        """Called as a large body comes in. Raises a refusal if it cannot be held."""
        if size > limits.max_message_bytes:
            raise too_large(limits.max_message_bytes)
        if self.hold is None:
            self.hold = Hold()
            self.cleanups.append(lambda: setattr(self, "hold", None))
        self.hold.resize(size)
        if not budget.has_room(limits.max_buffered_bytes, size, size):
            self.hold.resize(0)
            raise budget.spent(limits.max_buffered_bytes)

    def mount_point(self) -> str:
        """The endpoint's path as the client sees it, proxy prefix included."""
        _, root, path = self.location()
        return root.rstrip("/") + path.rstrip("/").removesuffix(self.suffix)


def joined(fields: HeaderList) -> dict[bytes, bytes]:
    """Joined, a repeated header cannot show a proxy one value and this server another."""
    if len(headers := dict(fields)) == len(fields):
        return headers
    values: dict[bytes, list[bytes]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return {name: b", ".join(each) for name, each in values.items()}


@dataclass(slots=True)
class Response:
    status: int
    body: bytes = b""
    headers: HeaderList = ()
    # Work that goes on once the client has the whole answer.
    then: Callable[[], Awaitable[None]] | None = None
    content_type: tuple[bytes, bytes] = (b"content-type", JSON)


@dataclass(slots=True)
class Stream:
    # Writes events for as long as it has any, and says whether the connection is still sound.
    produce: Callable[[WriteEvents], Awaitable[bool]]
    headers: HeaderList = ()
    then: Callable[[], Awaitable[None]] | None = None
    # If it is there, the driver calls it, or cancels `produce`, when the client hangs up.
    stop: Callable[[], object] | None = None


Answer: TypeAlias = Response | Stream


@dataclass(slots=True)
class Socket:
    # Returns the code and reason to close with, or None if the client has stalled.
    converse: Callable[[Frames, Write], Awaitable[tuple[int, str] | None]]
    # Agreed to if the client offers it.
    subprotocol: str


def refusal(error: MCPError, message: Object | None = None) -> Response:
    request_id = framing.id_of(message) if message and "method" in message else None
    status, headers = own_status(error, message) or (400, ())
    return Response(status, framing.error(request_id, error), headers)


def own_status(error: MCPError, message: Object | None) -> tuple[int, HeaderList] | None:
    if isinstance(error, RateLimitError):
        return 429, [(b"retry-after", b"%d" % error.retry_after)]
    if not isinstance(error, Refusal) or error.status is None:
        return None
    if error.code != UNAVAILABLE:
        return error.status, error.headers
    # A proxy or a client takes this header as leave to send the request again.
    row = KNOWN_METHODS.get(str((message or {}).get("method")), CUSTOM)
    could_run_twice = error.may_have_run and (row.asks or row is CUSTOM)
    return error.status, () if could_run_twice else [*error.headers, (b"retry-after", b"1")]


def events(batch: Sequence[bytes]) -> bytes:
    return _EVENT % (b"\n\nevent: message\ndata: ".join(batch)) if batch else b""


async def deliver(data: bytes, write: WriteEvents, request: HttpRequest, runtime: Runtime) -> bool:
    """One write under a stream's limits. Says whether the connection is still sound."""
    limits = runtime.limits
    outbox = Outbox(limits.max_queued_bytes, limits.max_buffered_bytes)
    outbox.send(data)
    outbox.close()
    pump = Pump(outbox, limits, runtime.pumps, request)
    await pump.run(lambda batch: write(b"".join(batch)))
    return not pump.broken


class Accepts(NamedTuple):
    json: bool
    events: bool


@functools.lru_cache(maxsize=64)
def accepts(header: bytes | None) -> Accepts:
    verdicts = {}
    for item in (header or b"*/*").lower().translate(None, b" \t").split(b","):
        media_type, *parameters = item.split(b";")
        verdicts[media_type] = not any(p.rstrip(b"0.") == b"q=" for p in parameters)
    anything = verdicts.get(b"*/*", False)
    return Accepts(
        verdicts.get(JSON, verdicts.get(b"application/*", anything)),
        verdicts.get(b"text/event-stream", verdicts.get(b"text/*", anything)),
    )


def require_events(request: HttpRequest) -> None:
    if not accepts(request.headers.get(b"accept")).events:
        raise bad_request("A GET here opens a stream, so it must accept text/event-stream", 406)


def at_expiry(request: HttpRequest, end: Callable[[], object]) -> None:
    """Calls `end` if the request outlasts its token."""
    if (token := request.token) is not None and token.expires_at is not None:
        timer = asyncio.get_running_loop().call_later(token.expires_at - time.time(), end)
        request.cleanups.append(timer.cancel)


class Bodies:
    """Reads POSTs. One clock times them all: a timer for each would be a tenth of a quick call."""

    def __init__(self, runtime: Runtime) -> None:
        self._loop = runtime.loop
        self._limits = runtime.limits
        # Each task that is reading, and the tick at which it began.
        self._readers: dict[asyncio.Task[Any], int] = {}
        self._tick = 0
        # A Content-Length with fewer is within the limit.
        self._digits = len(str(self._limits.max_message_bytes))
        runtime.spawn(self._keep_time())

    async def read(self, request: HttpRequest) -> Any:
        headers, limits = request.headers, self._limits
        content_type = headers.get(b"content-type", JSON)
        if content_type != JSON and content_type.split(b";")[0].strip().lower() != JSON:
            found = quoted(content_type.decode("latin-1"))
            raise bad_request(f"Content-Type must be application/json, not {found}", 415)
        limit, length = limits.max_message_bytes, headers.get(b"content-length", b"")
        may_exceed = len(length) >= self._digits and length.isdigit()
        if may_exceed and (len(length) > 18 or int(length) > limit):
            raise too_large(limit)
        # Let go of, since a stream's request may last for days.
        body, request.small_body = request.small_body, None
        if body is None:
            await request.enter_task()
            task = asyncio.current_task(self._loop)
            assert task is not None
            self._readers[task] = self._tick
            try:
                body = await request.body(limits)
            except asyncio.CancelledError:
                if self._readers[task] != _LATE or task.uncancel():
                    raise
                raise too_slow(limits.body_timeout) from None
            finally:
                del self._readers[task]
        try:
            message = framing.decode(body, limits.max_depth)
        except MCPError as error:
            request.message = {"method": "", "id": framing.refused_id(body, error)}
            raise
        if len(body) > UNCOUNTED and request.hold is not None:
            request.hold.resize(budget.size_when_parsed(body, message))
        return message

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(self._limits.body_timeout / _TICKS_IN_TIMEOUT)
            self._tick += 1
            for task, began in self._readers.items():
                if _LATE < began < self._tick - _TICKS_IN_TIMEOUT:
                    self._readers[task] = _LATE
                    task.cancel()
