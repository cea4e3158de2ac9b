import asyncio
import contextlib
import enum
import threading
from datetime import date
from typing import Literal

import anyio
import pytest
from pydantic import BaseModel, ConfigDict, Field

from mcpwire import Client, Context, Limits, MCPError, Server
from mcpwire.types import ErrorData
from tests.features.common import SESSION, STATELESS, both_eras, refusal, server_with, text_of
from tests.support import PATIENCE

pytestmark = pytest.mark.anyio


class Reply(BaseModel):
    text: str


class Host:
    """A client whose user and model repeat each question in capitals."""

    def __init__(self, answer=None):
        self.answer = answer
        self.asked = []

    def connect(self, server, mode, **options):
        callbacks = {
            "elicitation_callback": self.elicit,
            "sampling_callback": self.sample,
            "list_roots_callback": lambda client: {"roots": [{"uri": "file:///work"}]},
        }
        return Client(server, mode=mode, **callbacks | options)

    async def call(self, tool, mode, **options):
        async with self.connect(server_with(tool), mode, **options) as client:
            return await client.call_tool("tool")

    def elicit(self, client, question):
        self.asked.append(question)
        return self.answer or {"action": "accept", "content": {"text": question.message.upper()}}

    def sample(self, client, question):
        self.asked.append(question)
        text = question.messages[-1].content.text.upper()
        return {"role": "assistant", "model": "m", "content": {"type": "text", "text": text}}


async def ask(ctx, message, **options):
    return (await ctx.elicit(message, Reply, **options)).data.text


@both_eras
async def test_tools_prompts_and_resources_ask_for_forms_samples_and_roots(mode):
    async def everything(ctx: Context) -> str:
        sample = await ctx.sample("b")
        return (
            f"{await ask(ctx, 'a')} {sample.content.text} {(await ctx.list_roots()).roots[0].uri}"
        )

    server = server_with(everything)
    server.prompt(server.resource("a://b")(everything))
    async with Host().connect(server, mode) as client:
        assert {
            text_of(await client.call_tool("tool")),
            (await client.get_prompt("everything")).messages[0].content.text,
            (await client.read_resource("a://b")).contents[0].text,
        } == {"A B file:///work"}


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Booking(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date = Field(title="Day")
    note: str | None
    size: Size = Size.SMALL
    guests: int = Field(default=2, ge=1)
    extras: list[Literal["cot", "view"]] = []


@both_eras
async def test_a_form_is_flat_with_defaults_and_choices(mode):
    async def book(ctx: Context):
        return (await ctx.elicit("Book?", Booking)).data

    host = Host({"action": "accept", "content": {"day": "2030-01-02", "note": "", "size": "l"}})
    result = await host.call(book, mode)
    assert result.structured_content == {
        "day": "2030-01-02",
        "note": "",
        "size": "l",
        "guests": 2,
        "extras": [],
    }
    assert host.asked[0].requested_schema == {
        "type": "object",
        "required": ["day", "note"],
        "properties": {
            "day": {"type": "string", "format": "date", "title": "Day"},
            "note": {"type": "string"},
            "size": {"type": "string", "enum": ["s", "l"], "default": "s"},
            "guests": {"type": "integer", "minimum": 1, "default": 2},
            "extras": {
                "type": "array",
                "items": {"type": "string", "enum": ["cot", "view"]},
                "default": [],
            },
        },
    }


@both_eras
@pytest.mark.parametrize("form", [Reply, Reply.model_json_schema()])
async def test_a_refusal_has_no_data_and_a_wrong_answer_is_an_error(mode, form):
    async def tool(ctx: Context):
        answer = await ctx.elicit("?", form)
        return f"{answer.action} {answer.data}"

    for action in ("decline", "cancel"):
        result = await Host({"action": action, "content": {"text": "a"}}).call(tool, mode)
        assert text_of(result) == f"{action} None"
    error = await refusal(Host({"action": "accept", "content": {"text": 5}}).call(tool, mode))
    assert (error.code, "text: " in error.message) == (-32602, True)


async def test_a_mistake_in_a_question_is_logged_by_name(caplog):
    class Nested(BaseModel):
        reply: Reply

    async def same_key(ctx):
        return await ask(ctx, "a", key="k"), await ask(ctx, "b", key="k")

    for tool, reason in [
        (lambda ctx: ctx.elicit("?", Nested), "Nested.reply cannot be in a form"),
        (lambda ctx: ctx.sample("?", temprature=1), "no option temprature"),
        (same_key, "'k' is used for two questions"),
    ]:
        assert (await Host().call(tool, STATELESS)).is_error
        assert reason in caplog.text


@both_eras
async def test_url_mode_has_an_id_only_in_a_session(mode):
    async def tool(ctx: Context):
        return (await ctx.elicit_url("Sign in", "https://example.com/in")).action

    host = Host({"action": "accept"})
    assert text_of(await host.call(tool, mode)) == "accept"
    [question] = host.asked
    assert (question.mode, question.url) == ("url", "https://example.com/in")
    assert hasattr(question, "elicitationId") == (mode == SESSION)


@both_eras
async def test_sampling_takes_a_conversation_and_options(mode):
    async def tool(ctx: Context):
        turns = ["a", {"role": "assistant", "content": "b"}, "c"]
        reply = await ctx.sample(turns, max_tokens=9, system_prompt="s", include_context="none")
        return reply.content

    host = Host()
    assert text_of(await host.call(tool, mode)) == "C"
    [sent] = host.asked
    assert [message.role for message in sent.messages] == ["user", "assistant", "user"]
    assert (sent.max_tokens, sent.system_prompt, sent.includeContext) == (9, "s", "none")


async def in_turn(ctx):
    return [await ask(ctx, "a"), await ask(ctx, "b")]


async def gathered(ctx):
    return await asyncio.gather(ask(ctx, "a"), ask(ctx, "b"), return_exceptions=True)


async def in_task_group(ctx):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(ask(ctx, message)) for message in "ab"]
    return [task.result() for task in tasks]


