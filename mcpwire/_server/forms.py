"""Elicitation forms, which may hold only flat, simple fields."""

import functools
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import Object
from mcpwire._server.schemas import compile_schema, describe, schema_of, without_null

_FORMATS = ("email", "uri", "date", "date-time")


def form_schema(form: type[BaseModel] | Object) -> Object:
    if isinstance(form, dict):
        return form
    if not (isinstance(form, type) and issubclass(form, BaseModel)):
        raise TypeError(f"A form must be a pydantic model or a JSON Schema, not {form!r}")
    return _from_model(form)


@functools.lru_cache(maxsize=256)
def _from_model(model: type[BaseModel]) -> Object:
    schema = schema_of(TypeAdapter(model), "validation")
    fields = {name: _field(model, name, each) for name, each in schema["properties"].items()}
    required = {"required": schema["required"]} if "required" in schema else {}
    return {"type": "object", "properties": fields, **required}


def _field(model: type[BaseModel], name: str, field: Object) -> Object:
    field = dict(without_null(field))
    if "const" in field:
        field["enum"] = [field.pop("const")]
    if field.get("format") not in _FORMATS:
        field.pop("format", None)
    kind = field.get("type")
    if kind == "array":
        items = field.get("items", {})
        choices = items.get("enum") or [each.get("const") for each in items.get("anyOf", ())]
        if choices and all(type(choice) is str for choice in choices):
            return field
    elif kind in ("string", "integer", "number", "boolean"):
        return field
    raise TypeError(
        f"{model.__name__}.{name} cannot be in a form, which takes only text, numbers, "
        "booleans, and one or several of a set of strings"
    )


def read_form(form: type[BaseModel] | Object, content: Object) -> Any:
    if isinstance(form, dict):
        problems = compile_schema(form)(content)
        if not problems:
            return content
    else:
        try:
            return form.model_validate_json(framing.encode(content))
        except ValidationError as error:
            problems = describe(error)
    raise bad_params(f"The answer does not fit the form: {problems}")
