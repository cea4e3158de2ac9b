"""Servers that die, restart, misbehave or were never there."""

import asyncio
import contextlib
import itertools
import json
import sys

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from starlette.responses import RedirectResponse

from mcpwire import Client, ConnectionClosedError, Limits, MCPError
from tests.client import peer
from tests.client.test_client import ERAS, URLS, text
from tests.support import MCPWIRE, PATIENCE, free_port, launched, serving, until

pytestmark = pytest.mark.anyio

SERVE = [*MCPWIRE, "serve", peer.__file__, "--port", "{port}"]
# A session-era server in a few lines, which does FAULT for a method that it does not know.
OLD_SERVER = """
import json, sys, time
print("Starting up...", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    if message["method"] == "initialize":
        result = {"protocolVersion": "2024-11-05", "capabilities": {}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
    elif "id" in message:
        FAULT
"""


async def start_holding(client, name):
    running = asyncio.Event()
    call = client.call_tool("hold", {"name": name}, progress_callback=lambda *_: running.set())
    task = asyncio.create_task(call)
    await running.wait()
    return task


@pytest.mark.parametrize("mode", ERAS)
@pytest.mark.parametrize("url", URLS.values())
async def test_after_a_restart_calls_fail_unrepeated_and_subscriptions_resume(url, mode):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(launched(*SERVE))
        async with (
            Client(url.format(first.address), mode=mode) as client,
            client.subscribe("note://a") as updates,
            client.subscribe("note://last") as last,
        ):
            calls = [await start_holding(client, name) for name in "xy"]
            first.process.kill()
            for call in calls:
                with pytest.raises(ConnectionClosedError, match=first.address):
                    await call
            await asyncio.to_thread(stack.enter_context, launched(*SERVE, port=first.port))
            assert (await anext(updates), await anext(last)) == ("note://a", "note://last")
            assert (await client.call_tool("history")).structured_content["started"] == []

            again = asyncio.ensure_future(anext(updates))
            await client.call_tool("touch", {"uri": "note://last"})
            await anext(last)
            assert not again.done()
            await client.call_tool("touch", {"uri": "note://a"})
            assert await again == "note://a"


@pytest.mark.parametrize("mode", ERAS)
async def test_a_crashed_child_fails_its_calls_and_is_launched_again(mode):
    async with (
        Client([sys.executable, peer.__file__], mode=mode) as client,
        client.subscribe("note://a") as updates,
    ):
        first, held = await text(client, "pid"), await start_holding(client, "x")
        for call in (client.call_tool("crash"), held):
            with pytest.raises(ConnectionClosedError, match="exited with status 7"):
                await call
        assert await anext(updates) == "note://a"
        second = await text(client, "pid")
    assert first != second
    assert not psutil.pid_exists(int(second))


async def test_a_child_that_ignores_every_hint_is_killed_with_its_own_children(tmp_path):
    stubborn = f"""
import signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
open("pid", "w").write(str(child.pid))
{OLD_SERVER.replace("FAULT", "pass")}
time.sleep(60)
"""
    async with Client([sys.executable, "-c", stubborn], mode="legacy", cwd=tmp_path):
        grandchild = psutil.Process(int((tmp_path / "pid").read_text()))
        child = grandchild.parent()
    assert not child.is_running()

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return grandchild.status() == psutil.STATUS_ZOMBIE
        return True

    await until(gone)


@pytest.mark.parametrize("fault", ["pass", "sys.exit(1)"])
async def test_an_old_server_that_ignores_or_dies_of_the_probe_is_reached(fault, caplog):
    async with Client([sys.executable, "-c", OLD_SERVER.replace("FAULT", fault)]) as client:
        assert client.protocol_version == "2024-11-05"
    assert "Starting up..." in caplog.text


