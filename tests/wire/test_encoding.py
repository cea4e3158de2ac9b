"""Bad bytes, odd values and hard timing, on every transport in both eras."""

import asyncio
import json

import pytest

from tests.behaviour.links import TRANSPORTS, connected
from tests.behaviour.wire import SESSION, STATELESS, text_of, tool, unique

pytestmark = pytest.mark.anyio


@pytest.fixture(
    scope="module", params=[(t, r) for t in TRANSPORTS for r in (SESSION, STATELESS)], ids="-".join
)
async def link(request):
    async with connected(*request.param) as link:
        yield link


@pytest.fixture
async def wire(link):
    link.inbox.clear()
    yield link
    await link.assert_served()
    assert link.inbox == []


async def test_what_is_not_json_is_a_parse_error(wire):
    for data in (b'{"jsonrpc":', b"\xff\xfe", b'{"id":1,"method":"\xc3"}', b"{}{}", b"NaN", b"\0"):
        await wire.send(data)
        assert (await wire.reply(None))["error"]["code"] == -32700


async def test_an_invalid_request_is_refused_with_its_id_if_it_has_one(wire):
    for sent, id in [
        ({"jsonrpc": "1.0", "id": 7, "method": "ping"}, 7),
        ({"id": "seven", "method": "ping"}, "seven"),
        ({"jsonrpc": "2.0", "id": 7, "method": 3}, 7),
        ({"jsonrpc": "2.0", "id": 7}, 7),
        *(({"jsonrpc": "2.0", "id": id, "method": "ping"}, None) for id in (None, True, 1.5, [])),
        *((value, None) for value in ({}, 7, "ping", None)),
    ]:
        await wire.send(sent)
        assert (await wire.reply(id))["error"]["code"] == -32600


async def test_params_and_meta_must_be_objects(wire):
    for params in ([1], "all", {"_meta": []}):
        await wire.send({"jsonrpc": "2.0", "id": 8, "method": "tools/list", "params": params})
        assert (await wire.reply(8))["error"]["code"] == -32602


async def test_half_a_surrogate_pair_is_refused_with_the_id(wire):
    assert (await wire.error("tools/call", tool("echo", text="cut \ud83d")))["code"] == -32700


async def test_a_leading_byte_order_mark_is_ignored(wire):
    await wire.send(b"\xef\xbb\xbf" + json.dumps(wire.build("prompts/list", id="mark")).encode())
    assert "result" in await wire.reply("mark")


async def test_a_number_and_its_string_are_different_ids(wire):
    keys = dict([await wire.hold(1), await wire.hold("1")])
    for id, key in keys.items():
        await wire.call("mark", name=key)
        assert text_of((await wire.reply(id))["result"]) == key


async def test_an_id_that_is_in_flight_is_refused_and_the_first_call_goes_on(wire):
    id, key = await wire.hold()
    reply = await wire.request("prompts/list", id=id)
    if wire.transport == "http":
        assert "result" in reply, "Each POST has its own way back"
    else:
        assert reply["error"]["code"] == -32600
    await wire.call("mark", name=key)
    assert text_of((await wire.reply(id))["result"]) == key


async def test_unicode_line_breaks_are_escaped_and_survive(wire):
    text = "a\u2028b\u2029c\x85d\r\n\x0b\x0c\x1c\0é😀\\u2028"
    assert await wire.text("echo", text=text) == text
    assert rb"a\u2028b\u2029c\u0085d" in wire.last_frame


async def test_integers_of_any_size_are_exact(wire):
    for number in (2**53 + 1, 2**63, 2**64, -(2**63) - 2, 2**80, -(2**80), 2**2048):
        result = await wire.call("add", a=number, b=1)
        assert text_of(result) == str(number + 1)
        assert result["structuredContent"] == {"result": number + 1}
    digits = "0" * 400
    assert await wire.text("echo", text=f"\0{digits}") == f"\0{digits}"


async def test_a_huge_integer_is_exact_beside_long_text_too(wire):
    params = tool("add", a=2**80, b=1) | {"_meta": {"note": "x" * 100_000}}
    assert text_of((await wire.request("tools/call", params))["result"]) == str(2**80 + 1)


async def test_an_integer_too_long_for_python_is_refused_with_the_id(wire):
    request = wire.build("tools/call", tool("add", a="huge", b=0))
    wire.asked[request["id"]] = [("tools/call", wire.revision)]
    await wire.send(json.dumps(request).replace('"huge"', "9" * 5000).encode())
    assert "4300 digits" in (await wire.reply(request["id"]))["error"]["message"]


async def test_a_result_that_cannot_be_encoded_fails_its_call_and_names_the_cause(wire):
    for name, arguments, cause in [
        ("number", {"text": "nan"}, "NaN"),
        ("number", {"text": "-inf"}, "infinite"),
        ("unencodable", {"kind": "object"}, "object"),
        ("unencodable", {"kind": "cycle"}, "ircular"),
        ("unencodable", {"kind": "surrogate"}, "surrogate"),
    ]:
        reply = await wire.request("tools/call", tool(name, **arguments))
        assert "error" in reply or reply["result"]["isError"]
        assert cause in json.dumps(reply)
    error = await wire.error("test/unencodable")
    assert error["code"] == -32603 and "object" in error["message"]


async def test_ten_mebibytes_pass_both_ways(wire):
    text = "0123456789" * 2**20
    same = await wire.text("echo", text=text) == text
    assert same


async def test_a_blocking_tool_holds_up_nothing_and_a_tool_can_stay_on_the_loop(wire):
    id = await wire.start("tools/call", tool("block", key=(key := unique())))
    assert await wire.text("on_loop") == "true"
    await wire.call("mark", name=key)
    assert text_of((await wire.reply(id))["result"]) == "true"


async def test_a_cancellation_that_races_the_reply_leaves_one_reply_at_most(wire):
    for turns in range(8):
        id, key = await wire.hold()
        release = await wire.start("tools/call", tool("mark", name=key))
        for _ in range(turns**2):
            await asyncio.sleep(0)
        await wire.cancel(id)
        await wire.reply(release)
        if wire.transport == "http":
            await asyncio.wait([wire.posts[repr(id)]])
        await wire.assert_served()
        assert [each["id"] for each in wire.inbox] in ([], [id])
        wire.inbox.clear()
