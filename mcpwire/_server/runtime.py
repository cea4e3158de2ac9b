"""A server's life on one event loop: its lifespan, its backend and its subscribers."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mcpwire._backends.memory import Backend
from mcpwire._protocol.framing import Object
from mcpwire._push.hub import Hub
from mcpwire._push.watchers import Watchers
from mcpwire._server.dispatch import dispatch
from mcpwire._server.middleware import Handler, build_handler
from mcpwire._session.host import Host
from mcpwire._session.session import Session

if TYPE_CHECKING:
    from mcpwire._server.engine import Engine

logger = logging.getLogger("mcpwire")


class Runtime(Host):
    handler: Handler

    def __init__(self, engine: "Engine") -> None:
        super().__init__(engine.settings)
        self.engine = engine
        self.name = engine.name
        self.state: Any = None
        self.ready = False
        self.holders = 0
        # Started by a request, with no lifespan of the app to end it.
        self.unheld = False
        self.listens: dict[asyncio.Future[None], Session] = {}
        self.hub = Hub(self.loop, Watchers(lambda uri: engine.find_watcher(uri), self.spawn))
        self.backend = self._choose_backend()
        self._settled = asyncio.Event()
        self._stopping = asyncio.Event()
        self._failure: BaseException | None = None
        # A task of its own lets the lifespan begin and end in one task, whoever starts it.
        self._life = self.loop.create_task(self._live(), context=contextvars.Context())

    def _choose_backend(self) -> Backend:
        ttl = self.limits.session_idle_timeout
        if not self.settings.redis:
            return Backend(self.engine.records, ttl)
        publisher = self.engine.publisher
        from mcpwire._backends.redis import RedisBackend

        def updated(message: Object) -> None:
            topics, own = message["topics"], message["from"] == publisher.origin
            if message["all"]:
                self.hub.publish_all()
            for topic in self.hub.joined_late.intersection(topics) if own else topics:
                self.hub.publish(topic)

        backend = RedisBackend(self.settings.redis, self.name, ttl, self.spawn)
        backend.listeners["updated"] = updated
        backend.listeners["notify"] = lambda message: self.hub.broadcast(message["data"].encode())
        backend.on_resync.append(self.hub.publish_all)
        return backend

    @property
    def secrets(self) -> Sequence[str]:
        return self.settings.secrets or self.backend.secrets or [self.engine.process_secret]

    dispatch = dispatch

    def end_listens(self, session: Session | None = None) -> None:
        for ending, owner in self.listens.items():
            if session in (None, owner) and not ending.done():
                ending.set_result(None)

    async def _live(self) -> None:
        try:
            await self.backend.start()
            async with self.engine.lifespan() as self.state:
                self.rebuild_handler()
                self.ready = True
                self._settled.set()
                # A loop that closes cancels this task. The lifespan still ends in the usual way.
                with contextlib.suppress(asyncio.CancelledError):
                    await self._stopping.wait()
                await self.stop()
        except Exception as error:
            self._failure = error
            if self.ready:
                logger.exception("The lifespan of %s failed", self.name)
        finally:
            self.closing = True
            self._settled.set()
            # After a shutdown signal, a late request must be refused, not start the server anew.
            if not (self.unheld and self._stopping.is_set()):
                self.engine.forget(self)
            await self.stop()
            await self.backend.stop()
            # A process that a signal ends runs no exit hooks.
            if self.backend.shared and self.engine.publisher.behind:
                await asyncio.to_thread(self.engine.publisher.flush_at_exit)

    def rebuild_handler(self) -> None:
        self.handler = build_handler(self.engine.middleware, self.settings)

    async def started(self) -> None:
        await self._settled.wait()
        if not self.ready:
            raise self._failure or RuntimeError("The server was stopped while it started")

    async def finish(self) -> None:
        self.closing = True
        self._stopping.set()
        if not self._settled.is_set():
            self._life.cancel()
        await asyncio.wait([self._life])

    async def _wind_down(self) -> None:
        await super()._wind_down()
        if self.unheld:
            # Nothing else will wait for the lifespan to end, so the drain outlives `stop()`.
            self._tasks.discard(self.drain())
            await self.finish()