async def in_anyio_group(ctx):
    answers = []

    async def add(message):
        answers.append(await ask(ctx, message))

    async with anyio.create_task_group() as group:
        group.start_soon(add, "a")
        group.start_soon(add, "b")
    return sorted(answers)


async def under_except(ctx):
    try:
        async with asyncio.timeout(PATIENCE):
            return await in_turn(ctx)
    except Exception:
        return ["swallowed"]


async def in_stray_tasks(ctx):
    tasks = [asyncio.create_task(ask(ctx, message)) for message in "ab"]
    await asyncio.wait(tasks)
    return [task.result() for task in tasks]


@both_eras
@pytest.mark.parametrize(
    ("way", "rounds"),
    [
        (in_turn, 2),
        (gathered, 1),
        (in_task_group, 1),
        (in_anyio_group, 1),
        (under_except, 2),
        (in_stray_tasks, 1),
    ],
)
async def test_code_before_a_question_runs_each_round_and_code_after_it_once(
    mode, way, rounds, caplog
):
    steps, host = [], Host()

    async def tool(ctx: Context):
        steps.append("before")
        steps.append(await way(ctx))

    assert not (await host.call(tool, mode)).is_error
    assert steps == ["before"] * (1 + rounds * (mode == STATELESS)) + [["A", "B"]]
    assert (len(host.asked), caplog.text) == (2, "")


@both_eras
async def test_a_plain_function_asks_from_its_thread_and_unwinds_past_except(mode, caplog):
    acts, ended = [], threading.Semaphore(0)

    def tool(ctx: Context):
        try:
            acts.append(anyio.from_thread.run(in_turn, ctx))
        except Exception as error:
            acts.append(error)
        finally:
            ended.release()

    assert not (await Host().call(tool, mode)).is_error
    for _ in range(3 if mode == STATELESS else 1):
        assert await asyncio.to_thread(ended.acquire, timeout=PATIENCE)
    assert (acts, caplog.text) == ([["A", "B"]], "")


async def test_a_plain_function_can_put_its_own_timeout_on_a_question():
    async def impatient(ctx):
        with anyio.move_on_after(0.01):
            return await ask(ctx, "a")
        return "gave up"

    never = {"elicitation_callback": lambda *_: asyncio.Event().wait()}
    result = await Host().call(lambda ctx: anyio.from_thread.run(impatient, ctx), SESSION, **never)
    assert text_of(result) == "gave up"


@both_eras
async def test_the_same_question_twice_is_asked_twice(mode):
    async def tool(ctx: Context):
        return [await ask(ctx, "a") for _ in range(3)]

    host = Host()
    assert text_of(await host.call(tool, mode)) == '["A","A","A"]'
    assert len(host.asked) == 3


@pytest.mark.parametrize("key", [None, "price"])
async def test_an_answer_does_not_count_for_a_question_that_has_changed(key):
    prices, host = ["ten", "twelve", "twelve"], Host()
    result = await host.call(lambda ctx: ask(ctx, prices.pop(0), key=key), STATELESS)
    assert text_of(result) == "TWELVE"
    assert [question.message for question in host.asked] == ["ten", "twelve"]


