import gc
import os
import signal
import sys

import pytest


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, which --no-skips forbids: {report.longrepr}"
    return report


def pytest_configure(config):
    # The developer's own settings must not reach the servers under test.
    for name in [name for name in os.environ if name.startswith("MCPWIRE_")]:
        del os.environ[name]
    os.environ["MCPWIRE_SIGN_INS"] = os.devnull
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Hundreds of processes are launched, and each would compile mcpwire anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Each would also search every installed package for a pydantic plugin, and find none.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    os.environ.setdefault("NODE_COMPILE_CACHE", str(config.rootpath / ".node_cache"))


def pytest_collection_modifyitems(items):
    # A test that needs a time limit of its own would run on alone if it started last.
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    # The garbage collector would rescan every test and module, and stall servers in this process.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
