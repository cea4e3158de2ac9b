"""Runs a function's dependencies around it: set-up before, and teardown however it ends."""

import asyncio
import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import anyio.to_thread

from mcpwire._log import logger
from mcpwire._server.connection import Body, app_of, connection_of
from mcpwire._server.context import context_of
from mcpwire._server.functions import as_async, manager_of
from mcpwire._server.given import NONE, Given, Overrides, Variables
from mcpwire._server.hints import body_of
from mcpwire._server.needs import (
    Dependency,
    FromFastAPI,
    Need,
    Needs,
    TheContext,
    Variable,
    read_dependency,
    walk,
    with_variables,
)
from mcpwire._server.request import ANNOUNCED, Request
from mcpwire._session.peer import unwinding

if TYPE_CHECKING:
    from mcpwire._server.fastapi_route import Routes

Use: TypeAlias = Callable[[dict[str, Any]], Awaitable[Any]]

# How long a timeout or a question waits for teardown. Past that, teardown goes on by itself.
_TEARDOWN_SECONDS = 0.5


class CancelledError(asyncio.CancelledError, Exception):
    """What teardown sees of a cancellation, so that `except Exception` rolls back too.

    Older releases of FastAPI also tear a plain generator down only for an Exception.
    """


@contextlib.contextmanager
def _as_an_exception() -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError as cancelled:
        raise CancelledError from cancelled


@contextlib.contextmanager
def _announcing_again() -> Iterator[None]:
    """A subscriber who read at the first notice may have read before teardown had committed."""
    announced: dict[tuple[Callable[[str], None], str], None] = {}
    token = ANNOUNCED.set(announced)
    try:
        yield
    finally:
        ANNOUNCED.reset(token)
    for announce, what in [*announced]:
        announce(what)


def _is_generator(body: Any) -> bool:
    return inspect.isasyncgenfunction(body) or inspect.isgeneratorfunction(body)


class Injector:
    def __init__(
        self, guards: Sequence[Dependency], needs: Needs, thread: bool, variables: Collection[str]
    ) -> None:
        """`guards` run first, and their values are dropped."""
        self._names, self.thread, self._variables = [*needs], thread, variables
        self._needs = [with_variables(each, variables) for each in (*guards, *needs.values())]
        self._override = functools.cache(self._read_override)
        bodies = (body_of(n.function) for n in walk(self._needs) if isinstance(n, Dependency))
        self._tears_down = any(map(_is_generator, bodies))
        self._uses_fastapi = self._any_is_fastapis(self._needs, {})
        if self._uses_fastapi:
            self._routes.check()

    def _read_override(self, function: Callable[..., Any], marker: Any) -> Dependency:
        need: Dependency = with_variables(read_dependency(function, marker), self._variables)
        return need

    def overridden(self, need: Dependency, overrides: Overrides) -> Dependency:
        function = overrides.get(need.function) if overrides else None
        return need if function is None else self._override(function, need.marker)

    def _any_is_fastapis(self, needs: Iterable[Need], overrides: Overrides) -> bool:
        for need in needs:
            if isinstance(need, Dependency) and need.is_native:
                inner = self.overridden(need, overrides).needs.values()
                if self._any_is_fastapis(inner, overrides):
                    return True
            elif isinstance(need, Dependency | FromFastAPI):
                return True
        return False

    @functools.cached_property
    def _routes(self) -> "Routes":
        from mcpwire._server.fastapi_route import Routes

        return Routes(self._needs, self._variables)

    async def solve(
        self, request: Request, use: Use, variables: Variables = NONE, body: Body | None = None
    ) -> Any:
        """In the caller's own task, so a cancellation may cut teardown short."""
        outcome: list[Any] = []

        async def use_values(values: list[Any]) -> None:
            named = values[len(values) - len(self._names) :]
            try:
                with _as_an_exception():
                    outcome.append(await use(dict(zip(self._names, named, strict=True))))
            except BaseException as error:
                outcome.append(_Failed(error))
                raise

        own = request.runtime.settings.dependency_overrides
        overrides = ChainMap(own, getattr(app_of(request), "dependency_overrides", {}))
        given = Given(request, overrides, variables, body)
        if self._uses_fastapi or (overrides and self._any_is_fastapis(self._needs, overrides)):
            await self._routes.solve(given, use_values)
        else:
            async with contextlib.AsyncExitStack() as stack:
                solver = _Solver(self, given, stack)
                with _as_an_exception():
                    values = [await solver.value_of(need) for need in self._needs]
                await use_values(values)
        if not outcome:
            raise RuntimeError("A dependency caught the exception of another, and did not raise it")
        # A dependency that catches a failure to roll back has not made it a success.
        return _Failed.unwrap(outcome.pop())

    async def run(self, request: Request, use: Use, variables: Variables = NONE) -> Any:
        """In a task of its own, which a cancellation reaches once, and never during teardown."""
        tearing_down = False

        async def use_once(values: dict[str, Any]) -> Any:
            nonlocal tearing_down
            try:
                return await use(values)
            finally:
                tearing_down = True

        async def attempt() -> Any:
            try:
                with _announcing_again() if self._tears_down else contextlib.nullcontext():
                    return await self.solve(request, use_once, variables)
            except asyncio.CancelledError:
                return _Failed(asyncio.CancelledError())
            except BaseException as error:
                # A task would let SystemExit stop the loop.
                return _Failed(error)

        task = asyncio.create_task(attempt())
        try:
            outcome = await asyncio.shield(task)
        except asyncio.CancelledError:
            if not tearing_down:
                task.cancel()
            unwinding.add(task)
            task.add_done_callback(_ended_unheard)
            await asyncio.wait([task], timeout=_TEARDOWN_SECONDS)
            raise
        return _Failed.unwrap(outcome)


