"""The parameters that the server fills, and a client never does: dependencies and the request."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, get_origin

from mcpwire._server.context import Context
from mcpwire._server.hints import (
    alternatives,
    annotations_in,
    body_of,
    imported_classes,
    is_subclass,
    name_of,
    parameters_of,
)

# What FastAPI fills by a parameter's class, and the module of each.
_FILLED_BY_FASTAPI = {
    "Response": "starlette.responses",
    "BackgroundTasks": "starlette.background",
    "SecurityScopes": "fastapi.security",
}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_PEERS = ("fastmcp.server.", "mcp.server.", "uncalled_for.", "docket.")


@dataclass(eq=False, repr=False)
class Marker:
    dependency: Callable[..., Any] | None
    use_cache: bool

    def __repr__(self) -> str:
        return f"Depends({name_of(self.dependency) if self.dependency else ''})"


def Depends(dependency: Callable[..., Any] | None = None, *, use_cache: bool = True) -> Any:
    """Fill a parameter with what `dependency` returns or yields. It is by default the hint."""
    return Marker(dependency, use_cache)


@dataclass(eq=False, repr=False)
class Dependency:
    function: Callable[..., Any]
    # mcpwire's or FastAPI's.
    marker: Any
    needs: "Needs"
    # Its other parameters, which FastAPI reads from the URL and mcpwire leaves at their defaults.
    others: tuple[inspect.Parameter, ...]

    @property
    def is_native(self) -> bool:
        return isinstance(self.marker, Marker)

    @functools.cached_property
    def is_async_generator(self) -> bool:
        return inspect.isasyncgenfunction(body_of(self.function))

    @functools.cached_property
    def has_teardown(self) -> bool:
        return self.is_async_generator or inspect.isgeneratorfunction(body_of(self.function))


@dataclass(eq=False, repr=False)
class TheContext:
    # The included server whose lifespan it shows, if not the running one's.
    home: Hashable = None


class TheConnection:
    """Starlette's `Request` or `HTTPConnection`."""


@dataclass(eq=False, repr=False)
class FromFastAPI:
    """Such as a `Header()`, which FastAPI reads from the parameter as it was written."""

    parameter: inspect.Parameter


@dataclass(eq=False, repr=False)
class Variable:
    """An entry's argument or a template's variable, which a dependency names as its own."""

    parameter: inspect.Parameter


Need: TypeAlias = Dependency | TheContext | TheConnection | FromFastAPI | Variable
Needs: TypeAlias = Mapping[str, Need]


def is_marker(value: Any) -> bool:
    return isinstance(value, (Marker, *imported_classes("fastapi.params", "Depends")))


def _refuse_foreign(name: str, value: Any) -> None:
    for cls in (value if isinstance(value, type) else type(value)).__mro__:
        if cls.__module__.startswith(_PEERS) or cls.__name__.lstrip("_") == "Depends":
            what = f"{cls.__name__.lstrip('_')} from {cls.__module__}"
            instead = (
                "mcpwire.Context" if "Context" in cls.__name__ else "mcpwire.Depends(function)"
            )
            raise TypeError(f"the parameter {name} uses {what}; use {instead} in its place")


def refuse_foreign_context(name: str, hint: Any) -> None:
    """It would be taken for an argument."""
    for kind in (get_origin(each) or each for each in alternatives(hint)):
        if isinstance(kind, type) and kind.__name__.startswith("Context"):
            _refuse_foreign(name, kind)


def need_of(parameter: inspect.Parameter, *, native: bool = False) -> Need | None:
    """None for an argument. `native` is for a parameter of a `mcpwire.Depends`."""
    name, hint, kinds = parameter.name, parameter.annotation, alternatives(parameter.annotation)
    marks = [*annotations_in(hint), parameter.default]
    if any(inspect.isfunction(each) and each.__name__ in ("Depends", "Security") for each in marks):
        raise TypeError(f"the parameter {name} names Depends without calling it")
    if markers := [*filter(is_marker, marks)]:
        return dependency_of(markers[-1], kinds[0], f"the parameter {name}")
    for each in annotations_in(hint, nested=True):
        if is_marker(each):
            raise TypeError(f"the parameter {name} has a dependency inside its type, not around it")
    if any(is_subclass(each, Context) for each in kinds) or (name, hint) == (
        "ctx",
        parameter.empty,
    ):
        return TheContext()
    for each in marks:
        _refuse_foreign(name, each)
    sockets = imported_classes("starlette.websockets", "WebSocket")
    if any(is_subclass(each, sockets) for each in kinds):
        raise TypeError(f"the parameter {name} is a WebSocket; take a Request, on every transport")
    connections = imported_classes("starlette.requests", "HTTPConnection")
    if any(is_subclass(each, connections) for each in kinds):
        return TheConnection()
    filled = tuple(
        cls for kind, at in _FILLED_BY_FASTAPI.items() for cls in imported_classes(at, kind)
    )
    read = imported_classes("fastapi.params", "Header", "Cookie", *(["Query"] if native else []))
    if is_subclass(kinds[0], filled) or any(isinstance(each, read) for each in marks):
        return FromFastAPI(parameter)
    return None


