"""`mcpwire bench` counts failures, says what they were, and fails for them."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
    monkeypatch.setattr(load, "REPLY_SECONDS", 1)
    [row] = rows(odd("forgetful"), "odd://1", status=1)
    assert row.failures == {"No reply in 1 s.": 1} and len(row.samples) == 2


class Gateway(BaseHTTPRequestHandler):
    """A stateless server behind a proxy that loses every third read, in one of two ways."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    reads = itertools.count(1)

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = next(self.reads) % 6 if message["method"] == "resources/read" else None
        result = {"supportedVersions": ["2026-07-28"], "tools": [], "contents": []}
        if fault == 0:
            self.close_connection = True
            return
        reply = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        status, body = (502, "<h1>Bad Gateway</h1>") if fault == 3 else (200, reply)
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body.encode())


def test_a_proxys_page_and_a_dropped_connection_each_fail_one_request():
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{gateway.server_port}/mcp"
            [row] = rows(url, "odd://1", "--transport", "http", "--in-flight", 3, status=1)
        finally:
            gateway.shutdown()
    assert set(row.failures) == {
        "HTTP 502: <h1>Bad Gateway</h1>",
        "The server closed a connection in mid-request.",
    }
    assert sum(row.failures.values()) == row.attempts // 3 and not row.error
