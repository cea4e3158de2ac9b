"""What the client keeps for a slow reader, or for many streams, is bounded."""

import asyncio
import contextlib
import sys
import time

import psutil
import pytest

from mcpwire import Client, ConnectionClosedError, Server
from tests.client.test_failures import OLD_SERVER
from tests.support import PATIENCE, serving

pytestmark = pytest.mark.anyio


def old_server(folder, fault):
    script = folder / "old.py"
    script.write_text(OLD_SERVER.replace("FAULT", fault.strip()))
    return Client([sys.executable, str(script)], mode="legacy", read_timeout_seconds=PATIENCE)


async def test_a_server_that_asks_and_never_reads_is_given_up(tmp_path):
    fault = """
        for number in range(100):
            ping = {"jsonrpc": "2.0", "id": f"{number} {'x' * 1_000_000}", "method": "ping"}
            print(json.dumps(ping), flush=True)
    """
    async with old_server(tmp_path, fault) as client:
        with pytest.raises(ConnectionClosedError, match="max_queued_bytes"):
            await client.request("acme/flood")


async def test_more_streams_than_one_pool_holds_all_get_their_notices():
    server, uris = Server("test"), [f"t://{number}" for number in range(150)]
    server.add_resource("t://{a}", lambda a: a)
    async with serving(server.asgi()) as address, Client(f"http://{address}/mcp") as client:
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(PATIENCE):
            streams = [await stack.enter_async_context(client.subscribe(uri)) for uri in uris]
            for uri in uris:
                server.notify_updated(uri)
            assert [await anext(each) for each in streams] == uris
        assert (await client.read_resource("t://1")).contents[0].text == "1"


async def test_the_connections_of_a_burst_serve_the_next_and_close_once_they_are_idle(monkeypatch):
    server, together = Server("test"), asyncio.Barrier(30)

    @server.tool
    async def meet() -> None:
        await together.wait()

    async with serving(server.asgi()) as address, Client(f"http://{address}/mcp") as client:

        def connections():
            port, own = int(address.rpartition(":")[2]), psutil.Process().net_connections()
            return {each.laddr for each in own if each.raddr and each.raddr.port == port}

        async def burst():
            async with asyncio.timeout(PATIENCE):
                await asyncio.gather(*(client.call_tool("meet") for _ in range(30)))
            return connections()

        first = await burst()
        assert len(first) >= 30
        assert len(await burst() - first) <= 3
        monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 6)
        await client.list_tools()
        async with asyncio.timeout(PATIENCE):
            while connections() & first:
                await asyncio.sleep(0.01)
