"""A user's function: its arguments, checked, and the way to call it."""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._server.context import Context
from mcpwire._server.hints import alternatives, hints_of, is_subclass, typed_dict
from mcpwire._server.schemas import compile_schema, describe, may_be_text, schema_of
from mcpwire.errors import MCPError


class BadArguments(Exception):
    """Its text names each field that is wrong."""


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


@contextlib.contextmanager
def registering(kind: str, function: Any) -> Iterator[None]:
    """Makes any mistake in a registration name the function."""
    if not callable(function):
        raise TypeError(f"A {kind} must be a function, not {function!r}; give options by keyword")
    try:
        yield
    except (TypeError, ValueError, NameError, PydanticUserError) as error:
        error_class = ValueError if isinstance(error, ValueError) else TypeError
        reason = describe(error) if isinstance(error, ValidationError) else error
        raise error_class(f"Cannot register the {kind} {name_of(function)}(): {reason}") from error


def is_async(function: Any) -> bool:
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def as_async(function: Callable[..., Any], *, thread: bool = True) -> Callable[..., Awaitable[Any]]:
    """A plain function runs in a worker thread, unless it must stay on the loop's."""
    if is_async(function):
        return function

    async def call(*args: Any, **kwargs: Any) -> Any:
        if thread:
            from anyio.to_thread import run_sync

            work = functools.partial(function, *args, **kwargs)
            result = await run_sync(work, abandon_on_cancel=True)
        else:
            result = function(*args, **kwargs)
        # A plain wrapper around an async function hands back its coroutine.
        return await result if inspect.isawaitable(result) else result

    return call


class Signature:
    """Turns a request's arguments into a function's."""

    def __init__(self, function: Callable[..., Any], written: Object | None = None) -> None:
        """A hand-`written` schema takes the place of the type hints."""
        hints = hints_of(function)
        self.returns = hints.get("return", Any)
        self.description = _docstring(function)
        self.context_name: str | None = None
        fields: dict[str, Any] = {}
        takes_any = False
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, Any)
            if parameter.kind is parameter.VAR_KEYWORD and written is not None:
                takes_any = True
            elif parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the parameter {name} is {parameter.kind.description}")
            elif any(is_subclass(member, Context) for member in alternatives(hint)):
                self.context_name = name
            else:
                fields[name] = _field(hint, parameter.default)
        self._validate: Callable[[Object], Object]
        if written is None:
            self.schema = self._from_hints(fields)
        else:
            self.schema = self._from_schema(written, None if takes_any else set(fields))
        properties = self.schema.get("properties", {})
        self._never_text = [name for name, field in properties.items() if not may_be_text(field)]

    def _from_hints(self, fields: dict[str, Any]) -> Object:
        arguments = typed_dict("Arguments", fields)
        # Some hosts invent an argument for a tool that takes none.
        arguments.__pydantic_config__ = ConfigDict(
            extra="forbid" if fields else "ignore", allow_inf_nan=False
        )
        adapter: TypeAdapter[Object] = TypeAdapter(arguments)
        self._validate = adapter.validator.validate_python
        return schema_of(adapter, "validation")

    def _from_schema(self, schema: Object, names: set[str] | None) -> Object:
        if schema.get("type") != "object":
            raise ValueError('an input schema must have "type": "object"')
        if names is not None and (unknown := schema.get("properties", {}).keys() - names):
            raise TypeError(f"it has no parameter for {sorted(unknown)} of its input schema")
        check = compile_schema(schema)

        def validate(arguments: Object) -> Object:
            if problems := check(arguments):
                raise BadArguments(problems)
            return {key: each for key, each in arguments.items() if names is None or key in names}

        self._validate = validate
        return schema

    def bind(self, arguments: Object, ctx: Context[Any] | None) -> Object:
        for name in self._never_text:
            # Hosts send lists, objects and numbers as JSON inside a string.
            if type(text := arguments.get(name)) is str:
                with contextlib.suppress(MCPError):
                    arguments = {**arguments, name: framing.decode(text.encode())}
        try:
            bound = self._validate(arguments)
        except ValidationError as error:
            raise BadArguments(describe(error)) from None
        if self.context_name is not None:
            bound[self.context_name] = ctx
        return bound


def _field(hint: Any, default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return hint
    info = default if isinstance(default, FieldInfo) else Field(default=default)
    return Annotated[hint, info] if info.is_required() else NotRequired[Annotated[hint, info]]


def _docstring(function: Any) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.cleandoc(function.__doc__) if function.__doc__ else None


def refuse_generator(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("it is a generator, and must return its result instead")
