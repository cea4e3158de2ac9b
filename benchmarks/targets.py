"""The speed and memory that mcpwire holds itself to. Ratios compare figures of one run."""

from dataclasses import dataclass

from benchmarks.launch import TRANSPORTS
from mcpwire._bench.results import Report, number

Key = tuple[str, str, str]  # workload, transport, server


@dataclass(frozen=True)
class Target:
    title: str
    figure: str
    top: Key
    bottom: Key | None
    """What the figure is divided by, if it is a ratio."""
    bound: float
    at_most: bool = False

    @property
    def keys(self) -> list[Key]:
        return [self.top, self.bottom] if self.bottom else [self.top]

    def row(self, report: Report) -> list[str] | None:
        """Title, goal, value and verdict. Nothing if the run did not include it."""
        results = [report.find(*key) for key in self.keys]
        unit = "x" if self.bottom else ""
        goal = f"{'at most' if self.at_most else 'at least'} {self.bound:g}{unit}"
        if any(result.error for result in results):
            return [self.title, goal, "failed", "missed"]
        values = [value for each in results if (value := each.median(self.figure)) is not None]
        if len(values) < len(results):
            return None
        value = values[0] / values[1] if self.bottom else values[0]
        reached = value <= self.bound if self.at_most else value >= self.bound
        return [self.title, goal, number(value) + unit, "reached" if reached else "missed"]


def _ahead(transport: str, bound: float, peer: str = "sdk") -> Target:
    name = "Python SDK" if peer == "sdk" else "TypeScript SDK"
    keys = ("echo-32", transport, peer), ("echo-32", transport, "mcpwire")
    return Target(f"Call on {TRANSPORTS[transport]}: {name} / mcpwire", "cpu_us", *keys, bound)


def _grows(title: str, figure: str, top: str, bottom: str, transport: str, bound: float) -> Target:
    keys = (top, transport, "mcpwire"), (bottom, transport, "mcpwire")
    return Target(f"{title}, {TRANSPORTS[transport]}", figure, *keys, bound, at_most=True)


def _under(title: str, figure: str, workload: str, transport: str, bound: float) -> Target:
    key = (workload, transport, "mcpwire")
    return Target(f"{title}, {TRANSPORTS[transport]}", figure, key, None, bound, at_most=True)


def _beside_fastmcp(title: str, figure: str, workload: str, bound: float = 1) -> Target:
    ours, theirs = (workload, "http", "mcpwire"), (workload, "http", "fastmcp")
    if figure == "per_second":
        return Target(f"{title}: mcpwire / FastMCP", figure, ours, theirs, bound)
    return Target(f"{title}: FastMCP / mcpwire", figure, theirs, ours, bound)


SPEED = [
    _ahead("stdio", 40),
    _ahead("stdio", 1, "typescript"),
    _ahead("stdio-stateless", 40),
    _ahead("http", 5.5),
    _ahead("http-session", 5.5),
    _ahead("sse", 7),
    Target(
        "Call on WebSocket: mcpwire / floor",
        "cpu_us",
        ("echo-32", "websocket", "mcpwire"),
        ("echo-32", "websocket", "floor"),
        1.5,
        at_most=True,
    ),
    Target(
        "Delivery to 1,000 HTTP listeners: Python SDK / mcpwire",
        "cpu_us",
        ("push-1000", "http", "sdk"),
        ("push-1000", "http", "mcpwire"),
        6,
    ),
    Target(
        "Time to the first list on stdio: Python SDK / mcpwire",
        "p50_ms",
        ("cold-start", "stdio", "sdk"),
        ("cold-start", "stdio", "mcpwire"),
        3.5,
    ),
]

# The bounds on "flat" and "linear" leave room for noise and for caches that a big case outgrows.
# A cost that is really linear or quadratic in their place would show as 10x or 100x.
_PAIR, _NETWORK = ("websocket", "http"), ("websocket", "http", "http-session", "sse")
SCALE = [
    *(_under("KiB for each of 10,000", "subscriber_kib", "push-10000", t, 50) for t in _PAIR),
    *(
        _grows("CPU a delivery, 10,000 / 1,000", "cpu_us", "push-10000", "push-1000", t, 1.5)
        for t in _PAIR
    ),
    *(_under("MiB grown with a stalled reader", "growth_mib", "stalled", t, 20) for t in _NETWORK),
    *(
        _grows(f"{name}, 10 MiB / 1 MiB", figure, "size-10m", "size-1m", t, 15)
        for name, figure in (("CPU", "cpu_us"), ("Memory", "growth_mib"))
        for t in ("stdio", "websocket", "http", "sse")
    ),
    *(
        _grows(f"Call among {others} / alone", "cpu_us", workload, "echo-32", t, 1.25)
        for others, workload, transports in (
            ("1,000 tools", "among-tools", ("stdio", "http")),
            ("2,000 sessions", "among-sessions", ("websocket", "http-session")),
            ("2,000 subscribers", "among-subscribers", _PAIR),
        )
        for t in transports
    ),
]

EVENTS = [
    _beside_fastmcp("CPU a delivery to 1,000 streams", "cpu_us", "events-stream-1000", 10),
    _under("KiB for each of 1,000 streams", "subscriber_kib", "events-stream-1000", "http", 30),
    _grows(
        "CPU an event, among 5,000 filters / 1",
        "cpu_us",
        "events-filter-5000",
        "events-filter-1",
        "http",
        1.5,
    ),
    _beside_fastmcp("CPU an event, among 1,000 filters", "cpu_us", "events-filter-1000"),
    _beside_fastmcp("Webhooks a second, 1 subscription", "per_second", "events-webhook-1"),
    _beside_fastmcp("Webhooks a second, 50 subscriptions", "per_second", "events-webhook-50"),
    _beside_fastmcp("Emits a second into Redis, 1 at once", "per_second", "events-redis-1"),
    _beside_fastmcp("Emits a second into Redis, 32 at once", "per_second", "events-redis-32"),
]

TASKS = [_beside_fastmcp(f"CPU a task, {n} at once", "cpu_us", f"tasks-{n}", 5) for n in (1, 32)]
ALL = SPEED + SCALE + EVENTS + TASKS

HEADER = ["Target", "Goal", "Measured", "Verdict"]


def rows(targets: list[Target], report: Report) -> list[list[str]]:
    return [row for target in targets if (row := target.row(report))]
