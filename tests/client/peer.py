"""A server with something for each thing that a client does."""

import asyncio
import os

from pydantic import BaseModel

from mcpwire import Context, Limits, Server, ToolError
from mcpwire.types import AudioContent


class Reply(BaseModel):
    word: str
    times: int = 2


def build(**options):
    options.setdefault("limits", Limits(page_size=4))
    server = Server("peer", version="1.2", instructions="Be brief.", **options)
    started, cancelled, gate = [], [], {}

    def event(name):
        return gate.setdefault((asyncio.get_running_loop(), name), asyncio.Event())

    @server.tool
    async def echo(text: str) -> str:
        return text

    @server.tool
    async def refuse() -> str:
        raise ToolError("No.")

    @server.tool
    async def hold(name: str, ctx: Context) -> str:
        started.append(name)
        await ctx.report_progress(1)
        try:
            await event(name).wait()
        except asyncio.CancelledError:
            cancelled.append(name)
            event(f"cancelled {name}").set()
            raise
        return name

    @server.tool
    async def release(name: str) -> None:
        event(name).set()

    @server.tool
    async def history() -> dict[str, list[str]]:
        return {"started": started, "cancelled": cancelled}

    @server.tool
    async def count(to: int, ctx: Context) -> int:
        for step in range(1, to + 1):
            await ctx.report_progress(step, to, f"step {step}")
        return to

    @server.tool
    async def chatter(mark: str, ctx: Context) -> str:
        """Logs, asks and logs again, slowly enough to overlap with another client's call."""
        await ctx.debug(f"quiet {mark}")
        await asyncio.sleep(0.1)
        answer = await ctx.elicit(mark, Reply)
        await ctx.warning(f"loud {mark}")
        return answer.data.word * answer.data.times

    @server.tool
    async def ask_after(name: str, ctx: Context) -> str:
        await hold(name, ctx)
        return (await ctx.elicit(name, Reply)).data.word

    @server.tool
    async def consult(ctx: Context) -> str:
        sampled, roots = await asyncio.gather(ctx.sample("Hi"), ctx.list_roots())
        return f"{sampled.content.text} {roots.roots[0].uri}"

    @server.tool
    async def touch(uri: str) -> None:
        server.notify_updated(uri)

    @server.tool
    async def grow(name: str) -> None:
        server.add_tool(echo, name=name)

    @server.tool
    async def header(name: str, ctx: Context) -> str:
        return ctx.headers[name]

    @server.tool
    async def sound() -> AudioContent:
        return AudioContent(data=b"RIFF", mime_type="audio/wav")

    @server.tool
    async def pid() -> int:
        return os.getpid()

    @server.tool
    async def crash() -> None:
        os._exit(7)

    @server.resource("note://{name}")
    def note(name: str) -> str:
        return f"About {name}"

    @server.prompt
    def greet(name: str) -> str:
        return f"Greet {name}"

    @server.completion
    def complete(ref, argument, context):
        return [argument.value + "da"]

    @server.method("acme/double")
    async def double(ctx):
        await ctx.notify("acme/working", {"on": ctx.params["n"]})
        return {"n": 2 * ctx.params["n"]}

    @server.notification("acme/release")
    async def released(ctx):
        event(ctx.params["name"]).set()

    return server


server = build()

if __name__ == "__main__":
    server.run()
