"""What a parameter's schema says of the slips that hosts and models make in arguments."""

from collections.abc import Iterable, Iterator
from typing import Any

from mcpwire._protocol.framing import Object

_SCALARS = ("string", "integer", "number", "boolean")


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
