import contextlib
import subprocess
import time
from pathlib import Path

import psutil
from click.testing import CliRunner

from mcpwire._cli.main import cli
from tests.support import MCPWIRE, PATIENCE, environment

SERVER = str(Path(__file__).with_name("server.py"))
# click 8.1 mixes stderr into stdout unless it is told not to.
_APART = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}


def invoke(*arguments):
    """In this process, which is quick, for commands that load none of the user's code."""
    return CliRunner(**_APART).invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def mcpwire(*arguments, cwd=None, input="", **variables):
    return subprocess.run(
        [*MCPWIRE, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
    )


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*MCPWIRE, *map(str, arguments)]
    with subprocess.Popen(command, env=environment(), text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def refusal(result):
    """The one line that a failed command printed."""
    assert (result.exit_code if hasattr(result, "exit_code") else result.returncode) == 1
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def pid_in(marker):
    return int(wait_until(lambda: marker.exists() and marker.read_text()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
