"""What the commands that act as a client share."""

import asyncio
import contextlib
import io
import shlex
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import click

from mcpwire._cli import options, targets
from mcpwire._cli.output import fail
from mcpwire._client.client import Client
from mcpwire._client.credentials import challenge_of
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import Failure
from mcpwire._client.opening import MODES
from mcpwire._client.options import SAVED, has_credentials
from mcpwire._client.urls import shown
from mcpwire._protocol.framing import EncodeError
from mcpwire.errors import ConnectionClosedError, MCPError

Work = Callable[[Client], Coroutine[Any, Any, None]]

connection_options = options.together(
    targets.target_options,
    click.option(
        "--mode",
        type=click.Choice(MODES),
        default="auto",
        metavar="MODE",
        help=f"How to speak to TARGET: {', '.join(MODES)}.",
    ),
)
client_options = options.together(
    connection_options,
    click.option(
        "--timeout",
        type=options.Seconds(0, min_open=True),
        metavar="SECONDS",
        help="Give up on a server that takes this long to connect or to answer.",
    ),
    options.json_flag,
)


def talk(work: Work, *, target: targets.Target, timeout: float | None, **settings: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    settings |= {name: getattr(target, name) for name in ("transport", "headers", "env", "cwd")}
    client = Client(target.address, read_timeout_seconds=timeout, auth=SAVED, **settings)

    async def converse() -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(timeout):
                    await stack.enter_async_context(client)
            except TimeoutError as error:
                raise fail(str(error) or f"The server did not answer in {timeout:g} s") from None
            await work(client)

    run_to_end(converse(), target)


def run_to_end(work: Coroutine[Any, Any, None], target: Endpoint | None = None) -> None:
    """SIGTERM unwinds it as Ctrl-C does, so that calls are cancelled and a child is reaped."""

    async def main() -> None:
        task = asyncio.create_task(work)
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await task

    try:
        asyncio.run(main())
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise click.Abort from None
    except MCPError as error:
        raise fail(f"{error.message} (MCP error {error.code}){advice_for(error, target)}") from None
    except EncodeError as error:
        raise fail(f"An argument cannot be sent: {error}") from None
    except ConnectionClosedError as error:
        raise fail(f"{error}{advice_for(error, target)}") from None
    except TimeoutError as error:
        raise fail(error) from None


def advice_for(error: Failure, target: Endpoint | None) -> str:
    """The command that would get the token that the server wants."""
    if target is None or not isinstance(target.address, str) or has_credentials(target):
        return ""
    if (asked := challenge_of(error)) is None:
        return ""
    command = ["mcpwire", "login", shown(target.address)]
    if asked.steps_up and asked.scopes:
        return f". To ask for them: {shlex.join([*command, '--scope', ' '.join(asked.scopes)])}"
    return f". Send a token with --header, or sign in: {shlex.join(command)}"
