import logging

import pytest

from tests.behaviour import server as subject
from tests.behaviour.links import http_client
from tests.support import serving


@pytest.fixture(scope="module")
async def address():
    async with serving(subject.build(allowed_origins=["https://app.example"]).asgi()) as address:
        yield address


@pytest.fixture
async def http(address):
    async with http_client(address) as client:
        yield client


@pytest.fixture
def quiet(caplog):
    """Fails the test if it logged a warning or worse."""
    yield
    assert [
        r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING
    ] == []
