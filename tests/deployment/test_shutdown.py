import asyncio
import contextlib
import signal
import sys
import time

import pytest

from tests.deployment.peers import WAYS, Peer, http, stalled, stateless, text
from tests.support import launched, until

pytestmark = pytest.mark.anyio

APP = "tests.deployment.app"
UVICORN = [sys.executable, "-m", "uvicorn", "--port", "{port}"]
HYPERCORN = [sys.executable, "-m", "hypercorn", "--bind", "127.0.0.1:{port}"]
GRANIAN = [sys.executable, "-m", "granian", "--interface", "asgi", "--port", "{port}"]
COMMANDS = {
    "serve": [sys.executable, "-m", APP, "{port}"],
    "uvicorn": [*UVICORN, f"{APP}:mounted"],
    "uvicorn-sub-application": [*UVICORN, f"{APP}:nested"],
    "hypercorn": [*HYPERCORN, "--workers", "0", "--graceful-timeout", "60", f"{APP}:alone"],
    "granian": [*GRANIAN, f"{APP}:alone"],
}
# Far past a test's patience, so an exit shows that nothing was waited out.
ENDLESS = {"MCPWIRE_SHUTDOWN_GRACE": "100"}
ANSWER = {"action": "accept", "content": {"name": "Ada"}}


def before_any_panic(server):
    """Granian now and then panics at SIGTERM. What follows is not in mcpwire's hands."""
    is_granian = "granian" in server.process.args
    return server.output.partition("panicked")[0] if is_granian else server.output


async def exits(server):
    await until(lambda: server.process.poll() is not None)
    output = before_any_panic(server)
    assert output.count("lifespan began") == 1
    assert output.count("lifespan ended") == 1 or output != server.output


async def connect(stack, address, path="/mcp"):
    return [await stack.enter_async_context(Peer(way, address, path)) for way in WAYS]


@pytest.mark.parametrize(
    ("name", "number"),
    [*((name, "SIGTERM") for name in COMMANDS), ("serve", "SIGINT"), ("uvicorn", "SIGINT")],
)
async def test_idle_streams_are_ended_and_each_listen_gets_its_result(name, number):
    with launched(*COMMANDS[name], **ENDLESS) as server:
        async with contextlib.AsyncExitStack() as stack:
            peers = await connect(stack, server.address)
            if name == "uvicorn":
                peers += await connect(stack, server.address, "/neighbour")
            for peer in peers:
                await peer.subscribe("item://a")
            server.process.send_signal(signal.Signals[number])
            for peer in peers:
                assert await peer.ended() is not False, peer.way
                if peer.stateless and (name, peer.way) != ("granian", "ws"):
                    assert (await peer.reply(peer.listen))["result"]["resultType"] == "complete"
            await exits(server)
        assert "Traceback" not in before_any_panic(server)
        assert "ERROR" not in before_any_panic(server)
        assert name != "serve" or server.process.returncode == 0


@pytest.mark.parametrize("name", COMMANDS)
async def test_running_calls_finish_and_new_ones_are_refused(name, tmp_path):
    done = tmp_path / "done"
    with launched(*COMMANDS[name], **ENDLESS) as server:
        async with contextlib.AsyncExitStack() as stack:
            peers = await connect(stack, server.address)
            if name == "granian":
                # It cuts WebSockets itself, at the signal.
                peers = [peer for peer in peers if not peer.way.startswith("ws")]
            await (listener := peers[0]).subscribe("item://a")
            calls = [await peer.start("finish_at", marker=str(done)) for peer in peers]
            for peer in peers:
                await peer.heard("notifications/working")
            server.process.terminate()
            await listener.reply(listener.listen)
            # Other servers stop listening, so only an open WebSocket can bring them a call.
            for peer in peers:
                if peer.way.startswith("ws") or name not in ("hypercorn", "granian"):
                    assert "shutting down" in (await peer.call("pid"))["error"]["message"]
            done.touch()
            for peer, call in zip(peers, calls, strict=True):
                assert text(await peer.reply(call)) == "worked"
            await exits(server)
        assert "Traceback" not in before_any_panic(server)


