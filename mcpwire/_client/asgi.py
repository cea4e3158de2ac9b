"""An ASGI app in this process, reached by HTTP with no port. Its responses arrive as it writes."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from starlette.types import ASGIApp, Message

from mcpwire._log import logger
from mcpwire.errors import ConnectionClosedError

# Pieces of a response that may wait unread before the app's `send` does.
_BUFFERED = 16
# How long a request whose client has left may go on once the last client has.
_PARTING_SECONDS = 1


class _Lifespan:
    """An app's own, on one event loop. All its clients share it, as they would a server's."""

    def __init__(self, app: ASGIApp) -> None:
        self.state: dict[str, Any] = {}
        self.holders = 0
        self.requests: set[asyncio.Task[None]] = set()
        self._told: asyncio.Queue[Message] = asyncio.Queue()
        self._said: asyncio.Queue[Message] = asyncio.Queue()
        self._error: Exception | None = None
        self._task = asyncio.create_task(self._live(app), context=contextvars.Context())
        self.started = asyncio.create_task(self._ask("startup"))

    async def _live(self, app: ASGIApp) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self.state}
        try:
            await app(scope, self._told.get, self._said.put)
        except Exception as error:
            # With no word of a failure first, this is how an app says that it has no lifespan.
            self._error = error
        self._said.put_nowait({"type": "ended"})

    async def _ask(self, step: str) -> None:
        self._told.put_nowait({"type": f"lifespan.{step}"})
        if (answer := await self._said.get())["type"].endswith(".failed"):
            await asyncio.wait([self._task], timeout=_PARTING_SECONDS)
            problem = f"The app's {step} failed: {answer.get('message', '')}"
            raise self._error or ConnectionClosedError(problem)

    async def stop(self) -> None:
        try:
            if self.requests:
                await asyncio.wait(self.requests, timeout=_PARTING_SECONDS)
            for task in [*self.requests]:
                task.cancel()
            await asyncio.gather(*self.requests, return_exceptions=True)
            if self.started.done() and not self._task.done():
                await self._ask("shutdown")
        finally:
            self.started.cancel()
            self._task.cancel()
            await asyncio.wait([self._task])


_lifespans: dict[tuple[int, asyncio.AbstractEventLoop], _Lifespan] = {}


class HostedApp:
    _lifespan: _Lifespan

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def url(self, path: str, transport: str | None) -> str:
        path = "/" + path.lstrip("/")
        if transport == "sse" and not path.partition("?")[0].endswith("/sse"):
            before, mark, query = path.partition("?")
            path = f"{before.rstrip('/')}/sse{mark}{query}"
        return f"http://localhost{path}"

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        key = (id(self._app), asyncio.get_running_loop())
        self._lifespan = lifespan = _lifespans[key] = _lifespans.get(key) or _Lifespan(self._app)
        lifespan.holders += 1
        try:
            await asyncio.shield(lifespan.started)
            yield
        finally:
            lifespan.holders -= 1
            if not lifespan.holders:
                del _lifespans[key]
                await lifespan.stop()

    def transport(self) -> httpx2.AsyncBaseTransport:
        return _Transport(self._app, self._lifespan)


class _Transport(httpx2.AsyncBaseTransport):
    """httpx's own waits for the end of a response, which a stream never reaches."""

    def __init__(self, app: ASGIApp, lifespan: _Lifespan) -> None:
        self._app, self._lifespan = app, lifespan

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": url.scheme,
            "path": url.path,
            "raw_path": url.raw_path.partition(b"?")[0],
            "root_path": "",
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            "client": ("127.0.0.1", 0),
            "server": (url.host, 80),
            "state": dict(self._lifespan.state),
        }
        exchange = _Exchange(await request.aread())
        task = asyncio.create_task(exchange.run(self._app, scope), context=contextvars.Context())
        self._lifespan.requests.add(task)
        task.add_done_callback(self._lifespan.requests.discard)
        try:
            head = await exchange.next_message()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx2.Response(head["status"], headers=head.get("headers", []), stream=exchange)


class _Exchange(httpx2.AsyncByteStream):
    def __init__(self, body: bytes) -> None:
        self._body: bytes | None = body
        self._sent: asyncio.Queue[Message | None] = asyncio.Queue(_BUFFERED)
        self._left = asyncio.Event()

    async def run(self, app: ASGIApp, scope: dict[str, Any]) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            logger.exception("The app failed on %s %s", scope["method"], scope["path"])
        await self._send(None)

    async def _receive(self) -> Message:
        if (body := self._body) is not None:
            self._body = None
            return {"type": "http.request", "body": body}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message | None) -> None:
        if not self._left.is_set():
            await self._sent.put(message)

    async def next_message(self) -> Message:
        if (message := await self._sent.get()) is None:
            raise httpx2.RemoteProtocolError("the app ended without a whole response")
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self.next_message()
            more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._left.set()
        while not self._sent.empty():
            self._sent.get_nowait()
