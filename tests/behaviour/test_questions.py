"""A handler's questions: live requests in a session, and rounds without one."""

import json

import pytest

from tests.behaviour.wire import text_of, tool

pytestmark = pytest.mark.anyio

ANSWERS = {
    "elicitation/create": {"action": "accept", "content": {"size": "large", "count": 2}},
    "sampling/createMessage": {
        "role": "assistant",
        "model": "none",
        "content": {"type": "text", "text": "Hi"},
    },
    "roots/list": {"roots": [{"uri": "file:///project"}]},
}


def answer(question):
    return ANSWERS[question["method"]]


async def outcome(wire, name, answer=answer, **arguments):
    """The tool's text, or the error's code."""
    reply = await wire.converse("tools/call", tool(name, **arguments), answer)
    return reply["error"]["code"] if "error" in reply else text_of(reply["result"])


async def test_a_form_is_put_to_a_client_whose_revision_has_forms(wire):
    has_forms = wire.revision >= "2025-06-18"
    assert await outcome(wire, "order") == ("2 large" if has_forms else -32021)
    declined = await outcome(wire, "order", lambda _: {"action": "decline"})
    assert declined == ("decline" if has_forms else -32021)


async def test_a_url_is_put_to_a_client_whose_revision_has_that_mode(wire):
    got = await outcome(wire, "sign_in", lambda _: {"action": "accept"})
    assert got == ("accept" if wire.revision >= "2025-11-25" else -32021)


async def test_questions_can_be_asked_together_and_in_turn(wire):
    assert await outcome(wire, "survey") == "file:///project Hi Hi"


async def test_prompts_and_resources_can_ask_too(wire):
    for request in (
        ("prompts/get", {"name": "roots"}),
        ("resources/read", {"uri": "test://roots"}),
    ):
        assert "file:///project" in json.dumps((await wire.converse(*request, answer))["result"])


async def test_sampling_holds_only_content_that_the_revision_has(wire):
    kinds = []

    def note(question):
        for each in question["params"]["messages"]:
            kinds.append("list" if type(each["content"]) is list else each["content"]["type"])
        return answer(question)

    for about in ("audio", "list"):
        assert await outcome(wire, "sample", note, about=about) == "Hi"
    rich = wire.revision >= "2025-11-25"
    audio = "audio" if wire.revision >= "2025-03-26" else "text"
    assert kinds == ([audio, "list"] if rich else [audio, "text", "text"])
    assert await outcome(wire, "sample", about="tool") == ("Hi" if rich else -32021)


async def test_a_malformed_answer_fails_the_call(wire):
    assert await outcome(wire, "roots", lambda _: {"roots": "none"}) == -32602


async def test_a_question_is_withdrawn_with_its_call(wire):
    id = await wire.start("tools/call", tool("roots"))
    if wire.stateless:
        assert (await wire.reply(id))["result"]["resultType"] == "input_required"
        return
    question = await wire.next("roots/list")
    await wire.cancel(id)
    withdrawal = await wire.next("notifications/cancelled")
    assert withdrawal["params"]["requestId"] == question["id"]
    await wire.send({"jsonrpc": "2.0", "id": question["id"], "result": answer(question)})
