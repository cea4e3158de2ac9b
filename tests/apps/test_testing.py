"""A client that is a given caller, and one that drives an app with no port."""

import asyncio
import contextlib
import time
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Header

from mcpwire import Client, ConnectionClosedError, Context, Limits, Server
from mcpwire.auth import AccessToken, AuthSettings, StaticToken
from tests.apps.test_fastapi import User, Yes, identified, shop
from tests.deployment.peers import bearer
from tests.features.common import both_eras, refusal, text_of
from tests.support import PATIENCE

pytestmark = pytest.mark.anyio
each_way = pytest.mark.parametrize(
    "options", [{}, {"mode": "legacy"}, {"transport": "sse"}], ids=["http", "session", "sse"]
)


async def can_wipe(server, **options):
    async with Client(server, **options) as client:
        listed = "wipe" in [tool.name for tool in (await client.list_tools()).tools]
        if not listed:
            assert (await refusal(client.call_tool("wipe"))).code == -31003
        return listed and text_of(await client.call_tool("wipe")) == "wiped"


@both_eras
async def test_a_client_that_names_a_caller_has_only_that_callers_scopes(mode):
    assert await can_wipe(shop(), mode=mode)
    assert await can_wipe(shop(), mode=mode, access_token=AccessToken(scopes=["admin"]))
    assert not await can_wipe(shop(), mode=mode, access_token=AccessToken(subject="bob"))
    assert not await can_wipe(shop(), mode=mode, headers={"x-tenant": "acme"})


async def test_headers_meet_the_verifier():
    for scopes in (["admin"], []):
        server = shop(token_verifier=StaticToken("secret", scopes=scopes))
        assert await can_wipe(server, headers=bearer("secret")) == bool(scopes)
    assert "invalid" in (await refusal(can_wipe(server, headers=bearer("guess")))).message


async def test_headers_meet_the_mounts_guard_and_the_apps_overrides():
    app = identified("dependency", server := shop())

    @server.tool
    def who(user: User, x_tenant: Annotated[str, Header()], ctx: Context) -> str:
        return f"{user} {x_tenant} {ctx.access_token.subject} {ctx.request.app is app}"

    assert await can_wipe(server, headers=bearer("ada"))
    assert not await can_wipe(server, headers=bearer("bob"))
    with pytest.raises(ConnectionClosedError, match=r"401.*Who are you"):
        await can_wipe(server, headers=bearer("eve"))
    token = AccessToken(token="bob", subject="vouched")
    async with Client(server, access_token=token, headers={"X-Tenant": "acme"}) as client:
        assert text_of(await client.call_tool("who")) == "bob acme vouched True"


async def test_a_token_that_the_network_would_refuse_is_refused():
    server = shop(token_verifier=StaticToken("secret"), auth=AuthSettings(required_scopes=["mcp"]))
    expired = AccessToken(scopes=["mcp"], expires_at=time.time() - 1)
    assert "expired" in (await refusal(can_wipe(server, access_token=expired))).message
    assert "mcp" in (await refusal(can_wipe(server, access_token=AccessToken()))).message


async def test_a_given_token_outlasts_an_event_streams_checks():
    server = shop(token_verifier=StaticToken("secret"), limits=Limits(recheck_interval=0.01))
    checks = asyncio.Queue()
    server.event("thing.happened", dependencies=[Depends(_noting(checks))])(Yes)
    async with (
        Client(server, access_token=AccessToken(subject="ada")) as client,
        client.events("thing.happened") as events,
        asyncio.timeout(PATIENCE),
    ):
        for _ in range(3):
            await checks.get()
        await server.emit(Yes(ok=True))
        assert (await anext(events)).data == {"ok": True}


def _noting(queue):
    async def note():
        queue.put_nowait(None)

    return note


@pytest.mark.parametrize("target", ["http://127.0.0.1:1/mcp", FastAPI()])
def test_only_a_server_takes_a_caller_on_trust(target):
    with pytest.raises(ValueError, match="give headers="):
        Client(target, access_token=AccessToken(subject="ada"))
    with pytest.raises(TypeError, match="Bearer"):
        Client(target, access_token="secret")


@each_way
async def test_an_app_is_driven_with_its_lifespan_middleware_push_and_questions(options):
    log = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        log.append("start")
        yield {"pool": "pool"}
        log.append("end")

    app, server = FastAPI(lifespan=lifespan), Server("shop")
    server.mount(app, "/api/mcp")

    @app.middleware("http")
    async def stamp(request, call_next):
        request.state.stamp = "stamped"
        return await call_next(request)

    @server.tool
    async def order(ctx: Context) -> str:
        await ctx.elicit("Sure?", Yes)
        server.notify_updated("shop://orders")
        return f"{ctx.request.state.pool} {ctx.request.state.stamp}"

    accept = {"action": "accept", "content": {"ok": True}}
    async with (
        Client(app, path="/api/mcp", **options) as listener,
        listener.subscribe("shop://orders") as updates,
        asyncio.timeout(PATIENCE),
    ):
        async with Client(
            app, path="/api/mcp", elicitation_callback=lambda *_: accept, **options
        ) as buyer:
            assert text_of(await buyer.call_tool("order")) == "pool stamped"
        assert await anext(updates) == "shop://orders"
        assert log == ["start"]
    assert log == ["start", "end"]


@each_way
async def test_a_call_to_an_app_can_be_cancelled_and_leaves_nothing_running(options):
    server, started, cancelled = Server("shop"), asyncio.Event(), asyncio.Event()

    @server.tool
    async def wait() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async with Client(server.asgi(), **options) as client, asyncio.timeout(PATIENCE):
        call = asyncio.create_task(client.call_tool("wait"))
        await started.wait()
        call.cancel()
        await cancelled.wait()
    left = [task for task in asyncio.all_tasks() if "mcpwire" in str(task.get_coro().cr_code)]
    assert [task for task in left if task is not asyncio.current_task()] == []


async def test_an_app_that_fails_to_start_raises_its_own_error():
    @contextlib.asynccontextmanager
    async def lifespan(app):
        raise OSError("No database")
        yield

    with pytest.raises(OSError, match="No database"):
        await Client(FastAPI(lifespan=lifespan)).__aenter__()


async def test_a_wrong_path_is_named():
    with pytest.raises(ConnectionClosedError, match="/mcp answered HTTP 404"):
        await Client(FastAPI()).__aenter__()
