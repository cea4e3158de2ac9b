"""A server on the official Python SDK 2.x. Arguments: a transport and, for the network, a port."""

import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("official")


@server.tool()
async def add(a: int, b: int, ctx: Context) -> int:
    await ctx.report_progress(1, 1)
    return a + b


@server.tool()
async def touch(ctx: Context) -> str:
    await ctx.info("Touching.")
    await ctx.notify_resource_updated("note://a")
    return "Touched."


@server.resource("note://a")
def note() -> str:
    return "A note."


if __name__ == "__main__":
    server.run(sys.argv[1], **({"port": int(sys.argv[2])} if sys.argv[2:] else {}))
