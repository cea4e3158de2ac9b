from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from mcpwire import Client, ResourceNotFoundError, Server, ToolError
from mcpwire._server.templates import Template
from mcpwire.types import (
    Completion,
    GetPromptResult,
    PromptMessage,
    PromptReference,
    ResourceTemplateReference,
    TextResourceContents,
)
from tests.features.common import SESSION, both_eras, refusal

pytestmark = pytest.mark.anyio


class Note(BaseModel):
    text: str


@pytest.mark.parametrize(
    ("hint", "value", "mime_type", "body"),
    [
        (str, "é", "text/plain", "é"),
        (bytes, b"\xff", "application/octet-stream", "/w=="),
        (Note, Note(text="a"), "application/json", '{"text":"a"}'),
        (list[Note], [], "application/json", "[]"),
        (list[TextResourceContents], [TextResourceContents(uri="a://b", text="c")], None, "c"),
    ],
)
async def test_a_resource_is_text_binary_or_json(hint, value, mime_type, body):
    server = Server("test")

    @server.resource("a://b")
    def thing() -> hint:
        return value

    async with Client(server) as client:
        [listed] = (await client.list_resources()).resources
        [read] = (await client.read_resource("a://b")).contents
    assert (listed.name, listed.mime_type, read.mime_type) == ("thing", mime_type, mime_type)
    assert (read.uri, read.blob if hint is bytes else read.text) == ("a://b", body)


@pytest.mark.parametrize(
    ("template", "uri", "values"),
    [
        ("t://{a}", "t://x%20y%2F%C3%A9", "x y/é,-,-"),
        ("t://{a}", "t://x/y", None),
        ("t://{a}", "t://x?y", None),
        ("t://{a}", "t://", None),
        ("t://x.y/{a}", "t://xzy/1", None),
        ("t://{a}.{b}", "t://x.tar.gz", "x.tar,gz,-"),
        ("t://{a}_to_{b}", "t://old_town_to_new_york", "old_town,new_york,-"),
        ("t://{a}.{b}/{+c}/raw", "t://x.y/1/2/raw", "x,y,1/2"),
        ("t://{+a}/{b}.txt", "t://x/y/z.1.txt", "x/y,z.1,-"),
        ("t://{a*}", "t://x/y", "x/y,-,-"),
        ("t://{+a}", "t:///x/y", "/x/y,-,-"),
        ("t://x{/a}{/b}", "t://x/1", "1,-,-"),
        ("t://{a}{?b,c}", "t://x?c=1%262&other=3", "x,-,1&2"),
        ("t://{a}-{+b}{?c}", "t://x-y/z", "x,y/z,-"),
        ("t://x?q={a}", "t://x?q=1", "1,-,-"),
        ("t:///{+a}", "t:///x..y/..z", "x..y/..z,-,-"),
        ("t:///{+a}", "t:///x/../y", None),
        ("t:///{+a}", "t:////x", None),
        ("t://{a}", "t://%2Fx", None),
        ("t://{a}", "t://%2e%2e%5Cx", None),
        ("t://{a}", "t://x%00", None),
    ],
)
async def test_a_template_gives_its_variables(template, uri, values):
    server = Server("test")
    server.add_resource(template, lambda a="-", b="-", c="-": f"{a},{b},{c}")
    async with Client(server) as client:
        if values is None:
            assert "not found" in str(await refusal(client.read_resource(uri)))
        else:
            assert (await client.read_resource(uri)).contents[0].text == values


@pytest.mark.parametrize(
    "template",
    ["{a}.{b}.{c}/x", "{+a}a{b}/x", "{a}-{+b}", "{+a}/{+b}", "{a}-{b}{/c}", "{a}.{b}/{+c}/x"],
)
def test_matching_a_long_uri_does_not_backtrack(template):
    # Far past what a client may send, so that anything worse than linear would never finish.
    for unit in ("a", ".", "-", "/", "a.-"):
        body = "t://" + unit * 200_000
        assert Template(f"t://{template}").match(f"{body}#") is None
        assert Template(f"t://{template}").match(f"{body}/../y") is None


