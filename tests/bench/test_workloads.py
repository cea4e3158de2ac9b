"""What `mcpwire bench` measures, and on which rows. Nothing here is timed."""

import os
import shlex
import signal
import sys
from xml.etree import ElementTree

import psutil
import pytest

from mcpwire._bench import trials, ways
from tests.bench.support import SERVER, bench, odd, rows, transports
from tests.cli.support import invoke, is_gone, refusal, started, wait_until
from tests.support import PATIENCE, ROOT, need

NETWORK = ["websocket", "http", "http-session", "sse"]
REFERENCE = ROOT / ".tools/npm/node_modules/@modelcontextprotocol/server-everything/dist/index.js"


def test_a_uri_is_read_and_its_query_is_not_saved(url):
    results = rows(url, "page://1?key=secret")
    assert transports(results) == ["http", "http-session"]
    assert all(row.workload == "page://1" and row.median("operations") for row in results)


def test_a_mix_keeps_its_weights_and_has_a_row_for_each_request(url):
    mix = ["6 notes://1", "2 add a=1 b=2", "1 add a=3 'b=4'", "1 tools/list"]
    flags = [word for each in mix for word in ("--mix", each)]
    whole, *parts = rows(url, *flags, "--transport", "http")
    names = ["mix: notes://1", "mix: add", "mix: add #2", "mix: tools/list"]
    assert [row.workload for row in (whole, *parts)] == ["mix", *names]
    for part, weight in zip(parts, (6, 2, 1, 1), strict=True):
        assert part.attempts == pytest.approx(whole.attempts * weight / 10, abs=2)
        assert part.median("p50_ms")
    assert sum(sum(part.values("operations")) for part in parts) == sum(whole.values("operations"))


@pytest.mark.parametrize(
    ("topic", "count", "expected"),
    [
        (["--watch", "notes://1"], 3, NETWORK),
        (["--watch", "notes://1"], 1, ["stdio", *NETWORK]),
        (["--event", "note.edited id=1"], 3, ["websocket-stateless", "http"]),
        (["--event", "note.edited"], 1, ["stdio-stateless", "websocket-stateless", "http"]),
    ],
)
def test_every_subscriber_hears_every_call(topic, count, expected):
    results = rows(SERVER, "edit", "id=1", *topic, "--subscribers", count)
    assert transports(results) == expected
    for row in results:
        assert row.workload.endswith(f"x{count}") and not row.failures and row.median("cpu_us")
        assert all(done and done % count == 0 for done in row.values("operations"))


def test_the_subscribers_of_a_turn_leave_no_session_behind(url):
    rows(url, "edit", "id=1", "--watch", "notes://1", "--subscribers", 5)
    wait_until(lambda: invoke("call", url, "sessions").stdout.strip() == "0")


@pytest.mark.parametrize("topic", [["--watch", "notes://2"], ["--event", "note.edited id=2"]])
def test_a_call_that_announces_something_else_is_reported(url, topic, monkeypatch):
    monkeypatch.setattr(trials, "NOTICE_SECONDS", 0.05)
    assert "Does the tool announce" in refusal(bench(url, "edit", "id=1", *topic))


def test_a_second_notice_for_one_call_is_an_error(url):
    [row] = rows(url, "edit", "id=1", "events=2", "--event", "note.edited", status=1)
    assert ["one too many" in reason for reason in row.failures] == [True]


def test_a_failed_call_fails_its_round_and_the_rounds_go_on(url):
    watch = ["--watch", "notes://1", "--subscribers", 2, "--max-errors", 60]
    for row in rows(url, "edit", "id=1", "fail_every=3", *watch):
        assert list(row.failures) == ["The tool failed: Locked."] and len(row.samples) == 2


@pytest.mark.parametrize(
    ("oddity", "spoken", "unspoken"),
    [
        ("old", "stdio", "stdio-stateless"),
        ("silent", "stdio", "stdio-stateless"),
        ("newer", "stdio", "stdio-stateless"),
        ("stateless", "stdio-stateless", "stdio"),
    ],
)
def test_a_revision_that_the_server_lacks_has_no_row(oddity, spoken, unspoken, monkeypatch):
    if oddity == "silent":
        monkeypatch.setattr(ways, "PROBE_SECONDS", 0.01)
    done = bench(odd(oddity), "odd://1")
    assert done.exit_code == 0, done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines() if "odd://" in line] == [spoken]
    assert done.stderr.startswith(f"No row for {unspoken}: ")


