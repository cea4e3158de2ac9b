"""stdio on pipes, sockets, files and terminals, and `serve_connection`."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from mcpwire.transports import serve_connection
from tests.behaviour import server as subject
from tests.behaviour.links import STDIO, connected, dial
from tests.behaviour.wire import SESSION, STATELESS, UPDATED, hello, message, text_of, tool
from tests.support import MCPWIRE, PATIENCE, ROOT, environment
from tests.wire.requests import ECHO, PING

pytestmark = pytest.mark.anyio

# The branch that Windows takes, where no pipe can be polled.
ON_THREADS = [
    sys.executable,
    "-c",
    "from mcpwire.transports._stdio import pipes; pipes._is_pollable = lambda fd: False\n"
    "from tests.behaviour.server import build; build().run()",
]
APP = """
import asyncio, contextlib, os, sys, time
from mcpwire import Context, Server

print("printed on import")
os.write(1, b"written on import")

async def lifespan(server):
    yield
    print("cleaned up", file=sys.stderr)

server = Server("app", lifespan=lifespan)

@server.tool
async def nap(seconds: float) -> float:
    await asyncio.sleep(seconds)
    return seconds

@server.tool
def in_thread() -> None:
    os.write(2, b"stuck\\n")
    time.sleep(60)

@server.tool
async def in_executor() -> None:
    await asyncio.to_thread(in_thread)

@server.tool
async def on_loop() -> None:
    in_thread()

@server.tool
async def deaf() -> None:
    os.write(2, b"stuck\\n")
    for _ in range(10):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return [*MCPWIRE, "run", str(tmp_path / "app.py")]


def lines(*messages):
    return b"".join(json.dumps(each).encode() + b"\n" for each in messages)


