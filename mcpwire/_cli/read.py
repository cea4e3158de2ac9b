"""`mcpwire read` and `mcpwire watch`."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import click

from mcpwire import types
from mcpwire._cli import options, targets
from mcpwire._cli.output import as_sent, bytes_of, fail, one_line, say, say_json, text_of
from mcpwire._cli.talking import client_options, talk
from mcpwire._client.client import Client
from mcpwire._protocol.topics import is_uri
from mcpwire.errors import ConnectionClosedError, MCPError


@click.command(epilog=targets.HELP)
@client_options
@click.argument("uri")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Save the exact contents there, in place of printing them.",
)
def read(uri: str, output: Path | None, as_json: bool, **connection: Any) -> None:
    """Print a resource.

    Binary contents are described on a terminal, and written as they are to a pipe or a file.
    """
    if output and as_json:
        raise click.ClickException("--output saves the contents, so it does not go with --json")

    async def work(client: Client) -> None:
        result = await client.read_resource(uri)
        if output:
            try:
                output.write_bytes(b"".join(map(_exactly, result.contents)))
            except OSError as error:
                raise fail(f"Cannot write {output}: {error.strerror}") from None
        elif as_json:
            say_json(as_sent(result))
        else:
            for item in result.contents:
                if isinstance(item, types.BlobResourceContents) and not sys.stdout.isatty():
                    click.echo(_exactly(item), nl=False)
                else:
                    say(text_of(item))

    talk(work, **connection)


def _exactly(item: types.TextResourceContents | types.BlobResourceContents) -> bytes:
    if isinstance(item, types.TextResourceContents):
        return item.text.encode()
    return bytes_of(item.blob)


@click.command(epilog=targets.HELP)
@client_options
@click.argument("uri")
@options.count("--count", "Exit after printing N times.")
def watch(uri: str, count: int | None, as_json: bool, **connection: Any) -> None:
    """Print a resource now, and each time it changes.

    It goes on until Ctrl-C, across restarts of the server. With --json each reading is one line.
    """
    if not is_uri(uri):
        raise click.ClickException(f"{uri!r} is not a URI with a scheme, such as config://app")

    def show(result: types.ReadResourceResult) -> None:
        if as_json:
            say_json(as_sent(result), indent=None)
            return
        if sys.stdout.isatty():
            click.secho(time.strftime("%H:%M:%S"), dim=True)
        for item in result.contents:
            say(text_of(item))

    async def work(client: Client) -> None:
        # Subscribed first, so that no change falls between the reading and the subscription.
        async with client.subscribe(uri) as updates:
            show(await client.read_resource(uri))
            shown = 1
            while shown != count:
                changed = await anext(updates)
                try:
                    show(await client.read_resource(changed))
                    shown += 1
                except (MCPError, ConnectionClosedError, TimeoutError) as error:
                    # It may be back at the next change, or after the client has reconnected.
                    say(one_line(f"Cannot read {changed}: {error}"), err=True)

    with contextlib.suppress(click.Abort):
        talk(work, **connection)
