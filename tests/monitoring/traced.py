"""Makes a few requests with OpenTelemetry on, and prints what was exported."""

import asyncio
import contextlib
import json
import sys

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from mcpwire import Client, MCPError, Server, ToolError, lowlevel

server = Server("traced")


@server.tool
def fine(password: str) -> str:
    with trace.get_tracer("app").start_as_current_span("query"):
        return password


@server.tool
async def broken(password: str) -> str:
    raise ToolError(password)


table = lowlevel.Server("table")


@table.call_tool()
async def call_tool(name, arguments):
    raise ValueError(f"Unknown tool: {name}")


async def main():
    spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([reader]))
    async with Client(server) as client:
        for name in ("fine", "broken", "invented"):
            with contextlib.suppress(MCPError):
                meta = {"traceparent": sys.argv[1]}
                await client.call_tool(name, {"password": "hunter2"}, meta=meta)
        with contextlib.suppress(MCPError):
            await client.request("invented/method")
    exported = {
        "spans": [json.loads(span.to_json()) for span in spans.get_finished_spans()],
        "metrics": json.loads(reader.get_metrics_data().to_json()),
    }
    async with Client(table) as client:
        for number in range(1010):
            await client.call_tool(f"made-up-{number}")
    exported["labelled_made_up"] = reader.get_metrics_data().to_json().count("made-up")
    print(json.dumps(exported))


if __name__ == "__main__":
    asyncio.run(main())
