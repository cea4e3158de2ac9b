"""A span and a duration for each request, named by OpenTelemetry's conventions for MCP."""

import time
from collections.abc import Container

from opentelemetry import context, metrics, propagate, trace

from mcpwire._protocol.codes import INTERNAL_ERROR
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import CUSTOM
from mcpwire._protocol.revisions import TRACE_KEYS
from mcpwire._server.request import Handler, Request
from mcpwire._version import __version__
from mcpwire.errors import MCPError

# A handler-table server gives a result for any name, even one that a client made up.
_MAX_LABELLED_NAMES = 1000


def is_configured() -> bool:
    """The API's own providers are placeholders."""
    providers = (trace.get_tracer_provider(), metrics.get_meter_provider())
    placeholders = ("opentelemetry.trace", "opentelemetry.metrics")
    return not all(type(each).__module__.startswith(placeholders) for each in providers)


class Telemetry:
    def __init__(self, methods: Container[str], call_next: Handler) -> None:
        self._methods = methods
        self._call_next = call_next
        self._names: set[str] = set()
        self._tracer = trace.get_tracer("mcpwire", __version__)
        self._duration = metrics.get_meter("mcpwire", __version__).create_histogram(
            "mcp.server.operation.duration",
            unit="s",
            description="The time from a request's arrival to its result",
            explicit_bucket_boundaries_advisory=[0.001, 0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300],
        )

    async def __call__(self, request: Request) -> Object:
        # What a client can make up stays out of the labels, whose number must be bounded.
        method = request.method if request.method in self._methods else "_OTHER"
        labels = {"mcp.method.name": method, "mcp.protocol.version": request.revision.version}
        row = CUSTOM if method == "_OTHER" else request.row
        subject = {row.label: str(request.params.get(row.subject or ""))[:128]} if row.label else {}
        carrier = {
            key: request.meta[key] for key in TRACE_KEYS if type(request.meta.get(key)) is str
        }
        attached = context.attach(propagate.extract(carrier, context.get_current()))
        started = time.perf_counter()
        try:
            with self._tracer.start_as_current_span(
                " ".join((method, *subject.values())),
                kind=trace.SpanKind.SERVER,
                attributes=labels | subject | {"jsonrpc.request.id": str(request.channel.call.id)},
                # An exception's text may quote arguments.
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    result = await self._call_next(request)
                    if len(self._names) < _MAX_LABELLED_NAMES:
                        self._names.update(subject.values())
                    if self._names.issuperset(subject.values()):
                        labels |= subject
                    if result.get("isError"):
                        labels["error.type"] = "tool_error"
                    return result
                except Exception as error:
                    code = error.code if isinstance(error, MCPError) else INTERNAL_ERROR
                    labels["error.type"] = str(code)
                    raise
                finally:
                    if "error.type" in labels:
                        span.set_attribute("error.type", labels["error.type"])
                        span.set_status(trace.StatusCode.ERROR)
                    self._duration.record(time.perf_counter() - started, labels)
        finally:
            context.detach(attached)
