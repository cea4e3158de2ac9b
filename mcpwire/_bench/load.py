"""Repeats one request, with a fixed number in flight or at a fixed rate, and checks each reply."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from mcpwire._bench.caller import REPLY_SECONDS, Caller, Message, result_of
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Meter, Sample, measuring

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


class _Run:
    def __init__(self, caller: Caller, operation: Operation, refill_until: float = 0) -> None:
        self._caller, self._operation, self._refill_until = caller, operation, refill_until
        self._template = caller.template(operation.method, operation.params)
        self._progress: Counter[int] = Counter()
        self._drained = asyncio.Event()
        self.started: dict[int, float] = {}
        self.latencies: list[float] = []
        self.failure = ""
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
            if not self._operation.check(result_of(reply), id):
                raise BenchError(f"Wrong result: {str(reply['result'])[:300]}")
            if (steps := self._progress.pop(id, 0)) != self._operation.progress:
                raise BenchError(f"{steps} of {self._operation.progress} progress notices came.")
        except BenchError as error:
            self.failure = self.failure or str(error)
        except (LookupError, TypeError):
            self.failure = self.failure or f"Malformed result: {str(reply)[:300]}"
        if now < self._refill_until and not self.failure:
            self.start(now)
        elif not self.started:
            self._drained.set()

    async def finish(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds + REPLY_SECONDS):
                while self.started:
                    self._drained.clear()
                    await self._drained.wait()
        except TimeoutError:
            self.failure = self.failure or f"{len(self.started)} requests got no reply."
        if self.failure:
            raise BenchError(self.failure)


async def closed_loop(
    caller: Caller, operation: Operation, meter: Meter, *, in_flight: int, seconds: float
) -> Sample:
    """Each reply starts the next request."""
    run = _Run(caller, operation, refill_until=perf_counter() + seconds)
    with measuring(meter, run.latencies) as sample:
        for _ in range(in_flight):
            run.start(perf_counter())
        await run.finish(seconds)
    return sample


async def fixed_rate(
    caller: Caller, operation: Operation, meter: Meter, *, rate: float, seconds: float
) -> Sample:
    """Latency counts from when a request was due, so a stall is charged to all that it delays."""
    run = _Run(caller, operation)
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
        sample["generator_bound"] = float(median(lateness) > median(run.latencies) / 4)
    return sample
