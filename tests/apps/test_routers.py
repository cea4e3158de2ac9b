"""Routers, included servers, and entries that exist only for some callers."""

import asyncio
import contextlib
from typing import Annotated, Literal

import pytest
from fastapi import HTTPException
from pydantic import BaseModel

from mcpwire import Client, Context, Depends, Limits, Router, Server, ToolError, get_context
from mcpwire.auth import AccessToken, StaticToken
from mcpwire.types import ListResourcesResult, PromptReference, Resource
from tests.features.common import both_eras, refusal, text_of
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio
ADA, BOB = AccessToken(subject="ada", scopes=["a", "b"]), AccessToken(subject="bob", scopes=["a"])


class Changed(BaseModel):
    number: int = 0


def is_ada(ctx):
    return ctx.access_token.subject == "ada"


def stocked(router):
    """One of everything that a request can name."""
    router.add_tool(lambda: "tool", name="tool")
    router.add_resource("shop://fixed", lambda: "fixed")
    router.add_resource("item://{id}", lambda id: id, list=lambda: ["item://1"])
    router.method("shop/stats")(lambda ctx: {})
    router.event("shop.changed")(Changed)

    @router.prompt
    def prompt(size: Literal["big"] = "big") -> str:
        return size

    return router


ARGUMENT = {"name": "size", "value": ""}
HOOK = {"mode": "webhook", "url": "https://127.0.0.1:1/hook"}
USES = [
    ("tools/call", {"name": "tool"}),
    ("prompts/get", {"name": "prompt"}),
    ("resources/read", {"uri": "shop://fixed"}),
    ("resources/read", {"uri": "item://1"}),
    (
        "completion/complete",
        {"ref": {"type": "ref/prompt", "name": "prompt"}, "argument": ARGUMENT},
    ),
    (
        "completion/complete",
        {"ref": {"type": "ref/resource", "uri": "item://{id}"}, "argument": ARGUMENT},
    ),
    ("shop/stats", {}),
]
EVENT_USES = [(f"events/{verb}", {"name": "shop.changed"}) for verb in ("poll", "stream")]
LISTS = [f"{kind}/list" for kind in ("tools", "prompts", "resources", "resources/templates")]


async def outcome(client, method, params=None):
    try:
        return await client.request(method, params)
    except Exception as error:
        return error.code, error.message, error.data


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def test_options_add_up_through_nested_routers():
    order = []

    def noting(name):
        return [Depends(lambda: order.append(name))]

    inner = Router(prefix="inner", tags=["i"], dependencies=noting("inner"))
    outer, server = Router(scopes=["a"]), Server("shop", dependencies=noting("server"))
    inner.add_tool(
        lambda: "ok", name="tool", tags={"t"}, meta={"k": 1}, dependencies=noting("tool")
    )
    inner.add_prompt(lambda: "ok", name="prompt")
    inner.add_resource("shop://fixed", lambda: "ok")
    outer.include(inner, scopes=["b"], dependencies=noting("include"))
    server.include(outer, prefix="outer", tags="o")

    async with Client(server, access_token=ADA) as ada:
        [tool] = (await ada.list_tools()).tools
        assert (tool.name, tool.meta) == ("outer_inner_tool", {"k": 1, "tags": ["i", "o", "t"]})
        assert server.get_tool(tool.name) == tool
        assert text_of(await ada.call_tool(tool.name)) == "ok"
        assert order == ["server", "include", "inner", "tool"]
        assert (await ada.get_prompt("outer_inner_prompt")).messages
        assert (await ada.read_resource("shop://fixed")).contents
    async with Client(server, access_token=BOB) as bob:
        assert await names(bob) == []
        assert (await refusal(bob.call_tool(tool.name))).data == {"requiredScopes": ["a", "b"]}
    assert inner.get_tool("tool").meta["tags"] == ["i", "t"]
    assert server.get_tool("tool") is server.get_tool(["tool"]) is None


