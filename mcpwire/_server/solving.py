"""Runs a function's dependencies around it: set-up before, and teardown however it ends."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from mcpwire._log import logger
from mcpwire._server.connection import Body, app_of, connection_of
from mcpwire._server.context import context_of
from mcpwire._server.given import NONE, Given, Overrides, Variables, as_an_exception
from mcpwire._server.http_errors import http_failure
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
from mcpwire._server.request import ANNOUNCED, Deferred, Request
from mcpwire._session.peer import unwinding
from mcpwire.errors import ToolError

if TYPE_CHECKING:
    from mcpwire._server.fastapi_route import Routes

Use: TypeAlias = Callable[[dict[str, Any]], Awaitable[Any]]

# How long a timeout or a question waits for teardown. Past that, teardown goes on by itself.
_TEARDOWN_SECONDS = 0.5


class Injector:
    def __init__(
        self, guards: Sequence[Dependency], needs: Needs, thread: bool, variables: Collection[str]
    ) -> None:
        """`guards` run first, and their values are dropped."""
        self._names, self._thread, self._variables = [*needs], thread, variables
        self._needs = [with_variables(each, variables) for each in (*guards, *needs.values())]
        self._override = functools.cache(self._read_override)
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

    def _given(self, request: Request, variables: Variables, body: Body | None) -> Given:
        own = request.runtime.settings.dependency_overrides
        apps = getattr(app_of(request), "dependency_overrides", None)
        overrides = {**apps, **own} if apps else own
        return Given(request, overrides, variables, body, self._thread)

    def check_variables(self, request: Request, variables: Variables) -> None:
        """Refuses now what a later `run` would refuse of the arguments."""
        given = self._given(request, variables, None)
        for need in walk(self._needs):
            if isinstance(need, Variable):
                given.variable(need)

    async def run_here(self, request: Request, use: Use, body: Body) -> Any:
        """In the caller's own task, for one that nothing cancels."""
        return await self._solve(self._given(request, NONE, body), use)

    async def run(self, request: Request, use: Use, variables: Variables = NONE) -> Any:
        """In a task of its own, which a cancellation reaches once, and never during teardown."""
        given = self._given(request, variables, None)

        async def attempt() -> Any:
            try:
                with _announcing_again(given):
                    return await self._solve(given, use)
            except asyncio.CancelledError as error:
                cause = error.__cause__
                return _Failed(cause if isinstance(cause, Deferred) else asyncio.CancelledError())
            except BaseException as error:
                # A task would let SystemExit stop the loop.
                return _Failed(error)

        task = asyncio.create_task(attempt())
        try:
            outcome = await asyncio.shield(task)
        except asyncio.CancelledError:
            if not given.tearing_down:
                task.cancel()
            unwinding.add(task)
            task.add_done_callback(_ended_unheard)
            await asyncio.wait([task], timeout=_TEARDOWN_SECONDS)
            raise
        return _Failed.unwrap(outcome)

    async def _solve(self, given: Given, use: Use) -> Any:
        outcome: list[Any] = []

        async def use_values(values: list[Any]) -> None:
            named = values[len(values) - len(self._names) :]
            try:
                work = use(dict(zip(self._names, named, strict=True)))
                outcome.append(await as_an_exception(work))
            except BaseException as error:
                outcome.append(_Failed(error))
                raise

        overrides = given.overrides
        if self._uses_fastapi or (overrides and self._any_is_fastapis(self._needs, overrides)):
            await self._routes.solve(given, use_values)
        else:
            async with contextlib.AsyncExitStack() as stack:
                solver = _Solver(self, given, stack)
                await use_values([await solver.value_of(need) for need in self._needs])
        if not outcome:
            raise RuntimeError("A dependency caught the exception of another, and did not raise it")
        # A dependency that catches a failure to roll back has not made it a success.
        return _Failed.unwrap(outcome.pop())


@contextlib.contextmanager
def _announcing_again(given: Given) -> Iterator[None]:
    """A subscriber who read at the first notice may have read before teardown had committed."""
    announced: dict[tuple[Callable[[Any], None], Any], None] = {}
    token = ANNOUNCED.set(announced)
    try:
        yield
    finally:
        ANNOUNCED.reset(token)
    if given.tearing_down:
        for announce, what in [*announced]:
            announce(what)
    elif (outer := ANNOUNCED.get(None)) is not None:
        # Middleware around this may have yet to commit.
        outer.update(announced)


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
    error = outcome.error if type(outcome) is _Failed else None
    if isinstance(error, Exception) and not (isinstance(error, ToolError) or http_failure(error)):
        logger.error("A cancelled call failed as it ended", exc_info=error)


class _Solver:
    """One call's `mcpwire.Depends`."""

    def __init__(self, injector: Injector, given: Given, stack: contextlib.AsyncExitStack) -> None:
        self._injector, self._given, self._stack = injector, given, stack
        self._values: dict[Any, Any] = {}

    async def value_of(self, need: Need) -> Any:
        given = self._given
        if isinstance(need, TheContext):
            return context_of(given.request, need.home)
        if isinstance(need, Variable):
            return given.variable(need)
        if not isinstance(need, Dependency):
            return self._connection
        if need.marker.use_cache and need.function in self._values:
            return self._values[need.function]
        chosen = self._injector.overridden(need, given.overrides)
        values = {name: await self.value_of(each) for name, each in chosen.needs.items()}
        if chosen.has_teardown:
            value = await given.enter(chosen, values, self._stack)
        else:
            value = await given.call(chosen.function, values)
        self._values.setdefault(need.function, value)
        return value

    @functools.cached_property
    def _connection(self) -> Any:
        from starlette import requests

        return requests.Request(*connection_of(self._given.request, self._given.body))
