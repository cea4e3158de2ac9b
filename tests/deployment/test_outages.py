"""Workers die, and Redis goes away."""

import asyncio
import contextlib
import itertools
import sys

import pytest

from mcpwire import MCPError, Server
from tests.deployment.cluster import kill
from tests.deployment.peers import WAYS, Peer, client, text
from tests.support import PATIENCE, launched, until

pytestmark = pytest.mark.anyio

ANSWER = {"action": "accept", "content": {"name": "Ada"}}


async def copy(reader, writer, before_writing=None):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(65536):
            if before_writing:
                await before_writing(data)
            writer.write(data)


async def test_a_session_and_its_subscriptions_outlive_every_process(cluster):
    first, second = cluster.worker(), cluster.worker()
    async with Peer("http-session", first.address) as peer:
        await peer.subscribe("item://a")
        kill(first)
        peer.address = second.address
        await peer.call("change", uri="item://a")
        await peer.open_stream(peer.last_event_id)
        await peer.updated("item://a")
        second.process.terminate()
        await peer.ended()
        peer.address = cluster.worker().address
        await peer.open_stream(peer.last_event_id)
        await peer.updated("item://a")
        await peer.call("change", uri="item://a")
        await peer.updated("item://a")


async def test_a_message_for_a_process_that_is_gone_gets_a_clear_error(cluster):
    dying, other = cluster.worker(), cluster.worker()
    async with Peer("http-session", dying.address) as peer, Peer("sse", dying.address) as sse:
        await peer.start("greet")
        question = await peer.heard("elicitation/create")
        peer.address = sse.address = other.address
        await peer.open_stream(peer.last_event_id)
        kill(dying)
        assert await peer.ended()
        answer = await peer.post({"id": question["id"], "result": {"action": "decline"}})
        assert (answer.status_code, "is gone" in answer.text) == (410, True)
        assert (await peer.open_stream(peer.last_event_id)).status_code == 410
        assert (await sse.call("pid"))["status"] == 404
        assert text(await peer.call("pid")) == str(other.process.pid)


@pytest.mark.parametrize("kind", ["killed", "frozen"])
async def test_an_outage_stops_only_what_needs_redis_and_loses_no_change(cluster, kind):
    a, b = cluster.worker(), cluster.worker()
    cron = Server("shop", redis=cluster.url)
    async with contextlib.AsyncExitStack() as stack:
        near = [await stack.enter_async_context(Peer(way, a.address)) for way in WAYS]
        far = [await stack.enter_async_context(Peer(way, b.address)) for way in WAYS]
        for peer in near + far:
            await peer.subscribe("item://a", "item://cron")
        modern, session, *_, sse = near
        asked = (await modern.call("greet"))["result"]
        with cluster.outage(kind):
            assert text(await modern.call("change", uri="item://a")) == "changed"
            for peer in near:
                await peer.updated("item://a")
            assert "result" in await sse.call("pid")
            cron.notify_updated("item://cron")
            with pytest.raises(TimeoutError, match="Redis has not taken the updates"):
                await cron.flush_async(0.1)
            sse.address, newcomer = b.address, Peer("http-session", a.address)
            refusals = await asyncio.gather(
                session.call("pid"), sse.call("pid"), newcomer.__aenter__(), return_exceptions=True
            )
            assert all("'status': 503" in str(each) and "Redis" in str(each) for each in refusals)
        await cron.flush_async(PATIENCE)
        for peer in far:
            await peer.updated("item://a")
        for peer in near + far:
            await peer.updated("item://cron")
        # A session with an open stream is written back to a Redis that has lost it.
        await until(lambda: cluster.db.keys(f"*{session.headers['Mcp-Session-Id']}"))
        session.address = modern.address = b.address
        assert "result" in await session.call("pid")
        answers = dict.fromkeys(asked["inputRequests"], ANSWER)
        retry = {"name": "greet", "inputResponses": answers, "requestState": asked["requestState"]}
        assert text(await modern.request("tools/call", retry)) == "Hello, Ada"
    assert "Traceback" not in a.output + b.output


