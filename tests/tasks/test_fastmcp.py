"""FastMCP's client runs our tasks and ours runs theirs, directly and bridged."""

import json
import subprocess
import sys

import pytest

from tests.events.test_fastmcp import QUIET, ROUTES, our_client, reached
from tests.support import MCPWIRE, PATIENCE, ROOT, environment, launched
from tests.tasks.support import APP, outcome, text

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("command", [["serve", APP], ["bridge", APP], None], ids=str)
def test_their_client_runs_our_tasks(command):
    def seen(target):
        theirs = [sys.executable, "-m", "tests.tasks.fastmcp_client", json.dumps(target)]
        options = {"cwd": ROOT, "env": environment(**QUIET), "timeout": 2 * PATIENCE}
        return json.loads(subprocess.check_output(theirs, **options))

    if command is None:
        assert seen([*MCPWIRE, "run", APP]) == ["asked", "held", "cancelled"]
        return
    with launched(*MCPWIRE, *command, "--port", "{port}") as server:
        assert seen(f"http://{server.address}/mcp") == ["asked", "held", "cancelled"]


@pytest.mark.parametrize("route", ROUTES)
async def test_our_client_runs_their_tasks(route):
    steps = []
    with reached([sys.executable, "-m", "tests.tasks.fastmcp_app"], route) as target:
        async with our_client(target) as ours:
            arguments = {"name": "one", "seconds": 1}
            result = await ours.call_tool("only", arguments, None, lambda *s: steps.append(s))
            assert (text(result), steps) == ("one by them", [(1, None, "Halfway")])
            assert (await ours.call_tool("only", {"name": ""})).is_error
            endless = await ours.start_tool("only", {"name": "x", "seconds": 3600})
            await ours.task(endless.id).cancel()
            assert (await outcome(endless)).code == -31004
