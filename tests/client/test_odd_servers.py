"""Servers as others really write them."""

import asyncio
import contextlib
import functools
import json
import shlex
import sys
import time

import psutil
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

from mcpwire import Client, ConnectionClosedError, MCPError
from tests.cli.support import is_gone
from tests.client import peer
from tests.client.test_client import URLS
from tests.client.test_failures import start_holding
from tests.support import MCPWIRE, PATIENCE, serving, until

pytestmark = pytest.mark.anyio

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "resources": None}}
# It answers a call with the line that the call gives it, in Latin-1 so that any bytes can be had.
PARROT = f"""
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    if "id" not in message or "method" not in message:
        continue
    said = message["params"].get("arguments", {{}}).get("say")
    if message["method"] == "initialize":
        said = json.dumps({{"jsonrpc": "2.0", "id": message["id"], "result": {HELLO}}})
    elif said is None:
        said = '{{"jsonrpc":"2.0","id":ID,"result":{{"tools":null}}}}'
    sys.stdout.buffer.write(said.replace("ID", str(message["id"])).encode("latin-1") + b"\\n")
    sys.stdout.flush()
"""


def reply(text='"ok"', id="ID", rest=""):
    content = f'[{{"type":"text","text":{text}}}]'
    return f'{{"jsonrpc":"2.0","id":{id},"result":{{"content":{content}{rest}}}}}'


READABLE = {
    "half a pair": (reply(r'"cut \ud83d"'), "cut \ufffd"),
    "whole and half": (reply(r'"\ud83d\ude00 \ude00"'), "\U0001f600 \ufffd"),
    "not UTF-8": (reply('"caf\xe9"'), "caf\ufffd"),
    "raw tab": (reply('"a\tb"'), "a\tb"),
    "NaN": (reply(rest=',"structuredContent":{"x":NaN}'), "ok"),
    "id as text": (reply(id='"ID"'), "ok"),
    "id as float": (reply(id="ID.0"), "ok"),
    "no jsonrpc": (reply().replace('"jsonrpc":"2.0",', ""), "ok"),
    "nulls": (
        '{"jsonrpc":"2.0","id":ID,"error":null,"result":{"content":null,"isError":null}}',
        "",
    ),
}
UNREADABLE = {
    "cut off": reply()[:-9],
    "cut off, with no id": '{"result":{"content":[',
    "broken, id last": '{"result":{"a":undefined},"jsonrpc":"2.0","id":ID}',
    "wrong id": reply(id=9999),
    "no outcome": '{"jsonrpc":"2.0","id":ID}',
    "null result": '{"jsonrpc":"2.0","id":ID,"result":null}',
}


class Scripted:
    """A session-era server on HTTP. `answers` has a function of the message for each method."""

    def __init__(self, **answers):
        self.session, self.gets = "1", []
        self.answers = {
            "initialize": lambda _: HELLO,
            "ping": lambda _: {},
            "resources/subscribe": lambda _: {},
            "tools/call": self.parrot,
            **{name.replace("_", "/"): answer for name, answer in answers.items()},
        }

    def parrot(self, message):
        said = message["params"]["arguments"]["say"].replace("ID", str(message["id"]))
        return Response(said.encode("latin-1"), media_type="application/json")

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        message = await request.json() if request.method == "POST" else {"method": request.method}
        method = message.get("method")
        if method == "GET":
            self.gets.append(time.monotonic())
        if (
            method not in ("initialize", "server/discover")
            and request.headers.get("mcp-session-id") != self.session
        ):
            answer = JSONResponse(
                {"jsonrpc": "2.0", "error": {"code": -32000, "message": "Bad"}}, 400
            )
        elif method in self.answers:
            answer = self.answers[method](message)
        else:
            answer = Response(status_code=400 if "id" in message else 202)
        if isinstance(answer, dict):
            whole = {"jsonrpc": "2.0", "id": message["id"], "result": answer}
            answer = JSONResponse(whole, headers={"Mcp-Session-Id": self.session})
        await answer(scope, receive, send)


