"""JSON-RPC error codes, and the HTTP status that goes with an error."""

from collections.abc import Sequence
from typing import Any

from mcpwire.errors import MCPError

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

# mcpwire's own, outside the range that JSON-RPC reserves.
LIMIT_EXCEEDED = -31001
UNAVAILABLE = -31002
FORBIDDEN = -31003
OWN = (LIMIT_EXCEEDED, UNAVAILABLE, FORBIDDEN)
# Raised by the client, and by the bridge in its place.
TASK_CANCELLED = -31004

# A subscription that fails with one of these is worth making again.
TRANSIENT = (UNAVAILABLE, LIMIT_EXCEEDED, INTERNAL_ERROR)

# The data of the refusal on a connection whose token has expired, and the notification before it.
EXPIRED = {"reason": "token_expired"}
TOKEN_EXPIRED = "notifications/mcpwire/token_expired"
# Ends the reason for closing a WebSocket on which every request that ran has had its reply.
NONE_CUT = "; unanswered requests did not run"

# Sessions read a 404 as their own end, so these apply to stateless requests only.
STATELESS_STATUS = {
    METHOD_NOT_FOUND: 404,
    HEADER_MISMATCH: 400,
    MISSING_CAPABILITY: 400,
    UNSUPPORTED_VERSION: 400,
    LIMIT_EXCEEDED: 429,
}


class Refusal(MCPError):
    """An error of this server's own making. With a `status`, it has that in either era."""

    def __init__(
        self,
        status: int | None,
        code: int,
        message: str,
        data: Any = None,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        super().__init__(code, message, data)
        self.status = status
        self.headers = headers


def not_run(refusal: Refusal) -> Refusal:
    """Tells the client that the request had no effect, so that it may send it again."""
    refusal.may_have_run = False
    return refusal


def over_limit(what: str, name: str, value: float, status: int | None = None) -> Refusal:
    message = f"{what} (the limit {name} is {value})"
    return Refusal(status, LIMIT_EXCEEDED, message, {"limit": name, "value": value})


def too_large(limit: int) -> MCPError:
    return over_limit("The message is too large", "max_message_bytes", limit, 413)


def too_slow(limit: float) -> Refusal:
    error = over_limit("The body came too slowly", "body_timeout", limit)
    return Refusal(408, error.code, error.message, error.data, [(b"connection", b"close")])


def unavailable(message: str) -> Refusal:
    return Refusal(503, UNAVAILABLE, message)


def shutting_down() -> Refusal:
    # On a new connection, the next try may reach another worker.
    headers = [(b"connection", b"close")]
    return Refusal(503, UNAVAILABLE, "The server is shutting down", headers=headers)


def cut_short() -> Refusal:
    return unavailable("The server is shutting down, and cut the call short")


def token_expired() -> Refusal:
    return not_run(Refusal(401, FORBIDDEN, "The token has expired", EXPIRED))


def revoked() -> Refusal:
    return Refusal(403, FORBIDDEN, "The caller's access was revoked", {"reason": "revoked"})


def bad_request(message: str, status: int = 400) -> Refusal:
    return Refusal(status, INVALID_REQUEST, message)


def bad_params(message: str) -> MCPError:
    return MCPError(INVALID_PARAMS, message)


def is_not_found(error: MCPError) -> bool:
    """Whether a server says, in the way of either era, that a resource does not exist."""
    names_uri = isinstance(error.data, dict) and "uri" in error.data
    return error.code == RESOURCE_NOT_FOUND or (error.code == INVALID_PARAMS and names_uri)


def unknown_method(method: str) -> MCPError:
    return MCPError(METHOD_NOT_FOUND, f"Method not found: {quoted(method)}")


def quoted(value: object) -> str:
    """A peer's value, cut short enough to repeat in an error."""
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
