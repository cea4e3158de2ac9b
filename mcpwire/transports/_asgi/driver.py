"""Drives HTTP's rules from ASGI: presents each request to them, and sends what they answer."""

import asyncio
import contextlib

from starlette.types import Message, Receive, Scope, Send

from mcpwire._protocol.codes import too_large
from mcpwire._runtime.process import MARK
from mcpwire._runtime.runtime import Runtimes
from mcpwire.transports._http import (
    JSON,
    KEEPALIVE,
    ClientGone,
    Frames,
    HttpRequest,
    Location,
    Response,
    Socket,
    Stream,
)
from mcpwire.transports._network import Rules
from mcpwire.transports._websocket import POLICY_VIOLATION

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class _Request(HttpRequest):
    scope: Scope

    def __init__(self, scope: Scope, receive: Receive, suffix: str) -> None:
        self.scope, self._receive, self.suffix, self.cleanups = scope, receive, suffix, []
        self.method = scope["method"] if scope["type"] == "http" else None
        self.query = scope.get("query_string", b"")
        self.address = (scope.get("server") or ("",))[0]
        self.headers = headers = dict(scope["headers"])
        if len(headers) != len(scope["headers"]):
            # Joined, a repeated header cannot show a proxy one value and this server another.
            headers.clear()
            for name, value in scope["headers"]:
                headers[name] = headers[name] + b", " + value if name in headers else value

    def location(self) -> Location:
        secure = self.scope.get("scheme") in ("https", "wss")
        return Location(secure, self.scope.get("root_path", ""), route_path(self.scope))

    async def body(self, limit: int) -> bytes:
        chunks, size = [], 0
        while (event := await self._receive())["type"] == "http.request":
            chunks.append(chunk := event.get("body", b""))
            if (size := size + len(chunk)) > limit:
                raise too_large(limit)
            if not event.get("more_body"):
                return b"".join(chunks)
        raise ClientGone

    async def disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


def route_path(scope: Scope) -> str:
    """Servers and frameworks differ on whether `path` includes `root_path`."""
    path: str = scope["path"]
    if root := scope.get("root_path"):
        root = root.rstrip("/")
        return path[len(root) :] if (path + "/").startswith(root + "/") else path
    return path


class Endpoint:
    """The ASGI app of one route."""

    def __init__(self, runtimes: Runtimes, suffix: str) -> None:
        self._rules = Rules(runtimes)
        self._settings = runtimes.settings
        self._suffix = suffix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = _Request(scope, receive, self._suffix)
        scope[MARK] = True
        try:
            answer = await self._rules.answer(request)
            if isinstance(answer, Response):
                await (respond if request.method else deny)(answer, scope, receive, send)
            elif isinstance(answer, Stream):
                await self._stream(answer, scope, receive, send)
            else:
                await _converse(answer, scope, receive, send)
                return
            if answer.then is not None:
                await answer.then()
        except OSError:
            pass
        finally:
            while request.cleanups:
                request.cleanups.pop()()

    async def _stream(self, stream: Stream, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: bytes) -> None:
            await send(
                {"type": "http.response.body", "body": events or KEEPALIVE, "more_body": True}
            )

        limits = self._settings.limits
        if stream.ends_with_client:
            from mcpwire.transports._asgi.sse_response import response_for

            await response_for(stream, write, limits.shutdown_grace, scope, receive, send)
            return
        headers = [*_STREAM_HEADERS, *stream.headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if await stream.produce(write):
            with contextlib.suppress(OSError):
                async with asyncio.timeout(limits.send_timeout):
                    await send({"type": "http.response.body", "body": b""})


async def respond(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    status, body = response.status, response.body
    # A list, because middleware adds to it.
    headers = [] if status == 204 else [(b"content-length", b"%d" % len(body))]
    headers += ((b"content-type", JSON), *response.headers) if body else response.headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def deny(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse a WebSocket with a real HTTP response, or a bare 403 if the server cannot."""

    async def send_denial(message: Message) -> None:
        await send({**message, "type": "websocket." + message["type"]})

    await receive()
    if "websocket.http.response" in (scope.get("extensions") or {}):
        await respond(response, scope, receive, send_denial)
    else:
        await send({"type": "websocket.close", "code": POLICY_VIOLATION})


async def _converse(socket: Socket, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    offered = socket.subprotocol in scope.get("subprotocols", ())
    await send({"type": "websocket.accept", "subprotocol": socket.subprotocol if offered else None})
    gone = False

    async def frames() -> Frames:
        nonlocal gone
        while (event := await receive())["type"] == "websocket.receive":
            text = event.get("text")
            yield (event["bytes"] if text is None else text.encode(),)
        gone = True

    async def write(batch: list[bytes]) -> None:
        # Keep-alives are the ASGI server's pings.
        try:
            for data in batch:
                await send({"type": "websocket.send", "text": data.decode()})
        except RuntimeError as error:
            # How ASGI servers say that they have closed the socket themselves.
            raise ConnectionError from error

    if (closing := await socket.converse(frames(), write)) and not gone:
        with contextlib.suppress(RuntimeError):
            async with asyncio.timeout(1):
                await send({"type": "websocket.close", "code": closing[0], "reason": closing[1]})