def dependency_of(marker: Any, hint: Any, where: str) -> Dependency:
    function = marker.dependency or hint
    if function in (inspect.Parameter.empty, Any) or not callable(function):
        raise TypeError(f"{where} needs a function to call: write Depends(function)")
    try:
        # It is the key of its value, and of its override.
        hash(function)
        return read_dependency(function, marker)
    except TypeError as error:
        raise TypeError(f"in the dependency {name_of(function)}(), {error}") from None


def read_dependency(function: Callable[..., Any], marker: Any) -> Dependency:
    native, written = isinstance(marker, Marker), parameters_of(function)
    needs = {each.name: need for each in written if (need := need_of(each, native=native))}
    others = (each for each in written if each.name not in needs)
    return Dependency(function, marker, needs, tuple(others))


def needs_of(function: Callable[..., Any]) -> dict[str, Need]:
    return {each.name: need for each in parameters_of(function) if (need := need_of(each))}


def with_variables(need: Any, names: Collection[str]) -> Any:
    """The same need, for an entry with these arguments. Refuses one that cannot be met there."""
    if not isinstance(need, Dependency):
        return need
    needs = {name: with_variables(each, names) for name, each in need.needs.items()}
    others = []
    for each in need.others:
        if _is_variable(each, need, names):
            needs[each.name] = Variable(each)
        elif need.is_native and each.default is each.empty and each.kind not in _VARIADIC:
            refuse_foreign_context(each.name, each.annotation)
            raise TypeError(
                f"in the dependency {name_of(need.function)}(), nothing fills the parameter "
                f"{each.name}: it can take the Context, dependencies and the entry's own arguments"
            )
        else:
            others.append(each)
    return replace(need, needs=needs, others=tuple(others))


def _is_variable(parameter: inspect.Parameter, owner: Dependency, names: Collection[str]) -> bool:
    """A check must see what the function will. But a `mcpwire.Depends` keeps its own defaults."""
    return parameter.name in names and not (
        owner.is_native and parameter.default is not parameter.empty
    )


def takes_variables(guard: Dependency, names: Collection[str]) -> bool:
    dependencies = (each for each in walk([guard]) if isinstance(each, Dependency))
    return any(_is_variable(other, each, names) for each in dependencies for other in each.others)


def guards_of(given: Iterable[Any]) -> tuple[Dependency, ...]:
    """From the option `dependencies`, whose values nobody takes."""
    if is_marker(given) or isinstance(given, str):
        raise TypeError("dependencies must be a list: write dependencies=[Depends(function)]")
    guards = []
    for each in given:
        markers = [*filter(is_marker, (*annotations_in(each), each))]
        if isinstance(each, str):
            advice = "put packages in pyproject.toml, or run `uv run --with PACKAGE`"
            raise TypeError(f"dependencies takes Depends(function), not {each!r}; {advice}")
        if not markers:
            _refuse_foreign("dependencies", each)
            raise TypeError(f"dependencies takes Depends(function), not {each!r}")
        guards.append(dependency_of(markers[-1], alternatives(each)[0], "an item of dependencies"))
    return tuple(guards)


def refuse_needs(function: Callable[..., Any], why: str) -> None:
    for name, need in needs_of(function).items():
        if not isinstance(need, TheContext):
            raise TypeError(f"{why}, so its parameter {name} cannot be a dependency")


def at_home(need: Any, home: Hashable) -> Any:
    """The same need, in a server that has a lifespan of its own and is now included."""
    if isinstance(need, Dependency) and home is not None:
        return replace(need, needs={name: at_home(n, home) for name, n in need.needs.items()})
    return TheContext(need.home or home) if isinstance(need, TheContext) else need


def lasts_a_lifespan(need: Need) -> bool:
    return isinstance(need, Dependency) and getattr(need.marker, "scope", None) == "lifespan"


def walk(needs: Iterable[Need]) -> Iterator[Need]:
    for need in needs:
        yield need
        if isinstance(need, Dependency):
            yield from walk(need.needs.values())
