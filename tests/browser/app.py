"""The server that pages talk to. `mcpwire serve` runs `server`, and a test may build its own."""

import asyncio
import os
import time
from collections import Counter

from pydantic import BaseModel
from starlette.responses import HTMLResponse

from mcpwire import Context, Server
from mcpwire.auth import AccessToken

# In Base64 it has a "+", a "/" and padding, none of which a subprotocol may hold.
TOKEN = "ada:>>>???/+="
OPERATOR = "operator"
# Before any revocation.
ISSUED = {"iat": 1}


class Tokens:
    """`brief:SECONDS` is good for that long after each check."""

    async def verify_token(self, token):
        if token.startswith("brief:"):
            return AccessToken(subject="ada", expires_at=time.time() + float(token[6:]))
        if token == OPERATOR:
            return AccessToken(token=token, subject="olga", scopes=["mcpwire:stats"], claims=ISSUED)
        return AccessToken(token=token, subject="ada", claims=ISSUED) if token == TOKEN else None


class Name(BaseModel):
    name: str


def build(**options):
    server = Server("pages", **options)
    server.values, server.runs, server.gate = Counter(), Counter(), asyncio.Event()

    @server.custom_route("/mcp/blank")
    async def blank(request):
        return HTMLResponse('<link rel="icon" href="data:,">')

    @server.event("counted", filters=["kind"])
    class Counted(BaseModel):
        number: int
        kind: str = "plain"

    @server.resource("value://{name}")
    async def value(name: str) -> int:
        return server.values[name]

    @server.resource("worker://pid")
    @server.tool
    async def pid() -> int:
        return os.getpid()

    @server.tool
    async def put(name: str, value: int) -> None:
        server.values[name] = value
        server.notify_updated(f"value://{name}")

    @server.tool
    async def count(number: int, kind: str = "plain", id: str | None = None) -> None:
        await server.emit(Counted(number=number, kind=kind), event_id=id)

    @server.tool
    async def greet(ctx: Context) -> str:
        await ctx.report_progress(1, 2, "Asking")
        answer = await ctx.elicit("Who are you?", Name)
        return f"Hello, {answer.data.name}" if answer.action == "accept" else answer.action

    @server.tool
    async def hold(ctx: Context) -> int:
        """Runs until `release` is called in its process."""
        server.runs["hold"] += 1
        await ctx.report_progress(1, 2, "Holding")
        try:
            await server.gate.wait()
        except asyncio.CancelledError:
            server.runs["cancelled"] += 1
            raise
        return os.getpid()

    @server.tool
    async def runs() -> int:
        return server.runs["hold"]

    @server.tool
    async def nap(seconds: float, ctx: Context) -> int:
        await ctx.report_progress(1)
        await asyncio.sleep(seconds)
        return os.getpid()

    server.tool(greet, name="greet_as_task", task="required", retries=1)
    server.tool(hold, name="hold_as_task", task="required")
    return server


server = build(token_verifier=Tokens())
