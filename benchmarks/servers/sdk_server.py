"""The official Python SDK."""

import sys

import uvloop
from mcp.server.mcpserver import Context, MCPServer

from benchmarks import servers

options = {}
if servers.JWKS_URL:
    from benchmarks.servers import sdk_tokens

    options = sdk_tokens.options()
server = MCPServer("bench", log_level="WARNING", **options)
# Its tracing middleware is on by default, and removing it is the way to opt out.
server.middleware[:] = [m for m in server.middleware if "Telemetry" not in type(m).__name__]


async def steps(text: str, ctx: Context) -> str:
    """Report progress, then return the text."""
    for step in range(servers.STEPS):
        await ctx.report_progress(step + 1, servers.STEPS)
    return text


async def publish(uri: str, ctx: Context) -> str:
    """Announce a change."""
    await ctx.notify_resource_updated(uri)
    return uri


for tool in (servers.echo, servers.echo_sync, steps, publish):
    server.add_tool(tool, structured_output=False)
for name in servers.filler_names():
    server.add_tool(servers.filler, name=name, structured_output=False)
server.resource(servers.DOCUMENT_URI)(servers.document)
if servers.MODELS:
    from benchmarks.servers.orders import place_order

    server.add_tool(place_order)

if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        uvloop.run(server.run_stdio_async())
    elif sys.argv[1] == "sse":
        servers.serve(server.sse_app(sse_path="/mcp/sse"), sys.argv[2])
    elif servers.MOUNTED:
        app = servers.web_app(lambda app: server.session_manager.run())
        app.mount("/", server.streamable_http_app(json_response=servers.JSON_REPLIES))
        servers.serve(app, sys.argv[2])
    else:
        servers.serve(server.streamable_http_app(json_response=servers.JSON_REPLIES), sys.argv[2])
