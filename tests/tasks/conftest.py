import pytest

from tests.deployment.conftest import cluster  # noqa: F401
from tests.events.conftest import storage  # noqa: F401
from tests.tasks.support import Farm


@pytest.fixture
def farm(cluster, tmp_path):  # noqa: F811
    return Farm(cluster, tmp_path)
