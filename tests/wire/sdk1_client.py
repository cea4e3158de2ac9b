"""Run by the Python that has the official SDK 1.x: lists, calls, and waits for a push."""

import asyncio
import json
import os
import sys

from mcp import ClientSession, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.websocket import websocket_client


async def visit(transport):
    updates = asyncio.Queue()

    async def heard(message):
        if isinstance(getattr(message, "root", None), types.ResourceUpdatedNotification):
            updates.put_nowait(str(message.root.params.uri))

    async with (
        transport as (read, write, *_),
        ClientSession(read, write, message_handler=heard) as s,
    ):
        await s.initialize()
        names = [tool.name for tool in (await s.list_tools()).tools]
        result = await s.call_tool("add", {"a": 1, "b": 2})
        await s.subscribe_resource("test://text")
        await s.call_tool("touch", {"uri": "test://text"})
        return ["add" in names, result.structuredContent, await updates.get()]


async def main(address, command, *args):
    transports = {
        "stdio": stdio_client(StdioServerParameters(command=command, args=args, env=os.environ)),
        "http": streamable_http_client(f"http://{address}/mcp"),
        "sse": sse_client(f"http://{address}/mcp/sse"),
        "websocket": websocket_client(f"ws://{address}/mcp"),
    }
    print(json.dumps({name: await visit(each) for name, each in transports.items()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