def test_a_slow_start_is_not_taken_for_an_old_server(monkeypatch):
    monkeypatch.setattr(ways, "PROBE_SECONDS", 0)
    assert transports(rows(odd("stateless"), "odd://1")) == ["stdio-stateless"]


def test_the_reference_server_has_no_stateless_row():
    command = shlex.join([need("node"), str(REFERENCE), "stdio"])
    assert transports(rows(command, "echo", "message=hi")) == ["stdio"]


def test_stdio_among_other_transports_needs_a_lone_subscriber():
    both = ["--transport", "stdio", "--transport", "http"]
    done = bench(SERVER, "edit", "id=1", "--watch", "notes://1", *both)
    assert done.exit_code == 2 and "--subscribers 1" in done.stderr


def test_a_file_gets_the_token_of_a_header(tmp_path):
    (guarded := tmp_path / "guarded.py").write_text(
        "from mcpwire import Server\nfrom mcpwire.auth import StaticToken\n"
        "server = Server('guarded', token_verifier=StaticToken('sesame'))"
    )
    done = bench(guarded, "-H", "Authorization: Bearer sesame", "--json")
    assert done.exit_code == 0 and "sesame" not in done.stdout
    done = bench(guarded)
    assert done.exit_code == 1 and "401" in done.stderr and "--header" in done.stderr
    assert "No row" not in done.stderr
    assert "on sse: The URL does not answer with an event stream (HTTP 401)" in done.stderr


def test_only_this_command_sends_a_header_to_a_file_and_none_to_a_command():
    assert "--header is for a URL, and" in refusal(invoke("list", SERVER, "-H", "A: b"))
    assert "is for a URL or a Python file, and" in refusal(bench(odd("stateless"), "-H", "A: b"))
    assert "one line of ASCII" in refusal(bench(SERVER, "-H", "A: b\r\nC: d"))


def test_a_file_gets_the_token_that_it_will_demand(monkeypatch):
    monkeypatch.setenv("MCPWIRE_TOKEN", "sesame")
    assert transports(rows(SERVER, "--transport", "sse")) == ["sse"]


def test_the_chart_has_each_transport_and_keeps_text_as_text(url, tmp_path):
    pytest.importorskip("matplotlib")
    uri = "page://$a^$<b>&"
    for name in ("chart.svg", "chart.png"):
        assert bench(url, uri, "--chart", tmp_path / name).exit_code == 0
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {f"{uri}, by transport", "http", "http-session"} <= texts
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_chart_without_its_library_is_refused_before_measuring(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "chart extra" in refusal(bench(SERVER, "--chart", tmp_path / "chart.svg"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--mix add", "a weight from 1"),
        ("--mix '0 add'", "a weight from 1"),
        ("--mix '1 add \"a'", "cannot split"),
        ("add --mix '1 add'", "every request goes in one"),
        ("notes://1 a=1", "takes no arguments"),
        ("--watch notes://1", "need one TOOL"),
        ("edit --watch notes", "takes a URI"),
        ("edit --watch notes://1 --event note.edited", "not both"),
        ("edit --watch notes://1 --rate 5", "no --rate"),
        ("edit id=1 --event typo", "There are: note.edited"),
        ("edit --event ''", "name of an event type"),
        ("edit --watch notes://1 --subscribers 2 --transport stdio", "stdio has one client"),
        ("--subscribers 2", "needs --watch or --event"),
        ("--transport sse", "only on http, http-session"),
        ("--threshold 5", "needs --compare"),
        ("--max-errors nan", "not a percentage"),
        ("--chart chart.txt", ".svg or .png"),
        ("--chart nowhere/chart.svg", "no folder nowhere"),
        ("-H nonsense", "NAME: VALUE"),
    ],
)
def test_bad_input_names_its_cause(url, arguments, reason):
    done = bench(url, *shlex.split(arguments))
    assert done.exit_code and not done.stdout and reason in done.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs SIGTERM")
def test_a_terminated_run_leaves_no_server_behind():
    with started("bench", SERVER, "--rate", 1, "--seconds", 20) as process:
        children = psutil.Process(process.pid).children
        wait_until(lambda: len(children()) == 2)
        servers = [child.pid for child in children()]
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 1
    wait_until(lambda: all(map(is_gone, servers)))
