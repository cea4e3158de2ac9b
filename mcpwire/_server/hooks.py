"""A user's function that the server calls with values of its own, and with its dependencies."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from mcpwire._server.context import context_of
from mcpwire._server.hints import signature_of
from mcpwire._server.needs import Dependency, Needs, TheContext, at_home, needs_of
from mcpwire._server.request import CURRENT, Request
from mcpwire._server.threads import as_async

if TYPE_CHECKING:
    from mcpwire._server.solving import Injector

Judge: TypeAlias = Callable[[Any], None]


def injector_for(
    guards: Sequence[Dependency],
    needs: Needs,
    home: Hashable,
    thread: bool = True,
    variables: Collection[str] = (),
) -> "Injector | None":
    """None for a function that can simply be called."""
    if not guards and home is None and all(type(each) is TheContext for each in needs.values()):
        return None
    from mcpwire._server.solving import Injector

    needs = {name: at_home(need, home) for name, need in needs.items()}
    return Injector(guards, needs, thread, variables)


class Hook:
    def __init__(self, function: Callable[..., Any], *takes: str, thread: bool = True) -> None:
        """`takes` names its values. One with dependencies may leave out the one named "ctx"."""
        self.function, self._thread = function, thread
        self._signature = signature_of(function)
        self._guards: Sequence[Dependency] = ()
        self._home: Hashable = None
        self.needs, values = self._assign(takes)
        self._given = self._without(self.needs)
        self._ctx_at = values.index("ctx") if "ctx" in values else None
        self._prepare()

    def _without(self, names: Collection[str]) -> inspect.Signature:
        rest = [each for each in self._signature.parameters.values() if each.name not in names]
        return self._signature.replace(parameters=rest)

    def _fits(self, needs: Needs, values: Sequence[str]) -> bool:
        with contextlib.suppress(TypeError):
            self._without(needs).bind(*values)
            return True
        return False

    def _assign(self, takes: Sequence[str]) -> tuple[Needs, Sequence[str]]:
        """What is filled in by name, and what is given by position."""
        found = needs_of(self.function)
        if "call_next" in takes:
            # Middleware has to pass its Context on, whatever it calls that or hints it as.
            found.pop(next(iter(self._signature.parameters), ""), None)
        dependencies = {name: need for name, need in found.items() if type(need) is not TheContext}
        if not dependencies and self._fits({}, takes):
            return {}, takes
        without_ctx = [name for name in takes if name != "ctx"]
        if found and "call_next" not in takes and self._fits(found, without_ctx):
            return found, without_ctx
        self._without(dependencies).bind(*takes)
        return dependencies, takes

    def _prepare(self) -> None:
        self._injector = injector_for(self._guards, self.needs, self._home)
        patient = self._injector is not None
        self._run = as_async(self.function, thread=self._thread, patient=patient)

    def placed(self, home: Hashable, guards: Sequence[Dependency] = ()) -> Self:
        if not guards and (home is None or self._home is not None):
            return self
        other = copy.copy(self)
        other._home, other._guards = self._home or home, guards  # noqa: SLF001
        other._prepare()  # noqa: SLF001
        return other

    async def __call__(self, request: Request, *values: Any, judge: Judge | None = None) -> Any:
        """`judge` may raise on seeing the result, so that teardown takes it for a failure."""
        if (at := self._ctx_at) is not None:
            values = (*values[:at], context_of(request, self._home), *values[at:])
        if self._injector is not None:
            return await self._injector.run(
                request, functools.partial(self._call, request, values, judge)
            )
        if not self.needs:
            return await self._run(*values)
        return await self._call(
            request, values, None, dict.fromkeys(self.needs, context_of(request))
        )

    async def _call(
        self, request: Request, values: tuple[Any, ...], judge: Judge | None, filled: dict[str, Any]
    ) -> Any:
        if self._home is not None:
            CURRENT.set(context_of(request, self._home))
        bound = self._signature.bind_partial()
        bound.arguments.update(self._given.bind(*values).arguments | filled)
        result = await self._run(*bound.args, **bound.kwargs)
        if judge is not None:
            judge(result)
        return result
