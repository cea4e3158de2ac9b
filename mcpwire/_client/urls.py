"""What the network links share."""

from urllib.parse import urlsplit

from mcpwire._protocol import framing
from mcpwire._session.peer import read_error
from mcpwire.errors import ConnectionClosedError, MCPError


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
