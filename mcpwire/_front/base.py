"""What the decorator API, the handler-table API and the bridge have in common."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import CACHEABLE, SESSION_METHODS, STATELESS_METHODS, SUBJECTS
from mcpwire._protocol.topics import LIST_TOPICS, is_uri
from mcpwire._server.completion import Completer
from mcpwire._server.context import Context
from mcpwire._server.engine import Engine
from mcpwire._server.functions import as_async, is_async, registering
from mcpwire._server.middleware import Handler, Middleware
from mcpwire._server.runtime import Runtime
from mcpwire._session.settings import Limits, Settings
from mcpwire.auth import AuthSettings, TokenVerifier
from mcpwire.errors import MCPError
from mcpwire.types import CacheHint, Icon

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.types import ASGIApp

F = TypeVar("F", bound=Callable[..., Any])

_BUILT_IN = {*CACHEABLE, *SUBJECTS, *SESSION_METHODS, *STATELESS_METHODS, "completion/complete"}


class ServerOptions(TypedDict, total=False):
    title: str
    description: str
    website_url: str
    icons: Sequence[Icon]
    lifespan: Callable[[Any], AbstractAsyncContextManager[Any]]
    middleware: Sequence[Middleware]
    cache_hints: Mapping[str, CacheHint]
    experimental_capabilities: Mapping[str, Object]
    extensions: Mapping[str, Object]
    subscriptions: bool
    limits: Limits
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    redis: str | None
    secret: str | Sequence[str]
    token_verifier: TokenVerifier
    auth: AuthSettings


class BaseServer:
    def __init__(
        self,
        name: str,
        version: str | None = None,
        instructions: str | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        if unknown := options.keys() - ServerOptions.__optional_keys__:
            raise TypeError(f"Server has no option {', '.join(sorted(unknown))}")
        if unknown := options.get("cache_hints", {}).keys() - CACHEABLE:
            raise ValueError(f"cache_hints takes {sorted(CACHEABLE)}, not {sorted(unknown)}")
        self.name = name
        settings = Settings(
            limits=options.get("limits"),
            allowed_hosts=options.get("allowed_hosts"),
            allowed_origins=options.get("allowed_origins"),
            redis=options.get("redis"),
            secret=options.get("secret"),
            token_verifier=options.get("token_verifier"),
            auth=options.get("auth"),
        )
        details = {
            "title": options.get("title"),
            "description": options.get("description"),
            "websiteUrl": options.get("website_url"),
            "icons": [Icon.model_validate(icon)._wire() for icon in options.get("icons") or ()],
        }
        info = {"name": name, "version": str(version or "0.0.0")} | _present(details)
        self._engine = engine = Engine(info, settings, pushes=options.get("subscriptions", True))
        engine.instructions = instructions
        engine.cache_hints = options.get("cache_hints", {})
        engine.extra_capabilities = _present(
            {
                "experimental": dict(options.get("experimental_capabilities", {})),
                "extensions": dict(options.get("extensions", {})),
            }
        )
        if lifespan := options.get("lifespan"):
            if inspect.isasyncgenfunction(lifespan):
                lifespan = contextlib.asynccontextmanager(lifespan)
            engine.lifespan = lambda: lifespan(self)
        for layer in options.get("middleware", ()):
            self.middleware(layer)
        self._completer = Completer()

    def middleware(self, function: F) -> F:
        """Wrap every request in `async def function(ctx, call_next)`. The first is outermost."""
        with registering("middleware", function):
            if not is_async(function):
                raise TypeError("it must be async")
            inspect.signature(function).bind("ctx", "call_next")
        self._engine.middleware.append(function)
        for runtime in self._engine.runtimes:
            runtime.rebuild_handler()
        return function

    def method(self, name: str) -> Callable[[F], F]:
        """Answer a custom request with `function(ctx)`, which returns a dict or a model."""

        def register(function: F) -> F:
            with registering("method", function):
                if name in _BUILT_IN or name in self._engine.methods:
                    raise ValueError(f"{name!r} already has a handler")
                inspect.signature(function).bind("ctx")
            run = as_async(function)

            async def handler(ctx: Context[Any]) -> Object:
                result = await run(ctx)
                if isinstance(result, BaseModel):
                    return result.model_dump(mode="json", by_alias=True)
                return dict(result or {})

            self._engine.methods[name] = handler
            return function

        return register

    def notification(self, name: str) -> Callable[[F], F]:
        """Call `function(ctx)` for each notification of this name from a client."""

        def register(function: F) -> F:
            with registering("notification handler", function):
                if name in self._engine.notifications:
                    raise ValueError(f"{name!r} already has a handler")
                inspect.signature(function).bind("ctx")
            self._engine.notifications[name] = as_async(function)
            return function

        return register

    @overload
    def completion(self, function: F, /) -> F: ...
    @overload
    def completion(self, /) -> Callable[[F], F]: ...
    def completion(self, function: F | None = None, /) -> F | Callable[[F], F]:
        """Suggest argument values with `function(ref, argument, context)`."""
        if function is None:
            return self.completion
        with registering("completion handler", function):
            if self._completer.handler is not None:
                raise ValueError("the server already has one")
            inspect.signature(function).bind("ref", "argument", "context")
        self._completer.handler = as_async(function)
        self._offer_completion(self._completer.complete)
        return function

    def _offer_completion(self, handler: Handler) -> None:
        self._engine.methods["completion/complete"] = handler

    def on_subscribe(self, function: F) -> F:
        """Check each subscription with `function(uri, ctx)`, which returns False to refuse it."""
        with registering("subscription hook", function):
            inspect.signature(function).bind("uri", "ctx")
        self._engine.subscription_gates.append(as_async(function))
        return function

    def notify_updated(self, uri: str) -> None:
        """Tell every subscriber of `uri` that it changed. For any task or thread; never waits."""
        uri = str(uri)
        if not is_uri(uri) or not uri.isprintable():
            raise ValueError(f"{uri!r} is not a URI with a scheme, such as config://app")
        self._engine.publish(uri)

    def notify_list_changed(self, kind: str) -> None:
        """Announce a change to "tools", "resources" or "prompts". Registering does so itself."""
        if kind not in LIST_TOPICS:
            raise ValueError(f"The list must be one of {', '.join(LIST_TOPICS)}, not {kind!r}")
        self._engine.publish(LIST_TOPICS[kind])

    def broadcast(self, method: str, params: Object | None = None) -> None:
        """Send a custom notification to every session, at most once. For any task or thread."""
        data = framing.notification(method, params)

        async def share(runtime: Runtime) -> None:
            # The backend has logged that Redis is down.
            with contextlib.suppress(MCPError):
                await runtime.backend.broadcast("notify", {"data": data.decode()})

        def send(runtime: Runtime) -> None:
            runtime.hub.broadcast(data)
            if runtime.backend.shared:
                runtime.spawn(share(runtime))

        for runtime in self._engine.runtimes:
            if not runtime.loop.is_closed():
                runtime.loop.call_soon_threadsafe(send, runtime)

    def flush(self, timeout: float = 5) -> None:
        """Wait until Redis has every update published so far, or raise TimeoutError."""
        if self._engine.settings.redis:
            self._engine.publisher.flush(timeout)

    async def flush_async(self, timeout: float = 5) -> None:
        await asyncio.to_thread(self.flush, timeout)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Hold the server's lifespan open. `mount`, `asgi`, `serve` and `run` do this for you."""
        async with self._engine.running():
            yield

    @property
    def lifespan_context(self) -> Any:
        """What the lifespan yielded, for code with no Context, such as a watcher or a web route."""
        ready = [runtime for runtime in self._engine.runtimes if runtime.ready]
        if len(ready) == 1:
            return ready[0].state
        if not ready:
            raise RuntimeError(f"The server {self.name} is not running")
        with contextlib.suppress(RuntimeError):
            if (runtime := self._engine.current()) in ready:
                return runtime.state
        raise RuntimeError(f"The server {self.name} runs on several event loops, but not this one")

    def asgi(self, path: str = "/mcp") -> "ASGIApp":
        """A whole ASGI app, with Streamable HTTP, WebSocket and SSE under `path`."""
        from mcpwire.transports._app import App

        return App(self._engine, path)

    def mount(self, app: "Starlette", path: str = "/mcp") -> None:
        """Add the three network transports, and the lifespan, to a Starlette or FastAPI app."""
        from mcpwire.transports._app import mount

        mount(self._engine, app, path)

    def serve(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        path: str = "/mcp",
        allowed_tools: Sequence[str] | None = None,
        disallowed_tools: Sequence[str] | None = None,
    ) -> None:
        """Serve the three network transports on one port, until SIGTERM or Ctrl-C."""
        from mcpwire.transports._serve import serve

        self._engine.settings.narrow_tools(allowed_tools, disallowed_tools)
        serve(self._engine, host, port, path)


def _present(values: Object) -> Object:
    return {key: value for key, value in values.items() if value}
