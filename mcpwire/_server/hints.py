"""Reads a function's type hints into a form that pydantic takes."""

import functools
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Union, get_args, get_origin

import typing_extensions


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    hints = typing.get_type_hints(function, include_extras=True)
    if sys.version_info >= (3, 12):
        return hints
    twins: dict[type, Any] = {}
    return {name: _modernize(hint, twins) for name, hint in hints.items()}


def _modernize(hint: Any, twins: dict[type, Any]) -> Any:
    """On Python 3.11 pydantic refuses `typing.TypedDict`, so each gets a twin that it accepts."""
    if typing.is_typeddict(hint):
        if hint not in twins:
            fields = typing.get_type_hints(hint, include_extras=True)
            twin = twins[hint] = typed_dict(hint.__name__, fields)
            twin.__doc__, twin.__module__ = hint.__doc__, hint.__module__
            twin.__required_keys__ = hint.__required_keys__
            twin.__annotations__ = {key: _modernize(each, twins) for key, each in fields.items()}
        return twins[hint]
    origin, arguments = get_origin(hint), get_args(hint)
    modern = tuple(_modernize(argument, twins) for argument in arguments)
    if all(map(operator.is_, modern, arguments)):
        return hint
    if origin is types.UnionType:
        return functools.reduce(operator.or_, modern)
    return origin[modern if len(modern) > 1 else modern[0]]


def typed_dict(name: str, fields: dict[str, Any]) -> Any:
    factory: Any = typing_extensions.TypedDict
    return factory(name, fields)


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, without their `Annotated` wrappers."""
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        return [member for argument in get_args(hint) for member in alternatives(argument)]
    return [hint]


def is_subclass(hint: Any, parents: type | tuple[type, ...]) -> bool:
    origin = get_origin(hint) or hint
    return isinstance(origin, type) and issubclass(origin, parents)
