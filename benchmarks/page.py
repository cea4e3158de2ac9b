"""Rewrites the figures of docs/benchmarks.md, between its `<!-- figures: NAME -->` marks."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import targets
from benchmarks.launch import SERVERS, TRANSPORTS, VARIANTS
from benchmarks.workloads import EVENT_WORKLOADS, NETWORK, PAIR, TASK_WORKLOADS
from mcpwire._bench.results import Report, Result

BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SAVED, EVENTS_SAVED = "benchmarks/results.json", "benchmarks/events.json"
TASKS_SAVED = "benchmarks/tasks.json"
HEADINGS = {
    "per_second": "A second",
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "cpu_us": "CPU µs",
    "resident_mib": "Resident MiB",
    "subscriber_kib": "KiB a subscriber",
    "growth_mib": "Growth MiB",
    "operations": "Notices heard",
    "polls": "Polls a task",
}
LATENCY = ("p50_ms", "p95_ms", "p99_ms")
CALLS = ("echo-1", "echo-32", "echo-256", "sync", "payload-10k", "payload-1m", "progress")
REQUESTS = (*CALLS, "list-10", "list-1000", "read", "connect")
PEERS = [name for name in SERVERS if name not in VARIANTS]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """The first `labels` columns are text, and the rest are numbers."""
    if not (rows := list(rows)):
        return "Not measured in this run.\n"
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = ("| " + " | ".join(row) + " |\n" for row in (header, rule, *rows))
    return "".join(lines).replace("*", r"\*")


def _select(report: Report, workloads: Sequence[str], servers: Iterable[str]) -> list[Result]:
    found = (report.find(w, t, s) for w in workloads for t in TRANSPORTS for s in servers)
    return [result for result in found if result.samples or result.error]


def listing(
    workloads: Sequence[str],
    figures: Sequence[str],
    servers: Sequence[str] = PEERS,
    transports: Collection[str] = TRANSPORTS,
) -> Callable[[Report], str]:
    """A row for each result, and a column for each figure."""
    kept = [len(workloads) > 1, len(transports) > 1, len(servers) > 1]

    def only_kept(*labels: str) -> list[str]:
        return [label for label, keep in zip(labels, kept, strict=True) if keep]

    def render(report: Report) -> str:
        header = only_kept("Workload", "Transport", "Server") + [HEADINGS[f] for f in figures]
        rows = (
            only_kept(f"`{result.workload}`", TRANSPORTS[result.transport], SERVERS[result.server])
            + [result.show(f, spread=f in ("per_second", "cpu_us")) for f in figures]
            for result in _select(report, workloads, servers)
            if result.transport in transports
        )
        return markdown(header, rows, sum(kept))

    return render


def comparison(
    workloads: Sequence[str], figure: str, servers: Sequence[str] = PEERS
) -> Callable[[Report], str]:
    """One figure, with a column for each server."""

    def render(report: Report) -> str:
        cells = dict.fromkeys(
            (r.workload, r.transport) for r in _select(report, workloads, servers)
        )
        rows = (
            [f"`{workload}`", TRANSPORTS[transport]]
            + [report.find(workload, transport, s).show(figure, spread=True) for s in servers]
            for workload, transport in cells
        )
        return markdown(["Workload", "Transport", *(SERVERS[s] for s in servers)], rows, 2)

    return render


def _run(report: Report) -> str:
    machine = "{processor}, {cores} cores, {memory}, {system}".format_map(report.hardware)
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    rows = [["Date", report.date[:10]], ["Machine", machine], ["Versions", versions]]
    rows += [
        ["Failed", f"`{r.workload}`, {r.transport}, {r.server}: {' '.join(r.error.split())}"]
        for r in report.results
        if r.error
    ]
    return markdown(["Command", f"`{report.command}`"], rows, 2)


_PUSH = [f"push-{count}" for count in (1, 100, 1000, 10_000)]
_REDIS = [name.replace("push", "redis") for name in _PUSH]
_OURS = ["mcpwire"]
BLOCKS: dict[str, Callable[[Report], str]] = {
    "run": _run,
    "speed": lambda report: markdown(targets.HEADER, targets.rows(targets.SPEED, report), 2),
    "scale": lambda report: markdown(targets.HEADER, targets.rows(targets.SCALE, report), 2),
    "transports": listing(["echo-1", "echo-32"], ("per_second", *LATENCY, "cpu_us"), _OURS),
    "echo": listing(["echo-32"], ("per_second", *LATENCY, "cpu_us", "resident_mib")),
    "cpu": comparison(REQUESTS, "cpu_us"),
    "rate": listing(["rate-200", "rate-2000"], LATENCY),
    "start": listing(["cold-start"], ("p50_ms", "resident_mib")),
    "push-cpu": comparison(_PUSH, "cpu_us"),
    "push-memory": comparison(_PUSH[2:], "subscriber_kib"),
    "push-latency": listing(_PUSH + _REDIS, ("per_second", "p50_ms", "p99_ms", "cpu_us"), _OURS),
    "stalled": listing(["stalled"], ("operations", "growth_mib"), _OURS),
    "size": listing(["size-1m", "size-10m"], ("p50_ms", "cpu_us", "growth_mib")),
    "asgi": listing(
        ["echo-32"], ("per_second", "p99_ms", "cpu_us"), ["mcpwire", "floor", *VARIANTS], NETWORK
    ),
    "clients": listing(["client-mcpwire", "client-sdk"], ("per_second", "p50_ms", "cpu_us"), _OURS),
}
EVENT_BLOCKS: dict[str, Callable[[Report], str]] = {
    "events-run": _run,
    "events": listing(EVENT_WORKLOADS, ("per_second", "cpu_us", "subscriber_kib"), PAIR, ["http"]),
    "events-targets": lambda report: markdown(
        targets.HEADER, targets.rows(targets.EVENTS, report), 2
    ),
}
TASK_BLOCKS: dict[str, Callable[[Report], str]] = {
    "tasks-run": _run,
    "tasks": listing(TASK_WORKLOADS, ("per_second", "cpu_us", "polls"), PAIR, ["http"]),
    "tasks-targets": lambda report: markdown(
        targets.HEADER, targets.rows(targets.TASKS, report), 2
    ),
}
RUNS = {SAVED: BLOCKS, EVENTS_SAVED: EVENT_BLOCKS, TASKS_SAVED: TASK_BLOCKS}
_APART = dict.fromkeys(EVENT_WORKLOADS, EVENTS_SAVED) | dict.fromkeys(TASK_WORKLOADS, TASKS_SAVED)


def fill(text: str, report: Report, saved: str = SAVED) -> str:
    """Rewrites the blocks that show the run in that file, and leaves the others."""

    def block(mark: re.Match[str]) -> str:
        render = RUNS[saved].get(mark[2])
        return f"{mark[1]}\n{render(report)}\n{mark[3]}" if render else mark[0]

    return BLOCK.sub(block, text)


def publish(report: Report, root: Path) -> None:
    page = root / "docs/benchmarks.md"
    for saved in RUNS:
        if results := [r for r in report.results if _APART.get(r.workload, SAVED) == saved]:
            part = replace(report, results=results)
            page.write_text(fill(page.read_text("utf-8"), part, saved), "utf-8")
            (root / saved).write_text(part.dumps())
