"""SIGHUP under `--workers`, when the release or a call does not play along."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from tests.deployment.peers import WAYS, Peer, client, text
from tests.deploys.site import COMMANDS, exits, health_is
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio
REPLACED = "Every worker has been replaced"


async def release_of(server):
    async with Peer("http", server.address) as peer:
        return text(await peer.call("note", key="")).split()[0]


async def test_code_that_fails_or_hangs_at_its_start_leaves_the_old_workers_serving(site):
    server = await site.start("workers")
    old = psutil.Process(server.process.pid).children()
    for code, words in (
        ("raise RuntimeError\n", "A new worker did not start; the old ones go on"),
        ("import time; print('stuck', flush=True); time.sleep(100)\n", "stuck"),
    ):
        site.release(before=code)
        server.process.send_signal(signal.SIGHUP)
        await until(lambda words=words: words in server.output)
        assert await release_of(server) == "old"
        assert all(each.is_running() for each in old)
    site.release()
    server.process.send_signal(signal.SIGHUP)
    await until(lambda: REPLACED in server.output)
    await until(lambda: len(psutil.Process(server.process.pid).children()) == len(old))
    assert await release_of(server) == "new"


async def test_a_long_call_ends_on_its_old_worker_while_its_client_goes_on_at_a_new_one(site):
    server = await site.start("workers", MCPWIRE_SHUTDOWN_GRACE="100")
    async with contextlib.AsyncExitStack() as stack:
        working = []

        async def heard(client, message):
            working.append(message)

        users = [client(way, server.address, message_handler=heard) for way in WAYS]
        for user in users:
            await stack.enter_async_context(user)
        holds = asyncio.gather(*(user.call_tool("hold") for user in users))
        await until(lambda: len(working) == len(users))
        site.release()
        server.process.send_signal(signal.SIGHUP)
        await until(lambda: REPLACED in server.output)
        for user in users:
            async with asyncio.timeout(PATIENCE):
                while "old" in (await user.call_tool("note", {"key": ""})).content[0].text:
                    await asyncio.sleep(0.02)
        # A stop waits for the workers that were replaced, too.
        server.process.terminate()
        await health_is(None, server)
        site.end_holds()
        assert [each.content[0].text for each in await holds] == ["held"] * len(users)
    await exits(server)


async def test_a_call_that_follows_another_on_a_replaced_worker_has_a_grace_period_too(site):
    server = await site.start("workers", MCPWIRE_SHUTDOWN_GRACE="3")
    async with Peer("http", server.address) as peer:
        first = await peer.start("note", key="first", seconds=2)
        await until((site.folder / "runs").exists)
        for worker in workers_of(server):
            worker.terminate()
        answer = text(await peer.reply(first))
        await peer.latest
        assert text(await peer.call("note", key="second", seconds=2)) == answer


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [each for each in children if "spawn_main" in " ".join(each.cmdline())]


def close_terminal(server):
    """A terminal that closes sends SIGHUP to every process of the job."""
    for each in (server.process, *workers_of(server)):
        each.send_signal(signal.SIGHUP)


async def test_closing_its_terminal_ends_it(site):
    close_terminal(server := await site.start("workers"))
    await exits(server)


async def test_under_nohup_closing_its_terminal_cuts_no_call(site, monkeypatch):
    monkeypatch.setitem(COMMANDS, "workers", ["nohup", *COMMANDS["workers"]])
    server = await site.start("workers", MCPWIRE_SHUTDOWN_GRACE="100")
    async with Peer("http", server.address) as peer:
        call = await peer.start("hold")
        await peer.heard("notifications/working")
        close_terminal(server)
        await until(lambda: REPLACED in server.output)
        site.end_holds()
        assert text(await peer.reply(call)) == "held"
