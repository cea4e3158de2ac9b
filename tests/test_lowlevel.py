"""Programs in the handler-table style."""

import asyncio
import contextlib
import subprocess
import sys

import pytest
from pydantic import AnyUrl

from mcpwire import Client, MCPError, types
from mcpwire.lowlevel import McpError, ReadResourceContents, Server
from tests.support import MCPWIRE, PATIENCE, ROOT, TOOLS, launched

pytestmark = pytest.mark.anyio

EXAMPLE = ROOT / "examples/lowlevel_notes.py"
ERAS = ["2025-11-25", "2026-07-28"]


async def keep_a_note(client):
    assert [tool.name for tool in (await client.list_tools()).tools] == ["save"]
    saved = await client.call_tool("save", {"name": "milk", "text": "Buy milk."})
    assert saved.content[0].text == "Saved milk."
    invalid = await client.call_tool("save", {"name": "milk"})
    assert invalid.is_error and "'text' is a required property" in invalid.content[0].text
    unknown = await client.call_tool("erase")
    assert unknown.is_error and unknown.content[0].text == "Unknown tool: erase"
    [resource] = (await client.list_resources()).resources
    assert (await client.read_resource(resource.uri)).contents[0].text == "Buy milk."
    assert "- milk: Buy milk." in (await client.get_prompt("summarize")).messages[0].content.text
    with pytest.raises(MCPError, match="No note is named tea"):
        await client.read_resource("note:///tea")


@pytest.mark.parametrize("mode", ERAS)
@pytest.mark.parametrize("url", [None, "http://{}/mcp", "ws://{}/mcp", "http://{}/mcp/sse"])
async def test_the_example_runs_and_pushes_on_every_transport(url, mode):
    with contextlib.ExitStack() as stack:
        target = [sys.executable, EXAMPLE]
        if url:
            server = stack.enter_context(launched(*MCPWIRE, "serve", EXAMPLE, "--port", "{port}"))
            target = url.format(server.address)
        async with Client(target, mode=mode) as client, client.subscribe("note:///milk") as updates:
            await keep_a_note(client)
            assert await anext(updates) == "note:///milk"


async def test_the_example_does_the_same_on_the_official_sdk_with_its_imports():
    python = TOOLS / "sdk1/bin/python"
    if not python.exists():
        pytest.skip("The official SDK 1.x is not installed; scripts/install-peers installs it")
    source = EXAMPLE.read_text().replace("from mcpwire import", "from mcp import")
    source = source.replace(
        "from mcpwire.lowlevel import Server, stdio_server",
        "from mcp.server import Server\nfrom mcp.server.stdio import stdio_server",
    )
    async with Client([python, "-W", "ignore", "-c", source]) as client:
        await keep_a_note(client)


def test_run_takes_options_written_by_hand_or_none():
    program = """
import asyncio
from mcpwire.lowlevel import InitializationOptions, NotificationOptions, Server, stdio_server
server = Server("plain")
capabilities = server.get_capabilities(NotificationOptions(), {"acme": {}})
async def main():
    async with stdio_server() as (read, write):
        await server.run(read, write, %s)
asyncio.run(main())
"""
    opening = b'{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"x"}}\n'

    def introduction(options):
        command = [sys.executable, "-c", program % options]
        return subprocess.run(command, input=opening, capture_output=True, check=True).stdout

    assert b'"name":"plain"' in introduction("")
    said = introduction("InitializationOptions('named', '2.0', capabilities)")
    assert b'"name":"named","version":"2.0"' in said
    assert b'"capabilities":{"logging":{},"experimental":{"acme":{}}}' in said


