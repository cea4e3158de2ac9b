"""`server.revoke`, on two workers and a real Redis."""

import asyncio
import json
import time
import uuid
from pathlib import Path

import pytest

from mcpwire import Client, MCPError, Server
from mcpwire.auth import AccessToken
from tests.deployment.cluster import kill
from tests.deployment.peers import WAYS, bearer, client, http, stateless, text
from tests.deployment.test_jwt import issuer, sign  # noqa: F401
from tests.events.support import client_of, take
from tests.hosting.app import make
from tests.hosting.support import FORBIDDEN, call, peer_of, worker
from tests.support import PATIENCE, serving, until
from tests.tasks.support import reaches

pytestmark = pytest.mark.anyio

SAMPLE = json.loads((Path(__file__).parent / "samples/revoked-v1.json").read_text())


@pytest.fixture
def name():
    return uuid.uuid4().hex


async def status_of(address, token):
    sent = stateless("tools/list")
    async with http(headers=bearer(token)) as poster:
        return (await poster.post(f"http://{address}/mcp", **sent)).status_code


@pytest.mark.parametrize("way", WAYS)
async def test_calls_and_subscriptions_end_in_another_process_and_others_go_on(pair, way, name):
    there = pair.b.address
    async with peer_of(way, there, name) as revoked, peer_of(way, there, "bob") as other:
        for peer in (revoked, other):
            await peer.subscribe("order://ada/7")
        running = await revoked.start("work", label=name)
        await revoked.heard("notifications/working")

        await call(pair.a.address, "revoke", subject=name)
        await call(pair.a.address, "change", uri="order://ada/7")

        await other.updated("order://ada/7")
        error = (await revoked.reply(running))["error"]
        assert (error["code"], error["data"]) == (FORBIDDEN, {"reason": "revoked"})
        await revoked.ended()
        assert revoked.updates == []
        if revoked.stateless:
            assert (await revoked.reply(revoked.listen))["error"]["code"] == FORBIDDEN
        if way.startswith("ws"):
            assert revoked.socket.close_code == 1008
    await until(lambda: f"{name} ended" in pair.b.output)


async def test_a_session_is_void_also_where_no_process_holds_it(cluster):
    first = await worker(cluster)
    async with peer_of("http-session", first.address, "ada") as old:
        kill(first)
        await Server("shop", redis=cluster.url).revoke("ada")
        old.address = (await worker(cluster)).address
        assert (await old.request("ping"))["status"] == 404
        async with peer_of("http-session", old.address, "ada") as new:
            new.address = (await worker(cluster)).address
            assert "result" in await new.request("ping")


async def test_tokens_from_before_are_refused_and_later_ones_are_good(pair, name):
    old = f"{name}::{int(time.time())}"
    assert await status_of(pair.b.address, old) == 200
    await call(pair.a.address, "revoke", subject=name)
    new = f"{name}::{int(time.time())}"
    for each in (pair.a, pair.b):
        assert [await status_of(each.address, token) for token in (old, new)] == [401, 200]


@pytest.mark.parametrize("way", WAYS)
async def test_a_client_with_a_jwt_cannot_come_back(issuer, way):  # noqa: F811
    server, headers = make(issuer.verifier()), bearer(sign(iat=int(time.time())))
    async with (
        serving(server.asgi()) as address,
        client(way, address, headers=headers) as ada,
        ada.subscribe("order://ada") as updates,
    ):
        await server.revoke("ada")
        with pytest.raises(MCPError, match="revoked"):
            await asyncio.wait_for(anext(updates), PATIENCE)
        with pytest.raises(MCPError, match="revoked"):
            await ada.read_resource("order://ada")


@pytest.mark.parametrize("way", WAYS)
async def test_the_call_that_revokes_its_own_caller_is_answered(pair, way, name):
    async with peer_of(way, pair.a.address, name) as peer:
        await peer.subscribe("order://ada")
        assert text(await peer.call("revoke", subject=name)) == "revoked"
        await peer.ended()


@pytest.mark.parametrize("way", ["http", "ws"])
async def test_an_event_stream_is_terminated(pair, way, name):
    async with (
        peer_of(way, pair.b.address, name) as peer,
        client_of(pair.b, "bob") as bob,
        bob.events("order.changed") as inbox,
    ):
        stream = await peer.send("events/stream", {"name": "order.changed"})
        await peer.heard("notifications/events/active")
        await call(pair.a.address, "revoke", subject=name)
        await call(pair.a.address, "place", number=1)
        await take(inbox, 1)
        ending = await peer.heard("notifications/events/terminated")
        assert ending["params"]["error"]["code"] == -32024
        assert "result" in await peer.reply(stream)
        assert [each for each in peer.inbox if "events/event" in each.get("method", "")] == []


@pytest.mark.parametrize("while_down", [False, True])
async def test_a_webhook_is_terminated_and_can_be_made_again(cluster, receiver, while_down):
    first, second = await worker(cluster), await worker(cluster)
    for subject in ("ada", "bob"):
        async with client_of(second, subject) as each:
            await each.request("events/subscribe", receiver.params(f"/{subject}"))
    if while_down:
        for each in (first, second):
            each.process.terminate()
            await until(lambda: each.process.poll() is not None)  # noqa: B023
    await Server("shop", redis=cluster.url).revoke("ada")
    if while_down:
        second = await worker(cluster)
    await call(second.address, "place", number=1)
    await receiver.has([1], "/bob")
    await until(lambda: receiver.of_type("terminated"))
    [ending] = receiver.of_type("terminated")
    assert (ending.path, ending.verify()["error"]["code"]) == ("/ada", -32024)

    async with client_of(second, "ada") as ada:
        await ada.request("events/subscribe", receiver.params("/ada"))
    await call(second.address, "place", number=2)
    await receiver.has([2], "/ada")
    assert receiver.accepted("/ada") == [2]


