"""Each stated bound on tasks, in memory and on Redis."""

import asyncio
import re
import threading

import pytest

from mcpwire import Client, Context, Limits, MCPError, Server
from tests.deployment.peers import client, http, stateless
from tests.support import PATIENCE, serving, until
from tests.tasks.app import Sure
from tests.tasks.support import DECLARED, outcome, reaches, text, yes
from tests.tasks.test_callers import caller

pytestmark = pytest.mark.anyio


def make(storage, **limits):
    server = Server("jobs", limits=Limits(**limits), **storage)
    server.go, server.began = asyncio.Event(), []

    @server.tool(task=True)
    async def job(name: str = "", wait: bool = True, size: int = 0) -> str:
        server.began.append(name)
        if wait:
            await server.go.wait()
        return name + "x" * size

    return server


async def start(client, *names, **arguments):
    return [await client.start_tool("job", {"name": name} | arguments) for name in names]


async def test_the_queue_is_in_order_for_a_caller_and_in_turns_among_callers(storage):
    server = make(storage, max_running_tasks=1)
    async with server.running(), caller(server, "ada") as ada, caller(server, "bob") as bob:
        tasks = await start(ada, "a1", "a2", "a3", "a4") + await start(bob, "b1", "b2")
        assert server.began == ["a1"]
        server.go.set()
        await asyncio.gather(*map(outcome, tasks))
    assert server.began == ["a1", "a2", "b1", "a3", "b2", "a4"]


async def test_one_caller_cannot_take_every_place(storage):
    server = make(storage, max_running_tasks=3, max_running_tasks_per_caller=2)
    async with caller(server, "ada") as ada, caller(server, "bob") as bob:
        tasks = await start(ada, "a1", "a2", "a3", "a4")
        assert text(await bob.call_tool("job", {"name": "b1", "wait": False})) == "b1"
        assert server.began == ["a1", "a2", "b1"]
        await tasks[0].cancel()
        await until(lambda: len(server.began) == 4)
        assert server.began[-1] == "a3"


async def test_a_callers_share_and_the_queue_refuse_until_there_is_room(storage):
    server = make(storage, max_running_tasks=1, max_tasks_per_caller=2, max_queued_tasks=2)
    async with caller(server, "ada") as ada, caller(server, "bob") as bob:
        first, _ = await start(ada, "a1", "a2")
        with pytest.raises(MCPError, match="too many unfinished tasks") as share:
            await start(ada, "a3")
        await start(bob, "b1")
        with pytest.raises(MCPError, match="waiting to run") as queue:
            await start(bob, "b2")
        await first.cancel()
        await until(lambda: "a2" in server.began)
        await start(ada, "a4")
    assert share.value.data == {"limit": "max_tasks_per_caller", "value": 2}
    assert queue.value.data == {"limit": "max_queued_tasks", "value": 2}


async def test_anonymous_callers_are_counted_by_address(storage):
    call = stateless("tools/call", {"name": "job"} | DECLARED)
    server = make(storage, max_tasks_per_caller=1)
    async with serving(server.asgi()) as address, http(base_url=f"http://{address}") as web:
        statuses = []
        for origin in ("127.0.0.2", "127.0.0.2", "127.0.0.3"):
            headers = call["headers"] | {"X-Forwarded-For": origin}
            statuses.append(
                (await web.post("/mcp", json=call["json"], headers=headers)).status_code
            )
        server.go.set()
    assert statuses == [200, 429, 200]


async def test_a_burst_does_not_pass_the_limits(storage):
    server = make(storage, max_running_tasks=5, max_queued_tasks=20)
    call = {"name": "job"} | DECLARED
    async with serving(server.asgi()) as address, http(base_url=f"http://{address}") as web:
        posts = (web.post("/mcp", **stateless("tools/call", call)) for _ in range(60))
        statuses = [answer.status_code for answer in await asyncio.gather(*posts)]
        assert set(statuses) == {200, 429} and 20 <= statuses.count(200) <= 25
        server.go.set()
        await until(lambda: len(server.began) == statuses.count(200))


async def test_ten_times_the_running_limit_all_run_once(storage):
    server, names = make(storage, max_tasks_per_caller=2000), [str(n) for n in range(1280)]
    async with Client(server) as ours:
        tasks = []
        for first in range(0, len(names), 128):
            tasks += await asyncio.gather(*(start(ours, n) for n in names[first : first + 128]))
        assert len(server.began) == 64
        server.go.set()
        await reaches(tasks[-1][0], "completed")
    assert sorted(server.began) == sorted(names)


async def test_a_result_past_the_limit_fails_its_task(storage):
    async with Client(make(storage)) as ours:
        [large], [huge] = [await start(ours, "", wait=False, size=n << 20) for n in (15, 16)]
        assert len(await outcome(large)) == 15 << 20
        error = await outcome(huge)
    assert "The task ran, but its result" in error.message
    assert error.data == {"limit": "max_task_result_bytes", "value": 16 << 20}


