"""What the author of an agent uses: config files, groups, contents, traces and checked results."""

import asyncio
import json
import socket
import subprocess
import sys

import psutil
import pytest

from mcpwire import (
    Client,
    ClientGroup,
    ConnectionClosedError,
    Limits,
    MCPError,
    ResourceNotFoundError,
    Server,
    types,
)
from tests.client import peer
from tests.client.test_client import connect, target  # noqa: F401
from tests.client.test_failures import SERVE
from tests.support import PATIENCE, environment, free_port, launched, serving

pytestmark = pytest.mark.anyio

PEER = {"command": sys.executable, "args": [peer.__file__]}


def names(listed):
    return {tool.name for tool in listed.tools}


async def test_a_client_opens_from_a_hosts_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEY", "from the environment")
    with pytest.raises(ValueError, match=r"none of \.mcp\.json"):
        Client.from_config("local")
    async with serving(peer.build().asgi()) as address:
        headers = {"X-Key": "${KEY}", "X-Team": "red", "Authorization": "Bearer old"}
        web = {"type": "sse", "url": f"http://{address}/mcp/sse", "headers": headers}
        (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"local": PEER}}))
        (tmp_path / ".vscode").mkdir()
        text = f'// Ours\r\n{{"servers": {{"web": {json.dumps(web)},}}}}'
        (tmp_path / ".vscode/mcp.json").write_text(text, encoding="utf-8-sig")
        async with Client.from_config("web", headers={"x-team": "blue"}, auth="new") as client:
            sent = [
                (await client.call_tool("header", {"name": name.lower()})).text for name in headers
            ]
    assert sent == ["from the environment", "blue", "Bearer new"]
    async with Client.from_config("local", mode="legacy", inherit_env=False) as client:
        assert client.protocol_version == "2025-11-25"
    with pytest.raises(ValueError, match="no server named web; it has local"):
        Client.from_config("web", ".mcp.json")


