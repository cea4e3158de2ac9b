"""Processes that run tasks, and ways to see what became of one."""

import asyncio
import contextlib
import subprocess

from mcpwire import Client, MCPError
from tests.deployment.cluster import kill
from tests.support import MCPWIRE, PATIENCE, ROOT, Launched, environment, launched, until

APP = "tests/tasks/app.py"
EXTENSION = "io.modelcontextprotocol/tasks"
DECLARED = {
    "_meta": {
        "io.modelcontextprotocol/clientCapabilities": {
            "elicitation": {"form": {}},
            "extensions": {EXTENSION: {}},
        }
    }
}
YES = {"action": "accept", "content": {"sure": True}}
LEASE = 3


def yes(client, question):
    return YES


def text(result):
    return result.content[0].text


async def reaches(task, condition):
    """Polls until a status, or a condition on the task, holds. Returns the task as it is then."""
    holds = condition if callable(condition) else lambda state: state.status == condition
    async with asyncio.timeout(2 * PATIENCE):
        while not holds(state := await task.status()):
            await asyncio.sleep(0.02)
    return state


async def outcome(task):
    """The result's text, or the error."""
    try:
        return text(await asyncio.wait_for(task.result(), 2 * PATIENCE))
    except MCPError as error:
        return error


class Farm:
    """Web processes and workers of `app.py`, on a cluster's Redis."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self._journal = folder / "journal"
        self._journal.touch()
        self.variables = {
            "JOURNAL": str(self._journal),
            "MCPWIRE_REDIS": cluster.url,
            "MCPWIRE_TASK_LEASE": str(LEASE),
        }

    def web(self, *flags, port=None, **variables):
        command = (*MCPWIRE, "serve", APP, "--port", "{port}", *flags)
        web = self.cluster.enter_context(
            launched(*command, port=port, **self.variables | variables)
        )
        self.cluster.callback(kill, web)
        return web

    async def worker(self, *flags, source=APP, **variables):
        log = self.folder / f"worker-{len([*self.folder.glob('worker-*')])}"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*MCPWIRE, "worker", source, *flags],
                cwd=ROOT,
                env=environment(**self.variables | variables),
                stdout=output,
                stderr=output,
            )
        worker = Launched(process, 0, log)
        self.cluster.callback(kill, worker)
        await until(lambda: "Running the tasks" in worker.output or process.poll() is not None)
        assert process.poll() is None, worker.output
        return worker

    def noted(self, what, name=None):
        """The id of each process that has noted this."""
        lines = (line.split(" ") for line in self._journal.read_text().splitlines())
        return [int(pid) for kind, who, pid in lines if kind == what and name in (None, who)]

    async def begun(self, name, times=1):
        await until(lambda: len(self.noted("began", name)) >= times)

    def open(self, gate):
        (self.folder / gate).touch()


def client_of(web, **options):
    return Client(f"http://{web.address}/mcp", **options)


async def exit_status(launch):
    await until(lambda: launch.process.poll() is not None)
    return launch.process.returncode


@contextlib.asynccontextmanager
async def cable(port):
    """A way to a port on loopback. Yields its own port, and an event that is set while it works."""
    works, tasks = asyncio.Event(), set()

    async def carry(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await works.wait()
                writer.write(data)

    async def connected(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            tasks.add(asyncio.current_task())
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    works.set()
    server = await asyncio.start_server(connected, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1], works
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
