import pytest

from tests.bench.support import SERVER
from tests.support import MCPWIRE, launched


@pytest.fixture(scope="session")
def url():
    with launched(*MCPWIRE, "serve", SERVER, "--port", "{port}") as server:
        yield f"http://{server.address}/mcp"