async def test_an_answer_is_kept_when_a_run_unwinds_before_reaching_it():
    runs, host = [], Host()

    async def tool(ctx: Context):
        runs.append(1)

        async def slow_on_the_second_run():
            if len(runs) == 2:
                await asyncio.Event().wait()
            return await ask(ctx, "c")

        return await asyncio.gather(in_turn(ctx), slow_on_the_second_run())

    assert text_of(await host.call(tool, STATELESS)) == '[["A","B"],"C"]'
    assert [question.message for question in host.asked] == ["a", "c", "b"]


@pytest.mark.parametrize("mode", ["2024-11-05", SESSION, STATELESS])
@pytest.mark.parametrize(
    ("tool", "offered", "needed"),
    [
        (in_task_group, {}, {"elicitation": {"form": {}}}),
        (
            lambda ctx: ctx.elicit_url("?", "https://example.com"),
            {"elicitation": {}},
            {"elicitation": {"url": {}}},
        ),
        (lambda ctx: ctx.sample("?"), {}, {"sampling": {}}),
        (lambda ctx: ctx.sample("?", tools=[]), {"sampling": {}}, {"sampling": {"tools": {}}}),
        (lambda ctx: ctx.list_roots(), {}, {"roots": {}}),
    ],
)
async def test_a_missing_capability_is_the_specified_error(mode, tool, offered, needed):
    async with Client(server_with(tool), mode=mode, capabilities=offered) as client:
        error = await refusal(client.call_tool("tool"))
    assert (error.code, error.data) == (-32021, {"requiredCapabilities": needed})


@both_eras
async def test_a_tool_can_do_without_a_missing_capability(mode):
    async def tool(ctx: Context):
        with contextlib.suppress(MCPError):
            return await ask(ctx, "a")
        return "default"

    assert text_of(await Host().call(tool, mode, elicitation_callback=None)) == "default"


async def test_a_live_question_that_fails_or_times_out_is_a_tool_error():
    failed = await Host(ErrorData(code=-1, message="User said no")).call(in_turn, SESSION)
    assert "User said no" in text_of(failed, error=True)

    server = Server("test", limits=Limits(ask_timeout=0.05))
    server.tool(in_turn)
    never = {"elicitation_callback": lambda *_: asyncio.Event().wait()}
    async with Client(server, mode=SESSION, **never) as client:
        assert "ask_timeout" in text_of(await client.call_tool("in_turn"), error=True)


@pytest.mark.parametrize("tool", [in_turn, lambda ctx: anyio.from_thread.run(in_turn, ctx)])
async def test_cancelling_a_call_withdraws_its_live_question(tool):
    asked, withdrawn = asyncio.Event(), asyncio.Event()

    async def ponder(client, question):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.set()

    async with Client(server_with(tool), mode=SESSION, elicitation_callback=ponder) as client:
        call = asyncio.create_task(client.call_tool("tool"))
        await asked.wait()
        call.cancel()
        await asyncio.wait_for(withdrawn.wait(), PATIENCE)


@both_eras
@pytest.mark.parametrize("in_task", [False, True])
async def test_middleware_asks_before_and_after_a_tool_that_asks(mode, in_task):
    async def tool(ctx: Context) -> str:
        return await ask(ctx, "during")

    server, host = server_with(tool), Host()

    @server.middleware
    async def confirm(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        before = await ask(ctx, "before")
        result = await (asyncio.create_task(call_next(ctx)) if in_task else call_next(ctx))
        if "content" in result:
            result["content"][0]["text"] += f" {before} {await ask(ctx, 'after')}"
        return result

    async with asyncio.timeout(PATIENCE), host.connect(server, mode) as client:
        assert text_of(await client.call_tool("tool")) == "DURING BEFORE AFTER"
    assert [question.message for question in host.asked] == ["before", "during", "after"]


async def test_a_question_that_fails_in_middleware_says_why():
    server = Server("test")

    @server.middleware
    async def confirm(ctx, call_next):
        if ctx.method == "tools/list":
            await ask(ctx, "May I?")
        return await call_next(ctx)

    def refuse(client, question):
        raise MCPError(1, "Nobody is there")

    async with Client(server, mode=SESSION, elicitation_callback=refuse) as client:
        assert "Nobody is there" in (await refusal(client.list_tools())).message


@pytest.mark.parametrize("choices", [list[int | str], list[Literal[1, 2]]])
async def test_a_multiple_choice_must_be_among_strings(choices, caplog):
    class Picks(BaseModel):
        picks: choices

    async def tool(ctx: Context) -> None:
        await ctx.elicit("Which?", Picks)

    host = Host()
    assert (await host.call(tool, STATELESS)).is_error
    assert not host.asked and "Picks.picks cannot be in a form" in caplog.text
