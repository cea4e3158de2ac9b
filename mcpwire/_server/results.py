"""Turns what a function returns into content and structured results."""

import base64
import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Never, NoReturn, get_args

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, SchemaSerializer, core_schema

from mcpwire import types
from mcpwire._protocol import framing
from mcpwire._protocol.adapt import wrap_schema
from mcpwire._protocol.framing import EncodeError, Object, from_model, from_numpy
from mcpwire._server.foreign import adopted, counterpart
from mcpwire._server.hints import alternatives, is_subclass
from mcpwire._server.places import Place, misplaced_nulls
from mcpwire._server.schemas import output_schema
from mcpwire._server.validation import describe, join_problems
from mcpwire._server.written import WrittenSchema

BLOCKS: tuple[type, ...] = get_args(types.ContentBlock)
_FOR_BINARY = (
    "it has bytes that are not UTF-8. Return binary data as ImageContent, AudioContent or an "
    'EmbeddedResource with BlobResourceContents, or give its model ser_json_bytes="base64"'
)
_ANY = SchemaSerializer(core_schema.any_schema())
_ALWAYS_FINITE = {str, int, bool, type(None)}
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


def text_block(text: str) -> Object:
    return {"type": "text", "text": text}


def tool_failure(text: str) -> Object:
    return {"content": [text_block(text)], "isError": True}


def to_json(value: Any, serializer: Any = _ANY, warnings: Any = False) -> tuple[Any, str]:
    """A value as plain data, and as text for a model to read."""
    try:
        plain = serializer.to_python(
            value, mode="json", by_alias=True, warnings=warnings, fallback=from_numpy
        )
    except EncodeError:
        raise
    except (PydanticSerializationError, ValueError) as error:
        # What the user's own serializer or property raises is a crash, whose text stays here.
        if error.__cause__ or (error.__traceback__ and error.__traceback__.tb_next):
            raise
        raise EncodeError(_FOR_BINARY if "utf-8" in str(error) else str(error)) from None
    if type(plain) is str:
        return plain, plain
    text = framing.encode(plain).decode()
    # Both libraries write such a number as null, without a word.
    if "null" in text:
        _refuse_non_finite(serializer.to_python(value, warnings=False), "result")
    return plain, text


def _refuse_non_finite(value: Any, path: str) -> None:
    if type(value).__module__.startswith("numpy"):
        value = from_numpy(value)
    if isinstance(value, float) and not math.isfinite(value):
        name = "NaN" if math.isnan(value) else "infinite"
        raise EncodeError(f"{path} is {name}, which JSON cannot carry")
    if isinstance(value, _CONTAINERS):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _ALWAYS_FINITE:
                _refuse_non_finite(item, f"{path}.{key}")


def to_block(value: Any) -> Object:
    if isinstance(value := adopted(value), BLOCKS):
        return from_model(value)
    return text_block(to_json(value)[1])


def _has_blocks(items: Iterable[Any]) -> bool:
    kinds: set[Any] = set(map(type, items))
    return any(issubclass(counterpart(kind), BLOCKS) for kind in kinds)


def infer_result(value: Any, *, structured: bool = True) -> Object:
    """The tool result for a value that has no declared shape."""
    if value is None:
        return {"content": []}
    if isinstance(value := adopted(value), types.CallToolResult):
        if value.structured_content is None:
            return from_model(value)
        data = to_json(value.structured_content)[0]
        return from_model(value) | {"structuredContent": data}
    items = value if isinstance(value, list | tuple) else [value]
    if _has_blocks(items):
        return {"content": [to_block(item) for item in items]}
    plain, text = to_json(value)
    if structured and type(plain) is dict:
        return {"content": [text_block(text)], "structuredContent": plain}
    return {"content": [text_block(text)]}


def _holds(hint: Any, kinds: tuple[type, ...], within: tuple[Any, ...] = ()) -> bool:
    # An alias may contain itself.
    return hint not in within and any(
        is_subclass(counterpart(member) if isinstance(member, type) else member, kinds)
        or any(_holds(each, kinds, (*within, hint)) for each in get_args(member))
        for member in alternatives(hint)
    )


def _is_open_sequence(hint: Any) -> bool:
    items = [each for argument in get_args(hint) for each in alternatives(argument)]
    return is_subclass(hint, Sequence) and (not items or Any in items or object in items)


