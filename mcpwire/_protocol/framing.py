"""JSON-RPC messages to and from bytes. Every transport goes through here."""

import itertools
import json
import re
import sys
from typing import Any, TypeAlias

import orjson

from mcpwire._protocol.codes import INVALID_PARAMS, PARSE_ERROR, Refusal, over_limit
from mcpwire.errors import MCPError

Object: TypeAlias = dict[str, Any]
RequestId: TypeAlias = int | str

_BOM = b"\xef\xbb\xbf"
_NEWLINE, _RETURN = b"\n\r"
# One pass over a message shows whether it can hold a huge integer or deep nesting.
_OUTLINE = bytes.maketrans(b"123456789[", b"000000000{")
# A bracket as a signed byte: 1 for a step in, and -1 for a step out.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]},"'))
_MAYBE_PAST_64_BITS = b"0" * 19
_MAYBE_PAST_FLOATS = b"0" * 309
# Some hosts split lines at these.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
_ORJSON_SPARE_BYTES = 4096
_ORJSON_DEPTH = 1024
# A scan of so many bytes costs about as much as starting a walk of the value, and as one step.
_SHORT_BYTES, _BYTES_PER_STEP = 4096, 128
# The scalar members at either end of a message, where clients put `id` and `method`.
_EDGE_BYTES = 512
_MEMBER = rb'\s*"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*"|-?\d+)\s*'
# Only a broken message needs these, so they are not compiled at start-up.
_HEAD = rb"\s*\{((?:%b,)*)" % _MEMBER
_TAIL = rb"((?:,%b)*)\}\s*\Z" % _MEMBER
_SURROGATE = rb"\\u[dD][89a-fA-F]"


class EncodeError(ValueError):
    """A value has no JSON form."""


def decode(data: bytes, max_depth: int = 128) -> Any:
    data = data.removeprefix(_BOM)
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        _refuse_unless_overflow(data, error, max_depth)
        value = None
    else:
        if len(data) > _SHORT_BYTES and _is_shallow_and_exact(value, len(data), max_depth):
            return value
    outline = data.translate(_OUTLINE)
    may_be_deep = len(data) > 2 * max_depth and outline.count(b"{") > max_depth
    if may_be_deep and _depth_of(data) > max_depth:
        raise _too_deep(max_depth)
    # orjson rounds such an integer to a float, so then it has only judged the syntax.
    try:
        return json.loads(data) if outline.find(_MAYBE_PAST_64_BITS) >= 0 else value
    except (ValueError, RecursionError) as error:
        raise Refusal(400, INVALID_PARAMS, f"A value cannot be read exactly: {error}") from None


def _refuse_unless_overflow(data: bytes, error: orjson.JSONDecodeError, max_depth: int) -> None:
    """orjson also refuses an integer that is too large for a float, which is valid JSON."""
    if _MAYBE_PAST_FLOATS in data.translate(_OUTLINE):
        try:
            orjson.loads(re.sub(rb"(\d{20})\d+", rb"\1", data))
            return
        except orjson.JSONDecodeError as other:
            error = other.with_traceback(None)
    if "depth" in error.msg:
        raise _too_deep(min(max_depth, _ORJSON_DEPTH)) from None
    raise Refusal(400, PARSE_ERROR, f"Parse error: {error}") from None


def levels_of(value: Any, size: int) -> list[list[Any]] | None:
    """What is at each depth of a value whose JSON is `size` bytes, if that is mostly text.

    None if it has so many parts that a scan of the bytes costs less than this walk.
    """
    levels, allowed = [[value]], size // _BYTES_PER_STEP
    while containers := [each for each in levels[-1] if type(each) is dict or type(each) is list]:
        if (allowed := allowed - sum(map(len, containers))) < 0:
            return None
        inner: list[Any] = []
        for each in containers:
            inner += each.values() if type(each) is dict else each
        levels.append(inner)
    return levels


def _is_shallow_and_exact(value: Any, size: int, max_depth: int) -> bool:
    """False also where only a scan can tell."""
    levels = levels_of(value, size)
    if levels is None or len(levels) - 1 > max_depth:
        return False
    return not any(type(each) is float and abs(each) >= 2**63 for at in levels for each in at)


def _too_deep(limit: int) -> MCPError:
    return over_limit("The message is nested too deeply", "max_depth", limit, 400)


