import socket
from typing import Annotated

import jsonschema
import pytest
from pydantic import Field

from mcpwire import Client, Context, Limits, Server
from mcpwire.types import CacheHint, Icon, ToolAnnotations
from tests.features.common import SESSION, STATELESS, both_eras, refusal, text_of, try_tool

pytestmark = pytest.mark.anyio


def plain(a: int): ...
def starred(*items: int): ...
def open_ended(**extra): ...
def opaque(peer: socket.socket): ...
def opaque_result() -> socket.socket: ...
def unresolved(a: "Missing"): ...  # noqa: F821
def mirrored(a: Annotated[float, Field(json_schema_extra={"x-mcp-header": "A"})]): ...


def generator():
    yield


async def watcher(ctx: Context):
    yield


class Job: ...


def schema(**properties):
    return {"input_schema": {"type": "object", "properties": properties}}


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (starred, {}, "items"),
        (open_ended, {}, "extra"),
        (opaque, {}, "socket"),
        (opaque_result, {}, "structured_output=False"),
        (unresolved, {}, "Missing"),
        (generator, {}, "generator"),
        (Job, {}, "class"),
        (mirrored, {}, "x-mcp-header"),
        (plain, {"name": "two words"}, "name"),
        (plain, {"name": "taken"}, "already"),
        (plain, {"descripton": "x"}, "descripton"),
        (plain, {"title": 5}, "title"),
        (plain, {"timeout": -1}, "timeout"),
        (plain, {"meta": {"a": object()}}, "serializable"),
        (plain, {"icons": [{}]}, "src"),
        (plain, {"annotations": {"readOnlyHint": "perhaps"}}, "readOnlyHint"),
        (plain, {"structured_output": True}, "return type"),
        (plain, {"input_schema": {"type": "array"}}, "object"),
        (plain, schema(a={"type": "whole"}), "invalid"),
        (plain, schema(a={}, b={}), "'b'"),
        (plain, schema(), "'a'"),
        (plain, schema(a={"$ref": "#/$defs/none"}), "not in the schema"),
        (plain, {"output_schema": {"$schema": "urn:example:unknown"}}, "dialect"),
    ],
)
def test_a_mistake_in_a_tool_fails_at_once_and_names_the_function(function, options, reason):
    server = Server("test")
    server.add_tool(plain, name="taken")
    with pytest.raises((TypeError, ValueError), match=rf"{function.__name__}\(\).*{reason}"):
        server.tool(**options)(function)


@pytest.mark.parametrize(
    ("register", "function", "reason"),
    [
        (lambda s: s.resource, plain, "needs a URI"),
        (lambda s: s.resource("no-scheme/{a}"), plain, "scheme"),
        (lambda s: s.resource("a://fixed"), plain, "no variable"),
        (lambda s: s.resource("a://{a}/{b}"), plain, "no parameter"),
        (lambda s: s.resource("a://{a"), plain, "braces"),
        (lambda s: s.resource("a://{a}{b}"), plain, "begins"),
        (lambda s: s.resource("a://{+a}/{+b}/c"), plain, "ambiguous"),
        (lambda s: s.resource("a://{a}/{a}"), plain, "usable"),
        (lambda s: s.resource("a://x{?a}/y"), plain, "last"),
        (lambda s: s.resource("a://{a}", cache=60), plain, "CacheHint"),
        (lambda s: s.watch("a://{a}"), plain, "async generator"),
        (lambda s: s.watch("a://b"), watcher, "Context"),
        (lambda s: s.prompt, starred, "items"),
        (lambda s: s.completion, plain, "argument"),
        (lambda s: s.method("tools/call"), plain, "already"),
    ],
)
def test_other_mistakes_name_the_function_too(register, function, reason):
    with pytest.raises((TypeError, ValueError), match=rf"{function.__name__}\(\).*{reason}"):
        register(Server("test"))(function)


def test_a_name_given_by_position_to_add_tool_is_explained():
    with pytest.raises(TypeError, match="by keyword"):
        Server("test").add_tool("name")


WRITTEN = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"code": {"type": "string", "pattern": "^[0-9]+$"}},
    "properties": {
        "code": {"$ref": "#/$defs/code"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}], "title": "Count"},
        "tags": {"type": "array"},
    },
    "dependentRequired": {"tags": ["count"]},
    "unevaluatedProperties": False,
}


