"""The routes that the three network transports share: guards a request, and picks its transport."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.codes import INVALID_REQUEST, Refusal, not_run, over_limit, shutting_down
from mcpwire._runtime import open_files, process
from mcpwire._runtime.runtime import Runtime, Runtimes
from mcpwire._session.settings import Settings
from mcpwire.errors import MCPError
from mcpwire.transports import _http
from mcpwire.transports._http import CLOSE, Answer, HttpRequest, Response, Socket, bearer, guard
from mcpwire.transports._sse import Sse
from mcpwire.transports._streamable import Streamable
from mcpwire.transports._websocket import upgrade

# Runs a mount's dependencies, and gives the app's refusal if they have one.
AppGuard: TypeAlias = Callable[[Runtime, HttpRequest], Awaitable[Response | None]]

HEALTH = "/health"


def health(runtimes: Runtimes) -> Response:
    """It needs no token and no known Host, since a probe has neither, and so tells nothing else."""
    runtime = runtimes.current()
    if runtime is not None and runtime.draining:
        return Response(503, b'{"status":"draining"}', [CLOSE, (b"cache-control", b"no-store")])
    return Response(200, b'{"status":"ok"}', [(b"cache-control", b"no-store")])


def routes(path: str, settings: Settings) -> dict[str, str]:
    """Each exact path, without its trailing slash, and the `suffix` of the requests to it."""
    if path and not path.startswith("/"):
        raise ValueError(f"The path must start with a slash: {path!r}")
    path = path.rstrip("/")
    described = [] if settings.verifier is None else bearer.metadata_paths(path, settings)
    own = {path + suffix: suffix for suffix in ("", "/sse", "/messages")}
    return own | dict.fromkeys(described, bearer.WELL_KNOWN)


class Network:
    """The network transports' state on one runtime, whichever apps it is mounted in."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        # The requests and streams that are open.
        self._open = 0
        bodies = _http.Bodies(runtime)
        self._streamable = Streamable(runtime, bodies)
        self._sse = Sse(runtime, bodies)
        process.drain_before_asgi_server(runtime)
        runtime.spawn(open_files.watch())

    def answer(self, request: HttpRequest) -> Awaitable[Answer | Socket]:
        runtime, method, suffix = self.runtime, request.method, request.suffix
        # While calls wind down, answers must still reach them, and their streams can be resumed.
        if runtime.closing and not (runtime.sessions and _continues_a_call(request)):
            raise shutting_down()
        if self._open >= (limit := runtime.limits.max_connections):
            raise over_limit("Too many open requests and streams", "max_connections", limit, 503)
        self._open += 1
        request.cleanups.append(self._closed)
        if method == "POST":
            return (self._sse if suffix == "/messages" else self._streamable).post(request)
        if method is None:
            return upgrade(runtime, request)
        if runtime.settings.stateless_http and not (suffix == "/sse" and runtime.bus.shared):
            problem = f"With stateless_http there is no session and no stream, so no {method}"
            raise Refusal(405, INVALID_REQUEST, problem, headers=[(b"allow", b"POST")])
        if suffix != "/messages" and b"mcp-session-id" in request.headers:
            if method == "GET":
                return self._streamable.get(request)
            if method == "DELETE":
                return self._streamable.delete(request)
        elif method == "GET" and suffix == "/sse":
            return self._sse.open(request)
        raise _not_allowed(method)

    def _closed(self) -> None:
        self._open -= 1


class Rules:
    """What a driver calls: from a request to its answer."""

    def __init__(self, runtimes: Runtimes, app_guard: AppGuard | None) -> None:
        self._runtimes = runtimes
        self._app_guard = app_guard
        # The last one used. There is one for each event loop that the app runs on.
        self._network: Network | None = None

    async def answer(self, request: HttpRequest) -> Answer | Socket:
        settings, origin, draining = self._runtimes.settings, None, False
        answer: Answer | Socket
        try:
            guard.check(request, settings)
            origin = request.headers.get(b"origin") if request.method else None
            if request.method == "OPTIONS":
                answer = Response(204, headers=guard.preflight(request.headers))
            elif request.suffix == bearer.WELL_KNOWN and request.method:
                metadata = bearer.metadata(request, settings, self._runtimes.name)
                answer = Response(200, framing.encode(metadata))
            else:
                if (verifier := settings.verifier) is not None:
                    await request.enter_task()
                    request.identify(await bearer.authenticate(request, verifier, settings))
                network, loop = self._network, asyncio.get_running_loop()
                if network is None or network.runtime.loop is not loop or network.runtime.draining:
                    await request.enter_task()
                    network = self._network = await self._find_network()
                    draining = network.runtime.draining
                if network.runtime.bus.shared:
                    await request.enter_task()
                refusal = self._app_guard and await self._app_guard(network.runtime, request)
                if network.runtime.revoked and network.runtime.revoked.bars(request):
                    raise bearer.invalid(request, settings, "The token was revoked")
                answer = refusal or await network.answer(request)
        except MCPError as error:
            # A handler's errors are replies, so one that is raised here came before any.
            if isinstance(error, Refusal) and error.status in (429, 503):
                not_run(error)
            self._runtimes.tally.answered_with(error)
            answer = _http.refusal(error, request.message)
        except _http.ClientGone:
            # Nobody reads this, but middleware takes a missing response for a bug.
            answer = Response(499)
        if draining and not isinstance(answer, Socket) and CLOSE not in answer.headers:
            answer = replace(answer, headers=[*answer.headers, CLOSE])
        if origin and not isinstance(answer, Socket):
            return replace(answer, headers=[*answer.headers, *guard.cors(origin)])
        return answer

    async def _find_network(self) -> Network:
        runtime = await self._runtimes.for_request()
        if Network not in runtime.extensions:
            runtime.extensions[Network] = Network(runtime)
        network: Network = runtime.extensions[Network]
        return network


def _continues_a_call(request: HttpRequest) -> bool:
    method, headers = request.method, request.headers
    resumes = method == "GET" and b"mcp-session-id" in headers and b"last-event-id" in headers
    return resumes or method == "POST"


def _not_allowed(method: str) -> Refusal:
    message = f"This is an MCP endpoint, which takes POST, not {method}"
    if method in ("GET", "DELETE"):
        message += ", unless it has an Mcp-Session-Id. The HTTP+SSE transport is at /sse below it"
    return Refusal(405, INVALID_REQUEST, message, headers=[(b"allow", b"POST")])
