"""A user's function: its arguments, published and checked."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import UnionType
from typing import Annotated, Any, NotRequired, Union, get_args, get_origin

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._server.context import context_of
from mcpwire._server.hints import (
    alternatives,
    annotations_in,
    fixed_by_partials,
    hints_of,
    layers,
    name_of,
    typed_dict,
)
from mcpwire._server.needs import Need, TheContext, need_of, refuse_foreign_context
from mcpwire._server.request import Request
from mcpwire._server.schemas import compile_schema, describe, join_problems, problems_of, schema_of
from mcpwire.errors import MCPError

# With any of these, a schema may take more than its "properties" name.
_OPEN_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties"}
_SCALARS = ("string", "integer", "number", "boolean")


class BadArguments(Exception):
    """Its text names each field that is wrong."""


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


class Signature:
    """Turns a request's arguments into a function's."""

    def __init__(
        self,
        function: Callable[..., Any],
        written: Object | None = None,
        *,
        documented: bool = True,
    ) -> None:
        """A hand-`written` schema takes the place of the type hints.

        If `documented`, what the docstring says of a parameter goes into the schema.
        """
        if isinstance(function, type):
            raise TypeError("it is a class; register a function, or a method of an instance")
        hints = hints_of(function)
        self.returns = hints.get("return", Any)
        self.needs: dict[str, Need] = {}
        self.context_name: str | None = None
        fixed = fixed_by_partials(function)
        parameters: dict[str, tuple[Any, Any]] = {}
        takes_any = False
        for name, parameter in inspect.signature(function).parameters.items():
            need = need_of(parameter.replace(annotation=hints.get(name, parameter.empty)))
            if parameter.kind is parameter.VAR_KEYWORD and written is not None:
                takes_any = True
            elif parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the parameter {name} is {parameter.kind.description}")
            elif isinstance(need, TheContext):
                self.needs[name], self.context_name = need, name
            elif name not in fixed and need is not None:
                self.needs[name] = need
            elif name not in fixed:
                refuse_foreign_context(name, hint := hints.get(name, Any))
                parameters[name] = (hint, parameter.default)
        # Of each argument, or None.
        self.defaults = {name: _plain_default(each[1]) for name, each in parameters.items()}
        fixed |= self.needs.keys()
        movable = parameters.keys() if documented and written is None else ()
        self.description, notes = _read_docstring(function, movable, fixed)
        for name, note in notes.items():
            parameters[name] = _with_note(*parameters[name], note)
        self.validate: Callable[[Object], Object]
        if written is None:
            self.schema = self._from_hints(parameters)
        else:
            self.schema = self._from_schema(written, parameters, fixed, takes_any)
        # A hand-written schema is enforced to the letter, so there "5" is not a number.
        self._decoded = object if written is None else (list, dict)
        fields = self.schema.get("properties", {})
        self.never_text = [name for name in fields if not may_be_text(fields[name], self.schema)]
        # Whether `bind` would add nothing to `validate`.
        self.is_direct = not self.never_text and self.context_name is None

    def _from_hints(self, parameters: dict[str, tuple[Any, Any]]) -> Object:
        fields = {name: _field(*parameter) for name, parameter in parameters.items()}
        shape = typed_dict("Arguments", fields)
        # Some hosts invent an argument for a tool that takes none.
        shape.__pydantic_config__ = ConfigDict(
            extra="forbid" if fields else "ignore", allow_inf_nan=False
        )
        adapter: TypeAdapter[Object] = TypeAdapter(shape)
        schema, validator = schema_of(adapter, "validation"), adapter.validator
        plain = all(map(is_plain, schema["properties"].values()))
        has_numbers = any(each.get("type") != "string" for each in schema["properties"].values())

        def validate(arguments: Object) -> Object:
            problems: Sequence[tuple[Any, str]] = ()
            try:
                if plain:
                    has_booleans = has_numbers and bool in map(type, arguments.values())
                    bound: Object = validator.validate_python(arguments)
                else:
                    data = framing.encode(arguments)
                    has_booleans = b"true" in data or b"false" in data
                    # Only from JSON does a strict model take text for a date, or a list for a set.
                    bound = validator.validate_json(data)
            except ValidationError as error:
                problems = problems_of(error)
            if problems or has_booleans:
                slips = booleans_for_numbers(arguments, [schema], schema)
                if text := join_problems(itertools.chain(problems, slips)):
                    raise BadArguments(text)
            return bound

        self.validate = validate
        return schema

    def _from_schema(
        self,
        schema: Object,
        parameters: dict[str, tuple[Any, Any]],
        fixed: set[str],
        takes_any: bool,
    ) -> Object:
        if schema.get("type") != "object":
            raise ValueError('an input schema must have "type": "object"')
        check = compile_schema(schema)
        declared = {*schema.get("properties", ()), *schema.get("required", ())}
        needed = [name for name, each in parameters.items() if each[1] is inspect.Parameter.empty]
        if filled := sorted(declared & self.needs.keys() - {self.context_name}):
            raise TypeError(f"its input schema has {filled}, which no client may set")
        if not takes_any and (unknown := declared - parameters.keys()):
            raise TypeError(f"it has no parameter for {sorted(unknown)} of its input schema")
        if not schema.keys() & _OPEN_KEYWORDS and (unknown := set(needed) - declared):
            raise TypeError(f"its input schema has no property for {sorted(unknown)}")

        def validate(arguments: Object) -> Object:
            missing = (((name,), "Field required") for name in needed if name not in arguments)
            if problems := check(arguments) or join_problems(missing):
                raise BadArguments(problems)
            return {
                name: value
                for name, value in arguments.items()
                if name in parameters or (takes_any and name not in fixed)
            }

        self.validate = validate
        return schema

    def bind(self, arguments: Object, request: Request | None) -> Object:
        for name in self.never_text:
            # Hosts send lists, objects and numbers as JSON inside a string.
            if type(text := arguments.get(name)) is str:
                with contextlib.suppress(MCPError):
                    if isinstance(value := framing.decode(text.encode()), self._decoded):
                        arguments = {**arguments, name: value}
        bound = self.validate(arguments)
        if self.context_name is not None and request is not None:
            bound[self.context_name] = context_of(request)
        return bound


def _field(hint: Any, default: Any) -> Any:
    if notes := _notes(hint):
        hint = Annotated[hint, Field(description=notes[-1])]
    if default is inspect.Parameter.empty:
        return hint
    info = default if isinstance(default, FieldInfo) else Field(default=default)
    if info.default is None and type(None) not in alternatives(hint):
        # `limit: int = None` is the old way to write an optional parameter.
        hint = hint | None
    return Annotated[hint, info] if info.is_required() else NotRequired[Annotated[hint, info]]


def _notes(hint: Any) -> list[str]:
    """The plain strings in `Annotated`, unless a later `Field` has a description of its own."""
    if get_origin(hint) in (Union, UnionType):
        members = [each for each in get_args(hint) if each is not type(None)]
        return _notes(members[0]) if len(members) == 1 else []
    notes: list[str] = []
    for each in getattr(hint, "__metadata__", ()):
        if type(each) is str:
            notes.append(each)
        elif isinstance(each, FieldInfo) and each.description:
            notes.clear()
    return notes


def _read_docstring(
    function: Any, movable: Collection[str], hidden: Collection[str]
) -> tuple[str | None, dict[str, str]]:
    docs = (each.__doc__ for each in layers(function) if each.__doc__ != functools.partial.__doc__)
    text, notes = inspect.cleandoc(next(filter(None, docs), "")), dict[str, str]()
    if ":" in text or "---" in text:
        from mcpwire._server.docstrings import take_notes

        text, notes = take_notes(text, movable, hidden)
    return text or None, notes


def _plain_default(default: Any) -> Any:
    if isinstance(default, FieldInfo):
        return None if default.is_required() or default.default_factory else default.default
    return None if default is inspect.Parameter.empty else default


def _with_note(hint: Any, default: Any, note: str) -> tuple[Any, Any]:
    """A description in the signature wins over the docstring's."""
    marks = (*annotations_in(hint), default)
    if _notes(hint) or any(isinstance(each, FieldInfo) and each.description for each in marks):
        return hint, default
    return Annotated[hint, note], default


