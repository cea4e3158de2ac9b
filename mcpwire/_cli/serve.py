"""`mcpwire serve`."""

from typing import Any

import click

from mcpwire._cli import options
from mcpwire._cli.hosting import Hosting
from mcpwire._cli.loading import Source
from mcpwire._cli.supervisor import Supervisor


@click.command()
@click.argument("source", metavar="FILE.py[:NAME]|MODULE:NAME")
@options.port("Port to listen on. 0 takes a free one.", 8000)
@options.network
@click.option("--reload", is_flag=True, help="Restart when a Python file changes.")
@options.count("--workers", "Processes that share the port. More than one needs Redis.", 1)
@click.option("--redis", metavar="URL", help="Share sessions, push and tasks through Redis.")
@click.option("--no-tasks", is_flag=True, help="Run no tasks; leave them to `mcpwire worker`.")
@click.option("--console", is_flag=True, help="Serve a page for trying and watching the server.")
@options.tool_filters
def serve(source: str, reload: bool, **flags: Any) -> None:
    """Serve Streamable HTTP, WebSocket and SSE on one port.

    NAME is the variable that holds the server, if there are several. Set MCPWIRE_TOKEN to
    require a bearer token.
    """
    hosting = Hosting(**flags)
    if reload or hosting.workers > 1:
        Supervisor(Source.parse(source), hosting, reload).run()
    else:
        hosting.serve(Source.parse(source).load())
