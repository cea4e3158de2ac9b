from tests.events.conftest import certificates, cluster, https, receiver, storage  # noqa: F401
