"""A real app's dependencies, guards and users, on each network transport."""

import asyncio
import contextlib
import inspect
import json
import warnings
from contextvars import ContextVar
from typing import Annotated

import pytest
import websockets
from fastapi import (
    APIRouter,
    BackgroundTasks,
    Cookie,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Request,
    Security,
)
from fastapi.responses import PlainTextResponse
from fastapi.security import APIKeyQuery, OAuth2PasswordBearer, SecurityScopes
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

import mcpwire
from mcpwire import Client, ConnectionClosedError, Context, Limits, MCPError, Server
from mcpwire.auth import AccessToken
from tests.deployment.cluster import Cluster
from tests.deployment.peers import WAYS, Peer, bearer, client, http, request, stateless, text
from tests.features.common import refusal, text_of
from tests.support import PATIENCE, serving, until

pytestmark = pytest.mark.anyio
each_way = pytest.mark.parametrize("way", WAYS)
USERS = {"ada": ["admin"], "bob": []}


async def login(token: Annotated[str, Depends(OAuth2PasswordBearer("token"))]) -> str:
    if token not in USERS:
        raise HTTPException(401, "Who are you?", {"WWW-Authenticate": "Bearer realm=shop"})
    return token


User = Annotated[str, Depends(login)]


def as_caller(user: User) -> AccessToken:
    return AccessToken(subject=user, scopes=USERS[user])


class ByBearer(AuthenticationBackend):
    async def authenticate(self, connection):
        name = connection.headers.get("authorization", "").removeprefix("Bearer ")
        return (AuthCredentials(USERS[name]), SimpleUser(name)) if name in USERS else None


class Yes(BaseModel):
    ok: bool


def shop(**options):
    server = Server("shop", **options)
    server.add_tool(lambda: "open", name="open")
    server.add_tool(lambda: "wiped", name="wipe", scopes=["admin"])
    return server


def identified(how, server):
    app = FastAPI()
    if how == "middleware":
        app.add_middleware(AuthenticationMiddleware, backend=ByBearer())
        server.mount(app, identify=True)
    else:
        server.mount(app, dependencies=[Depends(as_caller)])
    return app


each_sign_in = pytest.mark.parametrize("how", ["dependency", "middleware"])


@each_way
async def test_the_apps_own_dependencies_just_work(way):
    app, server, log = FastAPI(), Server("shop"), []
    app.state.region = "north"
    server.mount(app, "/{shop}/mcp")

    def database(request: Request):
        log.append("open")
        request.state.db = "db"
        yield f"{request.app.state.region} db"
        log.append("close")

    def allowed(wanted: SecurityScopes, user: User, db: Annotated[str, Depends(database)]):
        if not set(wanted.scopes) <= set(USERS[user]):
            raise HTTPException(403, {"needs": wanted.scopes})
        return user

    def where(shop: str, key: Annotated[str, Security(APIKeyQuery(name="key"))]):
        return f"{shop} {key}"

    @server.tool
    def look(
        user: Annotated[str, Security(allowed, scopes=["admin"])],
        db: Annotated[str, Depends(database)],
        place: Annotated[str, Depends(where)],
        x_tenant: Annotated[str, Header()],
        request: Request,
        ctx: Context,
        theme: str = Cookie(),
    ) -> str:
        return (
            f"{user}, {db}, {place}, {x_tenant}, {theme}, {request.state.db}{ctx.request.state.db}"
        )

    def connect(address, **headers):
        scheme, tail = "ws" if way.startswith("ws") else "http", "/sse" if way == "sse" else ""
        mode = "legacy" if "-" in way or way == "sse" else "auto"
        url = f"{scheme}://{address}/soho/mcp{tail}?key=k%201"
        return Client(
            url, mode=mode, headers={"X-Tenant": "acme", "Cookie": "theme=dark"} | headers
        )

    async with serving(app) as address:
        async with connect(address, **bearer("ada")) as ada:
            assert (await ada.list_tools()).tools[0].input_schema["properties"] == {}
            assert (
                text_of(await ada.call_tool("look")) == "ada, north db, soho k 1, acme, dark, dbdb"
            )
            assert log[-1] == "close" and log.count("open") == log.count("close")
            app.dependency_overrides[database] = lambda request=Depends(login): "fake"
            app.dependency_overrides[allowed] = lambda: "eve"
            server.add_tool(lambda user=Depends(allowed), db=Depends(database): user + db, name="f")
            assert text_of(await ada.call_tool("f")) == "evefake"
            app.dependency_overrides = {}
        async with connect(address, **bearer("bob")) as bob:
            assert text_of(await bob.call_tool("look"), error=True) == '{"needs":["admin"]}'
        async with connect(address) as nobody:
            assert text_of(await nobody.call_tool("look"), error=True) == "Not authenticated"
        async with connect(address, **bearer("ada"), Cookie="") as forgetful:
            problem = text_of(await forgetful.call_tool("look"), error=True)
            assert problem == "cookie theme: Field required"


