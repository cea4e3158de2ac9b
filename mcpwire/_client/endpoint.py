"""Where a server is, and what it takes to reach it. The client and the bridge both start here."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from mcpwire._protocol import framing
from mcpwire._session.peer import read_error
from mcpwire._session.settings import MIB, Limits
from mcpwire.auth import AccessToken
from mcpwire.errors import ConnectionClosedError, MCPError

if TYPE_CHECKING:
    from mcpwire._client.asgi import HostedApp
    from mcpwire._runtime.runtime import Runtimes


@dataclass(frozen=True)
class Endpoint:
    # A URL, a command, or a server in this process.
    address: "str | Sequence[str | os.PathLike[str]] | Runtimes"
    transport: Literal["http", "sse"] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | os.PathLike[str] | None = None
    limits: Limits = field(default_factory=lambda: client_limits(64 * MIB))
    # Who calls a server in this process.
    access_token: AccessToken | None = None
    # What answers for the URL, in place of the network.
    app: "HostedApp | None" = None


def client_limits(max_message_bytes: int) -> Limits:
    return Limits(max_message_bytes=max_message_bytes, max_depth=512)


class HttpStatus(ConnectionClosedError):
    """An HTTP error that is not an MCP server's own."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def shown(url: str) -> str:
    """Without the password and query, which may be secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def is_local(url: str) -> bool:
    """A proxy from the environment could not reach this machine's loopback."""
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1") or host.startswith("127.")


def refusal(where: str, status: int, body: bytes) -> MCPError | HttpStatus:
    try:
        message = framing.decode(body)
    except MCPError:
        message = None
    if isinstance(message, dict) and "jsonrpc" in message and "error" in message:
        return read_error(message)
    text = " ".join(body[:200].decode(errors="replace").split())
    return HttpStatus(f"{where} answered HTTP {status}{': ' if text else ''}{text}", status)
