"""The parent process under `--workers` or `--reload`: it holds the port and keeps workers on it.

The parent never imports the user's code. A worker loads it and sends its limits, is given the
listening socket, and says when it has started. One is then asked to print the URLs.
At SIGHUP, each worker is replaced by one that has started first.
"""

import contextlib
import ctypes
import dataclasses
import functools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import click

from mcpwire._cli.hosting import Hosting
from mcpwire._cli.loading import Source
from mcpwire._runtime.process import exit_after
from mcpwire._session.settings import Limits
from mcpwire.transports._asgi import serve

_SPAWN = multiprocessing.get_context("spawn")
_TICK_MS = 50
# Seconds past a worker's own grace period, for its lifespan to end, before it is killed.
_EXIT_SECONDS = 5
_RELOAD_EXIT_SECONDS = 2
_LONGEST_PAUSE = 30
# The exit status of a worker whose flags do not suit the server, which no reload would mend.
BAD_FLAGS = 78
# Under --reload, the seconds that running calls get. The new code matters more than they do.
_RELOAD_GRACE = 0.3
# Seconds from the parent's death to ours, if the orderly way out is slow.
_ORPHAN_SECONDS = 2
_SIGHUP = getattr(signal, "SIGHUP", 0)


class Worker:
    def __init__(
        self, source: Source, hosting: Hosting, reload: bool, leavers: "serve.Leavers", nohup: bool
    ) -> None:
        self.channel, theirs = _SPAWN.Pipe()
        work = functools.partial(_work, source, hosting, reload, theirs, leavers)
        self.process = _SPAWN.Process(target=_main, args=(work, nohup))
        self.started = False
        # Whether it runs the code from before a SIGHUP.
        self.outdated = False
        self.process.start()
        theirs.close()

    def attend(self, listener_for: Callable[[Limits], socket.socket]) -> None:
        """Answer whatever it has said. If it has died, its exit status tells."""
        with contextlib.suppress(EOFError, OSError):
            while not self.started and self.channel.poll():
                if isinstance(message := self.channel.recv(), Limits):
                    self.channel.send(listener_for(message))
                else:
                    self.started = True

    def announce(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.send("announce")

    def ask_to_stop(self) -> None:
        if self.started and sys.platform == "win32":
            # There, terminate() leaves no time to finish calls.
            self.channel.close()
        else:
            self.process.terminate()

    def reap(self, deadline: float) -> None:
        self.process.join(max(0, deadline - time.monotonic()))
        self.process.kill()
        self.process.join()
        self.channel.close()


def _main(work: Callable[[], None], nohup: bool) -> None:
    # The parent's own handler keeps this from being inherited.
    if nohup:
        signal.signal(_SIGHUP, signal.SIG_IGN)
    exit_after(_wait_for_parent, _ORPHAN_SECONDS)
    try:
        work()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (KeyboardInterrupt, EOFError):
        pass


def _work(
    source: Source, hosting: Hosting, reload: bool, channel: Connection, leavers: "serve.Leavers"
) -> None:
    # Cached bytecode would hide an edit of the same length within the same second.
    sys.dont_write_bytecode |= reload
    runtimes = source.load()
    settings = runtimes.settings
    try:
        hosting.apply(settings)
    except click.ClickException as error:
        error.show()
        sys.exit(BAD_FLAGS)
    if reload:
        settings.limits = dataclasses.replace(
            settings.limits, shutdown_grace=_RELOAD_GRACE, shutdown_delay=None
        )
    channel.send(settings.limits)
    listener: socket.socket = channel.recv()

    def obey() -> None:
        with contextlib.suppress(EOFError, OSError):
            channel.send("started")
            while channel.recv():
                serve.announce(runtimes, listener, hosting.path)
        signal.raise_signal(signal.SIGTERM)

    with listener:
        started = threading.Thread(target=obey, daemon=True).start
        serve.run(runtimes, listener, hosting.path, started, leavers)


def _wait_for_parent() -> int | None:
    if (parent := multiprocessing.parent_process()) is None:
        return None
    parent.join()
    return 1


class Supervisor:
    def __init__(self, source: Source, hosting: Hosting, reload: bool) -> None:
        self._source = source
        self._hosting = hosting
        self._reload = reload
        self._workers: list[Worker] = []
        self._listener: socket.socket | None = None
        # Those that were replaced and still finish their calls, and when each is to be killed.
        self._replaced: dict[Worker, float] = {}
        self._leavers: serve.Leavers = _SPAWN.RawValue(ctypes.c_int)
        self._nohup = bool(_SIGHUP) and signal.getsignal(_SIGHUP) is signal.SIG_IGN
        self._stop_seconds = 0.0
        self._announced = False
        self._stopping = False
        # No worker is launched before this time.
        self._resume_at = 0.0
        self._pause = 0.0

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        if _SIGHUP and not self._reload:
            signal.signal(_SIGHUP, self._on_hangup)
        try:
            for changed in self._watch() if self._reload else _ticks():
                if self._stopping:
                    break
                if changed:
                    _say(f"{os.path.relpath(min(changed))} changed; restarting")
                    self._stop_workers()
                    self._resume_at = 0
                self._tend()
        finally:
            self._leavers.value = sum(worker.started for worker in self._workers)
            if self._listener is not None:
                self._listener.close()
            self._stop_workers()

    def _on_signal(self, *_: object) -> None:
        self._stopping = True

    def _on_hangup(self, *_: object) -> None:
        self._resume_at = 0
        for worker in self._workers:
            worker.outdated = True

    def _watch(self) -> Iterator[set[str]]:
        import watchfiles

        root = self._source.root
        for changes in watchfiles.watch(
            Path.cwd() if root.is_relative_to(Path.cwd()) else root,
            watch_filter=watchfiles.PythonFilter(),
            debounce=400,
            rust_timeout=_TICK_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            yield {path for _, path in changes}

    def _tend(self) -> None:
        for worker in list(self._workers):
            worker.attend(self._listener_for)
            if worker.process.exitcode is not None and not self._stopping:
                self._workers.remove(worker)
                worker.reap(0)
                self._ended(worker)
        self._retire_outdated()
        started = sum(worker.started for worker in self._workers)
        if started == self._hosting.workers:
            self._pause = 0
            if not self._announced:
                self._announced = True
                self._workers[0].announce()
        # One goes first, so that code which cannot start says so once.
        wanted = self._hosting.workers + bool(self._outdated) if started else 1
        while len(self._workers) < wanted and time.monotonic() >= self._resume_at:
            self._workers.append(
                Worker(self._source, self._hosting, self._reload, self._leavers, self._nohup)
            )

    @property
    def _outdated(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.outdated]

    def _retire_outdated(self) -> None:
        for worker in self._outdated:
            # It may be stuck in its start, and would then hold up every later deploy.
            if not worker.started:
                self._retire(worker)
        has_spare = sum(worker.started for worker in self._workers) > self._hosting.workers
        if has_spare:
            self._retire((self._outdated or self._workers)[0])
            if not self._outdated:
                _say("Every worker has been replaced")
        for worker, deadline in list(self._replaced.items()):
            if worker.process.exitcode is not None or time.monotonic() > deadline:
                del self._replaced[worker]
                worker.reap(0)

    def _retire(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self._replaced[worker] = time.monotonic() + self._stop_seconds
        worker.ask_to_stop()

    def _ended(self, worker: Worker) -> None:
        status = worker.process.exitcode
        if worker.outdated and status == -_SIGHUP:
            # It went to the whole job, so it is no deploy: the terminal has closed.
            raise SystemExit(0)
        if worker.started:
            _say(f"Worker {worker.process.pid} ended with status {status}; starting another")
        elif not self._announced and (status == BAD_FLAGS or not self._reload):
            raise SystemExit(1)
        elif self._outdated:
            _say("A new worker did not start; the old ones go on")
            for each in self._workers:
                each.outdated = False
        elif self._reload:
            _say("The server did not start; waiting for a change")
            self._resume_at = float("inf")
        else:
            self._pause = min(self._pause * 2 or 0.5, _LONGEST_PAUSE)
            self._resume_at = time.monotonic() + self._pause
            _say(f"A worker did not start; trying again in {self._pause:g} s")

    def _listener_for(self, limits: Limits) -> socket.socket:
        # One grace period for the calls that run at the signal, and one for those that follow.
        seconds = (limits.shutdown_delay or 0) + 2 * limits.shutdown_grace + _EXIT_SECONDS
        self._stop_seconds = max(self._stop_seconds, seconds)
        if self._listener is None:
            self._listener = self._hosting.listen(limits)
        return self._listener

    def _stop_workers(self) -> None:
        seconds = _RELOAD_EXIT_SECONDS if self._reload else self._stop_seconds
        deadline = time.monotonic() + seconds
        for worker in self._workers:
            worker.ask_to_stop()
        self._workers += self._replaced
        while self._workers:
            self._workers.pop().reap(deadline)


def _ticks() -> Iterator[set[str]]:
    while True:
        yield set()
        time.sleep(_TICK_MS / 1000)


def _say(text: str) -> None:
    click.echo(text, err=True)