async def test_later_changes_reach_every_place_that_it_is_included():
    router, server, heard = Router(), Server("shop"), []
    for prefix in ("v1", "v2"):
        server.include(router, prefix=prefix)
    async with Client(server, message_handler=lambda method, _: heard.append(method)) as client:
        router.add_tool(lambda: "ok", name="late")
        await until(lambda: "notifications/tools/list_changed" in heard)
        assert await names(client) == ["v1_late", "v2_late"]
        server.remove_tool("v1_late")
        server.add_tool(lambda: "own", name="v1_late")
        router.remove_tool("late")
        assert await names(client) == ["v1_late"]


def test_a_clash_changes_nothing():
    router, server = Router(), Server("shop")
    server.add_tool(lambda: 1, name="taken")
    router.add_tool(lambda: 1, name="free")
    router.add_tool(lambda: 1, name="taken")
    with pytest.raises(ValueError, match="'taken' is already registered; give it a prefix"):
        server.include(router)
    assert server.get_tool("free") is None
    server.include(router, prefix="r")
    server.add_tool(lambda: 1, name="r_late")
    with pytest.raises(ValueError, match="r_late"):
        router.add_tool(lambda: 1, name="late")
    assert router.get_tool("late") is None


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"prefix": "/billing"}, "not a path"),
        ({"prefix": "two words"}, "must match"),
        ({"namespace": "a"}, "no option namespace"),
        ({"visible": True}, "visible must be a function"),
        ({"dependencies": [is_ada]}, r"takes Depends\(function\)"),
    ],
)
def test_a_wrong_option_is_named(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Server("shop").include(stocked(Router()), **options)


def test_routers_cannot_form_a_circle():
    first, second = Router(), Router()
    first.include(second)
    with pytest.raises(ValueError, match="cannot include itself"):
        second.include(first)


@both_eras
async def test_what_is_hidden_is_in_every_method_as_if_it_did_not_exist(mode):
    def other():
        server = Server("shop")
        server.event("other.changed")(type("Other", (Changed,), {}))
        return server

    hiding, empty, router = other(), other(), stocked(Router(scopes=["b"]))

    @router.middleware
    async def gives_it_away(ctx, call_next):
        raise ToolError("You found it")

    hiding.include(router, visible=is_ada)
    requests = [*USES, *((method, {}) for method in LISTS)]
    if mode == "2026-07-28":
        webhook = {"name": "shop.changed", "delivery": HOOK}
        requests += [*EVENT_USES, ("events/list", {})]
        requests += [("events/subscribe", webhook), ("events/unsubscribe", webhook)]
    async with (
        Client(hiding, mode=mode, access_token=BOB) as bob,
        Client(empty, mode=mode, access_token=BOB) as nobody,
        Client(hiding, mode=mode, access_token=ADA) as ada,
    ):
        for each in requests:
            assert await outcome(bob, *each) == await outcome(nobody, *each)
            assert await outcome(ada, *each) != await outcome(nobody, *each)


@both_eras
async def test_a_subscription_to_what_is_hidden_stands_and_hears_nothing(mode):
    server, router, watched = Server("shop"), stocked(Router(visible=is_ada)), []

    @router.watch("feed://{name}")
    async def feed(name):
        watched.append(name)
        yield

    server.include(router)
    async with (
        Client(server, mode=mode, access_token=BOB) as bob,
        contextlib.AsyncExitStack() as stack,
    ):
        uris = ["item://1", "feed://secret", "open://news"]
        updates = [await stack.enter_async_context(bob.subscribe(uri)) for uri in uris]
        hidden = [asyncio.create_task(anext(each)) for each in updates[:2]]
        for _ in range(2):
            for uri in uris:
                router.notify_updated(uri)
            assert await anext(updates[2]) == "open://news"
        assert [task.cancel() for task in hidden] == [True, True]
    assert watched == []


async def test_a_hidden_template_gives_way_to_the_next():
    server = Server("shop")
    server.add_resource("page://{name}", lambda name: "draft", visible=is_ada)
    server.add_resource("page://{+path}", lambda path: "public")
    for token, expected in [(ADA, "draft"), (BOB, "public")]:
        async with Client(server, access_token=token) as client:
            assert (await client.read_resource("page://home")).contents[0].text == expected


async def test_a_rule_runs_once_for_a_list_and_one_that_fails_hides(caplog):
    server, router, runs = Server("shop", limits=Limits(page_size=2)), Router(), []

    def unknown():
        raise HTTPException(401)

    async def counted(who: Annotated[int, Depends(lambda: runs.append(1))]):
        return True

    def refused(who: Annotated[int, Depends(unknown)]):
        return True

    server.add_tool(lambda: 1, name="refused", visible=refused)
    server.add_tool(lambda: 1, name="broken", visible=lambda ctx: 1 / 0)
    for name in "ab":
        router.add_tool(lambda: 1, name=name)
    server.include(router, visible=counted)
    async with Client(server) as client:
        page = await client.request("tools/list")
    assert ([tool["name"] for tool in page["tools"]], runs) == (["a", "b"], [1])
    assert page["cacheScope"] == "private" and "nextCursor" not in page
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


@both_eras
async def test_a_routers_dependencies_guard_every_use(mode):
    def admins_only(ctx: Context):
        if not is_ada(ctx):
            raise HTTPException(403, "Admins only")

    server = Server("shop")
    server.include(stocked(Router()), dependencies=[Depends(admins_only)])
    async with Client(server, mode=mode, access_token=BOB) as bob:
        assert text_of(await bob.call_tool("tool"), error=True) == "Admins only"
        for each in USES[1:] + (EVENT_USES if mode == "2026-07-28" else []):
            assert (await outcome(bob, *each))[1] == "Admins only"
        assert (await refusal(bob.subscribe("item://1").__aenter__())).message == "Admins only"
        assert [each.uri for each in (await bob.list_resources()).resources] == ["shop://fixed"]


@both_eras
async def test_a_routers_hooks_keep_to_its_own_entries(mode):
    server, router, seen = Server("shop"), stocked(Router()), []
    server.add_tool(lambda: "own", name="own")
    server.add_prompt(lambda size: size, name="own")
    server.include(router, prefix="r")
    router.on_subscribe(lambda uri, ctx: False)
    router.completion(lambda ref, argument, context: [f"router {ref.name}"])
    server.completion(lambda ref, argument, context: [f"server {ref.name}"])

    def noting(who):
        async def layer(ctx, call_next):
            if ctx.method == "tools/call":
                seen.append(f"{who} {ctx.params['name']}")
            return await call_next(ctx)

        return layer

    router.middleware(noting("router"))
    server.middleware(noting("server"))
    async with Client(server, mode=mode) as client:
        assert [text_of(await client.call_tool(n)) for n in ("own", "r_tool")] == ["own", "tool"]
        assert seen == ["server own", "server r_tool", "router tool"]
        for name, expected in [("own", "server own"), ("r_prompt", "router prompt")]:
            found = await client.complete(PromptReference(name=name), ARGUMENT)
            assert found.completion.values == [expected]
        assert "refused" in (await refusal(client.subscribe("item://1").__aenter__())).message
        async with client.subscribe("other://1"):
            pass


@both_eras
async def test_a_question_passes_through_a_routers_middleware(mode):
    server, router = Server("shop"), Router()
    server.include(router, prefix="r")

    @router.middleware
    async def asks_first(ctx, call_next):
        await ctx.elicit("First?", Changed)
        return await call_next(ctx)

    @router.tool
    async def tool(ctx: Context) -> int:
        return (await ctx.elicit("Second?", Changed)).data.number

    accept = {"action": "accept", "content": {"number": 7}}
    async with Client(server, mode=mode, elicitation_callback=lambda *_: accept) as client:
        assert text_of(await client.call_tool("r_tool")) == "7"


async def test_an_included_server_brings_its_lifespan_and_its_push():
    log = []

    def living(name):
        async def lifespan(server):
            log.append(f"start {server.name}")
            yield name
            log.append(f"end {server.name}")

        return lifespan

    def state(ctx: Context):
        return ctx.lifespan_context

    def outer_state(ctx: Context):
        log.append(f"guard saw {ctx.lifespan_context}")

    outer, inner = Server("outer", lifespan=living("O")), Server("inner", lifespan=living("I"))
    inner.event("inner.changed")(Changed)

    @inner.middleware
    async def layer(ctx, call_next):
        log.append(f"middleware saw {ctx.lifespan_context}")
        return await call_next(ctx)

    @inner.tool
    async def look(ctx: Context, needed: Annotated[str, Depends(state)]) -> str:
        inner.notify_updated("inner://state")
        await inner.emit(Changed(number=3))
        seen = (ctx, get_context(), inner, outer)
        return needed + "".join(each.lifespan_context for each in seen)

    outer.add_tool(state)
    outer.include(inner, prefix="in", dependencies=[Depends(outer_state)])
    async with (
        Client(outer) as client,
        client.subscribe("inner://state") as updates,
        client.events("inner.changed") as events,
        asyncio.timeout(PATIENCE),
    ):
        assert log[:2] == ["start outer", "start inner"]
        log.clear()
        assert text_of(await client.call_tool("in_look")) == "IIIIO"
        assert text_of(await client.call_tool("state")) == "O"
        assert await anext(updates) == "inner://state"
        assert (await anext(events)).data == {"number": 3}
        with pytest.raises(RuntimeError, match="include it before the start"):
            outer.include(Server("late", lifespan=living("L")))
    assert log == ["middleware saw I", "guard saw O", "end inner", "end outer"]
    async with Client(inner) as alone:
        assert await names(alone) == ["look"]


def test_an_included_server_cannot_lose_its_protection_in_silence():
    with pytest.raises(ValueError, match="has its own token_verifier"):
        Server("outer").include(Server("inner", token_verifier=StaticToken("secret")))
    inner = Server("inner")
    inner.custom_route("/export")(lambda request: None)
    with pytest.raises(ValueError, match="/export is open to all"):
        Server("outer").include(inner, scopes=["admin"])


async def test_templates_list_their_resources_by_cursor_for_each_caller():
    server, rows = Server("shop", limits=Limits(page_size=3)), {"ada": range(7), "bob": range(0)}

    def mine(ctx: Context):
        return rows[ctx.access_token.subject]

    async def orders(numbers: Annotated[range, Depends(mine)], cursor: int = 0):
        page = numbers[cursor : cursor + 2]
        return ListResourcesResult(
            resources=[Resource(uri=f"order://{number}", name="order") for number in page],
            next_cursor=str(cursor + 2) if cursor + 2 < len(numbers) else None,
        )

    fixed = [f"fixed://{number}" for number in range(4)]
    for uri in fixed:
        server.add_resource(uri, lambda: "")
    server.add_resource("order://{n}", lambda n: n, list=orders, mime_type="text/csv")
    server.add_resource("paid://{n}", lambda n: n, list=lambda: ["paid://1"], scopes=["b"])
    server.add_resource("note://{n}", lambda n: n, list=lambda: [{"uri": "note://1", "name": "n"}])
    async with Client(server, access_token=ADA) as ada, Client(server, access_token=BOB) as bob:
        listed = (await ada.list_resources()).resources
        orders = [f"order://{number}" for number in range(7)]
        assert [each.uri for each in listed] == [*fixed, *orders, "paid://1", "note://1"]
        assert listed[4].mime_type == "text/csv"
        assert [each.uri for each in (await bob.list_resources()).resources] == [*fixed, "note://1"]
        for cursor in ("t.", "t.!", "t.WzEsMl0=", "t.WyJvcmRlcjovL3tufSIsIngiXQ=="):
            error = await refusal(ada.request("resources/list", {"cursor": cursor}))
            assert (error.code, error.message[:14]) == (-32602, "Invalid cursor")
