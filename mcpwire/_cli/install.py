"""`mcpwire install`."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from mcpwire._cli import options
from mcpwire._cli.loading import Source, names_a_file
from mcpwire._client.config import PROJECT_FILES, URL_KEYS
from mcpwire._client.document import Document

_DESKTOP = "claude-desktop"


@click.command()
@click.argument("file", metavar="FILE.py[:NAME]")
@click.option(
    "--host",
    type=click.Choice([*PROJECT_FILES, _DESKTOP], case_sensitive=False),
    default="claude-code",
    help="The program that will launch the server.",
)
@click.option("--name", help="The entry's name, if not the server's own.")
@click.option(
    "--env", "pairs", multiple=True, metavar="KEY=VALUE", help="A variable for the server."
)
@options.config_file("Change this file, in place of the host's usual one.")
@click.option("--print", "only_print", is_flag=True, help="Show the entry, and change nothing.")
@options.json_flag
def install(
    file: str,
    host: str,
    name: str | None,
    pairs: tuple[str, ...],
    config: Path | None,
    only_print: bool,
    as_json: bool,
) -> None:
    """Add a server to a host's config.

    That is .mcp.json, .cursor/mcp.json or .vscode/mcp.json in this folder, or Claude Desktop's
    own file. The rest of the file, with its comments, stays as it is.
    """
    if not names_a_file(file):
        raise click.ClickException(f"Expected FILE.py or FILE.py:NAME, not {file!r}")
    source, env = Source.parse(file), dict(map(_variable, pairs))
    path = (config or _usual_file(host)).absolute()
    # Loaded even if it is given a name: a mistake is easier to read here than in a host's log.
    os.environ.update(env)
    with contextlib.redirect_stdout(sys.stderr):
        server = source.load()
    name = name or server.name
    section = "servers" if host == "vscode" else "mcpServers"
    entry: dict[str, Any] = {} if host == _DESKTOP else {"type": "stdio"}
    # Not resolved: a virtual environment's interpreter is a link out of it.
    entry |= {"command": sys.executable, "args": ["-m", "mcpwire", "run", str(source)]}
    entry |= {"env": env} if env else {}
    if only_print:
        click.echo(json.dumps({section: {name: entry}}, indent=2))
        return
    document = Document(path, missing_ok=True)
    existed = document.get((section, name)) is not None
    replaced = _merge(document, section, name, entry)
    document.save()
    for text in replaced:
        click.echo(f"Replaced {text}", err=True)
    if as_json:
        click.echo(json.dumps({"path": str(path), "name": name, "entry": entry}, indent=2))
    else:
        done = f"Updated {name} in {path}" if existed else f"Added {name} to {path}"
        click.echo(done + (". Restart Claude Desktop to use it." if host == _DESKTOP else ""))


def _variable(pair: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not key or not equals:
        raise click.ClickException(f"--env takes KEY=VALUE, not {pair!r}")
    return key, value


def _usual_file(host: str) -> Path:
    if host != _DESKTOP:
        return PROJECT_FILES[host]
    # click lowers the name on Linux, and Claude Desktop does not.
    return Path(click.get_app_dir("Claude")).with_name("Claude") / "claude_desktop_config.json"


def _merge(document: Document, section: str, name: str, entry: dict[str, Any]) -> list[str]:
    """Keeps what the user added to an earlier entry, such as variables. Gives the text it lost."""
    at = (section, name)
    if document.get((section,)) is None:
        document.put((section,), {})
    elif not isinstance(document.get((section,)), dict):
        raise document.error((section,), f"{section} must be an object, in {{ }}")
    earlier = document.get(at)
    if not isinstance(earlier, dict) or any(key in earlier for key in URL_KEYS):
        return list(filter(None, [document.put(at, entry)]))
    replaced = []
    for key, value in entry.items():
        if key == "env" and isinstance(earlier.get(key), dict):
            # The old values are not shown, since they may be secrets.
            for variable, text in value.items():
                document.put((*at, key, variable), text)
        elif old := document.put((*at, key), value):
            replaced.append(f"{key}: {old}")
    return replaced
