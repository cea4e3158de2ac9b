import asyncio
import contextlib
import logging
import re
import sys
import threading

import psutil
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.websockets.auto import AutoWebSocketsProtocol

from mcpwire import Client, Limits, MCPError, Server, ToolError
from tests.deployment.peers import WAYS, Peer, http, stalled, text
from tests.support import PATIENCE, launched, serving, until

pytestmark = pytest.mark.anyio
each_way = pytest.mark.parametrize("way", WAYS)
# Older uvicorn releases keep a dropped WebSocket open until its close frame is answered.
AWAITS_CLOSE_FRAME = AutoWebSocketsProtocol.__module__.endswith("websockets_impl")
# A WebSocket's close frame, with the code 1008.
CLOSE_FRAME = re.compile(rb"\x88.\x03\xf0", re.DOTALL)


def make(**options):
    server = Server("push", **options)

    @server.tool
    async def hello() -> str:
        return "hello"

    return server


@each_way
async def test_a_burst_of_changes_merges_into_one_notice_for_each_uri(way):
    server = make()
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        await peer.subscribe("item://a", "item://b", "item://end")
        for _ in range(5000):
            for uri in ("item://a", "item://b", "item://other"):
                server.notify_updated(uri)
        server.notify_updated("item://end")
        await peer.updated("item://end")
        assert sorted(peer.updates) == ["item://a", "item://b"]


@each_way
async def test_a_notice_follows_the_last_change_made_in_other_threads(way):
    server, left, lock = make(), 6000, threading.Lock()

    def publish():
        nonlocal left
        for _ in range(2000):
            with lock:
                left -= 1
            server.notify_updated("item://a")

    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        await peer.subscribe("item://a")
        threads = asyncio.gather(*(asyncio.to_thread(publish) for _ in range(3)))
        await peer.updated("item://a")
        while left:
            await peer.updated("item://a")
        await threads


def test_publishing_needs_no_running_server_but_does_need_a_uri():
    server = make()
    server.notify_updated("item://a")
    server.flush()
    with pytest.raises(ValueError, match="not a URI"):
        server.notify_updated("a")


@pytest.mark.parametrize("resumes", [True, False])
async def test_a_session_hears_what_changed_while_its_stream_was_down(resumes):
    server = make()
    async with serving(server.asgi()) as address, Peer("http-session", address) as peer:
        await peer.subscribe("item://a", "item://same", "item://end")
        await peer.hang_up()
        # The first may be written to the dead connection; the second finds none.
        for uri in ("item://a", "item://end"):
            server.notify_updated(uri)
            await peer.call("hello")
        await peer.open_stream(peer.last_event_id if resumes else None)
        await peer.updated("item://a")
        await peer.updated("item://end")
        assert peer.updates == []


async def test_a_notice_written_to_a_connection_that_only_looked_alive_is_repeated():
    server = make()
    async with serving(server.asgi()) as address, Peer("http-session", address) as peer:
        await peer.subscribe("item://seen", "item://lost")
        server.notify_updated("item://seen")
        await peer.updated("item://seen")
        seen, old = peer.last_event_id, peer.stream
        server.notify_updated("item://lost")
        await peer.updated("item://lost")
        await peer.open_stream(seen)
        await peer.updated("item://lost")
        assert peer.updates == []
        assert await old


@each_way
async def test_a_stalled_subscriber_slows_nobody_and_is_dropped(way, caplog):
    server, uri = make(limits=Limits(send_timeout=0.5)), "item://" + "x" * 8000
    async with serving(server.asgi()) as address, Peer("ws", address) as healthy:
        await healthy.subscribe("item://tick")
        async with stalled(way, address, uri) as raw, asyncio.timeout(PATIENCE):
            while "send_timeout" not in caplog.text:
                server.notify_updated(uri)
                server.notify_updated("item://tick")
                await healthy.updated("item://tick")
            tail = b""
            while chunk := await asyncio.get_running_loop().sock_recv(raw, 2**20):
                if AWAITS_CLOSE_FRAME and CLOSE_FRAME.search(tail := (tail + chunk)[-128:]):
                    break
        assert text(await healthy.call("hello")) == "hello"
    assert "Traceback" not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
