"""A server that writes down each run of its tool, in a file that all of its workers share."""

import asyncio
import os

from mcpwire import Context, Server
from tests.client.peer import Reply

server = Server("chaotic")


@server.tool
async def work(tag: str, steps: int, asks: bool, ctx: Context) -> str:
    answer = (await ctx.elicit(tag, Reply)).data.word if asks else tag
    with open(os.environ["RUNS"], "a") as runs:
        runs.write(f"{tag}\n")
    for step in range(1, steps + 1):
        await ctx.report_progress(step, steps, tag)
        await asyncio.sleep(0.05)
    return answer


@server.resource("value://now")
async def value() -> str:
    return os.readlink(os.environ["VALUE"])
