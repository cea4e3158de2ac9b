"""What differs between revisions of the protocol. Nothing else compares versions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mcpwire._protocol import codes
from mcpwire.errors import MCPError

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
TRACE_KEYS = ("traceparent", "tracestate", "baggage")
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
SEVERITY = {level: rank for rank, level in enumerate(_LEVELS)}


@dataclass(eq=False, frozen=True, slots=True)
class Revision:
    """What sets one revision apart from the others."""

    version: str
    stateless: bool = False
    batches: bool = False
    missing_content: frozenset[str] = frozenset()
    structured_results: bool = False
    elicitation_modes: frozenset[str] = frozenset()
    # Whether forms may have titled and multiple choices, and sampling may use tools.
    rich_questions: bool = False
    # Whether clients can take an SSE event with no data.
    primed_streams: bool = False
    resource_not_found: int = codes.RESOURCE_NOT_FOUND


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
    primed_streams=False,
    resource_not_found=codes.INVALID_PARAMS,
)

REVISIONS = {each.version: each for each in (LATEST, LATEST_SESSION, _STRUCTURED, ASSUMED, FIRST)}


def unsupported_version(requested: str, supported: Iterable[str]) -> MCPError:
    data = {"supported": list(supported), "requested": requested}
    message = f"Unsupported protocol version {codes.quoted(requested)}"
    return MCPError(codes.UNSUPPORTED_VERSION, message, data)


def checked_level(level: object) -> str:
    if type(level) is not str or level not in SEVERITY:
        levels = ", ".join(SEVERITY)
        raise codes.bad_params(f"The log level must be one of {levels}, not {codes.quoted(level)}")
    return level


def claims_stateless(meta: object) -> bool:
    """Whether a request's `_meta` asks to be served without a session."""
    if type(meta) is not dict:
        return False
    version = meta.get(VERSION_KEY)
    if version is None:
        return CAPABILITIES_KEY in meta
    revision = REVISIONS.get(version) if type(version) is str else None
    return revision is None or revision.stateless