async def test_serve_closes_the_sockets_of_peers_that_take_no_data_or_answer_no_ping():
    limits = {"MCPWIRE_SEND_TIMEOUT": "0.5", "MCPWIRE_KEEPALIVE_INTERVAL": "0.2"}
    with launched(sys.executable, "-m", "tests.deployment.app", "{port}", **limits) as server:
        process, address = psutil.Process(server.process.pid), server.address

        def connected():
            return {each.raddr.port for each in process.net_connections() if each.raddr}

        async with (
            stalled("http-session", address, "item://a") as stream,
            stalled("sse", address, "item://a") as sse,
            stalled("ws", address, "item://a") as silent,
            Peer("http", address) as peer,
        ):
            ports = {raw.getsockname()[1] for raw in (stream, sse, silent)}
            assert ports & connected()
            await peer.call("flood")
            await until(lambda: not ports & connected())


@pytest.mark.parametrize("way", ["http", "http-session", "sse"])
async def test_an_idle_stream_carries_keep_alives(way):
    server = make(limits=Limits(keepalive_interval=0.05))
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        await peer.subscribe("item://a")
        for _ in range(3):
            await peer.expect(lambda event: "comment" in event)


def watched(server):
    log, changes = [], asyncio.Queue()

    @server.watch("item://{number}")
    async def watch(number: int):
        log.append(("start", number))
        try:
            while True:
                await changes.get()
                yield
        finally:
            await asyncio.sleep(0.01)
            log.append(("stop", number))

    return log, changes


async def test_one_watcher_serves_every_subscriber_from_the_first_to_the_last():
    server = make()
    log, changes = watched(server)
    async with serving(server.asgi()) as address, contextlib.AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(Peer(way, address)) for way in WAYS]
        assert log == []
        for peer in peers:
            await peer.subscribe("item://7")
        while peers:
            changes.put_nowait(None)
            for peer in peers:
                await peer.updated("item://7")
            assert log == [("start", 7)]
            if (leaving := peers.pop()).way == "http-session":
                await leaving.request("resources/unsubscribe", {"uri": "item://7"})
            await leaving.__aexit__()
        await until(lambda: log == [("start", 7), ("stop", 7)])


async def test_a_watcher_has_closed_before_its_successor_starts_and_before_the_server_stops():
    server = make()
    log, _ = watched(server)
    async with serving(server.asgi()) as address, Peer("ws-session", address) as peer:
        await peer.subscribe("item://7")
        await peer.send("resources/unsubscribe", {"uri": "item://7"})
        await peer.subscribe("item://7", "item://not-a-number")
        await until(lambda: len(log) == 3)
    assert log == [("start", 7), ("stop", 7)] * 2


async def test_an_expired_session_stops_its_watcher():
    server = make(limits=Limits(session_idle_timeout=0.5))
    log, _ = watched(server)
    async with serving(server.asgi()) as address, Peer("http-session", address) as peer:
        await peer.subscribe("item://7")
        await peer.hang_up()
        await until(lambda: ("stop", 7) in log)
        assert (await peer.call("hello"))["status"] == 404


async def test_a_failed_watcher_is_logged_and_restarted_with_backoff(caplog):
    server, starts = make(), []

    @server.watch("item://a")
    async def watch():
        starts.append(asyncio.get_running_loop().time())
        if len(starts) < 3:
            raise OSError("the feed broke")
        await asyncio.Future()
        yield

    async with Client(server) as client, client.subscribe("item://a") as updates:
        # The resource may have changed while nothing watched it.
        assert await anext(updates) == "item://a"
        await until(lambda: len(starts) == 3)
    assert starts[1] - starts[0] > 0.09
    assert starts[2] - starts[1] > 0.19
    failures = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert [str(each.exc_info[1]) for each in failures] == ["the feed broke"] * 2


