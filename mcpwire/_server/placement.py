"""Where an entry stands: what its own options and the routers around it say of its use."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from mcpwire._log import logger
from mcpwire._runtime.source import InsufficientScope
from mcpwire._server.hints import name_of
from mcpwire._server.hooks import Hook, injector_for
from mcpwire._server.needs import (
    Dependency,
    Need,
    TheContext,
    at_home,
    guards_of,
    needs_of,
    takes_variables,
)
from mcpwire._server.request import FAULT, Request, errors_for_clients, sole_cause
from mcpwire._session.settings import as_tuple


@dataclass(eq=False, repr=False)
class Placement:
    # With its separator.
    prefix: str = ""
    tags: frozenset[str] = frozenset()
    scopes: frozenset[str] = frozenset()
    # These three run from the outermost router inwards. `path` has a mark for each `include`.
    guards: tuple[Dependency, ...] = ()
    rules: tuple[Hook, ...] = ()
    path: tuple[object, ...] = ()
    # The innermost included server that has a lifespan.
    home: Hashable = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Placement":
        prefix, rule = options.get("prefix") or "", options.get("visible")
        if prefix and not prefix[0].isalnum():
            raise ValueError(f'a prefix starts a name, not a path: write "billing", not {prefix!r}')
        tags = frozenset(as_tuple(options.get("tags") or ()))
        if not all(isinstance(tag, str) for tag in tags):
            raise TypeError(f"tags must be strings, not {options['tags']!r}")
        return cls(
            prefix and prefix.removesuffix("_") + "_",
            tags,
            frozenset(as_tuple(options.get("scopes") or ())),
            guards_of(options.get("dependencies") or ()),
            () if rule is None else (_rule(rule),),
        )

    def around(self, inner: "Placement") -> "Placement":
        return Placement(
            self.prefix + inner.prefix,
            self.tags | inner.tags,
            self.scopes | inner.scopes,
            (*self.guards, *(at_home(guard, self.home) for guard in inner.guards)),
            (*self.rules, *(rule.placed(self.home) for rule in inner.rules)),
            self.path + inner.path,
            inner.home or self.home,
        )

    def holds(self, other: "Placement") -> bool:
        """Whether `other` came in through the router that this did."""
        return other.path[: len(self.path)] == self.path

    def needs(self) -> Iterator[Need]:
        yield from self.guards
        for rule in self.rules:
            yield from rule.needs.values()

    @property
    def is_open(self) -> bool:
        return not (self.scopes or self.guards or self.rules)

    async def shows(self, request: Request) -> bool:
        """Whether what stands here exists for this caller. A request runs each rule once."""
        for rule in self.rules:
            request.personal, verdicts = True, request.remembered()
            if (key := id(rule.function)) not in verdicts:
                verdicts[key] = await _verdict(rule, request)
            if not verdicts[key]:
                return False
        return True

    def has_scopes(self, request: Request) -> bool:
        return not self.scopes or request.has_scopes(self.scopes)

    def require_scopes(self, request: Request) -> None:
        if not self.has_scopes(request):
            # A better token would open it, so the caller is told which.
            raise InsufficientScope(self.scopes, request.runtime.settings)

    def without_guards_of(self, variables: Collection[str]) -> "Placement":
        """For a use that has no arguments yet: a completion, or a template's list."""
        guards = tuple(each for each in self.guards if not takes_variables(each, variables))
        return self if len(guards) == len(self.guards) else replace(self, guards=guards)

    async def run_guards(self, request: Request, variables: Mapping[str, Any] = {}) -> None:
        """For a use that does not call the entry's function, such as a subscription."""
        if not self.guards:
            return
        injector, varies = self.guards_for(tuple(variables))
        # A request may name thousands of one template's URIs.
        if varies or self not in request.remembered():
            await injector.run(request, _nothing, variables)
            request.remembered()[self] = True

    @cached_property
    def guards_for(self) -> Callable[[tuple[str, ...]], tuple[Any, bool]]:
        """From the names of variables: what runs the guards, and whether they take any."""

        def prepare(names: tuple[str, ...]) -> tuple[Any, bool]:
            varies = any(takes_variables(each, names) for each in self.guards)
            return injector_for(self.guards, {}, None, variables=names), varies

        return cache(prepare)


OPEN = Placement()


async def _nothing(values: object) -> None:
    pass


def _rule(function: Any) -> Hook:
    try:
        # A list may run hundreds of rules, so a thread is only for one that has dependencies.
        thread = any(type(need) is not TheContext for need in needs_of(function).values())
        return Hook(function, "ctx", thread=thread)
    except (TypeError, ValueError) as error:
        raise TypeError(f"visible must be a function of (ctx): {error}") from None


async def _verdict(rule: Hook, request: Request) -> bool:
    """A rule that fails hides its entry. An error would show that there is one."""
    try:
        return bool(await rule(request))
    except Exception as error:
        if not isinstance(sole_cause(error), errors_for_clients()):
            logger.exception("The visibility rule %s() failed", name_of(rule.function))
            request.remembered()[FAULT] = True
        return False
