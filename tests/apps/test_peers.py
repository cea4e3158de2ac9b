"""The official SDK's and FastMCP's own objects, and the official client."""

from typing import Annotated

import fastmcp
import mcp
import pytest
from fastmcp import dependencies
from mcp.server import mcpserver

from tests.apps.test_serverless import balanced
from tests.features.common import server_with

pytestmark = pytest.mark.anyio


def as_default(marker):
    def tool(value: str = marker): ...

    return tool


def as_hint(hint):
    def tool(value: hint): ...

    return tool


@pytest.mark.parametrize(
    ("tool", "instead"),
    [
        (as_default(dependencies.Depends(str)), "Depends"),
        (as_default(dependencies.CurrentHeaders()), "Depends"),
        (as_default(dependencies.TokenClaim("sub")), "Depends"),
        (as_default(dependencies.CurrentContext()), "Context"),
        (as_hint(Annotated[str, dependencies.Depends(str)]), "Depends"),
        (as_hint(Annotated[str, mcpserver.Resolve(str)]), "Depends"),
        (as_hint(fastmcp.Context | None), "Context"),
        (as_hint(mcpserver.Context), "Context"),
        (as_hint(mcpserver.Context[dict]), "Context"),
    ],
)
def test_a_peers_marker_is_refused_by_name(tool, instead):
    with pytest.raises(TypeError, match=f"the parameter value uses .* use mcpwire.{instead}"):
        server_with(tool)


async def test_the_official_client_needs_no_session():
    async with balanced() as address, mcp.Client(f"http://{address}/mcp", mode="legacy") as client:
        for _ in range(3):
            result = await client.call_tool("work", {})
            assert result.structured_content == {"version": "2025-11-25"}
