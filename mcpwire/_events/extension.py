"""The Events extension of one server: its types and sources, `emit`, and its five methods."""

import asyncio
import inspect
import itertools
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from mcpwire._backends.eventlog import MemoryLog
from mcpwire._events import polling, streams
from mcpwire._events.evolution import broken_schema
from mcpwire._events.exclusive import Job
from mcpwire._events.history import History
from mcpwire._events.kinds import EventKind, Selection
from mcpwire._events.requests import check_revision_and_name, require_principal
from mcpwire._events.running import RunningEvents
from mcpwire._events.tail import Tail
from mcpwire._protocol import events
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import check_mirrors
from mcpwire._protocol.methods import EVENT_METHODS
from mcpwire._protocol.topics import STATELESS_LIST_TOPICS
from mcpwire._runtime.runtime import Runtime, Runtimes
from mcpwire._runtime.source import InsufficientScope
from mcpwire._server.catalog import Catalog
from mcpwire._server.definition import Definition
from mcpwire._server.hints import name_of
from mcpwire._server.needs import refuse_needs
from mcpwire._server.request import Handler, Request
from mcpwire._server.threads import is_async

if TYPE_CHECKING:
    from mcpwire._backends.redis_eventlog import BlockingWriter

# A loop that only emits into memory gives subscribers a turn this often.
_EMITS_IN_A_TURN = 64