class _Failed:
    def __init__(self, error: BaseException) -> None:
        self.error = error

    @staticmethod
    def unwrap(outcome: Any) -> Any:
        if type(outcome) is _Failed:
            raise outcome.error
        return outcome


def _ended_unheard(task: "asyncio.Task[Any]") -> None:
    unwinding.discard(task)
    outcome = None if task.cancelled() else task.result()
    if type(outcome) is _Failed and isinstance(outcome.error, Exception):
        logger.error("A cancelled call failed as it ended", exc_info=outcome.error)


class _Solver:
    """One call's `mcpwire.Depends`."""

    def __init__(self, injector: Injector, given: Given, stack: contextlib.AsyncExitStack) -> None:
        self._injector, self._given, self._stack = injector, given, stack
        self._values: dict[Any, Any] = {}

    async def value_of(self, need: Need) -> Any:
        if isinstance(need, TheContext):
            return context_of(self._given.request, need.home)
        if isinstance(need, Variable):
            return self._given.variable(need)
        if not isinstance(need, Dependency):
            return self._connection
        if need.marker.use_cache and need.function in self._values:
            return self._values[need.function]
        chosen = self._injector.overridden(need, self._given.overrides)
        given = {name: await self.value_of(each) for name, each in chosen.needs.items()}
        value = await self._call(chosen.function, given)
        self._values.setdefault(need.function, value)
        return value

    @functools.cached_property
    def _connection(self) -> Any:
        from starlette import requests

        return requests.Request(*connection_of(self._given.request, self._given.body))

    async def _call(self, function: Callable[..., Any], given: dict[str, Any]) -> Any:
        if not _is_generator(body := body_of(function)):
            return await self._blocking(function)(**given)
        manager = manager_of(function(**given))
        if inspect.isasyncgenfunction(body):
            return await self._stack.enter_async_context(manager)

        async def leave(*failure: Any) -> Any:
            if not self._injector.thread:
                return manager.__exit__(*failure)
            # Not under the threads' limit: all of those may be waiting for what this releases.
            limiter = anyio.CapacityLimiter(1)
            return await anyio.to_thread.run_sync(manager.__exit__, *failure, limiter=limiter)

        def enter() -> Any:
            value = manager.__enter__()
            # Here, since a cancellation drops what the thread returns.
            self._stack.push_async_exit(leave)
            return value

        return await self._blocking(enter)()

    def _blocking(self, function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        return as_async(function, thread=self._injector.thread, patient=True)