@both_eras
async def test_reading_says_what_went_wrong_but_hides_a_crash(mode, caplog):
    server = Server("test")

    @server.resource("user://{id}")
    def user(id: int):
        raise [ResourceNotFoundError("No such user"), ToolError("Locked"), OSError("hunter2")][id]

    server.add_resource("user://me", lambda: "fixed wins")
    async with Client(server, mode=mode) as client:
        assert (await client.read_resource("user://me")).contents[0].text == "fixed wins"
        missing, locked, crash, wrong, long = [
            await refusal(client.read_resource(f"user://{id}")) for id in (0, 1, 2, "x", "1" * 9000)
        ]
    assert missing.code == (-32002 if mode == SESSION else -32602)
    assert (missing.message, missing.data) == ("No such user", {"uri": "user://0"})
    assert (locked.message, crash.message) == ("Locked", "Internal error")
    assert "hunter2" in caplog.text
    assert (wrong.code, long.code) == (-32602, -32602)
    assert "id: " in wrong.message


@both_eras
async def test_a_prompt_lists_and_converts_its_arguments(mode):
    server = Server("test")

    @server.prompt
    def plan(goal: Annotated[str, Field(title="Goal", description="What for")], days: int = 3):
        """Make a plan."""
        return f"{goal!r} in {days!r}"

    async with Client(server, mode=mode) as client:
        [listed] = (await client.request("prompts/list"))["prompts"]
        for days, text in (("5", "'' in 5"), ("", "'' in 3")):
            result = await client.get_prompt("plan", {"goal": "", "days": days})
            assert (result.description, result.messages[0].content.text) == ("Make a plan.", text)
        wrong = await refusal(client.get_prompt("plan", {"days": "soon"}))
        assert (await refusal(client.get_prompt("other"))).code == wrong.code == -32602
    assert "goal: " in wrong.message and "days: " in wrong.message
    assert listed["arguments"] == [
        {"name": "goal", "required": True, "title": "Goal", "description": "What for"},
        {"name": "days", "required": False},
    ]


@pytest.mark.parametrize(
    "value",
    [
        ["Hi", {"role": "assistant", "content": "Yes?"}],
        ("Hi", PromptMessage(role="assistant", content={"type": "text", "text": "Yes?"})),
        GetPromptResult(
            messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
        ),
    ],
)
async def test_a_prompt_may_return_several_messages(value):
    server = Server("test")
    server.add_prompt(lambda: value, name="chat")
    async with Client(server) as client:
        messages = (await client.get_prompt("chat")).messages
    assert [(m.role, m.content.text) for m in messages] == [("user", "Hi"), ("assistant", "Yes?")]


@both_eras
async def test_completion_comes_from_the_handler_or_else_the_hints(mode):
    server = Server("test")

    @server.prompt
    @server.resource("a://{language}/{year}")
    def report(language: Literal["Python", "Perl", "Go"], year: int): ...

    @server.completion
    def complete(ref, argument, context):
        if argument.name == "year":
            return Completion(values=[context.arguments["language"]]) if context else range(150)
        return None

    async with Client(server, mode=mode) as client:

        async def suggest(ref, name, context=None):
            return (await client.complete(ref, {"name": name, "value": "p"}, context)).completion

        template = ResourceTemplateReference(uri="a://{language}/{year}")
        for ref in (PromptReference(name="report"), template):
            assert (await suggest(ref, "language")).values == ["Python", "Perl"]
            assert (await suggest(ref, "year", {"language": "Go"})).values == ["Go"]
            assert (await suggest(ref, "other")).values == []
        many = await suggest(template, "year")
        assert (len(many.values), many.total, many.has_more) == (100, 150, True)
        assert (await refusal(suggest(PromptReference(name="other"), "year"))).code == -32602
        assert (await refusal(client.request("completion/complete", {"ref": 1}))).code == -32602


async def test_a_fixed_uri_is_found_after_a_client_has_percent_encoded_it():
    server = Server("test")
    server.add_resource("menu://café/to go", lambda: "Tea")
    async with Client(server) as client:
        for uri in ("menu://café/to go", "menu://caf%C3%A9/to%20go"):
            [contents] = (await client.read_resource(uri)).contents
            assert (contents.uri, contents.text) == (uri, "Tea")
        assert (await refusal(client.read_resource("menu://café%2Fto go"))).code == -32602
