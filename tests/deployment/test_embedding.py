import asyncio
import contextlib
import contextvars
import sys

import pytest
import websockets
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from mcpwire import Client, Context, Server
from tests.deployment.peers import HELLO, TRANSPORTS, WAYS, Peer, http, request, stateless, text
from tests.support import PATIENCE, launched, serving, until

pytestmark = pytest.mark.anyio
each_way = pytest.mark.parametrize("way", WAYS)
each_framework = pytest.mark.parametrize("framework", [Starlette, FastAPI])

TENANT = contextvars.ContextVar("tenant", default=None)


def make(name="embedded", log=None, **options):
    log = [] if log is None else log

    @contextlib.asynccontextmanager
    async def lifespan(server):
        log.append("began")
        task = asyncio.current_task()
        yield {"name": server.name}
        await asyncio.sleep(0)
        log.append("ended" if asyncio.current_task() is task else "ended in another task")

    server = Server(name, lifespan=lifespan, **options)

    @server.tool
    async def who(ctx: Context[dict]) -> str:
        return ctx.lifespan_context["name"]

    @server.tool
    async def echo(text: str, ctx: Context, aloud: bool = False) -> str:
        if aloud:
            await ctx.notify("notifications/echo")
        return text

    return server


async def works(server, way, address, path="/mcp"):
    async with Peer(way, address, path) as peer:
        assert text(await peer.call("who")) == server.name
        for aloud in (False, True):
            assert text(await peer.call("echo", text="x" * 5000, aloud=aloud)) == "x" * 5000
        await peer.subscribe("item://a")
        server.notify_updated("item://a")
        await peer.updated("item://a")


@each_framework
@each_way
async def test_servers_are_mounted_side_by_side_before_a_catch_all(framework, way, caplog):
    app, servers = framework(), {"/mcp": make("one"), "/mcp/two": make("two"), "": make("root")}
    app.mount("/", PlainTextResponse("the app"))
    for path, server in servers.items():
        server.mount(app, path or "/")
    async with serving(app) as address, http() as web:
        for path, server in servers.items():
            await works(server, way, address, path)
        if way != "sse":
            await works(servers["/mcp"], way, address, "/mcp/")
        assert (await web.get(f"http://{address}/mcp/other")).text == "the app"
    assert "Traceback" not in caplog.text


async def test_fastapi_keeps_its_schema_and_routes():
    app = FastAPI()
    make().mount(app)
    app.get("/health")(lambda: "ok")
    async with serving(app) as address, http(base_url=f"http://{address}") as web:
        assert list((await web.get("/openapi.json")).json()["paths"]) == ["/health"]
        assert (await web.get("/health")).json() == "ok"


@each_framework
@each_way
async def test_a_server_works_under_a_sub_application(framework, way):
    outer, inner, mounted, whole = framework(), framework(), make("mounted"), make("whole")
    mounted.mount(inner)
    outer.mount("/api", inner)
    outer.mount("/whole", whole.asgi())
    async with serving(outer) as address:
        await works(mounted, way, address, "/api/mcp")
        await works(whole, way, address, "/whole/mcp")


async def test_the_sse_endpoint_event_carries_a_proxys_prefix():
    app, inner = FastAPI(), FastAPI()
    make().mount(app)
    make().mount(inner, "/tools")
    app.mount("/api", inner)
    async with serving(app, root_path="/proxy") as address:
        for path in ("/mcp", "/api/tools"):
            for way in ("http", "ws"):
                async with Peer(way, address, path) as peer:
                    assert text(await peer.call("who")) == "embedded"
            async with Peer("http", address, f"{path}/sse") as peer:
                await peer.open_stream()
                endpoint = (await peer.expect(lambda each: "endpoint" in each))["endpoint"]
                assert endpoint.startswith(f"/proxy{path}/messages?")
                peer.path = endpoint.removeprefix("/proxy")
                await peer.post(ping := request("ping"))
                assert (await peer.reply(ping["id"]))["result"] == {}


async def passing(request, call_next):
    response = await call_next(request)
    response.headers["x-seen"] = "yes"
    return response