async def test_the_endpoints_url_cannot_stand_in_for_a_templates_variable():
    app, server = FastAPI(), Server("shop")
    server.mount(app, "/{shop}/mcp")

    def where(shop: str, tenant: str):
        return f"{shop} {tenant}"

    server.add_resource("t://{shop}/{tenant}", lambda shop, tenant, seen=Depends(where): seen)
    async with Client(app, path="/soho/mcp?tenant=mine") as peer:
        assert (await peer.read_resource("t://soho/mine")).contents[0].text == "soho mine"
        assert "their tenant" in (await refusal(peer.read_resource("t://soho/theirs"))).message
        assert "differ in their shop" in (await refusal(peer.read_resource("t://bow/mine"))).message


async def test_calls_on_one_socket_do_not_share_their_state():
    app, server, both = FastAPI(), Server("shop"), asyncio.Barrier(2)
    server.mount(app)

    async def note(request: Request):
        request.state.mine = (await request.json())["params"]["arguments"]["name"]

    @server.tool(dependencies=[Depends(note)])
    async def mine(name: str, ctx: Context) -> str:
        await both.wait()
        return ctx.request.state.mine

    async with serving(app) as address, client("ws", address) as peer:
        results = await asyncio.gather(*(peer.call_tool("mine", {"name": n}) for n in "ab"))
    assert [text_of(each) for each in results] == ["a", "b"]


async def test_background_tasks_do_not_hold_the_reply():
    server, release, done = Server("shop"), asyncio.Event(), []

    async def later():
        await release.wait()
        done.append(True)

    @server.tool
    def order(tasks: BackgroundTasks) -> str:
        tasks.add_task(later)
        return "ordered"

    async with Client(server) as peer:
        assert text_of(await peer.call_tool("order")) == "ordered"
        release.set()
        await until(lambda: done)


async def test_a_dependency_that_lasts_the_lifespan_is_started_with_the_app():
    app, server, log = FastAPI(), Server("shop"), []
    server.mount(app)

    async def pool():
        log.append("open")
        yield "pool"
        log.append("close")

    # An older FastAPI has no such scope, and runs it for each call.
    lasting = "lifespan" in str(inspect.signature(Depends).parameters.get("scope"))

    @server.tool
    def use(it: Annotated[str, Depends(pool, **{"scope": "lifespan"} if lasting else {})]) -> str:
        return it

    routes = len(app.routes)
    async with Client(app) as peer:
        assert [text_of(await peer.call_tool("use")) for _ in range(2)] == ["pool"] * 2
        assert len(app.routes) == routes
    assert log == ["open", "close"] * (1 if lasting else 2)


async def test_a_guard_answers_every_route_with_the_apps_own_refusal():
    app = identified("dependency", shop(allowed_origins=["http://page.test"]))
    async with serving(app) as address, http(base_url=f"http://{address}") as web:
        for method, path in [
            *((method, "/mcp") for method in ("POST", "GET", "DELETE")),
            ("GET", "/mcp/sse"),
            ("POST", "/mcp/messages?session_id=a"),
        ]:
            answer = await web.request(method, path, headers=bearer("eve"))
            assert (answer.status_code, answer.json()) == (401, {"detail": "Who are you?"})
            assert answer.headers["www-authenticate"] == "Bearer realm=shop"
        with pytest.raises(websockets.InvalidStatus) as caught:
            await websockets.connect(f"ws://{address}/mcp", proxy=None)
        denial = caught.value.response
        assert (denial.status_code, json.loads(denial.body)) == (
            401,
            {"detail": "Not authenticated"},
        )
        page = {"Origin": "http://page.test"}
        assert (await web.options("/mcp", headers=page)).status_code == 204
        refused = await web.post("/mcp", headers=page)
        assert refused.headers["access-control-allow-origin"] == "http://page.test"


async def test_a_guard_can_read_the_body_and_use_the_apps_exception_handlers():
    class Banned(Exception):
        pass

    async def inspects(request: Request):
        if b"wipe" in await request.body():
            raise Banned

    app = FastAPI()
    app.add_exception_handler(Banned, lambda request, _: PlainTextResponse(request.method, 451))
    server = shop(limits=Limits(max_message_bytes=2000))
    server.mount(app, dependencies=[Depends(inspects)], identify=False)
    async with serving(app) as address, http(base_url=f"http://{address}") as web:
        assert text((await web.post("/mcp", **stateless("tools/call", {"name": "open"}))).json())
        banned = await web.post("/mcp", **stateless("tools/call", {"name": "wipe"}))
        assert (banned.status_code, banned.text) == (451, "POST")
        assert banned.headers["content-type"].startswith("text/plain")
        assert (await web.post("/mcp", content=b" " * 3000)).status_code == 413


