"""`mcpwire bench`."""

import asyncio
import contextlib
import hashlib
import math
import re
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from rich.console import Console

from mcpwire._bench import compare, process, ways
from mcpwire._bench.link import BenchError
from mcpwire._bench.plan import Plan
from mcpwire._bench.results import COLUMNS, PART, Report, Result, percent, printable, table
from mcpwire._bench.survey import Survey, survey
from mcpwire._cli import bench_plan
from mcpwire._cli.options import Seconds, json_flag
from mcpwire._cli.output import fail, plain, say
from mcpwire._cli.talking import advice_for
from mcpwire._cli.targets import HELP, Target, served_target_options
from mcpwire._client.failures import HttpStatus
from mcpwire._protocol.framing import EncodeError

MAX_SECONDS = 600
MAX_SUBSCRIBERS = 50_000
CHART_SUFFIXES = (".svg", ".png")


def _percent(ctx: click.Context, param: click.Parameter, text: str) -> float:
    """Gives a fraction."""
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) < math.inf:
            return value / 100
    raise click.BadParameter(f"{text!r} is not a percentage, such as 5")


def _saved(ctx: click.Context, param: click.Parameter, path: Path | None) -> Report | None:
    try:
        return Report.loads(path.read_bytes()) if path else None
    except (BenchError, OSError) as error:
        raise click.BadParameter(printable(str(error))) from None


def _chart_file(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    if path.suffix.lower() not in CHART_SUFFIXES:
        raise click.BadParameter(f"its name must end in {' or '.join(CHART_SUFFIXES)}")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    if find_spec("matplotlib") is None:  # imported only later: it would weigh on the generator
        raise click.ClickException("--chart needs matplotlib: install it, or mcpwire's chart extra")
    return path


@click.command(epilog=HELP)
@served_target_options
@click.argument("tool", required=False, metavar="[TOOL|URI]")
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--mix",
    multiple=True,
    metavar='"WEIGHT REQUEST"',
    help="One request of a weighted mix, in place of TOOL. Repeat it for each.",
)
@click.option("--watch", metavar="URI", help="Measure the notices of TOOL's change to this.")
@click.option(
    "--event", metavar='"NAME [KEY=VALUE]..."', help="Measure the events that TOOL emits."
)
@click.option(
    "--subscribers",
    type=click.IntRange(1, MAX_SUBSCRIBERS),
    metavar="N",
    help=f"For --watch or --event; {bench_plan.SUBSCRIBERS} by default, or 1 on stdio.",
)
@click.option(
    "--in-flight", default=32, type=click.IntRange(1, 10_000), help="Requests kept waiting."
)
@click.option("--rate", type=click.IntRange(1), help="Requests a second, in place of --in-flight.")
@click.option("--seconds", default=1.0, type=Seconds(0.01, MAX_SECONDS), help="Length of a turn.")
@click.option("--repeats", default=3, type=click.IntRange(1, 100), help="Turns for each transport.")
@click.option(
    "--transport",
    "transports",
    multiple=True,
    type=click.Choice(ways.NAMES),
    metavar="NAME",
    help=f"Only this one of {', '.join(ways.NAMES)}. Can be repeated.",
)
@click.option(
    "--max-errors",
    default="0",
    callback=_percent,
    metavar="PERCENT",
    help="Fail a row whose error rate is above this.",
)
@click.option(
    "--compare",
    "saved",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_saved,
    metavar="FILE",
    help="Fail if this run is worse than one saved from --json.",
)
@click.option(
    "--threshold",
    default="20",
    callback=_percent,
    metavar="PERCENT",
    help="How much worse --compare lets a figure get.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_chart_file,
    metavar="FILE",
    help="Draw the transports into this .svg or .png file.",
)
@json_flag
def bench(
    target: Target,
    transports: Sequence[str],
    max_errors: float,
    saved: Report | None,
    threshold: float,
    chart: Path | None,
    as_json: bool,
    **workload: Any,
) -> None:
    """Measure calls of TOOL, reads of URI, or without either, tools/list.

    A Python file is compared across all four transports, and gets --header on the network ones.
    The tool really runs, thousands of times. The exit status is 1 if a row failed or got worse.

    \b
      mcpwire bench app.py add a=1 b=2
      mcpwire bench app.py --mix "9 notes://1" --mix "1 add a=1 b=2"
      mcpwire bench app.py edit id=1 --watch notes://1 --subscribers 500
    """
    if _is_given("threshold") and not saved:
        raise click.UsageError("--threshold needs --compare")
    stdio_is_named = {name.partition("-")[0] for name in transports} == {"stdio"}
    plan = _plan(bench_plan.is_command(target) or stdio_is_named, **workload)
    report = Report.begin("mcpwire bench", ["mcpwire"])
    report.load = plan.settings() | {"seconds": f"{plan.seconds:g}", "arguments": _digest(workload)}
    if saved:
        try:
            for difference in compare.differences(saved, report, plan.workloads()[0]):
                say(f"Warning: {printable(difference)}", err=True)
        except BenchError as error:
            raise click.UsageError(printable(str(error))) from None

    report.results, left_out = _measure(target, plan, transports)
    if all(result.error for result in report.results):
        reasons = [_main_reason(result) for result in report.results] or left_out.values()
        raise _failure(list(dict.fromkeys(reasons)), target)
    if as_json:
        click.echo(report.dumps(packed=False), nl=False)
    else:
        _console().print(table(report.results))
    for name, reason in left_out.items():
        say(f"No row for {name}: {printable(reason)}", err=True)

    problems = _failed_rows(report.results, max_errors)
    if saved:
        excused = {name for name in ways.NAMES if transports and name not in transports}
        if not saved.load:
            excused |= left_out.keys()  # format 1 could have a row for an unspoken revision
        problems += _regressions(saved, report, threshold, excused, _console(stderr=as_json))
    if chart:
        problems += _draw(report, chart)
    if problems:
        raise _failure(problems, target)


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _plan(
    only_stdio: bool,
    tool: str | None,
    pairs: Sequence[str],
    mix: Sequence[str],
    watch: str | None,
    event: str | None,
    subscribers: int | None,
    **load: Any,
) -> Plan:
    audience = bench_plan.audience(watch, event, subscribers, only_stdio=only_stdio)
    if audience and (mix or not tool):
        raise click.UsageError("--watch and --event need one TOOL, whose call causes the notice")
    if audience and (_is_given("rate") or _is_given("in_flight")):
        raise click.UsageError("--watch and --event call once at a time: no --rate or --in-flight")
    return Plan(bench_plan.requests(tool, pairs, mix), audience, **load)


