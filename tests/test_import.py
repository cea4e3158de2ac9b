"""Importing mcpwire leaves the program around it as it was."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("collecting", [True, False])
def test_the_garbage_collector_stays_as_the_program_set_it(collecting):
    program = (
        f"import gc; gc.{'enable' if collecting else 'disable'}()\n"
        "from mcpwire import Client, Server\n"
        "print(gc.isenabled())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert printed == f"{collecting}\n"


def test_the_collector_is_not_paused_where_another_thread_would_notice():
    program = (
        "import gc, sys, threading, mcpwire\n"
        "seen = set()\n"
        "sys.addaudithook(lambda event, _: event == 'import' and seen.add(gc.isenabled()))\n"
        "threading.Thread(target=lambda: mcpwire.Server and print(seen)).start()"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert printed == "{True}\n"
