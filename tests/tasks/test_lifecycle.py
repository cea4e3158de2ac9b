"""From a call to its result, in memory and on Redis."""

import asyncio
import contextlib
import threading
import time
from itertools import pairwise

import anyio
import pytest

from mcpwire import (
    Client,
    ConnectionClosedError,
    Context,
    Limits,
    MCPError,
    Router,
    Server,
    ToolError,
)
from tests.deployment.peers import WAYS, Peer, client
from tests.support import PATIENCE, serving, until
from tests.tasks.app import Sure
from tests.tasks.support import DECLARED, EXTENSION, YES, outcome, reaches, text, yes

pytestmark = pytest.mark.anyio


def make(**options):
    server = Server("jobs", **options)
    server.go, server.seen = asyncio.Event(), []

    @server.tool(name="only", task="required")
    @server.tool(task=True)
    async def work(ctx: Context, number: int = 0, wait: bool = False) -> str:
        server.seen.append("began")
        try:
            await ctx.report_progress(1, 3, "Reading")
            await ctx.info("A log")
            if wait:
                await server.go.wait()
            await ctx.report_progress(2, 3)
            await ctx.report_progress(3, 3)
        except asyncio.CancelledError:
            server.seen.append("cancelled")
            raise
        return f"{number} as {'a task' if ctx.task_id else 'a call'}"

    @server.tool(task=True)
    async def ask(ctx: Context, times: int = 1) -> list[bool]:
        server.seen.append("began")
        return [(await ctx.elicit("Sure?", Sure, key="sure")).data.sure for _ in range(times)]

    return server


@pytest.mark.parametrize("way", WAYS)
async def test_only_a_stateless_client_that_declares_the_extension_gets_a_task(way, storage):
    async with serving(make(**storage).asgi()) as address:
        async with client(way, address) as ours:
            kind = "a task" if way in ("http", "ws") else "a call"
            assert text(await ours.call_tool("work", {"number": 7})) == f"7 as {kind}"
        async with client(way, address, capabilities={"extensions": {}}) as plain:
            assert text(await plain.call_tool("work")) == "0 as a call"
            with pytest.raises(MCPError, match="The tool only needs a client") as refused:
                await plain.call_tool("only")
    assert refused.value.code == -32021
    assert refused.value.data == {"requiredCapabilities": {"extensions": {EXTENSION: {}}}}


async def test_a_session_that_declares_the_extension_has_no_tasks():
    declared = {"extensions": {EXTENSION: {}}}
    async with Client(make(), mode="legacy", capabilities=declared) as session:
        assert "extensions" not in session.server_capabilities
        assert text(await session.call_tool("work")) == "0 as a call"
        with pytest.raises(MCPError, match="needs a client of revision 2026-07-28"):
            await session.request("tasks/get", {"taskId": "0" * 32})


@pytest.mark.parametrize("way", ["http", "ws"])
async def test_a_task_outlives_its_connection(way, storage):
    server, steps = make(**storage), []
    async with serving(server.asgi()) as address:
        async with client(way, address) as first:
            task = await first.start_tool("work", {"wait": True})
            assert (await reaches(task, lambda t: t.status_message)).status_message == "Reading"
        async with client(way, address) as second:
            waiting = asyncio.create_task(second.task(task.id).result(lambda *s: steps.append(s)))
            await until(lambda: steps)
            server.go.set()
            assert text(await waiting) == "0 as a task"
    assert (steps[0], steps[-1]) == ((1, 3, "Reading"), (3, 3, None))
    assert server.seen == ["began"]


@pytest.mark.parametrize("way", ["http", "ws"])
async def test_each_change_is_pushed_as_tasks_get_has_it(way, storage):
    server = make(**storage)
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        call = {"name": "work", "arguments": {"wait": True}} | DECLARED
        named = {"taskId": (await peer.request("tools/call", call))["result"]["taskId"]}
        wanted = {"notifications": {"taskIds": [named["taskId"], "0" * 32, "a b\n"]}}
        assert (await peer.request("subscriptions/listen", wanted))["error"]["code"] == -32021
        listen = await peer.send("subscriptions/listen", wanted | DECLARED)
        agreed = await peer.heard("notifications/subscriptions/acknowledged")
        assert agreed["params"]["notifications"] == {"taskIds": [named["taskId"]]}
        await peer.expect(lambda each: each.get("params", {}).get("statusMessage") == "Reading")
        server.go.set()
        last = await peer.expect(lambda each: each.get("params", {}).get("status") == "completed")
        polled = (await peer.request("tasks/get", named | DECLARED))["result"]
    assert last["params"].pop("_meta")["io.modelcontextprotocol/subscriptionId"] == listen
    assert last["params"] | {"resultType": "complete", "_meta": polled["_meta"]} == polled
    assert {each.get("method") for each in peer.inbox} <= {"notifications/tasks"}


