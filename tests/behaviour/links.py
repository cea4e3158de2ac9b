"""The raw client on each transport."""

import asyncio
import contextlib
import sys
import tempfile

import httpx2
import websockets

from mcpwire import Limits
from mcpwire.transports import serve_connection
from tests.behaviour import server as subject
from tests.behaviour.wire import CAPABILITIES, PREFIX, SESSION, STATELESS, Wire
from tests.support import PATIENCE, ROOT, environment, serving, serving_directly

TRANSPORTS = ["memory", "stdio", "websocket", "sse", "http"]
NETWORK = TRANSPORTS[2:]
# The same on `serve`'s own driver, in place of ASGI.
DIRECT = ["direct_websocket", "direct_sse", "direct_http"]
STDIO = [sys.executable, "-m", "tests.behaviour.server"]
POST = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}


def http_client(address):
    # The address is plain HTTP, and loading certificates would take longer than most tests.
    return httpx2.AsyncClient(
        base_url=f"http://{address}", timeout=PATIENCE, trust_env=False, verify=False
    )


def socket_to(address, path="/mcp", **options):
    return websockets.connect(f"ws://{address}{path}", proxy=None, max_size=None, **options)


def mirrored(sent):
    """The headers of a stateless request."""
    params = sent.get("params") if isinstance(sent, dict) else None
    params = params if isinstance(params, dict) else {}
    meta = params.get("_meta") if isinstance(params.get("_meta"), dict) else {}
    headers = {
        "MCP-Protocol-Version": meta.get(PREFIX + "protocolVersion", STATELESS),
        "Mcp-Method": sent.get("method") if isinstance(sent, dict) else None,
        "Mcp-Name": params.get("name", params.get("uri")),
    }
    return {name: str(value) for name, value in headers.items() if value is not None}


async def events(response):
    """Each SSE event as its fields. A comment is under the empty name."""
    lines, partial = [], bytearray()
    async for chunk in response.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, partial = bytes(partial + end).rstrip(b"\r"), bytearray()
            if line:
                lines.append(line.decode().partition(":"))
            elif lines:
                yield {name: value.removeprefix(" ") for name, _, value in lines}
                lines = []
        partial += rest


class Link(Wire):
    async def __aenter__(self):
        self.stack, self.tasks = contextlib.AsyncExitStack(), []
        return self

    def spawn(self, work):
        self.tasks.append(asyncio.create_task(work))
        return self.tasks[-1]

    async def __aexit__(self, *_):
        async with self.stack:
            for task in self.tasks:
                task.cancel()
            outcomes = await asyncio.gather(*self.tasks, return_exceptions=True)
        assert not [each for each in outcomes if isinstance(each, Exception)]

    async def read(self, frames):
        async for frame in frames:
            self.received(frame)

    async def read_events(self, stream):
        async for event in stream:
            if event.get("data"):
                assert event["event"] == "message"
                self.received(event["data"].encode())


class Memory(Link):
    transport = "memory"

    async def connect(self, server):
        self.queue = asyncio.Queue()

        async def incoming():
            while (data := await self.queue.get()) is not None:
                yield data

        async def send(data):
            self.received(data)

        self.served = self.spawn(serve_connection(server, incoming(), send))

    async def write(self, data, sent):
        self.queue.put_nowait(data)


class Stdio(Link):
    transport = "stdio"

    async def connect(self, command=STDIO, **variables):
        self.log = self.stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self.process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=self.log,
            cwd=ROOT,
            env=environment(**variables),
            limit=2**26,
        )
        self.stack.push_async_callback(self.stop)
        self.spawn(self.read(line.removesuffix(b"\n") async for line in self.process.stdout))

    async def write(self, data, sent):
        self.process.stdin.write(data + b"\n")
        await self.process.stdin.drain()

    @property
    def stderr(self):
        self.log.seek(0)
        return self.log.read().decode()

    async def end_input(self):
        """The exit status."""
        self.process.stdin.close()
        return await asyncio.wait_for(self.process.wait(), PATIENCE)

    async def stop(self):
        if self.process.returncode is None:
            self.process.kill()
        self.process.stdin.close()
        await self.process.communicate()


