"""What TARGET names: a URL, a Python file, a server in a host's config, or a command line."""

import dataclasses
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from mcpwire._cli.loading import Source, names_a_file
from mcpwire._cli.options import Decorator, config_file, together
from mcpwire._client.config import PROJECT_FILES, Config, Target, split_command
from mcpwire._client.document import ConfigError

__all__ = ["HELP", "Target", "served_target_options", "target_options"]

HELP = (
    "TARGET is a URL, a Python file, a command line in quotes, or a server's name in .mcp.json, "
    ".cursor/mcp.json, .vscode/mcp.json or the file given with --config."
)


def _target_options(*, serves_files: bool) -> Decorator:
    takers = "a URL or a Python file" if serves_files else "a URL"

    def resolving(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(target: str, config: Path | None, headers: Sequence[str], **others: Any) -> None:
            found = _find(target, config)
            if isinstance(found.address, str):
                _check_url(found.address)
                found = _with_headers(found, headers)
            elif headers and serves_files and found.file:
                found = _with_headers(found, headers)
            elif headers:
                raise click.ClickException(f"--header is for {takers}, and {target} is a command")
            command(target=found, **others)

        return run

    header = click.option(
        "--header",
        "-H",
        "headers",
        multiple=True,
        metavar='"NAME: VALUE"',
        help=f"Send this header to {takers}. Can be repeated.",
    )
    config = config_file("Find TARGET in this host config.")
    return together(click.argument("target"), config, header, resolving)


# Each gives a command the parameter `target`, a Target. The second is for a command that serves
# a Python file on the network, where it can be sent headers.
target_options = _target_options(serves_files=False)
served_target_options = _target_options(serves_files=True)

_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=](.*)", re.ASCII | re.DOTALL)


def _with_headers(found: Target, headers: Sequence[str]) -> Target:
    merged = found.headers_with(dict(map(_header, headers)))
    for name, value in merged.items():
        if not (name + value).isascii() or not (name + value).isprintable():
            raise click.ClickException(f"The header {name!r} must be one line of ASCII")
    return dataclasses.replace(found, headers=merged)


def _header(text: str) -> tuple[str, str]:
    if match := _HEADER.fullmatch(text):
        return match[1], match[2].strip()
    raise click.ClickException('--header takes "NAME: VALUE", in quotes')


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        if not url.isprintable():
            raise ValueError("it has a control character")
        if parts.scheme not in ("http", "https", "ws", "wss"):
            raise ValueError(f"it must start with http, https, ws or wss, not {parts.scheme}")
        if not parts.hostname or parts.port == 0:
            raise ValueError("it needs a host and a port to connect to")
    except ValueError as error:
        raise click.ClickException(f"The URL is not valid: {error}") from None


def _warn(problem: str) -> None:
    click.echo(f"Warning: {problem}", err=True)


def _find(text: str, config: Path | None) -> Target:
    if config is not None:
        return Config(config, _warn).target(text)
    if re.match(r"[A-Za-z][\w+.-]*://", text):
        return Target(text)
    if (file := names_a_file(text)) and os.path.isfile(file):
        source = str(Source.parse(text))
        return Target([sys.executable, "-m", "mcpwire", "run", source], file=source)
    command, problem = _command(text)
    names: list[str] = []
    for path in filter(os.path.isfile, PROJECT_FILES.values()):
        try:
            servers = Config(path, _warn)
        except ConfigError:
            # A broken file matters only if the target could be a name in it.
            if command and command != [os.path.basename(text)]:
                continue
            raise
        if text in servers.entries:
            return servers.target(text)
        names += servers.entries
    if command:
        return Target(command)
    known = f". Configured servers: {', '.join(dict.fromkeys(names))}" if names else ""
    raise click.ClickException(problem + known)


def _command(text: str) -> tuple[list[str], str]:
    """The command that the text spells, or why it is none."""
    try:
        words = [os.path.expanduser(word) for word in split_command(text)]
    except ValueError as error:
        return [], f"Cannot split the command {text!r}: {error}"
    if words and shutil.which(words[0]):
        return words, ""
    if names_a_file(text) and len(words) == 1:
        return [], f"There is no file {text}"
    if re.fullmatch(r"[\w.-]+:\d+(/\S*)?", text):
        return [], f"A URL needs its scheme, as in http://{text}"
    if os.path.isfile(text):
        return [], f"{text} is not a program or a Python file. A host's config goes after --config"
    if len(words) > 1:
        return [], f"There is no program {words[0]}"
    return [], f"{text!r} is not a URL, a Python file, a program or a configured server"