async def test_a_group_from_a_config_leaves_out_what_is_broken_hung_or_disabled(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hung:
        servers = {
            "my peer": PEER,
            "unset": {"url": "http://127.0.0.1:1/${NO_SUCH_VARIABLE}"},
            "missing": {"command": "no-such-program"},
            "absent": {"url": f"http://127.0.0.1:{free_port()}/mcp"},
            "hung": {"url": f"http://127.0.0.1:{hung.getsockname()[1]}/mcp"},
            "off": {**PEER, "disabled": True},
        }
        (config := tmp_path / "host.json").write_text(json.dumps({"mcpServers": servers}))
        async with ClientGroup.from_config(config, timeout=2) as group:
            assert (await group.call_tool("my-peer_echo", {"text": "hi"})).text == "hi"
            assert {name.partition("_")[0] for name in names(await group.list_tools())} == {
                "my-peer"
            }
            with pytest.raises(ConnectionClosedError, match="no-such-program"):
                await group.call_tool("missing_echo")
            with pytest.raises(ValueError, match="NO_SUCH_VARIABLE"):
                await group.call_tool("unset_echo")
            with pytest.raises(TimeoutError, match="opening of hung"):
                await group.call_tool("hung_echo", {}, 0.1)
            with pytest.raises(MCPError, match="No server has the tool 'off_echo'"):
                await group.call_tool("off_echo")
            pid = int((await group.call_tool("my-peer_pid")).text)
    assert {name: type(error).__name__ for name, error in group.errors.items()} == {
        "unset": "ConfigError",
        "missing": "ConnectionClosedError",
        "absent": "NotDelivered",
        "hung": "TimeoutError",
    }
    assert not psutil.pid_exists(pid)
    with pytest.raises(ValueError, match="for one server"):
        ClientGroup.from_config(config, auth="token")


async def test_a_server_of_a_group_may_start_late_die_and_come_back():
    port = free_port()
    clients = {"near": Client(peer.build()), "far": Client(f"http://127.0.0.1:{port}/mcp")}
    async with ClientGroup(clients) as group:
        for _ in range(2):
            assert "far_echo" not in names(await group.list_tools()) and [*group.errors] == ["far"]
            assert (await group.call_tool("near_echo", {"text": "a"})).text == "a"
            with launched(*SERVE, port=port):
                async with asyncio.timeout(PATIENCE):
                    while "far_echo" not in names(await group.list_tools()):
                        pass
                assert (await group.call_tool("far_echo", {"text": "b"})).text == "b"
                assert group.errors == {}


async def test_a_name_that_two_servers_could_have_goes_to_the_one_that_lists_it(caplog):
    servers = {"git": Server("git"), "git_hub": Server("git_hub"), "notes": Server("no tools")}
    for server, tool in [
        ("git", "hub_sync"),
        ("git", "hub_both"),
        ("git_hub", "both"),
        ("git_hub", "star"),
    ]:
        servers[server].add_tool(lambda own=server: own, name=tool)
    async with ClientGroup({name: Client(server) for name, server in servers.items()}) as group:
        called = [
            (await group.call_tool(f"git_hub_{name}")).text for name in ("sync", "star", "both")
        ]
    assert called == ["git", "git_hub", "git"] and group.errors == {}
    assert "Left out git_hub_both of git_hub" in caplog.text


async def test_several_uris_are_followed_at_once(connect):  # noqa: F811
    async with connect() as client, client.subscribe("note://a", "note://b", "note://a") as updates:
        for uri in ("note://b", "note://a"):
            await client.call_tool("touch", {"uri": uri})
            assert await anext(updates) == uri
        with pytest.raises(TypeError, match="argument of its own"):
            await client.subscribe(["note://a"]).__aenter__()


async def test_many_uris_take_one_stream():
    server, uris = (
        peer.build(limits=Limits(max_connections=2)),
        [f"note://{n}" for n in range(1000)],
    )
    async with (
        serving(server.asgi()) as address,
        Client(f"http://{address}/mcp") as client,
        client.subscribe(*uris) as updates,
    ):
        server.notify_updated(uris[-1])
        assert await anext(updates) == uris[-1]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_contents_are_followed_through_removal_failure_and_a_cancelled_wait(mode):
    server, pages, gate = Server("wiki"), {"a": "one", "b": "two"}, asyncio.Event()
    gate.set()

    @server.resource("page://{name}")
    async def page(name: str) -> str:
        await gate.wait()
        if name not in pages:
            raise ResourceNotFoundError(name)
        return pages[name].strip()

    async def after_change():
        server.notify_updated("page://a")
        uri, result = await anext(contents)
        return uri, result and result.text

    async with (
        Client(server, mode=mode) as client,
        client.watch("page://a", "page://b") as contents,
    ):
        first = [await anext(contents), await anext(contents)]
        assert [(uri, each.text) for uri, each in first] == [
            ("page://a", "one"),
            ("page://b", "two"),
        ]
        del pages["a"]
        assert await after_change() == ("page://a", None)
        pages["a"] = None
        with pytest.raises(MCPError):
            await after_change()
        pages["a"] = "three"
        gate.clear()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(after_change(), 0.2)
        gate.set()
        assert (await anext(contents))[1].text == "three"


def test_a_results_text_is_one_step():
    note = {"type": "resource", "resource": {"uri": "a://b", "text": "two"}}
    image = {"type": "image", "data": "", "mimeType": "image/png"}
    result = types.CallToolResult(content=[{"type": "text", "text": "one"}, image, note])
    assert result.text == "one\ntwo" and "text" not in result.model_dump()
    contents = [{"uri": "a://b", "blob": ""}, note["resource"]]
    assert types.ReadResourceResult(contents=contents).text == "two"


async def test_a_result_can_be_checked_against_its_output_schema():
    server, schema = Server("loose"), {"type": "object", "properties": {"n": {"type": "integer"}}}
    server.add_tool(lambda: None, name="give")

    @server.middleware
    async def answer(ctx, call_next):
        if ctx.method == "tools/call":
            return ctx.params["arguments"]
        result = await call_next(ctx)
        for tool in result.get("tools", ()):
            tool["outputSchema"] = schema
        return result

    wrong = {"content": [], "structuredContent": {"n": "7"}}
    async with Client(server) as trusting, Client(server, check_output=True) as client:
        assert (await trusting.call_tool("give", wrong)).structured_content == {"n": "7"}
        assert (await client.call_tool("give", {"structuredContent": {"n": 7}})).structured_content
        assert (await client.call_tool("give", {"content": [], "isError": True})).is_error
        with pytest.raises(MCPError, match="no structured content"):
            await client.call_tool("give", {"content": []})
        with pytest.raises(MCPError, match=r"n: '7' is not of type 'integer'") as caught:
            await (await client.start_tool("give", wrong)).result()
        assert caught.value.data["result"]["structuredContent"] == {"n": "7"}
        schema["properties"]["n"] = {"type": "string"}
        assert (await client.call_tool("give", wrong)).structured_content == {"n": "7"}
        schema["properties"]["n"] = {"$ref": "http://127.0.0.1:1/schema"}
        await client.list_tools()
        with pytest.raises(MCPError, match=":1/schema"):
            await client.call_tool("give", wrong)


TRACED = """
import asyncio, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from mcpwire import Client, Context, Server

trace.set_tracer_provider(TracerProvider())
server = Server("traced")

@server.tool
async def parent(ctx: Context) -> str:
    return ctx.meta.get("traceparent", "none")

async def main():
    async with Client(server, mode=sys.argv[1]) as client:
        assert (await client.call_tool("parent")).text == "none"
        with trace.get_tracer("agent").start_as_current_span("turn") as span:
            own = span.get_span_context()
            sent = (await client.call_tool("parent")).text
            assert sent.startswith(f"00-{own.trace_id:032x}-{own.span_id:016x}-"), sent
            assert (await client.call_tool("parent", meta={"traceparent": "mine"})).text == "mine"

asyncio.run(main())
"""


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_current_span_goes_along(mode):
    command = [sys.executable, "-c", TRACED, mode]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
