import pytest

from tests.deployment.cluster import Cluster


@pytest.fixture
def cluster():
    """For a test that breaks things."""
    with Cluster() as cluster:
        cluster.start_redis()
        yield cluster


@pytest.fixture(scope="module")
def shared():
    """Redis and the workers `a` and `b`, for tests that leave them as they were."""
    with Cluster() as cluster:
        cluster.start_redis()
        cluster.a, cluster.b = cluster.worker(), cluster.worker()
        yield cluster
        assert "Traceback" not in cluster.a.output + cluster.b.output