def stream(*chunks, then_silent=False):
    async def body():
        for chunk in chunks:
            yield chunk if isinstance(chunk, bytes) else await asyncio.sleep(chunk, b"")
        if then_silent:
            await asyncio.Event().wait()

    return StreamingResponse(body(), media_type="text/event-stream")


@contextlib.asynccontextmanager
async def client_of(server, **options):
    async with (
        serving(server, lifespan="off") as address,
        Client(f"http://{address}/mcp", **options) as client,
    ):
        yield client


@pytest.fixture(params=["stdio", "http", "bridge"])
async def parrot(request, tmp_path):
    (script := tmp_path / "parrot.py").write_text(PARROT)
    command = [sys.executable, str(script)]
    if request.param == "bridge":
        command = [*MCPWIRE, "bridge", shlex.join(command), "--mode", "legacy"]
    connect = (
        functools.partial(client_of, Scripted())
        if request.param == "http"
        else functools.partial(Client, command)
    )
    async with connect(mode="legacy", read_timeout_seconds=PATIENCE) as client:
        yield client


async def test_a_reply_gives_what_can_be_read_or_fails_its_call(parrot):
    for name, (line, expected) in READABLE.items():
        assert (await parrot.call_tool("any", {"say": line})).text == expected, name
    for line in UNREADABLE.values():
        with pytest.raises(MCPError, match=r"cannot be read|malformed"):
            await parrot.call_tool("any", {"say": line})
    assert (await parrot.call_tool("any", {"say": reply()})).text == "ok"


async def test_a_reply_that_names_no_request_fails_the_one_that_is_left_over():
    lines = [
        reply(),
        UNREADABLE["cut off, with no id"],
        '{"level":"info","id":3}\n' + reply(),
        reply(),
    ]
    async with Client([sys.executable, "-c", PARROT], mode="legacy") as client:
        calls = (client.call_tool("any", {"say": line}, PATIENCE) for line in lines)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert (await client.list_tools()).tools == []
    assert [isinstance(each, MCPError) for each in outcomes] == [False, True, False, False]


def tools(*names, **rest):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **rest}


BAD_CURSOR = JSONResponse(
    {"jsonrpc": "2.0", "id": None, "error": {"code": -32602, "message": "No"}}
)


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ({None: tools("a", nextCursor=""), "": tools("a", nextCursor="")}, "a"),
        ({None: tools("a", nextCursor=""), "": BAD_CURSOR}, "a"),
        (
            {
                None: tools("a", nextCursor="2"),
                "2": tools("b", nextCursor=""),
                "": tools("a", nextCursor="2"),
            },
            "ab",
        ),
        ({None: tools("a", nextCursor=""), "": tools("b", nextCursor="3"), "3": tools("c")}, "abc"),
        ({None: tools("a", nextCursor=""), "": tools("b", nextCursor="")}, "ab"),
        ({None: tools("a", nextCursor=""), "": tools(nextCursor="3"), "3": tools("c")}, "ac"),
        (
            {
                None: {"nextCursor": "2"},
                "2": tools("b", nextCursor="3"),
                "3": {"tools": None, "nextCursor": None},
            },
            "b",
        ),
    ],
)
async def test_a_list_ends_as_its_server_means_it_to(pages, expected):
    server = Scripted(tools_list=lambda message: pages[message["params"].get("cursor")])
    async with client_of(server) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == [*expected]


async def test_a_list_with_no_end_fails():
    server = Scripted(tools_list=lambda message: tools("a" * 1000, nextCursor=str(message["id"])))
    async with client_of(server, max_message_bytes=20_000) as client:
        with pytest.raises(MCPError, match="max_message_bytes"):
            await client.list_tools()


