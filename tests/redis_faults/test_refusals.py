"""Redis is there, and says no."""

import asyncio
import contextlib
import socket
import time
from pathlib import Path

import pytest
import redis

from mcpwire import Client, MCPError
from tests.deployment.peers import Peer, text
from tests.redis_faults.support import (
    Sale,
    Switch,
    eventually,
    initialize,
    is_let_through,
    logged,
    share_everything,
    workers,
)
from tests.support import PATIENCE, free_port, launched, need, until

pytestmark = pytest.mark.anyio


def cut_connections(db):
    for kind in ("normal", "pubsub"):
        db.client_kill_filter(_type=kind, skipme=True)


@contextlib.contextmanager
def setting(db, name, value):
    before = db.config_get(name)[name]
    db.config_set(name, value)
    yield
    db.config_set(name, before)


def full(db):
    return setting(db, "maxmemory", 1)


def short_of_replicas(db):
    return setting(db, "min-replicas-to-write", 1)


@contextlib.contextmanager
def read_only(db):
    db.replicaof("127.0.0.1", free_port())
    yield
    db.replicaof("NO", "ONE")


@contextlib.contextmanager
def unable_to_save(db):
    Path(db.config_get("dir")["dir"], "dump.rdb").mkdir()
    with setting(db, "save", "3600 1"):
        db.bgsave()
        while db.info("persistence")["rdb_last_bgsave_status"] == "ok":
            time.sleep(0.01)
        yield


@contextlib.contextmanager
def busy(db):
    db.config_set("lua-time-limit", 10)
    with socket.create_connection(("127.0.0.1", db.get_connection_kwargs()["port"])) as other:
        other.sendall(b'EVAL "while true do end" 0\r\n')
        with pytest.raises(redis.ResponseError, match="BUSY"):
            while db.ping():
                pass
        try:
            yield
        finally:
            db.script_kill()


@contextlib.contextmanager
def wrong_password(db):
    with setting(db, "requirepass", "changed"):
        cut_connections(db)
        yield


@contextlib.contextmanager
def no_scripts(db):
    db.execute_command("ACL SETUSER default -@scripting")
    yield
    db.execute_command("ACL SETUSER default +@all")


@contextlib.contextmanager
def no_more_clients(db):
    with setting(db, "maxclients", 1):
        cut_connections(db)
        yield


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (full, "OOM command not allowed"),
        (read_only, "READONLY"),
        (short_of_replicas, "NOREPLICAS"),
        (unable_to_save, "MISCONF"),
        (busy, "BUSY"),
        (wrong_password, "Authentication required"),
        (no_scripts, "NOPERM"),
        (no_more_clients, "max number of clients"),
    ],
)
async def test_a_fault_is_logged_once_with_its_cause_and_then_passes(cluster, caplog, fault, cause):
    async with workers(cluster.url, 1) as [worker], Peer("ws", worker.address) as peer:
        with fault(cluster.db):
            for number in range(5):
                answer = await initialize(worker)
                assert (answer.status_code, "Redis" in answer.text) == (503, True)
                with pytest.raises(ConnectionError, match="Redis has not taken the event"):
                    await worker.server.emit(Sale(number=number))
                assert text(await peer.call("measure")) == "0"
            # Each process counts its own.
            assert [await is_let_through(worker, "ada") for _ in "12"] == [True, False]
            await until(lambda: cause in caplog.text)
        assert sum(cause in line for line in logged(caplog)) == 1

        async def is_back():
            await initialize(worker)
            return "Redis is back" in logged(caplog)

        await eventually(is_back)
        async with workers(cluster.url, 1) as [other]:
            await share_everything(worker, other)


@pytest.mark.parametrize("fault", [full, read_only, unable_to_save])
async def test_messages_cross_a_redis_that_takes_no_writes_even_to_a_new_process(cluster, fault):
    with fault(cluster.db):
        async with workers(cluster.url) as (a, b), Peer("sse", b.address) as peer:
            await peer.subscribe("item://a")
            a.server.notify_updated("item://a")
            await peer.updated("item://a")
            a.server.broadcast("notifications/bulk", {"data": "x" * 2**20})
            await peer.heard("notifications/bulk")
            peer.address = a.address
            assert text(await peer.call("measure", note="four")) == "4"
            assert (a.server.stats()["redis"], peer.updates) == ("up", [])


async def test_an_acl_that_forbids_the_channels_is_named_and_spares_sessions(cluster, caplog):
    cluster.db.execute_command("ACL SETUSER default resetchannels")
    async with workers(cluster.url, 1) as [worker], Peer("http-session", worker.address) as peer:
        assert text(await peer.call("measure")) == "0"
        assert worker.server.stats()["redis"] == "down"
        cluster.db.execute_command("ACL SETUSER default allchannels")
        await until(lambda: worker.server.stats()["redis"] == "up")
    refusal, back = logged(caplog)
    assert ("NOPERM" in refusal, back) == (True, "Redis is back")


async def test_a_full_redis_serves_its_sessions_and_takes_a_revocation(cluster):
    async with workers(cluster.url) as (a, b), Peer("http-session", a.address) as peer:
        with full(cluster.db):
            peer.address = b.address
            assert (await peer.open_stream()).status_code == 200
            assert text(await peer.call("measure")) == "0"
            assert (await peer.subscribe("item://a"))["status"] == 503
            await a.server.revoke("ada")
            assert cluster.db.zrange("mcpwire:v1:shop:revoked", 0, -1) == ["ada"]
            assert (await peer.http.delete(peer.url, headers=peer.headers)).status_code == 200


