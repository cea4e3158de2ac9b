"""`call`, `worker` and `bridge`."""

import asyncio
import json
import shlex
import signal
import sys

import pytest

from mcpwire import Client, MCPError
from tests.bridge.test_bridge import bridging, children
from tests.cli.support import invoke, mcpwire, refusal, started, wait_until
from tests.deployment.cluster import kill
from tests.deployment.peers import Peer, bearer, client
from tests.deployment.test_jwt import AUDIENCE, ISSUER, issuer, sign  # noqa: F401
from tests.support import PATIENCE, ROOT, need, until
from tests.tasks.support import APP, DECLARED, client_of, outcome, text, yes

pytestmark = pytest.mark.anyio


def test_call_detaches_returns_and_cancels(farm):
    url = f"http://{farm.web().address}/mcp"
    task_id = invoke("call", url, "once", "name=a", "gate=go", "--detach").stdout.strip()
    late = invoke("call", url, "--task", task_id, "--timeout", "1")
    assert late.exit_code == 1 and "The task did not end within 1 s" in late.stderr
    farm.open("go")
    back = invoke("call", url, "--task", task_id)
    assert back.stdout.startswith("a by ") and "Halfway" in back.stderr

    other = json.loads(invoke("call", url, "once", "gate=no", "--detach", "--json").stdout)[
        "taskId"
    ]
    assert invoke("call", url, "--task", other, "--cancel").exit_code == 0
    assert "The task was cancelled" in invoke("call", url, "--task", other).stderr
    asks = invoke("call", url, "once", "ask=true", "--detach").stdout.strip()
    assert "call it from a terminal" in invoke("call", url, "--task", asks).stderr
    assert invoke("call", url, "--task", asks, "--cancel").exit_code == 0
    assert "The task was cancelled" in invoke("call", url, "--task", asks).stderr
    assert "Task not found" in refusal(invoke("call", url, "--task", "nothing"))


@pytest.mark.parametrize("returning", [False, True])
def test_ctrl_c_cancels_only_a_task_that_the_command_started(farm, returning):
    url, arguments = f"http://{farm.web().address}/mcp", ["once", "name=a", "gate=go"]
    if returning:
        arguments = ["--task", invoke("call", url, *arguments, "--detach").stdout.strip()]
    with started("call", url, *arguments) as command:
        task_id = arguments[1] if returning else command.stderr.readline().split()[1]
        wait_until(
            lambda: farm.cluster.db.hget(f"mcpwire:v1:jobs:{{tasks}}:task:{task_id}", "followed")
        )
        command.send_signal(signal.SIGINT)
        assert command.wait(PATIENCE) == 1
    farm.open("go")
    assert invoke("call", url, "--task", task_id).exit_code == (0 if returning else 1)


def test_call_waits_for_the_task_of_a_file():
    done = mcpwire("call", APP, "only", "name=a", "seconds=0.3", cwd=ROOT)
    assert done.stdout.startswith("a by ") and "Halfway" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        (["call", APP, "once", "--detach"], 1, "--detach needs a URL"),
        (["call", APP], 2, "Missing argument 'TOOL'"),
        (["call", APP, "once", "--task", "x"], 2, "neither a TOOL"),
        (["call", APP, "once", "--cancel"], 2, "--cancel needs --task"),
        (["worker", APP], 1, "A worker gets its tasks from Redis"),
        (["worker", APP, "--redis", "nonsense"], 1, "The Redis URL is not valid"),
        (["worker", "examples/hello.py"], 1, "has no tool with task=True"),
        (["serve", APP, "--no-tasks"], 1, "needs Redis"),
    ],
)
def test_flags_that_cannot_work_are_refused(arguments, status, problem):
    done = mcpwire(*arguments, cwd=ROOT)
    assert done.returncode == status and problem in done.stderr


MOUNTED = """
import contextlib, fastapi, mcpwire

@contextlib.asynccontextmanager
async def lifespan(app):
    yield {"pool": "the app's pool"}
    print("closed", flush=True)

server, app = mcpwire.Server("jobs"), fastapi.FastAPI(lifespan=lifespan)
server.mount(app)

@server.tool(task=True)
def once(request: fastapi.Request) -> str:
    return request.state.pool
"""


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_worker_runs_the_lifespan_of_the_app(farm, transport):
    (farm.folder / "web.py").write_text(MOUNTED)
    worker = await farm.worker(source=str(farm.folder / "web.py"))
    command, quiet = [sys.executable, "-m", "mcpwire", "run", APP], {"MCPWIRE_RUN_TASKS": "0"}
    web = transport == "http" and client_of(farm.web("--no-tasks"))
    async with web or Client(command, env=farm.variables | quiet) as ours:
        assert text(await ours.call_tool("once")) == "the app's pool"
    worker.process.terminate()
    await until(lambda: worker.process.poll() == 0 and "closed" in worker.output)


