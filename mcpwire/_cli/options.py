"""Options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import click

Names: TypeAlias = tuple[str, ...] | None
Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


class Seconds(click.FloatRange):
    """click's own range lets "nan" through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number of seconds", param, ctx)
        return seconds


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _names(flag: str, metavar: str, help: str) -> Decorator:
    """A list, by commas or by repeating the flag. None if the flag is absent."""

    def split(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> Names:
        return tuple(filter(None, map(str.strip, ",".join(given).split(",")))) if given else None

    return click.option(flag, multiple=True, metavar=f"{metavar},...", callback=split, help=help)


def port(help: str, default: int | None = None) -> Decorator:
    kind = click.IntRange(0, 65535)
    return click.option("--port", default=default, type=kind, metavar="N", help=help)


def count(flag: str, help: str, default: int | None = None) -> Decorator:
    return click.option(flag, default=default, type=click.IntRange(1), metavar="N", help=help)


def config_file(help: str) -> Decorator:
    return click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help=help)


def _path(ctx: click.Context, param: click.Parameter, path: str) -> str:
    if not path.startswith("/"):
        raise click.BadParameter(f"it must start with a slash, as in /{path}")
    return path


tool_filters = together(
    _names("--allowed-tools", "NAME", "Expose only these tools. * matches anything."),
    _names("--disallowed-tools", "NAME", "Hide these tools, even if they are allowed."),
)
network = together(
    click.option("--host", default="127.0.0.1", help="Address to listen on."),
    click.option("--path", default="/mcp", callback=_path, help="Path of the endpoint."),
    _names("--allowed-hosts", "HOST", "Accept these Host headers, such as a proxy's name."),
    _names("--allowed-origins", "ORIGIN", "Accept browsers on pages of these origins."),
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
