"""`mcpwire bench`."""

import os
import re
import sys
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

import click
from rich.console import Console

from mcpwire._bench import process, survey
from mcpwire._bench.link import BenchError
from mcpwire._bench.results import Report, Result, table
from mcpwire._cli.arguments import split_pairs, typed
from mcpwire._cli.options import Seconds, json_flag
from mcpwire._cli.talking import advice_for
from mcpwire._cli.targets import HELP, Target, target_options
from mcpwire._client.failures import HttpStatus
from mcpwire._client.oauth.sign_in import SignIn
from mcpwire._client.options import SAVED, with_auth

MAX_SECONDS = 600


@click.command(epilog=HELP)
@target_options
@click.argument("tool", required=False)
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--in-flight", default=32, type=click.IntRange(1, 10_000), help="Requests kept waiting."
)
@click.option("--rate", type=click.IntRange(1), help="Requests a second, in place of --in-flight.")
@click.option("--seconds", default=1.0, type=Seconds(0.01, MAX_SECONDS), help="Length of a turn.")
@click.option("--repeats", default=3, type=click.IntRange(1, 100), help="Turns for each transport.")
@json_flag
def bench(
    target: Target, tool: str | None, pairs: tuple[str, ...], as_json: bool, **load: Any
) -> None:
    """Measure calls of TOOL, or without one, tools/list.

    A Python file is compared across all four transports. The tool really runs, thousands of
    times.
    """
    plan = survey.Plan(tool, partial(typed, split_pairs(pairs)), **load)
    report = Report.begin("mcpwire bench", ["mcpwire"])

    async def measure() -> list[Result]:
        async with _ways(target) as ways:
            return await survey.survey(ways, plan)

    try:
        report.results = process.run(measure())
    except BenchError as error:
        raise click.ClickException(str(error)) from None
    if all(result.error for result in report.results):
        problems = "\n".join(dict.fromkeys(result.error for result in report.results))
        if re.search(r"HTTP(/1\.1)? 401", problems):
            problems += advice_for(HttpStatus(problems, 401), target)
        raise click.ClickException(problems)
    if as_json:
        click.echo(report.dumps(packed=False), nl=False)
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(table(report.results))


def _ways_to_url(url: str, target: Target) -> list[survey.Way]:
    headers, sign_in = dict(target.headers), with_auth(target, SAVED).credentials
    ways = survey.ways_to_url(url, headers, target.transport)
    if not isinstance(sign_in, SignIn):
        return ways

    async def prepare(seconds: float) -> str | None:
        try:
            token = await sign_in.token_for(seconds)
        except OSError as error:
            raise BenchError(str(error)) from None
        if token is not None:
            headers["Authorization"] = f"Bearer {token}"
        return token

    return [way._replace(prepare=prepare) for way in ways]


def _ways(target: Target) -> AbstractAsyncContextManager[list[survey.Way]]:
    if isinstance(target.address, str):
        return nullcontext(_ways_to_url(target.address, target))
    if target.file:
        return survey.ways_to_file(target.file)
    return survey.ways_to_command(target.address, os.environ | target.env, target.cwd)
