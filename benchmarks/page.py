"""Rewrites the figures of the docs, between their `<!-- figures: NAME -->` marks."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import targets
from benchmarks.launch import SERVERS, TRANSPORTS, VARIANTS
from benchmarks.workloads import EVENT_WORKLOADS, EVERYWHERE, NETWORK, PAIR, TASK_WORKLOADS
from mcpwire._bench.results import Report, Result

Block = Callable[[Report], str]
Column = tuple[str, str, str]  # heading, server, figure

BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAGES = ("docs/benchmarks.md", "README.md")
SAVED, EVENTS_SAVED = "benchmarks/results.json", "benchmarks/events.json"
TASKS_SAVED = "benchmarks/tasks.json"
NOT_MEASURED = "Not measured in this run.\n"
UNSHOWN_FIGURES = ("operations", "generator_cpu_us")
FRAMEWORKS = [name for name in SERVERS if name not in (*VARIANTS, "floor")]
# For each row, its workload, its transport and what one operation is.
WORK = [
    ("echo-32", "stdio", "An async tool returns its 100-byte argument"),
    ("echo-32", "http", "The same"),
    ("sync", "stdio", "The same as a plain function, which Python runs in a thread"),
    ("model", "http", "A nested model with five items in, and one out"),
    ("jwt", "http", "An echo with an RS256 JWT that the client reuses"),
    ("jwt-new", "http", "An echo with a JWT that the server has not seen"),
    ("mounted", "http", "An echo in a Starlette app, on plain uvicorn"),
    ("echo-32", "http-session", "An echo, with the session in memory"),
    ("session-redis", "http-session", "An echo, with the session on Redis, whose CPU counts"),
    ("progress", "http", "An echo that reports progress three times"),
    ("read", "http", "`resources/read` of 1 KiB"),
    ("list-1000", "http", "`tools/list` of 1,000 tools, one at a time"),
    ("payload-1m", "http", "An echo of 1 MiB, one at a time"),
]
PUSH = [
    *(("push-1000", transport) for transport in NETWORK),
    *((f"push-{count}", "http") for count in (10_000, 19_000, 50_000)),
    ("redis-10000", "http"),
]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """The first `labels` columns are text. A row with no figure in the others is left out."""
    if not (rows := [row for row in rows if set(row[labels:]) != {"-"}]):
        return NOT_MEASURED
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = ("| " + " | ".join(map(_escaped, row)) + " |\n" for row in (header, rule, *rows))
    return "".join(lines)


def _escaped(text: str) -> str:
    """A failure's reason comes from a server, and must stay text in its cell."""
    return re.sub(r"([*|<\[\\])", r"\\\1", " ".join(text.split()))


def _table(
    labels: list[str], rows: dict[tuple[str, str], list[str]], columns: list[Column]
) -> Block:
    """`rows` has the labels for each workload and transport."""

    def render(report: Report) -> str:
        lines = (
            [*texts, *(report.find(*cell, server).show(figure) for _, server, figure in columns)]
            for cell, texts in rows.items()
        )
        return markdown([*labels, *(heading for heading, *_ in columns)], lines, len(labels))

    return render


def _each(servers: Iterable[str], figure: str = "cpu_us", unit: str = "") -> list[Column]:
    return [(f"{SERVERS[server]} {unit}".strip(), server, figure) for server in servers]


def _transports(report: Report) -> str:
    def row(transport: str) -> list[str]:
        alone, busy = (report.find(name, transport, "mcpwire") for name in ("echo-1", "echo-32"))
        figures = map(busy.show, ("per_second", "p99_ms", "cpu_us"))
        return [TRANSPORTS[transport], alone.show("p50_ms"), *figures]

    header = ["Transport", "One call, ms", "Calls a second", "p99 ms", "CPU µs"]
    return markdown(header, map(row, EVERYWHERE), 1)


def _start(report: Report) -> str:
    results = [report.find("cold-start", "stdio", server) for server in FRAMEWORKS]
    rows = (
        [title, *(result.show(figure) for result in results)]
        for title, figure in (("Time, ms", "p50_ms"), ("Resident MiB", "resident_mib"))
    )
    return markdown(["", *(SERVERS[server] for server in FRAMEWORKS)], rows, 1)


def _clients(report: Report) -> str:
    rows = (
        [TRANSPORTS[transport]]
        + [
            report.find(f"client-{c}", transport, "mcpwire").show("cpu_us")
            for c in ("mcpwire", "sdk")
        ]
        for transport in ("stdio", "http", "sse")
    )
    return markdown(["Transport", "mcpwire", "Python SDK"], rows, 1)


