"""JSON-RPC, the two eras, concurrency, cancellation and batches."""

import asyncio
import json

import pytest

from tests.behaviour import schema
from tests.behaviour.wire import (
    BATCHING,
    CLIENT,
    PREFIX,
    REVISIONS,
    SESSION,
    STATELESS,
    hello,
    message,
    text_of,
    tool,
    unique,
)

pytestmark = pytest.mark.anyio


@pytest.mark.skipif(not schema.FOLDER, reason="MCP_SCHEMA_DIR is unset, so no schema is checked")
def test_the_suite_checks_messages_against_the_schema_by_method():
    for revision, asked, sent in [
        (SESSION, "tools/list", {"id": 1, "result": {"tools": [{"name": "no schema"}]}}),
        (STATELESS, "tools/list", {"id": 1, "result": {"tools": [], "resultType": "complete"}}),
        (BATCHING, None, {"id": 1, "method": "elicitation/create", "params": {}}),
        (STATELESS, None, {"id": 1, "method": "roots/list"}),
        (SESSION, None, {"method": "notifications/progress", "params": {"progress": 1}}),
    ]:
        with pytest.raises(AssertionError):
            schema.check(revision, {"jsonrpc": "2.0", **sent}, asked)


async def test_the_server_introduces_itself(wire):
    if wire.stateless:
        said = await wire.result("server/discover")
        assert sorted(said["supportedVersions"]) == REVISIONS
        info = said["_meta"][PREFIX + "serverInfo"]
    else:
        said, info = wire.greeting, wire.greeting["serverInfo"]
        assert said["protocolVersion"] == wire.revision
    assert info == {"name": "subject", "version": "1.2"}
    assert said["instructions"] == "For tests."
    assert said["capabilities"]["resources"] == {"listChanged": True, "subscribe": True}
    assert said["capabilities"].keys() == {
        "tools",
        "resources",
        "prompts",
        "logging",
        "completions",
    }


async def test_each_era_has_only_its_own_methods(wire):
    assert (await wire.error("no/such"))["code"] == -32601
    if not wire.stateless:
        assert await wire.result("ping") == {}
        assert (await wire.error("server/discover"))["code"] == -32602
        return
    for method in ("ping", "initialize", "logging/setLevel", "resources/subscribe"):
        assert (await wire.error(method, hello()))["code"] == -32601


async def test_a_handler_sees_the_client_and_the_metadata(wire):
    result = await wire.result("tools/call", tool("whoami") | {"_meta": {"example.com/trace": 7}})
    seen = {"revision": wire.revision, "client": CLIENT, "capabilities": wire.capabilities}
    assert json.loads(text_of(result)) == seen | {"trace": 7}


async def test_stateless_requests_are_served_beside_any_session(wire):
    id, key = await wire.hold()
    result = await wire.result("tools/call", tool("whoami"), revision=STATELESS)
    assert result["structuredContent"]["revision"] == STATELESS
    await wire.result("tools/call", tool("mark", name=key), revision=STATELESS)
    assert ("resultType" in (await wire.reply(id))["result"]) == wire.stateless
    assert wire.revision in await wire.text("whoami")


async def test_an_unknown_revision_is_refused_with_the_supported_ones(wire):
    meta = {"_meta": {PREFIX + "protocolVersion": "2099-01-01"}}
    error = await wire.error("tools/list", meta, revision=STATELESS)
    assert (error["code"], error["data"]["requested"]) == (-32022, "2099-01-01")
    assert sorted(error["data"]["supported"]) == REVISIONS


async def test_a_stateless_request_must_declare_capabilities(wire):
    meta = {"_meta": {PREFIX + "clientCapabilities": None}}
    assert (await wire.error("tools/list", meta, revision=STATELESS))["code"] == -32602


async def test_any_string_or_integer_is_an_id(wire):
    for id in (0, -1, "", "é\n", 2**53 + 1, 2**70):
        assert text_of(await wire.result("tools/call", tool("echo", text="x"), id=id)) == "x"


async def test_notifications_and_stray_responses_get_no_reply(wire):
    await wire.notify("test/unknown")
    await wire.send({"jsonrpc": "2.0", "id": "nobody asked", "result": {}})
    await wire.send({"jsonrpc": "2.0", "id": None, "error": {"code": -32700, "message": "What?"}})
    await wire.notify("test/mark", {"name": (name := unique())})
    await wire.call("wait", name=name)


async def test_custom_methods_and_notifications_pass(wire):
    assert (await wire.result("test/echo", {"value": [1]}))["value"] == [1]
    assert wire.drain("test/heard") == [{"value": [1]}]


async def test_calls_run_together_and_are_answered_as_they_finish(wire):
    held = [await wire.hold() for _ in range(3)]
    for id, key in reversed(held):
        assert wire.inbox == []
        await wire.call("mark", name=key)
        assert text_of((await wire.reply(id))["result"]) == key


async def test_each_of_many_calls_gets_its_own_reply(wire):
    texts = [str(number) for number in range(16)]
    assert await asyncio.gather(*(wire.text("echo", text=text) for text in texts)) == texts


@pytest.mark.parametrize("stubborn", [False, True])
async def test_a_cancelled_call_is_stopped_and_says_no_more(wire, stubborn):
    key = unique()
    params = tool("hold", key=key, stubborn=stubborn) | {"_meta": {"progressToken": key}}
    id = await wire.start("tools/call", params)
    await wire.next("notifications/progress")
    await wire.call("wait", name=f"{key} started")
    other, other_key = await wire.hold()
    await wire.cancel(id)
    await wire.call("wait", name=f"{key} cancelled")
    await wire.call("mark", name=other_key)
    assert "result" in await wire.reply(other)


async def test_a_late_or_malformed_cancellation_is_ignored(wire):
    await wire.result("tools/list", id="done")
    id, key = await wire.hold()
    for wrong in ("done", "never", str(id), None, [id], {"id": id}):
        await wire.notify("notifications/cancelled", {"requestId": wrong})
    await wire.call("mark", name=key)
    assert "result" in await wire.reply(id)


async def test_only_the_revision_with_batches_takes_them(wire):
    key = unique()
    batch = [
        wire.build("tools/call", tool("hold", key=key), "held"),
        wire.build("no/such", id="unknown"),
        message("test/mark", {"name": key}),
        17,
    ]
    await wire.send(batch)
    if wire.revision != BATCHING:
        assert (await wire.reply(None))["error"]["code"] == -32600
        return
    replies = {each.get("id"): each for each in await wire.take(lambda m: type(m) is list)}
    assert text_of(replies.pop("held")["result"]) == key
    codes = {id: each["error"]["code"] for id, each in replies.items()}
    assert codes == {"unknown": -32601, None: -32600}


async def test_an_empty_batch_is_an_invalid_request(wire):
    await wire.send([])
    assert (await wire.reply(None))["error"]["code"] == -32600
