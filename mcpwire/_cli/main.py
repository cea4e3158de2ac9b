"""The `mcpwire` command."""

from importlib import import_module
from typing import Any

import click

from mcpwire._version import __version__

# Each command is loaded when it is named: a host waits for `mcpwire run` at every start.
_COMMANDS = {
    "run": "run:run",
    "serve": "serve:serve",
    "worker": "worker:worker",
    "list": "listing:list_offer",
    "call": "call:call",
    "read": "read:read",
    "watch": "read:watch",
    "events": "events:events",
    "login": "login:login",
    "logout": "login:logout",
    "bridge": "bridge:bridge",
    "install": "install:install",
    "bench": "bench:bench",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _, name = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"mcpwire._cli.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ValueError as error:
            from mcpwire._client.document import ConfigError

            if isinstance(error, ConfigError):
                raise click.ClickException(str(error)) from None
            raise


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(__version__, message="mcpwire %(version)s")
def cli() -> None:
    """Serve MCP servers, and talk to them."""


def main() -> None:
    # On Windows click would expand patterns such as --allowed-tools "get_*" against files.
    cli.main(prog_name="mcpwire", windows_expand_args=False)