class WebSocket(Link):
    transport = "websocket"

    async def connect(self, address):
        self.socket = await self.stack.enter_async_context(socket_to(address, subprotocols=["mcp"]))
        self.spawn(self.read(frame.encode() async for frame in self.socket))

    async def write(self, data, sent):
        try:
            await self.socket.send(data.decode())
        except UnicodeDecodeError:
            await self.socket.send(data)


class Sse(Link):
    transport = "sse"

    async def connect(self, address):
        self.http = await self.stack.enter_async_context(http_client(address))
        stream = events(await self.stack.enter_async_context(self.http.stream("GET", "/mcp/sse")))
        first = await anext(stream)
        assert first["event"] == "endpoint"
        self.endpoint = first["data"]
        self.spawn(self.read_events(stream))

    async def write(self, data, sent):
        response = await self.http.post(self.endpoint, content=data, headers=POST)
        if response.status_code != 202:
            self.received(response.content)


class Http(Link):
    transport = "http"

    async def connect(self, address):
        self.http = await self.stack.enter_async_context(http_client(address))
        self.session, self.posts = {}, {}

    async def open(self):
        await super().open()
        if not self.stateless:
            stream = self.http.stream("GET", "/mcp", headers=self.session)
            self.spawn(self.read_events(events(await self.stack.enter_async_context(stream))))

    async def write(self, data, sent):
        post = self.spawn(self.post(data, sent))
        if isinstance(sent, dict) and "method" in sent and "id" in sent:
            self.posts[repr(sent["id"])] = post
        elif isinstance(sent, dict):
            await post

    async def post(self, data, sent):
        claims = b'/protocolVersion"' in data
        headers = POST | (mirrored(sent) if claims or self.stateless else self.session)
        if isinstance(sent, dict) and sent.get("method") == "initialize" and not claims:
            headers = POST
        async with self.http.stream("POST", "/mcp", content=data, headers=headers) as response:
            if session_id := response.headers.get("mcp-session-id"):
                self.session = {"Mcp-Session-Id": session_id}
                if "2025-06-18" <= self.revision < STATELESS:
                    self.session["MCP-Protocol-Version"] = self.revision
            if response.headers.get("content-type") == "text/event-stream":
                await self.read_events(events(response))
            elif body := await response.aread():
                self.received(body)

    async def cancel(self, id):
        if not self.stateless:
            await super().cancel(id)
        elif post := self.posts.get(repr(id)):
            post.cancel()
            await asyncio.wait([post])


LINKS = {link.transport: link for link in (Memory, Stdio, WebSocket, Sse, Http)}


@contextlib.asynccontextmanager
async def dial(
    transport, target, revision=SESSION, *, opened=True, capabilities=CAPABILITIES, **env
):
    """A client of an address, a command or, in memory, a server."""
    async with LINKS[transport](revision, capabilities) as wire:
        wire.target = target
        await wire.connect(target, **env)
        if opened:
            await wire.open()
        yield wire
        assert not wire.problems


@contextlib.asynccontextmanager
async def connected(transport, revision=SESSION, limits=None, **options):
    """A test server of its own, and a client of it."""
    limits = limits or {}
    async with contextlib.AsyncExitStack() as stack:
        if transport == "stdio":
            target = STDIO
            options |= {f"MCPWIRE_{name.upper()}": str(value) for name, value in limits.items()}
        else:
            target = subject.build(limits=Limits(**limits))
            if transport in DIRECT:
                transport = transport.removeprefix("direct_")
                target = await stack.enter_async_context(serving_directly(target))
            elif transport != "memory":
                target = await stack.enter_async_context(serving(target.asgi()))
        yield await stack.enter_async_context(dial(transport, target, revision, **options))