def appending(app):
    async def middleware(scope, receive, send):
        async def add_header(message):
            if message["type"] == "http.response.start":
                message["headers"].append((b"x-seen", b"yes"))
            await send(message)

        await app(scope, receive, add_header)

    return middleware


@pytest.mark.parametrize(
    ("middleware", "options"),
    [
        (BaseHTTPMiddleware, {"dispatch": passing}),
        (GZipMiddleware, {}),
        (CORSMiddleware, {"allow_origins": ["*"]}),
        (appending, {}),
    ],
    ids=["base", "gzip", "cors", "plain-asgi"],
)
@each_way
async def test_a_server_works_under_the_apps_middleware(middleware, options, way, caplog):
    app, server = FastAPI(), make()
    app.add_middleware(middleware, **options)
    server.mount(app)
    async with serving(app) as address:
        await works(server, way, address)
    assert "Traceback" not in caplog.text


async def test_a_disconnect_cancels_a_stateless_call_under_base_http_middleware(caplog):
    app, server, began, ended = FastAPI(), make(), asyncio.Event(), asyncio.Event()
    app.add_middleware(BaseHTTPMiddleware, dispatch=passing)
    server.mount(app)

    @server.tool
    async def wait() -> None:
        began.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async with serving(app) as address, Peer("http", address) as peer:
        await peer.start("wait")
        await began.wait()
        await peer.hang_up(peer.latest)
        await ended.wait()
    assert "Traceback" not in caplog.text


async def test_a_hang_up_within_the_body_is_quiet_under_base_http_middleware(caplog):
    app, statuses = FastAPI(), asyncio.Queue()
    make().mount(app)

    @app.middleware("http")
    async def record(request, call_next):
        response = await call_next(request)
        statuses.put_nowait(response.status_code)
        return response

    async with serving(app) as address:
        _, writer = await asyncio.open_connection(*address.split(":"))
        writer.write(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        writer.close()
        assert await asyncio.wait_for(statuses.get(), PATIENCE) == 499
    assert "Traceback" not in caplog.text


async def test_cors_headers_are_not_doubled_by_the_apps_own():
    app, origin = Starlette(), "https://page.example"
    app.add_middleware(CORSMiddleware, allow_origins=[origin])
    make(allowed_origins=[origin]).mount(app)
    async with serving(app) as address, http(headers={"Origin": origin}) as web:
        response = await web.post(f"http://{address}/mcp", json=request("initialize", HELLO))
    assert response.headers.get_list("access-control-allow-origin") == [origin]
    assert "Mcp-Session-Id" in response.headers["access-control-expose-headers"]


class ByHeader(AuthenticationBackend):
    async def authenticate(self, connection):
        TENANT.set(connection.headers["x-user"].upper())
        return AuthCredentials(), SimpleUser(connection.headers["x-user"])


@each_framework
@each_way
async def test_handlers_see_the_request_that_brought_the_call(framework, way):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"pool": "pool"}

    app, server = framework(lifespan=lifespan), make()
    app.state.region = "north"
    app.add_middleware(AuthenticationMiddleware, backend=ByHeader())
    server.mount(app)

    @server.tool
    def look(ctx: Context) -> str:
        request = ctx.request
        seen = [ctx.headers["x-user"], request.user.username, TENANT.get()]
        return " ".join([*seen, request.state.pool, request.app.state.region])

    async with serving(app) as address, Peer(way, address, headers={"x-user": "ada"}) as peer:
        assert text(await peer.call("look")) == "ada ada ADA pool north"
        if not way.startswith("ws"):
            peer.headers["x-user"] = "bob"
            assert text(await peer.call("look")) == "bob bob BOB pool north"


async def test_the_lifespan_runs_once_inside_the_apps_own():
    log = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        log.append("app began")
        yield
        log.append("app ended")

    app, server = Starlette(lifespan=lifespan), make(log=log)
    server.mount(app, "/mcp")
    server.mount(app, "/again")
    async with serving(app) as address:
        assert log == ["app began", "began"]
        assert server.lifespan_context == {"name": "embedded"}
        assert await asyncio.to_thread(lambda: server.lifespan_context) == {"name": "embedded"}
        for way in WAYS:
            await works(server, way, address, "/again")
        async with Client(server) as client:
            await client.call_tool("who")
    assert log == ["app began", "began", "ended", "app ended"]
    with pytest.raises(RuntimeError, match="not running"):
        _ = server.lifespan_context


