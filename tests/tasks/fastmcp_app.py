"""A FastMCP server with tasks. On stdio, or on the port that is given."""

import asyncio
import sys
from datetime import timedelta

from fastmcp import FastMCP
from fastmcp.dependencies import Progress
from fastmcp.exceptions import ToolError
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

server = FastMCP("jobs")
server.add_extension(TasksExtension())
PROGRESS = Progress()


@server.tool(task=TaskConfig(mode="required", poll_interval=timedelta(seconds=0.1)))
async def only(name: str, seconds: float = 0, progress: Progress = PROGRESS) -> str:
    await progress.set_message("Halfway")
    await asyncio.sleep(seconds)
    if not name:
        raise ToolError("No name")
    return f"{name} by them"


if sys.argv[1:]:
    server.run("http", host="127.0.0.1", port=int(sys.argv[1]), show_banner=False)
else:
    server.run(show_banner=False)
