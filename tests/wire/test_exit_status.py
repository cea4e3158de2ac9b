"""A server whose lifespan fails says why and exits with a failure, whatever its threads do."""

import subprocess
import sys

import pytest

from tests.support import PATIENCE, ROOT, environment

APP = """
import asyncio, sys, threading, time
import anyio.to_thread
from mcpwire import Server, lowlevel

front, thread, when = sys.argv[1:]
blocked = threading.Event()

def block():
    blocked.set()
    time.sleep(100)

async def lifespan(server):
    if thread == "asyncio":
        asyncio.get_running_loop().run_in_executor(None, block)
    elif thread == "anyio":
        kept = asyncio.create_task(anyio.to_thread.run_sync(block, abandon_on_cancel=True))
    elif thread == "own":
        threading.Thread(target=block).start()
    while thread != "none" and not blocked.is_set():
        await asyncio.sleep(0.01)
    if when == "end":
        yield
    raise RuntimeError("no " + "database")

async def by_table():
    async with lowlevel.stdio_server() as streams:
        await lowlevel.Server("app", lifespan=lifespan).run(*streams)

if front == "table":
    asyncio.run(by_table())
elif front == "serve":
    Server("app", lifespan=lifespan).serve(port=0)
else:
    Server("app", lifespan=lifespan).run()
"""


def finished(script, *arguments):
    options = {"input": "", "capture_output": True, "text": True, "timeout": PATIENCE}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment(), **options)


@pytest.mark.parametrize(
    "case",
    [
        *(f"run {thread} start" for thread in ("none", "asyncio", "anyio", "own")),
        *(f"run {thread} end" for thread in ("none", "asyncio")),
        *(f"serve {thread} start" for thread in ("asyncio", "anyio")),
        *(f"table {thread} start" for thread in ("asyncio", "anyio")),
    ],
)
def test_a_failed_lifespan_is_told_and_is_a_failure(case):
    done = finished(APP, *case.split())
    assert done.returncode == (3 if case.startswith("serve") else 1)
    assert done.stderr.count("RuntimeError: no database") == 1
    assert done.stdout == ""


CATCHES = """
import asyncio, sys, threading, time
from mcpwire import Server, lowlevel

async def lifespan(server):
    raise RuntimeError
    yield

def job():
    time.sleep(1.5)
    print("job done", file=sys.stderr)

async def by_table():
    try:
        async with lowlevel.stdio_server() as streams:
            await lowlevel.Server("app", lifespan=lifespan).run(*streams)
    except RuntimeError:
        asyncio.get_running_loop().run_in_executor(None, job)

if sys.argv[1] == "table":
    asyncio.run(by_table())
else:
    try:
        Server("app", lifespan=lifespan).run()
    except RuntimeError:
        threading.Thread(target=job).start()
"""


@pytest.mark.parametrize("front", ["run", "table"])
def test_a_program_that_catches_the_failure_goes_on_to_its_own_end(front):
    done = finished(CATCHES, front)
    assert (done.returncode, done.stderr) == (0, "job done\n")
