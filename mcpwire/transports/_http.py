"""Reading an HTTP request and writing a whole response, straight on ASGI."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from starlette.types import Receive, Scope, Send

from mcpwire._protocol import framing
from mcpwire._protocol.codes import Refusal, bad_request
from mcpwire._protocol.framing import RequestId
from mcpwire._protocol.headers import Headers
from mcpwire._session.session import Source
from mcpwire.errors import MCPError

HeaderList = Iterable[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]
KEEPALIVE = b": keep-alive\n\n"


class ClientGone(Exception):
    pass


class Accepts(NamedTuple):
    json: bool
    events: bool


def read_headers(scope: Scope) -> Headers:
    headers = dict(scope["headers"])
    if len(headers) != len(scope["headers"]):
        # Joined, a repeated header cannot show a proxy one value and this server another.
        headers = {}
        for name, value in scope["headers"]:
            headers[name] = headers[name] + b", " + value if name in headers else value
    return headers


@functools.lru_cache(maxsize=64)
def accepts(header: bytes | None) -> Accepts:
    verdicts = {}
    for item in (header or b"*/*").lower().translate(None, b" \t").split(b","):
        media_type, *parameters = item.split(b";")
        verdicts[media_type] = not any(p.rstrip(b"0.") == b"q=" for p in parameters)
    anything = verdicts.get(b"*/*", False)
    return Accepts(
        verdicts.get(b"application/json", verdicts.get(b"application/*", anything)),
        verdicts.get(b"text/event-stream", verdicts.get(b"text/*", anything)),
    )


def require_events(headers: Headers) -> None:
    if not accepts(headers.get(b"accept")).events:
        raise bad_request("A GET here opens a stream, so it must accept text/event-stream", 406)


async def respond(send: Send, status: int, body: bytes = b"", extra: HeaderList = ()) -> None:
    # A list, because middleware adds to it.
    if body:
        headers = [JSON, (b"content-length", b"%d" % len(body)), *extra]
    else:
        headers = [*extra] if status == 204 else [(b"content-length", b"0"), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def refuse(send: Send, error: MCPError, request_id: RequestId | None = None) -> None:
    status, headers = (error.status, error.headers) if isinstance(error, Refusal) else (400, ())
    await respond(send, status, framing.error(request_id, error), headers)


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Watch:
    """Calls `end` when the client hangs up, if given `receive`, or when its token expires."""

    def __init__(self, source: Source, end: Callable[[], object], receive: Receive | None = None):
        self.expired = False
        self._end = end
        self._loop = asyncio.get_running_loop()
        self._task = None if receive is None else self._loop.create_task(self._listen(receive))
        self._timer = None
        if source.token is not None and source.token.expires_at is not None:
            self._timer = self._loop.call_later(source.token.expires_at - time.time(), self._expire)

    async def _listen(self, receive: Receive) -> None:
        await disconnected(receive)
        self._end()

    def _expire(self) -> None:
        self.expired = True
        self._end()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        if self._task is not None:
            self._task.cancel()
            # Its traceback leads back here, and that cycle would keep a whole session in memory.
            self._task = None
        if self._timer is not None:
            self._timer.cancel()


class EventStream:
    """An SSE response."""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def start(self, headers: HeaderList = ()) -> None:
        headers = [*STREAM_HEADERS, *headers]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, events: bytes) -> None:
        body = events or KEEPALIVE
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._send({"type": "http.response.body", "body": b""})
        except OSError:
            pass


def events(batch: Iterable[bytes]) -> bytes:
    return b"".join([b"event: message\ndata: %b\n\n" % data for data in batch])


def mount_point(scope: Scope, suffix: str = "") -> str:
    """The endpoint's path as the client sees it, proxy prefix included."""
    root = scope.get("root_path", "").rstrip("/")
    return str(root + route_path(scope).rstrip("/").removesuffix(suffix))


def route_path(scope: Scope) -> str:
    """Servers and frameworks differ on whether `path` includes `root_path`."""
    path: str = scope["path"]
    if root := scope.get("root_path"):
        root = root.rstrip("/")
        return path[len(root) :] if (path + "/").startswith(root + "/") else path
    return path