@pytest.mark.parametrize(
    ("arguments", "failed", "said"),
    [
        ({"code": "123"}, False, '{"code":"123"}'),
        ({"code": "1", "count": 1, "tags": "[2]"}, False, '"tags":[2]'),
        ({"code": "x"}, True, "code: "),
        ({"code": "1", "count": "5"}, True, "count: "),
        ({"code": "1", "tags": []}, True, "'count'"),
        ({"code": "1", "other": 1}, True, "'other'"),
        ({}, True, "code: Field required"),
    ],
)
async def test_a_hand_written_schema_is_published_untouched_and_enforced(arguments, failed, said):
    def tool(code, **rest):
        return {"code": code, **rest}

    listed, result = await try_tool(tool, arguments, input_schema=WRITTEN)
    assert listed.input_schema == WRITTEN
    assert said in text_of(result, error=failed)


@pytest.mark.parametrize(("mode", "structured"), [(SESSION, {"result": [1]}), (STATELESS, [1])])
async def test_a_hand_written_output_schema_is_enforced(mode, structured):
    written = {"type": "array", "items": {"type": "integer"}}
    tool, good = await try_tool(lambda: [1], mode=mode, output_schema=written)
    _, bad = await try_tool(lambda: ["a"], mode=mode, output_schema=written)
    assert good.structured_content == structured
    jsonschema.validate(structured, tool.output_schema)
    assert "output schema" in text_of(bad, error=True)


def test_a_remote_reference_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"
        with pytest.raises(ValueError, match="never fetched"):
            Server("test").add_tool(plain, **schema(a={"$ref": url}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@both_eras
async def test_titles_icons_annotations_and_meta_are_listed(mode):
    icon = Icon(src="data:image/png;base64,AAAA", mime_type="image/png")
    shown = {"title": "Title", "description": "Text", "icons": [icon], "meta": {"a/b": None}}
    server = Server("test", "2.0", "Be brief.", title="Test", icons=[icon])
    server.add_tool(plain, annotations=ToolAnnotations(read_only_hint=False), **shown)
    server.add_prompt(plain, **shown)
    server.add_resource("a://{a}", plain, **shown)
    server.add_resource("a://b", lambda: "", size=0, annotations={"priority": 0.5}, **shown)
    async with Client(server, mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        [prompt] = (await client.list_prompts()).prompts
        [template] = (await client.list_resource_templates()).resource_templates
        [resource] = (await client.list_resources()).resources
        assert (client.instructions, client.server_info.version) == ("Be brief.", "2.0")
        assert (client.server_info.title, client.server_info.icons) == ("Test", [icon])
    for entry in (tool, prompt, template, resource):
        assert {name: getattr(entry, name) for name in shown} == shown
    assert tool.annotations.readOnlyHint is False
    assert (resource.size, resource.annotations.priority) == (0, 0.5)


@both_eras
async def test_pages_keep_their_order_while_the_list_changes(mode):
    server = Server("test", limits=Limits(page_size=2))
    for name in "edcba":
        server.add_tool(plain, name=name)
    async with Client(server, mode=mode) as client:
        page = await client.request("tools/list")
        cursor, names = page["nextCursor"], [tool["name"] for tool in page["tools"]]
        server.remove_tool("d")
        server.remove_tool("e")
        server.add_tool(plain, name="f")
        while "nextCursor" in page:
            page = await client.request("tools/list", {"cursor": page["nextCursor"]})
            names += [tool["name"] for tool in page["tools"]]
        assert "".join(names) == "edcbaf"
        for wrong in (cursor, "é", "AAAA", 5, []):
            assert (await refusal(client.request("prompts/list", {"cursor": wrong}))).code == -32602


@both_eras
async def test_cache_hints_reach_only_stateless_clients(mode):
    server = Server("test", cache_hints={"tools/list": CacheHint(5000, "public")})
    server.add_resource("a://cached", lambda: "", cache=CacheHint(60, "public"))
    server.add_resource("a://fresh", lambda: "")
    async with Client(server, mode=mode) as client:
        results = [
            await client.request("tools/list"),
            await client.request("resources/read", {"uri": "a://cached"}),
            await client.request("resources/read", {"uri": "a://fresh"}),
        ]
    hints = [(result.get("ttlMs"), result.get("cacheScope")) for result in results]
    stateless = [(5000, "public"), (60, "public"), (0, "private")]
    assert hints == (stateless if mode == STATELESS else [(None, None)] * 3)
