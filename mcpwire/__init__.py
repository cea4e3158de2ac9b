"""MCP servers and clients on stdio, SSE, WebSocket and Streamable HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mcpwire._version import __version__
from mcpwire.errors import (
    ConnectionClosedError,
    MCPError,
    RateLimitError,
    ResourceNotFoundError,
    ToolError,
)

if TYPE_CHECKING:
    from mcpwire._client.client import Client
    from mcpwire._client.group import ClientGroup
    from mcpwire._front.ratelimit import RateLimit
    from mcpwire._front.router import Router
    from mcpwire._front.server import Server
    from mcpwire._server.context import Context, get_context
    from mcpwire._server.needs import Depends
    from mcpwire._session.settings import Limits

__all__ = [
    "Client",
    "ClientGroup",
    "ConnectionClosedError",
    "Context",
    "Depends",
    "Limits",
    "MCPError",
    "RateLimit",
    "RateLimitError",
    "ResourceNotFoundError",
    "Router",
    "Server",
    "ToolError",
    "__version__",
    "get_context",
]

# Loaded on first use, so that a server does not pay for the client, nor the reverse.
_HOMES = {
    "Client": "mcpwire._client.client",
    "ClientGroup": "mcpwire._client.group",
    "Context": "mcpwire._server.context",
    "Depends": "mcpwire._server.needs",
    "Limits": "mcpwire._session.settings",
    "RateLimit": "mcpwire._front.ratelimit",
    "Router": "mcpwire._front.router",
    "Server": "mcpwire._front.server",
    "get_context": "mcpwire._server.context",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'mcpwire' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