@pytest.mark.parametrize("url", ["http://{}/mcp", "ws://{}/mcp", "http://{}/mcp/sse"])
async def test_the_client_waits_by_push_or_else_by_polling(url):
    polls = {}
    for pushes in (True, False):
        server, polls[pushes] = make(subscriptions=pushes), []

        @server.middleware
        async def count(ctx, call_next, seen=polls[pushes], go=server.go):
            seen.append(ctx.method)
            if seen.count("tasks/get") == 3:
                go.set()
            return await call_next(ctx)

        async with serving(server.asgi()) as at, Client(url.format(at), mode="2026-07-28") as ours:
            if pushes:
                asyncio.get_running_loop().call_later(1.5, server.go.set)
            assert text(await ours.call_tool("work", {"wait": True})) == "0 as a task"
    assert polls[True].count("tasks/get") <= 2 < polls[False].count("tasks/get")
    assert polls[False].count("subscriptions/listen") == 1


async def test_a_question_runs_no_code_again_and_no_key_is_used_twice(storage):
    server = make(**storage)
    async with Client(server, elicitation_callback=yes) as ours:
        task = await ours.start_tool("ask", {"times": 2})
        assert [*(await reaches(task, "input_required")).input_requests] == ["sure"]
        no = {"action": "accept", "content": {"sure": False}}
        with pytest.raises(MCPError, match="'sure' must be an object"):
            await ours.request("tasks/update", {"taskId": task.id, "inputResponses": {"sure": 1}})
        for responses in ({"sure": no, "sure-2": no, "other": 1}, {"sure": YES}):
            await ours.request("tasks/update", {"taskId": task.id, "inputResponses": responses})
        assert [*(await reaches(task, "input_required")).input_requests] == ["sure-2"]
        assert (await task.result()).structured_content == {"result": [False, True]}
    assert server.seen == ["began"]


async def test_a_question_that_gets_no_answer_is_withdrawn(storage):
    withdrawn = asyncio.Event()

    async def never(client, question):
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.set()

    server = make(limits=Limits(ask_timeout=1), **storage)
    async with Client(server, elicitation_callback=never) as ours:
        assert "the limit ask_timeout is 1" in text(await ours.call_tool("ask"))
        await asyncio.wait_for(withdrawn.wait(), PATIENCE)


async def test_a_client_that_cannot_answer_says_so_and_leaves_the_task():
    server = make()
    async with Client(server, elicitation_callback=yes) as able, Client(server) as unable:
        assert (await outcome(await unable.start_tool("ask"))).code == -32021
        task = await able.start_tool("ask")
        assert "cannot answer" in str(await outcome(unable.task(task.id)))
        assert not (await task.result()).is_error


async def test_a_plain_function_reports_and_asks_from_a_thread_that_calls_do_not_need():
    server, release, began = Server("jobs"), threading.Event(), []

    @server.tool(task=True)
    def grind(ctx: Context) -> bool:
        began.append(ctx.task_id)
        anyio.from_thread.run(ctx.report_progress, 1)
        release.wait(PATIENCE)
        return anyio.from_thread.run(ctx.elicit, "Sure?", Sure).data.sure

    @server.tool
    def quick() -> str:
        return "quick"

    async with Client(server, elicitation_callback=yes) as ours:
        tasks = [await ours.start_tool("grind") for _ in range(45)]
        await until(lambda: len(began) == 45)
        assert text(await ours.call_tool("quick", read_timeout_seconds=PATIENCE / 2)) == "quick"
        release.set()
        assert await asyncio.gather(*map(outcome, tasks)) == ["true"] * 45


async def test_cancelling(storage):
    server = make(limits=Limits(max_running_tasks=1), **storage)
    async with Client(server) as ours:
        running, queued = [await ours.start_tool("work", {"wait": True}) for _ in range(2)]
        assert (await queued.status()).status_message == "Waiting for a worker"
        await until(lambda: server.seen)
        await queued.cancel()
        await running.cancel()
        assert [(await outcome(each)).code for each in (running, queued)] == [-31004] * 2
        done = await ours.start_tool("work")
        await done.result()
        await done.cancel()
        assert (await done.status()).status == "completed"
    assert server.seen == ["began", "cancelled", "began"]


@pytest.mark.parametrize("turns", range(24))
async def test_a_cancellation_that_comes_with_a_notice_ends_the_wait(turns):
    server, go = Server("jobs"), asyncio.Event()

    @server.tool(task=True)
    async def job(ctx: Context) -> None:
        await go.wait()
        await asyncio.gather(ctx.report_progress(1), asyncio.Event().wait())

    async with Client(server) as ours:
        waiting = asyncio.create_task((await ours.start_tool("job")).result())
        await asyncio.sleep(0.02)
        go.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting], timeout=5)
        assert waiting.cancelled()


