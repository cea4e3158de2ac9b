"""A server that the first release can run too, so it uses nothing that came later."""

import asyncio
import sys

from pydantic import BaseModel

import mcpwire
from mcpwire import Context, Server

server = Server("shop")
released = asyncio.Event()


class Name(BaseModel):
    name: str


@server.middleware
async def add_tenant(ctx, call_next):
    if ctx.params.get("name") == "greet_tenant":
        ctx.params["arguments"]["tenant"] = "acme"
    return await call_next(ctx)


@server.tool
async def package() -> str:
    return mcpwire.__file__


@server.tool
async def change(uri: str) -> str:
    server.notify_updated(uri)
    server.broadcast("notifications/sale")
    return "changed"


@server.tool
async def greet(ctx: Context) -> str:
    return f"Hello, {(await ctx.elicit('Who?', Name)).data.name}"


@server.tool
async def greet_tenant(tenant: str, ctx: Context) -> str:
    return f"{await greet(ctx)} of {tenant}"


@server.tool
async def work(ctx: Context) -> str:
    released.clear()
    await ctx.notify("notifications/working")
    try:
        await released.wait()
    except asyncio.CancelledError:
        print("work was cancelled", flush=True)
        raise
    return "worked"


@server.tool
async def release() -> None:
    released.set()


if __name__ == "__main__":
    server.serve(port=int(sys.argv[1]))
