"""What differs between revisions of the protocol. Nothing else compares versions."""

from dataclasses import dataclass, replace

from mcpwire._protocol.codes import (
    INVALID_PARAMS,
    RESOURCE_NOT_FOUND,
    UNSUPPORTED_VERSION,
    quoted,
)
from mcpwire.errors import MCPError

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
SEVERITY = {level: rank for rank, level in enumerate(_LEVELS)}

# Each list method, and the key of its result that holds the entries.
LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
CACHEABLE = frozenset({*LISTS, "resources/read", "server/discover"})
# The methods that may ask the client something, and the parameter that names their subject.
SUBJECTS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

STATELESS_METHODS = frozenset({"server/discover", "subscriptions/listen"})
SESSION_METHODS = frozenset(
    {"initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"}
)


@dataclass(frozen=True, slots=True)
class Revision:
    version: str
    stateless: bool = False
    batches: bool = False
    missing_methods: frozenset[str] = STATELESS_METHODS
    missing_content: frozenset[str] = frozenset()
    structured_results: bool = False
    # Whether a structured result may be something other than an object.
    bare_results: bool = False
    elicitation_modes: frozenset[str] = frozenset()
    # Whether forms may have titled and multiple choices, and sampling may use tools.
    rich_questions: bool = False
    # Whether clients can take an SSE event with no data.
    primed_streams: bool = False
    resource_not_found: int = RESOURCE_NOT_FOUND


FIRST = Revision("2024-11-05", missing_content=frozenset({"audio", "resource_link"}))
# What the specification says to assume of a client that names no revision.
ASSUMED = Revision("2025-03-26", batches=True, missing_content=frozenset({"resource_link"}))
_STRUCTURED = Revision("2025-06-18", structured_results=True, elicitation_modes=frozenset({"form"}))
LATEST_SESSION = replace(
    _STRUCTURED,
    version="2025-11-25",
    elicitation_modes=frozenset({"form", "url"}),
    rich_questions=True,
    primed_streams=True,
)
LATEST = replace(
    LATEST_SESSION,
    version="2026-07-28",
    stateless=True,
    missing_methods=SESSION_METHODS,
    bare_results=True,
    primed_streams=False,
    resource_not_found=INVALID_PARAMS,
)

REVISIONS = {each.version: each for each in (LATEST, LATEST_SESSION, _STRUCTURED, ASSUMED, FIRST)}


def unsupported_version(requested: str) -> MCPError:
    data = {"supported": list(REVISIONS), "requested": requested}
    return MCPError(UNSUPPORTED_VERSION, f"Unsupported protocol version {quoted(requested)}", data)


def claims_stateless(meta: object) -> bool:
    """Whether a request's `_meta` asks to be served without a session."""
    if type(meta) is not dict:
        return False
    version = meta.get(VERSION_KEY)
    if version is None:
        return CAPABILITIES_KEY in meta
    revision = REVISIONS.get(version) if type(version) is str else None
    return revision is None or revision.stateless
