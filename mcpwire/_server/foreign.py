"""The official SDK's and FastMCP's objects in a ported program, which must not pass for data."""

import functools
from typing import Any

from pydantic import BaseModel

from mcpwire import types
from mcpwire._protocol.framing import EncodeError

_PEERS = ("mcp", "mcp_types", "fastmcp")
# Their own conveniences, which have no counterpart on the wire, and what takes the place of each.
_INSTEAD = {
    "Image": "ImageContent",
    "Audio": "AudioContent",
    "File": "EmbeddedResource",
    "ToolResult": "CallToolResult",
    "ResourceResult": "ReadResourceResult",
    "ResourceContent": "TextResourceContents",
    "PromptResult": "GetPromptResult",
    "Message": "PromptMessage",
}


def names_among_peers(cls: Any) -> list[str]:
    """Of a class and its ancestors, as far as those are a peer's."""
    ancestors = getattr(cls, "__mro__", ())
    return [each.__name__ for each in ancestors if each.__module__.partition(".")[0] in _PEERS]


@functools.lru_cache(maxsize=1024)
def counterpart(cls: type) -> Any:
    """Our class for a peer's class of the protocol, and any other class itself."""
    for name in names_among_peers(cls):
        if name in _INSTEAD:
            raise EncodeError(f"{name} is {cls.__module__}'s; use mcpwire.types.{_INSTEAD[name]}")
        if name in types.__all__ and issubclass(cls, BaseModel):
            return getattr(types, name)
    return cls


def adopted(value: Any) -> Any:
    cls: Any = type(value)
    if (ours := counterpart(cls)) is cls:
        return value
    return ours.model_validate(value.model_dump(mode="json", by_alias=True, exclude_none=True))
