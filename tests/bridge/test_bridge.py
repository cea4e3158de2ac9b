"""Each era of client, through the bridge, to each era of server."""

import asyncio
import contextlib
import shlex
import sys

import psutil
import pytest

from mcpwire import Client, MCPError
from mcpwire.types import PromptReference
from tests.client import peer
from tests.client.test_client import ERAS, URLS, text
from tests.client.test_failures import OLD_SERVER, start_holding
from tests.client.test_foreign_servers import OFFICIAL, exercise_everything, sample
from tests.support import MCPWIRE, PATIENCE, environment, launched, need, serving, until

pytestmark = pytest.mark.anyio

PEERS = {"stateless": "tests/client/peer.py", "session": "tests/bridge/old_peer.py"}
LINGERER = shlex.join([sys.executable, "tests/bridge/lingerer.py"])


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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it only sees its input end")
async def test_a_server_behind_a_launcher_dies_with_a_killed_bridge(tmp_path):
    script = tmp_path / "stubborn.py"
    script.write_text(OLD_SERVER.replace("FAULT", "pass") + "time.sleep(60)")
    launcher = shlex.join(["sh", "-c", '"$@"; true', "sh", sys.executable, str(script)])
    with bridging(launcher, "--mode", "legacy") as bridge:
        async with Client(URLS["ws"].format(bridge.address)):
            started = children(bridge)
            assert len(started) == 2
        bridge.process.kill()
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


@pytest.fixture(scope="module")
def old_bridge():
    with bridging(PEERS["session"]) as process:
        yield process


async def test_clients_that_look_alike_never_hear_what_another_left_running():
    logs = []
    with bridging(LINGERER) as bridge:
        url = URLS["http"].format(bridge.address)
        async with (
            Client(url, log_level="info") as one,
            Client(url, logging_callback=logs.append) as other,
        ):
            await one.call_tool("leave", {"word": "secret"})
            await other.list_tools()
            await other.call_tool("leave", {"word": "own"})
            await other.list_tools()
            await until(lambda: logs)
    assert [log.data for log in logs] == ["own"]


async def test_requests_on_one_connection_from_a_proxy_are_kept_apart(old_bridge):
    url = URLS["http"].format(old_bridge.address)
    async with Client(url, log_level="info", headers={"Via": "1.1 proxy"}) as client:
        assert await text(client, "pid") != await text(client, "pid")


@pytest.mark.parametrize(
    ("token", "headers", "options"),
    [
        ("", {}, {}),
        ("s3cret", {"Authorization": "Bearer s3cret"}, {"sampling_callback": sample}),
    ],
    ids=["it hears nothing", "it has a token"],
)
async def test_a_stateless_client_finds_its_session_again(token, headers, options):
    with bridging(PEERS["session"], MCPWIRE_TOKEN=token) as bridge:
        pids = set()
        for _ in range(2):
            url = URLS["http"].format(bridge.address)
            async with Client(url, headers=headers, **options) as client:
                pids.add(await text(client, "pid"))
        assert len(pids) == 1


async def test_passing_clients_do_not_push_out_a_session():
    with bridging(PEERS["session"], "--max-connections", "2") as bridge:
        async with Client(URLS["ws"].format(bridge.address)) as resident:
            before = await text(resident, "pid")
            for _ in range(2):
                async with Client(URLS["http"].format(bridge.address), log_level="info") as client:
                    await client.call_tool("pid")
            assert await text(resident, "pid") == before


@pytest.mark.parametrize("url", ["http", "ws"])
async def test_a_question_outlives_another_call_of_the_same_client(old_bridge, url):
    async def answer(client, params):
        await client.call_tool("release", {"name": "bystander"})
        await bystander
        return {"action": "accept", "content": {"word": "a"}}

    target = URLS[url].format(old_bridge.address)
    async with Client(target, mode="legacy", elicitation_callback=answer) as client:
        waiting = asyncio.Event()
        asker = asyncio.create_task(
            client.call_tool("ask_after", {"name": "go"}, PATIENCE, lambda *_: waiting.set())
        )
        await waiting.wait()
        bystander = await start_holding(client, "bystander")
        await client.notify("acme/release", {"name": "go"})
        assert (await asker).content[0].text == "a"


@pytest.mark.parametrize("mode", ERAS)
async def test_logs_pass_from_a_server_that_does_not_declare_them(mode):
    logs = asyncio.Queue()
    command = [*MCPWIRE, "bridge", shlex.join([*OFFICIAL, "stdio"])]
    async with Client(command, mode=mode, logging_callback=logs.put_nowait) as client:
        await client.call_tool("touch")
        assert (await asyncio.wait_for(logs.get(), PATIENCE)).data == "Touching."


async def test_a_refused_subscription_is_not_kept_at_the_server():
    server, stopped = peer.build(), asyncio.Event()

    @server.watch("note://{name}")
    async def changes(name: str):
        try:
            await asyncio.Event().wait()
            yield
        finally:
            stopped.set()

    async with serving(server.asgi()) as address:
        command = [*MCPWIRE, "bridge", URLS["ws"].format(address)]
        limit = {"MCPWIRE_MAX_SUBSCRIPTIONS": "1"}
        async with Client(command, mode="legacy", env=limit) as client:
            await client.request("resources/subscribe", {"uri": "note://a"})
            with pytest.raises(MCPError, match="Too many subscriptions"):
                await client.request("resources/subscribe", {"uri": "note://b"})
            await asyncio.wait_for(stopped.wait(), PATIENCE)


async def test_later_connections_keep_to_the_era_of_the_first(tmp_path):
    """Probed anew, a stateless server that is slow to start would be taken for an old one."""
    probes = tmp_path / "probes"
    fault = f"""
        if message["method"] == "server/discover":
            open({str(probes)!r}, "a").write("x")
            sys.exit(1)
        print(json.dumps({{"jsonrpc": "2.0", "id": message["id"], "result": {{}}}}), flush=True)
    """
    script = tmp_path / "old.py"
    script.write_text(OLD_SERVER.replace("FAULT", fault.strip()))
    with bridging(shlex.join([sys.executable, str(script)])) as bridge:
        url = URLS["ws"].format(bridge.address)
        async with Client(url) as one, Client(url) as other:
            await one.request("acme/anything")
            before = probes.read_text()
            await other.request("acme/anything")
            assert probes.read_text() == before
