"""mcpwire, with default settings."""

import asyncio
import os
import sys
import time
from typing import Any

from benchmarks import servers
from mcpwire import Context, Server
from mcpwire.auth import JWTVerifier

options: dict[str, Any] = {}
if servers.JWKS_URL:
    options["token_verifier"] = JWTVerifier(
        servers.JWKS_URL, issuer=servers.ISSUER, audience=servers.AUDIENCE
    )
server = Server("bench", **options)
server.add_tool(servers.echo)
server.add_tool(servers.echo_sync)
server.resource(servers.DOCUMENT_URI)(servers.document)
for name in servers.filler_names():
    server.add_tool(servers.filler, name=name)
if servers.MODELS:
    from benchmarks.servers.orders import place_order

    server.add_tool(place_order)


@server.tool
async def steps(text: str, ctx: Context) -> str:
    """Report progress, then return the text."""
    for step in range(servers.STEPS):
        await ctx.report_progress(step + 1, servers.STEPS)
    return text


@server.tool
async def publish(uri: str) -> str:
    """Announce a change."""
    server.notify_updated(uri)
    return uri


async def item(key: str) -> str:
    return key


async def burst(uris: list[str], sweeps: int) -> str:
    """Change every URI `sweeps` times, and return the clock at the last change."""
    for _ in range(sweeps):
        await asyncio.sleep(0)  # lets the writers run, or everything would merge into one sweep
        changed = time.monotonic()
        for uri in uris:
            server.notify_updated(uri)
    return str(changed)


async def nap(seconds: float, ctx: Context) -> str:
    """Say that the call has begun, then take a while."""
    await ctx.report_progress(0)
    await asyncio.sleep(seconds)
    return "rested"


async def tasks() -> str:
    """Count the asyncio tasks."""
    return str(len(asyncio.all_tasks()))


# For the stalled subscriber and the soak. Elsewhere the lists must match the peers'.
if os.environ.get("BENCH_PROBES"):
    server.resource("bench://item/{key}")(item)
    server.add_tool(burst)
    server.add_tool(nap)
    server.add_tool(tasks)

create_app = server.asgi  # for Granian

if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        server.run()
    elif servers.MOUNTED:
        app = servers.web_app()
        server.mount(app, "/mcp")
        servers.serve(app, sys.argv[2])
    elif sys.argv[3] == "plain":
        servers.serve(server.asgi(), sys.argv[2])
    else:
        server.serve(host="127.0.0.1", port=int(sys.argv[2]))
