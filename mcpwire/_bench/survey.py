"""Measures anyone's server: one workload, on each way in that the server has."""

from contextlib import AsyncExitStack
from typing import NamedTuple

from mcpwire._bench import process, trials
from mcpwire._bench.caller import Caller
from mcpwire._bench.link import BenchError, Unspoken
from mcpwire._bench.meter import Meter
from mcpwire._bench.plan import Plan
from mcpwire._bench.results import Result
from mcpwire._bench.stdio import StdioLink
from mcpwire._bench.ways import Way, entered

WARM_UP = 0.3  # of a repeat's time
# So many failures without one success end a row, once it has had a turn past its warm-up.
HOPELESS = 100
# For a turn's last replies, and a token whose lifetime was rounded down.
_SPARE_SECONDS = 2


class Survey(NamedTuple):
    results: list[Result]
    left_out: dict[str, str]
    """The ways that the server turned out not to have, and what showed it."""


async def survey(ways: list[Way], plan: Plan) -> Survey:
    """The ways take turns, so that a slow spell of the machine falls on all alike."""
    async with AsyncExitStack() as stack:
        subjects = [_Subject(way, plan, stack) for way in ways]
        for turn in range(1 + plan.repeats):
            for subject in subjects:
                await subject.take_turn(is_warm_up=not turn)
    for subject in subjects:
        subject.conclude()
    return Survey(
        [row for subject in subjects if not subject.lack for row in subject.rows],
        {subject.way.name: subject.lack for subject in subjects if subject.lack},
    )


class _Subject:
    """One way's connection. It is opened again, between turns, when its token is replaced."""

    _meter: Meter

    def __init__(self, way: Way, plan: Plan, stack: AsyncExitStack) -> None:
        self.way, self._plan = way, plan
        # The target goes unnamed: results get shared, and a URL or a command can hold a secret.
        self.rows = [Result(workload, way.name, "target") for workload in plan.workloads()]
        self.lack = ""
        self._is_over = False
        self._held = AsyncExitStack()
        stack.push_async_callback(self._held.aclose)
        self._caller: Caller | None = None
        self._credentials: object = None
        self._trial: trials.Trial | None = None

    async def take_turn(self, *, is_warm_up: bool) -> None:
        if self._is_over:
            return
        seconds = self._plan.seconds * (WARM_UP if is_warm_up else 1)
        try:
            caller = await self._ready(seconds)
            if self._trial is None:
                self._trial = await trials.prepare(self._plan, self.way, caller, self.rows)
            samples = await self._trial.turn(caller, self._meter, seconds)
        except BenchError as error:
            self._end(error, is_warm_up)
            return
        if is_warm_up:
            return
        for row, sample in zip(self.rows, samples, strict=True):
            row.samples += [sample] if sample else []
        self._is_over = self.rows[0].error_rate == 1 and self.rows[0].attempts >= HOPELESS

    def _end(self, error: BenchError, is_warm_up: bool) -> None:
        self._is_over, reason = True, str(error)
        has_died = self._caller is None or self._caller.failure
        if has_died and self.way.log:
            reason = f"{reason} {process.last_words(self.way.log)}".strip()
        if isinstance(error, Unspoken) and is_warm_up:
            self.lack = str(error)
            return
        for row in self.rows:
            row.error = reason

    def conclude(self) -> None:
        for row in self.rows:
            has_figures = any(sample["operations"] for sample in row.samples)
            if row.failures and not (has_figures or row.error):
                row.error = row.reasons()

    async def _ready(self, seconds: float) -> Caller:
        way, audience = self.way, self._plan.audience
        seconds += _SPARE_SECONDS + (
            audience.count * trials.SECONDS_PER_SUBSCRIBER if audience else 0
        )
        credentials = await way.prepare(seconds) if way.prepare else None
        if self._caller is None or credentials != self._credentials:
            await self._held.aclose()
            caller = await self._held.enter_async_context(entered(way))
            pid = caller.link.pid if isinstance(caller.link, StdioLink) else way.pid
            self._meter = Meter(pid) if pid else Meter()
            self._caller, self._credentials = caller, credentials
        return self._caller
