"""Notices of changed resources and lists."""

import pytest

from tests.behaviour.wire import PREFIX, UPDATED, unique

pytestmark = pytest.mark.anyio


async def test_an_update_from_a_handler_a_task_or_a_thread_reaches_a_subscriber(wire):
    uri = f"item://{unique()}"
    async with wire.following(uri) as subscription:
        for via in ("handler", "task", "thread"):
            await wire.call("touch", uri=uri, via=via)
            params = (await wire.next(UPDATED))["params"]
            assert params["uri"] == uri
            assert params.get("_meta", {}).get(PREFIX + "subscriptionId") == subscription


async def test_only_what_is_followed_now_is_announced(wire):
    dropped, never, kept = (f"item://{unique()}" for _ in range(3))
    async with wire.following(dropped):
        pass
    async with wire.following(kept):
        for uri in (dropped, never, kept):
            await wire.call("touch", uri=uri)
        assert (await wire.next(UPDATED))["params"]["uri"] == kept


async def test_adding_and_removing_announce_the_list(wire):
    for kind in ("tools", "prompts", "resources"):
        async with wire.following(lists=[kind]):
            for add in (True, False):
                await wire.call("change", kind=kind, add=add)
                await wire.next(f"notifications/{kind}/list_changed")
                names = [each["name"] for each in (await wire.result(f"{kind}/list"))[kind]]
                assert ("extra" in names) == add


async def test_a_listen_hears_of_no_list_that_it_did_not_ask_for(wire):
    async with wire.following(uri := f"item://{unique()}"):
        for add in (True, False):
            await wire.call("change", kind="tools", add=add)
            if not wire.stateless:
                await wire.next("notifications/tools/list_changed")
        await wire.call("touch", uri=uri)
        await wire.next(UPDATED)
