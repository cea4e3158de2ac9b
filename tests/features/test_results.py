import asyncio
import math
import sys
import threading
from dataclasses import dataclass
from datetime import date
from typing import Any

import pytest
from pydantic import BaseModel, HttpUrl, computed_field, field_serializer
from typing_extensions import TypeAliasType

from mcpwire import Client, MCPError, ToolError
from mcpwire.types import (
    AudioContent,
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
)
from tests.features.common import both_eras, refusal, server_with, text_of, try_tool

pytestmark = pytest.mark.anyio


class Reading(BaseModel):
    value: float


class SecretReading(Reading):
    key: str = "hunter2"


@dataclass
class Count:
    n: int


def returning(hint, value):
    async def function() -> hint:
        return value

    return function


@pytest.mark.parametrize(
    ("hint", "value", "texts", "structured"),
    [
        (str, "a", ["a"], None),
        (str | None, None, [], None),
        (None, None, [], None),
        (Any, 2**80, [str(2**80)], None),
        (Any, ["a", "b"], ['["a","b"]'], None),
        (Any, {1: date(2030, 1, 2)}, ['{"1":"2030-01-02"}'], {"1": "2030-01-02"}),
        (Any, Count(1), ['{"n":1}'], {"n": 1}),
        (int, 2**80, [str(2**80)], {"result": 2**80}),
        (list[str], [], ["[]"], {"result": []}),
        (Reading | None, None, ["null"], {"result": None}),
        (Reading, {"value": 1}, ['{"value":1.0}'], {"value": 1}),
        (Reading, SecretReading(value=1), ['{"value":1.0}'], {"value": 1}),
        (Count, Count(1.0), ['{"n":1.0}'], {"n": 1}),
        (
            Count,
            CallToolResult(content=[TextContent(text="one")], structured_content=Count(1)),
            ["one"],
            {"n": 1},
        ),
        (CallToolResult, CallToolResult(structured_content={"a": None}), [], {"a": None}),
    ],
)
async def test_a_value_becomes_text_and_structured_content(hint, value, texts, structured):
    _, result = await try_tool(returning(hint, value), mode="2025-06-18")
    assert not result.is_error, result.content
    assert ([block.text for block in result.content], result.structured_content) == (
        texts,
        structured,
    )


async def test_structured_output_can_be_turned_off():
    tool, result = await try_tool(returning(Count, Count(1)), structured_output=False)
    assert (tool.output_schema, result.structured_content, text_of(result)) == (
        None,
        None,
        '{"n":1}',
    )


@pytest.mark.parametrize(
    ("mode", "kinds"),
    [
        ("2026-07-28", "text image audio resource_link resource"),
        ("2025-06-18", "text image audio resource_link resource"),
        ("2025-03-26", "text image audio text resource"),
        ("2024-11-05", "text image text text resource"),
    ],
)
async def test_each_revision_gets_only_the_content_types_that_it_has(mode, kinds):
    blocks = [
        "caption",
        ImageContent(data=b"\xff\x00", mime_type="image/png"),
        AudioContent(data="AAAA", mimeType="audio/wav"),
        ResourceLink(uri="a://b", name="b"),
        EmbeddedResource(resource=BlobResourceContents(uri="a://c", blob=b"\x00")),
    ]
    server = server_with(returning(list[TypeAliasType("Part", str | ImageContent)], blocks))
    server.add_prompt(lambda: blocks, name="prompt")
    async with Client(server, mode=mode) as client:
        content = (await client.call_tool("tool")).content
        messages = (await client.get_prompt("prompt")).messages
    assert [block.type for block in content] == kinds.split()
    assert [message.content for message in messages] == content
    assert (content[1].data, content[4].resource.blob) == ("/wA=", "AA==")
    assert "a://b" in str(content[3])


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("hint", "value", "cause"),
    [
        (float, math.nan, "NaN"),
        (list[Reading], [Reading(value=math.inf)], "result.0.value is infinite"),
        (Any, {"a": [Reading(value=math.nan)]}, "result.a.0.value is NaN"),
        (Any, CallToolResult(structured_content={"a": math.nan}), "result.a is NaN"),
        (Any, {"a": threading.Lock()}, "lock"),
        (Any, circular(), "Circular"),
        (bytes, b"\xff", "BlobResourceContents"),
        (dict[str, bytes], {"a": b"\xff"}, "BlobResourceContents"),
        (Count, Count(None), "n: None is not of type integer"),
        (int, "many", "return type"),
        (Reading, None, "return type"),
        (Count, Count("many"), "n: 'many'"),
        (Count, CallToolResult(), "return type"),
    ],
)
async def test_a_result_that_cannot_be_sent_is_an_error_that_names_the_cause(hint, value, cause):
    assert cause in text_of((await try_tool(returning(hint, value)))[1], error=True)


