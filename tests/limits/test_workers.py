"""What a plain function sees in its worker thread, and what the workers leave behind."""

import asyncio
import contextvars
import gc
import random
import sqlite3
import subprocess
import sys
import threading
import time
import weakref

import anyio
import pytest
from anyio import from_thread, to_thread

from mcpwire import Client, Depends, Server, get_context
from tests.support import PATIENCE, ROOT, environment, until

pytestmark = pytest.mark.anyio

NAME = contextvars.ContextVar("name", default="nobody")


async def text(client, tool, **arguments):
    async with asyncio.timeout(PATIENCE):
        result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.content[0].text


async def test_each_call_has_its_own_context_in_the_thread_and_back_on_the_loop():
    server = Server("threads")

    @server.middleware
    async def name_it(ctx, call_next):
        if name := ctx.params.get("arguments", {}).get("name"):
            NAME.set(name)
        return await call_next(ctx)

    async def on_the_loop():
        return NAME.get() + get_context().params["arguments"]["name"]

    @server.tool
    def who(name: str) -> str:
        seen = [NAME.get(), from_thread.run_sync(NAME.get), from_thread.run(on_the_loop)]
        NAME.set("left over")
        return " ".join(seen)

    async with Client(server) as client:
        answers = await asyncio.gather(*(text(client, "who", name=str(n)) for n in range(60)))
        assert answers == [f"{n} {n} {n}{n}" for n in range(60)]
        assert await text(client, "who", name="") == "nobody nobody nobody"


async def test_a_function_may_start_an_event_loop_of_its_own():
    server, inner = Server("outer"), Server("inner")

    @inner.tool
    def deep() -> str:
        return "deep"

    async def call_inner():
        async with Client(inner) as client:
            return await text(client, "deep")

    @server.tool
    def nested() -> str:
        return anyio.run(call_inner)

    async with Client(server) as client:
        assert await text(client, "nested") == "deep"


class Unusual(BaseException):
    pass


@pytest.mark.parametrize(
    "kind", [ValueError, StopIteration, Unusual, SystemExit, asyncio.CancelledError]
)
async def test_any_exception_reaches_the_call_and_the_worker_goes_on(kind, caplog):
    server, caught = Server("threads"), []

    @server.middleware
    async def catch(ctx, call_next):
        try:
            return await call_next(ctx)
        except BaseException as error:
            caught.append(type(error))
            return {"content": [], "isError": True}

    @server.tool
    def fail(really: bool) -> str:
        if really:
            raise kind
        return "fine"

    async with Client(server) as client:
        assert (await client.call_tool("fail", {"really": True})).is_error
        assert await text(client, "fail", really=False) == "fine"
    logged = [record.exc_info[0] for record in caplog.records if record.exc_info]
    # No coroutine can raise StopIteration.
    assert caught + logged == [RuntimeError if kind is StopIteration else kind]


async def test_functions_that_wait_for_each_other_all_run_at_once():
    server, barrier = Server("threads"), threading.Barrier(40)

    @server.tool
    def meet() -> int:
        return barrier.wait(PATIENCE)

    async with Client(server) as client:
        # With new workers, and then with idle ones.
        for _ in range(2):
            places = await asyncio.gather(*(text(client, "meet") for _ in range(40)))
            assert sorted(map(int, places)) == list(range(40))
        assert to_thread.current_default_thread_limiter().borrowed_tokens == 0


async def test_a_function_that_blocks_holds_up_neither_the_call_before_nor_the_next():
    server, release = Server("threads"), threading.Event()

    @server.tool
    def work(block: bool) -> bool:
        return not block or release.wait(PATIENCE)

    async with Client(server) as client:
        await asyncio.gather(*(text(client, "work", block=False) for _ in range(3)))
        before, blocked, after = (
            asyncio.create_task(text(client, "work", block=block)) for block in (False, True, False)
        )
        await asyncio.gather(before, after)
        assert not blocked.done()
        release.set()
        assert await blocked == "true"


