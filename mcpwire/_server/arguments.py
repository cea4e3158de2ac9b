"""Checks a call's arguments, against a function's hints or a hand-written schema."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._server import places
from mcpwire._server.hints import typed_dict
from mcpwire._server.places import Place
from mcpwire._server.schemas import published, schema_of, without_null
from mcpwire._server.validation import (
    MISSING,
    SMALL_BYTES,
    Invalid,
    Path,
    Problem,
    Validator,
    first_problems,
    problems_of,
    steps_along,
)
from mcpwire._server.written import WrittenSchema
from mcpwire._session.settings import Leniency

_NONE = Leniency()
# Of values that pydantic checks again, for one member of a union after another.
_FEW_VISITS, _MOST_VISITS = 1000, 100_000
_NUMBERS = ("integer", "number")
_SCALARS = ("string", *_NUMBERS, "boolean")
# What hosts and models send for an argument that they mean to leave out.
_BLANKS = (None, "", "null")
_UNKNOWN = (places.UNKNOWN_KEY, "Additional properties are not allowed")
_ADVICE = ". The server option ignore_unknown_arguments would ignore unknown ones"


class BadArguments(Exception):
    """Its text names each field that is wrong."""


class Arguments:
    # As it is published.
    schema: Object
    _place: Place
    # jsonschema names a union, and not the value inside it that is wrong.
    _names_each_fault = True

    def check(self, arguments: Object) -> Object:
        """Raises Invalid."""
        raise NotImplementedError

    def with_leniency(self, leniency: Leniency) -> "Arguments":
        raise NotImplementedError

    def exactly(self, arguments: Object) -> Object:
        try:
            return self.check(arguments)
        except Invalid as error:
            raise BadArguments(error) from None

    def from_host(self, arguments: Object) -> Object:
        """A blank that is refused as a value can only mean that the argument is unset."""
        try:
            return self.check(arguments)
        except Invalid as error:
            problems = error.problems
        # More than one round, since a check names only so many problems.
        for attempt in range(4):
            refused = {*_blanks_named(self._place, arguments, problems)}
            if not refused and self._names_each_fault:
                break
            by_type = attempt > 0 or not refused
            blanks = [*_blanks(self._place, arguments, refused, by_type=by_type)]
            if not blanks:
                break
            arguments = _unset(arguments, blanks)
            try:
                return self.check(arguments)
            except Invalid as error:
                problems = error.problems
        has_unknown = any(
            text.startswith(each) and len(path) == depth
            for path, text in problems
            for each, depth in zip(_UNKNOWN, (1, 0), strict=True)
        )
        raise BadArguments(f"{Invalid(problems)}{_ADVICE if has_unknown else ''}")


def _blanks_named(
    root: Place, arguments: Object, problems: Iterable[Problem]
) -> Iterator[tuple[Place, str, Any]]:
    for path, _ in problems:
        place = root
        for _, container, key in steps_along(arguments, path):
            if (value := container[key]) in _BLANKS and _can_be_unset(place, key, value):
                yield place, key, value
            place = place.at(key)


def _can_be_unset(place: Place, name: str, blank: str | None) -> bool:
    can_be_none = blank is not None and name in place.members and "null" in place.at(name).kinds
    return can_be_none or name in place.optional


_WITH_BLANKS = places.Search(
    lambda place: bool(place.members),
    lambda _, values: any(
        blank in each.values() for each in values if type(each) is dict for blank in _BLANKS
    ),
)


def _blanks(
    root: Place, arguments: Object, refused: Collection[Any], *, by_type: bool
) -> Iterator[tuple[Path, bool]]:
    """Each blank like those that were `refused`, and whether its member may be left out."""
    for path, place, found in root.find(arguments, _WITH_BLANKS):
        for name, value in found.items():
            if value in _BLANKS and _can_be_unset(place, name, value):
                kinds = place.members[name].kinds
                misfits = by_type and kinds and ("null" if value is None else "string") not in kinds
                if misfits or (place, name, value) in refused:
                    yield (*path, name), name in place.optional


def _unset(arguments: Object, blanks: Iterable[tuple[Path, bool]]) -> Object:
    """A copy, which shares whatever has no blank in it."""
    copies: dict[Any, Any] = {(): dict(arguments)}
    for path, is_optional in blanks:
        for depth in range(1, len(path)):
            if path[:depth] not in copies:
                outer, key = copies[path[: depth - 1]], path[depth - 1]
                outer[key] = copies[path[:depth]] = outer[key].copy()
        if is_optional:
            del copies[path[:-1]][path[-1]]
        else:
            copies[path[:-1]][path[-1]] = None
    result: Object = copies[()]
    return result


def validate_json(validator: Validator, place: Place, value: Any, data: bytes) -> Any:
    """`data` is the JSON of `value`. What would be too costly for pydantic is refused first."""
    is_large = len(data) > SMALL_BYTES
    if is_large and (floods := first_problems(places.floods_of_keys(place, value))):
        raise Invalid(floods)
    visits = places.repeated_visits(place, value)
    if visits > _MOST_VISITS and not validator.tells_members_apart:
        raise Invalid([((), "Nested too deeply for a union that has no discriminator")])
    return validator.from_json(
        data,
        value,
        seems_incomplete=is_large and place.holds([value], places.INCOMPLETE),
        is_costly=is_large or visits > _FEW_VISITS,
    )


class HintedArguments(Arguments):
    def __init__(self, fields: dict[str, Any], leniency: Leniency = _NONE) -> None:
        self._fields = fields
        # Some hosts invent an argument for a tool that takes none.
        ignores = leniency.ignore_unknown_arguments or not fields
        try:
            adapter, schema = _compile(fields, ignores)
        except PydanticUserError:
            _name_the_parameter(fields)
            raise
        self.schema = published(schema, "validation", nullable=leniency.nullable_arguments)
        self._place, self._validator = Place(schema), Validator(adapter)
        self._validate_plain: Callable[[Object], Object] = adapter.validator.validate_python
        optional = self._place.optional
        members = {
            name: without_null(each) if name in optional else each
            for name, each in schema["properties"].items()
        }
        self._is_plain = all(map(_is_plain, members.values()))
        self._numbers = [name for name, each in members.items() if each.get("type") in _NUMBERS]
        self._most_keys = len(members) + places.SPARE_KEYS

    def with_leniency(self, leniency: Leniency) -> Arguments:
        return HintedArguments(self._fields, leniency)

    def check(self, arguments: Object) -> Object:
        problems: list[Problem] | None = None
        try:
            if self._is_plain and len(arguments) <= self._most_keys:
                numbers = self._numbers
                has_booleans = bool in map(type, map(arguments.get, numbers)) if numbers else False
                bound = self._validate_plain(arguments)
            else:
                data = framing.encode(arguments)
                has_booleans = b"true" in data or b"false" in data
                bound = validate_json(self._validator, self._place, arguments, data)
        except ValidationError as error:
            problems = problems_of(error)
        except Invalid as error:
            problems = error.problems
        if problems or has_booleans:
            slips = places.booleans_for_numbers(self._place, arguments) if has_booleans else ()
            if problems := first_problems(itertools.chain(problems or (), slips)):
                raise Invalid(problems)
        return bound


def _compile(fields: dict[str, Any], ignores: bool) -> tuple[TypeAdapter[Object], Object]:
    shape = typed_dict("Arguments", fields)
    shape.__pydantic_config__ = ConfigDict(
        extra="ignore" if ignores else "forbid", allow_inf_nan=False
    )
    adapter: TypeAdapter[Object] = TypeAdapter(shape)
    return adapter, schema_of(adapter, "validation")


def _name_the_parameter(fields: dict[str, Any]) -> None:
    """pydantic names none, and its advice is about the options of a model."""
    for name, field in fields.items():
        try:
            _compile({name: field}, ignores=False)
        except PydanticUserError as error:
            if error.code not in ("schema-for-unknown-type", "invalid-for-json-schema"):
                raise TypeError(f"the parameter {name} cannot be read: {error.message}") from error
            cause = error.message.partition(". Set `arbitrary")[0]
            raise TypeError(
                f"the parameter {name} has a type that no client can send ({cause}). "
                "Give it only types that have a JSON form, or fill it with Depends(function)"
            ) from error


def _is_plain(schema: Object) -> bool:
    """Whether the value is the same thing in JSON and in Python."""
    is_converted = schema.keys() & {"format", "enum", "const", "contentMediaType"}
    return schema.get("type") in _SCALARS and not is_converted


class WrittenArguments(Arguments):
    _names_each_fault = False

    def __init__(
        self, schema: Object, needed: Collection[str] = (), leniency: Leniency = _NONE
    ) -> None:
        """`needed` are those that the function has no default for."""
        self.schema, self._needed = schema, needed
        self._written, self._place = WrittenSchema(schema), Place(schema)
        is_closed = schema.get("additionalProperties") is False
        self._drops_unknown = (
            leniency.ignore_unknown_arguments and is_closed and "patternProperties" not in schema
        )

    def with_leniency(self, leniency: Leniency) -> Arguments:
        return WrittenArguments(self.schema, self._needed, leniency)

    def check(self, arguments: Object) -> Object:
        if self._drops_unknown:
            known = self.schema.get("properties", ())
            arguments = {name: value for name, value in arguments.items() if name in known}
        missing = [((name,), MISSING) for name in self._needed if name not in arguments]
        if problems := self._written.problems(arguments) or missing:
            raise Invalid(problems)
        return arguments