async def test_leaving_call_tool_cancels_its_task_and_leaving_a_handle_does_not():
    server = make()
    async with Client(server) as ours:
        with pytest.raises(TimeoutError):
            await ours.call_tool("work", {"wait": True}, read_timeout_seconds=1)
        await until(lambda: server.seen == ["began", "cancelled"])
        task = await ours.start_tool("work", {"wait": True})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task.result(), 0.1)
        server.go.set()
        assert await outcome(task) == "0 as a task"


@pytest.mark.parametrize(
    ("failure", "status", "said"),
    [
        (ToolError("No such year"), "completed", "No such year"),
        (ValueError("a secret"), "completed", "The tool fail failed with an internal error"),
        (SystemExit(1), "completed", "The tool fail failed with an internal error"),
        (MCPError(4000, "Refused", [1]), "failed", "Refused"),
        (None, "completed", "The tool was stopped at its timeout of 0.05 s"),
    ],
)
async def test_a_failure_ends_a_task_as_it_ends_a_call(failure, status, said, storage):
    server, runs = Server("jobs", **storage), []

    @server.tool(task=True, retries=3, timeout=0.05)
    async def fail() -> str:
        runs.append(1)
        await asyncio.sleep(0 if failure else PATIENCE)
        raise failure

    async with Client(server) as ours:
        task = await ours.start_tool("fail")
        assert str(await outcome(task)) == said
        state = await task.status()
    assert (state.status, runs) == (status, [1])
    assert state.result["isError"] if status == "completed" else state.error.data == [1]


async def test_wrong_arguments_make_no_task():
    async with Client(make()) as ours:
        task = await ours.start_tool("work", {"number": "seven"})
        assert task.id is None and (await task.status()).status == "completed"
        assert "Invalid arguments for work" in await outcome(task)
        await task.cancel()


async def test_values_come_back_exactly(storage):
    server, value = Server("jobs", **storage), {"big": 10**30, "text": "é\u2028😀" * 20_000, "": []}

    @server.tool(task=True)
    async def same(value: dict) -> dict:
        return value

    async with Client(server) as ours:
        assert (await ours.call_tool("same", {"value": value})).structured_content == value


@pytest.mark.parametrize("task_id", ["0" * 32, "", "../x", "é" * 5000, 7, None])
async def test_an_id_that_names_no_task(task_id, storage):
    async with Client(make(**storage)) as ours:
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            with pytest.raises(MCPError, match=r"Task not found|must be a string") as refused:
                await ours.request(method, {"taskId": task_id, "inputResponses": {}})
            assert refused.value.code == -32602 and len(refused.value.message) < 300


async def test_a_first_task_tool_can_come_while_the_server_runs():
    server, router = Server("jobs"), Router()
    server.include(router, prefix="late")
    async with Client(server) as ours:
        router.add_tool(lambda ctx: bool(ctx.task_id), name="job", task="required")
        assert text(await ours.call_tool("late_job")) == "true"


async def test_tasks_and_events_are_declared_side_by_side():
    server = make(extensions={"example.com/own": {}})
    server.event("sure")(Sure)
    async with Client(server) as ours:
        declared = set(ours.server_capabilities["extensions"])
    assert declared == {EXTENSION, "io.modelcontextprotocol/events", "example.com/own"}


async def test_a_stop_without_redis_interrupts_a_task_and_keeps_results():
    server = make()
    async with Client(server) as ours:
        done, running = await ours.start_tool("work"), await ours.start_tool("work", {"wait": True})
        await done.result()
        await reaches(running, lambda state: state.status_message)
    async with Client(server) as ours:
        assert await outcome(ours.task(done.id)) == "0 as a task"
        assert (await outcome(ours.task(running.id))).data == {"reason": "interrupted"}


@pytest.mark.parametrize("option", [{"stateless_http": True}, {"run_tasks": False}])
async def test_processes_that_could_not_share_a_task_make_none(option):
    async with Client(make(**option)) as ours:
        assert text(await ours.call_tool("work")) == "0 as a call"
        with pytest.raises(MCPError, match="share no Redis"):
            await ours.call_tool("only")


async def test_a_queued_task_of_a_tool_that_was_removed_fails():
    server = make(limits=Limits(max_running_tasks=1))
    async with Client(server) as ours:
        await ours.start_tool("work", {"wait": True})
        queued = await ours.start_tool("only")
        server.remove_tool("only")
        server.go.set()
        assert "Unknown tool" in str(await outcome(queued))


