"""Reads what servers send, as they really write it."""

import contextlib
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeGuard, TypeVar

from pydantic import BaseModel, ValidationError

from mcpwire._protocol import framing
from mcpwire._protocol.codes import INTERNAL_ERROR, PARSE_ERROR, quoted
from mcpwire._protocol.framing import Object, present
from mcpwire.errors import MCPError
from mcpwire.types import CallToolResult

Result = TypeVar("Result", bound=BaseModel)
ReadCall: TypeAlias = Callable[[Any], Awaitable[CallToolResult]]

# Where a message has its own members, whichever order they are in.
_EDGE_BYTES = 128
_ID_FIRST = re.compile(rb'\s*\{(?:\s*"jsonrpc"\s*:\s*"2.0"\s*,)?\s*"id"\s*:\s*"?(\d{1,18})[",\s]')
_ID_LAST = re.compile(rb'"id"\s*:\s*"?(\d{1,18})"?\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*\Z')


def decode(data: bytes, max_depth: int) -> Any:
    """What has no exact reading gets the nearest, as the call has run and cannot be repeated.

    Half of a surrogate pair and a byte that is not UTF-8 become U+FFFD, and NaN becomes None.
    """
    try:
        return framing.decode(data, max_depth)
    except MCPError as error:
        if error.code != PARSE_ERROR:
            raise
        try:
            text = data.decode("utf-8-sig", errors="replace")
            value = json.loads(text, strict=False, parse_constant=lambda _: None)
            text = re.sub(r"[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))
        except (ValueError, RecursionError):
            raise error from None
        return framing.decode(text.encode(), max_depth)


def broken_reply(data: bytes, problem: str) -> Object | None:
    """An error in place of a reply that is not JSON. None if it was no reply, as with a log."""
    head = data[:_EDGE_BYTES]
    named = _ID_FIRST.match(head) or _ID_LAST.search(data[-_EDGE_BYTES:])
    is_message = head.lstrip().startswith(b"{") and (b'"jsonrpc"' in head or b'"result"' in head)
    if not is_message or b'"method"' in head.partition(b'"result"')[0]:
        return None
    error = {"code": INTERNAL_ERROR, "message": f"{problem}: {quoted(data[:200])}"}
    return {"id": int(named[1]) if named else None, "error": error}


def is_reply(message: Any) -> TypeGuard[Object]:
    if type(message) is not dict or message.get("method") is not None:
        return False
    # A server's log lines may be JSON too.
    has_outcome = "result" in message or type(message.get("error")) is dict
    return "jsonrpc" in message or ("id" in message and has_outcome)


def own_id(given: Any) -> int | None:
    """The client's ids are integers. Some servers give them back as text, or as floats."""
    if type(given) is int:
        return given
    digits = str(given).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None


def read_introduction(result: Object) -> Object:
    """Go and others write null for what they lack."""
    offered = result.get("capabilities")
    return present(result) | {"capabilities": present(offered) if type(offered) is dict else {}}


async def read_call(result: Any) -> CallToolResult:
    return read_result(CallToolResult, result)


def read_result(model: type[Result], result: Any) -> Result:
    try:
        return model.model_validate(result)
    except ValidationError as error:
        if type(result) is dict and None in result.values():
            # Null for a list or a flag, as above.
            empty: Object = {key: [] for key in ("contents", "messages") if key in result}
            with contextlib.suppress(ValidationError):
                return model.model_validate(empty | present(result))
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        problem = f"The server's {model.__name__} is malformed at {where}: {first['msg']}"
        raise MCPError(INTERNAL_ERROR, problem) from error
