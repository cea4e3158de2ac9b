"""A span and a duration for each message, named by OpenTelemetry's conventions for MCP."""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from typing import TypeAlias

from opentelemetry import context, metrics, propagate, trace

from mcpwire._protocol import codes
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import CUSTOM, KNOWN_METHODS, METHODS
from mcpwire._protocol.revisions import REVISIONS, TRACE_KEYS, VERSION_KEY
from mcpwire._runtime.runtime import Dispatch
from mcpwire._runtime.session import Session
from mcpwire._server.handlers import Handlers
from mcpwire._server.instruments import SERVER
from mcpwire._session.peer import Call
from mcpwire._version import __version__
from mcpwire.errors import MCPError

Attributes: TypeAlias = dict[str, str | int]

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
# The conventions count these against the caller, and not as failures of the server.
_CALLERS_FAULT = (
    codes.PARSE_ERROR,
    codes.INVALID_REQUEST,
    codes.METHOD_NOT_FOUND,
    codes.INVALID_PARAMS,
    codes.RESOURCE_NOT_FOUND,
)
_NOTIFICATIONS = (
    "notifications/initialized",
    "notifications/progress",
    "notifications/roots/list_changed",
)
_WITH_URI = ("resources/read", "resources/subscribe", "resources/unsubscribe")
# A URI's user and password, and its query and fragment.
_PRIVATE = re.compile(r"(?<=://)[^/?#]*@|[?#].*", re.DOTALL)
_OTHER = "_OTHER"
_MAX_NAME_LENGTH, _MAX_URI_LENGTH = 128, 1024


def is_configured() -> bool:
    """The API's own providers are placeholders."""
    providers = (trace.get_tracer_provider(), metrics.get_meter_provider())
    placeholders = ("opentelemetry.trace", "opentelemetry.metrics")
    return not all(type(each).__module__.startswith(placeholders) for each in providers)


class _Vocabulary:
    """The values that a metric's attribute may have: the first so many that are offered."""

    def __init__(self, most: int) -> None:
        self.values: set[str] = set()
        self._most = most

    def admits(self, value: str) -> bool:
        if len(self.values) < self._most:
            self.values.add(value)
        return value in self.values


