"""A real Redis that can be stopped, and worker processes that share it."""

import contextlib
import signal
import socket
import sys
import tempfile

import redis

from tests.support import PATIENCE, free_port, launched, need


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


def kill(launch):
    launch.process.kill()
    launch.process.wait()
