import sys

from mcpwire import Client
from tests.support import MCPWIRE, ROOT, environment

EXAMPLES = ROOT / "examples"


def by_cli(name, variables=None, **options):
    command = [*MCPWIRE, "run", EXAMPLES / name]
    return Client(command, env=environment(**variables or {}), **options)


def by_python(name, *arguments, **options):
    return Client([sys.executable, EXAMPLES / name, *arguments], env=environment(), **options)


async def text(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.content[0].text


async def data(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def failure(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result.content
    return result.content[0].text
