"""The server that the wire tests talk to. Run as a module, it serves stdio."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mcpwire import Context, MCPError, ResourceNotFoundError, Server, ToolError
from mcpwire.types import (
    AudioContent,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    SamplingMessage,
    TextContent,
    TextResourceContents,
    ToolUseContent,
)

AUDIO = AudioContent(data=b"RIFF", mime_type="audio/wav")
BLOCKS = [
    TextContent(text="words"),
    ImageContent(data=b"\x89PNG", mime_type="image/png"),
    AUDIO,
    ResourceLink(uri="test://text", name="link"),
    EmbeddedResource(resource=TextResourceContents(uri="test://text", text="inside")),
]


class Point(BaseModel):
    x: int
    y: int


class Order(BaseModel):
    size: Literal["small", "large"] = "small"
    count: int = 1


def build(**options):
    server = Server("subject", version="1.2", instructions="For tests.", **options)
    for add in (add_tools, add_timing, add_questions, add_push, add_the_rest):
        add(server)
    return server


def add_tools(server):
    @server.tool(title="Echo", annotations={"readOnlyHint": True})
    async def echo(text: str) -> str:
        """Say it back."""
        return text

    @server.tool
    async def add(a: int, b: int) -> int:
        return a + b

    @server.tool
    async def point(x: int, y: int) -> Point:
        return Point(x=x, y=y)

    @server.tool(output_schema={"type": "array", "items": {"$ref": "#"}})
    async def nest():
        return [[], [[]]]

    @server.tool(output_schema={"type": ["object", "array"]})
    async def either():
        return {"a": 1}

    @server.tool
    async def media():
        return BLOCKS

    @server.tool
    async def repeat(text: str, times: int) -> str:
        return text * times

    @server.tool
    async def ignore(value: Any) -> None:
        pass

    @server.tool
    async def fail(how: str) -> None:
        raise {
            "tool": ToolError("Out of stock."),
            "crash": RuntimeError("a secret"),
            "protocol": MCPError(4242, "Custom", {"why": "asked"}),
            "exit": SystemExit(3),
            "cancelled": asyncio.CancelledError(),
        }[how]

    @server.tool
    async def number(text: str) -> float:
        return float(text)

    @server.tool
    async def unencodable(kind: str):
        loop = []
        loop.append(loop)
        return {"object": object(), "cycle": loop, "surrogate": "\ud800"}[kind]

    @server.tool
    async def whoami(ctx: Context) -> dict[str, Any]:
        return {
            "revision": ctx.protocol_version,
            "client": ctx.client_info,
            "capabilities": ctx.client_capabilities,
            "trace": ctx.meta.get("example.com/trace"),
        }

    @server.tool
    async def routed(
        region: Annotated[str | None, Field(json_schema_extra={"x-mcp-header": "Region"})] = None,
        shard: Annotated[int, Field(json_schema_extra={"x-mcp-header": "Shard"})] = 0,
    ) -> str:
        return f"{region} {shard}"

    zone = {"type": "object", "properties": {"zone": {"type": "string", "x-mcp-header": "Zone"}}}

    @server.tool(input_schema={"type": "object", "properties": {"place": zone}})
    async def placed(place) -> str:
        return place["zone"]

    @server.tool
    def noisy() -> str:
        print("from print")
        print("from the first stdout", file=sys.__stdout__, flush=True)
        os.write(1, b"from the descriptor\n")
        child = "import sys; print('from a child', len(sys.stdin.read()))"
        subprocess.run([sys.executable, "-S", "-c", child], check=True)
        return f"read {sys.stdin.read()!r}"

    @server.tool
    async def modules() -> list[str]:
        return list(sys.modules)


def add_timing(server):
    marks = defaultdict(asyncio.Event)
    gates = defaultdict(threading.Event)

    @server.tool
    async def mark(name: str) -> None:
        marks[name].set()
        gates[name].set()

    @server.tool
    async def wait(name: str) -> None:
        await marks[name].wait()

    @server.tool
    async def hold(key: str, ctx: Context, stubborn: bool = False) -> str:
        await ctx.report_progress(1)
        marks[f"{key} started"].set()
        try:
            await marks[key].wait()
        except asyncio.CancelledError:
            await ctx.report_progress(2)
            marks[f"{key} cancelled"].set()
            if not stubborn:
                raise
        marks[f"{key} finished"].set()
        return key

    @server.tool
    async def steps(key: str, count: int, ctx: Context, size: int = 0, detach: bool = False) -> str:
        """One step, and after the mark the rest."""
        await ctx.report_progress(1)
        if detach:
            await ctx.close_sse_stream()
        await marks[key].wait()
        for step in range(2, count + 1):
            await ctx.report_progress(step, message="x" * size)
        marks[f"{key} finished"].set()
        return key

    @server.tool
    def block(key: str) -> bool:
        return gates[key].wait(30)

    @server.tool(thread=False)
    def on_loop() -> bool:
        return asyncio.get_running_loop().is_running()

    @server.tool
    async def count(values: list[float], ctx: Context) -> None:
        for value in values:
            await ctx.report_progress(value, 10, f"at {value:g}")

    @server.tool
    async def chatter(ctx: Context) -> None:
        await ctx.debug("small")
        await ctx.warning({"disk": "full"}, "storage")
        await ctx.error("large")

    @server.notification("test/mark")
    async def marked(ctx):
        marks[ctx.params["name"]].set()


def add_questions(server):
    @server.tool
    async def order(ctx: Context) -> str:
        answer = await ctx.elicit("What will it be?", Order)
        return answer.action if answer.data is None else f"{answer.data.count} {answer.data.size}"

    @server.tool
    async def sign_in(ctx: Context) -> str:
        return (await ctx.elicit_url("Sign in", "https://example.com/in")).action

    @server.tool
    async def sample(ctx: Context, about: str = "text") -> str:
        content = {
            "text": TextContent(text="Hello?"),
            "audio": AUDIO,
            "list": [TextContent(text="One"), TextContent(text="Two")],
            "tool": ToolUseContent(id="1", name="look", input={}),
        }[about]
        return (await ctx.sample([SamplingMessage(role="user", content=content)])).content.text

    @server.tool
    async def roots(ctx: Context) -> str:
        return str((await ctx.list_roots()).roots[0].uri)

    @server.tool
    async def survey(ctx: Context) -> str:
        first, second = await asyncio.gather(roots(ctx), sample(ctx))
        return f"{first} {second} {(await ctx.sample('And then?')).content.text}"

    server.add_prompt(roots)
    server.add_resource("test://roots", roots)


def add_push(server):
    tasks = set()

    @server.tool
    async def touch(uri: str, via: str = "handler") -> None:
        async def later():
            server.notify_updated(uri)

        if via == "handler":
            server.notify_updated(uri)
        elif via == "thread":
            threading.Thread(target=server.notify_updated, args=[uri]).start()
        else:
            tasks.add(task := asyncio.create_task(later()))
            task.add_done_callback(tasks.discard)

    @server.tool
    async def change(kind: str, add: bool) -> None:
        def extra() -> str:
            return "extra"

        if kind == "resources" and add:
            server.add_resource("test://extra", extra)
        elif kind == "resources":
            server.remove_resource("test://extra")
        elif add:
            (server.add_tool if kind == "tools" else server.add_prompt)(extra)
        else:
            (server.remove_tool if kind == "tools" else server.remove_prompt)("extra")


def add_the_rest(server):
    @server.resource("test://text")
    async def text() -> str:
        return "plain"

    @server.resource("test://binary", mime_type="image/png")
    def binary() -> bytes:
        return b"\x00\xff"

    @server.resource("item://{name}")
    async def item(name: str) -> str:
        if name == "missing":
            raise ResourceNotFoundError
        return json.dumps(name)

    @server.prompt
    async def review(file: str, tone: Literal["kind", "keen", "blunt"] = "kind"):
        """Review a file."""
        return [f"Review {file}", {"role": "assistant", "content": f"I will be {tone}"}]

    @server.prompt(name="media")
    async def media_prompt():
        return BLOCKS

    @server.method("test/echo")
    async def custom(ctx):
        await ctx.notify("test/heard", {"value": ctx.params["value"]})
        return {"value": ctx.params["value"]}

    @server.method("test/unencodable")
    async def unencodable(ctx):
        return {"value": object()}


if __name__ == "__main__":
    build().run()
