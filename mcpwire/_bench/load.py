"""Repeats requests, with a fixed number in flight or at a fixed rate, and checks each reply."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

from mcpwire._bench.caller import REPLY_SECONDS, Caller, Message, result_of
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Meter, Sample, discounted, measuring, percentiles
from mcpwire._bench.results import Result
from mcpwire._protocol.headers import Mirrors

# Timers fire up to a millisecond late, so the last stretch before an arrival is spent polling.
POLL_SECONDS = 0.002
MAX_BACKLOG = 1000


@dataclass(frozen=True)
class Operation:
    method: str
    params: Message
    check: Callable[[Message, int], bool]
    """Whether this is the right result for the request with this id."""
    progress: int = 0
    """How many progress notifications must come before the result."""
    mirrors: Mirrors = field(default_factory=dict)
    """Which arguments also go in headers."""

    def verify(self, result: Message, id: int) -> None:
        try:
            if not self.check(result, id):
                raise BenchError(f"Wrong result: {str(result)[:300]}")
        except (LookupError, TypeError):
            raise BenchError(f"Malformed result: {str(result)[:300]}") from None


@dataclass
class Share:
    """One operation of a mix."""

    operation: Operation
    weight: int
    result: Result
    """Where its attempts and failures are counted."""
    latencies: list[float] = field(default_factory=list)
    """Of its successes in the latest turn."""

    def sample(self, whole: Sample) -> Sample:
        """Its part of the latest turn. CPU time cannot be split between operations."""
        if not (count := len(self.latencies)):
            return {}
        rate = whole["per_second"] * count / whole["operations"]
        bound = {"generator_bound": whole["generator_bound"]}
        return {"operations": count, "per_second": rate, **percentiles(self.latencies), **bound}


class Mix:
    """Operations by weight. Their failures are counted, where a bare operation's ends the run."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self.shares = shares
        # Evenly spread and carried from turn to turn, so that even a short run has the proportions.
        slots = sorted(
            ((step + 0.5) / share.weight, index)
            for index, share in enumerate(shares)
            for step in range(share.weight)
        )
        self.order = itertools.cycle([index for _, index in slots])


class _Run(ABC):
    def __init__(self, caller: Caller, refill_until: float) -> None:
        self._caller, self._refill_until = caller, refill_until
        self._drained = asyncio.Event()
        self.started: dict[int, float] = {}
        self.latencies: list[float] = []
        self.failure = ""
        self.idle_seconds = 0.0
        """Time spent only in waiting for replies that never came."""

    @abstractmethod
    def start(self, due: float) -> None: ...

    def _carry_on(self, now: float) -> None:
        if now < self._refill_until and not self.failure:
            self.start(now)
        elif not self.started:
            self._drained.set()

    def _give_up(self) -> None:
        self.failure = self.failure or f"{len(self.started)} requests got no reply."

    async def finish(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds + REPLY_SECONDS):
                while self.started:
                    self._drained.clear()
                    await self._drained.wait()
        except TimeoutError:
            self._give_up()
        if self.failure:
            raise BenchError(self.failure)


class _StrictRun(_Run):
    def __init__(self, caller: Caller, operation: Operation, refill_until: float) -> None:
        super().__init__(caller, refill_until)
        self._operation = operation
        self._template = caller.template(operation.method, operation.params, operation.mirrors)
        self._progress: Counter[int] = Counter()
        caller.on_notice = self._on_notice

    def start(self, due: float) -> None:
        self.started[self._caller.start(self._template, self._on_reply)] = due

    def _on_notice(self, notice: Message) -> None:
        if notice["method"] == "notifications/progress":
            self._progress[notice["params"]["progressToken"]] += 1

    def _on_reply(self, reply: Message) -> None:
        now, id = perf_counter(), reply["id"]
        self.latencies.append(now - self.started.pop(id))
        try:
            self._operation.verify(result_of(reply), id)
            if (steps := self._progress.pop(id, 0)) != self._operation.progress:
                raise BenchError(f"{steps} of {self._operation.progress} progress notices came.")
        except BenchError as error:
            self.failure = self.failure or str(error)
        self._carry_on(now)


class _MixedRun(_Run):
    """Only successes are timed, so that a quick refusal flatters no figure."""

    def __init__(self, caller: Caller, mix: Mix, refill_until: float) -> None:
        super().__init__(caller, refill_until)
        self._mix = mix
        operations = [share.operation for share in mix.shares]
        self._templates = [caller.template(o.method, o.params, o.mirrors) for o in operations]
        self._shares: dict[int, Share] = {}
        self._last_reply = perf_counter()
        for share in mix.shares:
            share.latencies.clear()

    def start(self, due: float) -> None:
        index = next(self._mix.order)
        id = self._caller.start(self._templates[index], self._on_reply)
        self.started[id], self._shares[id] = due, self._mix.shares[index]
        self._shares[id].result.attempts += 1

    def _on_reply(self, reply: Message) -> None:
        now, id = perf_counter(), reply["id"]
        if (share := self._shares.pop(id, None)) is None:
            return  # it was given up
        latency, self._last_reply = now - self.started.pop(id), now
        try:
            share.operation.verify(result_of(reply), id)
        except BenchError as error:
            share.result.count_failure(str(error))
            self.failure = self._caller.failure  # only a lost connection ends the run
        else:
            self.latencies.append(latency)
            share.latencies.append(latency)
        self._carry_on(now)

    def _give_up(self) -> None:
        self.idle_seconds = perf_counter() - max(self._last_reply, self._refill_until)
        while self._shares:
            id, share = self._shares.popitem()
            share.result.count_failure(f"No reply in {REPLY_SECONDS} s.")
            # Or it would weigh on later turns.
            self._caller.cancel(id)


def _run(caller: Caller, work: Operation | Mix, refill_until: float = 0) -> _Run:
    if isinstance(work, Mix):
        return _MixedRun(caller, work, refill_until)
    return _StrictRun(caller, work, refill_until)


async def closed_loop(
    caller: Caller, operation: Operation | Mix, meter: Meter, *, in_flight: int, seconds: float
) -> Sample:
    """Each reply starts the next request."""
    run = _run(caller, operation, refill_until=perf_counter() + seconds)
    with measuring(meter, run.latencies) as sample:
        for _ in range(in_flight):
            run.start(perf_counter())
        await run.finish(seconds)
    return discounted(sample, run.idle_seconds)


async def fixed_rate(
    caller: Caller, operation: Operation | Mix, meter: Meter, *, rate: float, seconds: float
) -> Sample:
    """Latency counts from when a request was due, so a stall is charged to all that it delays."""
    run = _run(caller, operation)
    lateness: list[float] = []
    with measuring(meter, run.latencies) as sample:
        begin = perf_counter()
        for index in range(max(1, round(rate * seconds))):
            due = begin + index / rate
            while (wait := due - perf_counter()) > 0:
                await asyncio.sleep(max(0, wait - POLL_SECONDS))
            lateness.append(-wait)
            run.start(due)
            await asyncio.sleep(0)
            if len(run.started) > MAX_BACKLOG:
                raise BenchError(f"Over {MAX_BACKLOG} requests are waiting at {rate:g} a second.")
            if run.failure or perf_counter() > begin + 2 * seconds:
                break
        await run.finish(0)
        # Polling makes CPU time say nothing here; what counts is keeping to the schedule.
        if run.latencies:
            sample["generator_bound"] = float(median(lateness) > median(run.latencies) / 4)
    return discounted(sample, run.idle_seconds)
