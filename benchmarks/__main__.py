"""The command line of `scripts/bench`."""

import json
import shlex
import subprocess
import sys
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from benchmarks import launch, page, runner, targets
from benchmarks.workloads import CELLS, FULL, QUICK, QUICK_REPEATS, WORKLOADS, Cell
from mcpwire._bench import process
from mcpwire._bench.results import Report, table
from mcpwire._cli.options import Seconds

PACKAGES = "mcpwire mcp fastmcp uvicorn uvloop httptools websockets granian orjson pydantic"
EXTENSION_PACKAGES = {
    "events": "fastmcp-events httpcore2 httpx2 redis pydocket",
    "tasks": "fastmcp-tasks redis pydocket",
}
OTHER_FIGURES = {"subscriber_kib": "KiB a subscriber", "growth_mib": "MiB grown", "polls": "polls"}
SAVED = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(epilog="Workloads: " + ", ".join(each.name for each in WORKLOADS))
@click.option("--full", is_flag=True, help="What is published, but for --events and --tasks.")
@click.option("--events", is_flag=True, help="The event workloads, which are published apart.")
@click.option("--tasks", is_flag=True, help="The task workloads, which are published apart.")
@click.option("--targets", "speed", is_flag=True, help="Only what the speed targets compare.")
@click.option("--headline", is_flag=True, help="Only what the headline ratios compare.")
@click.option("--scale", is_flag=True, help="Only what the scaling targets compare.")
@click.option("-w", "--workload", multiple=True, help="A name or a pattern, such as 'push-*'.")
@click.option("-t", "--transport", multiple=True, type=click.Choice(list(launch.TRANSPORTS)))
@click.option("-s", "--server", multiple=True, type=click.Choice(list(launch.SERVERS)))
@click.option("--repeats", type=click.IntRange(1), help="In place of each workload's own number.")
@click.option("--seconds", default=0.3, type=Seconds(0.01, 60), show_default=True)
@click.option("--out", default="results", type=click.Path(path_type=Path), show_default=True)
@click.option("--show", type=SAVED, help="Print saved results; measure nothing.")
@click.option("--publish", type=SAVED, help="Put saved results into the docs; measure nothing.")
def main(
    full: bool,
    events: bool,
    tasks: bool,
    speed: bool,
    headline: bool,
    scale: bool,
    workload: tuple[str, ...],
    transport: tuple[str, ...],
    server: tuple[str, ...],
    repeats: int | None,
    seconds: float,
    out: Path,
    show: Path | None,
    publish: Path | None,
) -> None:
    """Measure mcpwire beside its peers. With no options, a selection of a few minutes.

    The exit status is 1 if a measurement failed or, with --headline, --targets, --scale, --events
    or --tasks, a target was missed.
    """
    console = Console(width=None if sys.stdout.isatty() else 130)

    def selected(name: str, on: str, by: str) -> bool:
        named = any(fnmatch(name, pattern) for pattern in workload or ["*"])
        return named and on in (transport or [on]) and by in (server or [by])

    if show:
        report = Report.loads(show.read_text())
        report.results = [r for r in report.results if selected(r.workload, r.transport, r.server)]
        display(console, report)
        return
    if publish:
        report = Report.loads(publish.read_text())
        page.publish(report, launch.ROOT)
        draw(report, launch.ROOT / "docs/img")
        return

    among = CELLS if workload or events or tasks else FULL
    if not (workload or full or speed or headline or scale or events or tasks):
        among, repeats = QUICK, repeats or QUICK_REPEATS
    goals = targets.SPEED * speed + targets.HEADLINE * headline + targets.SCALE * scale
    goals += targets.EVENTS * events + targets.TASKS * tasks
    cells = [
        cell
        for cell in among
        if selected(*cell.key)
        and (
            not goals
            or any(cell.key in goal.keys for goal in goals)
            or (tasks and cell.workload.setup.tasks)
        )
    ]
    for lack, names in lacks(cells).items():
        console.print(f"Leaving out what needs {lack}: {', '.join(names)}.")
    cells = [cell for cell in cells if not launch.missing(cell.server, cell.workload.setup)]
    if not cells:
        raise click.UsageError("Nothing matches that selection.")

    report = measure(cells, repeats, seconds)
    out.mkdir(parents=True, exist_ok=True)
    saved = out / ("events.json" if events else "tasks.json" if tasks else "results.json")
    saved.write_text(report.dumps())
    display(console, report)
    console.print("Wrote", saved, *draw(report, out))
    missed = any(row[-1] == "missed" for row in targets.rows(goals, report))
    sys.exit(missed or any(result.error for result in report.results))


def lacks(cells: list[Cell]) -> dict[str, list[str]]:
    """What the machine lacks, with the workloads that need it."""
    found = [(launch.missing(cell.server, cell.workload.setup), cell.key[0]) for cell in cells]
    workloads = defaultdict(list)
    for lack, name in dict.fromkeys(found):
        if lack:
            workloads[lack].append(name)
    return workloads


def measure(cells: list[Cell], repeats: int | None, seconds: float) -> Report:
    packages = PACKAGES.split()
    for extension, names in EXTENSION_PACKAGES.items():
        if any(cell.workload.setup.extension == extension for cell in cells):
            packages += names.split()
    report = Report.begin(shlex.join(["scripts/bench", *sys.argv[1:]]), packages)
    if any(cell.workload.setup.redis for cell in cells):
        banner = subprocess.check_output(["redis-server", "--version"], text=True)
        report.versions["redis-server"] = banner.partition("v=")[2].split()[0]
    if any(cell.server == "typescript" for cell in cells):
        report.versions |= node_versions()
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # Drawn only between turns: a refresh thread would take time from the generator.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task("", total=sum(repeats or cell.repeats for cell in cells))

        def on_turn(cell: Cell) -> None:
            progress.update(bar, description=f"{' '.join(cell.key):42}", advance=1, refresh=True)

        report.results = process.run(runner.run(cells, repeats, seconds, on_turn))
    return report


def node_versions() -> dict[str, str]:
    node = subprocess.check_output([str(launch.NODE), "--version"], text=True)
    versions = {"node": node.strip().removeprefix("v")}
    for package in ("@modelcontextprotocol/server", "@modelcontextprotocol/sdk"):
        manifest = launch.NODE_MODULES / package / "package.json"
        versions[package] = json.loads(manifest.read_text())["version"]
    return versions


def draw(report: Report, directory: Path) -> list[Path]:
    from benchmarks import charts  # only now, since matplotlib would weigh on the generator

    return charts.draw(report, directory)


def display(console: Console, report: Report) -> None:
    console.print(table(report.results))
    others = Table("workload", "transport", "server", *OTHER_FIGURES.values(), box=box.SIMPLE_HEAD)
    for result in report.results:
        if any(result.median(figure) is not None for figure in OTHER_FIGURES):
            names = map(Text, (result.workload, result.transport, result.server))
            others.add_row(*names, *map(result.show, OTHER_FIGURES))
    if others.rows:
        console.print(others)
    if rows := targets.rows(targets.ALL, report):
        verdicts = Table(*targets.HEADER, box=box.SIMPLE_HEAD)
        for row in rows:
            verdicts.add_row(*row, style="red" if row[-1] == "missed" else None)
        console.print(verdicts)


if __name__ == "__main__":
    main(prog_name="scripts/bench")
