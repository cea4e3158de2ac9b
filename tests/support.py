"""Real servers for tests, in this process or in their own, and the outside programs they need."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import uvicorn

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"
PATH = os.pathsep.join(
    [str(TOOLS / "node/bin"), str(TOOLS / "npm/node_modules/.bin"), os.environ["PATH"]]
)
MCPWIRE = [sys.executable, "-m", "mcpwire"]
# Long enough for a busy machine. Only a failing test waits this long.
PATIENCE = 30


def need(program):
    """The path of an outside program. Skips the test if it is missing."""
    found = shutil.which(program, path=PATH)
    if found is None:
        pytest.skip(f"{program} is not installed; .ci/run installs it")
    return found


def environment(**variables):
    return {**os.environ, "PATH": PATH, "PYTHONPATH": str(ROOT), **variables}


def free_port():
    """A port that the system gives to nobody else for a minute, since it is in TIME_WAIT.

    A server that asks for it by number still gets it, with the usual SO_REUSEADDR.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        # The end that closes first is the one that waits.
        listener.accept()[0].close()
        return listener.getsockname()[1]


async def until(condition):
    """For a state that no event announces."""
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def serving(app, port=0, **options):
    """Serves an ASGI app on this event loop, and yields its address as `127.0.0.1:PORT`."""
    config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **options)
    server = uvicorn.Server(config)
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or task.done())
        try:
            yield address
        finally:
            server.should_exit = True
            await task


@contextlib.asynccontextmanager
async def serving_directly(server):
    """The same for a server on `serve`'s own driver."""

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    task = asyncio.create_task(server.serve_async(port=port))
    await until(lambda: task.done() or listens())
    try:
        yield f"127.0.0.1:{port}"
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@dataclass
class Launched:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def output(self):
        return self.log.read_text()


@contextlib.contextmanager
def launched(*command, port=None, cwd=ROOT, **variables):
    """Runs a command until it listens. `{port}` in it, or in a variable, becomes a free port."""
    port = port or free_port()
    command = [str(part).replace("{port}", str(port)) for part in command]
    variables = {name: value.replace("{port}", str(port)) for name, value in variables.items()}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=environment(**variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + PATIENCE
            while not _listens(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield Launched(process, port, log)
        finally:
            _stop(process)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _stop(process):
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
    process.kill()
    process.wait()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
