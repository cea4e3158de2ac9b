"""The server that the tests of `mcpwire bench` measure."""

import asyncio
import itertools
import os
from collections import defaultdict

from pydantic import BaseModel

from mcpwire import Context, RateLimitError, Server, ToolError

server = Server("measured")
hung = asyncio.Lock()
calls = itertools.count(1)
calls_by_way = defaultdict(lambda: itertools.count(1))


def number_on_its_way(ctx):
    """The transports take turns at one process, and each must see every fourth call fail."""
    url = None if ctx.request is None else (ctx.request.url.scheme, ctx.request.url.path)
    return next(calls_by_way[url, ctx.protocol_version])


@server.event("note.edited", filters=["id"])
class Edited(BaseModel):
    id: int


@server.resource("notes://{id}")
async def note(id: int) -> str:
    return f"Note {id}"


@server.resource("page://{+rest}")
async def page(rest: str) -> str:
    return rest


@server.tool
async def sessions() -> str:
    return str(server.stats()["sessions"])


@server.tool
async def add(a: int, b: int) -> str:
    return str(a + b)


@server.tool
async def edit(id: int, ctx: Context, events: int = 1, fail_every: int = 0) -> str:
    if fail_every and next(calls) % fail_every == 0:
        raise ToolError("Locked.")
    await ctx.info("Editing.")
    server.notify_updated(f"notes://{id}")
    for _ in range(events):
        await server.emit(Edited(id=id))
    return "done"


@server.tool
async def flaky(ctx: Context, message: str = "Try later.") -> str:
    if (call := number_on_its_way(ctx)) % 4 == 0:
        raise ToolError(message.replace("CALL", str(call)))
    return "fine"


@server.tool
async def limited(ctx: Context) -> str:
    if number_on_its_way(ctx) % 4 == 0:
        raise RateLimitError(1)
    return "fine"


@server.tool
async def poll(ctx: Context) -> str:
    await ctx.close_sse_stream()
    await asyncio.sleep(0.01)
    return "fine"


@server.tool
async def hang_once(ctx: Context) -> str:
    """Every later call fails for as long as the first is running."""
    if hung.locked():
        raise ToolError("The first call is still running.")
    if number_on_its_way(ctx) == 1:
        async with hung:
            await asyncio.sleep(20)
    return "fine"


@server.tool
async def crash() -> str:
    if next(calls) > 5:
        os.write(2, b"Out of luck.\n")
        os._exit(1)
    return "fine"