async def test_text_that_is_not_unicode_fails_only_its_own_call():
    async with Client(server_with(lambda code: chr(code))) as client:
        assert "surrogate" in str(await refusal(client.call_tool("tool", {"code": 0xD800})))
        assert text_of(await client.call_tool("tool", {"code": 97})) == "a"


async def fail(error):
    raise error


async def in_group(*errors):
    async with asyncio.TaskGroup() as tasks:
        for error in errors:
            tasks.create_task(fail(error))


@both_eras
@pytest.mark.parametrize("how", [fail, in_group])
async def test_tool_error_reaches_the_model_and_is_not_logged(mode, how, caplog):
    _, result = await try_tool(lambda: how(ToolError("Sold out")), mode=mode)
    assert (text_of(result, error=True), caplog.text) == ("Sold out", "")


class BadProperty(BaseModel):
    @computed_field
    def total(self) -> int:
        raise ValueError("hunter2")


class BadSerializer(BaseModel):
    total: int = 1

    @field_serializer("total")
    def write(self, total):
        raise ValueError("hunter2")


@pytest.mark.parametrize(
    "crash",
    [
        lambda: int("hunter2"),
        lambda: sys.exit("hunter2"),
        lambda: Reading(value="hunter2"),
        lambda: fail(TimeoutError("hunter2")),
        lambda: fail(asyncio.CancelledError("hunter2")),
        lambda: in_group(ToolError("Sold out"), OSError("hunter2")),
        lambda: BadProperty(),
        lambda: BadSerializer(),
    ],
)
async def test_a_crash_is_logged_and_its_text_stays_on_the_server(crash, caplog):
    _, result = await try_tool(crash, timeout=30)
    assert text_of(result, error=True) == "The tool tool failed with an internal error"
    assert "Traceback" in caplog.text and "hunter2" in caplog.text


async def test_mcp_error_is_sent_as_a_protocol_error():
    error = await refusal(try_tool(lambda: fail(MCPError(4001, "No", {"a": 1}))))
    assert (error.code, error.message, error.data) == (4001, "No", {"a": 1})


async def test_a_tool_is_stopped_at_its_timeout():
    # A coroutine would be left unawaited, with a warning, if time ran out in the worker thread.
    never = asyncio.Future()
    _, result = await try_tool(lambda: never, timeout=0.01)
    assert "timeout of 0.01 s" in text_of(result, error=True)


@pytest.mark.parametrize("thread", [True, False])
async def test_a_plain_function_runs_in_a_worker_thread_unless_it_opts_out(thread):
    _, result = await try_tool(lambda: threading.get_ident(), thread=thread)
    assert (int(text_of(result)) != threading.get_ident()) == thread


async def test_a_tool_error_with_no_text_names_the_tool():
    def fail():
        raise ToolError

    assert text_of((await try_tool(fail))[1], error=True) == "The tool tool failed"


def test_a_uri_may_be_one_of_pydantics_urls():
    link = ResourceLink(uri=HttpUrl("https://shop.example/a"), name="a")
    assert link.uri == "https://shop.example/a"
