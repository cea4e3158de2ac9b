import shlex
import sys
from pathlib import Path

from mcpwire._bench.results import Report
from tests.cli.support import invoke

SERVER = Path(__file__).with_name("server.py")
SAMPLES = Path(__file__).with_name("samples")


def bench(target, *arguments):
    return invoke("bench", "--seconds", 0.02, "--repeats", 2, target, *arguments)


def rows(target, *arguments, status=0):
    done = bench(target, *arguments, "--json")
    assert done.exit_code == status, done.stderr
    return Report.loads(done.stdout).results


def transports(results):
    return [row.transport for row in results]


def odd(oddity):
    return shlex.join([sys.executable, str(Path(__file__).with_name("odd_server.py")), oddity])
