from tests.deployment.conftest import cluster  # noqa: F401
from tests.events.conftest import certificates, https, receiver, storage  # noqa: F401