@pytest.mark.parametrize("name", ["serve", "uvicorn"])
async def test_a_call_can_still_be_answered_and_resumed_during_the_grace_period(name):
    with launched(*COMMANDS[name], **ENDLESS) as server:
        async with Peer("http-session", server.address) as peer, http() as other:
            call = await peer.start("greet")
            question = await peer.heard("elicitation/create")
            await peer.hang_up(peer.latest)
            async with Peer("http", server.address) as listener:
                await listener.subscribe("item://a")
                server.process.terminate()
                await listener.ended()
            refusal = await other.post(peer.url, **stateless("tools/list"))
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert (await peer.open_stream(peer.last_event_id)).status_code == 200
            await peer.post({"id": question["id"], "result": ANSWER})
            assert text(await peer.reply(call)) == "Hello, Ada"
        await exits(server)


@pytest.mark.parametrize("name", ["serve", "uvicorn"])
async def test_calls_that_outlast_the_grace_period_are_cancelled_and_told_so(name):
    with launched(*COMMANDS[name], MCPWIRE_SHUTDOWN_GRACE="0.3") as server:
        async with contextlib.AsyncExitStack() as stack:
            peers = await connect(stack, server.address)
            calls = [await peer.start("work") for peer in peers]
            for peer in peers:
                await peer.heard("notifications/working")
            server.process.terminate()
            for peer, call in zip(peers, calls, strict=True):
                assert "shutting down" in (await peer.reply(call))["error"]["message"]
            await exits(server)
        assert server.output.count("work was cancelled") == len(WAYS)


@pytest.mark.parametrize("how", ["thread", "deaf"])
async def test_a_tool_that_cannot_be_cancelled_does_not_hold_up_the_exit(how):
    with launched(*COMMANDS["serve"], MCPWIRE_SHUTDOWN_GRACE="0.3") as server:
        async with Peer("http", server.address) as peer:
            call = await peer.start("stick", how=how)
            await peer.heard("notifications/working")
            server.process.terminate()
            assert "shutting down" in (await peer.reply(call))["error"]["message"]
            await exits(server)
        assert server.process.returncode == 0


@pytest.mark.parametrize("name", ["serve", "uvicorn"])
async def test_a_second_ctrl_c_does_not_wait_for_calls(name):
    with launched(*COMMANDS[name], **ENDLESS) as server:
        async with Peer("ws", server.address) as peer:
            await peer.subscribe("item://a")
            await peer.start("work")
            await peer.heard("notifications/working")
            server.process.send_signal(signal.SIGINT)
            await peer.reply(peer.listen)
            server.process.send_signal(signal.SIGINT)
            await until(lambda: server.process.poll() is not None)


@pytest.mark.parametrize("name", ["serve", "uvicorn", "uvicorn-sub-application", "granian"])
async def test_clients_that_have_stopped_reading_do_not_hold_up_the_exit(name):
    flags = ["--workers-kill-timeout", "1"] if name == "granian" else []
    with launched(*COMMANDS[name], *flags, **ENDLESS) as server:
        async with contextlib.AsyncExitStack() as stack:
            for way in ("http-session", "sse"):
                await stack.enter_async_context(stalled(way, server.address, "item://a"))
            deaf = await stack.enter_async_context(Peer("ws-session", server.address))
            deaf.socket.transport.pause_reading()
            stack.callback(deaf.socket.transport.abort)
            web = await stack.enter_async_context(http())
            url, call = f"http://{server.address}/mcp", stateless("tools/call", {"name": "big"})
            await stack.enter_async_context(web.stream("POST", url, **call))
            await web.post(url, **stateless("tools/call", {"name": "flood"}))
            server.process.terminate()
            await until(lambda: server.process.poll() is not None)
        # Granian waits for such clients until it kills the worker.
        assert "lifespan ended" in server.output or name == "granian"
        assert "Traceback" not in before_any_panic(server)


async def test_a_slow_reader_gets_the_whole_of_a_large_result():
    with launched(*COMMANDS["serve"], **ENDLESS) as server:
        url, call = f"http://{server.address}/mcp", stateless("tools/call", {"name": "big"})
        async with http() as web, web.stream("POST", url, **call) as response:
            server.process.terminate()
            size, started = 0, time.monotonic()
            async for chunk in response.aiter_raw():
                size += len(chunk)
                await asyncio.sleep(started + size / 6e6 - time.monotonic())
        assert size == int(response.headers["content-length"])
        await exits(server)


async def test_hypercorn_with_worker_processes_cuts_streams_at_its_own_timeout():
    with launched(*HYPERCORN, "--graceful-timeout", "1", f"{APP}:alone") as server:
        async with Peer("http", server.address) as peer:
            await peer.subscribe("item://a")
            server.process.terminate()
            await peer.ended()
            assert not [each for each in peer.inbox if "result" in each]
            await exits(server)
