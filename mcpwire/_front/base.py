"""What the decorator API and the handler-table API have in common."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from pydantic import BaseModel

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import METHODS
from mcpwire._protocol.topics import LIST_TOPICS, is_uri
from mcpwire._server.context import context_of
from mcpwire._server.definition import Definition, Middleware
from mcpwire._server.dispatch import runtimes_for
from mcpwire._server.functions import as_async, is_async, registering
from mcpwire._server.request import Request
from mcpwire._server.router import Handlers
from mcpwire._session.settings import Limits, Settings
from mcpwire.auth import AuthSettings, TokenVerifier
from mcpwire.types import CacheHint, Icon

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from starlette.types import ASGIApp

F = TypeVar("F", bound=Callable[..., Any])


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
        handlers: Handlers,
        name: str,
        version: str | None,
        instructions: str | None,
        options: ServerOptions,
    ) -> None:
        if unknown := options.keys() - ServerOptions.__optional_keys__:
            raise TypeError(f"Server has no option {', '.join(sorted(unknown))}")
        cacheable = [method for method, row in METHODS.items() if row.cacheable]
        if unknown := options.get("cache_hints", {}).keys() - cacheable:
            raise ValueError(f"cache_hints takes {sorted(cacheable)}, not {sorted(unknown)}")
        self.name = name
        icons = [Icon.model_validate(icon) for icon in options.get("icons") or ()]
        details = {
            "title": options.get("title"),
            "description": options.get("description"),
            "websiteUrl": options.get("website_url"),
            "icons": [*map(framing.from_model, icons)],
        }
        extra = {
            "experimental": dict(options.get("experimental_capabilities", {})),
            "extensions": dict(options.get("extensions", {})),
        }
        lifespan: Any = options.get("lifespan") or (lambda _: contextlib.nullcontext())
        if inspect.isasyncgenfunction(lifespan):
            lifespan = contextlib.asynccontextmanager(lifespan)
        self._handlers = handlers
        self._definition = Definition(
            handlers,
            {"name": name, "version": str(version or "0.0.0")} | _present(details),
            Settings(options),
            lambda: lifespan(self),
            instructions,
            pushes=options.get("subscriptions", True),
            extra_capabilities=_present(extra),
            cache_hints=options.get("cache_hints", {}),
        )
        self._runtimes = runtimes_for(self._definition)
        for layer in options.get("middleware", ()):
            self.middleware(layer)

    def middleware(self, function: F) -> F:
        """Wrap every request in `async def function(ctx, call_next)`. The first is outermost."""
        with registering("middleware", function, "ctx", "call_next"):
            if not is_async(function):
                raise TypeError("it must be async")
        self._definition.middleware.append(function)
        for runtime in self._runtimes.all:
            runtime.dispatch = self._runtimes.new_dispatch()
        return function

    def method(self, name: str) -> Callable[[F], F]:
        """Answer a custom request with `function(ctx)`, which returns a dict or a model."""

        def register(function: F) -> F:
            with registering("method", function, "ctx"):
                if name in METHODS or name in self._handlers.methods:
                    raise ValueError(f"{name!r} already has a handler")
            run = as_async(function)

            async def handler(request: Request) -> Object:
                result = await run(context_of(request))
                if isinstance(result, BaseModel):
                    return result.model_dump(mode="json", by_alias=True)
                return dict(result or {})

            self._handlers.methods[name] = handler
            return function

        return register

    def notification(self, name: str) -> Callable[[F], F]:
        """Call `function(ctx)` for each notification of this name from a client."""

        def register(function: F) -> F:
            with registering("notification handler", function, "ctx"):
                if name in self._handlers.notifications:
                    raise ValueError(f"{name!r} already has a handler")
            run = as_async(function)
            self._handlers.notifications[name] = lambda request: run(context_of(request))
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
        with registering("completion handler", function, "ref", "argument", "context"):
            if self._handlers.completer is not None:
                raise ValueError("the server already has one")
        self._handlers.completer = as_async(function)
        self._handlers.methods["completion/complete"] = self._handlers.complete
        return function

    def on_subscribe(self, function: F) -> F:
        """Check each subscription with `function(uri, ctx)`, which returns False to refuse it."""
        with registering("subscription hook", function, "uri", "ctx"):
            run = as_async(function)
        self._handlers.subscription_hooks.append(lambda uri, request: run(uri, context_of(request)))
        return function

    def notify_updated(self, uri: str) -> None:
        """Tell every subscriber of `uri` that it changed. For any task or thread; never waits."""
        uri = str(uri)
        if not is_uri(uri) or not uri.isprintable():
            raise ValueError(f"{uri!r} is not a URI with a scheme, such as config://app")
        self._runtimes.publish(uri)

    def notify_list_changed(self, kind: str) -> None:
        """Announce a change to "tools", "resources" or "prompts". Registering does so itself."""
        if kind not in LIST_TOPICS:
            raise ValueError(f"The list must be one of {', '.join(LIST_TOPICS)}, not {kind!r}")
        self._runtimes.publish(LIST_TOPICS[kind])

    def broadcast(self, method: str, params: Object | None = None) -> None:
        """Send a custom notification to every session, at most once. For any task or thread."""
        data = framing.notification(method, params)
        self._runtimes.on_each(lambda runtime: runtime.broadcast(data))

    def flush(self, timeout: float = 5) -> None:
        """Wait until Redis has every update published so far, or raise TimeoutError."""
        if self._runtimes.settings.redis:
            self._runtimes.publisher.flush(timeout)

    async def flush_async(self, timeout: float = 5) -> None:
        await asyncio.to_thread(self.flush, timeout)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Hold the server's lifespan open. `mount`, `asgi`, `serve` and `run` do this for you."""
        async with self._runtimes.running():
            yield

    @property
    def lifespan_context(self) -> Any:
        """What the lifespan yielded, for code with no Context, such as a watcher or a web route."""
        ready = [runtime for runtime in self._runtimes.all if runtime.ready]
        if len(ready) == 1:
            return ready[0].state
        if not ready:
            raise RuntimeError(f"The server {self.name} is not running")
        with contextlib.suppress(RuntimeError):
            if (runtime := self._runtimes.current()) in ready:
                return runtime.state
        raise RuntimeError(f"The server {self.name} runs on several event loops, but not this one")

    def asgi(self, path: str = "/mcp") -> "ASGIApp":
        """A whole ASGI app, with Streamable HTTP, WebSocket and SSE under `path`."""
        from mcpwire.transports._asgi.app import App

        return App(self._runtimes, path)

    def mount(self, app: "Starlette", path: str = "/mcp") -> None:
        """Add the three network transports, and the lifespan, to a Starlette or FastAPI app."""
        from mcpwire.transports._asgi.app import mount

        mount(self._runtimes, app, path)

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
        from mcpwire.transports._asgi.serve import serve

        self._runtimes.settings.narrow_tools(allowed_tools, disallowed_tools)
        serve(self._runtimes, host, port, path)


def _present(values: Object) -> Object:
    return {key: value for key, value in values.items() if value}
