"""The table of what is measured, on which transports and servers."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmarks import calls, clients, events, push, servers, targets, tasks
from benchmarks.calls import Measure, echo, repeat
from benchmarks.launch import VARIANTS, Setup, speaks
from benchmarks.listeners import Hold, standing

NETWORK = ("websocket", "http", "http-session", "sse")
EVERYWHERE = ("stdio", *NETWORK)
OURS = ("mcpwire",)
PAIR = ("mcpwire", "fastmcp")  # the two that the workloads of events and tasks compare
PYTHON = ("mcpwire", "sdk", "fastmcp")
FRAMEWORKS = (*PYTHON, "typescript")
WITH_FLOOR = (*FRAMEWORKS, "floor")
# No peer's high-level server answers `resources/subscribe`, so they push on stateless HTTP only.
LISTENERS = {"http": WITH_FLOOR, "websocket": ("mcpwire", "floor")}
_HEADLINE = {key for target in targets.HEADLINE for key in target.keys}


@dataclass(frozen=True)
class Workload:
    name: str
    measure: Measure
    servers: tuple[str, ...] = WITH_FLOOR
    transports: tuple[str, ...] = EVERYWHERE
    setup: Setup = field(default_factory=Setup)
    instead: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Other servers, on some transports."""
    late: bool = False
    """Runs after the rest, whose memory figures it would otherwise raise."""
    fresh: bool = False
    """Needs a new process for each repeat."""
    hold: Hold | None = None
    """Keeps a process and its subscribers for all the turns, and measures in place of `measure`."""
    apart: bool = False
    """Takes turns with no other workload."""
    repeats: int = 3
    launches: int = 5
    """A headline's turns are spread over so many processes of each server."""
    rounds: int = 8
    """How many turns each of those has."""
    full: tuple[str, ...] = ("http",)
    """The transports that --full measures, besides what a target compares."""


class Cell(NamedTuple):
    workload: Workload
    transport: str
    server: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.workload.name, self.transport, self.server

    @property
    def headline(self) -> bool:
        return self.key in _HEADLINE

    @property
    def relaunches(self) -> bool:
        """A start-up is a new process in itself."""
        return self.headline and self.workload.measure is not calls.cold_start

    @property
    def repeats(self) -> int:
        workload = self.workload
        return workload.launches * workload.rounds if self.headline else workload.repeats


def _push(count: int, transports: tuple[str, ...], *, redis: bool = False) -> Workload:
    instead = {} if redis or count > 10_000 else dict(LISTENERS)
    many = count >= 1000
    if count > 1024 and instead:  # where the two Python peers start to refuse listeners
        instead["http"] = ("mcpwire", "typescript", "floor")
    return Workload(
        f"{'redis' if redis else 'push'}-{count}",
        push.fan_out(count),
        OURS,
        transports,
        Setup(redis=redis, publisher=redis, connections=count if many else 0),
        instead,
        late=True,
        hold=standing(count) if many else None,
        rounds=3,
        full=NETWORK if count == 1000 else ("http",),
    )


def _events(name: str, measure: Measure, setup: Setup, servers: tuple[str, ...] = PAIR) -> Workload:
    return Workload(f"events-{name}", measure, servers, ("http",), setup, fresh=True)


def _tasks(name: str, in_flight: int, *, worker: bool = False) -> Workload:
    setup = Setup(tasks=True, redis=True, worker=worker)
    measure, servers = tasks.short_tasks(in_flight), OURS if worker else PAIR
    return Workload(f"tasks-{name}", measure, servers, ("http",), setup, fresh=True, repeats=5)


_STREAMS = Setup(events=True, stream=True)
_WEBHOOKS = Setup(events=True, webhooks=True)
_LOGGED = Setup(events=True, redis=True)
_SCALE = ("websocket", "http")
_STREAMABLE = ("http", "http-session")
_FRAMINGS = ("stdio", "websocket", "http", "sse")
_MANY_TOOLS = Setup(tools=1000)
_STEPS = echo(tool="steps", progress=servers.STEPS)

