"""Drives HTTP's rules from ASGI, as a whole app or as routes in someone else's."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.types import Message, Receive, Scope, Send

from mcpwire._protocol.codes import bad_request, too_large
from mcpwire._protocol.headers import KEEPALIVE_HEADER
from mcpwire._runtime import process
from mcpwire._runtime.port import MARK
from mcpwire._runtime.runtime import Runtimes
from mcpwire.transports import _browser, _http
from mcpwire.transports._asgi import browsers
from mcpwire.transports._http import HttpRequest, Location, Response, Socket, Stream
from mcpwire.transports._http.bearer import WELL_KNOWN
from mcpwire.transports._network import HEALTH, AppGuard, Rules, health, routes
from mcpwire.transports._websocket import POLICY_VIOLATION

if TYPE_CHECKING:
    from starlette.applications import Starlette

Started = Callable[[], object]


_EMPTY = (b"content-length", b"0")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class AsgiRequest(HttpRequest):
    scope: Scope
    _peeked: bytes | None = None

    def __init__(self, scope: Scope, receive: Receive, suffix: str) -> None:
        self.scope, self._receive, self.suffix = scope, receive, suffix
        self.cleanups = []
        self.method = scope["method"] if scope["type"] == "http" else None
        if self.method is None:
            browsers.move_token(scope)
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
        if self._peeked is not None:
            return self._peeked
        chunks, size = [], 0
        while (event := await self._receive())["type"] == "http.request":
            chunks.append(chunk := event.get("body", b""))
            if (size := size + len(chunk)) > limit:
                raise too_large(limit)
            if not event.get("more_body"):
                return b"".join(chunks)
        raise _http.ClientGone

    async def peek(self, limit: int) -> bytes:
        self._peeked = await self.body(limit) if self.method == "POST" else b""
        return self._peeked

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


class Driver:
    """The ASGI app of one route. It presents each request to the rules, and sends their answer."""

    def __init__(self, runtimes: Runtimes, suffix: str, rules: Rules | _browser.Files) -> None:
        self._rules = rules
        self._settings = runtimes.settings
        self._suffix = suffix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = AsgiRequest(scope, receive, self._suffix)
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
            body = events or _http.KEEPALIVE
            await send({"type": "http.response.body", "body": body, "more_body": True})

        limits = self._settings.limits
        # From this a client can tell a quiet stream from one that a proxy has silenced.
        stream.headers = [*stream.headers, (KEEPALIVE_HEADER, b"%g" % limits.keepalive_interval)]
        if stream.ends_with_client:
            from mcpwire.transports._asgi.sse_response import response_for

            await response_for(stream, write, limits.shutdown_grace + 1, scope, receive, send)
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
    if body:
        headers = [response.content_type, (b"content-length", b"%d" % len(body)), *response.headers]
    else:
        headers = [*response.headers] if status in (204, 304) else [_EMPTY, *response.headers]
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

    async def frames() -> _http.Frames:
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

    closing = await socket.converse(frames(), write)
    # Older uvicorn releases keep even a stalled socket open unless the app tries to close it.
    code, reason = closing or (POLICY_VIOLATION, "The client did not read its messages")
    if not gone:
        with contextlib.suppress(RuntimeError):
            async with asyncio.timeout(1 if closing else 0):
                await send({"type": "websocket.close", "code": code, "reason": reason})


def _drivers(runtimes: Runtimes, path: str, guard: AppGuard | None = None) -> dict[str, Driver]:
    suffixes = routes(path, runtimes.settings)
    return {at: Driver(runtimes, suffix, Rules(runtimes, guard)) for at, suffix in suffixes.items()}


def _file_drivers(runtimes: Runtimes, path: str, *, home: bool = False) -> dict[str, Driver]:
    """With `home`, the site's root leads to the console."""
    settings = runtimes.settings
    suffixes = _browser.routes(path, settings) | ({"/": "/"} if home and settings.console else {})
    files = _browser.Files(settings, path)
    return {exact: Driver(runtimes, suffix, files) for exact, suffix in suffixes.items()}


class App:
    def __init__(self, runtimes: Runtimes, path: str, started: Started | None = None) -> None:
        self._runtimes = runtimes
        self._drivers = _drivers(runtimes, path)
        self._files = _file_drivers(runtimes, path, home=True)
        self._path = path
        self._started = started

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.route(scope, receive, send)

    def route(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._lifespan(receive, send)
        path = route_path(scope) if scope.get("root_path") else scope["path"]
        if driver := self._drivers.get(path.removesuffix("/")):
            return driver.__call__(scope, receive, send)
        if (driver := self._files.get(path or "/")) and scope.get("method") in ("GET", "HEAD"):
            custom = self._runtimes.custom_routes
            if not browsers.is_taken(custom, scope, self._path, path or "/"):
                return driver.__call__(scope, receive, send)
        if self._runtimes.custom_routes and scope["type"] == "http":
            return self._custom(scope, receive, send)
        return self._not_found(scope, receive, send)

    def _custom(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        from starlette.middleware.exceptions import ExceptionMiddleware
        from starlette.routing import Router

        router = Router(self._runtimes.custom_routes, default=self._not_found)
        return ExceptionMiddleware(router)(scope, receive, send)

    def _not_found(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("method") in ("GET", "HEAD") and route_path(scope).rstrip("/") == HEALTH:
            return respond(health(self._runtimes), scope, receive, send)
        error = bad_request(f"Nothing is here. The MCP endpoint is {self._path}", 404)
        refuse = respond if scope["type"] == "http" else deny
        return refuse(_http.refusal(error), scope, receive, send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        failed: Message = {"type": "lifespan.startup.failed"}
        try:
            async with _serving(self._runtimes):
                if self._started is not None:
                    self._started()
                await send({"type": "lifespan.startup.complete"})
                failed = {"type": "lifespan.shutdown.failed"}
                await receive()
        except Exception:
            await send({**failed, "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})


@contextlib.asynccontextmanager
async def _serving(runtimes: Runtimes) -> AsyncIterator[None]:
    async with runtimes.running() as runtime:
        process.drain_before_asgi_server(runtime)
        yield
        # A task, or a call on SSE, has no HTTP request of its own for the ASGI server to wait for.
        if runtime.closing or (runtime.on_drain and runtime.holders == 1):
            await runtime.drain()


def mount(
    runtimes: Runtimes,
    app: "Starlette",
    path: str,
    guard: AppGuard | None,
    starting: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """`starting` is held while the app's own lifespan begins."""
    from starlette.routing import BaseRoute, Route, WebSocketRoute

    added: list[BaseRoute] = []
    for exact, driver in _drivers(runtimes, path, guard).items():
        for each in filter(None, (exact, exact + "/")):
            added.append(Route(each, driver, include_in_schema=False))
            if WELL_KNOWN not in each:
                added.append(WebSocketRoute(each, driver))
    added += browsers.yielding_routes(app, path, _file_drivers(runtimes, path))
    # First, so that a catch-all, such as static files at "/", does not hide them.
    app.router.routes[:0] = added
    outer = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            with starting():
                state = await stack.enter_async_context(outer(app))
            runtimes.settings.app_state = state or {}
            await stack.enter_async_context(_serving(runtimes))
            yield state

    app.router.lifespan_context = lifespan
