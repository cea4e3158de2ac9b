"""What the caller reads of an exception, and refusals for coming too often."""

import asyncio
import contextlib

import pytest
from fastapi import HTTPException

from mcpwire import Client, MCPError, RateLimit, RateLimitError, Router, Server, ToolError, lowlevel
from mcpwire.auth import AccessToken
from mcpwire.types import CallToolResult, TextContent
from tests.deployment.cluster import Cluster
from tests.deployment.peers import WAYS, Peer, client, http, stateless
from tests.features.common import both_eras, refusal, text_of
from tests.support import serving

pytestmark = pytest.mark.anyio
GENERIC = "The tool fail failed with an internal error"


class BadRef(LookupError):
    pass


def failing(server, error):
    def fail():
        raise error

    if isinstance(server, lowlevel.Server):
        server.call_tool()(lambda name, arguments: fail())
        server.read_resource()(lambda uri: fail())
        server.get_prompt()(lambda name, arguments: fail())
    else:
        server.add_tool(fail)
        server.add_resource("a://b", fail)
        server.add_prompt(fail)
    return server


async def texts(server):
    async with Client(server) as peer:
        return [
            text_of(await peer.call_tool("fail"), error=True),
            (await refusal(peer.read_resource("a://b"))).message,
            (await refusal(peer.get_prompt("fail"))).message,
        ]


each_server = pytest.mark.parametrize(
    "kind", [Server, lowlevel.Server], ids=["decorators", "table"]
)


@each_server
@pytest.mark.parametrize(
    ("error", "read"),
    [
        (BadRef("Ref 'nope' did not resolve"), "Ref 'nope' did not resolve"),
        (KeyError("No such ref"), "No such ref"),
        (IndexError(), "IndexError"),
        (ExceptionGroup("tasks", [BadRef("Inside")]), "Inside"),
        (HTTPException(409, "Taken"), "Taken"),
    ],
)
async def test_an_exposed_error_reaches_the_caller(kind, error, read):
    assert await texts(failing(kind("test", expose_errors=(LookupError,)), error)) == [read] * 3


@each_server
async def test_any_other_stays_on_the_server(kind, caplog):
    server = failing(kind("test", expose_errors=LookupError), OSError("/etc/secret"))
    assert await texts(server) == [GENERIC, "Internal error", "Internal error"]
    assert caplog.text.count("OSError: /etc/secret") == 3


@each_server
@pytest.mark.parametrize(
    ("error", "read"),
    [
        (BadRef("x"), "nearest x"),
        (ValueError("x"), "widest x"),
        (KeyError("own text"), "own text"),
        (ToolError("meant"), "meant"),
        (HTTPException(400, "meant"), "meant"),
    ],
)
async def test_the_nearest_class_decides(kind, error, read):
    server = failing(kind("test", expose_errors=[LookupError]), error)
    server.exception_handler(BadRef)(lambda ctx, error: f"nearest {error}")
    server.exception_handler(Exception)(lambda ctx, error: f"widest {error}")
    assert await texts(server) == [read] * 3


async def test_what_a_handler_may_answer(caplog):
    server, answers = failing(Server("test"), BadRef()), []

    @server.exception_handler(BadRef)
    async def handler(ctx, error):
        if isinstance(answers[-1], Exception):
            raise answers[-1]
        return answers[-1]

    async def call(answer):
        answers.append(answer)
        return await peer.call_tool("fail")

    async with Client(server) as peer:
        whole = CallToolResult(content=[TextContent(text="whole")], structured_content={"a": 1})
        result = await call(whole)
        assert (text_of(result, error=True), result.structured_content) == ("whole", {"a": 1})
        assert (await refusal(call(MCPError(4001, "own")))).code == 4001
        for answer in (None, OSError("the handler's secret"), {"detail": "a response"}):
            assert text_of(await call(answer), error=True) == GENERIC
    assert "handler() must return text, a CallToolResult or None, not dict" in caplog.text


async def test_a_routers_rules_keep_to_its_entries():
    inner = failing(Server("inner", expose_errors=[BadRef]), BadRef("shown"))
    router, outer = Router(), Server("outer")

    def fail():
        raise BadRef("hidden")

    router.add_tool(fail)
    router.exception_handler(LookupError)(lambda ctx, error: "the router's")
    outer.add_tool(fail)
    outer.include(inner, prefix="inner")
    outer.include(router, prefix="router")
    async with Client(outer) as peer:
        results = [await peer.call_tool(name) for name in ("fail", "inner_fail", "router_fail")]
        assert (await refusal(peer.read_resource("a://b"))).message == "shown"
    assert [text_of(each, error=True) for each in results] == [GENERIC, "shown", "the router's"]


async def test_a_handler_hears_of_an_exception_once_also_under_middleware():
    server, heard = failing(Server("test"), BadRef()), []
    server.exception_handler(BadRef)(lambda ctx, error: heard.append(ctx.method))

    @server.middleware
    async def passes(ctx, call_next):
        return await call_next(ctx)

    assert await texts(server) == [GENERIC, "Internal error", "Internal error"]
    assert heard == ["tools/call", "resources/read", "prompts/get"]


def test_only_exception_classes_can_be_exposed():
    with pytest.raises(TypeError, match="expose_errors takes exception classes"):
        Server("test", expose_errors=True)


