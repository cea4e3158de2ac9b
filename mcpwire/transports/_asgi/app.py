"""The network transports as a whole ASGI app, or as routes in someone else's."""

import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.types import Message, Receive, Scope, Send

from mcpwire._protocol.codes import bad_request
from mcpwire._runtime import process
from mcpwire._runtime.runtime import Runtimes
from mcpwire.transports._asgi.driver import Endpoint, deny, respond, route_path
from mcpwire.transports._http import refusal
from mcpwire.transports._http.bearer import WELL_KNOWN
from mcpwire.transports._network import routes

if TYPE_CHECKING:
    from starlette.applications import Starlette


def _endpoints(runtimes: Runtimes, path: str) -> dict[str, Endpoint]:
    suffixes = routes(path, runtimes.settings)
    return {exact: Endpoint(runtimes, suffix) for exact, suffix in suffixes.items()}


class App:
    def __init__(
        self, runtimes: Runtimes, path: str, started: Callable[[], object] | None = None
    ) -> None:
        self._runtimes = runtimes
        self._endpoints = _endpoints(runtimes, path)
        self._path = path
        self._started = started

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.route(scope, receive, send)

    def route(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._lifespan(receive, send)
        if endpoint := self._endpoints.get(route_path(scope).removesuffix("/")):
            return endpoint(scope, receive, send)
        error = bad_request(f"Nothing is here. The MCP endpoint is {self._path}", 404)
        return (respond if scope["type"] == "http" else deny)(refusal(error), scope, receive, send)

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
        # A call on SSE has no HTTP request of its own for the ASGI server to wait for.
        if runtime.closing:
            await runtime.drain()


def mount(runtimes: Runtimes, app: "Starlette", path: str) -> None:
    from starlette.routing import BaseRoute, Route, WebSocketRoute

    added: list[BaseRoute] = []
    for exact, endpoint in _endpoints(runtimes, path).items():
        for each in filter(None, (exact, exact + "/")):
            added.append(Route(each, endpoint, include_in_schema=False))
            if WELL_KNOWN not in each:
                added.append(WebSocketRoute(each, endpoint))
    # First, so that a catch-all, such as static files at "/", does not hide them.
    app.router.routes[:0] = added
    outer = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with outer(app) as state, _serving(runtimes):
            yield state

    app.router.lifespan_context = lifespan
