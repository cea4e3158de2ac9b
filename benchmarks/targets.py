"""The speed and memory that mcpwire holds itself to. Ratios compare figures of one run."""

from dataclasses import dataclass

from benchmarks.launch import SERVERS, TRANSPORTS
from benchmarks.ratios import Estimate, ratio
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

    def estimate(self, report: Report) -> Estimate | None:
        """Nothing if the run did not include it, or failed at it."""
        top = report.find(*self.top)
        if self.bottom:
            return ratio(top, report.find(*self.bottom), self.figure)
        return None if (value := top.median(self.figure)) is None else Estimate(value)

    def row(self, report: Report) -> list[str] | None:
        """Title, goal, value and verdict. Nothing if the run did not include it."""
        unit = "x" if self.bottom else ""
        goal = f"{'at most' if self.at_most else 'at least'} {self.bound:g}{unit}"
        if any(report.find(*key).error for key in self.keys):
            return [self.title, goal, "failed", "missed"]
        if not (estimate := self.estimate(report)):
            return None
        value, interval = estimate
        measured = number(value) + unit
        if interval:
            measured += " ({} to {})".format(*map(number, interval))
        reached = value <= self.bound if self.at_most else value >= self.bound
        return [self.title, goal, measured, "reached" if reached else "missed"]


def _ahead(transport: str, bound: float, peer: str = "sdk") -> Target:
    keys = ("echo-32", transport, peer), ("echo-32", transport, "mcpwire")
    return Target(
        f"Call on {TRANSPORTS[transport]}: {SERVERS[peer]} / mcpwire", "cpu_us", *keys, bound
    )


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


def _no_slower(workload: str, transport: str, peer: str, theirs: str = "") -> Target:
    keys = (theirs or workload, transport, peer), (workload, transport, "mcpwire")
    title = f"`{workload}` on {TRANSPORTS[transport]}: {SERVERS[peer]} / mcpwire"
    return Target(title, "cpu_us", *keys, 1)


def _client(transport: str) -> Target:
    keys = ("client-sdk", transport, "mcpwire"), ("client-mcpwire", transport, "mcpwire")
    return Target(f"Client on {TRANSPORTS[transport]}: Python SDK / mcpwire", "cpu_us", *keys, 1)


STDIO, HTTP, SESSION = _ahead("stdio", 45), _ahead("http", 11), _ahead("http-session", 12)
PUSH = Target(
    "Notice to 1,000 HTTP listeners: Python SDK / mcpwire",
    "cpu_us",
    ("push-1000", "http", "sdk"),
    ("push-1000", "http", "mcpwire"),
    12,
)
# The two sides of each of these are measured back to back, in many rounds.
HEADLINE = [
    STDIO,
    HTTP,
    SESSION,
    _ahead("sse", 12),
    Target(
        "Call on WebSocket: mcpwire / floor",
        "cpu_us",
        ("echo-32", "websocket", "mcpwire"),
        ("echo-32", "websocket", "floor"),
        1.5,
        at_most=True,
    ),
    _grows("Call of a plain `def` / `async def`", "cpu_us", "sync", "echo-32", "stdio", 2),
    PUSH,
    Target(
        "Time to the first list on stdio: Python SDK / mcpwire",
        "p50_ms",
        ("cold-start", "stdio", "sdk"),
        ("cold-start", "stdio", "mcpwire"),
        3.5,
    ),
]

_PEERS = ("sdk", "fastmcp", "typescript")
REAL_WORK = [
    *(
        _no_slower(workload, transport, peer)
        for workload, transports in (
            ("jwt", ["http"]),
            ("jwt-new", ["http"]),
            ("model", ["stdio", "http"]),
            ("list-1000", ["http"]),
            ("payload-1m", ["stdio", "http", "http-session"]),
        )
        for transport in transports
        for peer in _PEERS
    ),
    *(_no_slower("mounted", "http", peer) for peer in ("sdk", "fastmcp")),
    # The peers keep their sessions in memory.
    *(_no_slower("session-redis", "http-session", peer, "echo-32") for peer in _PEERS),
    *map(_client, ("stdio", "http", "sse")),
]
SPEED = [*HEADLINE, _ahead("stdio", 1, "typescript"), _ahead("stdio-stateless", 40), *REAL_WORK]

# The bounds on "flat" and "linear" leave room for noise and for caches that a big case outgrows.
# A cost that is really linear or quadratic in their place would show as 10x or 100x.
_PAIR, _NETWORK = ("websocket", "http"), ("websocket", "http", "http-session", "sse")
SCALE = [
    *(
        _under(f"KiB for each of {count:,}", "subscriber_kib", f"push-{count}", "http", 12)
        for count in (1000, 10_000, 19_000, 50_000)
    ),
    _under("KiB for each of 10,000", "subscriber_kib", "push-10000", "websocket", 50),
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
