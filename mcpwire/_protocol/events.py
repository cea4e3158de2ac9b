"""The names and errors of the Events extension, and how a webhook delivery is signed."""

import base64
import hmac
from datetime import UTC, datetime

from mcpwire._protocol.codes import quoted
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

EXTENSION = "io.modelcontextprotocol/events"
MODES = ("poll", "push", "webhook")

ACTIVE = "notifications/events/active"
EVENT = "notifications/events/event"
HEARTBEAT = "notifications/events/heartbeat"
ERROR = "notifications/events/error"
TERMINATED = "notifications/events/terminated"

NOT_FOUND = -32023
FORBIDDEN = -32024
RESOURCE_EXHAUSTED = -32025
UNSUPPORTED = -32026
CALLBACK_ENDPOINT_ERROR = -32027

SECRET_PREFIX = "whsec_"


def capabilities(settings: Object) -> Object:
    # ChatGPT looks for the top-level key of an earlier draft.
    return {"extensions": {EXTENSION: settings}, "events": settings}


def settings_in(declared: Object) -> Object | None:
    """What a server's capabilities say of events, or None if it has none."""
    extensions = declared.get("extensions")
    found = extensions.get(EXTENSION) if isinstance(extensions, dict) else None
    return found if isinstance(found, dict) else None


def iso_time(moment: float) -> str:
    text = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")


def unknown_event(name: object) -> MCPError:
    return MCPError(NOT_FOUND, f"Unknown event type: {quoted(name)}", {"kind": "event"})


def unsupported_mode(name: str, mode: object) -> MCPError:
    data = {"feature": "deliveryMode", "value": mode}
    return MCPError(UNSUPPORTED, f"{name} cannot be delivered by {quoted(mode)} here", data)


def forbidden(refusal: MCPError) -> MCPError:
    return MCPError(FORBIDDEN, refusal.message, refusal.data)


def schema_changed(name: str, feature: str) -> MCPError:
    data = {"feature": feature, "reason": "schema_changed"}
    return MCPError(UNSUPPORTED, f"The {feature} of {name} has changed", data)


class Exhausted(MCPError):
    """The extension's refusal at a limit. Its data does not name the setting."""

    setting: str


def exhausted(what: str, setting: str, most: int) -> MCPError:
    message = f"Too many {what} (the limit {setting} is {most})"
    error = Exhausted(RESOURCE_EXHAUSTED, message, {"limit": what, "max": most})
    error.setting = setting
    return error


def key_of(secret: object) -> bytes:
    """The bytes of a Standard Webhooks secret, whose Base64 may lack its padding."""
    if isinstance(secret, str) and secret.startswith(SECRET_PREFIX):
        text = secret.removeprefix(SECRET_PREFIX)
        try:
            key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            key = b""
        if 24 <= len(key) <= 64:
            return key
    raise ValueError(f"The secret must be {SECRET_PREFIX} and then 24 to 64 bytes in Base64")


def signature(key: bytes, message_id: str, timestamp: str, body: bytes) -> bytes:
    signed = f"{message_id}.{timestamp}.".encode() + body
    return b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256"))