async def test_the_outer_app_can_hold_the_lifespan_of_a_sub_applications_server():
    log = []
    server = make(log=log)
    app = Starlette(lifespan=lambda app: server.running())
    app.mount("/api", server.asgi())
    async with serving(app) as address:
        assert log == ["began"]
        await works(server, "http", address, "/api/mcp")
    assert log == ["began", "ended"]


async def test_with_no_lifespan_from_the_app_the_first_requests_share_one_start():
    log = []
    server = make(log=log)
    async with serving(server.asgi(), lifespan="off") as address:
        assert log == []
        await asyncio.gather(*(works(server, way, address) for way in WAYS))
    assert log == ["began"]


def test_a_failing_lifespan_stops_the_app_from_starting_or_else_gives_503(caplog):
    async def lifespan(server):
        raise OSError("no database")
        yield

    app = Starlette()
    Server("broken", lifespan=lifespan).mount(app)
    with pytest.raises(OSError, match="no database"), TestClient(app):
        pass
    assert TestClient(app, "http://localhost").post("/mcp", **WHO).status_code == 503
    assert "no database" in caplog.text


WHO = stateless("tools/call", {"name": "who"})


@each_framework
@pytest.mark.parametrize("entered", [True, False], ids=["with", "without-with"])
def test_starlettes_test_client_works(framework, entered):
    app, log = framework(), []
    make(log=log).mount(app)
    web = TestClient(app)
    with web if entered else contextlib.nullcontext():
        assert text(web.post("/mcp", **WHO).json()) == "embedded"
        opened = web.post("/mcp", json=request("initialize", HELLO))
        session = {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
        call = request("tools/call", {"name": "who"})
        assert text(web.post("/mcp", json=call, headers=session).json()) == "embedded"
        with web.websocket_connect("/mcp") as socket:
            socket.send_json(WHO["json"])
            assert text(socket.receive_json()) == "embedded"
    assert log == ["began", "ended"] * (1 if entered else 4)


@pytest.mark.parametrize("mounted", [True, False])
def test_an_app_can_be_started_twice_on_two_event_loops(mounted):
    log = []
    server = make(log=log)
    app = Starlette() if mounted else server.asgi()
    if mounted:
        server.mount(app)

    async def once():
        async with serving(app) as address:
            for way in TRANSPORTS:
                await works(server, way, address)

    for _ in range(2):
        asyncio.run(once())
    assert log == ["began", "ended"] * 2


OTHER_SERVERS = {
    "hypercorn": ["--bind", "127.0.0.1:{port}"],
    "granian": ["--interface", "asgi", "--port", "{port}"],
}


@pytest.fixture(scope="module", params=OTHER_SERVERS)
def other_server(request):
    command = [sys.executable, "-m", request.param, *OTHER_SERVERS[request.param]]
    with launched(*command, "tests.deployment.app:alone", MCPWIRE_TOKEN="secret") as server:
        yield server
        assert "Traceback" not in server.output


@each_way
async def test_other_asgi_servers_carry_calls_push_and_cancellation(other_server, way):
    cancelled = other_server.output.count("work was cancelled")
    async with Peer(way, other_server.address, headers={"Authorization": "Bearer secret"}) as peer:
        assert len(text(await peer.call("big"))) == 2**23
        await peer.subscribe("item://a")
        await peer.call("change", uri="item://a")
        await peer.updated("item://a")
        call = await peer.start("work")
        await peer.heard("notifications/working")
        if way == "http-session":
            await peer.post({"method": "notifications/cancelled", "params": {"requestId": call}})
    await until(lambda: other_server.output.count("work was cancelled") > cancelled)
    assert other_server.output.count("lifespan began") == 1


async def test_other_asgi_servers_refuse_a_websocket_without_a_token(other_server):
    with pytest.raises(websockets.InvalidStatus, match=r"HTTP 40[13]"):
        await Peer("ws", other_server.address).__aenter__()