async def test_running_calls_share_the_limit_with_the_apps_own_threads():
    server, limiter = Server("threads"), to_thread.current_default_thread_limiter()

    @server.tool
    def borrowed() -> int:
        return limiter.borrowed_tokens

    async with Client(server) as client:
        assert await text(client, "borrowed") == "1"
        for route in range(40):
            await limiter.acquire_on_behalf_of(route)
        call = asyncio.create_task(text(client, "borrowed"))
        await until(lambda: limiter.statistics().tasks_waiting)
        for route in range(40):
            limiter.release_on_behalf_of(route)
        assert await call == "1"


async def test_a_call_in_a_cancelled_scope_never_starts():
    server, started = Server("threads"), []

    @server.middleware
    async def give_up(ctx, call_next):
        with anyio.CancelScope() as scope:
            if ctx.params.get("arguments") == {"name": "cancelled"}:
                scope.cancel()
            return await call_next(ctx)
        return {"content": []}

    @server.tool
    def note(name: str) -> None:
        started.append(name)

    async with Client(server) as client:
        names = ["kept", "cancelled"] * 30
        await asyncio.gather(*(client.call_tool("note", {"name": name}) for name in names))
    assert started == ["kept"] * 30


@pytest.mark.parametrize("how", ["check_cancelled", "run"])
async def test_a_cancel_scope_around_a_call_reaches_its_thread_and_no_later_call(how):
    server, scopes, running, stopped = Server("threads"), [], threading.Event(), threading.Event()

    @server.middleware
    async def in_a_scope(ctx, call_next):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            return await call_next(ctx)
        return {"content": []}

    async def wait():
        running.set()
        await asyncio.sleep(PATIENCE)

    @server.tool
    def long() -> None:
        try:
            if how == "run":
                from_thread.run(wait)
            running.set()
            for _ in range(PATIENCE * 200):
                from_thread.check_cancelled()
                time.sleep(0.005)
        except BaseException:
            stopped.set()

    @server.tool
    def later() -> str:
        from_thread.check_cancelled()
        return from_thread.run(asyncio.sleep, 0.001, "fine")

    async with Client(server) as client:
        call = asyncio.create_task(client.call_tool("long"))
        await until(running.is_set)
        scopes[-1].cancel()
        await call
        await until(stopped.is_set)
        assert await text(client, "later") == "fine"


async def test_a_function_whose_client_cancelled_can_still_use_the_loop():
    server, running, release, seen = Server("threads"), threading.Event(), threading.Event(), []

    @server.tool
    def long() -> None:
        running.set()
        release.wait(PATIENCE)
        from_thread.check_cancelled()
        seen.append(from_thread.run(asyncio.sleep, 0.001, "finished"))

    async with Client(server) as client:
        call = asyncio.create_task(client.call_tool("long"))
        await until(running.is_set)
        call.cancel()
        await until(lambda: not server.stats()["calls_in_flight"])
        release.set()
        await until(lambda: seen == ["finished"])


@pytest.mark.parametrize("included", [False, True])
async def test_a_lone_call_and_its_dependency_share_a_thread_as_sqlite_needs(included):
    async def lifespan(server):
        yield

    server, closed = Server("threads", lifespan=lifespan), []

    def database():
        connection = sqlite3.connect(":memory:")
        yield connection
        connection.close()
        closed.append(True)

    @server.tool
    def query(connection=Depends(database)) -> int:
        return connection.execute("select 7").fetchone()[0]

    if included:
        server, inner = Server("outer"), server
        server.include(inner)
    async with Client(server) as client:
        for _ in range(20):
            assert await text(client, "query") == "7"
    assert len(closed) == 20


async def test_an_idle_worker_keeps_nothing_of_its_last_call():
    server, references = Server("threads"), []

    class Held(str):
        pass

    def held():
        references.append(weakref.ref(value := Held("held")))
        return value

    @server.tool
    def use(argument=Depends(held)) -> str:
        NAME.set(held())
        return held()

    async with Client(server) as client:
        assert await text(client, "use") == "held"
        # Sooner than the worker would leave.
        await asyncio.sleep(0.05)
        gc.collect()
        assert [each() for each in references] == [None] * 3


