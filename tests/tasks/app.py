"""A server whose runs leave a line in the file JOURNAL, and wait for a gate file beside it."""

import asyncio
import os
import time
from pathlib import Path

from pydantic import BaseModel

from mcpwire import Context, Server
from mcpwire.auth import AccessToken


class Names:
    """Any token is good, and is its holder's name."""

    async def verify_token(self, token):
        return AccessToken(token=token, subject=token)


class Sure(BaseModel):
    sure: bool


server = Server("jobs", token_verifier=Names() if os.getenv("NAMES") else None)


def note(what, name):
    if journal := os.getenv("JOURNAL"):
        with open(journal, "a") as file:
            file.write(f"{what} {name} {os.getpid()}\n")


def is_open(gate):
    return Path(os.environ["JOURNAL"]).with_name(gate).exists()


@server.tool(name="only", task="required")
@server.tool(name="again", task=True, retries=2)
@server.tool(task=True)
async def once(ctx: Context, name="", seconds: float = 0, gate="", ask: bool = False) -> str:
    note("began", name)
    try:
        await ctx.report_progress(1, 2, "Halfway")
        if ask and not (await ctx.elicit("Sure?", Sure)).data.sure:
            return "not sure"
        await asyncio.sleep(seconds)
        while gate and not is_open(gate):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note("cancelled", name)
        raise
    note("ended", name)
    return f"{name} by {os.getpid()}"


@server.tool(task=True, retries=2)
async def hog(name: str, gate: str) -> str:
    """Blocks the event loop."""
    note("began", name)
    while not is_open(gate):
        time.sleep(0.02)
    return f"{name} by {os.getpid()}"
