import pytest

from tests.deployment.cluster import Cluster
from tests.events.conftest import certificates, cluster, https, receiver, storage  # noqa: F401
from tests.hosting.support import worker


@pytest.fixture(scope="module")
async def pair():
    """Redis and the workers `a` and `b`, for tests that leave them running."""
    with Cluster() as both:
        both.start_redis()
        both.a, both.b = await worker(both), await worker(both)
        yield both
        assert "Traceback" not in both.a.output + both.b.output