async def test_flushed_scripts_and_closed_connections_cost_no_request(cluster, caplog):
    async with workers(cluster.url) as (a, b):
        await share_everything(a, b)
        cluster.db.script_flush()
        for number in range(2):
            answers = await asyncio.gather(*(initialize(a) for _ in range(5)))
            assert {each.status_code for each in answers} == {200}
            await a.server.emit(Sale(number=number))
            await asyncio.to_thread(a.server.emit_sync, Sale(number=number))
            assert number or logged(caplog) == []
            cluster.db.client_kill_filter(_type="normal", skipme=True)
            await asyncio.sleep(0)
        await share_everything(a, b)


async def test_a_task_is_not_looked_for_before_it_is_stored(cluster):
    """The script that stores it must be sent again, and a later read would overtake it."""
    async with (
        Switch(cluster.port) as switch,
        workers(switch.url, 1) as [worker],
        Client(f"http://{worker.address}/mcp") as client,
    ):
        await (earlier := await client.start_tool("job")).result()
        cluster.db.script_flush()
        switch.hold_at = (unknown := earlier.id[::-1]).encode()
        blocker = asyncio.create_task(client.task(unknown).result())
        await until(lambda: switch.held)
        call = asyncio.create_task(client.call_tool("job"))
        await until(lambda: worker.server.stats()["calls_in_flight"] == 2)
        cluster.db.publish("mcpwire:v1:shop:db0:all", '{"op":"lost","from":"another"}')
        await asyncio.sleep(0.1)
        switch.hold_at = None
        with pytest.raises(MCPError, match="not found"):
            await blocker
        assert (await asyncio.wait_for(call, PATIENCE)).content[0].text == "done"


async def test_a_redis_that_is_loading_is_named_and_waited_for(cluster, caplog):
    db = cluster.db
    async with workers(cluster.url) as (a, b), Peer("http-session", a.address) as peer:
        db.mset({f"filler:{number}": "x" * 100 + str(number) for number in range(2000)})
        db.config_set("rdbcompression", "no")
        db.save()
        folder = db.config_get("dir")["dir"]
        cluster.kill_redis()
        slowly = ["--key-load-delay", "500", "--loading-process-events-interval-bytes", "1024"]
        command = [need("redis-server"), "--bind", "127.0.0.1", "--port", "{port}", *slowly]
        cluster.enter_context(launched(*command, "--save", "", port=cluster.port, cwd=folder))
        assert (await peer.request("ping"))["status"] == 503
        await share_everything(a, b)
        assert "result" in await peer.request("ping")
    assert 1 <= sum("LOADING" in line for line in logged(caplog)) <= 2


@pytest.mark.parametrize("slots", [16384, 1], ids=["one shard", "several"])
async def test_a_cluster_works_with_one_shard_and_otherwise_says_why(tmp_path, caplog, slots):
    def node(name):
        options = ["--cluster-enabled", "yes", "--cluster-config-file", name, "--save", ""]
        command = [need("redis-server"), "--bind", "127.0.0.1", "--port", "{port}", *options]
        bus = free_port()
        port = stack.enter_context(launched(*command, "--cluster-port", bus, cwd=tmp_path)).port
        return stack.enter_context(redis.Redis(port=port)), port, bus

    with contextlib.ExitStack() as stack:
        db, port, bus = node("first.conf")
        db.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, slots - 1)
        if slots == 1:
            other, *_ = node("second.conf")
            other.execute_command("CLUSTER", "ADDSLOTSRANGE", 1, 16383)
            other.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)
        await until(lambda: b"cluster_state:ok" in db.execute_command("CLUSTER", "INFO"))
        async with workers(f"redis://127.0.0.1:{port}", 1 if slots == 1 else 2) as running:
            if slots == 1:
                assert {(await initialize(running[0])).status_code for _ in range(3)} == {503}
                [line] = logged(caplog)
                assert "Redis Cluster is supported only if one node has all the slots" in line
            else:
                await share_everything(*running)
                assert logged(caplog) == []


async def test_sessions_end_and_are_restored_with_no_access_to_the_ended_set(cluster):
    keys = (f"~mcpwire:v1:shop:{each}" for each in ("session:*", "secret", "revoked", "{tasks}:*"))
    cluster.db.execute_command("ACL SETUSER app on >pw +@all allchannels", *keys)
    url = cluster.url.replace("//", "//app:pw@")
    async with workers(url) as (a, b), Peer("http-session", a.address) as peer:
        await peer.subscribe("item://a")
        cluster.db.flushall()
        assert "result" in await peer.request("ping")
        assert (await peer.http.delete(peer.url, headers=peer.headers)).status_code == 200
        peer.address = b.address
        assert (await peer.request("ping"))["status"] == 404


async def test_eval_is_enough_where_evalsha_is_forbidden(cluster, caplog):
    cluster.db.execute_command("ACL SETUSER default -evalsha")
    async with workers(cluster.url) as (a, b):
        assert {(await initialize(a)).status_code for _ in range(3)} == {200}
        await share_everything(a, b)
    assert logged(caplog) == []


async def test_the_shared_key_is_kept_in_use_so_that_it_is_not_evicted(cluster):
    key = "mcpwire:v1:shop:secret"
    async with workers(cluster.url, 1):
        with redis.Redis(port=cluster.port) as db:
            db.restore(key, 0, db.dump(key), replace=True, idletime=1000)
            await until(lambda: db.object("idletime", key) < 1000)


async def test_one_broken_connection_does_not_stay_in_the_log_as_an_outage(cluster, caplog):
    async with Switch(cluster.port) as switch, workers(switch.url, 1) as [worker]:
        switch.cut_at = b"events:sale"
        with pytest.raises(ConnectionError):
            await worker.server.emit(Sale(number=1))
        await until(lambda: logged(caplog)[1:] == ["Redis is back"])