async def test_a_list_of_endless_empty_pages_fails(monkeypatch):
    monkeypatch.setattr("mcpwire._client.paging._MOST_PAGES", 20)
    server = Scripted(tools_list=lambda message: tools(nextCursor=str(message["id"])))
    async with client_of(server) as client:
        with pytest.raises(MCPError, match="no end after 20 pages"):
            await client.list_tools()


async def test_a_stream_that_never_had_keep_alives_is_opened_again_in_the_end(monkeypatch):
    monkeypatch.setattr("mcpwire._client.streamable._QUIET_SECONDS", 1)
    server = Scripted(GET=lambda _: stream(b": connected\n\n", then_silent=True))
    async with client_of(server) as client, client.subscribe("note://a") as updates:
        assert await asyncio.wait_for(anext(updates), PATIENCE) == "note://a"


async def test_a_session_that_is_forgotten_with_a_400_is_replaced_and_a_bad_request_is_not():
    server = Scripted(GET=lambda _: stream(b":\n\n", then_silent=True))
    async with client_of(server) as client:
        server.session = "2"
        assert (await client.call_tool("any", {"say": reply()})).text == "ok"
        server.session = "3"
        async with client.subscribe("note://a"):
            del server.answers["initialize"]
            with pytest.raises(ConnectionClosedError, match="HTTP 400"):
                await client.request("unknown")
            assert (await client.call_tool("any", {"say": reply()})).text == "ok"


@pytest.mark.parametrize(
    ("code", "of_ping", "runs"), [(-32603, -32603, 1), (1, -32601, 1), (1, 2, 1), (1, 1, 2)]
)
async def test_a_server_that_gives_every_error_a_400_has_not_lost_its_session(code, of_ping, runs):
    def refusing(code):
        return JSONResponse({"jsonrpc": "2.0", "error": {"code": code, "message": "No"}}, 400)

    calls = []
    server = Scripted(
        tools_call=lambda _: calls.append(1) or refusing(code), ping=lambda _: refusing(of_ping)
    )
    async with client_of(server) as client:
        with pytest.raises(MCPError if runs == 1 else ConnectionClosedError):
            await client.call_tool("any")
    assert len(calls) == runs


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (lambda _: Response(status_code=501), "does not push"),
        (lambda _: Response("<html>"), "does not push"),
        (lambda _: Response(status_code=502), "HTTP 502"),
        (lambda _: late_refusal, "does not push"),
    ],
    ids=["501", "a page", "502", "late 405"],
)
async def test_a_subscription_with_no_stream_raises(answer, problem):
    async with (
        client_of(Scripted(GET=answer), retry_seconds=1) as client,
        asyncio.timeout(PATIENCE),
    ):
        with pytest.raises((MCPError, ConnectionClosedError), match=problem):
            async with client.subscribe("note://a") as updates:
                await anext(updates)


async def late_refusal(scope, receive, send):
    await asyncio.sleep(2.5)
    await Response(status_code=405)(scope, receive, send)


async def test_a_notice_may_spell_its_uri_otherwise():
    server = Scripted(GET=lambda _: stream(0.3, notice("file:///a%20%C3%A9"), then_silent=True))
    async with client_of(server) as client, client.subscribe("file:///a é") as updates:
        assert await anext(updates) == "file:///a é"


async def test_what_only_looks_like_keep_alives_does_not_end_a_slow_call():
    def slowly(message):
        answer = f"data: {reply(id=message['id'])}\n\n".encode()
        long_line = [b"data: ", *[0.2, b":"] * 4, b"\n\n"]
        return stream(0.2, b": queued\n\n", 0.2, b": started\n\n", *long_line, 7.5, answer)

    async with client_of(Scripted(tools_call=slowly)) as client:
        assert (await client.call_tool("any")).text == "ok"