@pytest.mark.parametrize(
    ("status", "code"), [(403, -31003), (404, -32002), (422, -32602), (502, -32603)]
)
async def test_a_status_becomes_the_nearest_code(status, code):
    async with Client(failing(Server("test"), HTTPException(status, "Why")), mode="legacy") as peer:
        error = await refusal(peer.read_resource("a://b"))
    assert (error.code, error.message) == (code, "Why")


@both_eras
async def test_middleware_can_return_a_tool_error_and_raise_an_exposed_one(mode):
    server = Server("test", expose_errors=[BadRef])

    @server.middleware
    async def closed(ctx, call_next):
        if ctx.method == "tools/call":
            return CallToolResult(content=[TextContent(text="Closed today")], is_error=True)
        if ctx.method == "prompts/get":
            raise BadRef("Not this one")
        return await call_next(ctx)

    async with Client(server, mode=mode) as peer:
        assert text_of(await peer.call_tool("any"), error=True) == "Closed today"
        assert (await refusal(peer.get_prompt("any"))).message == "Not this one"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "error",
    [RateLimitError(6.5, "Slow down"), HTTPException(429, "Slow down", {"Retry-After": "7"})],
)
async def test_middleware_can_refuse_for_a_while(way, error):
    server = Server("test")

    @server.middleware
    async def throttle(ctx, call_next):
        if ctx.method == "tools/call":
            await asyncio.sleep(0.01)
            raise error
        return await call_next(ctx)

    async with serving(server.asgi()) as address:
        async with Peer(way, address) as peer:
            reply = await peer.call("any")
            assert reply["error"]["message"] == "Slow down. Try again in 7 s"
            assert reply.get("status") == (429 if way.startswith("http") else None)
            assert "result" in await peer.request("tools/list")
        async with client(way, address) as ours:
            assert (await refusal(ours.call_tool("any"))).data == {"retryAfter": 7}
        async with http() as web:
            answer = await web.post(
                f"http://{address}/mcp", **stateless("tools/call", {"name": "a"})
            )
            assert answer.headers["retry-after"] == "7"


def limited(*arguments, redis=None, **options):
    server = Server("test", redis=redis, middleware=[RateLimit(*arguments, **options)])
    server.add_tool(lambda: "ok", name="tool")
    return server


async def passed(peer, count, name="tool"):
    calls = (peer.call_tool(name) for _ in range(count))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert all(each.code == -31001 for each in results if isinstance(each, Exception))
    return sum(not isinstance(each, Exception) for each in results)


def signed_in(server, name, **claims):
    return Client(server, access_token=AccessToken(subject=name, claims=claims))


async def test_each_caller_has_their_own_count():
    server = limited("3/hour; 100/day")
    async with signed_in(server, "ada") as ada, signed_in(server, "bob") as bob:
        assert [await passed(ada, 5), await passed(bob, 5)] == [3, 3]
        error = await refusal(ada.call_tool("tool"))
        assert 3500 < error.data["retryAfter"] <= 3600 and "3 per 1 hour" in error.message
        assert (await ada.list_tools()).tools


async def test_anonymous_callers_are_counted_by_their_address():
    inner = limited("2/hour").asgi()

    async def behind_a_proxy(scope, receive, send):
        address = dict(scope["headers"])[b"x-client"].decode()
        await inner({**scope, "client": (address, scope["client"][1])}, receive, send)

    async with serving(behind_a_proxy, lifespan="off") as address:
        for last, count in [(2, 2), (3, 2), (2, 0)]:
            async with client("http", address, headers={"X-Client": f"127.0.0.{last}"}) as peer:
                assert await passed(peer, 3) == count


async def test_waiting_as_told_is_enough():
    async with Client(limited("1/second")) as peer:
        with pytest.raises(MCPError) as caught:
            for _ in range(100):
                await peer.call_tool("tool")
        await asyncio.sleep(caught.value.data["retryAfter"] + 0.01)
        assert await passed(peer, 1) == 1


async def test_a_key_chooses_whose_count_it_is():
    server = limited("2/hour", key=lambda ctx: ctx.access_token.claims.get("tenant"))
    counts = []
    for name, claims in [("ada", {"tenant": "a"}), ("bob", {"tenant": "a"}), ("root", {})]:
        async with signed_in(server, name, **claims) as peer:
            counts.append(await passed(peer, 3))
    assert counts == [2, 0, 3]


async def test_processes_share_their_counts_and_keep_their_own_while_redis_is_down(caplog):
    def worker():
        server = Server("test", redis=cluster.url)
        for name in ("a", "b"):
            server.include(limited("5/hour"), prefix=name)
        return server

    async with contextlib.AsyncExitStack() as stack:
        cluster = stack.enter_context(Cluster())
        cluster.start_redis()
        peers = [await stack.enter_async_context(signed_in(worker(), "ada")) for _ in range(2)]
        for name in ("a_tool", "b_tool"):
            assert sum(await asyncio.gather(*(passed(peer, 10, name) for peer in peers))) == 5
        keys = cluster.db.keys("mcpwire:v1:test:rate:*")
        assert len(keys) == 2 and all(0 < cluster.db.ttl(key) <= 3600 for key in keys)
        with cluster.outage("frozen"):
            assert await passed(peers[0], 10, "a_tool") == 5
    assert caplog.text.count("each process counts its own") == 1


def test_a_rate_that_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match='like "60/minute"'):
        RateLimit("fast")