def structure_of(data: bytes) -> bytes:
    """The brackets and commas that are outside of strings."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(None, _NOT_STRUCTURE)
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2])


def _depth_of(data: bytes) -> int:
    """Of valid JSON. A walk of the value would cost more than parsing."""
    steps = structure_of(data).translate(_STEPS, b",")
    # Most are innermost, and without those the depth is one less.
    outer = steps.replace(b"\x01\xff", b"")
    return bool(steps) + max(itertools.accumulate(memoryview(outer).cast("b")), default=0)


def encode(value: Any, sort_keys: bool = False) -> bytes:
    """One line of JSON."""
    option = orjson.OPT_SORT_KEYS if sort_keys else 0
    try:
        data = orjson.dumps(value, None, option)
    except TypeError:
        try:
            data = orjson.dumps(
                _spell_out_integers(value), from_numpy, option | orjson.OPT_NON_STR_KEYS
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodeError(str(error)) from None
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            # A search for one byte is many times as fast as one for several.
            if raw[0] in data and raw[-1] in data:
                data = data.replace(raw, escaped)
    # A copy sheds orjson's spare capacity, which would dwarf a small queued message.
    return b"".join((data, b"")) if len(data) < _ORJSON_SPARE_BYTES else data


def _spell_out_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_out_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out_integers(item) for item in value]
    if isinstance(value, int) and value.bit_length() > 63:
        return orjson.Fragment(b"%d" % value)
    return value


def from_numpy(value: Any) -> Any:
    """What a serializer falls back on. An array or a scalar of NumPy's becomes Python's own."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic | numpy.ndarray):
        raise EncodeError(f"Unable to serialize unknown type: {type(value)}")
    # A time in nanoseconds would become a bare integer.
    is_time = value.dtype.kind in "Mm" and "ns" in value.dtype.name
    return (value.astype(f"{value.dtype.kind}8[us]") if is_time else value).tolist()


def from_model(model: Any) -> Object:
    """One of `mcpwire.types` as it goes on the wire."""
    plain: Object = model.model_dump(mode="json", exclude_none=True, fallback=from_numpy)
    return plain


def present(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}


def request(request_id: RequestId, method: str, params: Object) -> bytes:
    return encode({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def notification(method: str, params: Object | None = None) -> bytes:
    if params is None:
        return encode({"jsonrpc": "2.0", "method": method})
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def result(request_id: RequestId, value: Object) -> bytes:
    return encode({"jsonrpc": "2.0", "id": request_id, "result": value})


def error_object(cause: MCPError) -> Object:
    return present({"code": cause.code, "message": cause.message, "data": cause.data})


def error(request_id: RequestId | None, cause: MCPError) -> bytes:
    said = error_object(cause)
    # Not in `data`, and only for a Refusal: a tool that lets another server's error out has run.
    if isinstance(cause, Refusal) and not cause.may_have_run:
        said["ran"] = False
    # MCP leaves out an id that could not be read, where plain JSON-RPC has null.
    return encode(present({"jsonrpc": "2.0", "id": request_id, "error": said}))


def id_of(message: Any, key: str = "id") -> RequestId | None:
    value = message.get(key) if type(message) is dict else None
    return value if type(value) is int or type(value) is str else None


def refused_id(data: bytes, cause: MCPError) -> RequestId | None:
    """The id of a request that was refused unread, so that its sender does not wait for ever."""
    # What is not JSON has no id. Half of a surrogate pair is JSON, though it is not text.
    if cause.code == PARSE_ERROR and not re.search(_SURROGATE, data):
        return None
    head, tail = re.match(_HEAD, data[:_EDGE_BYTES]), re.search(_TAIL, data[-_EDGE_BYTES:])
    try:
        members = decode(b'{%b"":0%b}' % (head[1], tail[1])) if head and tail else {}
    except MCPError:
        return None
    return id_of(members) if "method" in members else None


class Excerpt(bytes):
    """The two ends of a line that was too long to keep."""


class LineSplitter:
    """Cuts a byte stream into messages. A line past the limit is dropped and given as None.

    With `excerpts` it is given as an `Excerpt` instead, once it has ended.
    """

    def __init__(self, limit: int, *, excerpts: bool = False) -> None:
        self._limit = limit
        self._excerpts = excerpts
        self._partial = bytearray()
        self._skipping = False

    def feed(self, chunk: bytes) -> list[bytes | None]:
        # The search is far faster than the split, and most of a long line has no end in it.
        *ends, rest = chunk.split(b"\n") if _NEWLINE in chunk else (chunk,)
        is_fresh = not (self._partial or self._skipping) and len(chunk) <= self._limit
        # As most are: whole lines, with nothing to trim or drop but blank ones.
        if is_fresh and not (rest or _RETURN in chunk or _BOM[0] in chunk):
            return [*filter(bytes.strip, ends)]
        lines: list[bytes | None] = []
        for line in ends:
            if self._partial:
                self._partial += line
                line, self._partial = bytes(self._partial), bytearray()
            line = line.removeprefix(_BOM).removesuffix(b"\r")
            if self._skipping or len(line) > self._limit:
                if self._excerpts:
                    lines.append(Excerpt(line[:_EDGE_BYTES] + line[_EDGE_BYTES:][-_EDGE_BYTES:]))
                elif not self._skipping:
                    lines.append(None)
                self._skipping = False
            elif line and not line.isspace():
                lines.append(line)
        self._partial += rest
        if not self._skipping and len(self._partial) > self._limit + len(_BOM + b"\r"):
            self._skipping = True
            if not self._excerpts:
                lines.append(None)
        if self._skipping:
            del self._partial[2 * _EDGE_BYTES : -2 * _EDGE_BYTES]
        return lines
