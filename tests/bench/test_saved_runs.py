"""Saved runs open in every later release, and `--compare` judges a run against one."""

import json
from dataclasses import replace

import pytest

from mcpwire._bench import compare
from mcpwire._bench.results import Report, Result
from tests.bench.support import SAMPLES, bench, odd
from tests.support import ROOT

ADD = ("add", "a=1", "b=2")


def test_a_run_of_format_1_opens_whole():
    text = (SAMPLES / "format-1.json").read_text()
    stored, report = json.loads(text), Report.loads(text)
    assert (report.date, report.hardware) == (stored["date"], stored["hardware"])
    assert [row.samples for row in report.results] == [r["samples"] for r in stored["results"]]


@pytest.mark.parametrize(
    ("name", "packed"), [("format-2.json", False), ("format-2-packed.json", True)]
)
def test_a_run_of_format_2_opens_whole(name, packed):
    text = (SAMPLES / name).read_text()
    report = Report.loads(text)
    assert report == Report.loads((SAMPLES / "format-2.json").read_text())
    assert report.results[0].failures and report.load["mix"] == "1 flaky, 3 notes://1"
    assert json.loads(report.dumps(packed=packed)) == json.loads(text)


def test_packing_keeps_counts_exact_and_samples_that_lack_a_figure():
    samples = [{"operations": 1_234_567, "p50_ms": 0.000123456}, {"cpu_us": 12.3456}, {}]
    report = replace(Report.begin("", []), results=[Result("w", "t", "s", samples)])
    kept = [{"operations": 1_234_567, "p50_ms": 0.0001235}, {"cpu_us": 12.35}, {}]
    assert Report.loads(report.dumps()).results[0].samples == kept


@pytest.mark.parametrize(
    ("figure", "before", "after", "verdict"),
    [
        ("per_second", [100, 101, 99], [85, 86, 84], "ok"),
        ("per_second", [100, 101, 99], [70, 71, 69], "worse"),
        ("per_second", [100, 101, 99], [130, 131, 129], "better"),
        ("cpu_us", [100, 101, 99], [130, 131, 129], "worse"),
        ("cpu_us", [100], [130], "worse"),
        ("cpu_us", [100, 140, 99], [130, 131, 98], "noisy"),
        ("cpu_us", [100, 101, 99, 98, 900], [200, 201, 199, 198, 197], "worse"),
    ],
)
def test_a_change_must_pass_both_the_threshold_and_the_noise(figure, before, after, verdict):
    saved, new = (
        Report("", "", {}, {}, [Result("w", "t", "target", [{figure: each} for each in values])])
        for values in (before, after)
    )
    assert [change.verdict for change in compare.changes(saved, new, 0.2, ())] == [verdict]


@pytest.fixture(scope="module")
def baseline(url):
    return bench(url, *ADD, "--json").stdout


@pytest.fixture
def save(baseline, tmp_path):
    """Saves the baseline with a throughput that no run could come near, from above or below."""

    def save(per_second=1e-3, transports=("http", "http-session"), **changed):
        samples = [{"per_second": per_second}] * 2
        results = [Result("add", name, "target", samples) for name in transports]
        report = replace(Report.loads(baseline), **{"results": results, **changed})
        (path := tmp_path / "saved.json").write_text(report.dumps())
        return path

    return save


def test_a_run_that_is_no_worse_passes(url, save):
    done = bench(url, *ADD, "--compare", save())
    assert (done.exit_code, done.stderr) == (0, "") and done.stdout.count("better") == 2


def test_a_worse_run_fails_and_still_prints_its_json(url, save):
    done = bench(url, *ADD, "--compare", save(1e12), "--json")
    assert done.exit_code == 1 and len(Report.loads(done.stdout).results) == 2
    assert "add on http got worse: ops/s -100%" in done.stderr
    assert bench(url, *ADD, "--compare", save(1e12), "--threshold", 100).exit_code == 0


def test_at_a_fixed_rate_latency_is_compared(url, save):
    results = [Result("add", "http", "target", [{"per_second": 1e12, "p50_ms": 1e-9}])]
    saved = save(results=results, load={"rate": "100"})
    done = bench(url, *ADD, "--rate", 100, "--compare", saved)
    assert "got worse: p50 ms" in done.stderr and "ops/s" not in done.stderr


def test_a_row_that_has_gone_fails_unless_it_was_not_asked_for(url, save):
    saved = save(transports=("http", "sse"))
    done = bench(url, *ADD, "--compare", saved)
    assert done.exit_code == 1 and "add on sse is in the saved run, but not" in done.stderr
    assert "not compared" in done.stdout  # http-session, which is new
    assert bench(url, *ADD, "--compare", saved, "--transport", "http").exit_code == 0


def test_runs_with_no_row_in_common_do_not_pass(url, save):
    done = bench(url, *ADD, "--compare", save(transports=["sse"]), "--transport", "http")
    assert done.exit_code == 1 and "nothing was compared" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["notes://1"], "measured add, and this one measures notes://1"),
        ([*ADD, "--in-flight", 8], "had in-flight 32, and this one has in-flight 8"),
        ([*ADD, "--rate", 8], "this one has rate 8"),
    ],
)
def test_another_workload_is_refused(url, save, arguments, reason):
    done = bench(url, *arguments, "--compare", save())
    assert (done.exit_code, done.stdout) == (2, "") and reason in done.stderr


def test_another_machine_or_other_arguments_get_a_warning(url, save):
    done = bench(url, "add", "a=1", "b=3", "--compare", save(hardware={"cores": "999"}))
    assert done.exit_code == 0
    assert "other arguments" in done.stderr and "cores 999, now" in done.stderr


def test_a_run_of_format_1_can_be_the_baseline():
    saved = ["--compare", SAMPLES / "format-1.json", "--threshold", 1e9]
    done = bench(ROOT / "examples/hello.py", "greet", "name=Ada", *saved)
    assert done.exit_code == 0 and done.stdout.count(" ok") == 10
    assert "does not say its --in-flight" in done.stderr


def test_format_1_may_have_a_row_for_a_revision_that_the_server_never_spoke(save):
    samples = [{"per_second": 1e-3}]
    results = [Result("odd://1", name, "target", samples) for name in ("stdio", "stdio-stateless")]
    assert bench(odd("old"), "odd://1", "--compare", save(results=results, load={})).exit_code == 0
    assert bench(odd("old"), "odd://1", "--compare", save(results=results)).exit_code == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "it is not JSON"),
        ("[]", "not a saved run"),
        ('{"format": 3}', "format 3"),
        ('{"format": 2, "results": []}', "date: Field required"),
        ('{"format": 2, "results": [{"figures": ["a"], "samples": [[]]}]}', "not a saved run"),
    ],
)
def test_a_file_that_is_no_saved_run_is_refused(url, tmp_path, text, reason):
    (path := tmp_path / "saved.json").write_text(text)
    done = bench(url, "--compare", path)
    assert done.exit_code == 2 and reason in done.stderr
