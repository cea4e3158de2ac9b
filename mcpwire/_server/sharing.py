"""`shared=True`: reads of one URI that come together share one run of its function."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from mcpwire._protocol.codes import cut_short
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import METHODS
from mcpwire._protocol.revisions import LATEST
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import Source
from mcpwire._server.context import Context
from mcpwire._server.hints import imported_classes
from mcpwire._server.needs import Dependency, FromFastAPI, Needs, walk
from mcpwire._server.request import CURRENT, Channel, Request
from mcpwire._session.peer import Call

# Readers who may not join the run under way share the next. It waits this long for that to end,
_TURN_SECONDS = 0.5
# and, if that had several readers, begins this long after it, so that a crowd gathers.
_SPACING_SECONDS = 0.025
# A run this old may hang, and takes no more readers.
_OLD_SECONDS = 5
_READ = "resources/read"
_ADVICE = "Check the caller in scopes=, visible= or dependencies=[...], which run for each"


def refuse_personal_needs(needs: Needs) -> None:
    schemes = imported_classes("fastapi.security.base", "SecurityBase")
    for name, need in needs.items():
        if not isinstance(need, Dependency) or any(
            isinstance(each, FromFastAPI) or isinstance(getattr(each, "function", None), schemes)
            for each in walk([need])
        ):
            raise TypeError(
                f"it is shared among callers, and its parameter {name} depends on one. {_ADVICE}. "
                "The lifespan's value is in server.lifespan_context"
            )


def _no_caller(*_: object) -> NoReturn:
    raise RuntimeError(f"A shared read has no caller. {_ADVICE}")


class _SharedContext(Context[Any]):
    """A dependency may take it for the lifespan's value."""

    access_token = request = client_info = client_capabilities = property(_no_caller)


class _Nobody(Channel):
    async def ask(self, request: Request, method: str, params: Object, key: str | None) -> Object:
        _no_caller()


def _anonymous(runtime: Runtime, uri: str) -> Request:
    session, source, params = Session(runtime), Source(), {"uri": uri}
    call = Call(None, _READ, params, session.outbox, session.outbox.reply, source, done=True)
    row, channel = METHODS[_READ], _Nobody(session, call)
    request = Request(runtime, _READ, row, params, {}, LATEST, source, source.caller, channel)
    request.context = _SharedContext(request)
    return request


class _Run:
    task: "asyncio.Task[None]"
    result: Object
    error: BaseException | None = None
    # Each reader that raises the error would lengthen its own.
    traceback: TracebackType | None = None
    # Once it has begun: when, and the hub's last change before that.
    began: float | None = None
    after: object = None

    def __init__(self) -> None:
        self.readers = self.waiting = 0
        self.ended = asyncio.Event()


class SharedReads:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._latest: dict[Hashable, _Run] = {}

    @classmethod
    def of(cls, runtime: Runtime) -> "SharedReads":
        if cls not in runtime.extensions:
            runtime.extensions[cls] = cls(runtime)
        reads: SharedReads = runtime.extensions[cls]
        return reads

    async def read(
        self, resource: Hashable, uri: str, work: Callable[[Request], Awaitable[Object]]
    ) -> Object:
        key = (resource, uri)
        run = self._latest.get(key)
        if run is None or not self._takes_readers(run):
            run, earlier = _Run(), run
            self._latest[key] = run
            # In an empty context, so that nothing of the first reader's reaches the others.
            run.task = self._runtime.spawn(self._perform(run, earlier, uri, work))
            run.task.add_done_callback(partial(self._retire, key, run))
        run.readers += 1
        run.waiting += 1
        try:
            await run.ended.wait()
        finally:
            run.waiting -= 1
            if not run.waiting:
                run.task.cancel()
        if run.error is not None:
            raise run.error.with_traceback(run.traceback)
        # Middleware may change what it is given. The last to wake takes the original.
        return copy.deepcopy(run.result) if run.waiting else run.result

    def _takes_readers(self, run: _Run) -> bool:
        runtime = self._runtime
        if not run.waiting or run.ended.is_set():
            return False
        if run.began is None:
            return True
        # Another process may have told this reader of a change that has yet to be heard of here.
        is_current = not runtime.settings.has_replicas and run.after is runtime.hub.latest
        return is_current and runtime.loop.time() < run.began + _OLD_SECONDS

    async def _perform(
        self,
        run: _Run,
        earlier: _Run | None,
        uri: str,
        work: Callable[[Request], Awaitable[Object]],
    ) -> None:
        loop = self._runtime.loop
        if earlier is not None and earlier.began is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(earlier.began + _TURN_SECONDS):
                    await earlier.ended.wait()
            if earlier.readers > 1:
                await asyncio.sleep(earlier.began + _SPACING_SECONDS - loop.time())
        run.began, run.after = loop.time(), self._runtime.hub.latest
        CURRENT.set(request := _anonymous(self._runtime, uri))
        try:
            run.result = await work(request)
        except (Exception, SystemExit) as error:
            run.error, run.traceback = error, error.__traceback__
        run.ended.set()

    def _retire(self, key: Hashable, run: _Run, _: object) -> None:
        def forget() -> None:
            if self._latest.get(key) is run:
                del self._latest[key]

        if not run.ended.is_set():
            run.error = cut_short() if self._runtime.closing else RuntimeError("It was cancelled")
            run.ended.set()
        if run.readers > 1:
            self._runtime.loop.call_later(_SPACING_SECONDS, forget)
        else:
            forget()
