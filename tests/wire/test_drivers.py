"""`serve`'s own driver beside ASGI on plain uvicorn: the same bytes in, the same answers out."""

import asyncio
import contextlib
import contextvars
import itertools
import json
import random
import re
import sys

import httptools
import pytest
from starlette.responses import Response, StreamingResponse

from mcpwire import Context, Limits, Server
from mcpwire.auth import AccessToken
from tests.behaviour.links import POST, dial, mirrored
from tests.behaviour.wire import SESSION
from tests.limits.app import call
from tests.support import PATIENCE, serving, serving_directly, until

pytestmark = pytest.mark.anyio

KIB = 1024
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": 13,
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
MALFORMED = [
    b"\x16\x03\x01\x02\x00\x01",
    b"POST /mcp\x00 HTTP/1.1\r\n\r\n",
    b"POST /mcp HTTP/1.1\nHost: localhost\n\n",
    b"POST /mcp HTTP/1.1\r\nHost : localhost\r\n\r\n",
    b"POST /mcp HTTP/1.1\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\n",
    b"POST /mcp HTTP/1.1\r\nContent-Length: -2\r\n\r\n",
    b"POST /mcp HTTP/1.1\r\nContent-Length: 99999999999999999999999\r\n\r\n",
    b"POST /mcp HTTP/1.1\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n",
    b"POST /mcp HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\nzz",
    b"POST /mcp HTTP/9.9\r\n\r\n",
    b"FETCH /mcp HTTP/1.1\r\n\r\n",
]


def build():
    server = Server("both", limits=Limits(max_message_bytes=400 * KIB))

    @server.tool
    async def echo(text: str) -> str:
        return text

    @server.tool
    async def later(text: str) -> str:
        await asyncio.sleep(0.002)
        return text

    @server.tool
    async def steps(text: str, ctx: Context) -> str:
        await ctx.report_progress(1)
        await asyncio.sleep(0.002)
        return text

    @server.tool
    async def seen(text: str, ctx: Context) -> str:
        request = ctx.request
        return f"{request.method} {request.url} {request.client.host} {request.headers.items()}"

    @server.custom_route("/own", methods=["GET", "POST"])
    async def own(request):
        return Response(await request.body())

    @server.custom_route("/pieces", methods=["GET"])
    async def pieces(request):
        return StreamingResponse(iter([b"one", b"two"]))

    return server


@pytest.fixture(scope="module")
async def both():
    server = build()
    async with (
        serving_directly(server) as direct,
        serving(server.asgi(), server_header=False) as plain,
        # They share a runtime, so this session is at both.
        dial("http", direct, SESSION) as wire,
    ):
        yield direct, plain, wire.session["Mcp-Session-Id"]


def head(line, headers, version="1.1"):
    fields = [("Host", "localhost"), *headers.items()]
    lines = [f"{line} HTTP/{version}", *(f"{name}: {value}" for name, value in fields), "", ""]
    return "\r\n".join(lines).encode()


def posted(sent, headers=None, path="/mcp", version="1.1"):
    body = json.dumps(sent).encode()
    headers = POST | mirrored(sent) | {"Content-Length": len(body)} | (headers or {})
    return head(f"POST {path}", headers, version) + body


def in_chunks(rng, body):
    cuts = sorted({0, len(body), *(rng.randrange(len(body) + 1) for _ in range(3))})
    parts = [body[start:end] for start, end in itertools.pairwise(cuts)]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
    return chunks + rng.choice([b"0\r\n\r\n", b"0;last\r\nTrailer: yes\r\n\r\n"])