async def test_an_old_servers_own_use_of_the_header_mismatch_code_repeats_no_call():
    server, runs = peer.build(), []

    @server.middleware
    async def refuse(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        runs.append(ctx.method)
        raise MCPError(-32020, "Half done")

    async with Client(server, mode="legacy") as client:
        with pytest.raises(MCPError, match="Half done"):
            await client.call_tool("pid")
    assert len(runs) == 1


async def test_a_pinned_revision_that_the_server_lacks_is_an_error():
    client = Client([sys.executable, "-c", OLD_SERVER.replace("FAULT", "pass")], mode="2025-06-18")
    with pytest.raises(MCPError, match=r"2024-11-05.*not 2025-06-18"):
        await client.__aenter__()


@pytest.mark.parametrize("target", [*URLS.values(), ["no-such-program"]])
async def test_an_unreachable_server_is_named(target):
    if isinstance(target, str):
        target = target.format(f"user:secret@127.0.0.1:{free_port()}")
    with pytest.raises(ConnectionClosedError, match=r"Cannot connect to .*(127|no-such)") as caught:
        await Client(target).__aenter__()
    assert "secret" not in str(caught.value)


async def test_an_expired_session_is_replaced_without_losing_a_call():
    async with serving(peer.build(limits=Limits(max_sessions=1)).asgi()) as address:
        url = f"http://{address}/mcp"
        async with Client(url, mode="legacy") as client:
            async with Client(url, mode="legacy"):
                pass
            calls = (text(client, "echo", text=word) for word in "abc")
            assert await asyncio.gather(*calls) == ["a", "b", "c"]


async def test_headers_never_follow_a_redirect_to_another_origin():
    async with serving(peer.build().asgi()) as elsewhere:
        redirect = RedirectResponse(f"http://{elsewhere}/mcp")
        async with serving(redirect, lifespan="off") as address:
            with pytest.raises(ConnectionClosedError, match="another origin"):
                await Client(f"http://{address}/mcp").__aenter__()


@contextlib.asynccontextmanager
async def streaming(chunks_for):
    """A stateless server whose answers to custom requests are streams, in the given chunks."""

    async def app(scope, receive, send):
        request = json.loads((await receive())["body"])
        kind, chunks = b"text/event-stream", chunks_for(request["id"])
        if request["method"] == "server/discover":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {}}
            reply = {"jsonrpc": "2.0", "id": request["id"], "result": result}
            kind, chunks = b"application/json", [json.dumps(reply).encode()]
        headers = [(b"content-type", kind)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async with serving(app, lifespan="off") as address, Client(f"http://{address}") as client:
        yield client


seeded = settings(
    max_examples=5, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
cuts = st.lists(st.integers(0, 300), max_size=12)


@seeded
@given(st.lists(st.tuples(st.text(), st.sampled_from(["\n", "\r\n", "\r"]), cuts), min_size=15))
def test_an_event_stream_reads_the_same_however_it_is_cut(cases):
    def chunks_for(request_id):
        value, newline, places = case
        reply = {"jsonrpc": "2.0", "id": request_id, "result": {"value": value}}
        lines = json.dumps(reply, indent=0, ensure_ascii=False).split("\n")
        events = [": hello", "", "data:", "", *(f"data: {line}" for line in lines), "", ""]
        stream = newline.join(events).encode()
        edges = [0, *sorted(places), None]
        return [stream[start:end] for start, end in itertools.pairwise(edges)]

    async def check():
        nonlocal case
        async with streaming(chunks_for) as client:
            for case in cases:
                assert await client.request("x", None, PATIENCE) == {"value": case[0]}

    case = cases[0]
    asyncio.run(check())


pieces = st.sampled_from(
    [b"data:", b"id:", b"retry:", b"\n", b"\n\n", b"[", b"{}", b"[1]", b"null"]
)


@seeded
@given(st.lists(st.lists(pieces | st.binary(max_size=9), max_size=20), min_size=15))
def test_a_stream_of_noise_fails_its_call_and_nothing_else(cases):
    async def check():
        async with streaming(lambda request_id: cases[request_id % len(cases)]) as client:
            for _ in cases:
                with pytest.raises(ConnectionClosedError, match="no answer"):
                    await client.request("x", None, PATIENCE)

    asyncio.run(check())
