import itertools

import pytest

from tests.behaviour.links import DIRECT, TRANSPORTS, connected
from tests.behaviour.wire import REVISIONS


@pytest.fixture(
    scope="package", params=[*itertools.product(TRANSPORTS + DIRECT, REVISIONS)], ids="-".join
)
async def link(request):
    async with connected(*request.param) as link:
        yield link


@pytest.fixture
async def wire(link):
    """Tests share a connection. Each must take all that the server sends, and leave it working."""
    link.inbox.clear()
    link.problems.clear()
    yield link
    await link.assert_served()
    assert link.inbox == []