@pytest.mark.parametrize("mode", ERAS)
async def test_each_form_of_result_and_the_request_context(mode, caplog):
    @contextlib.asynccontextmanager
    async def lifespan(server):
        yield {"greeting": "Hello"}

    server = Server("forms", lifespan=lifespan)
    anything, number = {"type": "object"}, {"type": "object", "required": ["n"]}
    text = types.TextContent(type="text", text="one")
    returns = {"data": {"n": 1}, "pair": ([text], {"n": 1}), "wrong": {"m": 1}}
    left = asyncio.Queue()

    @server.list_tools()
    async def list_tools(request: types.ListToolsRequest):
        if request.params.cursor is None:
            tools = [types.Tool(name="ask", inputSchema=anything)]
            return types.ListToolsResult(tools=tools, nextCursor="more")
        return [types.Tool(name=n, inputSchema=anything, outputSchema=number) for n in returns]

    @server.call_tool()
    async def call_tool(name, arguments):
        if name == "ask":
            context = server.request_context
            answer = await context.session.elicit("Who?", {"type": "object", "properties": {}})
            await context.session.send_progress_notification(context.meta.progressToken, 1)
            greeting = f"{context.lifespan_context['greeting']} {answer.content['name']}"
            return [{"type": "text", "text": greeting}]
        if name == "crash":
            raise RuntimeError("secret")
        return returns[name]

    @server.read_resource()
    async def read_resource(uri):
        if uri.host != "logo":
            raise McpError(types.ErrorData(code=types.INVALID_PARAMS, message="Only the logo"))
        return [ReadResourceContents(b"\x89", "image/png")]

    @server.unsubscribe_resource()
    async def unsubscribe(uri):
        left.put_nowait(str(uri))

    def answer(client, params):
        return {"action": "accept", "content": {"name": "Ada"}}

    async with Client(server, mode=mode, elicitation_callback=answer) as client:
        assert "prompts" not in client.server_capabilities
        assert (await client.call_tool("data")).structured_content == {"n": 1}
        pair = await client.call_tool("pair")
        assert (pair.content[0].text, pair.structured_content) == ("one", {"n": 1})
        assert "'n' is a required" in (await client.call_tool("wrong")).content[0].text
        assert "secret" not in (await client.call_tool("crash")).content[0].text
        assert "secret" in caplog.text
        steps = []
        asked = await client.call_tool("ask", None, None, lambda *step: steps.append(step[0]))
        assert (asked.content[0].text, steps) == ("Hello Ada", [1])
        assert (await client.read_resource("art://logo")).contents[0].blob == "iQ=="
        with pytest.raises(MCPError, match="Only the logo"):
            await client.read_resource("art://other")
        async with client.subscribe("art://logo"):
            assert left.empty()
        assert await left.get() == "art://logo"


@pytest.mark.parametrize("mode", ERAS)
async def test_handlers_get_and_give_what_they_do_on_the_official_sdk(mode):
    server: Server[None] = Server[None]("habits", instructions="Be brief.")
    assert server.create_initialization_options().instructions == server.instructions

    @server.list_tools()
    async def list_tools():
        tool = types.Tool(name="fail", inputSchema={}, outputSchema={"type": "object"})
        return types.ListToolsResult(tools=[tool], nextCursor="always the same")

    @server.call_tool()
    async def call_tool(name, arguments):
        result = types.CallToolResult(content=[types.TextContent(type="text", text=name)])
        result.isError = True
        return result

    @server.get_prompt()
    async def get_prompt(name, arguments):
        return types.GetPromptResult(description=repr(arguments), messages=[])

    @server.read_resource()
    async def read_resource(uri):
        if uri.host == "gone":
            raise McpError(types.ErrorData(code=-32002, message="Gone"))
        return [ReadResourceContents("<p>", "text/html", meta={"border": True})]

    @server.completion()
    async def complete(ref, argument, context):
        if argument.name != "known":
            raise ValueError("No such argument")
        return types.Completion(values=[str(server.request_context.lifespan_context)])

    async with Client(server, mode=mode) as client:
        for name in ("fail", "unlisted"):
            result = await client.call_tool(name)
            assert (result.is_error, result.content[0].text) == (True, name)
        for given in ({}, {"arguments": {}}):
            prompt = await client.request("prompts/get", {"name": "any", **given})
            assert prompt["description"] == repr(given.get("arguments"))
        assert (await client.read_resource("ui://page")).contents[0].meta == {"border": True}
        with pytest.raises(MCPError, match="Gone") as gone:
            await client.read_resource("ui://gone")
        assert gone.value.code == (-32602 if mode == "2026-07-28" else -32002)
        ref = types.PromptReference(name="any")
        assert (await client.complete(ref, {"name": "known", "value": ""})).completion.values
        with pytest.raises(MCPError, match="No such argument"):
            await client.complete(ref, {"name": "other", "value": ""})


@pytest.mark.parametrize("mode", ERAS)
async def test_a_kept_session_pushes_a_uri_with_a_space_and_logs(mode):
    server, sessions, logged = Server("kept"), [], asyncio.Queue()

    @server.list_resources()
    async def list_resources():
        sessions.append(server.request_context.session)
        return [types.Resource(uri="note:///to do", name="to do")]

    @server.subscribe_resource()
    async def subscribe(uri):
        await server.request_context.session.send_log_message("info", "subscribed")

    def log(params):
        logged.put_nowait(params.data)

    async with asyncio.timeout(PATIENCE), Client(server, mode=mode, logging_callback=log) as client:
        [resource] = (await client.list_resources()).resources
        async with client.subscribe(resource.uri) as updates:
            await sessions[0].send_log_message("info", "later")
            for uri in ("note:///to do", AnyUrl("note:///to do")):
                await sessions[0].send_resource_updated(uri)
                assert await anext(updates) == resource.uri == "note:///to%20do"
        if mode == "2025-11-25":
            assert [await logged.get(), await logged.get()] == ["subscribed", "later"]
        assert logged.empty()
        async with client.subscribe("note:///as typed") as updates:
            await sessions[0].send_resource_updated("note:///as typed")
            assert await anext(updates) == "note:///as typed"