def any_post(rng, session):
    size = rng.choice([0, 1, 50, 50, 50, 9 * KIB, 70 * KIB, 300 * KIB, 500 * KIB])
    sent = call(rng.choice(["echo", "later", "steps", "seen", "unknown"]), text="x" * size)
    headers = POST | mirrored(sent)
    if rng.random() < 0.3:
        sent["params"]["_meta"], headers = {}, POST | {"Mcp-Session-Id": session}
    sent["params"]["_meta"] = sent["params"]["_meta"] | {"progressToken": 1}
    oddities = [
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://elsewhere.example"},
        {"Accept": "text/event-stream"},
        {"Accept": "text/html"},
        {"Content-Type": "text/plain"},
        {"Mcp-Session-Id": "unknown"},
        {"Mcp-Method": "ping"},
        {"X-Twice": 1, "x-twice": 2, "X-Empty": ""},
        {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"},
        {"Expect": "100-continue"},
        {"Connection": "keep-alive"},
    ]
    for _ in range(rng.choice([0, 0, 1, 2])):
        headers |= rng.choice(oddities)
    body = json.dumps(sent).encode()
    body = rng.choice([*[body] * 6, body + b"\r\n\r\n ", body[:-1], b"", b'{"jsonrpc":"2.0"}'])
    paths = ["/mcp/", "/mcp?a=1&b", "/%6dcp", "/mcp#part", "/own", "/none", "/mcp/messages"]
    line = "POST " + rng.choice(["/mcp"] * 10 + paths)
    if rng.random() < 0.25:
        return head(line, headers | {"Transfer-Encoding": "chunked"}) + in_chunks(rng, body)
    length = rng.choice(["", "", "0" * 3]) + str(len(body))
    return head(line, headers | {"Content-Length": length}) + body + rng.choice([b"", b"", b"\r\n"])


def any_other(rng):
    method = rng.choice(["GET", "GET", "DELETE", "OPTIONS", "PUT"])
    path = rng.choice(["/mcp", "/health", "/own", "/pieces", "/", "http://localhost/mcp"])
    headers = rng.choice([{}, {"Mcp-Session-Id": "unknown"}, {"Origin": "http://localhost"}])
    return head(f"{method} {path}", headers)


def any_last(rng):
    """One after which there is no more HTTP."""
    echo = call("echo", text="last")
    return rng.choice(
        [
            posted(echo, {"Connection": "close"}),
            posted(call("later", text="last"), {"Connection": "close", "Accept": "text/*"}),
            posted(echo, version="1.0"),
            head("GET /health", {"Connection": "close"}),
            head("GET /mcp", WEBSOCKET),
            rng.choice(MALFORMED),
            rng.choice(MALFORMED),
        ]
    )


class Client:
    """Keeps each response's status, headers and body, less what differs from one to the next."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.parser = httptools.HttpResponseParser(self)
        self.responses, self.finals = [], 0

    def on_message_begin(self):
        self.headers, self.body = [], b""

    def on_header(self, name, value):
        self.headers.append((name.lower(), b"" if name.lower() == b"date" else value))

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        status, body = self.parser.get_status_code(), re.sub(rb"(?m)^id: .*", b"id", self.body)
        self.responses.append((status, self.headers, body))
        self.finals += status != 100

    async def send(self, data, rng=None):
        cuts = []
        if rng is not None:
            cuts = [rng.randrange(len(data) + 1) for _ in range(rng.choice([0, 2, 6]))]
            # Most of all, inside and around each blank line.
            ends = [found.start() for found in re.finditer(b"\r\n\r\n", data)]
            cuts += [at + rng.randrange(6) for at in ends if rng.random() < 0.5]
        cuts = sorted({0, len(data), *cuts})
        for start, end in itertools.pairwise(cuts):
            self.writer.write(data[start:end])
            for _ in range(4):
                await asyncio.sleep(0)

    async def read(self, count):
        async with asyncio.timeout(PATIENCE):
            while self.finals < count and (data := await self.reader.read(256 * KIB)):
                with contextlib.suppress(httptools.HttpParserUpgrade):
                    self.parser.feed_data(data)
        return self.responses

    async def is_closed(self):
        with contextlib.suppress(ConnectionError):
            return await asyncio.wait_for(self.reader.read(), PATIENCE) == b""
        return True


@contextlib.asynccontextmanager
async def client_of(address):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    try:
        yield Client(reader, writer)
    finally:
        writer.transport.abort()


async def conversation(address, seed, session):
    rng, count = random.Random(seed), 0
    async with client_of(address) as client:
        for _ in range(3):
            pipelined = [
                any_post(rng, session) if rng.random() < 0.75 else any_other(rng)
                for _ in range(rng.choice([1, 1, 2, 5]))
            ]
            count += len(pipelined)
            await asyncio.gather(client.send(b"".join(pipelined), rng), client.read(count))
        # uvicorn acts on some of these at once, whatever it still owes to the requests before.
        last = any_last(rng)
        await client.send(last, None if last in MALFORMED else rng)
        await client.read(count + 1)
        assert client.finals == count + 1
        assert client.responses[-1][0] == 101 or await client.is_closed()
        return client.responses


@pytest.mark.parametrize("first", range(0, 200, 25))
async def test_both_drivers_answer_alike(both, first):
    direct, plain, session = both
    statuses = set()
    for seed in range(first, first + 25):
        ours = await conversation(direct, seed, session)
        assert ours == await conversation(plain, seed, session), f"seed {seed}"
        statuses |= {status for status, _, _ in ours}
    assert statuses >= {100, 200, 400, 404, 405, 413}


async def test_a_conversation_may_be_split_at_any_byte(both):
    direct, plain, _ = both
    sent = call("echo", text="hi")
    chunked = head("POST /mcp", POST | mirrored(sent) | {"Transfer-Encoding": "chunked"})
    data = posted(sent) + chunked + in_chunks(random.Random(0), json.dumps(sent).encode())
    async with client_of(plain) as client:
        await client.send(data)
        expected = await client.read(2)
    async with client_of(direct) as client:
        for cut in range(len(data)):
            await client.send(data[:cut])
            await client.send(data[cut:])
        assert await client.read(2 * len(data)) == expected * len(data)


@pytest.mark.parametrize("malformed", MALFORMED)
async def test_what_came_before_a_malformed_request_is_answered(both, malformed):
    async with client_of(both[0]) as client:
        await client.send(posted(call("later", text="hi")) + malformed)
        assert [status for status, _, _ in await client.read(2)] == [200, 400]
        assert await client.is_closed()


@pytest.mark.parametrize("more", [{}, {"Expect": "100-continue"}])
async def test_an_offer_of_http2_is_ignored(both, more):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    async with client_of(both[0]) as client:
        await client.send(posted(call("echo", text="from Java"), offer | more) * 2)
        bodies = [body for status, _, body in await client.read(2) if status != 100]
    assert [b"from Java" in body for body in bodies] == [True, True]


async def test_nothing_follows_a_request_that_gives_its_length_in_two_ways(both):
    """Older httptools takes an empty Transfer-Encoding for none."""
    unclear = head("POST /own", {"Transfer-Encoding": "", "Content-Length": 5}) + b"first"
    async with client_of(both[0]) as client:
        await client.send(unclear + posted(call("echo", text="second")))
        [(status, _, body)] = await client.read(2)
    assert status == 400 or body == b"first"


async def test_websocket_messages_of_every_length_arrive_whole(both):
    async with dial("websocket", both[0], SESSION) as wire:
        for size in (*range(80), *range(65_440, 65_500)):
            assert (await wire.call("echo", text="x" * size))["content"][0]["text"] == "x" * size


async def test_a_task_factory_may_wrap_each_coroutine():
    """Sentry's does."""

    async def wrapped(coroutine):
        return await coroutine

    def factory(loop, coroutine, **options):
        return asyncio.Task(wrapped(coroutine), loop=loop, **options)

    async with serving_directly(build()) as address, client_of(address) as client:
        asyncio.get_running_loop().set_task_factory(factory)
        try:
            await client.send(posted(call("later", text="x" * 300 * KIB)))
            assert [status for status, _, _ in await client.read(1)] == [200]
        finally:
            asyncio.get_running_loop().set_task_factory(None)


async def test_the_body_of_an_upgrade_is_never_taken_for_a_request(both):
    inner = posted(call("echo", text="inner"))
    offer = {"Connection": "Upgrade", "Upgrade": "other", "Content-Length": len(inner)}
    async with client_of(both[0]) as client:
        await client.send(head("POST /own", offer) + inner)
        assert len(await client.read(2)) == 1


async def test_a_remembered_head_and_its_token_are_soon_forgotten(monkeypatch):
    monkeypatch.setattr("mcpwire.transports._direct.connection.SWEEP_SECONDS", 0.5)
    server, tokens = Server("a"), []

    @server.tool
    async def keep(text: str, ctx: Context) -> None:
        tokens.append(dict(ctx.request.scope["headers"])[b"authorization"])

    async with serving_directly(server) as address, client_of(address) as client:
        await client.send(posted(call("keep", text=""), {"Authorization": "Bearer secret"}))
        await client.read(1)
        # The list's reference, and the argument's.
        await until(lambda: sys.getrefcount(tokens[0]) == 2)


async def test_no_request_sees_the_variables_of_the_one_before():
    user = contextvars.ContextVar("user", default="nobody")

    class Verifier:
        async def verify_token(self, token):
            if token == "ann":
                user.set(token)
            return AccessToken(token=token, client_id=token, scopes=[])

    server = Server("a", token_verifier=Verifier())

    @server.tool
    async def who(text: str) -> str:
        return user.get()

    def by(token, size, **headers):
        return posted(call("who", text="x" * size), {"Authorization": f"Bearer {token}", **headers})

    async with serving_directly(server) as address, client_of(address) as client:
        for size in (1, 300 * KIB):
            for headers in ({}, {"Expect": "100-continue"}):
                await client.send(by("ann", size, **headers) + by("bob", size, **headers))
        bodies = [body for status, _, body in await client.read(8) if status != 100]
    assert [b'"ann"' in body for body in bodies] == [True, False] * 4
