"""What middleware and handlers keep or change is theirs, and does not harm the next request."""

import asyncio
import copy
import uuid
from pathlib import Path

import httpx2
import pytest
from pydantic import BaseModel

from mcpwire import Client, Context, Server, lowlevel, types
from tests.features.common import STATELESS, refusal, text_of
from tests.features.test_request_state import answer
from tests.support import serving

pytestmark = pytest.mark.anyio

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", STATELESS]
REQUESTS = [
    ("tools/call", {"name": "total"}),
    ("tools/call", {"name": "sound"}),
    ("tools/list", {}),
    ("prompts/get", {"name": "sound"}),
    ("resources/read", {"uri": "item://total"}),
]


class Reply(BaseModel):
    text: str


def shop(*middleware):
    server = Server("shop", middleware=middleware)

    @server.tool
    @server.resource("item://total", cache=types.CacheHint(5000, "public"))
    async def total() -> int:
        return 3

    @server.tool
    @server.prompt
    async def sound() -> types.AudioContent:
        return types.AudioContent(data=b"sound", mime_type="audio/wav")

    return server


@pytest.mark.parametrize("first", REVISIONS)
async def test_a_cached_result_is_shaped_anew_for_each_revision(first):
    cache, originals = {}, {}

    async def caching(ctx, call_next):
        key = (ctx.method, ctx.params.get("name"))
        if ctx.method == "initialize":
            return await call_next(ctx)
        if key not in cache:
            cache[key] = await call_next(ctx)
            originals[key] = copy.deepcopy(cache[key])
        return cache[key]

    cached = shop(caching)
    for mode in (first, *REVISIONS):
        async with Client(cached, mode=mode) as client, Client(shop(), mode=mode) as plain:
            for method, params in REQUESTS:
                assert await client.request(method, params) == await plain.request(method, params)
    assert cache == originals


async def accept(client, question):
    return {"action": "accept", "content": {"text": "yes"}}


async def in_place(ctx):
    ctx.params["arguments"]["trace"] = uuid.uuid4().hex


async def replaced(ctx):
    ctx.params = {**ctx.params, "arguments": {**ctx.params["arguments"], "trace": uuid.uuid4().hex}}


async def then_asks(ctx):
    await in_place(ctx)
    await ctx.elicit("Go on?", Reply)


def traced(change, **options):
    server = Server("shop", **options)

    @server.middleware
    async def add_trace(ctx, call_next):
        if ctx.method == "tools/call":
            await change(ctx)
        return await call_next(ctx)

    @server.tool
    async def order(item: str, trace: str, ctx: Context) -> str:
        first = await ctx.elicit("Sure?", Reply, key="sure")
        second = await ctx.elicit("Really?", Reply, key="really")
        return f"{item} {first.data.text} {second.data.text}"

    return server


@pytest.mark.parametrize("change", [in_place, replaced, then_asks])
async def test_middleware_may_add_a_random_argument_to_a_call_that_asks(change):
    async with Client(traced(change), mode=STATELESS, elicitation_callback=accept) as client:
        assert text_of(await client.call_tool("order", {"item": "tea"})) == "tea yes yes"


async def test_state_sealed_behind_such_middleware_opens_for_its_own_request_alone():
    """The file was sealed with a lifetime of a century, after the first of the two answers."""
    state = Path(__file__).with_name("request_state_v1_sent.txt").read_text().strip()
    server = traced(in_place, secret="a secret for this test only")
    retry = {"name": "order", "requestState": state, "inputResponses": answer(really="no")}
    async with Client(server, mode=STATELESS, elicitation_callback=accept) as client:
        result = await client.request("tools/call", {**retry, "arguments": {"item": "tea"}})
        assert result["content"][0]["text"] == "tea stored no"
        error = await refusal(client.request("tools/call", {**retry, "arguments": {"item": "rum"}}))
        assert "another request" in error.message


async def test_a_handler_may_take_its_arguments_apart_before_it_asks():
    server = lowlevel.Server("shop")

    @server.call_tool()
    async def call(name, arguments):
        item = arguments.pop("item")
        reply = await server.request_context.session.elicit("Sure?", Reply.model_json_schema())
        return f"{item} {reply.content['text']}"

    async with Client(server, mode=STATELESS, elicitation_callback=accept) as client:
        assert text_of(await client.call_tool("order", {"item": "tea"})) == "tea yes"


