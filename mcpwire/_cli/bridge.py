"""`mcpwire bridge`."""

from typing import Any

import click
from click.core import ParameterSource

from mcpwire._bridge.bridge import Bridge
from mcpwire._cli import options, targets
from mcpwire._cli.talking import connection_options, run_to_end
from mcpwire._client.options import SAVED, with_auth
from mcpwire.transports import _stdio
from mcpwire.transports._stdio.pipes import claim

_NEED_A_PORT = ("host", "path", "allowed_hosts", "allowed_origins")


@click.command(epilog=targets.HELP)
@connection_options
@options.port("Serve the three network transports on this port, in place of stdio.")
@options.network
@options.count(
    "--max-connections", "The most connections to TARGET, which for a command are processes."
)
@options.tool_filters
def bridge(target: targets.Target, mode: str, max_connections: int | None, **flags: Any) -> None:
    """Serve any MCP server on another transport.

    Clients of either protocol era can use it, whichever TARGET speaks.

    \b
      mcpwire bridge ws://127.0.0.1:8000/mcp          for a host that only has stdio
      mcpwire bridge "node server.js" --port 8000     a stdio server, for many clients
    """
    if on_stdio := flags["port"] is None:
        for name in _NEED_A_PORT:
            if click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT:
                raise click.ClickException(f"--{name.replace('_', '-')} needs --port")
    try:
        server = Bridge(with_auth(target, SAVED), mode, max_connections)
    except ValueError as error:
        # A bad MCPWIRE_* variable.
        raise click.ClickException(str(error)) from None
    if on_stdio:
        claim()
    run_to_end(server.check(), target)
    if on_stdio:
        server.runtimes.settings.narrow_tools(flags["allowed_tools"], flags["disallowed_tools"])
        _stdio.run(server.runtimes)
    else:
        from mcpwire._cli.hosting import Hosting

        Hosting(**flags).serve(server.runtimes)
