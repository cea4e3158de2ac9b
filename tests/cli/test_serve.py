import asyncio
import json
import os
import signal
import socket
from pathlib import Path

import httpx2
import psutil
import pytest

from mcpwire import Client, ConnectionClosedError, MCPError
from tests.cli.support import SERVER, invoke, is_gone, mcpwire, pid_in, refusal, started, wait_until
from tests.support import MCPWIRE, PATIENCE, launched, need, until

pytestmark = pytest.mark.anyio


def serve(source, *flags, **options):
    return launched(*MCPWIRE, "serve", source, "--port", "{port}", *flags, **options)


def family(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def pid_served(server):
    result = invoke("call", f"http://{server.address}/mcp", "process")
    return json.loads(result.stdout)["pid"]


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    command = [need("redis-server"), "--bind", "127.0.0.1", "--port", "{port}", "--save", ""]
    with launched(*command, cwd=tmp_path_factory.mktemp("redis")) as server:
        yield f"redis://{server.address}"


def test_it_prints_three_urls_and_an_entry_that_all_work(tmp_path):
    with started("serve", SERVER, "--port", "0", "--path", "/api/x") as process:
        lines = [process.stdout.readline() for _ in range(6)]
        urls = [line.split()[-1] for line in lines[1:4]]
        assert [url.split(":")[0] for url in urls] == ["http", "ws", "http"]
        (tmp_path / "config.json").write_text(lines[-1])
        for target in [*([url] for url in urls), ["sample", "--config", tmp_path / "config.json"]]:
            assert invoke("call", *target, "add", "a=1").stdout == "2\n"
        assert urls[0].endswith("/api/x")
        process.terminate()
        assert process.communicate(timeout=PATIENCE) == ("", "")
        assert process.returncode == 0


def test_flags_beat_the_codes_own_values(tmp_path):
    options = 'allowed_hosts=["old.test"], allowed_origins=["https://old.test"], version='
    (tmp_path / "app.py").write_text(Path(SERVER).read_text().replace("version=", options))
    flags = ["--allowed-hosts", "new.test", "--allowed-origins", "https://new.test"]
    with serve(
        tmp_path / "app.py", *flags, "--allowed-tools", "add,bump", "--disallowed-tools", "bump"
    ) as server:
        url = f"http://{server.address}/mcp"
        for name, status in (("old.test", 403), ("new.test", 405)):
            for header in ({"Host": name}, {"Origin": f"https://{name}"}):
                assert httpx2.get(url, headers=header, trust_env=False).status_code == status
        tools = json.loads(invoke("list", url, "--json").stdout)["tools"]
        assert [tool["name"] for tool in tools] == ["add"]


@pytest.mark.parametrize("command", ["serve", "bridge"])
def test_a_public_address_with_no_auth_warns_loudly(command):
    flags = ["--host", "0.0.0.0", "--port", "0", "--allowed-tools", "add"]
    with started(command, SERVER, *flags) as process:
        assert "NO AUTHENTICATION" in process.stderr.readline()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--workers", "2"], "--workers 2 needs Redis, since"),
        (["--workers", "2", "--reload"], "--workers 2 needs Redis, since"),
        (["--redis", "localhost:6379"], "The Redis URL is not valid"),
        ([], "choose another with --port"),
        (["--reload"], "choose another with --port"),
    ],
)
def test_what_cannot_be_served_gets_one_line(flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert words in refusal(mcpwire("serve", SERVER, "--port", taken.getsockname()[1], *flags))


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_failed_lifespan_ends_the_command(tmp_path, redis, workers):
    (tmp_path / "app.py").write_text(
        "from mcpwire import Server\n"
        "async def lifespan(server):\n    raise RuntimeError('no ' + 'database')\n    yield\n"
        "server = Server('x', lifespan=lifespan)"
    )
    result = mcpwire(
        "serve", tmp_path / "app.py", "--port=0", "--workers", workers, "--redis", redis
    )
    assert result.returncode > 0
    assert result.stderr.count("no database") == 1
    assert "Serving" not in result.stdout


async def test_workers_share_the_port_and_a_dead_one_is_replaced(redis, tmp_path):
    with serve(SERVER, "--workers", "2", "--redis", redis) as server:
        await until(lambda: "Serving" in server.output)
        first = family(server.process.pid)
        url = f"ws://{server.address}/mcp"

        async def pid():
            async with Client(url) as client:
                return (await client.call_tool("process")).structured_content["pid"]

        async def next_to_answer(*paused):
            for each in paused:
                os.kill(each, signal.SIGSTOP)
            try:
                return await pid()
            finally:
                for each in paused:
                    os.kill(each, signal.SIGCONT)

        one = await pid()
        two = await next_to_answer(one)
        assert one != two and {one, two} <= set(first)
        os.kill(one, signal.SIGKILL)
        await until(lambda: f"Worker {one} ended" in server.output)
        assert await next_to_answer(two) not in first
        assert server.output.count("Serving") == 1

        everyone, marker = family(server.process.pid), tmp_path / "marker"
        async with Client(url) as client:
            arguments = {"marker": str(marker), "seconds": 1}
            call = asyncio.create_task(client.call_tool("stall", arguments))
            await until(marker.exists)
            server.process.terminate()
            assert (await call).content[0].text == "finished"
        assert server.process.wait(PATIENCE) == 0
        await until(lambda: all(map(is_gone, everyone)))
        assert "Traceback" not in server.output


def test_no_worker_outlives_a_killed_parent_even_with_a_stuck_call(redis, tmp_path):
    with serve(SERVER, "--workers", "2", MCPWIRE_REDIS=redis) as server:
        wait_until(lambda: "Serving" in server.output)
        everyone, marker = family(server.process.pid), tmp_path / "marker"
        with started(
            "call", f"http://{server.address}/mcp", "stall", f"marker={marker}", "block=1"
        ):
            assert pid_in(marker) in everyone
            server.process.kill()
            wait_until(lambda: all(map(is_gone, everyone)))


@pytest.mark.parametrize("flags", [[], ["--reload"], ["--workers", "2"]])
def test_ctrl_c_exits_quietly(tmp_path, redis, flags):
    app = tmp_path / "app.py"
    app.write_text(f"from mcpwire import Server\nserver = Server('x', redis={redis!r})")
    with started("serve", app, "--port", "0", *flags, start_new_session=True) as process:
        assert process.stdout.readline() == "Serving x\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=PATIENCE)[1] == ""
        assert process.returncode == 0


@pytest.mark.parametrize("block", [False, True])
async def test_reload_restarts_with_a_stream_open_and_a_call_stuck(tmp_path, block):
    app, sibling, marker = tmp_path / "app.py", tmp_path / "sibling.py", tmp_path / "marker"
    app.write_text(Path(SERVER).read_text() + "from sibling import N\nstate['count'] = N\n")
    sibling.write_text("N = 1")
    # Were the usual grace period to apply, the test would run out of time.
    with serve(app, "--reload", MCPWIRE_SHUTDOWN_GRACE="1000") as server:
        url = f"http://{server.address}/mcp"
        async with asyncio.timeout(PATIENCE), Client(url) as client:
            async with client.subscribe("count://now") as updates:
                arguments = {"marker": str(marker), "block": block}
                call = asyncio.create_task(client.call_tool("stall", arguments))
                await until(marker.exists)
                sibling.write_text("N = 2")
                await anext(updates)
                assert (await client.read_resource("count://now")).contents[0].text == "count 2"
            with pytest.raises((ConnectionClosedError, MCPError)):
                await call
        assert "sibling.py changed" in server.output


def test_reload_survives_a_syntax_error(tmp_path):
    app, good = tmp_path / "app.py", Path(SERVER).read_text()
    app.write_text(good)
    with serve("app:server", "--reload", cwd=tmp_path) as server:
        before = pid_served(server)
        app.write_text("def broken(:")
        wait_until(lambda: "waiting for a change" in server.output)
        assert "SyntaxError" in server.output
        app.write_text(good)
        assert pid_served(server) != before
