"""`server.stats()`, of a server in this process, under each fault that a number is about."""

import asyncio
import contextlib
import json
import os
import sys
import threading
import time

import pytest
import websockets

from mcpwire import Client, Limits, MCPError, RateLimit, Server, lowlevel
from tests.deployment.peers import WAYS, Peer, bearer, client, http, request, stalled, stateless
from tests.events.app import Names
from tests.events.support import NAME, order, refusal
from tests.monitoring.app import make
from tests.support import PATIENCE, ROOT, serving, until

pytestmark = pytest.mark.anyio
each_way = pytest.mark.parametrize("way", WAYS)

TRANSPORT = {"http": "streamable_http", "ws": "websocket", "sse": "sse"}
NOTHING = {
    "process": os.getpid(),
    "connections": {"stdio": 0, "streamable_http": 0, "sse": 0, "websocket": 0},
    "sessions": 0,
    "subscribers": 0,
    "subscriptions": 0,
    "calls_in_flight": 0,
    "queued_bytes": 0,
    "lag_seconds": 0,
    "drops": {},
    "refusals": {},
    "webhook_failures": 0,
    "tasks": {"queued": 0, "running": 0},
    "redis": None,
}


async def shows(server, **wanted):
    with contextlib.suppress(TimeoutError):
        await until(lambda: wanted.items() <= server.stats().items())
    assert {key: server.stats()[key] for key in wanted} == wanted


@pytest.mark.parametrize("kind", [Server, lowlevel.Server])
def test_a_server_that_is_not_running_has_zeros_and_needs_no_redis(kind):
    assert json.loads(json.dumps(kind("idle", redis="redis://127.0.0.1:1").stats())) == NOTHING


@each_way
async def test_connections_sessions_subscribers_and_calls_rise_and_fall(way):
    server = make()
    async with serving(server.asgi()) as address:
        async with Peer(way, address) as peer:
            await peer.subscribe("item://a", "item://b")
            connections = NOTHING["connections"] | {TRANSPORT[way.partition("-")[0]]: 1}
            own = {"connections": connections, "sessions": int(not peer.stateless)}
            await shows(server, **NOTHING | own | {"subscribers": 1, "subscriptions": 2})
            await peer.start("work")
            await peer.heard("notifications/working")
            assert server.stats()["calls_in_flight"] == 1
            assert sum(server.stats()["connections"].values()) == 1 + way.startswith("http")
            if way == "http-session":
                await peer.http.delete(peer.url, headers=peer.headers)
        await shows(server, **NOTHING)


