"""FastMCP."""

import sys

import fastmcp
import uvloop
from fastmcp import Context, FastMCP

from benchmarks import servers

fastmcp.settings.telemetry_mode = "off"
fastmcp.settings.check_for_updates = "off"
fastmcp.settings.log_level = "WARNING"
auth = None
if servers.JWKS_URL:
    from fastmcp.server.auth.providers.jwt import JWTVerifier

    auth = JWTVerifier(jwks_uri=servers.JWKS_URL, issuer=servers.ISSUER, audience=servers.AUDIENCE)
# The other servers do not resolve references in their schemas either.
server = FastMCP("bench", auth=auth, dereference_schemas=False)


async def steps(text: str, ctx: Context) -> str:
    """Report progress, then return the text."""
    for step in range(servers.STEPS):
        await ctx.report_progress(step + 1, servers.STEPS)
    return text


async def publish(uri: str) -> str:
    """Announce a change."""
    await server.notify_resource_updated(uri)
    return uri


for tool in (servers.echo, servers.echo_sync, steps, publish):
    server.tool(tool, output_schema=None)
for name in servers.filler_names():
    server.tool(servers.filler, name=name, output_schema=None)
server.resource(servers.DOCUMENT_URI)(servers.document)
if servers.MODELS:
    from benchmarks.servers.orders import place_order

    server.tool(place_order)

if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        uvloop.run(server.run_stdio_async(show_banner=False))
    elif sys.argv[1] == "sse":
        servers.serve(server.http_app("/mcp/sse", transport="sse"), sys.argv[2])
    elif servers.MOUNTED:
        inner = server.http_app(json_response=servers.JSON_REPLIES)
        app = servers.web_app(inner.lifespan)
        app.mount("/", inner)
        servers.serve(app, sys.argv[2])
    else:
        servers.serve(server.http_app(json_response=servers.JSON_REPLIES), sys.argv[2])
