"""One call's dependencies at work: what each is given, and how it is set up and torn down.

Both solvers call each dependency through this, so they agree on threads and cancellation.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Any, TypeAlias
from urllib.parse import parse_qsl

import anyio
from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from mcpwire._protocol.codes import bad_params
from mcpwire._server.connection import Body
from mcpwire._server.needs import Dependency, Variable
from mcpwire._server.request import Deferred, Request
from mcpwire._server.threads import as_async, without_turn
from mcpwire._server.validation import Invalid, Validator

# Every argument of an entry, or variable of a template. One that was left out is None.
Variables: TypeAlias = Mapping[str, Any]
Overrides: TypeAlias = Mapping[Any, Callable[..., Any]]

NONE: Variables = MappingProxyType({})
# From a generator that exists already.
_manager: Any = contextlib.contextmanager(lambda made: made)
_async_manager: Any = contextlib.asynccontextmanager(lambda made: made)


class CancelledError(asyncio.CancelledError, Exception):
    """What teardown sees of a cancellation, so that `except Exception` rolls back too."""


async def as_an_exception(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except (asyncio.CancelledError, Deferred) as cancelled:
        raise CancelledError from cancelled


@dataclass(eq=False, slots=True)
class Given:
    request: Request
    overrides: Overrides
    variables: Variables
    body: Body | None
    thread: bool
    tearing_down: bool = False

    def variable(self, need: Variable) -> Any:
        name, default = need.parameter.name, need.parameter.default
        value, scope = self.variables[name], self.request.source.scope or {}
        in_url = dict(parse_qsl(scope.get("query_string", b"").decode("latin-1")))
        in_url |= scope.get("path_params", {})
        # The app's own dependency may mean the URL's, which is all that a mount's guard has seen.
        if name in in_url and str(in_url[name]) != str(value):
            raise bad_params(f"The request and the endpoint's URL differ in their {name}")
        field = default if isinstance(default, FieldInfo) else FieldInfo(default=default)
        if value is None and default is not need.parameter.empty and not field.is_required():
            return field.get_default(call_default_factory=True)
        try:
            return _validator(need).from_python(value)
        except Invalid as error:
            raise bad_params(f"Invalid {name}: {error}") from None

    def call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Awaitable[Any]:
        return as_an_exception(as_async(function, thread=self.thread, patient=True)(**values))

    async def enter(
        self, need: Dependency, values: Mapping[str, Any], stack: contextlib.AsyncExitStack
    ) -> Any:
        """Runs a generator up to its `yield`, and leaves the rest to `stack`."""
        # It is a context manager already if `contextlib` has decorated it.
        made = manager = need.function(**values)
        if inspect.isasyncgen(made):
            manager = _async_manager(made)
        elif inspect.isgenerator(made):
            manager = _manager(made)
        if need.is_async_generator:
            value = await as_an_exception(stack.enter_async_context(manager))
        else:
            value = await self._enter_plain(manager, stack)
        stack.callback(setattr, self, "tearing_down", True)
        return value

    async def _enter_plain(self, manager: Any, stack: contextlib.AsyncExitStack) -> Any:
        async def leave(*failure: Any) -> Any:
            if not self.thread:
                return manager.__exit__(*failure)
            # Not under the threads' limit: all of those may be waiting for what this releases.
            with anyio.CancelScope(shield=True):
                return await without_turn(manager.__exit__, *failure)

        def enter() -> Any:
            value = manager.__enter__()
            # Here, since a cancellation drops what the thread returns.
            stack.push_async_exit(leave)
            return value

        return await self.call(enter, {})


@functools.lru_cache(maxsize=1024)
def _validator(need: Variable) -> Validator:
    hint, default = need.parameter.annotation, need.parameter.default
    hint = Any if hint is need.parameter.empty else hint
    bounds = default.metadata if isinstance(default, FieldInfo) else ()
    return Validator(TypeAdapter(Annotated[hint, *bounds] if bounds else hint))
