"""The names and errors of the Tasks extension."""

from mcpwire._protocol.codes import MISSING_CAPABILITY, bad_params, quoted
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

EXTENSION = "io.modelcontextprotocol/tasks"
CAPABILITY: Object = {"extensions": {EXTENSION: {}}}
NOTICE = "notifications/tasks"
FINAL = ("completed", "failed", "cancelled")
# The extension has only a text for progress. In a task's `_meta`, this key has the numbers.
PROGRESS_KEY = "mcpwire/progress"


def is_declared(capabilities: object) -> bool:
    extensions = capabilities.get("extensions") if isinstance(capabilities, dict) else None
    return isinstance(extensions, dict) and isinstance(extensions.get(EXTENSION), dict)


def declared_in(capabilities: Object) -> Object:
    """The same capabilities, and this extension."""
    return capabilities | {"extensions": {EXTENSION: {}, **capabilities.get("extensions", {})}}


def not_declared(what: str) -> MCPError:
    message = f"{what} needs a client of revision 2026-07-28 with the extension {EXTENSION}"
    return MCPError(MISSING_CAPABILITY, message, {"requiredCapabilities": CAPABILITY})


def asks_to_declare(error: MCPError) -> bool:
    required = error.data.get("requiredCapabilities") if isinstance(error.data, dict) else None
    return error.code == MISSING_CAPABILITY and is_declared(required)


def not_found(task_id: object) -> MCPError:
    return bad_params(f"Task not found: {quoted(task_id)}. It may have expired, or been lost")