class Output:
    """A tool's declared result."""

    def __init__(self, hint: Any, written: Object | None, structured: bool | None) -> None:
        self.schema = written
        self._structured = structured is not False
        if written is not None:
            self._check = WrittenSchema(written).describe
        self._adapter: TypeAdapter[Any] | None = None
        self._wrapped = self._may_hold_blocks = False
        # Text is not repeated as a structured value, which would double it on the wire.
        shapeless = (Any, object, type(None), NoReturn, Never, bytes) + (
            () if structured else (str,)
        )
        if written is None and self._structured:
            is_content = _holds(hint, (*BLOCKS, types.CallToolResult))
            if is_content or all(each in shapeless for each in alternatives(hint)):
                if structured:
                    raise TypeError("structured_output=True needs a return type that is data")
                return
            try:
                self._adapter = TypeAdapter(hint)
                schema = output_schema(self._adapter)
            except PydanticUserError as error:
                problem = f"its return type {hint} has no JSON Schema"
                raise TypeError(f"{problem}; change it, or pass structured_output=False") from error
            self._wrapped = schema.get("type") != "object"
            self.schema = wrap_schema(schema) if self._wrapped else schema
            self._place = Place(self.schema)
            self._may_hold_blocks = any(map(_is_open_sequence, alternatives(hint)))

    @functools.cached_property
    def _check(self) -> Callable[[Any], str]:
        return WrittenSchema(self.schema or {}).describe

    def result(self, value: Any) -> Object:
        if self.schema is None:
            if type(value) is str:
                return {"content": [{"type": "text", "text": value}]}
            return infer_result(value, structured=self._structured)
        if self._adapter is None or counterpart(value.__class__) is types.CallToolResult:
            value = adopted(value)
        if isinstance(value, types.CallToolResult):
            if value.is_error:
                return from_model(value)
            inner = value.structured_content
            inner = inner.get("result") if self._wrapped and isinstance(inner, dict) else inner
            checked = self.result(inner)["structuredContent"]
            return from_model(value) | {"structuredContent": checked}
        doubtful = self._adapter is None
        if self._adapter is None:
            plain, text = to_json(value)
        else:
            try:
                value = self._adapter.validator.validate_python(value, by_name=True)
            except ValidationError as error:
                raise EncodeError(f"it does not match the return type: {describe(error)}") from None
            try:
                plain, text = to_json(value, self._adapter.serializer, "error")
            except EncodeError:
                # Validation trusts an instance, such as a dataclass, whatever its fields hold.
                plain, text = to_json(value, self._adapter.serializer)
                doubtful = True
        structured = {"result": plain} if self._wrapped else plain
        problems = self._check(structured) if doubtful else ""
        if not doubtful and "null" in text:
            problems = join_problems(misplaced_nulls(self._place, structured))
        if problems:
            raise EncodeError(f"it does not match the output schema: {problems}")
        if self._may_hold_blocks and isinstance(value, list | tuple) and _has_blocks(value):
            return {"content": [*map(to_block, value)], "structuredContent": structured}
        return {"content": [text_block(text)], "structuredContent": structured}


def guess_mime_type(hint: Any) -> str | None:
    if hint is str:
        return "text/plain"
    if hint is bytes:
        return "application/octet-stream"
    is_data = is_subclass(hint, (Mapping, list, BaseModel)) or dataclasses.is_dataclass(hint)
    is_contents = _holds(hint, (*_CONTENTS, types.ReadResourceResult))
    return "application/json" if is_data and not is_contents else None


_CONTENTS = (types.TextResourceContents, types.BlobResourceContents)


def resource_result(uri: str, value: Any, mime_type: str | None) -> Object:
    if isinstance(value := adopted(value), types.ReadResourceResult):
        return from_model(value)
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(adopted(item), _CONTENTS) for item in items):
        return {"contents": [from_model(adopted(item)) for item in items]}
    if isinstance(value, str):
        default, body = "text/plain", {"text": value}
    elif isinstance(value, bytes | bytearray | memoryview):
        default, body = "application/octet-stream", {"blob": base64.b64encode(value).decode()}
    else:
        default, body = "application/json", {"text": framing.encode(to_json(value)[0]).decode()}
    return {"contents": [{"uri": uri, "mimeType": mime_type or default, **body}]}
