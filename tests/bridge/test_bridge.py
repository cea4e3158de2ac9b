"""Each era of client, through the bridge, to each era of server."""

import asyncio
import contextlib

import psutil
import pytest

from mcpwire import Client, MCPError
from mcpwire.types import PromptReference
from tests.client.test_client import ERAS, URLS, text
from tests.client.test_failures import start_holding
from tests.client.test_foreign_servers import exercise_everything, sample
from tests.support import MCPWIRE, PATIENCE, environment, launched, need, until

pytestmark = pytest.mark.anyio

PEERS = {"stateless": "tests/client/peer.py", "session": "tests/bridge/old_peer.py"}


def bridging(target, *options, **variables):
    return launched(*MCPWIRE, "bridge", target, "--port", "{port}", *options, **variables)


def running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def children(bridge):
    return running(psutil.Process(bridge.process.pid).children(recursive=True))


@pytest.fixture(scope="module", params=PEERS)
def bridge(request):
    with bridging(PEERS[request.param], "--max-connections", "3") as process:
        yield process
        assert "Traceback" not in process.output


@pytest.fixture(params=[(url, era) for url in ("http", "ws") for era in ERAS], ids="-".join)
def connect(request, bridge):
    url, mode = request.param
    return lambda **options: Client(
        URLS[url].format(bridge.address), mode=mode, read_timeout_seconds=PATIENCE, **options
    )


async def test_every_feature_passes_through(connect):
    heard, steps = asyncio.Queue(), []
    async with connect(
        sampling_callback=sample,
        list_roots_callback=lambda client: {"roots": [{"uri": "file:///work"}]},
        message_handler=lambda method, params: heard.put_nowait(method),
    ) as client:
        assert (client.server_info.name, client.instructions) == ("peer", "Be brief.")
        assert len((await client.list_tools()).tools) >= 14
        assert (await client.read_resource("note://x")).contents[0].text == "About x"
        assert (await client.get_prompt("greet", {"name": "A"})).messages[
            0
        ].content.text == "Greet A"
        found = await client.complete(PromptReference(name="greet"), {"name": "name", "value": "A"})
        assert found.completion.values == ["Ada"]
        await client.call_tool("count", {"to": 3}, None, lambda *step: steps.append(step[0]))
        assert steps == [1, 2, 3]
        assert await text(client, "consult") == "Sampled! file:///work"
        with pytest.raises(MCPError) as caught:
            await client.read_resource("missing://x")
        assert caught.value.code == (-32602 if client.protocol_version > "2026" else -32002)
        async with client.subscribe("note://a") as updates:
            await client.call_tool("touch", {"uri": "note://a"})
            assert await anext(updates) == "note://a"
        await client.call_tool("grow", {"name": f"tool{id(client)}"})
        assert (await client.request("acme/double", {"n": 2**70}))["n"] == 2**71
        wanted = {"notifications/tools/list_changed", "acme/working"}
        while wanted:
            wanted.discard(await heard.get())


async def test_a_cancellation_passes_through(connect):
    async with connect() as client:
        name = str(id(client))
        (await start_holding(client, name)).cancel()
        await client.call_tool("hold", {"name": f"cancelled {name}"})
        assert name in (await client.call_tool("history")).structured_content["cancelled"]


async def test_clients_hear_only_their_own_logs_and_questions_on_few_processes(connect, bridge):
    most = 0

    async def converse(mark):
        logs, questions = set(), []

        def answer(client, params):
            nonlocal most
            most = max(most, len(children(bridge)))
            questions.append(params.message)
            return {"action": "accept", "content": {"word": mark}}

        options = {"elicitation_callback": answer, "logging_callback": lambda p: logs.add(p.data)}
        async with connect(**options) as client:
            assert await text(client, "chatter", mark=mark) == mark * 2
        assert (logs, questions) == ({f"quiet {mark}", f"loud {mark}"}, [mark])

    await asyncio.gather(*map(converse, "abcdef"))
    assert 1 <= most <= 3


async def test_a_change_made_by_one_client_reaches_another(connect):
    async with connect() as one, connect() as other, one.subscribe("note://b") as updates:
        await other.call_tool("touch", {"uri": "note://b"})
        assert await anext(updates) == "note://b"


async def test_a_crashed_server_fails_its_call_and_is_restarted(connect):
    async with connect() as client, client.subscribe("note://c") as updates:
        before = await text(client, "pid")
        with pytest.raises(MCPError, match="went away"):
            await client.call_tool("crash")
        assert await anext(updates) == "note://c"
        assert await text(client, "pid") != before


async def test_an_old_client_gets_only_content_that_it_knows(bridge):
    async with Client(URLS["sse"].format(bridge.address), mode="2024-11-05") as client:
        assert "audio left out" in await text(client, "sound")
        assert (await client.call_tool("count", {"to": 1})).structured_content is None


@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_no_child_outlives_the_bridge(ending):
    with bridging(PEERS["session"]) as bridge:
        url = URLS["ws"].format(bridge.address)
        async with Client(url) as one, Client(url) as other:
            assert await text(one, "pid") != await text(other, "pid")
            started = children(bridge)
            assert len(started) == 2
            getattr(bridge.process, ending)()
            await until(lambda: not running(started))


@pytest.mark.parametrize("mode", ERAS)
async def test_a_stdio_host_reaches_a_websocket_server(mode):
    with launched(*MCPWIRE, "serve", PEERS["stateless"], "--port", "{port}") as server:
        command = [
            *MCPWIRE,
            "bridge",
            URLS["ws"].format(server.address),
            "--allowed-tools",
            "touch",
        ]
        async with (
            Client(command, mode=mode, env=environment()) as client,
            client.subscribe("note://a") as updates,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["touch"]
            await client.call_tool("touch", {"uri": "note://a"})
            assert await anext(updates) == "note://a"


@pytest.fixture(scope="module")
def everything():
    need("mcp-server-everything")
    with bridging("mcp-server-everything") as process:
        yield process


@pytest.mark.parametrize("mode", ERAS)
@pytest.mark.parametrize("url", URLS.values())
async def test_the_reference_server_is_served_everywhere_in_both_eras(everything, url, mode):
    target = url.format(everything.address)
    async with Client(target, mode=mode, sampling_callback=sample) as client:
        await exercise_everything(client)
