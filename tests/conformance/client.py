"""The client that the official conformance suite drives. Its argument is the scenario's URL."""

import asyncio
import json
import os
import sys

from mcpwire import Client

SAMPLES = {"number": 2, "integer": 2, "string": "text", "boolean": True}


def sample_arguments(tool):
    fields = tool.input_schema.get("properties", {})
    return {name: SAMPLES[f["type"]] for name, f in fields.items() if f.get("type") in SAMPLES}


async def exercise(client, scenario, context):
    if scenario == "initialize":
        return
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    if scenario == "json-schema-2020-12-preservation":
        schema = tools["json_schema_2020_12_tool"].input_schema
        await client.call_tool("json_schema_echo", {"schema": schema})
    elif "toolCalls" in context:
        for call in context["toolCalls"]:
            await client.call_tool(call["name"], call["arguments"])
    elif scenario != "json-schema-ref-no-deref":
        await asyncio.gather(*(client.call_tool(n, sample_arguments(t)) for n, t in tools.items()))
    if scenario == "http-standard-headers":
        await client.read_resource((await client.list_resources()).resources[0].uri)
        await client.get_prompt((await client.list_prompts()).prompts[0].name)


async def main():
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    async with Client(
        sys.argv[1],
        elicitation_callback=lambda client, params: {"action": "accept", "content": {}},
        sampling_callback=lambda client, params: {
            "role": "assistant",
            "content": {"type": "text", "text": "Hello"},
            "model": "none",
        },
        list_roots_callback=lambda client: {"roots": []},
    ) as client:
        await exercise(client, scenario, context)


if __name__ == "__main__":
    asyncio.run(main())