WORKLOADS = [
    Workload("echo-1", repeat(echo(), 1), full=EVERYWHERE),
    Workload(
        "echo-32",
        repeat(echo(), 32),
        (*WITH_FLOOR, *VARIANTS),
        (*EVERYWHERE, "stdio-stateless"),
        repeats=5,
        full=(*EVERYWHERE, "stdio-stateless"),
    ),
    Workload("echo-256", repeat(echo(), 256), late=True),
    Workload("rate-200", calls.paced(200)),
    Workload("rate-2000", calls.paced(2000), ("mcpwire", "floor")),
    Workload("sync", repeat(echo(tool="echo_sync"), 32), FRAMEWORKS, full=("stdio", "http")),
    Workload("payload-10k", repeat(echo(10 << 10), 32)),
    Workload("payload-1m", repeat(echo(1 << 20), 1), late=True),
    Workload("progress", repeat(_STEPS, 32), FRAMEWORKS, setup=Setup(stream=True)),
    Workload("list-10", repeat(calls.list_tools(10), 32), FRAMEWORKS),
    Workload(
        "list-1000",
        repeat(calls.list_tools(1000), 1),
        OURS,
        setup=_MANY_TOOLS,
        # Peers take seconds to start with this many tools, and the transport hardly matters.
        instead={"stdio": FRAMEWORKS, "http": FRAMEWORKS},
    ),
    Workload("read", repeat(calls.read(), 32), FRAMEWORKS),
    Workload("jwt", repeat(echo(), 32), FRAMEWORKS, _STREAMABLE, Setup(jwt=True)),
    Workload("jwt-new", calls.with_new_tokens(32), FRAMEWORKS, ("http",), Setup(jwt=True)),
    Workload(
        "model", repeat(calls.place_order(), 32), FRAMEWORKS, ("stdio", "http"), Setup(models=True)
    ),
    Workload("mounted", repeat(echo(), 32), PYTHON, _STREAMABLE, Setup(mounted=True)),
    Workload("session-redis", repeat(echo(), 32), OURS, ("http-session",), Setup(redis=True)),
    Workload("connect", calls.connect, transports=NETWORK, late=True),
    Workload(
        "cold-start",
        calls.cold_start,
        transports=("stdio",),
        apart=True,
        launches=11,
        rounds=1,
        full=("stdio",),
    ),
    _push(1, EVERYWHERE),
    _push(100, NETWORK),
    _push(1000, NETWORK),
    _push(10_000, _SCALE),
    _push(19_000, ("http",)),  # about the most where a process may have 20,000 open files
    _push(50_000, ("http",)),
    *(_push(count, ("http",), redis=True) for count in (1, 100, 1000, 10_000)),
    Workload(
        "stalled",
        push.stalled(1_000_000, 100),
        OURS,
        NETWORK,
        Setup(probes=True),
        fresh=True,
        repeats=1,
    ),
    *(
        Workload(f"size-{mib}m", calls.large(mib), ("mcpwire", "floor"), _FRAMINGS, fresh=True)
        for mib in (1, 10)
    ),
    Workload("among-tools", repeat(echo(), 32), OURS, ("stdio", "http"), _MANY_TOOLS),
    Workload(
        "among-sessions",
        push.among(2000, subscribed=False),
        OURS,
        ("websocket", "http-session"),
        fresh=True,
    ),
    Workload("among-subscribers", push.among(2000, subscribed=True), OURS, _SCALE, fresh=True),
    # A turn on HTTP has so few calls that one garbage collection shows.
    Workload("client-mcpwire", clients.calling("mcpwire", 32), OURS, _FRAMINGS, repeats=7),
    Workload("client-sdk", clients.calling("sdk", 32), OURS, ("stdio", "http", "sse"), repeats=7),
    _events("stream-1000", push.fan_out(1000, events.Ticks), _STREAMS),
    _events("filter-1", events.filtered(1), _STREAMS, OURS),
    _events("filter-1000", events.filtered(1000), _STREAMS),
    _events("filter-5000", events.filtered(5000), _STREAMS, OURS),
    _events("webhook-1", events.webhooks(1, 600), _WEBHOOKS),
    _events("webhook-50", events.webhooks(50, 40), _WEBHOOKS),
    # One round trip at a time depends on how the two processes share the cores, so it is noisy.
    replace(_events("redis-1", events.into_redis(1, 3200), _LOGGED), repeats=15),
    _events("redis-32", events.into_redis(32, 9600), _LOGGED),
    _tasks("1", 1),
    _tasks("32", 32),
    _tasks("worker-1", 1, worker=True),
    _tasks("worker-32", 32, worker=True),
]

CELLS = [
    Cell(workload, transport, server)
    for workload in WORKLOADS
    for transport in workload.transports
    for server in workload.instead.get(transport, workload.servers)
    if speaks(server, transport)
]

_COMPARED = {key for target in targets.SPEED + targets.SCALE for key in target.keys}
_BESIDE_THE_FLOOR = ("echo-32", "cold-start", "push-100", "push-1000")


def _in_full(cell: Cell) -> bool:
    workload, transport, server = cell
    if cell.key in _COMPARED:
        return True
    # The workloads of each extension are run and published apart from the rest.
    if workload.setup.extension or transport not in workload.full:
        return False
    if server in VARIANTS:
        return transport in _SCALE
    return server != "floor" or workload.name in _BESIDE_THE_FLOOR


FULL = [cell for cell in CELLS if _in_full(cell)]
EVENT_WORKLOADS = [workload.name for workload in WORKLOADS if workload.setup.events]
TASK_WORKLOADS = [workload.name for workload in WORKLOADS if workload.setup.tasks]

QUICK_REPEATS = 3
QUICK = [
    cell
    for cell in CELLS
    if cell.key[:2] in (("push-1000", "http"), ("cold-start", "stdio"))
    or (
        cell.workload.name == "echo-32"
        and cell.transport in EVERYWHERE
        and cell.server not in VARIANTS
    )
]
