"""Has FastAPI solve a function's dependencies, by calling a route that has them as ASGI.

If one dependency of a function is FastAPI's, all go this way, so that they share one cache and
one order of teardown.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import Any

import fastapi
from fastapi.exceptions import FastAPIError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from mcpwire._server.connection import connection_of
from mcpwire._server.context import context_of
from mcpwire._server.given import Given
from mcpwire._server.hints import name_of
from mcpwire._server.needs import (
    Dependency,
    FromFastAPI,
    Need,
    TheConnection,
    TheContext,
    Variable,
    lasts_a_lifespan,
    read_dependency,
    walk,
    with_variables,
)

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


@dataclass(slots=True)
class _Call:
    given: Given
    use: Callable[[list[Any]], Awaitable[None]]
    failed: bool = False
    background: Any = None
    context: contextvars.Context | None = None


_call = contextvars.ContextVar[_Call]("mcpwire.fastapi_call")


class _Unsent(fastapi.Response):
    """Keeps FastAPI from running the background tasks, which must not delay the reply."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _call.get().background = self.background


class Routes:
    def __init__(self, needs: Sequence[Need], variables: Collection[str]) -> None:
        self._needs = needs
        self._twins = _Twins(variables)
        self._route_for = functools.cache(self._route)

    def check(self) -> None:
        try:
            self._route_for(())
        except (FastAPIError, AssertionError) as error:
            raise TypeError(f"FastAPI refuses one of its dependencies: {error}") from None

    def _route(self, path_names: tuple[str, ...]) -> ASGIApp:
        """FastAPI tells a path parameter from one of the query by the route's own path."""
        path = "/" + "/".join(f"{{{name}}}" for name in path_names)
        route = _api_route(path, self._needs, self._twins)
        if route.body_field is not None:
            problem = "reads a body or a form, and an MCP request's is not the app's"
            raise TypeError(f"its dependency {self._reader_of_a_body()}() {problem}")
        return AsyncExitStackMiddleware(route.app)

    def _reader_of_a_body(self) -> str:
        inner_first = reversed([n for n in walk(self._needs) if isinstance(n, Dependency)])
        readers = (n for n in inner_first if _api_route("/", [n], self._twins).body_field)
        return name_of(next(readers).function)

    async def solve(self, given: Given, use: Callable[[list[Any]], Awaitable[None]]) -> None:
        scope, receive = connection_of(given.request, given.body)
        route = self._route_for(tuple(scope.get("path_params", ())))
        token = _call.set(call := _Call(given, use))
        try:
            await route(scope, receive, _unused)
        except FastAPIError:
            # How it objects to a dependency that has swallowed the function's exception.
            if not call.failed:
                raise
        finally:
            _call.reset(token)
        if call.background is not None:
            given.request.runtime.spawn(call.background(), call.context)


async def _unused(message: object) -> None:
    raise RuntimeError("A dependency cannot answer an MCP request itself")


def _api_route(path: str, needs: Sequence[Need], twins: "_Twins") -> APIRoute:
    parameters = [twins.parameter(f"need_{at}", need) for at, need in enumerate(needs)]

    async def endpoint(**values: Any) -> fastapi.Response:
        call = _call.get()
        try:
            await call.use([values[each.name] for each in parameters])
        except BaseException:
            call.failed = True
            raise
        # For background tasks, before teardown resets what a dependency has set.
        call.context = contextvars.copy_context()
        return _Unsent()

    endpoint.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return APIRoute(
        path,
        endpoint,
        methods=["POST"],
        include_in_schema=False,
        dependency_overrides_provider=twins,
    )


def route_that_has(needs: Sequence[Need]) -> APIRoute:
    return _api_route("/", needs, _Twins(()))


class _Twins(Mapping[Any, Any]):
    """Each dependency in a form that FastAPI reads as mcpwire does, and the overrides of those."""

    def __init__(self, variables: Collection[str]) -> None:
        self._variables = variables
        self._twins: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._originals: dict[Any, Dependency] = {}
        self._replacement = functools.cache(self._twin_of_override)

    def parameter(self, name: str, need: Need) -> inspect.Parameter:
        if isinstance(need, FromFastAPI):
            # Its name may be that of a header.
            return need.parameter.replace(kind=_KEYWORD)
        if isinstance(need, TheConnection):
            return inspect.Parameter(name, _KEYWORD, annotation=fastapi.Request)
        if isinstance(need, TheContext | Variable):
            marker = fastapi.Depends(_giver_of(need))
        elif need.is_native:
            marker = fastapi.Depends(self._twin(need), use_cache=need.marker.use_cache)
        else:
            marker = copy.copy(need.marker)
            object.__setattr__(marker, "dependency", self._twin(need))
        return inspect.Parameter(name, _KEYWORD, default=marker)

    def _twin(self, need: Dependency) -> Callable[..., Any]:
        if lasts_a_lifespan(need):
            # The app keeps its one value under the function itself.
            return need.function
        # FastAPI would let the URL's query set what a `mcpwire.Depends` leaves at its default.
        others = () if need.is_native else need.others
        if (key := (need.function, *need.needs, len(others))) not in self._twins:
            parameters = [self.parameter(name, each) for name, each in need.needs.items()]
            parameters += [each.replace(kind=_KEYWORD) for each in others]
            self._twins[key] = twin = _wrapper_of(need)
            twin.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            self._originals[twin] = need
        return self._twins[key]

    def _twin_of_override(self, function: Callable[..., Any], original: Dependency | None) -> Any:
        marker = fastapi.Depends() if original is None else original.marker
        return self._twin(with_variables(read_dependency(function, marker), self._variables))

    @property
    def dependency_overrides(self) -> "_Twins":
        return self

    def __getitem__(self, dependency: Any) -> Any:
        original = self._originals.get(dependency)
        function = _call.get().given.overrides[original.function if original else dependency]
        return self._replacement(function, original)

    def __iter__(self) -> Iterator[Any]:
        return iter(_call.get().given.overrides)

    def __len__(self) -> int:
        return len(_call.get().given.overrides)


def _wrapper_of(need: Dependency) -> Callable[..., Any]:
    """Left to itself, a cancelled FastAPI closes a session that a thread is still using."""

    async def entered(**values: Any) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            yield await _call.get().given.enter(need, values, stack)

    async def called(**values: Any) -> Any:
        return await _call.get().given.call(need.function, values)

    return entered if need.has_teardown else called


def _giver_of(need: TheContext | Variable) -> Callable[[], Awaitable[Any]]:
    async def give() -> Any:
        given = _call.get().given
        if isinstance(need, Variable):
            return given.variable(need)
        return context_of(given.request, need.home)

    return give
