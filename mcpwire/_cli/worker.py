"""One serving process under `--workers` or `--reload`, and the parent's handle on it.

The parent never imports the user's code. A worker loads it and sends its limits, is given the
listening socket, and says when it has started. One is then asked to print the URLs.
"""

import contextlib
import dataclasses
import multiprocessing
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import click

from mcpwire._cli.hosting import Hosting
from mcpwire._cli.loading import Source
from mcpwire._runtime.process import exit_after
from mcpwire._session.settings import Limits
from mcpwire.transports._asgi import serve

# The exit status of a worker whose flags do not suit the server, which no reload would mend.
BAD_FLAGS = 78
# Under --reload, the seconds that running calls get. The new code matters more than they do.
_RELOAD_GRACE = 0.3
# Seconds from the parent's death to ours, if the orderly way out is slow.
_ORPHAN_SECONDS = 2


class Worker:
    def __init__(self, source: Source, hosting: Hosting, reload: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.channel, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(source, hosting, reload, theirs))
        self.started = False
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


def _main(source: Source, hosting: Hosting, reload: bool, channel: Connection) -> None:
    exit_after(_wait_for_parent, _ORPHAN_SECONDS)
    try:
        _work(source, hosting, reload, channel)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (KeyboardInterrupt, EOFError):
        pass


def _work(source: Source, hosting: Hosting, reload: bool, channel: Connection) -> None:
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
        settings.limits = dataclasses.replace(settings.limits, shutdown_grace=_RELOAD_GRACE)
    channel.send(settings.limits)
    listener: socket.socket = channel.recv()

    def obey() -> None:
        with contextlib.suppress(EOFError, OSError):
            channel.send("started")
            while channel.recv():
                serve.announce(runtimes, listener, hosting.path)
        signal.raise_signal(signal.SIGTERM)

    with listener:
        serve.run(
            runtimes, listener, hosting.path, threading.Thread(target=obey, daemon=True).start
        )


def _wait_for_parent() -> int | None:
    if (parent := multiprocessing.parent_process()) is None:
        return None
    parent.join()
    return 1
