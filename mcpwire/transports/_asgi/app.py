"""Drives HTTP's rules from ASGI, as a whole app or as routes in someone else's."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.types import Message, Receive, Scope, Send

from mcpwire._protocol.codes import bad_request
from mcpwire._runtime import process
from mcpwire._runtime.port import MARK
from mcpwire._runtime.runtime import Runtime, Runtimes
from mcpwire.transports import _browser, _http
from mcpwire.transports._asgi import browsers
from mcpwire.transports._asgi.request import AsgiRequest, route_path
from mcpwire.transports._http import Response, Socket, Stream, sending
from mcpwire.transports._http.bearer import WELL_KNOWN
from mcpwire.transports._http.sending import PIECE
from mcpwire.transports._network import HEALTH, AppGuard, Rules, health, routes
from mcpwire.transports._websocket import POLICY_VIOLATION

if TYPE_CHECKING:
    from starlette.applications import Starlette

Started = Callable[[], object]


class Driver:
    """The ASGI app of one route. It presents each request to the rules, and sends their answer."""

    def __init__(self, runtimes: Runtimes, suffix: str, rules: Rules | _browser.Files) -> None:
        self._rules = rules
        self._runtimes = runtimes
        self._suffix = suffix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = AsgiRequest(scope, receive, self._suffix)
        scope[MARK] = True
        try:
            answer = await self._rules.answer(request)
            if type(answer) is Response and len(answer.body) <= PIECE and request.method:
                await send(_start_of(answer))
                await send({"type": "http.response.body", "body": answer.body})
            elif isinstance(answer, Socket):
                await _converse(answer, request, send)
                return
            elif isinstance(answer, Stream):
                await self._stream(answer, request, send)
            elif len(answer.body) > PIECE and (runtime := self._runtimes.current()):
                await _respond_in_pieces(answer, request, send, runtime)
            else:
                await (respond if request.method else deny)(answer, scope, receive, send)
            if answer.then is not None:
                await answer.then()
        except OSError:
            pass
        finally:
            while request.cleanups:
                request.cleanups.pop()()

    async def _stream(self, stream: Stream, request: AsgiRequest, send: Send) -> None:
        def write(events: bytes) -> Awaitable[None]:
            if len(events) > PIECE:
                return request.send_in_pieces(events, send)
            body = events or _http.KEEPALIVE
            return send({"type": "http.response.body", "body": body, "more_body": True})

        limits, scope, receive = self._runtimes.settings.limits, request.scope, request.receive
        if stream.stop is not None:
            from mcpwire.transports._asgi.sse_response import response_for

            stream.headers = [*stream.headers, sending.keepalive_header(limits)]
            await response_for(stream, write, limits.shutdown_grace + 1, scope, receive, send)
            return
        headers = sending.stream_headers(stream, limits)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if await stream.produce(write):
            await _end_body(send, limits.send_timeout)


async def _end_body(send: Send, timeout: float) -> None:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(timeout):
            await send({"type": "http.response.body", "body": b""})


async def _respond_in_pieces(
    response: Response, request: AsgiRequest, send: Send, runtime: Runtime
) -> None:
    """The ASGI server would take a whole body at once, and hold it for as long as it is unread."""

    async def write(body: bytes) -> None:
        await send(_start_of(response))
        await request.send_in_pieces(body, send)

    if await _http.deliver(response.body, write, request, runtime):
        await _end_body(send, runtime.limits.send_timeout)


async def respond(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    await send(_start_of(response))
    await send({"type": "http.response.body", "body": response.body})


def _start_of(response: Response) -> Message:
    headers = sending.response_headers(response)
    return {"type": "http.response.start", "status": response.status, "headers": headers}


async def deny(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse a WebSocket with a real HTTP response, or a bare 403 if the server cannot."""

    async def send_denial(message: Message) -> None:
        await send({**message, "type": "websocket." + message["type"]})

    await receive()
    if "websocket.http.response" in (scope.get("extensions") or {}):
        await respond(response, scope, receive, send_denial)
    else:
        await send({"type": "websocket.close", "code": POLICY_VIOLATION})


async def _converse(socket: Socket, request: AsgiRequest, send: Send) -> None:
    scope, receive = request.scope, request.receive
    await receive()
    offered = socket.subprotocol in scope.get("subprotocols", ())
    await send({"type": "websocket.accept", "subprotocol": socket.subprotocol if offered else None})
    gone = False

    async def frames() -> _http.Frames:
        nonlocal gone
        while (event := await receive())["type"] == "websocket.receive":
            yield (event["bytes"] if event.get("text") is None else event["text"].encode(),)
            # Or each socket would keep its last message.
            del event
        gone = True

    async def write(batch: list[bytes]) -> None:
        # Keep-alives are the ASGI server's pings.
        if not batch or request.send_small(batch):
            return
        try:
            # Each is let go as it is sent, since the ASGI server keeps a copy.
            batch.reverse()
            while batch:
                if is_large := len(batch[-1]) > PIECE:
                    request.expect_large_write()
                await send({"type": "websocket.send", "text": batch.pop().decode()})
                if is_large:
                    await request.drained()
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
