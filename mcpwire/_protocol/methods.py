"""What the protocol says of each method. An extension adds rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mcpwire._protocol import adapt
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import Revision


@dataclass(eq=False, repr=False, frozen=True, slots=True)
class Method:
    """One row of the table."""

    # Its eras: whether it exists in a session, and whether it exists without one.
    in_session: bool = True
    stateless: bool = True
    # Whether its effect is kept in the session, so that it cannot work without one.
    remembered: bool = False
    # The parameter that says what it is about, which the `Mcp-Name` header mirrors.
    subject: str | None = None
    # The list whose schemas say which of its arguments other headers mirror.
    mirrors_from: str | None = None
    # The attribute under which OpenTelemetry's conventions record that parameter.
    label: str | None = None
    # Whether a stateless client may be asked something during it.
    asks: bool = False
    # Whether it stays open to carry notifications of its own, and no logs.
    long_lived: bool = False
    cacheable: bool = False
    # Whether its result tells who the server is and what it offers.
    introduces: bool = False
    # For a list: the key of its result that holds the entries.
    entries: str | None = None
    # Rewrites its result for a revision of the session era.
    shape: Callable[[Object, Revision], Object] | None = None


CUSTOM = Method()
METHODS = {
    "initialize": Method(stateless=False, introduces=True),
    "ping": Method(stateless=False),
    "logging/setLevel": Method(stateless=False, remembered=True),
    "resources/subscribe": Method(stateless=False, remembered=True),
    "resources/unsubscribe": Method(stateless=False, remembered=True),
    "server/discover": Method(in_session=False, cacheable=True, introduces=True),
    "subscriptions/listen": Method(in_session=False, long_lived=True),
    "tools/list": Method(cacheable=True, entries="tools", shape=adapt.tool_list),
    "prompts/list": Method(cacheable=True, entries="prompts"),
    "resources/list": Method(cacheable=True, entries="resources"),
    "resources/templates/list": Method(cacheable=True, entries="resourceTemplates"),
    "tools/call": Method(
        subject="name",
        mirrors_from="tools/list",
        label="gen_ai.tool.name",
        asks=True,
        shape=adapt.tool_result,
    ),
    "prompts/get": Method(
        subject="name", label="gen_ai.prompt.name", asks=True, shape=adapt.prompt
    ),
    "resources/read": Method(subject="uri", asks=True, cacheable=True, shape=adapt.uncached),
    "completion/complete": Method(),
}
LISTS = {name: row.entries for name, row in METHODS.items() if row.entries}

_SUBSCRIPTION = Method(subject="name", mirrors_from="events/list")
# These apply only on a server that declares an event type, and in what a client sends. Elsewhere
# they are custom methods, which a program may answer by its own rules.
EVENT_METHODS = {
    "events/list": Method(entries="events"),
    "events/poll": _SUBSCRIPTION,
    "events/stream": replace(_SUBSCRIPTION, long_lived=True),
    "events/subscribe": _SUBSCRIPTION,
    "events/unsubscribe": _SUBSCRIPTION,
}
# Likewise, these apply only on a server that has a tool with `task=`.
TASK_METHODS = {f"tasks/{verb}": Method(subject="taskId") for verb in ("get", "update", "cancel")}
KNOWN_METHODS = METHODS | EVENT_METHODS | TASK_METHODS


def is_long_lived(method: str) -> bool:
    return KNOWN_METHODS.get(method, CUSTOM).long_lived
