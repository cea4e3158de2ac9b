"""A server's definition: its method table and hooks, and its runtime on each event loop."""

import asyncio
import contextlib
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, TypeAlias

from mcpwire._backends.memory import Records
from mcpwire._protocol.codes import unavailable
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import LIST_TOPICS
from mcpwire._push.watchers import Watcher
from mcpwire._server import handshake, subscriptions
from mcpwire._server.context import Context
from mcpwire._server.middleware import Handler, Middleware
from mcpwire._server.runtime import Runtime
from mcpwire._session.settings import Settings
from mcpwire.types import CacheHint

if TYPE_CHECKING:
    from mcpwire._backends.publisher import Publisher

logger = logging.getLogger("mcpwire")

Listener: TypeAlias = Callable[[Context[Any]], Awaitable[Any]]


class Engine:
    def __init__(self, info: Object, settings: Settings, *, pushes: bool) -> None:
        self.name: str = info["name"]
        self.info = info
        self.settings = settings
        self.pushes = pushes
        self.instructions: str | None = None
        self.extra_capabilities: Object = {}
        self.cache_hints: Mapping[str, CacheHint] = {}
        self.lifespan: Callable[[], AbstractAsyncContextManager[Any]] = contextlib.nullcontext
        self.middleware: list[Middleware] = []
        self.methods: dict[str, Handler] = {
            "initialize": handshake.initialize,
            "server/discover": handshake.discover,
            "ping": handshake.ping,
            "logging/setLevel": handshake.set_level,
            "subscriptions/listen": subscriptions.listen,
        }
        if pushes:
            self.methods["resources/subscribe"] = subscriptions.subscribe
            self.methods["resources/unsubscribe"] = subscriptions.unsubscribe
        self.notifications: dict[str, Listener] = {}
        self.other_methods: Handler | None = None
        self.other_notifications: Listener | None = None
        self.subscription_gates: list[Callable[[str, Context[Any]], Awaitable[bool | None]]] = []
        self.find_watcher: Callable[[str], Watcher | None] = lambda uri: None
        self.records: Records = OrderedDict()
        self.process_secret = secrets.token_urlsafe(32)
        # Replaced, never changed, so that any thread can read it.
        self.runtimes: tuple[Runtime, ...] = ()
        self._publisher: Publisher | None = None
        self._lock = threading.Lock()

    @property
    def identity(self) -> Object:
        """Goes with every stateless result, so it leaves out icons and descriptions."""
        return {"name": self.info["name"], "version": self.info["version"]}

    def introduction(self) -> Object:
        capabilities: Object = {"logging": {}}
        for kind in LIST_TOPICS:
            if f"{kind}/list" in self.methods:
                capabilities[kind] = {"listChanged": self.pushes}
        if "resources" in capabilities:
            capabilities["resources"]["subscribe"] = "resources/subscribe" in self.methods
        if "completion/complete" in self.methods:
            capabilities["completions"] = {}
        said = {} if self.instructions is None else {"instructions": self.instructions}
        return {"capabilities": capabilities | self.extra_capabilities, **said}

    def pushing(self) -> set[str]:
        """The lists whose changes are announced, and "subscribe" if those of resources are."""
        kinds = {kind for kind in LIST_TOPICS if self.pushes and f"{kind}/list" in self.methods}
        return kinds | {"subscribe"} if "resources/subscribe" in self.methods else kinds

    def publish_here(self, topic: str) -> None:
        for runtime in self.runtimes:
            runtime.hub.publish(topic)

    def publish(self, topic: str) -> None:
        self.publish_here(topic)
        if self.settings.redis:
            self.publisher.publish(topic)

    @property
    def publisher(self) -> "Publisher":
        with self._lock:
            if self._publisher is None:
                try:
                    from mcpwire._backends.publisher import Publisher
                except ImportError:
                    raise ImportError("Redis needs mcpwire's extra 'redis' (redis-py)") from None
                self._publisher = Publisher(self.settings.redis or "", self.name)
            return self._publisher

    def current(self) -> Runtime | None:
        loop = asyncio.get_running_loop()
        for runtime in self.runtimes:
            if runtime.loop is loop:
                return runtime
        return None

    def _launch(self, replacing: Runtime | None) -> Runtime:
        runtime = Runtime(self)
        with self._lock:
            kept = (r for r in self.runtimes if r is not replacing and not r.loop.is_closed())
            self.runtimes = (*kept, runtime)
        return runtime

    def forget(self, runtime: Runtime) -> None:
        with self._lock:
            self.runtimes = tuple(each for each in self.runtimes if each is not runtime)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Runtime]:
        runtime = self.current()
        if runtime is None or runtime.closing:
            runtime = self._launch(replacing=runtime)
        runtime.holders += 1
        try:
            await runtime.started()
            yield runtime
        finally:
            runtime.holders -= 1
            if not runtime.holders and not runtime.unheld:
                await runtime.finish()

    async def host(self) -> Runtime:
        runtime = self.current()
        if runtime is None:
            runtime = self._launch(replacing=None)
            runtime.unheld = True
        if not runtime.ready:
            try:
                await runtime.started()
            except Exception:
                logger.exception("The server %s failed to start", self.name)
                raise unavailable("The server failed to start") from None
        return runtime
