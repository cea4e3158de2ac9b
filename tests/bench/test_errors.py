"""`mcpwire bench` counts failures, says what they were, and fails for them."""

import json

import pytest

from mcpwire._bench import load
from mcpwire._bench.results import MAX_REASONS
from tests.bench.support import SERVER, bench, odd, rows
from tests.cli.support import refusal


@pytest.mark.parametrize("tool", ["flaky", "limited"])
def test_each_transport_counts_failures_and_times_only_successes(tool):
    for row in rows(SERVER, tool, status=1):
        [(reason, failed)] = row.failures.items()
        assert "Try " in reason and not row.error
        assert failed == row.attempts // 4
        assert 0 < sum(row.values("operations")) <= row.attempts - failed


@pytest.mark.parametrize(
    ("allowed", "status", "start"), [("0", 1, "Error"), ("10", 1, "Error"), ("40%", 0, "Warning")]
)
def test_a_row_fails_above_the_allowed_error_rate(url, allowed, status, start):
    done = bench(url, "flaky", "--max-errors", allowed)
    assert done.exit_code == status and "errors" in done.stdout
    assert done.stderr.startswith(f"{start}: flaky on http: 2")
    assert "x The tool failed: Try later." in done.stderr


def test_failures_are_counted_at_a_fixed_rate(url):
    assert all(
        row.failures for row in rows(url, "flaky", "--rate", 400, "--seconds", 0.2, status=1)
    )


def test_a_mix_names_the_request_that_failed(url):
    done = bench(url, "--mix", "3 notes://1", "--mix", "1 notes://x", "--transport", "http")
    assert done.exit_code == 1
    [line] = done.stderr.splitlines()
    assert line.startswith("Error: mix: notes://x on http: ")


def test_reasons_are_bounded_and_cannot_drive_the_terminal(url):
    call = ["flaky", "message=\x1b[2J[red]CALL", "--transport", "http", "--repeats", 5]
    done = bench(url, *call, "--json")
    assert len(json.loads(done.stdout)["results"][0]["failures"]) == MAX_REASONS + 1
    assert "\\x1b[2J[red]" in done.stderr and "\x1b" not in done.stderr + done.stdout


def test_a_server_that_dies_fails_whatever_is_allowed():
    done = bench(SERVER, "crash", "--transport", "stdio", "--max-errors", 100)
    assert refusal(done) == "Error: The server's process ended. Out of luck."


def test_a_reply_that_never_comes_is_one_failure(monkeypatch):
    monkeypatch.setattr(load, "REPLY_SECONDS", 3)
    [row] = rows(odd("forgetful"), "odd://1", status=1)
    assert row.failures == {"No reply in 3 s.": 1} and len(row.samples) == 2


@pytest.mark.parametrize("transport", ["stdio", "websocket", "http", "http-session", "sse"])
def test_a_request_that_is_given_up_is_cancelled(monkeypatch, transport):
    monkeypatch.setattr(load, "REPLY_SECONDS", 2)
    options = ["--transport", transport, "--in-flight", 1, "--seconds", 0.3]
    [row] = rows(SERVER, "hang_once", *options, status=1)
    assert "No reply in 2 s." in row.failures and row.samples[-1]["operations"]


def test_a_stream_that_ends_before_its_reply_fails_at_once(url):
    done = bench(url, "poll", "--transport", "http-session")
    assert refusal(done) == "Error: The response ended before the reply."
