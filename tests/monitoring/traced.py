"""The tests' server with OpenTelemetry on, in a process of its own, as a provider is for good."""

import contextlib
import gc
import json

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.responses import JSONResponse

from mcpwire import Client, Limits, MCPError, RateLimit, Server, ToolError, lowlevel
from tests.monitoring.app import make

spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))
tracer = trace.get_tracer("app")

server = make(limits=Limits(max_subscriptions=2))
served = server.asgi()


async def app(scope, receive, send):
    """On request, it stands in for the instrumentation of a web framework."""
    is_traced = b"x-traced" in dict(scope.get("headers", ()))
    with tracer.start_as_current_span("POST") if is_traced else contextlib.nullcontext():
        await served(scope, receive, send)


@server.custom_route("/spans")
def new_spans(request):
    finished = [json.loads(span.to_json()) for span in spans.get_finished_spans()]
    if "clear" in request.query_params:
        spans.clear()
    return JSONResponse(finished)


@server.custom_route("/metrics")
def all_metrics(request):
    [resource] = json.loads(reader.get_metrics_data().to_json())["resource_metrics"]
    [scope] = resource["scope_metrics"]
    return JSONResponse({each["name"]: each for each in scope["metrics"]})


@server.tool
def fine(password: str) -> str:
    with tracer.start_as_current_span("query"):
        return password


@server.tool
async def broken(password: str) -> str:
    raise ToolError(password)


@server.prompt
def welcome() -> str:
    return "Hello"


@server.tool
async def make_up_names() -> None:
    table = lowlevel.Server("table")

    @table.call_tool()
    async def call_tool(name, arguments):
        raise ValueError(f"Unknown tool: {name}")

    async with Client(table) as client:
        for number in range(1010):
            await client.call_tool(f"made-up-{number}")
    spans.clear()


twins = []


@server.tool
async def replace_twin() -> None:
    """Has a new server refuse one request, and lets go of the last one of that name."""
    twins.append(Server("twin", middleware=[RateLimit("1/hour", methods=["tools/list"])]))
    async with Client(twins[-1]) as client:
        await client.request("tools/list")
        try:
            await client.request("tools/list", None, 0.2)
        except MCPError:
            del twins[:-1]
    gc.collect()
