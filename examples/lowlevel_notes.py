"""A notebook in the handler-table style. With the official SDK 1.x, only the imports differ."""

import asyncio
from typing import Any

from pydantic import AnyUrl

from mcpwire import types
from mcpwire.lowlevel import Server, stdio_server

server = Server("notes")
notes: dict[str, str] = {}


@server.list_tools()
async def list_tools() -> list[types.Tool]:
    schema = {
        "type": "object",
        "properties": {
            "name": {"type": "string", "pattern": "^[a-z0-9-]+$"},
            "text": {"type": "string"},
        },
        "required": ["name", "text"],
    }
    # Type checkers know only the other spelling, input_schema.
    return [types.Tool(name="save", description="Save a note.", inputSchema=schema)]  # type: ignore[call-arg]


@server.call_tool()
async def call_tool(name: str, arguments: dict[str, Any]) -> list[types.TextContent]:
    if name != "save":
        raise ValueError(f"Unknown tool: {name}")
    notes[arguments["name"]] = arguments["text"]
    session = server.request_context.session
    await session.send_resource_updated(AnyUrl(f"note:///{arguments['name']}"))
    await session.send_resource_list_changed()
    return [types.TextContent(type="text", text=f"Saved {arguments['name']}.")]


@server.list_resources()
async def list_resources() -> list[types.Resource]:
    return [types.Resource(uri=f"note:///{name}", name=name) for name in notes]


@server.read_resource()
async def read_resource(uri: AnyUrl) -> str:
    name = (uri.path or "").lstrip("/")
    if name not in notes:
        raise ValueError(f"No note is named {name}")
    return notes[name]


@server.list_prompts()
async def list_prompts() -> list[types.Prompt]:
    return [types.Prompt(name="summarize", description="Summarize every note.")]


@server.get_prompt()
async def get_prompt(name: str, arguments: dict[str, str] | None) -> types.GetPromptResult:
    if name != "summarize":
        raise ValueError(f"Unknown prompt: {name}")
    text = "Summarize these notes:\n" + "\n".join(f"- {k}: {v}" for k, v in notes.items())
    content = types.TextContent(type="text", text=text)
    return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=content)])


async def main() -> None:
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