async def test_a_large_call_passes_through_the_queue(storage):
    async with Client(server := make(storage, max_running_tasks=1)) as ours:
        tasks = await start(ours, "first", "y" * (4 << 20))
        server.go.set()
        assert len(await outcome(tasks[1])) == 4 << 20


async def test_the_lifetime_is_of_a_result_and_of_a_wait_but_not_of_a_run(storage):
    server = make(storage, task_ttl=1, task_lease=1, max_running_tasks=1)
    async with Client(server) as ours:
        running, queued = await start(ours, "running", "queued")
        assert (await outcome(queued)).data == {"limit": "task_ttl", "value": 1}
        assert (await running.status()).ttl_ms >= 2000
        server.go.set()
        assert await outcome(running) == "running"
        with pytest.raises(MCPError, match="Task not found"):
            await reaches(running, "never")
    assert server.began == ["running"]


async def test_nothing_is_left_in_redis_but_results_that_expire(cluster):
    server = make({"redis": cluster.url}, max_running_tasks=1)
    async with Client(server) as ours:
        first, second, third = await start(ours, "1", "2", "3")
        await second.cancel()
        server.go.set()
        await asyncio.gather(outcome(first), outcome(third))
    keys = cluster.db.keys("*{tasks}*")
    assert sorted(key.split(":")[4] for key in keys) == ["bytes", "results", *["task"] * 3]
    assert all(cluster.db.ttl(key) > 0 for key in keys)
    assert not any(cluster.db.hexists(key, "call") for key in keys if ":task:" in key)


async def test_a_caller_who_holds_too_much_loses_their_own_oldest_results(storage):
    server = make(storage, max_task_memory_bytes=1_000_000)
    async with caller(server, "ada") as ada, caller(server, "bob") as bob:
        [small] = await start(bob, "small", wait=False)
        tasks = await start(ada, *"123456", wait=False, size=200_000)
        assert (await outcome(tasks[-1])).startswith("6")
        assert "Task not found" in str(await outcome(tasks[0]))
        with pytest.raises(MCPError, match="max_task_memory_bytes"):
            await start(ada, *["x" * 300_000] * 4)
        [large] = await start(bob, "", wait=False, size=100_000)
        assert [len(await outcome(each)) for each in (small, large)] == [5, 100_000]


async def test_a_cancelled_plain_function_keeps_its_place_until_it_ends():
    server, release, began = make({}, max_running_tasks=2), threading.Event(), []

    @server.tool(task=True)
    def grind() -> None:
        began.append(1)
        release.wait(PATIENCE)

    async with Client(server) as ours:
        for _ in range(6):
            task = await ours.start_tool("grind")
            await asyncio.sleep(0.05)
            await until(lambda: began)
            await task.cancel()
        [last] = await start(ours, "last", wait=False)
        assert len(began) <= 2
        release.set()
        assert await outcome(last) == "last"


async def test_a_flood_of_progress_is_stored_a_few_times_and_ends_on_the_last(cluster):
    server, steps = Server("jobs", redis=cluster.url), []

    @server.tool(task=True)
    async def count(ctx: Context) -> None:
        for done in range(1, 10_001):
            await ctx.report_progress(done, 10_000, "long " * 1000)

    async with Client(server) as ours:
        await ours.call_tool("count", progress_callback=lambda *step: steps.append(step))
    [key] = cluster.db.keys("*:task:*")
    assert int(cluster.db.hget(key, "revision")) < 1000
    assert steps[-1][:2] == (10_000, 10_000) and len(steps[-1][2]) == 1024


async def test_a_listener_that_does_not_read_gets_the_latest_state_and_not_every_one():
    server, go = Server("jobs"), asyncio.Event()

    @server.tool(task=True)
    async def chatter(ctx: Context) -> None:
        await go.wait()
        # Each notice repeats this open question.
        asking = asyncio.create_task(ctx.elicit("x" * 1_000_000, Sure))
        for step in range(60):
            await ctx.report_progress(step)
            await asyncio.sleep(0.06)
        asking.cancel()

    async with (
        serving(server.asgi()) as address,
        http(base_url=f"http://{address}") as web,
        client("http", address, elicitation_callback=yes) as ours,
    ):
        task = await ours.start_tool("chatter")
        wanted = {"notifications": {"taskIds": [task.id]}} | DECLARED
        listen = stateless("subscriptions/listen", wanted)
        async with web.stream("POST", "/mcp", **listen) as response:
            go.set()
            await asyncio.sleep(3)
            await reaches(task, "completed")
            statuses = []
            async for line in response.aiter_lines():
                statuses += re.findall(r'"status":"(\w+)"', line)
                if statuses[-1:] == ["completed"]:
                    break
    assert "input_required" in statuses and len(statuses) < 40
