"""What HTTP's rules take and give: a request, and a response, a stream or a socket.

The rules touch no socket. A driver, such as `_asgi`, presents the request and sends the answer.
"""

import asyncio
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.codes import Refusal, bad_request
from mcpwire._protocol.framing import RequestId
from mcpwire._runtime.source import Source
from mcpwire._session.outbox import Write
from mcpwire.errors import MCPError

HeaderList: TypeAlias = Sequence[tuple[bytes, bytes]]
# Takes SSE events. No bytes at all ask for a keep-alive.
WriteEvents: TypeAlias = Callable[[bytes], Awaitable[None]]
Frames: TypeAlias = AsyncIterator[tuple[bytes]]

JSON = b"application/json"
KEEPALIVE = b": keep-alive\n\n"


class ClientGone(Exception):
    pass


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

    @abstractmethod
    def location(self) -> Location: ...

    @abstractmethod
    async def body(self, limit: int) -> bytes:
        """Raises `too_large` past the limit, or ClientGone."""

    @abstractmethod
    async def disconnected(self) -> None: ...

    def mount_point(self) -> str:
        """The endpoint's path as the client sees it, proxy prefix included."""
        _, root, path = self.location()
        return root.rstrip("/") + path.rstrip("/").removesuffix(self.suffix)


@dataclass(slots=True)
class Response:
    status: int
    # JSON, or nothing.
    body: bytes = b""
    headers: HeaderList = ()
    # Work that goes on once the client has the whole answer.
    then: Callable[[], Awaitable[None]] | None = None


@dataclass(slots=True)
class Stream:
    # Writes events for as long as it has any, and says whether the connection is still sound.
    produce: Callable[[WriteEvents], Awaitable[bool]]
    headers: HeaderList = ()
    then: Callable[[], Awaitable[None]] | None = None
    # Whether the driver cancels `produce` when the client hangs up.
    ends_with_client: bool = False


@dataclass(slots=True)
class Socket:
    # Returns the code and reason to close with, or None if nothing more can be sent.
    converse: Callable[[Frames, Write], Awaitable[tuple[int, str] | None]]
    # Agreed to if the client offers it.
    subprotocol: str


def refusal(error: MCPError, request_id: RequestId | None = None) -> Response:
    status, headers = (error.status, error.headers) if isinstance(error, Refusal) else (400, ())
    return Response(status, framing.error(request_id, error), headers)


def events(batch: Iterable[bytes]) -> bytes:
    return b"".join([b"event: message\ndata: %b\n\n" % data for data in batch])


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


class Watch:
    """Calls `end` when the request's token expires or, with `hangup`, when its client hangs up."""

    expired = False

    def __init__(self, request: HttpRequest, end: Callable[[], object], *, hangup: bool) -> None:
        self._end = end
        loop, token = asyncio.get_running_loop(), request.token
        if hangup:
            request.cleanups.append(loop.create_task(_after_hangup(request, end)).cancel)
        if token is not None and token.expires_at is not None:
            timer = loop.call_later(token.expires_at - time.time(), self._expire)
            request.cleanups.append(timer.cancel)

    def _expire(self) -> None:
        self.expired = True
        self._end()


async def _after_hangup(request: HttpRequest, end: Callable[[], object]) -> None:
    await request.disconnected()
    end()
