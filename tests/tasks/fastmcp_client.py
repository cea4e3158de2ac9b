"""FastMCP's tasks client. Takes a target as JSON, and prints what it saw."""

import asyncio
import json
import os
import sys

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp_tasks import call_tool_task


async def sure(message, response_type, params, context):
    return {"sure": True}


async def main(target):
    if not isinstance(target, str):
        target = StdioTransport(target[0], target[1:], dict(os.environ), keep_alive=False)
    async with Client(target, elicitation_handler=sure) as client:
        asked = await client.call_tool("only", {"name": "asked", "ask": True})
        held = await call_tool_task(client, "once", {"name": "held"})
        endless = await call_tool_task(client, "once", {"seconds": 3600})
        await endless.cancel()
        names = [result.content[0].text.split()[0] for result in (asked, await held.result())]
        print(json.dumps([*names, (await endless.wait()).status]))


asyncio.run(main(json.loads(sys.argv[1])))
