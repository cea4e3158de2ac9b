"""Workers in this process that use Redis in every way, and an address that can be moved."""

import asyncio
import contextlib
import itertools
import secrets
from dataclasses import dataclass

from pydantic import BaseModel

from mcpwire import Client, Context, MCPError, RateLimit, Server
from tests.deployment.peers import HELLO, Peer, http, request, text
from tests.support import PATIENCE, serving, until

_numbers = itertools.count()


class Sale(BaseModel):
    number: int


class Note(BaseModel):
    note: str


def make(url, **options):
    server = Server("shop", redis=url, **options)
    server.event("sale")(Sale)

    @server.tool
    async def measure(note: str = "") -> int:
        return len(note)

    @server.tool
    async def export(ctx: Context, size: int = 1) -> str:
        """Its result can be had only by resuming the stream."""
        await ctx.close_sse_stream()
        await asyncio.sleep(0.01)
        return "x" * size

    @server.tool
    async def enquire(ctx: Context) -> int:
        return len((await ctx.elicit("Well?", Note)).data.note)

    @server.tool(task=True)
    async def job(note: str = "") -> str:
        return "done"

    @server.prompt
    def limited() -> str:
        return "ok"

    server.middleware(RateLimit("1/hour", methods="prompts/get", key=lambda c: c.headers["x-who"]))
    return server


@dataclass
class Worker:
    server: Server
    address: str


@contextlib.asynccontextmanager
async def workers(url, count=2, **options):
    async with contextlib.AsyncExitStack() as stack:
        servers = [make(url, **options) for _ in range(count)]
        yield [Worker(s, await stack.enter_async_context(serving(s.asgi()))) for s in servers]
        # Or the publisher's thread would go on trying, and write to another test's log.
        for server in servers:
            await server.flush_async(PATIENCE)


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "mcpwire"]


async def initialize(worker):
    async with http() as poster:
        url = f"http://{worker.address}/mcp"
        return await poster.post(url, json=request("initialize", HELLO))


async def eventually(attempt):
    """Tries until it neither is refused nor returns False."""
    async with asyncio.timeout(PATIENCE):
        while True:
            with contextlib.suppress(MCPError, ConnectionError):
                if await attempt() is not False:
                    return
            await asyncio.sleep(0.05)


async def exported(peer, size=1):
    """Returns the id of a call whose stream has been closed by the server."""
    call = await peer.start("export", size=size)
    await peer.latest
    return call


async def is_let_through(worker, who):
    async with Peer("http", worker.address, headers={"x-who": who}) as peer:
        return "result" in await peer.request("prompts/get", {"name": "limited"})


async def share_everything(first, second):
    """Waits until each use of Redis works, from one worker to the other."""

    async def session():
        return (await initialize(first)).status_code == 200

    async def events():
        async with client.events("sale") as inbox, asyncio.timeout(PATIENCE):
            numbers = [next(_numbers), next(_numbers)]
            await first.server.emit(Sale(number=numbers[0]))
            await asyncio.to_thread(first.server.emit_sync, Sale(number=numbers[1]))
            assert [(await anext(inbox)).data["number"] for _ in numbers] == numbers

    async def tasks():
        async with Client(f"http://{first.address}/mcp") as starter:
            task = await starter.start_tool("job")
        assert (await client.task(task.id).result()).content[0].text == "done"

    async def rate():
        who = secrets.token_hex(4)
        return [await is_let_through(each, who) for each in (first, second)] == [True, False]

    async def broadcast():
        first.server.broadcast("notifications/sale")
        await asyncio.sleep(0.02)
        return any(each.get("method") == "notifications/sale" for each in sse.inbox)

    async def forwarding():
        sse.address = first.address
        reply = await sse.call("measure", note="four")
        return "result" in reply and text(reply) == "4"

    await eventually(session)
    async with Client(f"http://{second.address}/mcp") as client, Peer("sse", second.address) as sse:
        for attempt in (events, tasks, rate, broadcast):
            await eventually(attempt)
        await sse.subscribe("item://a")
        first.server.notify_updated("item://a")
        await sse.updated("item://a")
        await eventually(forwarding)


class Switch:
    """One address in front of Redis. A connection stays with the server that it was made to."""

    def __init__(self, port):
        self.port = port
        self.silent = set()
        # A connection that is about to carry these bytes is closed instead.
        self.cut_at = None
        # These bytes wait for as long as they are named here, and `held` counts them.
        self.hold_at, self.held = None, 0
        self.bytes_per_second = None
        self._relays = set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1")
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, reader, writer):
        self._relays.add(asyncio.current_task())
        port = self.port

        async def copy(source, target):
            with contextlib.suppress(OSError), contextlib.closing(target):
                while data := await source.read(65536):
                    if self.cut_at and self.cut_at in data:
                        return
                    if self.hold_at and self.hold_at in data:
                        self.held += 1
                        await until(lambda: self.hold_at is None)
                    if self.bytes_per_second:
                        await asyncio.sleep(len(data) / self.bytes_per_second)
                    if port not in self.silent:
                        target.write(data)

        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            back_reader, back_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, back_writer), copy(back_reader, writer))
