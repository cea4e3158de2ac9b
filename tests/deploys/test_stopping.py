"""The steps of one server's stop, and its health check."""

import asyncio
import contextlib
import runpy
import signal
import time

import psutil
import pytest
from starlette.responses import PlainTextResponse

from mcpwire import Server
from mcpwire.auth import StaticToken
from tests.deployment.peers import WAYS, Peer, http, stateless, text
from tests.deploys.site import COMMANDS, exits, health_is
from tests.support import PATIENCE, Launched, free_port, serving, until

pytestmark = pytest.mark.anyio
# Far past a test's patience, so an exit shows that nothing was waited out.
ENDLESS = {"MCPWIRE_SHUTDOWN_GRACE": "100"}


async def test_health_needs_no_token_and_no_known_host():
    server = Server("shop", token_verifier=StaticToken("secret"))
    assert not server.draining
    async with serving(server.asgi()) as address, http(base_url=f"http://{address}") as web:
        answer = await web.get("/health", headers={"Host": "pod.invalid"})
        assert (answer.status_code, answer.json()) == (200, {"status": "ok"})
        assert (await web.head("/health")).status_code == 200
        assert (await web.post("/mcp", **stateless("tools/list"))).status_code == 401
        assert not server.draining


async def test_a_custom_route_takes_the_place_of_the_health_check():
    server = Server("shop")
    server.custom_route("/health")(lambda request: PlainTextResponse("mine"))
    async with serving(server.asgi()) as address, http() as web:
        assert (await web.get(f"http://{address}/health")).text == "mine"


async def hold(stack, server, until="released"):
    peer = await stack.enter_async_context(Peer("http", server.address))
    call = await peer.start("hold", until=until)
    await peer.heard("notifications/working")
    return peer, call


@pytest.mark.parametrize("kind", COMMANDS)
async def test_it_fails_its_health_check_and_serves_on_until_its_calls_have_ended(site, kind):
    server = await site.start(kind, **ENDLESS)
    async with contextlib.AsyncExitStack() as stack:
        first, running = await hold(stack, server)
        server.process.terminate()
        await health_is(503, server)
        if kind == "workers":
            # The one that has no call leaves first.
            parent = psutil.Process(server.process.pid)
            await until(lambda: workers_of(parent) == 1)
        for way in WAYS:
            async with Peer(way, server.address) as peer:
                assert "old" in text(await peer.call("note", key=way))
        second, late = await hold(stack, server, "later")
        site.end_holds()
        assert text(await first.reply(running)) == "held"
        # A call that came after the signal does not keep the port open, and is not cut either.
        await health_is(None, server)
        site.end_holds("later")
        assert text(await second.reply(late)) == "held"
        await exits(server)


def workers_of(parent):
    count = 0
    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            count += "spawn_main" in " ".join(child.cmdline())
    return count


async def test_calls_from_before_and_after_the_signal_each_get_the_grace_period(site):
    server = await site.start("serve", MCPWIRE_SHUTDOWN_GRACE="1.5")
    async with contextlib.AsyncExitStack() as stack:
        calls = [await hold(stack, server)]
        signalled = time.monotonic()
        server.process.terminate()
        await health_is(503, server)
        calls.append(await hold(stack, server))
        for periods, (peer, call) in enumerate(calls, 1):
            assert "cut the call short" in (await peer.reply(call))["error"]["message"]
            assert time.monotonic() - signalled > periods * 1.4
        await exits(server)


@pytest.mark.parametrize("replicas", [True, False])
async def test_for_shutdown_delay_it_serves_with_a_failing_health_check(site, replicas):
    alone = {} if replicas else {"MCPWIRE_REDIS": ""}
    server = await site.start("serve", MCPWIRE_SHUTDOWN_DELAY="2", **alone)
    signalled = time.monotonic()
    server.process.terminate()
    await health_is(503, server)
    async with Peer("http", server.address) as peer:
        assert "old" in text(await peer.call("note", key=""))
    await health_is(None, server)
    assert time.monotonic() - signalled > 1.9
    await exits(server)


@pytest.mark.parametrize("kind", ["serve", "uvicorn"])
async def test_a_second_ctrl_c_skips_the_delay_and_the_calls(site, kind):
    server = await site.start(kind, MCPWIRE_SHUTDOWN_DELAY="100", **ENDLESS)
    async with contextlib.AsyncExitStack() as stack:
        await hold(stack, server)
        server.process.send_signal(signal.SIGINT)
        await health_is(503, server)
        server.process.send_signal(signal.SIGINT)
        await until(lambda: server.process.poll() is not None)


async def test_cancelling_serve_async_takes_the_same_steps(site, monkeypatch):
    monkeypatch.chdir(site.folder)
    monkeypatch.setenv("MCPWIRE_STATELESS_HTTP", "1")
    port, app = free_port(), runpy.run_path(str(site.source))["server"]
    server, serve = Launched(None, port, None), asyncio.create_task(app.serve_async(port=port))
    await health_is(200, server)
    async with contextlib.AsyncExitStack() as stack:
        peer, call = await hold(stack, server)
        serve.cancel()
        await health_is(503, server)
        assert "old" in text(await peer.call("note", key=""))
        site.end_holds()
        assert text(await peer.reply(call)) == "held"
    await until(serve.cancelled)


async def test_an_idle_connection_is_closed_before_it_can_bring_a_call_too_late(site):
    server = await site.start("serve", **ENDLESS)
    async with contextlib.AsyncExitStack() as stack:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        stack.callback(writer.close)
        first, running = await hold(stack, server)
        server.process.terminate()
        await health_is(503, server)
        second, late = await hold(stack, server, "later")
        site.end_holds()
        await first.reply(running)
        assert await asyncio.wait_for(reader.read(), PATIENCE) == b""
        site.end_holds("later")
        assert text(await second.reply(late)) == "held"
        await exits(server)