@contextlib.contextmanager
def running(command, variables=None, **streams):
    with subprocess.Popen(
        command, cwd=ROOT, env=environment(**variables or {}), **streams
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("command", [STDIO, ON_THREADS], ids=["polled", "threads"])
async def test_a_whole_conversation_keeps_the_wire_clean(command):
    async with dial("stdio", command, opened=False) as wire:
        greeting = json.dumps(wire.build("initialize", hello(), "first")).encode()
        wire.asked["first"] = [("initialize", SESSION)]
        wire.process.stdin.write(b"\xef\xbb\xbf" + greeting + b"\r\n\r\n\n \t\n")
        assert "result" in await wire.reply("first")
        assert await wire.text("noisy") == "read ''"
        for said in (
            "from print",
            "from the first stdout",
            "from the descriptor",
            "from a child 0",
        ):
            assert said in wire.stderr
        same = await wire.text("echo", text="é\x1a\r\n" * 300_000) == "é\x1a\r\n" * 300_000
        assert same
        async with wire.following("test://text"):
            await wire.call("touch", uri="test://text", via="thread")
            await wire.next(UPDATED)
        wire.asked[1] = [("ping", SESSION)]
        wire.process.stdin.write(json.dumps(PING).encode())
        assert await wire.end_input() == 0
        assert (await wire.reply(1))["result"] == {}, "The last line needs no line end"
        assert wire.inbox == [] and "Traceback" not in wire.stderr


async def test_output_at_import_time_goes_to_stderr_under_run(app):
    async with dial("stdio", app) as wire:
        assert await wire.text("nap", seconds=0) == "0.0"
        assert await wire.end_input() == 0
        for said in ("printed on import", "written on import", "cleaned up"):
            assert said in wire.stderr


async def test_a_stdio_server_imports_no_web_stack_and_no_client():
    async with connected("stdio") as wire:
        await wire.result("resources/read", {"uri": "test://binary"})
        loaded = (await wire.call("modules"))["structuredContent"]["result"]
    unwanted = ("starlette", "sse_starlette", "uvicorn", "websockets", "httpx", "mcpwire._client")
    assert "mcpwire.transports._stdio" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_every_request_in_a_file_is_answered_however_long_it_takes(app, tmp_path):
    naps = [0.6, *[0.001] * 300]
    calls = [message("tools/call", tool("nap", seconds=s), id) for id, s in enumerate(naps)]
    listen = message("subscriptions/listen", {"notifications": {}}, "listen", STATELESS)
    requests, replies = tmp_path / "requests.jsonl", tmp_path / "replies.jsonl"
    requests.write_bytes(lines(message("initialize", hello(), "hello"), listen, *calls).rstrip())
    tight = {"MCPWIRE_MAX_IN_FLIGHT": "10", "MCPWIRE_STDIN_GRACE": "0.01"}
    with (
        requests.open("rb") as stdin,
        replies.open("wb") as stdout,
        running(app, tight, stdin=stdin, stdout=stdout) as child,
    ):
        assert child.wait(PATIENCE) == 0
    written = [json.loads(line) for line in replies.read_bytes().splitlines()]
    results = {each["id"]: each["result"] for each in written if "id" in each}
    assert results.keys() == {"hello", "listen", *range(len(naps))}
    assert [float(text_of(results[id])) for id in range(len(naps))] == naps


def test_a_files_last_line_waits_its_turn_though_it_has_no_line_end(app, tmp_path):
    calls = [message("tools/call", tool("nap", seconds=0.05), id) for id in (1, 2)]
    requests = tmp_path / "requests.jsonl"
    requests.write_bytes(lines(message("initialize", hello(), 0), *calls).rstrip())
    with (
        requests.open("rb") as stdin,
        running(app, {"MCPWIRE_MAX_IN_FLIGHT": "1"}, stdin=stdin, stdout=subprocess.PIPE) as child,
    ):
        written, _ = child.communicate(timeout=PATIENCE)
    replies = [json.loads(line) for line in written.splitlines()]
    assert [each["id"] for each in replies if "result" in each] == [0, 1, 2]


def test_it_serves_a_terminal():
    terminal, device = os.openpty()
    with (
        open(terminal, "r+b", buffering=0) as user,
        running(STDIO, stdin=device, stdout=device, stderr=subprocess.PIPE) as child,
    ):
        os.close(device)
        user.write(lines(PING))
        typed, reply = user.readline(), user.readline()
        assert (json.loads(typed), json.loads(reply)["result"]) == (PING, {})
        user.write(b"\x04")
        assert (child.wait(PATIENCE), child.stderr.read()) == (0, b"")


def test_it_serves_a_socket_as_node_hosts_give():
    ours, theirs = socket.socketpair()
    with ours, running(STDIO, stdin=theirs, stdout=theirs) as child, ours.makefile("rb") as replies:
        theirs.close()
        ours.sendall(lines(message("tools/call", ECHO, 1)))
        ours.shutdown(socket.SHUT_WR)
        assert text_of(json.loads(replies.read())["result"]) == "hi"
        assert child.wait(PATIENCE) == 0


PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def get_stuck(child, name):
    child.stdin.write(lines(message("tools/call", tool(name), 1)))
    child.stdin.flush()
    assert any(b"stuck" in line for line in child.stderr)


@pytest.mark.parametrize("name", ["in_thread", "on_loop"])
def test_the_server_exits_when_its_host_dies_even_with_a_stuck_tool(app, name):
    with running(app, {"MCPWIRE_STDIN_GRACE": "60"}, **PIPES) as child:
        get_stuck(child, name)
        child.stdin.close()
        child.stdout.close()
        child.wait(PATIENCE)
        said = child.stderr.read()
        assert b"Traceback" not in said
        assert (b"cleaned up" in said) == (name != "on_loop")


@pytest.mark.parametrize("name", ["in_thread", "in_executor", "deaf"])
def test_the_server_exits_when_its_input_ends_even_with_a_stuck_tool(app, name):
    with running(app, {"MCPWIRE_STDIN_GRACE": "0.01"}, **PIPES) as child:
        get_stuck(child, name)
        child.stdin.close()
        assert child.wait(PATIENCE) == 0
        assert json.loads(child.stdout.read())["error"]["data"]["limit"] == "stdin_grace"
        assert b"cleaned up" in child.stderr.read()


async def test_serve_connection_answers_what_it_read_and_returns():
    async with connected("memory") as wire:
        asking = await wire.start("tools/call", tool("roots"))
        await wire.next("roots/list")
        last = await wire.start("tools/call", ECHO)
        wire.queue.put_nowait(None)
        await asyncio.wait_for(wire.served, PATIENCE)
        assert (await wire.reply(asking))["result"]["isError"]
        assert text_of((await wire.reply(last))["result"]) == "hi"


async def test_serve_connection_returns_when_its_peer_is_gone_and_raises_other_errors():
    async def incoming():
        yield json.dumps(PING).encode()
        await asyncio.Event().wait()

    def failing(error):
        async def send(data):
            raise error

        return asyncio.wait_for(serve_connection(subject.build(), incoming(), send), PATIENCE)

    assert await failing(BrokenPipeError()) is None
    with pytest.raises(LookupError):
        await failing(LookupError())