async def test_a_subscription_made_while_a_session_is_read_back_is_kept(cluster):
    held, released, tasks = asyncio.Event(), asyncio.Event(), set()

    async def relay(reader, writer):
        async def hold_back_a_record(data):
            if b"\r\nowner\r\n" in data and not released.is_set():
                held.set()
                await released.wait()

        tasks.add(asyncio.current_task())
        back_reader, back_writer = await asyncio.open_connection("127.0.0.1", cluster.port)
        await asyncio.gather(
            copy(reader, back_writer), copy(back_reader, writer, hold_back_a_record)
        )

    async with await asyncio.start_server(relay, "127.0.0.1") as link:
        url = f"redis://127.0.0.1:{link.sockets[0].getsockname()[1]}"
        worker = await asyncio.to_thread(cluster.worker, MCPWIRE_REDIS=url)
        async with Peer("http-session", worker.address) as peer:
            released.set()
            await peer.subscribe("item://old")
            released.clear()
            cluster.db.client_kill_filter(_type="pubsub")
            await asyncio.wait_for(held.wait(), PATIENCE)
            await peer.updated("item://old")
            await peer.subscribe("item://new")
            released.set()
            await peer.updated("item://old")
            await peer.call("change", uri="item://new")
            await peer.updated("item://new")
        kill(worker)
        await asyncio.wait(tasks, timeout=PATIENCE)


async def test_a_server_starts_and_stops_while_redis_is_down(cluster):
    with cluster.outage("killed"):
        staying, leaving = cluster.worker(), cluster.worker()
        leaving.process.terminate()
        await until(lambda: leaving.process.poll() == 0)
        assert leaving.output.count("Updates were lost at exit") == 1
    await until(lambda: "Redis is back" in staying.output)
    async with Peer("http-session", staying.address) as peer:
        assert "result" in await peer.call("pid")


async def test_an_update_published_during_shutdown_goes_out(cluster):
    # The uvicorn command ends by a signal, which skips exit hooks.
    command = [sys.executable, "-m", "uvicorn", "--port", "{port}", "tests.deployment.app:mounted"]
    with launched(*command, MCPWIRE_REDIS=cluster.url) as leaving:
        async with Peer("ws", cluster.worker().address) as peer:
            await peer.subscribe("item://farewell")
            leaving.process.terminate()
            await peer.updated("item://farewell")


@contextlib.asynccontextmanager
async def balancer(workers):
    """Hands each connection to the next worker that is alive."""
    turns, tasks = itertools.cycle(workers), set()

    async def relay(reader, writer):
        tasks.add(asyncio.current_task())
        worker = next(each for each in turns if each.process.poll() is None)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            back_reader, back_writer = await asyncio.open_connection("127.0.0.1", worker.port)
            await asyncio.gather(copy(reader, back_writer), copy(back_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await asyncio.wait(tasks, timeout=PATIENCE)


async def test_killing_a_worker_and_restarting_redis_under_load_loses_no_last_change(cluster):
    doomed, survivor = cluster.worker(), cluster.worker()
    publisher = Server("shop", redis=cluster.url)
    # The test holds the resources' contents. A subscriber reads them only when it is notified.
    versions = {f"item://{number}": 0 for number in range(4)}
    seen = {}

    async def follow(address, way, uri):
        async with client(way, address) as mcp, mcp.subscribe(uri) as updates:
            seen[way, uri] = versions[uri]
            async for _ in updates:
                seen[way, uri] = versions[uri]

    async def call(address, way):
        async with client(way, address) as mcp:
            while True:
                with contextlib.suppress(MCPError, ConnectionError):
                    await mcp.call_tool("pid")
                await asyncio.sleep(0.02)

    async def churn():
        for uri in [*versions] * 10:
            versions[uri] += 1
            publisher.notify_updated(uri)
            await asyncio.sleep(0.005)

    def all_have_the_last_change():
        return all(version == versions[uri] for (_, uri), version in seen.items())

    async with balancer([doomed, survivor]) as address, asyncio.TaskGroup() as group:
        tasks = [group.create_task(follow(address, w, uri)) for w in WAYS for uri in versions]
        tasks += [group.create_task(call(address, way)) for way in WAYS]
        await until(lambda: len(seen) == len(WAYS) * len(versions))
        await churn()
        kill(doomed)
        await churn()
        # The last changes are made while Redis is down, so no later one can cover for a loss.
        with cluster.outage("killed"):
            await churn()
        await until(all_have_the_last_change)
        # And the subscriptions are alive again.
        await churn()
        await until(all_have_the_last_change)
        for task in tasks:
            task.cancel()
    assert "Traceback" not in survivor.output
