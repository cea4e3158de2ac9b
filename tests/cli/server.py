"""The server that the command line's tests talk to."""

import asyncio
import enum
import os
import sys
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mcpwire import Context, Server, ToolError
from mcpwire.types import ImageContent

NASTY = "[bold]x[/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b1m\rover"
BYTES = bytes(range(256))

server = Server("sample", version="1.2")
state = {"count": 0}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(BaseModel):
    x: int
    y: int = 0


class Order(BaseModel):
    size: int
    colour: Literal["red", "blue"] = "red"
    ok: bool


@server.tool
async def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    More that a list has no room for.
    """
    return a + b


@server.tool
async def sent(
    ctx: Context,
    text: str = "",
    count: int | None = None,
    ratio: float = 0,
    flag: bool = False,
    tags: list[str] | None = None,
    sizes: list[int] | None = None,
    point: Point | None = None,
    colour: Colour = Colour.RED,
    level: Literal[1, 2] = 1,
    either: int | str = 0,
    anything: Any = None,
) -> dict[str, Any]:
    """The arguments as they were on the wire."""
    return ctx.params["arguments"]


@server.tool(description=NASTY)
async def nasty(ctx: Context, fail: bool = False) -> str:
    await ctx.report_progress(1, 2, NASTY)
    await ctx.log("warning", NASTY)
    if fail:
        raise ToolError(f"first\n{NASTY}")
    return NASTY


@server.tool
async def picture() -> ImageContent:
    return ImageContent(data=BYTES, mime_type="image/png")


@server.tool
async def steps(ctx: Context) -> str:
    for step in (1, 2, 3):
        await ctx.report_progress(step, 3, f"step {step}")
    return "done"


@server.tool
async def order(ctx: Context) -> str:
    answer = await ctx.elicit("What will it be?", Order)
    return f"{answer.action} {answer.data}"


@server.tool
async def process() -> dict[str, Any]:
    return {"pid": os.getpid(), "cwd": os.getcwd(), "value": os.environ.get("VALUE")}


@server.tool
async def stall(marker: str, block: bool = False, seconds: float = 100) -> str:
    Path(marker).write_text(str(os.getpid()))
    if block:
        time.sleep(seconds)
    await asyncio.sleep(seconds)
    return "finished"


@server.tool
async def modules() -> list[str]:
    return list(sys.modules)


@server.tool
async def bump() -> int:
    state["count"] += 1
    server.notify_updated("count://now")
    return state["count"]


@server.resource("count://now")
async def count() -> str:
    return f"count {state['count']}"


@server.resource("data://bytes", mime_type="application/octet-stream")
async def data() -> bytes:
    return BYTES


@server.resource("data://nasty")
async def nasty_text() -> str:
    return NASTY


@server.resource("echo://{word}")
async def echo(word: str) -> str:
    return word


@server.prompt
def review(file: str, style: str = "short") -> str:
    return f"Review {file}, {style}"
