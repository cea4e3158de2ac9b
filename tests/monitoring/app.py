"""The server whose numbers these tests read. As a module it runs on stdio."""

import asyncio
from typing import Any

from starlette.responses import JSONResponse

from mcpwire import Context, MCPError
from tests.events import app as events


def make(**options):
    server = events.make(**options)

    @server.resource("item://{name}")
    def item(name: str) -> str:
        return name

    @server.tool
    def numbers() -> dict[str, Any]:
        return server.stats()

    @server.custom_route("/stats")
    def stats(request):
        return JSONResponse(server.stats())

    @server.tool
    async def work(ctx: Context) -> None:
        await ctx.notify("notifications/working")
        await asyncio.Event().wait()

    @server.tool(task=True)
    async def job(size: int = 0) -> str:
        if not size:
            await asyncio.Event().wait()
        return "x" * size

    @server.tool
    async def announce(count: int = 1, size: int = 0) -> None:
        for _ in range(count):
            server.broadcast("notifications/bulk", {"data": "x" * size})

    @server.tool
    async def relay() -> None:
        raise MCPError(-31001, "Another server's", {"limit": "invented"})

    return server


server = make()

if __name__ == "__main__":
    server.run()
