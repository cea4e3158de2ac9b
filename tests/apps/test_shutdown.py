"""A call that a shutdown cancels still rolls back, before the lifespan ends."""

import asyncio
import contextlib
import sys

import fastapi
import pytest

from mcpwire import Depends, Limits, Server
from tests.deployment.peers import client
from tests.features.common import refusal
from tests.support import MCPWIRE, PATIENCE, launched, until

pytestmark = pytest.mark.anyio


def say(text):
    print(f"[{text}]", file=sys.stderr, flush=True)


@contextlib.asynccontextmanager
async def pool(server):
    yield
    say("pool closed")


async def transaction(seconds: float):
    try:
        yield
    except Exception:
        await asyncio.sleep(seconds)
        say("rolled back")
        raise


async def work(seconds: float) -> None:
    say("working")
    await asyncio.Event().wait()


server = Server("shop", lifespan=pool, limits=Limits(shutdown_grace=0.1))
server.add_tool(work, name="ours", dependencies=[Depends(transaction)])
server.add_tool(work, name="fastapi", dependencies=[fastapi.Depends(transaction)])


async def shut_down_during(tool, seconds):
    with launched(*MCPWIRE, "serve", f"{__name__}:server", "--port", "{port}") as running:
        async with client("http", running.address) as peer:
            call = asyncio.create_task(peer.call_tool(tool, {"seconds": seconds}))
            await until(lambda: "[working]" in running.output)
            running.process.terminate()
            assert (await refusal(call)).code == -31002
        await asyncio.to_thread(running.process.wait, PATIENCE)
        return running.output


@pytest.mark.parametrize("tool", ["ours", "fastapi"])
async def test_teardown_goes_on_past_the_grace(tool):
    output = await shut_down_during(tool, 0.6)
    assert output.index("[rolled back]") < output.index("[pool closed]")


async def test_teardown_that_hangs_does_not_hold_the_exit():
    output = await shut_down_during("ours", 3600)
    assert "[pool closed]" in output and "[rolled back]" not in output