async def test_running_and_queued_tasks_are_cancelled(cluster):
    runner = await worker(cluster, MCPWIRE_MAX_RUNNING_TASKS="1")
    web = await worker(cluster, MCPWIRE_RUN_TASKS="0")
    async with client_of(web, "ada") as ada, client_of(web, "bob") as bob:
        running = await ada.start_tool("work", {"label": "first"})
        await until(lambda: "first began" in runner.output)
        queued = await ada.start_tool("work", {"label": "second"})
        await bob.start_tool("work", {"label": "third"})

        await call(web.address, "revoke", subject="ada")

        await until(lambda: "third began" in runner.output)
        assert "first ended" in runner.output
        for task in (running, queued):
            assert "revoked" in (await reaches(task, "cancelled")).status_message
        assert "second began" not in runner.output


async def test_a_task_in_memory_is_cancelled_and_a_number_names_a_subject(capsys):
    server = make()
    async with server.running():
        async with Client(server, access_token=AccessToken(subject=7)) as seven:
            task = await seven.start_tool("work", {"label": "own"})
            await until(lambda: "own began" in capsys.readouterr().out)
            await server.revoke("7")
            assert (await task.status()).status == "cancelled"
        assert "own ended" in capsys.readouterr().out


@pytest.mark.parametrize("outage", ["frozen", "killed"])
async def test_a_revocation_while_redis_is_down_says_so_and_spreads_later(cluster, outage):
    server, other = make(redis=cluster.url), await worker(cluster)
    async with (
        serving(server.asgi()) as address,
        peer_of("ws", address, "ada") as near,
        peer_of("ws", other.address, "ada") as far,
    ):
        with cluster.outage(outage):
            with pytest.raises(ConnectionError, match="other processes"):
                await server.revoke("ada")
            await near.ended()
        await far.ended()
        assert far.socket.close_code == 1008


async def test_a_revocation_that_is_heard_late_spares_what_began_after_it(pair, name):
    long_ago = int(time.time()) - 100
    async with (
        peer_of("ws", pair.a.address, f"{name}::{long_ago - 1}") as old,
        peer_of("http-session", pair.a.address, f"{name}::{long_ago + 50}") as new,
    ):
        pair.db.publish(
            SAMPLE["channel"], json.dumps(SAMPLE["revoked"] | {"subjects": {name: long_ago}})
        )
        await old.ended()
        assert "result" in await new.request("ping")


async def test_a_caller_who_is_being_looked_up_is_revoked_too():
    asked, answered = asyncio.Event(), asyncio.Event()

    class Slow:
        async def verify_token(self, token):
            asked.set()
            await answered.wait()
            return AccessToken(subject="ada")

    server = make(Slow())
    async with serving(server.asgi()) as address:
        status = asyncio.create_task(status_of(address, "key"))
        await asked.wait()
        await server.revoke("ada")
        answered.set()
        assert await status == 401


async def test_replicas_with_no_redis_are_warned(caplog):
    await make(stateless_http=True).revoke("ada")
    assert "reaches only the process that calls it" in caplog.text


async def test_what_redis_has_lost_is_written_back(cluster):
    first, token = await worker(cluster), f"ada::{int(time.time())}"
    await call(first.address, "revoke", subject="ada")
    with cluster.outage("killed"):
        pass
    await until(lambda: cluster.db.exists(SAMPLE["key"]))
    assert await status_of((await worker(cluster)).address, token) == 401


async def test_version_1_records_and_messages_open(cluster):
    cluster.db.zadd(SAMPLE["key"], SAMPLE["members"])
    address = (await worker(cluster)).address
    assert await status_of(address, "ada") == 401
    async with peer_of("ws", address, "bob") as bob, peer_of("sse", address, "eve") as eve:
        await eve.subscribe("order://eve")
        for message in ("revoked", "updated", "notify_one"):
            cluster.db.publish(SAMPLE["channel"], json.dumps(SAMPLE[message]))
        await bob.ended()
        await eve.updated("order://eve/7")
        await eve.heard("notifications/note")


@pytest.mark.parametrize("subject", [None, "", ["ada"]])
async def test_a_missing_subject_is_an_error_and_not_everyone(subject):
    server = make()
    with pytest.raises(ValueError, match="subject"):
        await server.revoke(subject)
    with pytest.raises(ValueError, match="subject"):
        server.broadcast("notifications/note", subject=subject)


@pytest.mark.parametrize("way", ["http-session", "ws-session", "sse"])
async def test_a_broadcast_reaches_one_subject_in_every_process(pair, way, name):
    async with (
        peer_of(way, pair.a.address, name) as near,
        peer_of(way, pair.b.address, name) as far,
        peer_of(way, pair.b.address, "bob") as bob,
    ):
        for peer in (near, far, bob):
            await peer.subscribe("order://ada")
        await call(pair.a.address, "tell", subject=name, text="private")
        await call(pair.a.address, "tell", subject="bob", text="for bob")
        for peer, said in ((near, "private"), (far, "private"), (bob, "for bob")):
            assert (await peer.heard("notifications/note"))["params"] == {"text": said}