def _misses(goals: list[targets.Target]) -> Block:
    def render(report: Report) -> str:
        if not (rows := targets.rows(goals, report)):
            return NOT_MEASURED
        missed = [row for row in rows if row[-1] == "missed"]
        lines = (
            f"- {title} is {value}, for a goal of {goal}.\n" for title, goal, value, _ in missed
        )
        count = f"Of the {len(rows)} targets that this run measured, it reached"
        if not missed:
            return f"{count} all.\n"
        return f"{count} {len(rows) - len(missed)}. The rest:\n\n{''.join(lines)}"

    return render


def _headline(report: Report) -> str:
    """A sentence for the README."""
    parts = [
        f"**{estimate.value:.{0 if estimate.value >= 10 else 1}f} times** as much {where}"
        for target, where in (
            (targets.STDIO, "for a call on stdio"),
            (targets.HTTP, "on stateless HTTP"),
            (targets.SESSION, "in an HTTP session"),
            (targets.PUSH, "for a notice to 1,000 listeners"),
        )
        if (estimate := target.estimate(report))
    ]
    if not parts:
        return NOT_MEASURED
    return f"The official Python SDK takes more server CPU than mcpwire: {', '.join(parts)}.\n"


def _run(report: Report) -> str:
    machine = "{processor}, {cores} cores, {memory}, {system}".format_map(report.hardware)
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    lines = [f"`{report.command}` on {report.date[:10]}: {machine}. Versions: {versions}."]
    lines += [
        _escaped(f"Failed: {r.workload}, {r.transport}, {r.server}: {r.error}")
        for r in report.results
        if r.error
    ]
    return "\n".join(lines) + "\n"


def _extension(workloads: list[str], goals: list[targets.Target]) -> Block:
    table = _table(
        ["Workload"],
        {(name, "http"): [f"`{name}`"] for name in workloads},
        _each(PAIR, "per_second", "a second") + _each(PAIR, unit="CPU µs"),
    )
    return lambda report: f"{table(report)}\n{_misses(goals)(report)}"


BLOCKS: dict[str, Block] = {
    "headline": _headline,
    "speed": lambda report: markdown(targets.HEADER, targets.rows(targets.HEADLINE, report), 2),
    "transports": _transports,
    "work": _table(
        ["Workload", "Transport", "One operation"],
        {(name, on): [f"`{name}`", TRANSPORTS[on], text] for name, on, text in WORK},
        _each(FRAMEWORKS),
    ),
    "start": _start,
    "push": _table(
        ["Workload", "Transport"],
        {(name, on): [f"`{name}`", TRANSPORTS[on]] for name, on in PUSH},
        [
            ("CPU µs", "mcpwire", "cpu_us"),
            ("p99 ms", "mcpwire", "p99_ms"),
            *_each(FRAMEWORKS, "subscriber_kib", "KiB"),
        ],
    ),
    "asgi": _table(
        ["Transport"],
        {("echo-32", on): [TRANSPORTS[on]] for on in ("http", "websocket")},
        _each(["mcpwire", *VARIANTS, "floor"]),
    ),
    "clients": _clients,
    "misses": _misses([t for t in targets.SPEED + targets.SCALE if t not in targets.HEADLINE]),
    "run": _run,
}
RUNS: dict[str, dict[str, Block]] = {
    SAVED: BLOCKS,
    EVENTS_SAVED: {"events": _extension(EVENT_WORKLOADS, targets.EVENTS), "events-run": _run},
    TASKS_SAVED: {"tasks": _extension(TASK_WORKLOADS, targets.TASKS), "tasks-run": _run},
}
_APART = dict.fromkeys(EVENT_WORKLOADS, EVENTS_SAVED) | dict.fromkeys(TASK_WORKLOADS, TASKS_SAVED)


def fill(text: str, report: Report, saved: str = SAVED) -> str:
    """Rewrites the blocks that show the run in that file, and leaves the others."""

    def block(mark: re.Match[str]) -> str:
        render = RUNS[saved].get(mark[2])
        return f"{mark[1]}{render(report)}{mark[3]}" if render else mark[0]

    return BLOCK.sub(block, text)


def _slim(result: Result) -> Result:
    samples = [{k: v for k, v in s.items() if k not in UNSHOWN_FIGURES} for s in result.samples]
    return replace(result, samples=samples)


def publish(report: Report, root: Path) -> None:
    for saved in RUNS:
        if results := [_slim(r) for r in report.results if _APART.get(r.workload, SAVED) == saved]:
            stored = replace(report, results=results).dumps()
            (root / saved).write_text(stored)
            # Read back, so that the pages show the figures as they were rounded for storing.
            for page in (root / name for name in PAGES):
                page.write_text(fill(page.read_text("utf-8"), Report.loads(stored), saved), "utf-8")
