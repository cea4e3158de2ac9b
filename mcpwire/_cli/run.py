"""`mcpwire run`."""

import click

from mcpwire._cli import options
from mcpwire._cli.loading import Source
from mcpwire.transports import _stdio
from mcpwire.transports._stdio.pipes import claim


@click.command()
@click.argument("source", metavar="FILE.py[:NAME]|MODULE:NAME")
@options.tool_filters
def run(source: str, allowed_tools: options.Names, disallowed_tools: options.Names) -> None:
    """Serve on stdio, for a host that launches the server.

    NAME is the variable that holds the server, if there are several. Whatever the code prints
    goes to stderr.
    """
    # Before the import, which may print.
    claim()
    runtimes = Source.parse(source).load()
    runtimes.settings.narrow_tools(allowed_tools, disallowed_tools)
    _stdio.run(runtimes)
