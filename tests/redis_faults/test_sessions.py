"""What becomes of sessions when Redis loses their records, or a process misses the news."""

import asyncio
import contextlib

import pytest

from tests.deployment.peers import Peer, text
from tests.redis_faults.support import Switch, eventually, exported, logged, workers
from tests.support import until

pytestmark = pytest.mark.anyio


def restart(cluster):
    with cluster.outage("killed"):
        pass


def flush(cluster):
    cluster.db.flushall()


def cut(cluster):
    cluster.db.client_kill_filter(_type="pubsub")


@pytest.mark.parametrize("loss", [restart, flush])
async def test_a_session_with_an_open_stream_gets_no_404_at_any_process(cluster, loss):
    async with workers(cluster.url, 3) as running, contextlib.AsyncExitStack() as stack:
        holder, visited, _ = running
        peers = [
            await stack.enter_async_context(Peer("http-session", visited.address)) for _ in "abc"
        ]
        idle = await stack.enter_async_context(Peer("http-session", holder.address))
        for peer, asked in zip(peers, running, strict=True):
            peer.address = holder.address
            await peer.subscribe("item://a")
            peer.address = asked.address
        loss(cluster)
        *replies, gone = await asyncio.gather(*(each.request("ping") for each in (*peers, idle)))
        assert [each.get("result") for each in replies] == [{}] * 3
        assert gone["status"] == 404
        for peer in peers:
            key = f"mcpwire:v1:shop:session:{peer.headers['Mcp-Session-Id']}"
            assert cluster.db.hexists(key, "topic:item://a")


async def test_a_process_that_is_still_subscribing_waits_for_a_write_back(cluster):
    async with (
        Switch(cluster.port) as switch,
        workers(switch.url) as (holder, asked),
        Peer("http-session", holder.address) as peer,
    ):
        await peer.open_stream()
        switch.hold_at = b"SUBSCRIBE"
        cluster.db.delete(f"mcpwire:v1:shop:session:{peer.headers['Mcp-Session-Id']}")
        cut(cluster)
        await until(lambda: switch.held >= 2)
        peer.address = asked.address
        ping = await peer.send("ping")
        await asyncio.sleep(0.3)
        switch.hold_at = None
        assert (await peer.reply(ping)).get("result") == {}


async def test_an_evicted_record_of_a_session_with_a_stream_is_written_back(cluster):
    async with workers(cluster.url) as (a, b), Peer("http-session", a.address) as peer:
        await peer.open_stream()
        cluster.db.delete(f"mcpwire:v1:shop:session:{peer.headers['Mcp-Session-Id']}")
        for worker in (a, b):
            peer.address = worker.address
            assert "result" in await peer.request("ping")


@pytest.mark.parametrize("fault", [cut, restart])
@pytest.mark.parametrize("where", [0, 1], ids=["same process", "another"])
async def test_a_finished_call_can_be_resumed_after_a_fault(cluster, caplog, fault, where):
    async with workers(cluster.url) as running, Peer("http-session", running[0].address) as peer:
        call = await exported(peer)
        await until(lambda: not running[0].server.stats()["calls_in_flight"])
        fault(cluster)
        await until(lambda: logged(caplog).count("Redis is back") >= 2)
        peer.address = running[where].address
        assert (await peer.open_stream(peer.last_event_id)).status_code == 200
        assert text(await peer.reply(call)) == "x"


async def test_a_session_that_was_deleted_while_its_process_was_cut_off_stays_deleted(cluster):
    async with (
        Switch(cluster.port) as switch,
        workers(switch.url, 1) as [holder],
        workers(cluster.url, 1) as [other],
        Peer("http-session", holder.address) as peer,
    ):
        await peer.open_stream()
        switch.silent.add(cluster.port)
        peer.address = other.address
        assert (await peer.http.delete(peer.url, headers=peer.headers)).status_code == 200
        await until(lambda: holder.server.stats()["redis"] == "down")
        switch.silent.clear()
        assert await peer.ended()
        assert not cluster.db.keys("*:session:*")


async def test_a_post_for_a_process_that_is_subscribing_again_is_not_told_that_it_is_gone(cluster):
    async with workers(cluster.url) as (a, b), Peer("sse", a.address) as peer:
        peer.address = b.address
        for _ in range(3):
            cut(cluster)

            async def is_served():
                reply = await peer.call("measure")
                assert reply.get("status") != 404
                return "result" in reply

            await eventually(is_served)
