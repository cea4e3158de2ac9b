"""The official conformance suite, against the server, the client and the bridge."""

import contextlib
import itertools
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import MCPWIRE, TOOLS, environment, launched, need

SERVER = "tests/conformance/server.py"
REQUIRED = {"2025-11-25": 30, "2026-07-28": 37}
TASKS = {"2025-11-25": 0, "2026-07-28": 10}
REQUIRED_OF_A_CLIENT = {"2025-11-25": 18, "2026-07-28": 32}
UNSCORED_OF_A_CLIENT = [
    "auth/client-credentials-basic",
    "auth/client-credentials-jwt",
    "json-schema-2020-12-preservation",
]


def required_of_a_client(revision):
    """`--requirements` runs these all at once, which would starve the tests beside it."""
    listing = (
        TOOLS / f"npm/node_modules/@modelcontextprotocol/conformance/requirements/{revision}.yaml"
    )
    section = listing.read_text().partition("\nclient:")[2] if listing.exists() else ""
    return re.findall(r"^  - (\S+)$", section.partition("\nnot_scored:")[0], re.M)


def suite(*arguments, cwd):
    command = [need("conformance"), *arguments]
    done = subprocess.run(command, env=environment(), cwd=cwd, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run_server_suite(address, revision, cwd):
    """The marks of the required scenarios, and of the unscored ones, by name."""
    url = f"http://{address}/mcp"
    status, output = suite("server", "--url", url, "--requirements", revision, cwd=cwd)
    summary = output.partition("=== SUMMARY ===")[2]
    marks = {name: mark for mark, name in re.findall(r"^(\S) (\S+): \d+ passed", summary, re.M)}
    unscored = {name: marks.pop(name) for name in re.findall(r"^  \S (\S+) \(", summary, re.M)}
    assert status == 0, output
    assert list(marks.values()) == ["✓"] * REQUIRED[revision], summary
    return unscored


@pytest.mark.parametrize("revision", REQUIRED)
def test_the_server_passes_every_scenario(revision, tmp_path):
    need("conformance")
    with launched(*MCPWIRE, "serve", SERVER, "--port", "{port}") as server:
        unscored = run_server_suite(server.address, revision, tmp_path)
    assert list(unscored.values()) == ["✓"] * (3 + TASKS[revision]), unscored


# Behind SSE the server asks live, and a live question lacks the key that 2026-07-28's checks name.
@pytest.mark.parametrize(
    ("behind", "revision"),
    [*itertools.product(["stdio", "ws://{}/mcp"], REQUIRED), ("http://{}/mcp/sse", "2025-11-25")],
)
def test_the_required_scenarios_and_those_of_tasks_pass_through_the_bridge(
    behind, revision, tmp_path
):
    need("conformance")
    with contextlib.ExitStack() as stack:
        target = SERVER
        if behind != "stdio":
            server = stack.enter_context(launched(*MCPWIRE, "serve", SERVER, "--port", "{port}"))
            target = behind.format(server.address)
        bridge = stack.enter_context(launched(*MCPWIRE, "bridge", target, "--port", "{port}"))
        unscored = run_server_suite(bridge.address, revision, tmp_path)
    tasks = [mark for name, mark in unscored.items() if name.startswith("tasks-")]
    assert tasks == ["✓"] * TASKS[revision], unscored


def test_every_required_client_scenario_is_run():
    need("conformance")
    assert {each: len(required_of_a_client(each)) for each in REQUIRED} == REQUIRED_OF_A_CLIENT


@pytest.mark.parametrize(
    ("revision", "scenario"),
    [
        *((each, name) for each in REQUIRED for name in required_of_a_client(each)),
        *itertools.product(REQUIRED, UNSCORED_OF_A_CLIENT),
        ("2025-03-26", "auth/2025-03-26-oauth-metadata-backcompat"),
    ],
)
def test_the_client_passes(revision, scenario, tmp_path):
    command = shlex.join([sys.executable, "-m", "tests.conformance.client"])
    options = ["--command", command, "--scenario", scenario, "--spec-version", revision]
    # An extension belongs to no revision, and would be skipped.
    options += ["--force"] if scenario in UNSCORED_OF_A_CLIENT else []
    status, output = suite("client", *options, cwd=tmp_path)
    assert status == 0, output
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", output), output
