"""All that a transport knows of a server."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

from mcpwire._protocol.framing import Object
from mcpwire._session.peer import Call, unwinding
from mcpwire._session.session import Session
from mcpwire._session.settings import Settings

if TYPE_CHECKING:
    from mcpwire._backends.memory import Backend
    from mcpwire._push.hub import Hub

logger = logging.getLogger("mcpwire")

# How long cancelled tasks get to run their `finally` blocks.
_UNWIND_SECONDS = 1


class Host:
    """A server at work on one event loop."""

    hub: "Hub"
    backend: "Backend"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.limits = settings.limits
        self.loop = asyncio.get_running_loop()
        self.closing = False
        self.sessions: set[Session] = set()
        # What transports keep for as long as the host lives.
        self.extensions: dict[type, Any] = {}
        self.on_stop: list[Callable[[], None]] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._drain: asyncio.Task[None] | None = None

    async def dispatch(self, session: Session, call: Call) -> Object:
        raise NotImplementedError

    def end_listens(self, session: Session | None = None) -> None:
        """Give the listen requests of one session, or of all, their closing result."""
        raise NotImplementedError

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """Run background work until the host stops, apart from any request's context variables."""
        task = self.loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("Background work failed", exc_info=error)

    def drain(self) -> "asyncio.Task[None]":
        """Take no new work, let running calls finish within the grace period, close the rest."""
        if self._drain is None:
            self.closing = True
            self._drain = self.spawn(self._wind_down())
        return self._drain

    async def _wind_down(self) -> None:
        deadline = self.loop.time() + self.limits.shutdown_grace
        self.end_listens()
        while self.sessions:
            grace = deadline - self.loop.time()
            await asyncio.gather(*(session.wind_down(grace) for session in list(self.sessions)))

    async def stop(self) -> None:
        self.closing = True
        for callback in self.on_stop:
            callback()
        for session in list(self.sessions):
            session.close("The server stopped")
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if tasks := self._tasks | {t for t in list(unwinding) if t.get_loop() is self.loop}:
            await asyncio.wait(tasks, timeout=_UNWIND_SECONDS)


class Service(Protocol):
    """A server, whether or not it runs yet."""

    name: str
    settings: Settings

    def running(self) -> AbstractAsyncContextManager[Host]:
        """Keep the server at work on this loop. Any number may hold it at once."""

    async def host(self) -> Host:
        """This loop's host. If nothing holds one, it starts now and lasts until shutdown."""
