"""Tools, resources and prompts, and what a handler says while it runs."""

import json

import jsonschema
import pytest

from tests.behaviour.wire import PREFIX, text_of, tool

pytestmark = pytest.mark.anyio

PROGRESS, LOG = "notifications/progress", "notifications/message"


async def test_tools_are_listed_and_results_fit_their_schemas(wire):
    listed = {each["name"]: each for each in (await wire.result("tools/list"))["tools"]}
    assert listed["echo"]["description"] == "Say it back."
    assert listed["echo"]["inputSchema"]["required"] == ["text"]
    structured = wire.revision >= "2025-06-18"
    for name, arguments, value in [
        ("point", {"x": 1, "y": 2}, {"x": 1, "y": 2}),
        ("add", {"a": 1, "b": 2}, 3),
        ("nest", {}, [[], [[]]]),
        ("either", {}, {"a": 1}),
    ]:
        result = await wire.call(name, **arguments)
        assert json.loads(text_of(result)) == value
        assert ("structuredContent" in result) == structured
        if name != "either":
            assert ("outputSchema" in listed[name]) == structured
        if "outputSchema" in listed[name]:
            jsonschema.validate(result["structuredContent"], listed[name]["outputSchema"])


async def test_only_a_failure_meant_for_the_client_reaches_it(wire):
    result = await wire.call("fail", how="tool")
    assert (result["isError"], text_of(result)) == (True, "Out of stock.")
    result = await wire.call("fail", how="crash")
    assert result["isError"] and "secret" not in json.dumps(result)
    error = await wire.error("tools/call", tool("fail", how="protocol"))
    assert error == {"code": 4242, "message": "Custom", "data": {"why": "asked"}}


async def test_a_handler_that_exits_or_cancels_itself_is_still_answered(wire):
    for how in ("exit", "cancelled"):
        reply = await wire.request("tools/call", tool("fail", how=how))
        assert "error" in reply or reply["result"]["isError"]


async def test_wrong_arguments_are_a_tool_error_and_a_wrong_name_is_not(wire):
    result = await wire.call("point", x="left")
    assert result["isError"] and "x" in text_of(result) and "y" in text_of(result)
    for params in (tool("absent"), {}, {"name": "echo", "arguments": []}):
        assert (await wire.error("tools/call", params))["code"] == -32602


async def test_a_client_gets_only_content_that_its_revision_has(wire):
    audio = "audio" if wire.revision >= "2025-03-26" else "text"
    link = "resource_link" if wire.revision >= "2025-06-18" else "text"
    messages = (await wire.result("prompts/get", {"name": "media"}))["messages"]
    for blocks in ((await wire.call("media"))["content"], [m["content"] for m in messages]):
        assert [block["type"] for block in blocks] == ["text", "image", audio, link, "resource"]
        assert "test://text" in json.dumps(blocks[3])


async def test_resources_are_listed_and_read(wire):
    listed = (await wire.result("resources/list"))["resources"]
    assert {"test://text", "test://binary"} <= {each["uri"] for each in listed}
    templates = (await wire.result("resources/templates/list"))["resourceTemplates"]
    assert [each["uriTemplate"] for each in templates] == ["item://{name}"]
    for uri, expected in [
        ("test://text", {"mimeType": "text/plain", "text": "plain"}),
        ("test://binary", {"mimeType": "image/png", "blob": "AP8="}),
        ("item://a%20b", {"mimeType": "text/plain", "text": '"a b"'}),
    ]:
        result = await wire.result("resources/read", {"uri": uri})
        assert result["contents"] == [{"uri": uri, **expected}]
        assert ("ttlMs" in result) == ("cacheScope" in result) == wire.stateless


async def test_a_missing_resource_has_the_code_of_its_era(wire):
    for uri in ("test://absent", "item://missing"):
        error = await wire.error("resources/read", {"uri": uri})
        assert (error["code"], error["data"]) == (
            -32602 if wire.stateless else -32002,
            {"uri": uri},
        )


async def test_prompts_are_listed_rendered_and_completed(wire):
    listed = {each["name"]: each for each in (await wire.result("prompts/list"))["prompts"]}
    arguments = {each["name"]: each["required"] for each in listed["review"]["arguments"]}
    assert arguments == {"file": True, "tone": False}
    messages = (await wire.result("prompts/get", tool("review", file="a.py")))["messages"]
    said = [(each["role"], each["content"]["text"]) for each in messages]
    assert said == [("user", "Review a.py"), ("assistant", "I will be kind")]
    assert (await wire.error("prompts/get", tool("review")))["code"] == -32602
    ref, typed = {"type": "ref/prompt", "name": "review"}, {"name": "tone", "value": "k"}
    result = await wire.result("completion/complete", {"ref": ref, "argument": typed})
    assert result["completion"]["values"] == ["kind", "keen"]


async def test_progress_comes_before_the_reply_only_if_asked_for_and_only_grows(wire):
    params = tool("count", values=[0, 2, 2, 1, 2.5])
    await wire.result("tools/call", params)
    assert wire.drain(PROGRESS) == []
    for token in (0, "token"):
        await wire.result("tools/call", params | {"_meta": {"progressToken": token}})
        seen = [(each["progressToken"], each["progress"]) for each in wire.drain(PROGRESS)]
        assert seen == [(token, 0), (token, 2), (token, 2.5)]


async def test_logs_follow_the_level_of_the_session_or_the_request(wire):
    async def logs(level):
        if not wire.stateless:
            await wire.result("logging/setLevel", {"level": level})
        meta = {PREFIX + "logLevel": level} if wire.stateless else {}
        await wire.result("tools/call", tool("chatter") | {"_meta": meta})
        return wire.drain(LOG)

    assert [each["level"] for each in await logs("debug")] == ["debug", "warning", "error"]
    assert await logs("warning") == [
        {"level": "warning", "data": {"disk": "full"}, "logger": "storage"},
        {"level": "error", "data": "large"},
    ]
    await wire.call("chatter")
    assert len(wire.drain(LOG)) == (0 if wire.stateless else 2)
