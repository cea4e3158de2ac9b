"""A real Redis that can be stopped, worker processes that share it, and nginx."""

import contextlib
import re
import signal
import socket
import sys
import tempfile
from pathlib import Path

import redis

from tests.support import PATIENCE, ROOT, free_port, launched, need


class Cluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.db = self.enter_context(redis.Redis(port=self.port, decode_responses=True))
        self._folder = self.enter_context(tempfile.TemporaryDirectory())

    def start_redis(self):
        command = [need("redis-server"), "--bind", "127.0.0.1", "--port", "{port}", "--save", ""]
        self.redis = self.enter_context(launched(*command, port=self.port, cwd=self._folder))

    def kill_redis(self):
        kill(self.redis)

    @contextlib.contextmanager
    def outage(self, kind):
        """A frozen Redis keeps its connections and its data; a killed one keeps neither."""
        if kind == "frozen":
            self.redis.process.send_signal(signal.SIGSTOP)
        else:
            self.kill_redis()
        try:
            yield
        finally:
            if kind == "frozen":
                self.redis.process.send_signal(signal.SIGCONT)
            else:
                self.start_redis()

    def worker(self, **variables):
        command = [sys.executable, "-m", "tests.deployment.app", "{port}"]
        worker = self.enter_context(launched(*command, **{"MCPWIRE_REDIS": self.url, **variables}))
        self.callback(kill, worker)
        # It listens a moment before it has reached Redis.
        with socket.create_connection(("127.0.0.1", worker.port), PATIENCE) as probe:
            probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert probe.recv(1), worker.output
        return worker

    def nginx(self, first, second):
        """With the configuration on the deployment page, and only its addresses changed."""
        page, port = (ROOT / "docs/deployment.md").read_text(), free_port()
        site = re.search(r"```nginx\n(.*?)```", page, re.DOTALL)[1]
        site = site.replace("127.0.0.1:8001", first.address)
        site = site.replace("127.0.0.1:8002", second.address)
        site = site.replace("listen 8080", f"listen 127.0.0.1:{port}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        Path(self._folder, "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}"
            f"http {{access_log off; {paths}{site}}}"
        )
        command = [need("nginx"), "-p", self._folder, "-c", "nginx.conf", "-e", "stderr"]
        return self.enter_context(launched(*command, port=port))


def kill(launch):
    launch.process.kill()
    launch.process.wait()
