"""The ASGI app that the three network transports share."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mcpwire._protocol import framing
from mcpwire._protocol.codes import INVALID_REQUEST, Refusal, bad_request, over_limit, shutting_down
from mcpwire._session.host import Host, Service
from mcpwire._session.session import Source
from mcpwire.errors import MCPError
from mcpwire.transports import _bearer, _guard, _signals, _websocket
from mcpwire.transports._bearer import WELL_KNOWN
from mcpwire.transports._body import Bodies
from mcpwire.transports._http import ClientGone, read_headers, refuse, respond, route_path
from mcpwire.transports._sse import Sse
from mcpwire.transports._streamable import Streamable

if TYPE_CHECKING:
    from starlette.applications import Starlette


class Network:
    """The network transports' state on one host, whichever apps it is mounted in."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.connections = 0
        bodies = Bodies(host)
        self._streamable = Streamable(host, bodies)
        self._sse = Sse(host, bodies)
        _signals.drain_on_exit_signal(host)

    def serve(self, source: Source, receive: Receive, send: Send) -> Awaitable[None]:
        host, method, suffix = self.host, source.scope.get("method"), source.suffix
        # While calls wind down, answers must still reach them, and their streams can be resumed.
        if host.closing and not (host.sessions and _continues_a_call(source)):
            raise shutting_down()
        if self.connections >= (limit := host.limits.max_connections):
            raise over_limit("Too many open requests and streams", "max_connections", limit, 503)
        if method == "POST":
            transport = self._sse if suffix == "/messages" else self._streamable
            return transport.post(source, receive, send)
        if method is None:
            return _websocket.serve(host, source, receive, send)
        if suffix != "/messages" and b"mcp-session-id" in source.headers:
            if method == "GET":
                return self._streamable.get(source, receive, send)
            if method == "DELETE":
                return self._streamable.delete(source, send)
        elif method == "GET" and suffix == "/sse":
            return self._sse.open(source, receive, send)
        raise _not_allowed(method)


class Endpoint:
    """One route: guards the request, then hands it to its transport."""

    def __init__(self, service: Service, suffix: str) -> None:
        self._service = service
        self._suffix = suffix
        # The last one used. There is one for each event loop that the app runs on.
        self._network: Network | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        settings = self._service.settings
        headers = read_headers(scope)
        source = Source(scope, headers, self._suffix)
        scope[_signals.MARK] = True
        try:
            try:
                _guard.check(scope, headers, settings)
                if scope["type"] == "http":
                    if b"origin" in headers:
                        send = _guard.with_cors(send, headers[b"origin"])
                    if scope["method"] == "OPTIONS":
                        return await respond(send, 204, extra=_guard.preflight(headers))
                    if self._suffix == WELL_KNOWN:
                        return await self._describe(source, send)
                if settings.verifier is not None:
                    source.token = await _bearer.authenticate(source, settings.verifier, settings)
                network, loop = self._network, asyncio.get_running_loop()
                if network is None or network.host.loop is not loop or network.host.closing:
                    network = await self._find_network()
                serving = network.serve(source, receive, send)
                network.connections += 1
                try:
                    await serving
                finally:
                    network.connections -= 1
            except MCPError as error:
                if scope["type"] == "http":
                    await refuse(send, error)
                else:
                    await _websocket.deny(scope, receive, send, error)
            except ClientGone:
                # Nobody reads this, but middleware takes a missing response for a bug.
                await respond(send, 499)
        except OSError:
            pass

    async def _describe(self, source: Source, send: Send) -> None:
        body = framing.encode(_bearer.metadata(source, self._service.settings, self._service.name))
        await respond(send, 200, body)

    async def _find_network(self) -> Network:
        host = await self._service.host()
        if Network not in host.extensions:
            host.extensions[Network] = Network(host)
        network: Network = host.extensions[Network]
        self._network = network
        return network


def _continues_a_call(source: Source) -> bool:
    method, headers = source.scope.get("method"), source.headers
    resumes = method == "GET" and b"mcp-session-id" in headers and b"last-event-id" in headers
    return resumes or method == "POST"


def _not_allowed(method: str) -> Refusal:
    message = f"This is an MCP endpoint, which takes POST, not {method}"
    if method in ("GET", "DELETE"):
        message += ", unless it has an Mcp-Session-Id. The HTTP+SSE transport is at /sse below it"
    return Refusal(405, INVALID_REQUEST, message, headers=[(b"allow", b"POST")])


def _routes(service: Service, path: str) -> dict[str, ASGIApp]:
    """Each exact path, without its trailing slash."""
    if path and not path.startswith("/"):
        raise ValueError(f"The path must start with a slash: {path!r}")
    path = path.rstrip("/")
    suffixes = ("", "/sse", "/messages")
    routes: dict[str, ASGIApp] = {path + suffix: Endpoint(service, suffix) for suffix in suffixes}
    if service.settings.verifier is not None:
        for each in _bearer.metadata_paths(path, service.settings):
            routes[each] = Endpoint(service, WELL_KNOWN)
    return routes


class App:
    def __init__(self, service: Service, path: str) -> None:
        self._service = service
        self._routes = _routes(service, path)
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.route(scope, receive, send)

    def route(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._lifespan(receive, send)
        if endpoint := self._routes.get(route_path(scope).removesuffix("/")):
            return endpoint(scope, receive, send)
        error = bad_request(f"Nothing is here. The MCP endpoint is {self._path}", 404)
        if scope["type"] == "http":
            return refuse(send, error)
        return _websocket.deny(scope, receive, send, error)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        failed: Message = {"type": "lifespan.startup.failed"}
        try:
            async with _serving(self._service):
                await send({"type": "lifespan.startup.complete"})
                failed = {"type": "lifespan.shutdown.failed"}
                await receive()
        except Exception:
            await send({**failed, "message": traceback.format_exc()})
        else:
            await send({"type": "lifespan.shutdown.complete"})


@contextlib.asynccontextmanager
async def _serving(service: Service) -> AsyncIterator[None]:
    async with service.running() as host:
        _signals.drain_on_exit_signal(host)
        yield
        # A call on SSE has no HTTP request of its own for the ASGI server to wait for.
        if host.closing:
            await host.drain()


def mount(service: Service, app: "Starlette", path: str) -> None:
    from starlette.routing import BaseRoute, Route, WebSocketRoute

    routes: list[BaseRoute] = []
    for exact, endpoint in _routes(service, path).items():
        for each in filter(None, (exact, exact + "/")):
            routes.append(Route(each, endpoint, include_in_schema=False))
            if WELL_KNOWN not in each:
                routes.append(WebSocketRoute(each, endpoint))
    # First, so that a catch-all, such as static files at "/", does not hide them.
    app.router.routes[:0] = routes
    outer = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with outer(app) as state, _serving(service):
            yield state

    app.router.lifespan_context = lifespan
