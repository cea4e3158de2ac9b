"""A task tool's guards: all run before a task exists, and some again around its function."""

import contextlib
import contextvars
import functools
from dataclasses import replace
from itertools import pairwise
from typing import Any, NoReturn

from mcpwire._protocol.framing import Object
from mcpwire._server.hints import name_of
from mcpwire._server.needs import Dependency, Marker, TheConnection, at_home
from mcpwire._server.request import Deferred, Request
from mcpwire._server.solving import Injector
from mcpwire._server.tools import Tool


async def _surroundings(connection: Any) -> dict[object, object]:
    variables = contextvars.copy_context().items()
    state: dict[object, object] = dict(connection.scope["state"])
    return state | {
        each: value for each, value in variables if not each.name.startswith("mcpwire.")
    }


def _are_same(before: dict[object, object], after: dict[object, object]) -> bool:
    return before.keys() == after.keys() and all(before[key] is after[key] for key in before)


_PROBE = Dependency(_surroundings, Marker(None, False), {"connection": TheConnection()}, ())


class Passed(Deferred):
    def __init__(self) -> None:
        # The guards that need not run again.
        self.done: list[str] = []


class Guards:
    def __init__(self, tool: Tool) -> None:
        guards = tool.placement.guards
        # A later release may have other guards, and must skip none that has not passed.
        self._named = {f"{at} {name_of(each.function)}": each for at, each in enumerate(guards)}
        # The tool's own are about its call, and may count it or ask a question.
        outer = replace(tool.placement, guards=guards[: len(guards) - tool.own_guard_count])
        self.of_requests = outer.without_guards_of(tool.variables)
        steps = {"start": _PROBE}
        for name, guard in self._named.items():
            steps |= {name: at_home(guard, tool.placement.home), f"after {name}": _PROBE}
        self._injector = Injector((), steps, tool.thread, tool.variables) if guards else None
        self._without: dict[tuple[str, ...], Tool] = {}

    async def check(self, request: Request, variables: Object, passed: Passed) -> Passed:
        """To a guard's teardown, this is a call that was cancelled."""
        if self._injector is not None:
            with contextlib.suppress(Passed):
                await self._injector.run(request, functools.partial(self._pass, passed), variables)
        return passed

    async def _pass(self, passed: Passed, values: Object) -> NoReturn:
        seen = pairwise([values["start"], *(values[f"after {name}"] for name in self._named)])
        for (name, guard), (before, after) in zip(self._named.items(), seen, strict=True):
            # A plain check may have read a credential, which the task will not have.
            if not guard.has_teardown and _are_same(before, after):
                passed.done.append(name)
        raise passed

    def for_the_run(self, tool: Tool, done: tuple[str, ...]) -> Tool:
        if done not in self._without:
            left = (guard for name, guard in self._named.items() if name not in done)
            self._without[done] = tool.with_guards(left)
        return self._without[done]