@pytest.mark.parametrize(
    "noise",
    [
        '{"jsonrpc":"2.0","id":null,"result":{}}',
        '{"jsonrpc":"2.0","id":null,"error":{"code":-32601,"message":"Unknown"}}',
        '{"level":"warn","error":{"code":1}}',
    ],
)
async def test_an_answer_to_a_notification_or_a_log_fails_no_call(noise):
    async with Client([sys.executable, "-c", PARROT], mode="legacy") as client:
        assert (await client.call_tool("any", {"say": f"{noise}\n{reply()}"})).text == "ok"


async def test_an_sse_stream_with_no_keep_alives_is_pinged_even_during_a_call(monkeypatch):
    monkeypatch.setattr("mcpwire._client.sse._PING_SECONDS", 0.3)
    monkeypatch.setattr("mcpwire._client.sse._BUSY_PING_SECONDS", 2)
    app, silent = peer.build().asgi(), asyncio.Event()

    async def muffled(scope, receive, send):
        async def pass_on(message):
            if message["type"] == "http.response.start":
                message["headers"] = [h for h in message["headers"] if b"keepalive" not in h[0]]
            if scope.get("method") != "GET" or not silent.is_set():
                await send(message)

        await app(scope, receive, pass_on)

    async with serving(muffled) as address, Client(URLS["sse"].format(address)) as client:
        held = await start_holding(client, "x")
        assert not (await asyncio.wait([held], timeout=3))[0]
        silent.set()
        with pytest.raises(ConnectionClosedError, match="silent, even to a ping"):
            await held
        silent.clear()


@pytest.mark.parametrize("status", [404, 405])
async def test_a_server_has_no_stream_only_if_it_is_sound_and_refuses_one(status):
    gets, pings = [Response(status_code=status)], [Response(status_code=503)]
    server = Scripted(
        GET=lambda _: gets.pop() if gets else stream(b":\n\n", then_silent=True),
        ping=lambda _: pings.pop() if pings else {},
    )
    async with client_of(server) as client, client.subscribe("note://a"):
        assert len(server.gets) == 2
    gets.append(Response(status_code=status))
    async with client_of(server) as client:
        with pytest.raises(MCPError, match="does not push"):
            await client.subscribe("note://a").__aenter__()


@pytest.mark.parametrize(
    "answer",
    [lambda _: Response(status_code=202), lambda _: stream(), lambda _: stream(then_silent=True)],
    ids=["202", "empty stream", "silence"],
)
async def test_a_probe_with_no_answer_falls_back(answer):
    async with client_of(Scripted(server_discover=answer)) as client:
        assert client.protocol_version == "2025-11-25"


async def test_a_server_that_is_only_slow_to_start_keeps_its_era():
    app, started = peer.build().asgi(), time.monotonic() + 5.5

    async def cold(scope, receive, send):
        if scope["type"] == "http":
            await asyncio.sleep(started - time.monotonic())
        await app(scope, receive, send)

    async with serving(cold) as address, Client(f"http://{address}/mcp") as client:
        assert client.protocol_version == "2026-07-28"
        assert (await client.call_tool("echo", {"text": "hi"})).text == "hi"


async def test_a_server_that_is_rolled_back_an_era_is_probed_again():
    releases = [peer.build().asgi()]

    async def current(scope, receive, send):
        await releases[-1](scope, receive, send)

    async with serving(current) as address, Client(f"http://{address}/mcp") as client:
        assert client.protocol_version == "2026-07-28"
        releases.append(Scripted())
        assert (await client.call_tool("any", {"say": reply()})).text == "ok"
        assert client.protocol_version == "2025-11-25"


def notice(uri):
    message = {
        "jsonrpc": "2.0",
        "method": "notifications/resources/updated",
        "params": {"uri": uri},
    }
    return f"data: {json.dumps(message)}\n\n".encode()


async def test_a_stream_may_begin_with_a_byte_order_mark_and_ask_for_a_pause_with_no_id():
    server = Scripted(
        GET=lambda _: stream(
            0.3, b"\xef\xbb", 0.01, b"\xbf" + notice("note://a/b"), b"retry: 1500\n\n"
        )
    )
    async with client_of(server) as client, client.subscribe("note://a") as updates:
        assert await anext(updates) == "note://a/b"
        await until(lambda: len(server.gets) == 2)
    assert server.gets[1] - server.gets[0] >= 1.5


