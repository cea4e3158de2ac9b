"""`mcpwire bench` on HTTP servers and proxies that do what mcpwire's own does not."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.bench.support import bench, rows
from tests.cli.support import refusal

RESULT = {"supportedVersions": ["2026-07-28"], "tools": [], "contents": [], "content": []}
READ = ("odd://1", "--in-flight", 3)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # The generator leaves with a reset.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": RESULT})
        self.server.answer(self, message, reply)

    def respond(self, status, body, headers=None):
        """Without a length, the body ends with the connection."""
        headers = {"Content-Length": len(body)} if headers is None else headers
        self.close_connection = headers.get("Content-Length") != len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


@contextlib.contextmanager
def peer(answer):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp"
        finally:
            server.shutdown()


def test_a_proxys_page_and_a_dropped_connection_each_fail_one_request():
    reads = itertools.count(1)

    def answer(http, message, reply):
        fault = next(reads) % 6 if message["method"] == "resources/read" else None
        if fault == 0:
            http.close_connection = True
        else:
            http.respond(*((502, "<h1>Bad Gateway</h1>") if fault == 3 else (200, reply)))

    with peer(answer) as url:
        [row] = rows(url, *READ, "--transport", "http", status=1)
    assert set(row.failures) == {
        "HTTP 502: <h1>Bad Gateway</h1>",
        "The server closed a connection in mid-request.",
    }
    assert sum(row.failures.values()) == row.attempts // 3 and not row.error


@pytest.mark.parametrize(
    ("form", "headers"),
    [
        ("{}", {"Content-Type": "application/json"}),
        ("data: {}\n\n", {"Content-Type": "Text/Event-Stream"}),
        ("data: {}\n\n", {"Content-Type": "text/event-stream", "Content-Length": 9999}),
    ],
    ids=["JSON with no length", "a stream with no length", "a stream cut after its reply"],
)
def test_a_reply_counts_though_its_connection_closes(form, headers):
    with peer(lambda http, _, reply: http.respond(200, form.format(reply), headers)) as url:
        [row] = rows(url, *READ, "--transport", "http")
    assert not row.failures and all(row.values("operations"))


def test_a_session_that_ends_fails_whatever_is_allowed():
    reads = itertools.count(1)

    def answer(http, message, reply):
        if "id" not in message:
            http.respond(202, "")
        elif message["method"] == "resources/read" and next(reads) > 6:
            http.respond(404, "")
        else:
            http.respond(200, reply, {"Content-Length": len(reply), "Mcp-Session-Id": "only"})

    with peer(answer) as url:
        done = bench(url, *READ, "--transport", "http-session", "--max-errors", 100)
    assert refusal(done) == "Error: The server has ended the session (HTTP 404)."


def test_a_subscription_that_ends_fails_whatever_is_allowed(monkeypatch):
    monkeypatch.setattr("mcpwire._bench.trials.NOTICE_SECONDS", 0.05)

    def answer(http, message, reply):
        if message["method"] != "subscriptions/listen":
            return http.respond(200, reply)
        params = {"_meta": {"io.modelcontextprotocol/subscriptionId": message["id"]}}
        agreed = {"method": "notifications/subscriptions/acknowledged", "params": params}
        events = f"data: {json.dumps(agreed)}\n\ndata: {reply}\n\n"
        return http.respond(200, events, {"Content-Type": "text/event-stream"})

    with peer(answer) as url:
        watch = ["odd://1", "--watch", "odd://1", "--subscribers", 1, "--max-errors", 100]
        assert "A subscription ended" in refusal(bench(url, *watch, "--transport", "http"))


def test_a_redirect_is_named_without_its_query():
    moved = {"Location": "/elsewhere?key=secret", "Content-Length": 0}
    with peer(lambda http, *_: http.respond(307, "", moved)) as url:
        assert refusal(bench(url, *READ)) == "Error: HTTP 307, a redirect to /elsewhere"
