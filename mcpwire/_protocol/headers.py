"""The HTTP headers that mirror a stateless request's body."""

import base64
import contextlib
import functools
import ipaddress
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from mcpwire._protocol.codes import HEADER_MISMATCH, quoted
from mcpwire._protocol.framing import Object, decode
from mcpwire._protocol.methods import CUSTOM, KNOWN_METHODS, METHODS
from mcpwire._protocol.revisions import VERSION_KEY
from mcpwire.errors import MCPError

Headers: TypeAlias = Mapping[bytes, bytes]
# Each `Mcp-Param-*` header of a tool, and the path to the argument that it mirrors.
Mirrors: TypeAlias = dict[str, tuple[str, ...]]

# On a stream: the most seconds that pass between its keep-alives.
KEEPALIVE_HEADER = b"mcpwire-keepalive"

_OPEN, _CLOSE = "=?base64?", "?="
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_FIELD_VALUE = re.compile(rb"[\t -~]*")
_SAFE_INTEGER = 2**53 - 1
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


def encode_value(value: object) -> str:
    text = _as_text(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not _is_wrapped(text):
        return text
    return _OPEN + base64.b64encode(text.encode()).decode() + _CLOSE


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_wrapped(text: str) -> bool:
    return text.startswith(_OPEN) and text[len(_OPEN) :].endswith(_CLOSE)


def _mismatch(problem: str) -> MCPError:
    return MCPError(HEADER_MISMATCH, f"Header mismatch: {problem}")


def _expect(name: str, raw: bytes | None, value: object, *, encoded: bool = False) -> None:
    if raw is None:
        if value is None:
            return
        raise _mismatch(f"the {name} header is missing")
    if not _FIELD_VALUE.fullmatch(raw):
        raise _mismatch(f"the {name} header has invalid characters")
    text = raw.decode().strip()
    if encoded and _is_wrapped(text):
        try:
            text = base64.b64decode(text[len(_OPEN) : -len(_CLOSE)], validate=True).decode()
        except ValueError:
            raise _mismatch(f"the {name} header is not valid Base64 of UTF-8") from None
    if type(value) in (int, float):
        text = re.sub(r"\.0+$", "", text)
    if value is None or text != (value if type(value) is str else _as_text(value)):
        raise _mismatch(f"{name} is {quoted(text)} but the body has {quoted(value)}")


def check_standard(headers: Headers, method: str, params: Object) -> None:
    meta = params.get("_meta")
    version = meta.get(VERSION_KEY) if type(meta) is dict else None
    key = METHODS.get(method, CUSTOM).subject
    subject = None if key is None else params.get(key)
    version = version if type(version) is str else None
    subject = subject if subject is None or type(subject) is str else _as_text(subject)
    raw = headers.get(b"mcp-protocol-version"), headers.get(b"mcp-method"), headers.get(b"mcp-name")
    _check_standard(raw, version, method, subject)


# The same few combinations come again and again. Only those that pass are remembered.
@functools.lru_cache(maxsize=256)
def _check_standard(
    raw: tuple[bytes | None, ...], version: str | None, method: str, subject: str | None
) -> None:
    raw_version, raw_method, raw_subject = raw
    # A body with no version is the dispatcher's to refuse, with another code.
    if version is not None:
        _expect("MCP-Protocol-Version", raw_version, version)
    _expect("Mcp-Method", raw_method, method)
    if METHODS.get(method, CUSTOM).subject:
        _expect("Mcp-Name", raw_subject, subject, encoded=True)


def bearer_in(headers: Headers) -> str:
    """Empty if there is no bearer token."""
    scheme, _, value = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    return value.strip() if scheme.lower() == "bearer" else ""


def check_name(headers: Headers, name: object) -> None:
    _expect("Mcp-Name", headers.get(b"mcp-name"), name, encoded=True)


def check_mirrors(headers: Headers, mirrors: Mirrors, arguments: Object) -> None:
    for name, path in mirrors.items():
        value = _value_at(arguments, path)
        if type(value) in (int, float) and abs(value) > _SAFE_INTEGER:
            raise _mismatch(f"{name} mirrors an integer outside the safe range")
        _expect(name, headers.get(name.lower().encode()), value, encoded=True)


def for_request(method: str, params: Object, mirrors: Mirrors) -> dict[str, str]:
    headers = {"MCP-Protocol-Version": params["_meta"][VERSION_KEY], "Mcp-Method": method}
    if (key := KNOWN_METHODS.get(method, CUSTOM).subject) and key in params:
        headers["Mcp-Name"] = encode_value(params[key])
    for name, path in mirrors.items():
        if (value := _value_at(params.get("arguments"), path)) is not None:
            headers[name] = encode_value(value)
    return headers


def _value_at(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if type(value) is str:
            # A tool takes an object as JSON in a string too, which must not dodge the header.
            with contextlib.suppress(MCPError):
                value = decode(value.encode())
        value = value.get(key) if isinstance(value, dict) else None
    return value


def find_mirrors(schema: Object) -> Mirrors:
    """Read a tool's `x-mcp-header` annotations. Raises ValueError for one that is not allowed."""
    mirrors: Mirrors = {}
    for path, node in _annotated(schema, ()):
        name, kind = node["x-mcp-header"], node.get("type")
        if not path:
            raise ValueError(f"x-mcp-header {name!r} is not on a plain chain of properties")
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise ValueError(f"x-mcp-header {name!r} is not a valid header name")
        kinds = [each for each in kind if each != "null"] if isinstance(kind, list) else [kind]
        if kinds not in (["string"], ["integer"], ["boolean"]):
            raise ValueError(f"x-mcp-header {name!r} needs a string, integer or boolean")
        if f"mcp-param-{name}".lower() in map(str.lower, mirrors):
            raise ValueError(f"x-mcp-header {name!r} is used twice")
        mirrors[f"Mcp-Param-{name}"] = path
    return mirrors


def _annotated(
    node: Any, path: tuple[str, ...] | None
) -> Iterator[tuple[tuple[str, ...] | None, Object]]:
    if isinstance(node, list):
        for item in node:
            yield from _annotated(item, None)
    elif isinstance(node, dict):
        if "x-mcp-header" in node:
            yield path, node
        for keyword, value in node.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, child in value.items():
                    yield from _annotated(child, None if path is None else (*path, name))
            elif keyword not in _DATA_KEYWORDS:
                yield from _annotated(value, None)


def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
