"""What a schema allows at each place in a value, for the checks that pydantic does not make."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

from mcpwire._protocol.framing import Object
from mcpwire._server.validation import Path, Problem

# A model may know a field by more names than the one that it publishes.
SPARE_KEYS = 256
# As pydantic says it.
UNKNOWN_KEY = "Extra inputs are not permitted"
_ANYTHING: Object = {}
_FEW_ITEMS = 32

Trait: TypeAlias = Callable[["Place"], bool]


@dataclass(frozen=True, slots=True)
class Search:
    where: Trait
    # Whether any of these values, which stand at such a place, is sought.
    among: Callable[["Place", Sequence[Any]], bool]
    # The type of whatever is sought.
    kind: type = dict


def _options(schemas: Iterable[Any], root: Object, seen: tuple[str, ...] = ()) -> Iterator[Object]:
    """Every alternative, past unions and references. One that cannot be told is `{}`."""
    for schema in schemas:
        if not isinstance(schema, dict):
            yield from [_ANYTHING] if schema else []
        elif "type" in schema:
            yield schema
        elif union := schema.get("anyOf") or schema.get("oneOf"):
            yield from _options(union, root, seen)
        elif (reference := schema.get("$ref")) and reference not in seen:
            section, _, name = reference.removeprefix("#/").partition("/")
            named = root.get(section, {}) if section in ("$defs", "definitions") else {}
            yield from _options([named.get(name, True)], root, (*seen, reference))
        else:
            yield schema


def may_be_text(schema: Any, root: Object) -> bool:
    return any(
        any(isinstance(choice, str) for choice in option["enum"])
        if "enum" in option
        else "string" in option.get("type", "string")
        for option in _options([schema], root)
    )


def _kinds_of(option: Object) -> Collection[str]:
    kind = option.get("type", "any")
    return (
        [kind] if isinstance(kind, str) else [each if type(each) is str else "any" for each in kind]
    )


class Place:
    """A position in a value. There is one for each set of alternatives, so cycles close."""

    def __init__(self, root: Object, parent: "Place | None" = None, *options: Object) -> None:
        self._root = root
        self._known: dict[tuple[Any, ...], Place] = parent._known if parent else {}  # noqa: SLF001
        options = options if parent else (*_options([root], root),)
        distinct = {id(option): option for option in options}.values()
        kinds = {kind for option in distinct for kind in _kinds_of(option)}
        # Empty where anything may stand.
        self.kinds = set() if "any" in kinds else kinds
        self._objects = [each for each in distinct if self.kinds and "object" in _kinds_of(each)]
        self._arrays = [each for each in distinct if self.kinds and "array" in _kinds_of(each)]
        # How many times over the members of a union above have this place checked.
        containers = {*map(id, self._objects), *map(id, self._arrays)}
        self.repeats = sum(id(each) in containers for each in options) / (len(containers) or 1)
        self.is_tagged = False
        self._leads_to: dict[Trait, bool] = {}

    def _child(self, schemas: list[Any]) -> "Place":
        if self.is_tagged:
            # Only the member that the tag names is checked.
            options = [*{id(each): each for each in _options(schemas, self._root)}.values()]
        else:
            options = [*_options(schemas, self._root)]
        is_tagged = any(_is_tagged(each, self._root) for each in schemas)
        if (key := (is_tagged, *map(id, options))) not in self._known:
            place = Place(self._root, self, *options)
            place.is_tagged = is_tagged
            self._known[key] = place
        return self._known[key]

    @cached_property
    def members(self) -> dict[str, "Place"]:
        names = dict.fromkeys(name for each in self._objects for name in each.get("properties", ()))
        return {
            name: self._child(
                [each.get("properties", {}).get(name, _others(each)) for each in self._objects]
            )
            for name in names
        }

    @cached_property
    def other_members(self) -> "Place":
        return self._child([*map(_others, self._objects)])

    @cached_property
    def first_items(self) -> list["Place"]:
        count = max((len(each.get("prefixItems", ())) for each in self._arrays), default=0)
        return [self._child([_item(each, at) for each in self._arrays]) for at in range(count)]

    @cached_property
    def other_items(self) -> "Place":
        return self._child([each.get("items", True) for each in self._arrays])

    @cached_property
    def optional(self) -> set[str]:
        return {
            name
            for each in self._objects
            for name in each.get("properties", ())
            # In draft 3 it is a boolean.
            if not (isinstance(required := each.get("required"), list) and name in required)
        }

    @cached_property
    def required(self) -> list[set[str]]:
        """By each alternative that is an object."""
        return [{*each.get("required", ())} for each in self._objects]

    @cached_property
    def is_closed(self) -> bool:
        allowed = [each.get("additionalProperties") for each in self._objects]
        return bool(allowed) and all(each is False for each in allowed)

    def at(self, key: str | int) -> "Place":
        if isinstance(key, str):
            return self.members.get(key) or self.other_members
        return self.first_items[key] if key < len(self.first_items) else self.other_items

    def leads_to(self, trait: Trait) -> bool:
        """Whether this place has the trait, or one within it."""
        if (answer := self._leads_to.get(trait)) is None:
            seen, waiting = {self}, [self]
            while waiting and not trait(place := waiting[-1]):
                inner = {*place.members.values(), *place.first_items}
                inner = (inner | {place.other_members, place.other_items}) - seen
                seen |= inner
                waiting[-1:] = inner
            answer = self._leads_to[trait] = bool(waiting)
        return answer

    def find(
        self, value: Any, search: Search, path: Path = ()
    ) -> Iterator[tuple[Path, "Place", Any]]:
        where, kind = search.where, search.kind
        if type(value) is kind and where(self) and search.among(self, (value,)):
            yield path, self, value
        if type(value) is dict and self._objects:
            items: Iterable[tuple[Any, Any]] = value.items()
        elif type(value) is list and self._arrays:
            items = enumerate(value)
        else:
            return
        if len(value) <= _FEW_ITEMS or self.holds([value], search):
            worth_a_look = (dict, list, kind)
            for key, item in items:
                if type(item) in worth_a_look and (place := self.at(key)).leads_to(where):
                    yield from place.find(item, search, (*path, key))

    def holds(self, values: list[Any], search: Search) -> bool:
        """Quicker than `find`, since it takes all the values of a place at once."""
        if search.where(self) and search.among(self, values):
            return True
        inner = self._within(values, search.where)
        return any(place.holds(found, search) for place, found in inner if found)

    def _within(self, values: list[Any], trait: Trait) -> Iterator[tuple["Place", list[Any]]]:
        if self._objects and (dicts := [each for each in values if type(each) is dict]):
            for name, place in (members := self.members).items():
                if place.leads_to(trait):
                    yield place, [each[name] for each in dicts if name in each]
            if self.other_members.leads_to(trait):
                pairs = chain.from_iterable(map(dict.items, dicts))
                yield self.other_members, [item for name, item in pairs if name not in members]
        if self._arrays and (lists := [each for each in values if type(each) is list]):
            for at, place in enumerate(first := self.first_items):
                if place.leads_to(trait):
                    yield place, [each[at] for each in lists if at < len(each)]
            if self.other_items.leads_to(trait):
                yield self.other_items, [*chain.from_iterable(each[len(first) :] for each in lists)]


def _others(schema: Object) -> Any:
    return "patternProperties" in schema or schema.get("additionalProperties", False)


def _item(schema: Object, position: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[position] if position < len(first) else schema.get("items", True)


def _is_tagged(schema: Any, root: Object, seen: tuple[str, ...] = ()) -> bool:
    if not isinstance(schema, dict) or (reference := schema.get("$ref", "#")) in seen:
        return False
    target = root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
    seen = (*seen, reference) if target else seen
    inner = (target, *schema.get("anyOf", ()))
    return "oneOf" in schema or any(_is_tagged(each, root, seen) for each in inner)


_BOOLEANS = Search(
    lambda place: (
        "boolean" not in place.kinds and not place.kinds.isdisjoint(("integer", "number"))
    ),
    lambda _, values: bool in map(type, values),
    bool,
)
_NULLS = Search(
    lambda place: bool(place.kinds) and "null" not in place.kinds,
    lambda _, values: None in values,
    type(None),
)
_FLOODS = Search(
    lambda place: place.is_closed,
    lambda place, values: any(
        type(each) is dict and len(each) > SPARE_KEYS + len(place.members) for each in values
    ),
)


def _any_incomplete(place: Place, values: Sequence[Any]) -> bool:
    for names in place.required:
        values = [each for each in values if type(each) is dict and not names <= each.keys()]
    return bool(values)


INCOMPLETE = Search(lambda place: bool(place.required) and all(place.required), _any_incomplete)


def booleans_for_numbers(root: Place, value: Any) -> Iterator[Problem]:
    """pydantic would take `true` for 1, so that a slip became an order for one share."""
    for path, _, _ in root.find(value, _BOOLEANS):
        yield path, "Input should be a number, not a boolean"


def misplaced_nulls(root: Place, value: Any) -> Iterator[Problem]:
    """pydantic writes None in a field of any type, without a warning."""
    for path, place, _ in root.find(value, _NULLS):
        yield path, f"None is not of type {' or '.join(sorted(place.kinds))}"


def floods_of_keys(root: Place, value: Any) -> Iterator[Problem]:
    """pydantic would make an error for each unknown key, however many there are."""
    for path, place, found in root.find(value, _FLOODS):
        yield from (((*path, key), UNKNOWN_KEY) for key in found if key not in place.members)


def _repeats(place: Place) -> bool:
    return place.repeats > 1


def repeated_visits(root: Place, value: Any) -> float:
    """Where several members of a union contain that union, each level multiplies the work."""
    level: list[tuple[Place, Any, float]] = [(root, value, 1.0)]
    total = 0.0
    while level := [each for each in level if each[0].leads_to(_repeats)]:
        # A few checks of each value still make a cost in proportion to the size.
        total += sum(max(visits - 32, 0) * len(found) for _, found, visits in level)
        level = [
            (inner := place.at(key), item, visits * inner.repeats)
            for place, found, visits in level
            for key, item in (found.items() if type(found) is dict else enumerate(found))
            if type(item) in (dict, list)
        ]
    return total
