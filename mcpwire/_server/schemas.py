"""JSON Schemas: published in the plain form that hosts accept, or hand-written and enforced."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import Object

_MAX_PROBLEMS = 50
_FORM_FORMATS = ("email", "uri", "date", "date-time")
_NULL = {"type": "null"}
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", "not")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")


class _WithoutTitles(GenerateJsonSchema):
    """A title that repeats the field's name costs the model tokens and tells it nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default with no JSON form is simply not published."""


def schema_of(adapter: TypeAdapter[Any], mode: JsonSchemaMode) -> Object:
    """Several hosts reject `$ref`, so only what refers to itself stays a reference."""
    schema = adapter.json_schema(mode=mode, schema_generator=_WithoutTitles)
    definitions = schema.pop("$defs", {})
    cyclic: Object = {}

    def inline(node: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        node = dict(node)
        name = node.get("$ref", "").removeprefix("#/$defs/")
        if name in within or name in cyclic:
            if name not in cyclic:
                cyclic[name] = {}
                cyclic[name] = inline(definitions[name], (name,))
        elif name in definitions:
            del node["$ref"]
            target = {k: v for k, v in definitions[name].items() if (k, v) != ("title", name)}
            return inline(target | node, (*within, name))
        # Its mapping points at the definitions, and `const` already tells the choices apart.
        node.pop("discriminator", None)
        for key in node.keys() & _ONE_SCHEMA:
            node[key] = inline(node[key], within)
        for key in node.keys() & _SCHEMA_LISTS:
            node[key] = [inline(item, within) for item in node[key]]
        for key in node.keys() & _SCHEMA_MAPS:
            node[key] = {field: inline(item, within) for field, item in node[key].items()}
        if mode == "validation":
            for field in node.get("properties", {}).keys() - node.get("required", ()):
                node["properties"][field] = without_null(node["properties"][field])
        return node

    result: Object = inline(schema, ())
    result.pop("title", None)
    return result | {"$defs": cyclic} if cyclic else result


def without_null(field: Any) -> Any:
    """Leaving an optional field out says the same as null, and every host understands it."""
    if not isinstance(field, dict):
        return field
    field = {key: value for key, value in field.items() if key != "default" or value is not None}
    if _NULL not in field.get("anyOf", ()):
        return field
    others = [option for option in field.pop("anyOf") if option != _NULL]
    return (others[0] if len(others) == 1 else {"anyOf": others}) | field


def describe(error: ValidationError) -> str:
    return join_problems(problems_of(error))


def problems_of(error: ValidationError) -> list[tuple[Any, str]]:
    """Names each field. The values stay out, since they may be huge or secret."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    return [(problem["loc"], problem["msg"]) for problem in problems[:_MAX_PROBLEMS]]


def join_problems(problems: Iterable[tuple[Any, str]]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, path))[:200]}: {text[:300]}" if path else text[:300]
        for path, text in itertools.islice(problems, _MAX_PROBLEMS)
    )


def compile_schema(schema: Object) -> Callable[[Any], str]:
    """A check that returns what is wrong with a value, or "". ValueError if `schema` is bad."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012, specification_with

    dialect = schema.get("$schema")
    default: Any = None if dialect else Draft202012Validator
    validator_class = validators.validator_for(schema, default=default)
    if validator_class is None:
        raise ValueError(f"the JSON Schema dialect {dialect!r} is not supported")
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the schema is invalid at {error.json_path}: {error.message}") from None
    # An empty registry has no way to fetch anything.
    registry: Any = Registry()
    root = specification_with(dialect or "", default=DRAFT202012).create_resource(schema)
    _check_references(root, registry.resolver_with_root(root))
    validator = validator_class(schema, registry=registry)

    def check(value: Any) -> str:
        errors = validator.iter_errors(value)
        return join_problems((error.absolute_path, _brief(error.message)) for error in errors)

    return check


def _brief(message: str) -> str:
    # These messages open with the whole value and end with what is wrong with it.
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-190:]}"


def _check_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    contents = resource.contents
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(contents, dict) and keyword in contents:
            try:
                resolver.lookup(contents[keyword])
            except Unresolvable:
                problem = f"{keyword} {contents[keyword]!r} is not in the schema"
                raise ValueError(f"{problem}, and remote references are never fetched") from None
    for child in resource.subresources():
        _check_references(child, resolver.in_subresource(child))


def form_schema(form: type[BaseModel] | Object) -> Object:
    """Of an elicitation form, which may hold only flat, simple fields."""
    if isinstance(form, dict):
        return form
    if not (isinstance(form, type) and issubclass(form, BaseModel)):
        raise TypeError(f"A form must be a pydantic model or a JSON Schema, not {form!r}")
    return _form_of(form)


@functools.lru_cache(maxsize=256)
def _form_of(model: type[BaseModel]) -> Object:
    schema = schema_of(TypeAdapter(model), "validation")
    fields = {name: _form_field(model, name, each) for name, each in schema["properties"].items()}
    required = {"required": schema["required"]} if "required" in schema else {}
    return {"type": "object", "properties": fields, **required}


def _form_field(model: type[BaseModel], name: str, field: Object) -> Object:
    field = dict(without_null(field))
    if "const" in field:
        field["enum"] = [field.pop("const")]
    if field.get("format") not in _FORM_FORMATS:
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
