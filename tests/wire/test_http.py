"""Routes, content types, the stateless form's headers, SSE and WebSocket."""

import asyncio
import base64
import gc
import json

import pytest
import websockets

from mcpwire import Limits
from tests.behaviour import server as subject
from tests.behaviour.links import NETWORK, POST, dial, http_client, socket_to
from tests.behaviour.wire import (
    PREFIX,
    REVISIONS,
    SESSION,
    STATELESS,
    UPDATED,
    hello,
    message,
    tool,
    unique,
)
from tests.support import PATIENCE, serving, serving_directly
from tests.wire.requests import (
    ECHO,
    INITIALIZE,
    PING,
    call,
    limited,
    next_message,
    open_session,
    raw_post,
    rest_of,
    stateless,
    stream,
)

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quiet")]

JSON, EVENTS = "application/json", "text/event-stream"
COUNT = tool("count", values=[1, 2]) | {"_meta": {"progressToken": 1}}


@pytest.mark.parametrize("path", ["/mcp", "/mcp/", "/mcp/sse", "/mcp/sse/", "/mcp?tenant=1"])
async def test_streamable_http_and_websocket_answer_at_each_spelling(http, address, path):
    assert (await http.post(path, **stateless("tools/call", ECHO))).status_code == 200
    session = await open_session(http, path=path)
    async with stream(http, "GET", path, headers=session) as found:
        assert "event" not in await anext(found)
    assert (await http.delete(path, headers=session)).status_code == 200
    async with socket_to(address, path) as socket:
        await socket.send(json.dumps(PING))
        assert json.loads(await socket.recv())["result"] == {}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/mcp", 405),
        ("DELETE", "/mcp", 405),
        ("PUT", "/mcp", 405),
        ("GET", "/mcp/messages", 405),
        ("POST", "/mcp/messages", 400),
        ("POST", "/mcp/messages?session_id=gone.away", 404),
        ("POST", "/elsewhere", 404),
    ],
)
async def test_a_wrong_method_or_path_gets_a_json_rpc_error(http, method, path, status):
    response = await http.request(method, path, json=PING)
    assert (response.status_code, response.json()["error"]["code"]) == (status, -32600)
    assert ("allow" in response.headers) == (status == 405)


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
@pytest.mark.parametrize(
    ("accept", "quick", "talkative"),
    [
        (None, JSON, EVENTS),
        ("*/*", JSON, EVENTS),
        (f"{JSON}, {EVENTS}", JSON, EVENTS),
        ("Application/JSON; charset=utf-8", JSON, JSON),
        ("application/*", JSON, JSON),
        (f"*/*, {EVENTS};q=0", JSON, JSON),
        (EVENTS, EVENTS, EVENTS),
        (f"{JSON}; q=0.0,\ttext/*;q=0.5", EVENTS, EVENTS),
    ],
)
async def test_the_answer_is_in_an_accepted_type(http, revision, accept, quick, talkative):
    del http.headers["accept"]
    session = await open_session(http)
    for params, expected in ((ECHO, quick), (COUNT, talkative)):
        request = stateless("tools/call", params)
        if revision == SESSION:
            request = {"json": message("tools/call", params, 1), "headers": dict(session)}
        del request["headers"]["Accept"]
        request["headers"] |= {"Accept": accept} if accept else {}
        response = await http.post("/mcp", **request)
        assert (response.status_code, response.headers["content-type"]) == (200, expected)
        assert '"result"' in response.text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Content-Type": "Application/JSON;charset=UTF-8"}, 200),
        ({}, 200),
        ({"Content-Type": "text/plain"}, 415),
        ({"Accept": "text/html"}, 406),
    ],
)
async def test_only_json_is_taken(http, headers, status):
    response = await http.post("/mcp", content=json.dumps(INITIALIZE), headers=headers)
    assert response.status_code == status


async def test_a_stream_is_refused_to_a_client_that_cannot_read_one(http):
    session = await open_session(http) | {"Accept": JSON}
    assert (await http.get("/mcp", headers=session)).status_code == 406
    assert (await http.get("/mcp/sse", headers={"Accept": JSON})).status_code == 406
    asking = message("tools/call", tool("roots"), 1)
    assert (await http.post("/mcp", json=asking, headers=session)).json()["result"]["isError"]


async def test_a_notification_or_response_gets_202_and_a_malformed_one_400(http):
    notice, response = message("test/anything"), {"jsonrpc": "2.0", "id": 1, "result": {}}
    for headers in (await open_session(http), POST | {"MCP-Protocol-Version": STATELESS}):
        for sent in (notice, response):
            accepted = await http.post("/mcp", json=sent, headers=headers)
            assert (accepted.status_code, accepted.content) == (202, b"")
        refused = await http.post("/mcp", json=notice | {"params": 1}, headers=headers)
        assert (refused.status_code, "id" in refused.json()) == (400, False)


