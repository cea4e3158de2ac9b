import pytest

from tests.cli.support import SERVER
from tests.support import MCPWIRE, launched


@pytest.fixture(scope="package")
def url():
    with launched(*MCPWIRE, "serve", SERVER, "--port", "{port}") as server:
        yield f"http://{server.address}/mcp"


@pytest.fixture(scope="package")
def guarded_url():
    with launched(*MCPWIRE, "serve", SERVER, "--port", "{port}", MCPWIRE_TOKEN="s3cret") as server:
        yield f"http://{server.address}/mcp"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