async def test_a_guard_does_not_wait_for_a_slow_body():
    async def inspects(request: Request):
        await request.body()

    app = FastAPI()
    shop(limits=Limits(body_timeout=0.1)).mount(app, dependencies=[Depends(inspects)])
    async with serving(app) as address, asyncio.timeout(PATIENCE):
        reader, writer = await asyncio.open_connection(*address.split(":"))
        with contextlib.closing(writer):
            writer.write(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert b" 408 " in head and b"connection: close" in head
    assert json.loads(body)["error"]["data"]["limit"] == "body_timeout"


@each_way
async def test_a_guard_is_torn_down_before_a_stream_begins_and_its_variables_stay(way):
    app, server, held = FastAPI(), shop(), []

    tenant = ContextVar("tenant", default="all tenants")
    server.add_tool(lambda: tenant.get(), name="tenant")

    async def database():
        held.append(tenant.set("acme"))
        yield
        tenant.reset(held.pop())

    server.mount(app, dependencies=[Depends(database), Depends(as_caller)])
    async with serving(app) as address, Peer(way, address, headers=bearer("bob")) as peer:
        await peer.subscribe("a://b")
        assert held == []
        assert text(await peer.call("tenant")) == "acme"


async def test_a_guards_token_that_has_expired_is_refused():
    app = FastAPI()
    shop().mount(app, dependencies=[Depends(lambda: AccessToken(subject="ada", expires_at=1))])
    with pytest.raises(ConnectionClosedError, match=r"401.*expired"):
        await Client(app).__aenter__()


async def test_http_middleware_that_leaves_the_websocket_open_is_logged(caplog):
    for dependencies in (None, []):
        app = FastAPI()
        app.middleware("http")(lambda request, call_next: call_next(request))
        shop().mount(app, dependencies=dependencies)
        async with Client(app):
            assert caplog.text.count("does not run for WebSockets at /mcp") == 1


async def test_starlette_alone_can_have_a_guard():
    from starlette.exceptions import HTTPException
    from starlette.requests import Request

    def signed_in(request: Request, ctx: Context):
        if (name := request.headers.get("x-user")) is None:
            raise HTTPException(401, "Sign in")
        return SimpleUser(ctx.headers["x-user"]) if name == "bob" else AccessToken(scopes="admin")

    app = Starlette()
    shop().mount(app, dependencies=[mcpwire.Depends(signed_in)])
    with pytest.raises(ConnectionClosedError, match="401: Sign in"):
        await Client(app).__aenter__()
    for name, tools in [("bob", 1), ("ada", 2)]:
        async with Client(app, headers={"x-user": name}) as peer:
            assert len((await peer.list_tools()).tools) == tools


def test_an_app_whose_dependencies_would_leave_the_endpoint_open_is_warned():
    app = FastAPI(dependencies=[Depends(login)])
    with pytest.warns(UserWarning, match="/mcp, so it is OPEN") as caught:
        shop().mount(app)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        shop().mount(app, dependencies=app.router.dependencies)
        shop().mount(app, dependencies=[])


async def test_users_who_stay_anonymous_are_logged_once(caplog):
    by_middleware, by_dependency = FastAPI(), FastAPI()
    shop().mount(by_middleware)
    by_middleware.add_middleware(AuthenticationMiddleware, backend=ByBearer())
    shop().mount(by_dependency, dependencies=[Depends(login)])
    for app in (by_middleware, by_dependency):
        async with Client(app, headers=bearer("ada")) as peer:
            assert [tool.name for tool in (await peer.list_tools()).tools] == ["open"]
    assert caplog.text.count("can use another's session") == 2


@each_sign_in
@each_way
async def test_the_apps_scopes_count(how, way):
    async with serving(identified(how, shop())) as address:
        async with client(way, address, headers=bearer("ada")) as ada:
            assert text_of(await ada.call_tool("wipe")) == "wiped"
        async with client(way, address, headers=bearer("bob")) as bob:
            assert [tool.name for tool in (await bob.list_tools()).tools] == ["open"]
            assert (await refusal(bob.call_tool("wipe"))).data == {"requiredScopes": ["admin"]}


@each_sign_in
@pytest.mark.parametrize("way", ["http-session", "sse"])
@pytest.mark.parametrize("workers", [1, 2])
async def test_bob_cannot_use_or_end_adas_session(how, way, workers):
    async with contextlib.AsyncExitStack() as stack:
        options = {}
        if workers == 2:
            cluster = stack.enter_context(Cluster())
            cluster.start_redis()
            options = {"redis": cluster.url}
        apps = [identified(how, shop(**options)) for _ in range(workers)]
        addresses = [await stack.enter_async_context(serving(app)) for app in apps]
        ada = await stack.enter_async_context(Peer(way, addresses[0], headers=bearer("ada")))
        ada.address = addresses[-1]
        for method in ("POST", "GET", "DELETE") if way == "http-session" else ("POST",):
            headers = ada.headers | bearer("bob")
            answer = await ada.http.request(method, ada.url, headers=headers, json=request("ping"))
            assert answer.status_code == 404
        assert text(await ada.call("wipe")) == "wiped"


@pytest.mark.parametrize("way", ["http-session", "sse"])
async def test_a_session_from_before_a_sign_in_goes_to_the_first_who_signs_in(way):
    async with serving(identified("middleware", shop())) as address, Peer(way, address) as peer:
        await peer.subscribe("a://b")
        statuses = []
        for who in ({}, bearer("ada"), bearer("bob"), {}, bearer("ada")):
            answer = await peer.http.post(
                peer.url, json=request("ping"), headers=peer.headers | who
            )
            statuses.append(answer.is_success)
        assert statuses == [True, True, False, False, True]
        # An SSE client's own stream cannot have its header. Any other is opened again with it.
        assert way == "sse" or await peer.ended()


@each_sign_in
async def test_request_state_is_bound_to_the_apps_user(how):
    server, tenant = shop(), ContextVar("tenant", default="none")

    @server.middleware
    async def adds_a_value(ctx, call_next):
        ctx.params = {**ctx.params, "arguments": {"tenant": tenant.get()}}
        return await call_next(ctx)

    @server.tool
    async def pay(tenant: str, ctx: Context) -> str:
        return (await ctx.elicit("Sure?", Yes, key="sure")).action

    app = identified(how, server)
    async with serving(app) as address, Peer("http", address, headers=bearer("ada")) as peer:
        state = (await peer.call("pay"))["result"]["requestState"]
        answers = {"sure": {"action": "accept", "content": {"ok": True}}}
        again = {"name": "pay", "requestState": state, "inputResponses": answers}
        assert text(await peer.request("tools/call", again)) == "accept"
        peer.headers |= bearer("bob")
        assert "another caller" in (await peer.request("tools/call", again))["error"]["message"]


@pytest.mark.parametrize("way", ["http", "ws"])
async def test_an_event_stream_ends_when_the_guard_no_longer_admits_its_caller(way, monkeypatch):
    server = shop(limits=Limits(recheck_interval=0.05))
    server.event("thing.happened")(Yes)
    async with (
        serving(identified("dependency", server)) as address,
        client(way, address, headers=bearer("bob")) as bob,
        bob.events("thing.happened") as events,
        asyncio.timeout(PATIENCE),
    ):
        assert "webhook" in (await bob.list_events()).events[0].delivery
        await server.emit(Yes(ok=True))
        assert (await anext(events)).data == {"ok": True}
        monkeypatch.delitem(USERS, "bob")
        with pytest.raises(MCPError, match="no longer lets"):
            await anext(events)


class SignedOut(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "ends"),
    [
        (SignedOut(), True),
        (MCPError(4001, "Signed out"), True),
        (HTTPException(451), True),
        (mcpwire.ToolError("Signed out"), True),
        (HTTPException(429), False),
        (HTTPException(503), False),
        (mcpwire.RateLimitError(1), False),
        (TimeoutError("The app answers this one with 503"), False),
        (ConnectionError("The app has no handler for this one"), False),
    ],
    ids=repr,
)
async def test_any_refusal_ends_an_event_stream_and_an_outage_does_not(error, ends):
    app, server, later = FastAPI(), shop(limits=Limits(recheck_interval=0.02)), []
    app.add_exception_handler(SignedOut, lambda *_: PlainTextResponse("Sign in", 401))
    app.add_exception_handler(TimeoutError, lambda *_: PlainTextResponse("Later", 503))
    server.event("thing.happened")(Yes)

    async def guard():
        if later:
            later.append(True)
            raise error

    server.mount(app, dependencies=[Depends(guard)], identify=False)
    async with Client(app) as peer, peer.events("thing.happened") as events:
        later.append(True)
        async with asyncio.timeout(PATIENCE):
            if ends:
                with pytest.raises(MCPError, match="no longer lets"):
                    await anext(events)
            else:
                await until(lambda: len(later) > 3)
                await server.emit(Yes(ok=True))
                assert (await anext(events)).data == {"ok": True}


@pytest.mark.parametrize(
    ("arguments", "options", "advice"),
    [
        ([mcpwire.Router()], {}, "server.include"),
        ([Server("other")], {"namespace": "other"}, "server.include"),
        (["other", Server("other")], {}, "server.include"),
        ([APIRouter()], {}, "not APIRouter"),
    ],
)
def test_mount_says_what_to_write_for_what_is_no_app(arguments, options, advice):
    with pytest.raises(TypeError, match=advice):
        shop().mount(*arguments, **options)