class Events:
    def __init__(self, definition: Definition, runtimes: Runtimes) -> None:
        self._definition = definition
        self._runtimes = runtimes
        self._settings = definition.settings
        changed = partial(runtimes.publish_here, STATELESS_LIST_TOPICS["events"])
        self._catalog = Catalog[EventKind]("event type", "events", changed)
        self._by_model: dict[type, EventKind] = {}
        self._sources: dict[str, Job] = {}
        self._emits = itertools.count(1)
        runtimes.on_start.append(lambda runtime: self._start_jobs(self._running(runtime)))

    def _running(self, runtime: Runtime) -> RunningEvents:
        if RunningEvents not in runtime.extensions:
            runtime.extensions[RunningEvents] = RunningEvents(runtime, self._catalog.entries)
        running: RunningEvents = runtime.extensions[RunningEvents]
        return running

    def _on_each(self, action: Callable[[RunningEvents], None]) -> None:
        def act(runtime: Runtime) -> None:
            if runtime.ready and not runtime.closing:
                action(self._running(runtime))

        self._runtimes.on_each(act)

    def _start_jobs(self, running: RunningEvents) -> None:
        running.start_jobs(self._sources)

    def _offer(self) -> None:
        handlers, pushes = self._definition.handlers, self._definition.pushes
        own = (self._list, self._poll, self._stream, self._subscribe, self._unsubscribe)
        checked = (partial(_checked, handler) for handler in own)
        handlers.extend(dict(zip(EVENT_METHODS, checked, strict=True)))
        handlers.declare(events.capabilities({"listChanged": pushes}))
        handlers.extension_lists.append("events")
        handlers.catalogs["events"] = self._catalog
        self._runtimes.stream_methods.add("events/stream")

    def add(self, kind: EventKind) -> None:
        model, old = kind.model, self._catalog.entries.get(kind.key) if kind.replaces else None
        if (other := self._by_model.get(model)) not in (None, old):
            raise ValueError(f"it is the model of {other and other.key!r} already; use a subclass")
        if "events" not in self._definition.handlers.extension_lists:
            self._offer()
        if old is not None:
            self._replace(old, kind)
        elif kind.history is not None:
            kind.log = History(kind, kind.history)
        else:
            kind.log = MemoryLog(self._settings.limits)
        self._catalog.add(kind)
        self._by_model[model] = kind
        self._on_each(self._start_jobs)

    def _replace(self, old: EventKind, new: EventKind) -> None:
        """The log stays, and so do the subscribers unless a schema has broken."""
        if (old.history is None) != (new.history is None):
            raise ValueError("a replacement cannot add or drop history=; use remove_event first")
        new.log = old.log
        if isinstance(new.log, History) and new.history is not None:
            new.log.use(new, new.history)
        del self._catalog.entries[old.key], self._by_model[old.model]
        if feature := broken_schema(old.listing, new.listing):
            reason = events.schema_changed(old.key, feature)
            self._on_each(lambda running: running.withdraw(old, reason))
        else:
            self._on_each(lambda running: running.replace(new))

    def remove(self, name: str) -> None:
        kind = self._catalog.entries[name]
        self._catalog.remove(name)
        del self._by_model[kind.model]
        self._on_each(lambda running: running.withdraw(kind, events.unknown_event(name)))

    def add_source(self, function: Job) -> None:
        self._sources[name_of(function)] = function
        self._on_each(self._start_jobs)

    def _encode(
        self, event: BaseModel, event_id: str | None, timestamp: datetime | None
    ) -> tuple[EventKind, bytes]:
        kind = next(filter(None, map(self._by_model.get, type(event).__mro__)), None)
        if kind is None:
            raise TypeError(
                "emit takes an instance of a model that is declared now with @server.event"
                f", not {name_of(event)}"
            )
        body, limit = kind.encode(event, event_id, timestamp), self._settings.limits.max_event_bytes
        if (size := len(body)) > limit:
            raise ValueError(f"The event has {size} bytes (the limit max_event_bytes is {limit})")
        if kind.match is not None:
            kind.check_matchable(event)
        return kind, body

    def _is_in_redis(self, kind: EventKind) -> bool:
        # Not known when a type is declared, since `--redis` is applied after the import.
        return kind.history is None and bool(self._settings.redis)

    async def emit(self, event: BaseModel, event_id: str | None, when: datetime | None) -> None:
        kind, body = self._encode(event, event_id, when)
        if not self._is_in_redis(kind):
            self._store(kind, body)
            if next(self._emits) % _EMITS_IN_A_TURN == 0:
                await asyncio.sleep(0)
        elif (runtime := self._runtimes.current()) and runtime.database and not runtime.closing:
            await self._running(runtime).redis_log(kind.key).append(body)
        else:
            # With no runtime on this loop, nothing would close a connection made on it.
            await asyncio.to_thread(self._store, kind, body)

    def emit_sync(self, event: BaseModel, event_id: str | None, when: datetime | None) -> None:
        self._store(*self._encode(event, event_id, when))

    def _store(self, kind: EventKind, body: bytes) -> None:
        for runtime in self._runtimes.all:
            # Whoever hears of it must not join a shared read from before it.
            runtime.hub.latest = object()
        if self._is_in_redis(kind):
            self._writer.append(kind.key, body)
        elif isinstance(kind.log, MemoryLog):
            kind.log.append(body)
        else:
            # The author's table has it already.
            kind.log.wake()

    @cached_property
    def _writer(self) -> "BlockingWriter":
        from mcpwire._backends.redis_eventlog import BlockingWriter

        settings = self._settings
        return BlockingWriter(settings.redis or "", self._runtimes.name, settings.limits)

    def _modes(self, kind: EventKind, request: Request) -> list[str]:
        usable = {
            "poll": True,
            "push": self._definition.pushes,
            "webhook": request.caller.signed_in,
        }
        return [mode for mode in kind.modes if usable[mode]]

    async def _list(self, request: Request) -> Object:
        page, kinds = await self._catalog.list(request), self._catalog.entries.copy()
        listed = [
            listing | {"delivery": modes}
            for listing in page["events"]
            if (kind := kinds.get(listing["name"])) and (modes := self._modes(kind, request))
        ]
        return page | {"events": listed}

    async def _named(self, request: Request) -> EventKind:
        if type(name := request.params.get("name")) is not str:
            raise bad_params("The request must name an event type with a string")
        if (kind := await self._catalog.find(name, request)) is None:
            raise events.unknown_event(name)
        if kind.mirrors and request.source.mirrored:
            check_mirrors(request.source.headers, kind.mirrors, request.arguments())
        return kind

    async def _admit(self, request: Request, mode: str) -> Selection:
        kind = await self._named(request)
        if not await self._catalog.usable(kind, request):
            refusal = InsufficientScope(kind.placement.scopes, request.runtime.settings)
            refusal.code = events.FORBIDDEN
            raise refusal
        if mode not in self._modes(kind, request):
            raise events.unsupported_mode(kind.key, mode)
        selection = await kind.admit(request)
        # It may have been removed or replaced while a hook ran.
        is_same = await self._named(request) is kind
        return selection if is_same else await self._admit(request, mode)

    async def _poll(self, request: Request) -> Object:
        selection = await self._admit(request, "poll")
        log = self._running(request.runtime).log(selection.kind)
        return await polling.poll(request, selection, log)

    async def _stream(self, request: Request) -> Object:
        async def admit() -> tuple[Selection, Tail]:
            selection = await self._admit(request, "push")
            return selection, self._running(request.runtime).tail(selection.kind)

        return await streams.stream(request, admit)

    async def _subscribe(self, request: Request) -> Object:
        require_principal(request.caller.signed_in)
        webhooks, admit = self._running(request.runtime).webhooks, self._admit
        return await webhooks.subscribe(
            request, await self._named(request), partial(admit, request)
        )

    async def _unsubscribe(self, request: Request) -> Object:
        require_principal(request.caller.signed_in)
        kind = await self._named(request)
        await self._running(request.runtime).webhooks.unsubscribe(request, kind)
        return {}


def check_source(function: Job) -> None:
    if not is_async(function):
        raise TypeError("it must be an async function, which calls emit")
    refuse_needs(function, "it runs apart from any request")
    inspect.signature(function).bind()


def _checked(handler: Handler, request: Request) -> Any:
    check_revision_and_name(request)
    return handler(request)