async def fail_in_a_task_group():
    async def read():
        raise OSError("the feed broke")

    async with asyncio.TaskGroup() as group:
        group.create_task(read())


async def await_a_cancelled_future():
    future = asyncio.Future()
    future.cancel()
    await future


async def test_a_watcher_is_restarted_however_it_fails(caplog):
    server, failures = make(), [await_a_cancelled_future, fail_in_a_task_group]

    @server.watch("item://a")
    async def watch():
        await (failures.pop()() if failures else asyncio.Future())
        yield

    async with Client(server) as client, client.subscribe("item://a") as updates:
        async with asyncio.timeout(PATIENCE):
            await anext(updates)
        await until(lambda: caplog.text.count("The watcher of item://a failed") == 2)
    assert caplog.text.count("The watcher of item://a failed") == 2


async def test_a_watcher_that_swallows_its_cancellation_is_still_closed():
    server, log = make(), []

    @server.watch("item://a")
    async def watch():
        try:
            log.append("start")
            for _ in range(2):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Future()
                yield
        finally:
            log.append("stop")

    async with Client(server) as client:
        async with client.subscribe("item://a"):
            await until(lambda: log)
        await until(lambda: log == ["start", "stop"])


@each_way
async def test_a_hook_can_refuse_a_subscription(way):
    server = make()
    log, _ = watched(server)

    @server.on_subscribe
    def check(uri, ctx):
        if uri == "item://2":
            raise ToolError("Sold out")
        return uri != "item://1" and ctx.headers["x-team"] == "red"

    async with (
        serving(server.asgi()) as address,
        Peer(way, address, headers={"x-team": "red"}) as peer,
    ):
        assert "refused" in (await peer.subscribe("item://1"))["error"]["message"]
        assert (await peer.subscribe("item://2"))["error"]["message"] == "Sold out"
        assert "error" not in await peer.subscribe("item://3")
        for number in (1, 2, 3):
            server.notify_updated(f"item://{number}")
        await peer.updated("item://3")
        assert (peer.updates, log) == ([], [("start", 3)])


@each_way
async def test_subscriptions_are_limited_for_each_client(way):
    server = make(limits=Limits(max_subscriptions=2))
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        refusal = await peer.subscribe("item://a", "item://b", "item://c")
        assert refusal["error"]["data"] == {"limit": "max_subscriptions", "value": 2}
        async with Peer(way, address) as other:
            assert "error" not in await other.subscribe("item://a", "item://b")


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_leaving_a_subscription_makes_room_for_another(mode):
    async with Client(make(limits=Limits(max_subscriptions=1)), mode=mode) as client:
        for uri in ("item://a", "item://b"):
            async with client.subscribe(uri):
                with pytest.raises(MCPError, match="max_subscriptions"):
                    await client.subscribe("item://c").__aenter__()


async def test_a_server_without_subscriptions_holds_nothing_open():
    async with serving(make(subscriptions=False).asgi()) as address:
        async with Peer("http", address) as peer:
            capabilities = (await peer.request("server/discover"))["result"]["capabilities"]
            assert capabilities["resources"] == {"listChanged": False, "subscribe": False}
            assert (await peer.subscribe("item://a"))["params"]["notifications"] == {}
            assert "result" in await peer.reply(peer.listen)
            assert await peer.ended()
        async with Peer("http-session", address) as peer:
            assert (await peer.open_stream()).status_code == 405
            assert (await peer.subscribe("item://a"))["error"]["code"] == -32601


@each_way
async def test_a_plain_web_route_pushes(way):
    server = make()

    def webhook(request):
        server.notify_updated("item://a")
        return Response()

    app = Starlette(routes=[Route("/hook", webhook, methods=["POST"])])
    server.mount(app)
    async with serving(app) as address, Peer(way, address) as peer, http() as web:
        await peer.subscribe("item://a")
        await web.post(f"http://{address}/hook")
        await peer.updated("item://a")
