"""The benchmarks: real-server workloads, rounds, ratios and the page. Nothing here is timed."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from benchmarks import calls, page, ratios, runner, sources, targets
from benchmarks.launch import ROOT, Running, Setup, launch, missing
from benchmarks.listeners import standing
from benchmarks.workloads import CELLS, FRAMEWORKS, FULL, WORKLOADS, Cell
from mcpwire._bench import process
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample
from mcpwire._bench.results import Report, Result

MOMENT = 0.02
BY_KEY = {cell.key: cell for cell in CELLS}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def report_of(*results: Result) -> Report:
    return replace(Report.begin("scripts/bench", []), results=list(results))


def result_of(server: str, *launches: list[float]) -> Result:
    samples = [{"cpu_us": x, "launch": n} for n, each in enumerate(launches) for x in each]
    return Result("echo-32", "stdio", server, samples)


def need(server: str, setup: Setup) -> None:
    if lack := missing(server, setup):
        pytest.skip(f"needs {lack}")


@pytest.mark.parametrize("server", FRAMEWORKS)
def test_a_server_with_real_work_answers_rightly_and_checks_tokens(server: str) -> None:
    setup = Setup(jwt=True, models=True, mounted=server != "typescript")
    need(server, setup)

    async def run() -> None:
        async with launch(server, "http", setup) as running:
            for measure in (calls.repeat(calls.place_order(), 2), calls.with_new_tokens(2)):
                assert (await measure(running, MOMENT))["operations"] >= 2
            assert running.sign
            signed, signature = running.token.rpartition(".")[0], running.sign().rpartition(".")[2]
            forged = replace(running, token=f"{signed}.{signature}")
            with pytest.raises(BenchError, match="401"):
                await calls.repeat(calls.echo(), 1)(forged, MOMENT)

    process.run(run())


def test_a_session_is_measured_on_redis() -> None:
    cell = BY_KEY["session-redis", "http-session", "mcpwire"]
    need(cell.server, cell.workload.setup)
    [result] = process.run(runner.run([cell], 1, MOMENT, lambda cell: None))
    assert result.median("operations"), result.error


@linux_only
def test_a_large_crowd_calls_from_several_addresses_and_stays_between_turns() -> None:
    async def run() -> tuple[set[str], list[Sample]]:
        setup = Setup(connections=sources.PORTS_AN_ADDRESS + 1)
        async with launch("mcpwire", "http", setup) as running, standing(16)(running) as measure:
            samples = [await measure(running, MOMENT) for _ in range(2)]
            sockets = running.meter.processes[0].net_connections()
            return {each.raddr.ip for each in sockets if each.raddr}, samples

    hosts, samples = process.run(run())
    assert len(hosts) == 8
    assert all(sample["operations"] >= 16 for sample in samples)
    assert ["subscriber_kib" in sample for sample in samples] == [True, False]


@linux_only
def test_a_crowd_past_the_limit_on_files_is_left_out_with_the_reason() -> None:
    script = 'ulimit -n 512 && exec "$0" -m benchmarks -w push-50000'
    done = subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert "50,500 open files, where `ulimit -Hn` is 512: push-50000" in done.stdout
    assert done.returncode == 2


def test_the_sides_of_a_headline_are_neighbours_in_every_round() -> None:
    cells = [cell for cell in FULL if cell.transport == "stdio" and not cell.workload.apart]
    rounds = [[turn.cell.key for turn in turns] for turns in runner.rounds(cells, None)]
    for target in targets.HEADLINE:
        if target.top in rounds[0]:
            gaps = [keys.index(target.keys[0]) - keys.index(target.keys[1]) for keys in rounds]
            assert sorted(gaps) == [-1] * 20 + [1] * 20
    assert [sum(cell.key in keys for keys in rounds) for cell in cells] == [
        c.repeats for c in cells
    ]


def test_each_launch_of_a_headline_is_a_new_process_and_none_is_left() -> None:
    pids = []

    async def note(running: Running, seconds: float) -> Sample:
        pids.append(running.meter.processes[0].pid)
        return {}

    workload = BY_KEY["echo-32", "websocket", "floor"].workload
    cell = Cell(replace(workload, measure=note, launches=2, rounds=2), "websocket", "floor")
    [result] = process.run(runner.run([cell], None, MOMENT, lambda cell: None))
    assert [sample["launch"] for sample in result.samples] == [0, 0, 1, 1]
    assert pids[0] == pids[1] != pids[2] == pids[3]
    assert not any(map(psutil.pid_exists, pids))


def test_a_ratio_is_taken_round_by_round() -> None:
    ours = result_of("mcpwire", [1, 1, 1], [2, 2, 2], [4, 4, 4], [1, 2, 4], [4, 2, 1])
    theirs = result_of("sdk", [48] * 3, [104] * 3, [200] * 3, [50, 900, 200], [200, 10, 50])
    assert targets.STDIO.row(report_of(ours, theirs))[2:] == ["50.0x (48.0 to 52.0)", "reached"]


def test_results_from_different_rounds_give_the_ratio_of_their_medians() -> None:
    ours, theirs = result_of("mcpwire", [1, 2, 9]), result_of("sdk", [10])
    assert ratios.ratio(theirs, ours, "cpu_us") == (5, None)


@pytest.mark.parametrize(("count", "ranks"), [(4, None), (5, (1, 5)), (8, (2, 7)), (11, (3, 9))])
def test_the_interval_is_the_sign_tests(count: int, ranks: tuple[int, int] | None) -> None:
    assert ratios.median_interval([*range(count, 0, -1)]) == ranks


def test_a_full_run_has_every_workload_and_row_of_the_page() -> None:
    keys = {cell.key for cell in FULL}
    assert {key[0] for key in keys} == {each.name for each in WORKLOADS if not each.setup.extension}
    assert {(*row[:2], "mcpwire") for row in (*page.WORK, *page.PUSH)} <= keys


def test_the_docs_show_the_saved_results() -> None:
    texts = [(ROOT / name).read_text("utf-8") for name in page.PAGES]
    marked = {mark[2] for text in texts for mark in page.BLOCK.finditer(text)}
    assert marked | {"headline"} == set().union(*page.RUNS.values())
    for saved in page.RUNS:
        report = Report.loads((ROOT / saved).read_text())
        assert [page.fill(text, report, saved) for text in texts] == texts


@pytest.mark.parametrize(
    ("workload", "saved"),
    [("echo-32", page.SAVED), ("events-redis-1", page.EVENTS_SAVED), ("tasks-1", page.TASKS_SAVED)],
)
def test_publishing_one_run_leaves_the_others(tmp_path: Path, workload: str, saved: str) -> None:
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "docs").mkdir()
    copy = Path(shutil.copy(ROOT / "docs/benchmarks.md", tmp_path / "docs"))
    (tmp_path / "README.md").write_text("<!-- figures: headline -->\n<!-- end -->")

    def blocks() -> set[tuple[str, str]]:
        text = "".join((tmp_path / name).read_text("utf-8") for name in page.PAGES)
        return {(mark[2], mark[0]) for mark in page.BLOCK.finditer(text)}

    before = blocks()
    result = Result(workload, "http", "mcpwire", [{"cpu_us": 7, "generator_cpu_us": 3}])
    page.publish(report_of(result), tmp_path)
    assert {name for name, _ in blocks() - before} == set(page.RUNS[saved])
    assert "| 7.00 |" in copy.read_text("utf-8")
    assert list((tmp_path / "benchmarks").iterdir()) == [tmp_path / saved]
    [stored] = Report.loads((tmp_path / saved).read_text()).results
    assert stored == replace(result, samples=[{"cpu_us": 7}])


def test_a_table_has_only_the_rows_that_were_measured() -> None:
    table = page.BLOCKS["push"](report_of(Result("push-19000", "http", "mcpwire", [{"cpu_us": 7}])))
    assert [line.split()[1] for line in table.splitlines()[2:]] == ["`push-19000`"]


def test_a_failures_reason_stays_text_on_the_page() -> None:
    failed = Result("jwt", "http", "sdk", error="<b>401</b>\n<!-- end -->")
    assert page.BLOCKS["run"](report_of(failed)).endswith("\\<b>401\\</b> \\<!-- end -->\n")


def test_a_saved_server_that_is_no_longer_measured_still_shows(tmp_path: Path) -> None:
    old = Result("echo-32", "http", "tuned-floor", [{"cpu_us": 135}])
    (saved := tmp_path / "old.json").write_text(report_of(old, result_of("sdk", [9])).dumps())
    command = [sys.executable, "-m", "benchmarks", "--show", str(saved)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert "tuned-floor" in done.stdout and "135" in done.stdout