async def test_a_pause_of_nothing_does_not_spin():
    server = Scripted(
        GET=lambda _: stream(), tools_call=lambda _: stream(b"id: 1\nretry: 0\ndata:\n\n")
    )
    async with client_of(server) as client:
        with pytest.raises(TimeoutError):
            await client.call_tool("any", {}, 1.5)
    assert len(server.gets) <= 6


async def test_keep_alives_are_learned_and_a_stream_that_never_had_any_is_left_open():
    beating = Scripted(GET=lambda _: stream(*[0.2, b": ping\n\n"] * 3, then_silent=True))
    quiet = Scripted(GET=lambda _: stream(b": connected\n\n", then_silent=True))
    async with (
        client_of(quiet) as patient,
        patient.subscribe("note://a"),
        client_of(beating) as client,
        client.subscribe("note://a") as updates,
    ):
        assert await asyncio.wait_for(anext(updates), PATIENCE) == "note://a"
    assert (len(beating.gets), len(quiet.gets)) == (2, 1)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("transport", URLS)
async def test_a_redirect_is_followed_or_named(transport, status):
    app = peer.build().asgi()

    async def moved(scope, receive, send):
        if "/old" in scope.get("path", ""):
            return await RedirectResponse(scope["path"].replace("/old", ""), status)(
                scope, receive, send
            )
        return await app(scope, receive, send)

    async with serving(moved) as address:
        client = Client(URLS[transport].format(f"{address}/old"))
        if transport == "http" and status < 307:
            with pytest.raises(
                ConnectionClosedError, match=f"redirects to http://{address}/mcp with HTTP {status}"
            ):
                await client.__aenter__()
        else:
            async with client:
                assert (await client.call_tool("echo", {"text": "hi"})).text == "hi"


@pytest.mark.parametrize("url", URLS.values())
async def test_a_custom_notification_with_a_subscriptions_id_reaches_the_handler(url):
    server, heard = peer.build(), asyncio.Queue()

    @server.middleware
    async def announce(ctx, call_next):
        if "resourceSubscriptions" in ctx.params.get("notifications", ()):
            for named in (ctx.request_id, "someone else's"):
                await ctx.notify(
                    "acme/news", {"_meta": {"io.modelcontextprotocol/subscriptionId": named}}
                )
        return await call_next(ctx)

    options = {"mode": "2026-07-28", "message_handler": lambda method, _: heard.put_nowait(method)}
    async with (
        serving(server.asgi()) as address,
        Client(url.format(address), **options) as client,
        client.subscribe("note://a"),
        asyncio.timeout(PATIENCE),
    ):
        assert [await heard.get(), await heard.get()] == ["acme/news"] * 2


async def test_a_child_can_be_given_a_minimal_environment(monkeypatch):
    monkeypatch.setenv("CLOUD_SECRET", "x")
    for inherits in (True, False):
        command = [sys.executable, "-c", PARROT]
        async with Client(command, mode="legacy", env={"GIVEN": "1"}, inherit_env=inherits):
            [child] = [each for each in psutil.Process().children() if each.cmdline() == command]
            variables = child.environ()
        assert {"GIVEN", "PATH"} <= variables.keys() and ("CLOUD_SECRET" in variables) == inherits


async def test_a_launchers_child_ends_though_it_is_in_no_group_with_it(tmp_path):
    launcher = f"""
import subprocess, sys
sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
child = subprocess.Popen(sleep, start_new_session=True)
open("pid", "w").write(str(child.pid))
{PARROT}"""
    async with Client([sys.executable, "-c", launcher], mode="legacy", cwd=tmp_path):
        pid = int((tmp_path / "pid").read_text())
    await until(lambda: is_gone(pid))
