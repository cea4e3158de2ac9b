"""The test server, as one of the session era."""

from mcpwire import MCPError
from tests.client.peer import server


@server.middleware
async def know_no_later_era(ctx, call_next):
    if ctx.protocol_version == "2026-07-28":
        raise MCPError(-32601, "Method not found")
    return await call_next(ctx)
