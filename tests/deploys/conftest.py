import pytest

from tests.deployment.conftest import cluster  # noqa: F401
from tests.deploys.site import Site


@pytest.fixture
def site(cluster, tmp_path):  # noqa: F811
    return Site(cluster, tmp_path)