def is_plain(schema: Object) -> bool:
    """Whether the value is the same thing in JSON and in Python."""
    return schema.get("type") in _SCALARS and not schema.keys() & {"format", "enum", "const"}


def _options(schemas: Iterable[Any], root: Object, seen: tuple[str, ...] = ()) -> Iterator[Object]:
    """Every alternative, past unions and references. One that cannot be told is `{}`."""
    for schema in schemas:
        if not isinstance(schema, dict):
            yield from [{}] if schema else []
        elif "type" in schema:
            yield schema
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            yield from _options(union, root, seen)
        elif (reference := schema.get("$ref")) and reference not in seen:
            target = root.get("$defs", {}).get(reference.removeprefix("#/$defs/"), {})
            yield from _options([target], root, (*seen, reference))
        else:
            yield schema


def may_be_text(schema: Any, root: Object) -> bool:
    return any(
        any(isinstance(choice, str) for choice in option["enum"])
        if "enum" in option
        else "string" in option.get("type", "string")
        for option in _options([schema], root)
    )


def booleans_for_numbers(
    value: Any, schemas: list[Any], root: Object, path: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """pydantic would take `true` for 1, so that a slip became an order for one share."""
    options = list(_options(schemas, root))
    kinds = [option.get("type") for option in options]
    if None in kinds or not kinds:
        return
    if type(value) is bool:
        if "boolean" not in kinds and ("integer" in kinds or "number" in kinds):
            yield path, "Input should be a number, not a boolean"
        return
    container = "object" if type(value) is dict else "array"
    options = [option for option in options if option["type"] == container]
    for key, item in value.items() if type(value) is dict else enumerate(value):
        if type(item) in (bool, dict, list):
            inner = [_child(option, key) for option in options]
            yield from booleans_for_numbers(item, inner, root, (*path, key))


def _child(schema: Object, key: str | int) -> Any:
    if isinstance(key, str):
        return schema.get("properties", {}).get(key, schema.get("additionalProperties", False))
    fixed = schema.get("prefixItems", ())
    return fixed[key] if key < len(fixed) else schema.get("items", True)