@pytest.mark.parametrize("behind", ["stdio", "http://{}/mcp", "ws://{}/mcp"])
async def test_the_bridge_passes_tasks_and_their_push_through(farm, behind):
    target = APP if behind == "stdio" else behind.format(farm.web().address)
    with bridging(target, JOURNAL=farm.variables["JOURNAL"]) as bridge:
        async with client_of(bridge, elicitation_callback=yes) as ours:
            task = await ours.start_tool("only", {"name": "a", "ask": True, "gate": "go"})
        async with Peer("ws", bridge.address) as peer:
            wanted = {"notifications": {"taskIds": [task.id, "none"], "toolsListChanged": True}}
            listen = await peer.send("subscriptions/listen", wanted | DECLARED)
            await peer.expect(lambda m: m.get("params", {}).get("status") == "input_required")
            agreed = peer.inbox[0]["params"]["notifications"]
            assert agreed == {"taskIds": [task.id], "toolsListChanged": True}
            farm.open("go")
            async with client_of(bridge, elicitation_callback=yes) as ours:
                assert (await outcome(ours.task(task.id))).startswith("a by")
            last = await peer.expect(lambda m: m.get("params", {}).get("status") == "completed")
            assert last["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"] == listen
        assert "Traceback" not in bridge.output


async def test_the_bridge_waits_for_a_required_task_in_a_sessions_place(farm):
    steps, arguments = [], {"name": "a", "ask": True}
    with bridging(APP, JOURNAL=farm.variables["JOURNAL"]) as bridge:
        async with (
            client("http-session", bridge.address, elicitation_callback=yes) as one,
            client("sse", bridge.address) as other,
        ):
            endless = asyncio.create_task(other.call_tool("only", {"name": "b", "gate": "no"}))
            await farm.begun("b")
            result = await one.call_tool("only", arguments, None, lambda *s: steps.append(s))
            assert text(result).startswith("a by") and steps == [(1, 2, "Halfway")]
            assert len(children(bridge)) == 1
            endless.cancel()
            await until(lambda: farm.noted("cancelled", "b"))
            with pytest.raises(MCPError, match="needs a client of revision"):
                await one.request("tasks/get", {"taskId": "0" * 32})


async def test_a_wait_through_the_bridge_outlasts_a_restart_of_the_server(farm):
    web = farm.web()
    with bridging(f"http://{web.address}/mcp") as bridge:
        async with client_of(bridge) as ours:
            call = asyncio.create_task(ours.call_tool("again", {"name": "a", "gate": "go"}))
            await until(
                lambda: any(
                    farm.cluster.db.hget(k, "followed") for k in farm.cluster.db.keys("*:task:*")
                )
            )
            kill(web)
            farm.open("go")
            again = await asyncio.to_thread(farm.web, port=web.port)
            assert text(await call) == f"a by {again.process.pid}"


async def test_the_bridge_keeps_a_task_to_its_caller(farm, issuer):  # noqa: F811
    variables = {"MCPWIRE_JWKS_URL": issuer.url, "MCPWIRE_ISSUER": ISSUER}
    variables |= {"MCPWIRE_AUDIENCE": AUDIENCE, "MCPWIRE_SECRET": "a sample's"}
    url, as_ada = f"http://{farm.web().address}/mcp", bearer(sign(sub="ada"))
    with bridging(url, **variables) as bridge:
        async with (
            client_of(bridge, headers=as_ada) as ada,
            Peer("ws", bridge.address, headers=bearer(sign(sub="bob"))) as bob,
        ):
            task = await ada.start_tool("once", {"name": "a", "gate": "go"})
            ids = [task.id, task.id.partition(".")[0], "é.é"]
            for method in ("tasks/get", "tasks/update", "tasks/cancel"):
                for each in ids:
                    reply = await bob.request(method, {"taskId": each} | DECLARED)
                    assert "Task not found" in reply["error"]["message"]
            await bob.send("subscriptions/listen", {"notifications": {"taskIds": ids}} | DECLARED)
            agreed = await bob.heard("notifications/subscriptions/acknowledged")
            assert agreed["params"]["notifications"] == {"taskIds": []}
    with bridging(url, **variables) as bridge:
        async with client_of(bridge, headers=as_ada) as ada:
            farm.open("go")
            assert (await outcome(ada.task(task.id))).startswith("a by")
            assert (await ada.task(task.id).status()).task_id == task.id


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_the_bridge_lists_no_tool_that_it_cannot_call(mode):
    command = [need("node"), need("mcp-server-everything")]
    async with Client(command) as direct:
        tools = (await direct.request("tools/list"))["tools"]
    required = {t["name"] for t in tools if t.get("execution", {}).get("taskSupport") == "required"}
    with bridging(shlex.join(command)) as bridge:
        async with client_of(bridge, mode=mode) as ours:
            listed = {tool.name for tool in (await ours.list_tools()).tools}
    assert required and listed == {tool["name"] for tool in tools} - required
