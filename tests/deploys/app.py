"""The program that is deployed. A test copies it, and changes the copy for a new release."""

import asyncio
import os

from pydantic import BaseModel

from mcpwire import Context, Server

RELEASE = "old"
server = Server("shop")


class Name(BaseModel):
    name: str


@server.tool
async def note(ctx: Context, key: str, seconds: float = 0, ask: bool = False) -> str:
    """Writes down each of its runs."""
    if ask:
        await ctx.elicit("Who?", Name)
    with open("runs", "a") as runs:
        print(key, file=runs)
    await asyncio.sleep(seconds)
    return f"{RELEASE} {os.getpid()}"


server.tool(name="note_in_task", task=True)(note)


@server.tool
async def hold(ctx: Context, until: str = "released") -> str:
    """Ends when the file exists."""
    await ctx.notify("notifications/working")
    while not os.path.exists(until):
        await asyncio.sleep(0.02)
    return "held"


@server.tool
def change() -> None:
    server.notify_updated("item://a")


@server.resource("item://a")
def item() -> str:
    return RELEASE


if "MOUNTED" in os.environ:
    from fastapi import FastAPI, Response

    app = FastAPI()
    server.mount(app, "/mcp")

    @app.get("/health")
    def health() -> Response:
        return Response(status_code=503 if server.draining else 200)
