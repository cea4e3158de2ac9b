"""A server for tests to launch: as a script, or as `alone`, `mounted` or `nested`."""

import asyncio
import contextlib
import os
import sys
import time

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

from mcpwire import Context, Server


@contextlib.asynccontextmanager
async def lifespan(server):
    print("lifespan began", flush=True)
    yield {"released": asyncio.Event()}
    await asyncio.sleep(0.3)
    print("lifespan ended", flush=True)
    server.notify_updated("item://farewell")


server = Server("shop", lifespan=lifespan)


class Name(BaseModel):
    name: str


@server.tool
async def pid() -> int:
    return os.getpid()


@server.tool
async def change(uri: str) -> str:
    server.notify_updated(uri)
    return "changed"


@server.tool
async def announce() -> str:
    server.broadcast("notifications/sale", {"percent": 10})
    return "announced"


@server.tool
async def greet(ctx: Context) -> str:
    return f"Hello, {(await ctx.elicit('Who?', Name)).data.name}"


@server.tool
async def whoami(ctx: Context) -> str:
    await ctx.debug("quiet")
    await ctx.error("loud")
    subject = ctx.access_token and ctx.access_token.client_id
    return f"{ctx.client_info['name']} {ctx.protocol_version} {subject} {ctx.headers.get('x-note')}"


@server.tool
async def work(ctx: Context, seconds: float = 100) -> str:
    """Ends after `seconds`, or when released."""
    await ctx.notify("notifications/working")
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ctx.lifespan_context["released"].wait(), seconds)
    except asyncio.CancelledError:
        print("work was cancelled", flush=True)
        raise
    return "worked"


@server.tool
async def finish_at(ctx: Context, marker: str) -> str:
    """Ends when the file exists. A server that is shutting down takes no call to `release`."""
    await ctx.notify("notifications/working")
    while not os.path.exists(marker):
        await asyncio.sleep(0.02)
    return "worked"


@server.tool
async def stick(ctx: Context, how: str) -> None:
    await ctx.notify("notifications/working")
    if how == "thread":
        await asyncio.to_thread(time.sleep, 100)
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)


@server.tool
async def origin(ctx: Context) -> str:
    return f"{ctx.request.url.scheme} {ctx.request.client.host}"


@server.tool
async def release(ctx: Context) -> str:
    ctx.lifespan_context["released"].set()
    ctx.lifespan_context["released"].clear()
    return "released"


@server.tool
async def flood() -> str:
    """Sends each session more than its socket holds."""
    for _ in range(16):
        server.broadcast("notifications/bulk", {"data": "x" * 2**20})
    await asyncio.sleep(0.1)
    return "flooded"


@server.tool
async def big() -> str:
    return "x" * 2**23


alone = server.asgi()

mounted = Starlette(middleware=[Middleware(BaseHTTPMiddleware, lambda request, go: go(request))])
server.mount(mounted, "/mcp")
Server("neighbour").mount(mounted, "/neighbour")

nested = Starlette(routes=[Mount("", server.asgi())])

if __name__ == "__main__":
    server.serve(port=int(sys.argv[1]))