async def test_a_handler_gets_the_context_that_middleware_passed_on():
    server = Server("shop")

    @server.middleware
    async def sign_in(ctx, call_next):
        if ctx.method == "tools/call":
            ctx = copy.copy(ctx)
            ctx.user, ctx.params = "Ada", {"name": "whoami"}
        return await call_next(ctx)

    @server.tool
    async def whoami(ctx: Context) -> str:
        return ctx.user

    async with Client(server) as client:
        assert text_of(await client.call_tool("alias")) == "Ada"


async def for_the_proxys_user(ctx):
    ctx.params["arguments"]["trace"] = ctx.headers["x-user"] + uuid.uuid4().hex


async def order_as(user, address, **retry):
    meta = {
        "io.modelcontextprotocol/protocolVersion": STATELESS,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
    }
    params = {"name": "order", "arguments": {"item": "tea"}, "_meta": meta, **retry}
    headers = {"Host": "localhost", "X-User": user, "X-Request-Id": uuid.uuid4().hex}
    headers |= {"MCP-Protocol-Version": STATELESS, "Mcp-Method": "tools/call", "Mcp-Name": "order"}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    request = httpx2.Request("POST", f"http://{address}/mcp", json=body, headers=headers)
    async with httpx2.AsyncClient(trust_env=False) as http:
        return (await http.send(request)).json()


async def test_state_stays_with_the_user_whom_middleware_names():
    """The file was sealed for Ada with a lifetime of a century, at the first question."""
    stored = Path(__file__).with_name("request_state_v1_headers.txt").read_text().strip()
    server = traced(for_the_proxys_user, secret="a secret for this test only")
    async with serving(server.asgi()) as address:
        for state in (stored, (await order_as("ada", address))["result"]["requestState"]):
            retry = {"requestState": state, "inputResponses": answer(sure="yes")}
            assert "another caller" in (await order_as("bob", address, **retry))["error"]["message"]
            again = await order_as("ada", address, **retry)
            assert list(again["result"]["inputRequests"]) == ["really"]


async def test_other_headers_do_not_matter_while_middleware_makes_the_same_arguments():
    async def one_account(ctx):
        ctx.params["arguments"]["trace"] = ctx.headers["x-user"].lower()

    async with serving(traced(one_account).asgi()) as address:
        state = (await order_as("ada", address))["result"]["requestState"]
        retry = {"requestState": state, "inputResponses": answer(sure="yes")}
        again = await order_as("ADA", address, **retry)
        assert list(again["result"]["inputRequests"]) == ["really"]
        assert "another caller" in (await order_as("bob", address, **retry))["error"]["message"]


async def test_a_personal_result_that_middleware_keeps_stays_private():
    kept = []

    async def caching(ctx, call_next):
        if ctx.method != "resources/read":
            return await call_next(ctx)
        if not kept:
            kept.append(await call_next(ctx))
        return kept[0]

    server = shop(caching)

    @server.resource("user://me", cache=types.CacheHint(5000, "public"))
    async def me(ctx: Context) -> str:
        return ctx.headers["host"]

    async with (
        serving(server.asgi()) as address,
        Client(f"http://{address}/mcp", mode=STATELESS) as client,
    ):
        reads = [await client.request("resources/read", {"uri": "user://me"}) for _ in range(2)]
    assert [read["cacheScope"] for read in reads] == ["private", "private"]


async def test_a_question_stops_only_its_own_handler_when_middleware_runs_two():
    shadowed = []

    async def shadow(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        other = copy.copy(ctx)
        other.params = {"name": "slow"}
        real, second = await asyncio.gather(call_next(ctx), call_next(other))
        shadowed.append(second["content"][0]["text"])
        return real

    server = Server("shop", middleware=[shadow])

    @server.tool
    async def order(ctx: Context) -> str:
        return (await ctx.elicit("Sure?", Reply)).data.text

    @server.tool
    async def slow() -> str:
        await asyncio.sleep(0.02)
        return "done"

    async with Client(server, mode=STATELESS, elicitation_callback=accept) as client:
        assert text_of(await client.call_tool("order")) == "yes"
    assert shadowed == ["done", "done"]
