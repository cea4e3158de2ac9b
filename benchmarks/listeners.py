"""Push to subscribers that stay between turns, so that two servers' turns can be back to back."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from benchmarks.calls import Measure
from benchmarks.launch import Running
from benchmarks.push import Rounds, crowd
from mcpwire._bench.meter import Sample, measuring

Hold = Callable[[Running], AbstractAsyncContextManager[Measure]]
"""Prepares a process of its own, and yields what measures a turn on it."""

JIT_DELIVERIES = 10_000  # V8 needs about so many to reach its speed
# In fewer, whether one collection of garbage falls in the turn decides a Python peer's figure.
TURN_DELIVERIES = 3000


def standing(count: int) -> Hold:
    """An operation is one delivery. The first turn also has the memory for a subscriber."""

    @asynccontextmanager
    async def hold(running: Running) -> AsyncIterator[Measure]:
        rounds, before, first = Rounds(count), running.meter.resident_mib(), True

        async def measure(running: Running, seconds: float) -> Sample:
            nonlocal first
            async with running.publisher.connect() as publisher:
                if first:
                    warm_up = JIT_DELIVERIES // count if running.server == "typescript" else 0
                    await rounds.run(publisher, 0, at_least=max(1, warm_up))
                rounds.latencies.clear()
                with measuring(running.meter, rounds.latencies) as sample:
                    await rounds.run(publisher, seconds, at_least=-(-TURN_DELIVERIES // count))
            if first:
                sample["subscriber_kib"] = (sample["resident_mib"] - before) * 1024 / count
            first = False
            return sample

        async with crowd(running, count, rounds.join):
            yield measure

    return hold
