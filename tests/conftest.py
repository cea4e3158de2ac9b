import os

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


def pytest_configure():
    # The developer's own settings must not reach the servers under test.
    for name in [name for name in os.environ if name.startswith("MCPWIRE_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