async def test_following_only_the_lists_makes_no_subscriber():
    server = make()
    async with (
        serving(server.asgi()) as address,
        Peer("ws-session", address),
        Peer("http", address) as peer,
    ):
        await peer.send("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        await peer.heard("notifications/subscriptions/acknowledged")
        await shows(server, sessions=1, subscribers=0, subscriptions=0, calls_in_flight=0)


async def test_stdio_is_one_connection():
    command = [sys.executable, "-m", "tests.monitoring.app"]
    async with Client(command, cwd=ROOT, mode="legacy") as launched:
        numbers = (await launched.call_tool("numbers")).structured_content
    assert numbers["connections"] == NOTHING["connections"] | {"stdio": 1}
    assert (numbers["sessions"], numbers["calls_in_flight"]) == (1, 1)


async def test_an_included_server_reports_those_that_serve_it():
    inner, first, second = make(), Server("first"), Server("second")
    first.include(inner)
    second.include(inner)
    async with (
        Client(first) as one,
        Client(second) as other,
        one.subscribe("item://a"),
        other.subscribe("item://a"),
    ):
        assert [each.stats()["subscribers"] for each in (inner, first, second)] == [2, 1, 1]


async def test_another_thread_reads_while_clients_come_and_go():
    server, done = make(), threading.Event()

    def read():
        most = 0
        while not done.is_set():
            most = max(most, server.stats()["subscribers"])
        return most

    async def visit(number):
        async with (
            Client(server) as visitor,
            visitor.subscribe(f"item://{number}"),
            visitor.events(NAME),
        ):
            await visitor.list_tools()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    reader = asyncio.create_task(asyncio.to_thread(read))
    try:
        async with server.running():
            for _ in range(3):
                await asyncio.gather(*map(visit, range(30)))
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert 0 < await reader <= 60


@each_way
async def test_a_stalled_subscriber_shows_as_lag_and_bytes_and_then_as_a_drop(way):
    server, uri = make(limits=Limits(send_timeout=0.6)), "item://" + "x" * 8000
    async with serving(server.asgi()) as address, stalled(way, address, uri):
        async with asyncio.timeout(PATIENCE):
            while (numbers := server.stats())["lag_seconds"] < 0.1:
                server.notify_updated(uri)
                await asyncio.sleep(0)
        assert numbers["queued_bytes"] > len(uri)
        await shows(server, drops={"stalled_reader": 1}, lag_seconds=0, queued_bytes=0)


async def test_a_reader_that_recovers_has_no_lag_and_is_no_drop():
    server, loop = make(limits=Limits(keepalive_interval=0.15)), asyncio.get_running_loop()
    async with serving(server.asgi()) as address:
        async with stalled("sse", address, "item://a") as raw, asyncio.timeout(PATIENCE):
            for _ in range(12):
                server.broadcast("notifications/bulk", {"data": "x" * 2**20})
            await until(lambda: server.stats()["lag_seconds"] > 0.2)
            tail = b""
            while b"keep-alive" not in tail:
                tail = tail[-16:] + await loop.sock_recv(raw, 2**20)
            await shows(server, lag_seconds=0, queued_bytes=0, subscribers=1)
        await shows(server, **NOTHING)


async def test_a_broadcast_that_finds_no_room_is_a_drop_for_that_client_only():
    server = make(limits=Limits(max_queued_bytes=1000))
    async with serving(server.asgi()) as address, Peer("http-session", address) as absent:
        for _ in range(3):
            server.broadcast("notifications/bulk", {"data": "x" * 1000})
        await shows(server, drops={"outgoing_notification": 2}, lag_seconds=0)
        assert server.stats()["queued_bytes"] > 1000
        await absent.open_stream()
        await absent.heard("notifications/bulk")
        await shows(server, queued_bytes=0)


async def test_a_stalled_event_stream_lags_and_its_gap_is_a_drop():
    server = make(limits=Limits(max_logged_events=5))
    async with (
        serving(server.asgi()) as address,
        websockets.connect(
            f"ws://{address}/mcp", proxy=None, max_queue=1, compression=None
        ) as socket,
        asyncio.timeout(PATIENCE),
    ):
        await socket.send(json.dumps(stateless("events/stream", {"name": NAME})["json"]))
        await socket.recv()
        await shows(server, subscribers=1, subscriptions=1, calls_in_flight=0, lag_seconds=0)
        for number in range(150):
            await server.emit(order(number, note="x" * 200_000))
            await asyncio.sleep(0.001)
        await until(lambda: server.stats()["lag_seconds"] > 0.1)
        gaps, number = 0, None
        while number != 149:
            params = json.loads(await socket.recv())["params"]
            gaps += params.get("truncated", False)
            number = params.get("data", {}).get("number")
        assert gaps
        await shows(server, lag_seconds=0, drops={"event_gap": gaps})


@contextlib.asynccontextmanager
async def hooked(receiver, storage=(), **limits):
    server = make(token_verifier=Names(), limits=Limits(**limits), **dict(storage))
    async with (
        serving(server.asgi()) as address,
        client("http", address, headers=bearer("ada")) as ada,
    ):
        await ada.request("events/subscribe", receiver.params())
        await shows(server, subscribers=1, subscriptions=1)
        yield server, ada


async def test_a_failing_webhook_counts_each_attempt_and_lags_until_it_is_back(receiver, storage):
    async with hooked(receiver, storage, webhook_retry_delay=0.001) as (server, ada):
        receiver.answer = lambda post: 500
        await server.emit(order(1))
        await shows(server, webhook_failures=5)
        assert server.stats()["lag_seconds"] > 0.1
        receiver.answer = lambda post: 200
        await ada.request("events/subscribe", receiver.params())
        await receiver.has([1])
        await shows(server, webhook_failures=5, lag_seconds=0, drops={})


async def test_an_event_that_a_working_endpoint_keeps_failing_is_a_drop(receiver):
    receiver.answer = lambda post: 500 if post.body.get("data", {}).get("number") == 1 else 200
    async with hooked(receiver, webhook_retry_delay=0.001) as (server, _):
        for number in (1, 2):
            await server.emit(order(number))
        await shows(server, drops={"webhook_message": 1}, lag_seconds=0)


async def test_lag_is_the_wait_of_the_next_event_not_the_time_spent_behind(receiver):
    old, new, reached = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def answer(post):
        if is_new := post.body["data"]["customer"] == "new":
            reached.set()
        await (new if is_new else old).wait()
        return 200

    receiver.answer = answer
    async with hooked(receiver) as (server, _):
        # Each batch is more than a webhook has under way at once.
        for number in range(8):
            await server.emit(order(number, "old", note="x" * 200_000))
        await until(lambda: server.stats()["lag_seconds"] > 0.6)
        began = time.monotonic()
        for number in range(8, 16):
            await server.emit(order(number, "new", note="x" * 200_000))
        old.set()
        await receiver.has(range(8))
        await reached.wait()
        await until(lambda: 0 < server.stats()["lag_seconds"] <= time.monotonic() - began)
        new.set()
        await shows(server, lag_seconds=0)


async def test_a_refused_webhook_and_event_stream_name_their_own_limits(receiver):
    async with hooked(receiver, max_webhooks=1, max_subscriptions=1) as (server, ada):
        await refusal(ada.request("events/subscribe", receiver.params("/second")))
        async with Client(server) as other, other.events(NAME):
            await refusal(other.request("events/stream", {"name": NAME}))
        assert server.stats()["refusals"] == {"max_webhooks": 1, "max_subscriptions": 1}


@each_way
async def test_each_refusal_is_counted_once_under_its_limit(way):
    limits = Limits(max_subscriptions=1, max_depth=8, max_message_bytes=2000)
    server = make(limits=limits, middleware=[RateLimit("1/hour", methods=["resources/read"])])
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        for _ in range(3):
            await peer.request("resources/read", {"uri": "item://a"})
        await peer.subscribe("item://a", "item://b")
        await peer.call("place", first=[[[[[[[[1]]]]]]]])
        await peer.call("place", first="x" * 2000)
        assert (await peer.call("relay"))["error"]["code"] == -31001
    wanted = {"rate": 2, "max_subscriptions": 1, "max_depth": 1, "max_message_bytes": 1}
    assert server.stats()["refusals"] == wanted


@pytest.mark.parametrize("way", ["http-session", "ws-session", "sse"])
async def test_at_max_in_flight_a_request_is_a_refusal_and_a_notification_a_drop(way):
    server = make(limits=Limits(max_in_flight=1))
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        working = await peer.start("work")
        await peer.heard("notifications/working")
        await peer.post({"method": "notifications/roots/list_changed"})
        await peer.call("work")
        await shows(server, refusals={"max_in_flight": 1}, drops={"incoming_notification": 1})
        await peer.post({"method": "notifications/cancelled", "params": {"requestId": working}})


async def test_refusals_at_the_door_and_sessions_ended_for_room():
    server = make(limits=Limits(max_connections=2, max_sessions=1))
    async with (
        serving(server.asgi()) as address,
        Peer("http-session", address),
        Peer("http-session", address) as second,
        http() as plain,
    ):
        await second.open_stream()
        assert (await plain.post(second.url, json=request("initialize"))).status_code == 503
        async with Peer("ws", address):
            assert (await plain.post(second.url, json=request("ping"))).status_code == 503
    assert server.stats()["refusals"] == {"max_sessions": 1, "max_connections": 1}
    assert server.stats()["drops"] == {"idle_session": 1}


async def test_the_task_queue_and_its_limits(storage):
    limits = Limits(max_running_tasks=1, max_queued_tasks=2, task_lease=3, shutdown_grace=0.1)
    server = make(limits=limits, **storage)
    async with Client(server) as caller:
        tasks = [await caller.start_tool("job") for _ in range(3)]
        await refusal(caller.start_tool("job"))
        wanted = {"tasks": {"queued": 2, "running": 1}, "refusals": {"max_queued_tasks": 1}}
        await shows(server, calls_in_flight=0, **wanted)
        for task in tasks:
            await task.cancel()
        await shows(server, tasks={"queued": 0, "running": 0})


async def test_a_task_that_fails_at_a_limit_is_a_refusal():
    limits = Limits(max_running_tasks=1, max_task_result_bytes=1000, task_ttl=0.5, task_lease=1)
    server = make(limits=limits)
    async with Client(server) as caller:
        with pytest.raises(MCPError):
            await (await caller.start_tool("job", {"size": 2000})).result()
        running, _ = [await caller.start_tool("job") for _ in range(2)]
        await shows(server, refusals={"max_task_result_bytes": 1, "task_ttl": 1})
        await running.cancel()
