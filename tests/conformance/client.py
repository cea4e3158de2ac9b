"""The client that the official conformance suite drives. Its argument is the scenario's URL."""

import asyncio
import json
import os
import sys

import httpx2

from mcpwire import Client
from mcpwire.oauth import ClientCredentialsOAuthProvider, OAuthClientProvider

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


def auth_for(scenario, context):
    if scenario == "auth/client-credentials-jwt":
        key, algorithm = context["private_key_pem"], context["signing_algorithm"]
        return ClientCredentialsOAuthProvider(
            context["client_id"], private_key=key, algorithm=algorithm
        )
    if scenario == "auth/client-credentials-basic":
        return ClientCredentialsOAuthProvider(context["client_id"], context["client_secret"])
    return OAuthClientProvider(
        client_id=context.get("client_id"),
        client_secret=context.get("client_secret"),
        # The suite's issuer only compares this, and fetches nothing.
        client_metadata_url="https://conformance-test.local/client-metadata.json",
        redirect_handler=browse,
    )


async def browse(url):
    """The suite's issuer asks nothing, and sends the browser straight back."""
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(url)


async def main():
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    async with Client(
        sys.argv[1],
        auth=auth_for(scenario, context),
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
