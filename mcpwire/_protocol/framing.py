"""JSON-RPC messages to and from bytes. Every transport goes through here."""

import json
from typing import Any, TypeAlias

import orjson

from mcpwire._protocol.codes import PARSE_ERROR, Refusal, over_limit
from mcpwire.errors import MCPError

Object: TypeAlias = dict[str, Any]
RequestId: TypeAlias = int | str

_BOM = b"\xef\xbb\xbf"
# One pass over a message shows whether it can hold a huge integer or deep nesting.
_OUTLINE = bytes.maketrans(b"123456789[", b"000000000{")
_MAYBE_PAST_64_BITS = b"0" * 19
# Some hosts split lines at these.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
_ORJSON_SPARE_BYTES = 4096


class EncodeError(ValueError):
    """A value has no JSON form."""


def decode(data: bytes, max_depth: int = 128) -> Any:
    data = data.removeprefix(_BOM)
    outline = data.translate(_OUTLINE)
    try:
        value = orjson.loads(data)
        if outline.count(b"{") > max_depth and _deeper_than(value, max_depth):
            raise over_limit("The message is nested too deeply", "max_depth", max_depth, 400)
        # orjson would round such an integer to a float.
        return json.loads(data) if _MAYBE_PAST_64_BITS in outline else value
    except (ValueError, RecursionError) as error:
        raise Refusal(400, PARSE_ERROR, f"Parse error: {error}") from None


def _deeper_than(value: Any, depth: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def encode(value: Any, *, sort_keys: bool = False) -> bytes:
    """One line of JSON."""
    option = orjson.OPT_SORT_KEYS if sort_keys else 0
    try:
        data = orjson.dumps(value, None, option)
    except TypeError:
        try:
            data = orjson.dumps(_spell_out_integers(value), None, option | orjson.OPT_NON_STR_KEYS)
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodeError(str(error)) from None
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    # A copy sheds orjson's spare capacity, which would dwarf a small queued message.
    return memoryview(data).tobytes() if len(data) < _ORJSON_SPARE_BYTES else data


def _spell_out_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_out_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out_integers(item) for item in value]
    if isinstance(value, int) and value.bit_length() > 63:
        return orjson.Fragment(b"%d" % value)
    return value


def request(request_id: RequestId, method: str, params: Object) -> bytes:
    return encode({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def notification(method: str, params: Object | None = None) -> bytes:
    if params is None:
        return encode({"jsonrpc": "2.0", "method": method})
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def result(request_id: RequestId, value: Object) -> bytes:
    return encode({"jsonrpc": "2.0", "id": request_id, "result": value})


def error(request_id: RequestId | None, cause: MCPError) -> bytes:
    body: Object = {"code": cause.code, "message": cause.message}
    if cause.data is not None:
        body["data"] = cause.data
    # MCP leaves out an id that could not be read, where plain JSON-RPC has null.
    if request_id is None:
        return encode({"jsonrpc": "2.0", "error": body})
    return encode({"jsonrpc": "2.0", "id": request_id, "error": body})


def id_of(message: Any, key: str = "id") -> RequestId | None:
    value = message.get(key) if type(message) is dict else None
    return value if type(value) is int or type(value) is str else None


class LineSplitter:
    """Cuts a byte stream into messages. A line past the limit is dropped and given as None."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._skipping = False

    def feed(self, chunk: bytes) -> list[bytes | None]:
        *ends, rest = chunk.split(b"\n")
        lines: list[bytes | None] = []
        for line in ends:
            if self._skipping:
                self._skipping = False
                continue
            if self._partial:
                self._partial += line
                line, self._partial = bytes(self._partial), bytearray()
            line = line.removeprefix(_BOM).rstrip()
            if line:
                lines.append(line if len(line) <= self._limit else None)
        if rest and not self._skipping:
            self._partial += rest
            if len(self._partial) > self._limit + len(_BOM + b"\r"):
                self._partial, self._skipping = bytearray(), True
                lines.append(None)
        return lines