class Telemetry:
    """Goes around a dispatcher."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        # A handler-table server gives a result for any name, and a bridge passes on any code.
        self._names, self._codes = _Vocabulary(1000), _Vocabulary(100)
        self._tracer = trace.get_tracer("mcpwire", __version__)
        self._operations = _histogram(
            "mcp.server.operation.duration", "The time taken over a request or a notification"
        )
        self._sessions = _histogram(
            "mcp.server.session.duration", "The time from initialize to a session's end"
        )
        self._runs = _histogram("mcpwire.task.duration", "The time that one run of a task took")

    async def around(self, dispatch: Dispatch, session: Session, call: Call) -> Object:
        meta = found if type(found := call.params.get("_meta")) is dict else {}
        # What a client can make up stays out of the labels, whose number must be bounded.
        method = call.method if self._knows(call) else _OTHER
        labels, (label, name) = _labels(session, call, meta, method), _target(method, call)
        named = {label: name} if name else {}
        kind = trace.SpanKind.INTERNAL if session.runs_task else trace.SpanKind.SERVER
        attributes = labels | named | _particulars(session, call, meta)
        started, result, code = time.perf_counter(), None, None
        with self._span(f"{method} {name}" if name else method, kind, attributes, meta) as span:
            try:
                result = await dispatch(session, call)
                return result
            except Exception as error:
                code = error.code if isinstance(error, MCPError) else codes.INTERNAL_ERROR
                raise
            except asyncio.CancelledError:
                # None if the client cancelled or left, which is no failure.
                code = call.error_code
                raise
            finally:
                outcome = self._outcome(call, result, code)
                span.set_attributes(outcome)
                if "error.type" in outcome:
                    span.set_status(trace.StatusCode.ERROR)
                if name and result is None and not self._has(method, name):
                    span.update_name(method)
                elif name and self._names.admits(name):
                    labels |= named
                histogram = self._runs if session.runs_task else self._operations
                histogram.record(time.perf_counter() - started, labels | outcome)
                if method == "initialize" and result is not None and session.client:
                    self._time_session(session, call, started)

    @contextlib.contextmanager
    def _span(
        self, name: str, kind: trace.SpanKind, attributes: Attributes, meta: Object
    ) -> Iterator[trace.Span]:
        ambient = trace.get_current_span().get_span_context()
        carrier = {key: meta[key] for key in TRACE_KEYS if type(meta.get(key)) is str}
        attached = context.attach(propagate.extract(carrier, context.get_current()))
        # A span such as the HTTP request's is the parent, unless the client has named another.
        displaced = ambient.is_valid and trace.get_current_span().get_span_context() != ambient
        try:
            with self._tracer.start_as_current_span(
                name,
                kind=kind,
                attributes=attributes,
                links=[trace.Link(ambient)] if displaced else [],
                # An exception's text may quote arguments.
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                yield span
        finally:
            context.detach(attached)

    def _knows(self, call: Call) -> bool:
        if call.id is None:
            return call.method in _NOTIFICATIONS or call.method in self._handlers.notifications
        return call.method in KNOWN_METHODS or call.method in self._handlers.methods

    def _has(self, method: str, name: str) -> bool:
        """Whether there is such a tool or prompt, as far as can be told."""
        catalog = self._handlers.catalogs.get(method.partition("/")[0])
        return name in (self._names.values if catalog is None else catalog.entries)

    def _outcome(self, call: Call, result: Object | None, code: int | None) -> Attributes:
        if result is not None and call.method == "initialize":
            agreed = result.get("protocolVersion")
            return {"mcp.protocol.version": agreed} if agreed in list(REVISIONS) else {}
        if code is None:
            return {"error.type": "tool_error"} if result and result.get("isError") else {}
        said = str(code) if self._codes.admits(str(code)) else _OTHER
        # A notification has no response to carry a code.
        status: Attributes = {} if call.id is None else {"rpc.status_code": said}
        return status if status and code in _CALLERS_FAULT else status | {"error.type": said}

    def _time_session(self, session: Session, call: Call, started: float) -> None:
        labels: Attributes = {SERVER: session.runtime.name, **_network(session, call)}

        def record(ended: Session) -> None:
            labels["mcp.protocol.version"] = ended.revision.version
            if ended.refusal is codes.token_expired:
                labels["error.type"] = "token_expired"
            elif ended.cut_short:
                labels["error.type"] = "connection_closed"
            self._sessions.record(time.perf_counter() - started, labels)

        session.on_close = session.on_close or record


def _histogram(name: str, description: str) -> metrics.Histogram:
    meter = metrics.get_meter("mcpwire", __version__)
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
    )


def _labels(session: Session, call: Call, meta: Object, method: str) -> Attributes:
    labels: Attributes = {SERVER: session.runtime.name, "mcp.method.name": method}
    labels["mcp.protocol.version"] = _version(session, meta)
    if method == "tools/call":
        labels["gen_ai.operation.name"] = "execute_tool"
    return labels | _network(session, call)


def _target(method: str, call: Call) -> tuple[str, str]:
    """The attribute for the tool or prompt that a request names, if it does, and that name."""
    row = METHODS.get(method, CUSTOM)
    name = call.params.get(row.subject or "")
    return (row.label, name[:_MAX_NAME_LENGTH]) if row.label and type(name) is str else ("", "")


def _version(session: Session, meta: Object) -> str:
    claimed = meta.get(VERSION_KEY)
    if type(claimed) is str and claimed in REVISIONS and REVISIONS[claimed].stateless:
        return claimed
    return session.revision.version


def _network(session: Session, call: Call) -> Attributes:
    if session.transport == "stdio":
        return {"network.transport": "pipe"}
    if not session.transport or (scope := call.source.scope) is None:
        return {}
    version, server = scope.get("http_version", "1.1"), scope.get("server")
    is_unix = server is not None and server[1] is None
    labels: Attributes = {
        "network.transport": "unix" if is_unix else "quic" if version == "3" else "tcp"
    }
    if session.transport == "websocket":
        return labels | {"network.protocol.name": "websocket"}
    return labels | {"network.protocol.name": "http", "network.protocol.version": version}


def _particulars(session: Session, call: Call, meta: Object) -> Attributes:
    """What goes on a span only, since it has any number of values."""
    found: Attributes = {}
    if call.id is not None and not session.runs_task:
        found["jsonrpc.request.id"] = str(call.id)[:_MAX_NAME_LENGTH]
    opens = call.method == "initialize" and not session.forgetful
    if (opens or session.client) and not REVISIONS[_version(session, meta)].stateless:
        # On stdio and WebSocket a session has no id of its own.
        session.id = session.id or secrets.token_hex(16)
        # The id itself would let whoever reads the traces act in the session.
        found["mcp.session.id"] = hashlib.sha256(session.id.encode()).hexdigest()[:32]
    if call.method in _WITH_URI and type(uri := call.params.get("uri")) is str:
        found["mcp.resource.uri"] = _PRIVATE.sub("", uri)[:_MAX_URI_LENGTH]
    if session.transport and (client := (call.source.scope or {}).get("client")):
        found["client.address"] = client[0]
        if client[1]:
            found["client.port"] = int(client[1])
    return found
