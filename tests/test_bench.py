"""The load generator, `mcpwire bench` and the benchmark harness work. Nothing here is timed."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from benchmarks import calls, events, push, runner, soak, targets, tasks
from benchmarks.launch import ROOT, TRANSPORTS, Setup, command, launch, missing
from benchmarks.workloads import CELLS, PAIR, WORKLOADS
from mcpwire._bench import process
from mcpwire._bench.link import BenchError
from mcpwire._bench.load import Operation
from mcpwire._bench.results import Report, Result

MOMENT = 0.02
SERVER = """
from mcpwire import Server, ToolError

server = Server("measured")

@server.tool
async def add(a: int, b: int) -> str:
    return str(a + b)

@server.tool
async def refuse() -> str:
    raise ToolError("Out of order.")
"""
FORMAT_1 = """{
  "format": 1, "date": "2026-01-01T00:00:00+00:00", "command": "scripts/bench",
  "hardware": {"processor": "Any", "cores": "2", "memory": "8 GiB", "system": "Linux x86_64"},
  "versions": {"python": "3.11.0"},
  "results": [
    {"workload": "echo-32", "transport": "stdio", "server": "mcpwire", "error": "", "samples": [
      {"per_second": 900, "cpu_us": 9, "generator_bound": 1},
      {"per_second": 1000, "cpu_us": 10, "generator_bound": 1},
      {"per_second": 1100, "cpu_us": 13, "generator_bound": 0}]},
    {"workload": "echo-32", "transport": "stdio", "server": "sdk", "error": "", "samples": [
      {"per_second": 10, "cpu_us": 500, "generator_bound": 0}]},
    {"workload": "echo-32", "transport": "stdio", "server": "typescript", "error": "", "samples": [
      {"per_second": 10, "cpu_us": 5, "generator_bound": 0}]}
  ]
}"""


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


def bench(*arguments: object) -> subprocess.CompletedProcess[str]:
    return python("-m", "mcpwire", "bench", *arguments, "--seconds", MOMENT, "--repeats", 2)


@pytest.fixture
def server_file(tmp_path: Path) -> Path:
    (path := tmp_path / "measured.py").write_text(SERVER)
    return path


def test_a_python_file_is_compared_across_every_transport(server_file: Path) -> None:
    done = bench(server_file, "add", "a=1", "b=2", "--json")
    assert done.returncode == 0, done.stderr
    results = Report.loads(done.stdout).results
    assert [r.transport for r in results] == ["stdio", "websocket", "http", "http-session", "sse"]
    assert all(len(r.samples) == 2 and r.median("cpu_us") and r.median("p99_ms") for r in results)


def test_another_frameworks_server_is_measured_in_both_eras() -> None:
    done = bench(shlex.join(command("sdk", "stdio")), "--rate", 100)
    assert done.returncode == 0, done.stderr
    rows = [line.split()[:2] for line in done.stdout.splitlines() if "tools/list" in line]
    assert rows == [["tools/list", "stdio"], ["tools/list", "stdio-stateless"]]
    assert "failed" not in done.stdout


@pytest.mark.parametrize(("tool", "reason"), [("refuse", "Out of order."), ("typo", "add, refuse")])
def test_failing_calls_give_the_reason_and_no_figures(
    server_file: Path, tool: str, reason: str
) -> None:
    done = bench(server_file, tool)
    assert (done.returncode, done.stdout) == (1, "")
    assert reason in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("seconds", ["nan", "inf", "0"])
def test_a_run_must_be_bounded_in_time(server_file: Path, seconds: str) -> None:
    done = python("-m", "mcpwire", "bench", server_file, "--seconds", seconds)
    assert done.returncode == 2 and "--seconds" in done.stderr


def test_a_server_that_is_not_there_is_reported() -> None:
    done = bench(process.url_of("http", process.free_port()))
    assert done.returncode == 1
    assert "Cannot connect" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("transport", [name for name in TRANSPORTS if name != "stdio-stateless"])
def test_the_workloads_run_on(transport: str) -> None:
    names = ("echo-32", "payload-1m", "progress", "list-10", "read", "connect", "push-1")
    cells = [
        cell
        for cell in CELLS
        if cell.workload.name in names and cell.key[1:] == (transport, "mcpwire")
    ]
    results = process.run(runner.run(cells, 1, MOMENT, lambda cell: None))
    assert [result.error for result in results if not result.median("operations")] == []


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (Operation("tools/call", calls.echo(200).params, calls.echo().check), "Wrong result"),
        (calls.echo(progress=1), "0 of 1 progress"),
        (calls.list_tools(10), "Malformed result"),
    ],
)
def test_a_wrong_reply_fails_the_measurement(operation: Operation, reason: str) -> None:
    async def measure() -> None:
        async with launch("floor", "stdio", Setup()) as running:
            await calls.repeat(operation, 4)(running, MOMENT)

    with pytest.raises(BenchError, match=reason):
        process.run(measure())


def test_an_update_that_is_not_delivered_fails_the_measurement(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setattr(push, "REPLY_SECONDS", MOMENT)

    async def measure() -> None:
        # On stdio, the floor answers the subscription and the announcement but pushes nothing.
        async with launch("floor", "stdio", Setup()) as running:
            await push.fan_out(1)(running, MOMENT)

    with pytest.raises(BenchError, match="1 subscribers missed an update"):
        process.run(measure())


def measure_like(server: str, like: str, measure: calls.Measure) -> dict[str, float]:
    """On a server that is set up as for the workload `like`."""
    [setup] = [each.setup for each in WORKLOADS if each.name == like]
    if lack := missing(server, setup):
        pytest.skip(f"needs {lack}")

    async def run() -> dict[str, float]:
        async with launch(server, "http", setup) as running:
            return await measure(running, MOMENT)

    return process.run(run())


@pytest.mark.parametrize("server", PAIR)
@pytest.mark.parametrize(
    ("like", "measure", "least"),
    [
        ("stream-1000", push.fan_out(3, events.Ticks), 9),
        ("filter-1000", events.filtered(3), 3),
        ("webhook-50", events.webhooks(2, 8), 16),
        ("redis-32", events.into_redis(4, 20), 20),
    ],
)
def test_the_event_workloads_run_on(
    server: str, like: str, measure: calls.Measure, least: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(events, "HEARTBEAT_MS", 1000)
    assert measure_like(server, f"events-{like}", measure)["operations"] >= least


@pytest.mark.parametrize(
    ("like", "measure", "reason"),
    [
        ("webhook-1", events.webhooks(1, 4), "1 webhook deliveries never came"),
        ("redis-1", events.into_redis(1, 4), "holds 3 events, not the 5"),
    ],
)
def test_an_event_that_does_not_arrive_fails_the_measurement(
    like: str, measure: calls.Measure, reason: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    burst = events.burst
    monkeypatch.setattr(events, "REPLY_SECONDS", MOMENT)
    monkeypatch.setattr(events, "burst", lambda caller, some, *_: burst(caller, some[:-1]))
    with pytest.raises(BenchError, match=reason):
        measure_like("mcpwire", f"events-{like}", measure)


def test_an_event_with_other_data_fails_the_measurement(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(events, "TEXT", "something else")
    with pytest.raises(BenchError, match="An unexpected notice"):
        measure_like("mcpwire", "events-stream-1000", push.fan_out(1, events.Ticks))


@pytest.mark.parametrize(
    ("server", "like"), [*((each, "tasks-1") for each in PAIR), ("mcpwire", "tasks-worker-1")]
)
def test_the_task_workloads_run_on(server: str, like: str) -> None:
    sample = measure_like(server, like, tasks.short_tasks(2))
    assert sample["operations"] >= 2 and sample["polls"] >= 1


def test_every_target_compares_things_that_are_measured() -> None:
    goals = targets.ALL
    wanted = {key for target in goals for key in target.keys}
    assert wanted <= {cell.key for cell in CELLS}


def test_results_of_format_1_load() -> None:
    report = Report.loads(FORMAT_1)
    result = report.find("echo-32", "stdio", "mcpwire")
    assert result.show("cpu_us", spread=True) == "10.0 ±20%"
    assert result.show("per_second") == "1,000*"
    assert [row[2:] for row in targets.rows(targets.SPEED, report)] == [
        ["50.0x", "reached"],
        ["0.50x", "missed"],
    ]
    assert Report.loads(report.dumps()) == report


def test_results_of_an_unknown_format_are_refused() -> None:
    with pytest.raises(BenchError, match="format 3"):
        Report.loads('{"format": 3}')


def test_a_result_with_an_error_shows_no_figures() -> None:
    assert Result("w", "t", "s", [{"cpu_us": 1}], "Wrong result").show("cpu_us") == "failed"


def test_a_short_soak_loses_no_reply_task_or_descriptor() -> None:
    faults = process.run(soak.soak(4000, 160, seed=0, console=Console()))
    # A run this short is still warming up, so only the whole soak can judge memory.
    assert faults <= {"memory"}
