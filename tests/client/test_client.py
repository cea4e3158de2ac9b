"""What the client does on every transport, in both eras."""

import asyncio
import sys

import pytest

from mcpwire import Client, ConnectionClosedError, Limits, MCPError
from mcpwire.types import ElicitResult, PromptReference
from tests.client import peer
from tests.support import PATIENCE, serving

pytestmark = pytest.mark.anyio

URLS = {"http": "http://{}/mcp", "ws": "ws://{}/mcp", "sse": "http://{}/mcp/sse"}
ERAS = ["2025-11-25", "2026-07-28"]


@pytest.fixture(params=["memory", "stdio", *URLS])
async def target(request):
    if request.param == "memory":
        yield peer.build()
    elif request.param == "stdio":
        yield [sys.executable, peer.__file__]
    else:
        async with serving(peer.build().asgi()) as address:
            yield URLS[request.param].format(address)


@pytest.fixture(params=ERAS)
def connect(request, target):
    return lambda **options: Client(target, mode=request.param, **options)


async def text(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def test_the_newest_revision_that_fits_the_transport_is_found(target):
    async with Client(target) as client:
        on_sse = isinstance(target, str) and target.endswith("/sse")
        assert client.protocol_version == ("2025-11-25" if on_sse else "2026-07-28")
        assert (client.server_info.name, client.server_info.version) == ("peer", "1.2")
        assert client.instructions == "Be brief."
        assert client.server_capabilities["resources"]["subscribe"]


@pytest.mark.parametrize("mode", ["2024-11-05", "2025-03-26", "2025-06-18"])
async def test_an_older_revision_can_be_pinned(mode):
    async with Client(peer.build(), mode=mode) as client:
        assert client.protocol_version == mode
        assert await text(client, "echo", text="hi") == "hi"


async def test_each_feature_is_reached_and_lists_are_whole(connect):
    heard = []
    async with connect(message_handler=lambda *message: heard.append(message)) as client:
        tools = (await client.list_tools()).tools
        assert len(tools) == 15
        assert tools[0].input_schema == tools[0].inputSchema
        assert (await client.call_tool("refuse")).is_error
        assert (await client.read_resource("note://x")).contents[0].text == "About x"
        templates = (await client.list_resource_templates()).resource_templates
        assert templates[0].uri_template == "note://{name}"
        prompt = await client.get_prompt("greet", {"name": "Ada"})
        assert prompt.messages[0].content.text == "Greet Ada"
        found = await client.complete(PromptReference(name="greet"), {"name": "name", "value": "A"})
        assert found.completion.values == ["Ada"]
        assert (await client.request("acme/double", {"n": 2**70}))["n"] == 2**71
        assert heard == [("acme/working", {"on": 2**70})]
        with pytest.raises(MCPError, match="Unknown tool") as caught:
            await client.call_tool("missing")
        assert caught.value.code == -32602


async def test_calls_overlap_and_are_answered_out_of_order(connect):
    async with connect() as client:
        held = {n: asyncio.create_task(text(client, "hold", name=n)) for n in "abc"}
        for name in "cab":
            assert not held[name].done()
            await client.call_tool("release", {"name": name})
            assert await held[name] == name


async def test_progress_arrives_in_order_before_the_result(connect):
    steps = []

    async def note(*step):
        await asyncio.sleep(0.001)
        steps.append(step)

    async with connect() as client:
        result = await client.call_tool("count", {"to": 20}, progress_callback=note)
        assert steps == [(n, 20, f"step {n}") for n in range(1, 21)]
        assert result.structured_content == {"result": 20}


async def test_a_timeout_or_a_cancellation_stops_the_tool(connect):
    async with connect() as client:
        running = asyncio.Event()
        call = client.call_tool("hold", {"name": "a"}, progress_callback=lambda *_: running.set())
        task = asyncio.create_task(call)
        await running.wait()
        task.cancel()
        await client.call_tool("hold", {"name": "cancelled a"}, PATIENCE)
        with pytest.raises(TimeoutError, match=r"tools/call within 0\.5 s"):
            await client.call_tool("hold", {"name": "b"}, 0.5)
        await client.call_tool("hold", {"name": "cancelled b"}, PATIENCE)
        assert (await client.call_tool("history")).structured_content["cancelled"] == ["a", "b"]


async def test_questions_and_logs_reach_the_callbacks(connect):
    logs = []

    async def elicit(client, params):
        assert await text(client, "echo", text="nested") == "nested"
        return ElicitResult(action="accept", content={"word": params.message})

    async with connect(
        elicitation_callback=elicit,
        sampling_callback=lambda client, params: {
            "role": "assistant",
            "model": "none",
            "content": {"type": "text", "text": params.messages[0].content.text + "!"},
        },
        list_roots_callback=lambda client: {"roots": [{"uri": "file:///work"}]},
        logging_callback=lambda params: logs.append(params.data),
        log_level="info",
    ) as client:
        assert await text(client, "chatter", mark="ho") == "hoho"
        assert await text(client, "consult") == "Hi! file:///work"
    assert logs == ["loud ho"]


async def test_a_question_with_no_callback_is_an_error(connect):
    async with connect() as client:
        with pytest.raises(MCPError, match="capability elicitation"):
            await client.call_tool("chatter", {"mark": "x"})


async def test_subscriptions_are_independent_and_list_changes_are_heard(connect):
    heard = asyncio.Queue()
    async with (
        connect(message_handler=lambda method, params: heard.put_nowait(method)) as client,
        client.subscribe("note://a") as first,
        client.subscribe("note://b") as other,
    ):
        async with client.subscribe("note://a") as second:
            await client.call_tool("touch", {"uri": "note://a"})
            assert (await anext(first), await anext(second)) == ("note://a", "note://a")
        await client.call_tool("touch", {"uri": "note://a"})
        await client.call_tool("touch", {"uri": "note://b"})
        assert (await anext(first), await anext(other)) == ("note://a", "note://b")
        await client.call_tool("grow", {"name": "new"})
        assert await heard.get() == "notifications/tools/list_changed"


async def test_ten_mebibytes_go_both_ways_and_more_is_refused_by_name(connect):
    async with connect() as client:
        large = "é" * (5 * 2**20)
        assert await text(client, "echo", text=large) == large
        # A WebSocket's ASGI server refuses the frame, and closes the connection.
        with pytest.raises((MCPError, ConnectionClosedError), match=r"max_message_bytes|1009"):
            await client.call_tool("echo", {"text": large * 2}, PATIENCE)
        assert await text(client, "echo", text="after") == "after"


@pytest.mark.parametrize("url", URLS.values())
async def test_headers_are_sent_and_a_refusal_says_why(url, monkeypatch):
    monkeypatch.setenv("MCPWIRE_TOKEN", "sesame")
    async with serving(peer.build().asgi()) as address:
        headers = {"Authorization": "Bearer sesame", "X-Team": "blue"}
        async with Client(url.format(address), headers=headers) as client:
            assert await text(client, "header", name="x-team") == "blue"
        with pytest.raises(MCPError, match="bearer token"):
            await Client(url.format(address)).__aenter__()


@pytest.mark.parametrize("mode", ERAS)
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"subscriptions": False}, "push|not found"),
        ({"limits": Limits(max_subscriptions=1)}, "many"),
    ],
)
async def test_a_refused_subscription_raises(mode, options, reason):
    async with Client(peer.build(**options), mode=mode) as client:
        with pytest.raises(MCPError, match=reason):
            async with client.subscribe("note://a"), client.subscribe("note://b"):
                pass


async def test_a_client_works_only_while_open_and_can_be_opened_again():
    client = Client(peer.build())
    for _ in range(2):
        with pytest.raises(ConnectionClosedError, match="async with"):
            await client.list_tools()
        async with client:
            assert await text(client, "echo", text="hi") == "hi"


@pytest.mark.parametrize("target", ["server.py", "ftp://host/mcp", [], 7])
def test_a_target_of_no_known_kind_is_refused(target):
    with pytest.raises(ValueError, match="a command as a list"):
        Client(target)