def wrapped(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


REGION, SHARD = "Mcp-Param-Region", "Mcp-Param-Shard"


@pytest.mark.parametrize(
    ("params", "headers"),
    [
        (ECHO, {"Mcp-Name": wrapped("echo"), "Mcp-Param-Unknown": "x"}),
        (ECHO, {"Mcp-Session-Id": "ignored", "Last-Event-ID": "ignored"}),
        (tool("routed", region="west", shard=-7), {REGION: "west", SHARD: "-7"}),
        (tool("routed", region=" 世界\n", shard=42), {REGION: wrapped(" 世界\n"), SHARD: "42.0"}),
        (tool("routed", region=wrapped("x")), {REGION: wrapped(wrapped("x"))}),
        (tool("routed", region=""), {REGION: ""}),
        (tool("routed", region=None), {}),
        (tool("placed", place={"zone": "a"}), {"mcp-param-zone": "a"}),
    ],
)
async def test_headers_that_match_the_body_pass(http, params, headers):
    response = await http.post("/mcp", **stateless("tools/call", params, headers))
    assert not response.json()["result"].get("isError")
    assert "mcp-session-id" not in response.headers


@pytest.mark.parametrize(
    ("params", "headers"),
    [
        (ECHO, {"MCP-Protocol-Version": None}),
        (ECHO, {"MCP-Protocol-Version": SESSION}),
        (
            ECHO | {"_meta": {PREFIX + "protocolVersion": SESSION}},
            {"MCP-Protocol-Version": STATELESS},
        ),
        (ECHO, {"Mcp-Method": None}),
        (ECHO, {"Mcp-Method": "Tools/Call"}),
        (ECHO, {"Mcp-Method": wrapped("tools/call")}),
        (ECHO, {"Mcp-Name": None}),
        (ECHO, {"Mcp-Name": "add"}),
        (ECHO, {"mcp-name": "add"}),
        (ECHO, {"Mcp-Name": "=?base64?not base64?="}),
        (tool("routed", region="west"), {}),
        (tool("routed", region="west"), {REGION: "east"}),
        (tool("routed", region="é"), {REGION: "é".encode()}),
        (tool("routed"), {REGION: "west"}),
        (tool("routed", shard=1), {SHARD: "1.5"}),
        (tool("routed", shard=2**53), {SHARD: str(2**53)}),
        (tool("placed", place={"zone": "a"}), {}),
        (tool("placed", place='{"zone": "a"}'), {}),
    ],
)
async def test_headers_that_differ_from_the_body_are_refused(http, params, headers):
    response = await http.post("/mcp", **stateless("tools/call", params, headers))
    reply = response.json()
    assert (response.status_code, reply["id"], reply["error"]["code"]) == (400, 1, -32020)


@pytest.mark.parametrize(
    ("method", "params", "status", "code"),
    [
        ("no/such", {}, 404, -32601),
        ("tools/list", {"_meta": {PREFIX + "protocolVersion": "2099-01-01"}}, 400, -32022),
        ("tools/list", {"_meta": {PREFIX + "clientCapabilities": 1}}, 400, -32602),
        ("tools/call", tool("roots") | {"_meta": {PREFIX + "clientCapabilities": {}}}, 400, -32021),
        ("tools/call", tool("absent"), 200, -32602),
    ],
)
async def test_a_stateless_error_has_its_status(http, method, params, status, code):
    response = await http.post("/mcp", **stateless(method, params))
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


async def test_a_stateless_stream_has_no_event_ids(http):
    async with stream(http, "POST", **stateless("tools/call", COUNT)) as found:
        assert [event.keys() async for event in found] == [{"event", "data"}] * 3


async def test_every_kind_of_stream_gets_keep_alive_comments():
    async with limited(keepalive_interval=0.05) as http:
        session, key = await open_session(http), unique()
        held, listen = tool("hold", key=key), {"notifications": {"toolsListChanged": True}}
        slow = {"json": message("tools/call", held, 1), "headers": session}

        async def hears_comments(method, path, options):
            async with stream(http, method, path, **options) as found:
                seen = [await anext(found) for _ in range(3)]
                assert seen[-1] == {"": "keep-alive"}
                return seen[0]

        primed = await hears_comments("POST", "/mcp", slow)
        resumed = {"headers": session | {"Last-Event-ID": primed["id"]}}
        await hears_comments("GET", "/mcp", resumed)
        await hears_comments("GET", "/mcp", {"headers": session})
        await hears_comments("GET", "/mcp/sse", {})
        await hears_comments("POST", "/mcp", stateless("tools/call", held))
        await hears_comments("POST", "/mcp", stateless("subscriptions/listen", listen))
        await call(http, "mark", name=key)


async def test_an_sse_client_that_skips_initialize_is_served_with_defaults(address):
    async with dial("sse", address, REVISIONS[0], opened=False) as wire:
        assert wire.endpoint.startswith("/mcp/messages?session_id=")
        seen = json.loads(await wire.text("whoami"))
        assert (seen["revision"], seen["capabilities"]) == (REVISIONS[0], {})
        async with wire.following("test://text"):
            await wire.call("touch", uri="test://text")
            await wire.next(UPDATED)


async def test_an_sse_session_ends_with_its_stream(http):
    key = unique()
    async with stream(http, "GET", "/mcp/sse") as found:
        endpoint = (await anext(found))["data"]
        accepted = await http.post(endpoint, json=message("tools/call", tool("hold", key=key), 1))
        assert (accepted.status_code, accepted.content) == (202, b"")
        await call(http, "wait", name=f"{key} started")
    await call(http, "wait", name=f"{key} cancelled")
    assert (await http.post(endpoint, json=PING)).status_code == 404


@pytest.mark.parametrize("revision", [SESSION, STATELESS])
@pytest.mark.parametrize(
    ("offered", "chosen"), [(["mcp"], "mcp"), (["other", "mcp"], "mcp"), (None, None)]
)
async def test_a_websocket_echoes_mcp_and_sends_a_message_a_frame(
    address, revision, offered, chosen
):
    async with socket_to(address, subprotocols=offered) as socket:
        assert socket.subprotocol == chosen
        for id in (1, 2):
            await socket.send(json.dumps(message("tools/call", ECHO, id, revision), indent=1))
        await socket.send(json.dumps(message("tools/call", ECHO, 3, revision)).encode())
        frames = [await socket.recv() for _ in range(3)]
    assert {type(frame) for frame in frames} == {str}
    assert sorted(json.loads(frame)["id"] for frame in frames) == [1, 2, 3]


async def test_a_websocket_is_closed_as_going_away_when_the_server_stops():
    app = subject.build().asgi()
    lifespan, said = asyncio.Queue(), asyncio.Queue()
    lifespan.put_nowait({"type": "lifespan.startup"})
    life = asyncio.create_task(app({"type": "lifespan"}, lifespan.get, said.put))
    await said.get()
    async with serving(app, lifespan="off") as address, socket_to(address) as socket:
        lifespan.put_nowait({"type": "lifespan.shutdown"})
        with pytest.raises(websockets.ConnectionClosed):
            await socket.recv()
        assert socket.close_code == 1001
    await life


@pytest.mark.parametrize("transport", NETWORK)
@pytest.mark.parametrize("revision", [SESSION, STATELESS])
async def test_a_client_that_hangs_up_mid_call_troubles_nobody(address, transport, revision):
    async with dial(transport, address, revision) as other:
        id, other_key = await other.hold()
        async with dial(transport, address, revision) as leaver:
            _, key = await leaver.hold()
        if (transport, revision) == ("http", SESSION):
            await other.call("mark", name=key)
            await other.call("wait", name=f"{key} finished")
        else:
            await other.call("wait", name=f"{key} cancelled")
        await other.call("mark", name=other_key)
        assert "result" in await other.reply(id)


@pytest.mark.parametrize("path", ["/mcp", "/mcp/messages?session_id=a.b"])
async def test_a_client_that_hangs_up_mid_body_troubles_nobody(http, address, path):
    for framing, body in (("Content-Length", "100"), ("Transfer-Encoding", "chunked")):
        async with raw_post(address, POST | {framing: body}, b'9\r\n{"json', path):
            await call(http, "echo", text="meanwhile")
    await call(http, "echo", text="afterwards")


def held(*, collect=True):
    if collect:
        gc.collect()
    kinds = ("Session", "HttpSession", "Call", "Exchange", "StreamLog")
    objects = (type(each) for each in gc.get_objects())
    return sum(k.__name__ in kinds and k.__module__.startswith("mcpwire") for k in objects)


@pytest.mark.parametrize(
    ("transport", "revision"), [("http", SESSION), ("http", STATELESS), ("websocket", SESSION)]
)
@pytest.mark.parametrize(
    "serve", [lambda it: serving(it.asgi()), serving_directly], ids=["asgi", "direct"]
)
async def test_streams_and_cancelled_calls_are_freed_without_the_collector(
    serve, transport, revision
):
    """An old session's garbage would wait for a full collection, which is rare."""
    async with serve(subject.build(limits=Limits(session_idle_timeout=1))) as address:
        before = held()
        gc.disable()
        try:
            async with dial(transport, address, revision) as wire, wire.following("item://a"):
                await wire.result("tools/call", COUNT)
                id, key = await wire.hold()
                await wire.cancel(id)
                await wire.call("wait", name=f"{key} cancelled")
            async with asyncio.timeout(PATIENCE):
                while held(collect=False) > before:
                    await asyncio.sleep(0.05)
        finally:
            gc.enable()


async def test_clients_that_leave_or_are_refused_leave_nothing_behind():
    app = subject.build(limits=Limits(session_idle_timeout=1)).asgi()
    async with serving(app) as address, dial("http", address) as stayer:
        before = held()
        for transport in NETWORK:
            for revision in (SESSION, STATELESS):
                async with dial(transport, address, revision) as wire, wire.following("item://a"):
                    await wire.result("tools/call", COUNT)
        async with http_client(address) as http:
            for sent in (message("initialize", {}, 1), message("initialize", hello()), PING):
                response = await http.post("/mcp", json=sent, headers=POST)
                assert "mcp-session-id" not in response.headers
            async with stream(http, "POST", **stateless("tools/call", COUNT)) as found:
                await next_message(found)
                await rest_of(found)
        async with asyncio.timeout(PATIENCE):
            while held() > before:
                await asyncio.sleep(0.3)
        await stayer.assert_served()
