"""The exceptions that users raise and catch."""

import math
from typing import Any

__all__ = [
    "ConnectionClosedError",
    "MCPError",
    "RateLimitError",
    "ResourceNotFoundError",
    "ToolError",
]


class _Failure(Exception):
    """What the client knows of a request that failed."""

    # False only if it is certain that the request had no effect.
    may_have_run = True
    # Of the HTTP response that refused it: the status, and any `WWW-Authenticate` header.
    status: int | None = None
    challenge: str | None = None


class MCPError(_Failure):
    """A JSON-RPC error. A handler raises it to send one; the client raises those it receives."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(code, message, data)
        self.code = code
        self.message = message
        self.data = data

    def __str__(self) -> str:
        return self.message


class RateLimitError(MCPError):
    """Refuses a request for `retry_after` seconds. On Streamable HTTP it is a 429."""

    def __init__(self, retry_after: float, message: str = "Too many requests") -> None:
        self.retry_after = max(1, math.ceil(retry_after))
        advice = f"{message.rstrip('.')}. Try again in {self.retry_after} s"
        super().__init__(-31001, advice, {"retryAfter": self.retry_after})
        self.args = (retry_after, message)


class ToolError(Exception):
    """A failure whose text is meant for the model. Other exceptions stay on the server."""


class ResourceNotFoundError(Exception):
    """Raised by a resource function when its URI fits the template but names nothing."""


class ConnectionClosedError(_Failure, ConnectionError):
    """The peer could not be reached, or went away before it answered."""