@pytest.mark.parametrize(
    ("last", "said"),
    [
        ({"status": "completed", "result": {"content": [{"type": "text", "text": "ok"}]}}, "ok"),
        ({"status": "failed", "error": {"code": 1, "message": "Broke"}}, "Broke"),
        ({"status": "cancelled", "statusMessage": "Over budget"}, "Over budget"),
        ({"status": "completed"}, "malformed"),
        ({}, "has no status"),
    ],
)
async def test_the_client_waits_for_a_task_that_a_program_keeps_by_itself(last, said):
    server = Server("own", extensions={EXTENSION: {}})
    states = iter([{"status": "working", "pollIntervalMs": 0}, last])
    server.method("tasks/get")(lambda ctx: next(states))

    @server.middleware
    async def defer(ctx, call_next):
        is_call = ctx.method == "tools/call"
        return {"resultType": "task", "taskId": "é 1"} if is_call else await call_next(ctx)

    async with serving(server.asgi()) as address, client("http", address) as ours:
        assert said in str(await outcome(await ours.start_tool("any")))


async def test_a_long_poll_interval_is_reached_by_doubling():
    server, polls = Server("own", extensions={EXTENSION: {}}), []

    @server.method("tasks/get")
    async def get(ctx):
        polls.append(time.monotonic())
        if len(polls) < 5:
            return {"status": "working", "pollIntervalMs": 3_600_000}
        return {"status": "completed", "result": {"content": [{"type": "text", "text": "ok"}]}}

    async with Client(server) as ours:
        assert await outcome(ours.task("any")) == "ok"
    assert all(
        b - a >= least for (a, b), least in zip(pairwise(polls), (0.2, 0.2, 0.4, 0.9), strict=True)
    )


async def test_a_handle_tells_of_progress_and_of_each_status():
    server, steps, statuses = make(limits=Limits(max_running_tasks=1)), [], []
    async with Client(server) as ours:
        await ours.start_tool("work", {"wait": True})
        task = await ours.start_tool("work", progress_callback=lambda *step: steps.append(step))
        waiting = asyncio.create_task(task.result(status_callback=statuses.append))
        await until(lambda: statuses)
        server.go.set()
        await waiting
    assert (statuses[0].status_message, statuses[-1].status) == (
        "Waiting for a worker",
        "completed",
    )
    assert steps[-1] == (3, 3, None)


async def test_a_callback_that_fails_cancels_the_task_of_call_tool():
    server, ids = Server("jobs"), []

    @server.tool(task=True)
    async def ask(ctx: Context) -> None:
        ids.append(ctx.task_id)
        await ctx.elicit("Sure?", Sure)

    async with Client(server, elicitation_callback=lambda *_: 1 / 0) as ours:
        with pytest.raises(ZeroDivisionError):
            await ours.call_tool("ask")
        assert (await ours.task(ids[0]).status()).status == "cancelled"


async def test_a_timeout_does_not_count_the_time_in_the_queue(storage):
    server = make(limits=Limits(max_running_tasks=1), **storage)

    @server.tool(task=True, timeout=0.5)
    async def quick() -> str:
        return "in time"

    async with Client(server) as ours:
        await ours.start_tool("work", {"wait": True})
        task = await ours.start_tool("quick")
        await asyncio.sleep(0.7)
        server.go.set()
        assert await outcome(task) == "in time"


async def test_the_client_gives_up_on_a_server_that_cannot_answer_a_poll():
    server = make()

    @server.middleware
    async def careless(ctx, call_next):
        assert ctx.method != "tasks/get"
        return await call_next(ctx)

    async with Client(server) as ours:
        with pytest.raises(MCPError, match="Internal error"):
            await ours.call_tool("work", read_timeout_seconds=PATIENCE)


async def test_the_client_gives_up_on_a_server_that_stays_away(monkeypatch):
    monkeypatch.setattr("mcpwire._client.tasks._OUTAGE_SECONDS", 0.3)
    async with contextlib.AsyncExitStack() as stack:
        async with serving(make(limits=Limits(shutdown_grace=0.1)).asgi()) as address:
            ours = await stack.enter_async_context(client("http", address))
            task = await ours.start_tool("work", {"wait": True})
        with pytest.raises(ConnectionClosedError, match=f"Gave up on the task {task.id}"):
            await task.result()


@pytest.mark.parametrize("way", WAYS)
async def test_a_program_with_its_own_tasks_get_keeps_it(way):
    server = Server("own")
    server.method("tasks/get")(lambda ctx: {"mine": ctx.params["taskId"]})
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        assert (await peer.request("tasks/get", {"taskId": 7}))["result"]["mine"] == 7
    with pytest.raises(ValueError, match="a handler of its own for tasks/get"):
        server.add_tool(lambda: 1, name="job", task=True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"task": "optional"}, 'task must be True, False or "required"'),
        ({"retries": 1}, "needs task=True"),
        ({"task": True, "retries": -1}, "0 or more"),
        ({"task": True, "retries": True}, "must be an integer"),
    ],
)
def test_a_wrong_option_is_refused(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Server("jobs").add_tool(lambda: 1, name="job", **options)