def _digest(workload: dict[str, Any]) -> str:
    """Tells whether two runs had the same arguments, and is too short to give a secret away."""
    given = [sorted(workload[key]) for key in ("pairs", "mix")]
    given.append([workload[key] or "" for key in ("tool", "watch", "event")])
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:4]


def _measure(target: Target, plan: Plan, transports: Sequence[str]) -> Survey:
    async def measure() -> Survey:
        async with bench_plan.ways_to(target) as found:
            return await survey(bench_plan.chosen(found, transports, plan.audience), plan)

    async def main() -> Survey:
        task = asyncio.create_task(measure())
        # A CI job that is cancelled must not leave the servers behind.
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return process.run(main())
    except asyncio.CancelledError:
        raise click.Abort from None
    except BenchError as error:
        raise click.ClickException(plain(str(error))) from None
    except EncodeError as error:
        raise fail(f"An argument cannot be sent: {error}") from None


def _console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if is_terminal else 120)


def _main_reason(row: Result) -> str:
    is_counted = row.failures and row.error == row.reasons()
    return max(row.failures, key=row.failures.__getitem__) if is_counted else row.error


def _failed_rows(rows: list[Result], max_errors: float) -> list[str]:
    """Also warns of the errors that are within the allowance."""
    problems = []
    is_mix = any(row.workload.startswith(PART) for row in rows)
    broken = {row.transport for row in rows if row.error and not row.workload.startswith(PART)}
    for row in rows:
        # The parts of a mix say which request failed, unless the whole of it did.
        if is_mix and row.workload.startswith(PART) == (row.transport in broken):
            continue
        where = f"{row.workload} on {row.transport}"
        counted = f"{where}: {percent(row.error_rate)} of {row.attempts:,} failed: {row.reasons()}"
        if row.error:
            problems.append(f"{where}: {row.error}")
        elif row.error_rate > max_errors:
            problems.append(counted)
        elif row.failures:
            say(f"Warning: {printable(counted)}", err=True)
    return problems


def _regressions(
    saved: Report, report: Report, threshold: float, excused: set[str], console: Console
) -> list[str]:
    changes = compare.changes(saved, report, threshold, excused)
    console.print(compare.table(changes, saved, threshold))
    problems = []
    for each in changes:
        where = f"{each.workload} on {each.transport}"
        if each.verdict == compare.WORSE:
            problems.append(f"{where} got worse: {COLUMNS[each.figure]} {each.size}")
        elif each.verdict == compare.MISSING:
            problems.append(f"{where} is in the saved run, but not in this one")
    if not any(each.figure for each in changes):
        problems.append("No row has figures in both runs, so nothing was compared")
    return problems


def _draw(report: Report, path: Path) -> list[str]:
    from mcpwire._bench import chart

    try:
        chart.draw(report, path)
    except OSError as error:
        return [f"Cannot write {path}: {error.strerror}"]
    return []


def _failure(problems: list[str], target: Target) -> click.ClickException:
    text = "\n".join(map(printable, problems))
    if re.search(r"HTTP(/1\.1)? 401", text):
        if target.file:
            text += '\nSend a token with --header "Authorization: Bearer ..."'
        text += advice_for(HttpStatus(text, 401), target)
    return click.ClickException(text)
