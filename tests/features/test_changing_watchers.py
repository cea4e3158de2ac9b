"""Watchers that are added and removed while their URIs have subscribers."""

import asyncio

import pytest

from mcpwire import Client, Server
from tests.features.common import both_eras
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio


def watcher(label, log):
    async def changes(name: str = "fixed"):
        log.append(f"{label} {name} began")
        try:
            yield
            await asyncio.Event().wait()
        finally:
            log.append(f"{label} {name} ended")

    return changes


@both_eras
@pytest.mark.parametrize("from_thread", [False, True])
async def test_a_watcher_starts_for_a_subscriber_that_is_there_and_can_be_removed(
    mode, from_thread
):
    server, log = Server("feed"), []

    async def do(action, *arguments):
        return await asyncio.to_thread(action, *arguments) if from_thread else action(*arguments)

    async with Client(server, mode=mode) as client, asyncio.timeout(PATIENCE):
        async with client.subscribe("item://a") as updates:
            for label in ("first", "second"):
                await do(server.watch("item://{name}"), watcher(label, log))
                assert await anext(updates) == "item://a"
                await do(server.remove_watcher, "item://{name}")
                await until(lambda: log[-1].endswith("ended"))
            server.notify_updated("item://a")
            assert await anext(updates) == "item://a"
        async with client.subscribe("item://b"):
            await client.list_tools()
    assert log == ["first a began", "first a ended", "second a began", "second a ended"]


async def test_a_uri_moves_between_its_own_watcher_and_a_template_and_others_go_on():
    server, log = Server("feed"), []
    server.watch("item://{name}")(watcher("any", log))
    async with Client(server) as client, client.subscribe("item://a"), client.subscribe("item://b"):
        await until(lambda: len(log) == 2)
        # A later template does not win over an earlier one, so nothing restarts.
        server.watch("item://{+name}")(watcher("later", log))
        server.watch("item://a")(watcher("own", log))
        await until(lambda: len(log) == 4)
        server.remove_watcher("item://a")
        await until(lambda: len(log) == 6)
        assert log[2:] == ["any a ended", "own fixed began", "own fixed ended", "any a began"]


async def test_a_watcher_that_is_removed_and_added_at_once_starts_anew():
    server, log = Server("feed"), []
    changes = server.watch("item://a")(watcher("own", log))
    async with Client(server) as client, client.subscribe("item://a"):
        await until(lambda: log)
        server.remove_watcher("item://a")
        server.watch("item://a")(changes)
        await until(lambda: len(log) == 3)
        assert log == ["own fixed began", "own fixed ended", "own fixed began"]


def test_removing_a_watcher_that_is_not_there_names_it():
    with pytest.raises(KeyError, match="item://a"):
        Server("feed").remove_watcher("item://a")
