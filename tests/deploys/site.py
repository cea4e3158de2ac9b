"""A folder with the program in it, and the processes that serve it."""

import asyncio
import contextlib
import sys
from pathlib import Path

import httpx2

from tests.deployment.peers import http
from tests.support import MCPWIRE, PATIENCE, launched, until

SOURCE = Path(__file__).with_name("app.py").read_text()
COMMANDS = {
    "serve": [*MCPWIRE, "serve", "app.py:server"],
    "workers": [*MCPWIRE, "serve", "app.py:server", "--workers", "2"],
    "uvicorn": [sys.executable, "-m", "uvicorn", "--no-access-log", "app:app"],
}


class Site:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.source = folder / "app.py"
        self.source.write_text(SOURCE)

    def release(self, before=""):
        self.source.write_text(before + SOURCE.replace('"old"', '"new"'))

    async def start(self, kind, port=None, **variables):
        usual = {"MCPWIRE_REDIS": self.cluster.url, "PYTHONDONTWRITEBYTECODE": "1"}
        variables = usual | ({"MOUNTED": "1"} if kind == "uvicorn" else {}) | variables
        command = [*COMMANDS[kind], "--port", "{port}"]
        launch = launched(*command, port=port, cwd=self.folder, **variables)
        server = await asyncio.to_thread(self.cluster.enter_context, launch)
        await until(lambda: kind == "uvicorn" or "Serving" in server.output)
        await health_is(200, server)
        return server

    def end_holds(self, until="released"):
        (self.folder / until).touch()

    @property
    def runs(self):
        return (self.folder / "runs").read_text().split()


async def health_is(status, server):
    """None stands for a refused connection."""
    async with asyncio.timeout(PATIENCE):
        while True:
            found = None
            with contextlib.suppress(httpx2.TransportError):
                async with http() as web:
                    found = (await web.get(f"http://{server.address}/health")).status_code
            if found == status:
                return
            await asyncio.sleep(0.02)


async def exits(server):
    await until(lambda: server.process.poll() is not None)
    assert "Traceback" not in server.output
    assert "uvicorn" in server.process.args or server.process.returncode == 0