NO_THREADS = """
import asyncio, threading
from unittest.mock import patch
from mcpwire import Client, Server

server = Server("threads")

@server.tool
def work() -> str:
    return "done"

async def main():
    async with Client(server) as client:
        refusal = RuntimeError("can't start new thread")
        with patch.object(threading.Thread, "start", side_effect=refusal):
            results = await asyncio.gather(*(client.call_tool("work") for _ in range(3)))
        print([each.is_error for each in results])
        print((await client.call_tool("work")).content[0].text)

asyncio.run(main())
"""


def test_a_call_fails_if_the_system_has_no_thread_for_it():
    # In a process of its own, since anyio would lend a thread that an earlier test left idle.
    command = [sys.executable, "-c", NO_THREADS]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run(command, cwd=ROOT, env=environment(), **options)
    assert done.stdout.splitlines() == ["[True, True, True]", "done"], done.stderr
    assert "can't start new thread" in done.stderr


@pytest.mark.parametrize("idle_seconds", [0.0005, 0.5])
async def test_no_call_is_lost_as_workers_come_and_go(idle_seconds, monkeypatch):
    monkeypatch.setattr("mcpwire._server.pool._IDLE_SECONDS", idle_seconds)
    server, chance, barriers = Server("threads"), random.Random(17), {}

    @server.tool
    def work(number: int, pause: float, group: int) -> int:
        if group in barriers:
            barriers[group].wait(PATIENCE)
        elif pause:
            time.sleep(pause)
        return number

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        async with Client(server) as client:
            for group in range(120):
                size, meet = chance.randint(1, 12), chance.random() < 0.3
                if meet:
                    barriers[group] = threading.Barrier(size)
                pauses = chance.choices([0, 0, 0.0005], k=size)
                calls = [
                    asyncio.create_task(text(client, "work", number=n, pause=pause, group=group))
                    for n, pause in enumerate(pauses)
                ]
                for _ in range(chance.randint(0, 8)):
                    await asyncio.sleep(0)
                cancelled = {n for n in range(size) if not meet and chance.random() < 0.2}
                for n in cancelled:
                    calls[n].cancel()
                for n in set(range(size)) - cancelled:
                    assert await calls[n] == str(n)
                await asyncio.sleep(chance.random() * 0.001)
    finally:
        sys.setswitchinterval(interval)
    assert to_thread.current_default_thread_limiter().borrowed_tokens == 0


IN_TURN = """
import asyncio, sys, threading, time
import httpx2
import mcpwire._server.pool
from mcpwire import Client, Server

# Only the end of the server or of its loop can dismiss a worker in time.
mcpwire._server.pool._IDLE_SECONDS = 600
server = Server("threads", stateless_http=True)

@server.tool
def work(pause: float = 0) -> str:
    time.sleep(pause)
    return "done"

async def with_lifespan():
    async with Client(server) as client:
        await asyncio.gather(*(client.call_tool("work") for _ in range(8)))
        left_running = asyncio.create_task(client.call_tool("work", {"pause": 0.2}))
        await asyncio.sleep(0.05)
        left_running.cancel()

async def with_none():
    transport = httpx2.ASGITransport(server.asgi())
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "work"}}
    async with httpx2.AsyncClient(transport=transport) as http:
        assert "done" in (await http.post("http://localhost/mcp", json=call)).text

for _ in range(2):
    asyncio.run(with_lifespan())
    asyncio.run(with_none())
    loop = asyncio.new_event_loop()
    loop.run_until_complete(with_lifespan())
    loop.close()
"""


def test_a_server_on_several_loops_in_turn_exits_with_no_wait_and_no_noise():
    command = [sys.executable, "-W", "error", "-c", IN_TURN]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run(command, cwd=ROOT, env=environment(), **options)
    assert (done.returncode, done.stderr) == (0, "")
