"""The turns of one workload on one way into anyone's server. They count failures and go on."""

from contextlib import AsyncExitStack
from typing import Protocol

from mcpwire._bench import fanout
from mcpwire._bench.caller import Caller, Message
from mcpwire._bench.link import BenchError, Refused, Unspoken
from mcpwire._bench.load import Mix, Operation, Share, closed_loop, fixed_rate
from mcpwire._bench.meter import Meter, Sample, discounted, measuring
from mcpwire._bench.plan import Audience, Plan, operations, stream_params
from mcpwire._bench.results import Result
from mcpwire._bench.ways import Way
from mcpwire._protocol import codes

# How long subscribers have to hear of a call that has returned.
NOTICE_SECONDS, SECONDS_PER_SUBSCRIBER = 5, 0.002


class Trial(Protocol):
    async def turn(self, caller: Caller, meter: Meter, seconds: float) -> list[Sample]:
        """A sample for each row, which is empty if the row had nothing to measure."""


async def prepare(plan: Plan, way: Way, caller: Caller, rows: list[Result]) -> Trial:
    found = await operations(caller, plan.requests)
    if not (audience := plan.audience):
        return Calls(plan, found, rows)
    stream = await stream_params(caller, audience.topic) if audience.is_event else None
    return FanOut(audience, way, found[0], stream, rows[0])


class Calls:
    def __init__(self, plan: Plan, found: list[Operation], rows: list[Result]) -> None:
        self._plan, self._whole, self._parts = plan, rows[0], rows[1:]
        weights = [request.weight for request in plan.requests]
        self._mix = Mix(list(map(Share, found, weights, self._parts or rows)))

    async def turn(self, caller: Caller, meter: Meter, seconds: float) -> list[Sample]:
        plan, mix = self._plan, self._mix
        try:
            if plan.rate:
                sample = await fixed_rate(caller, mix, meter, rate=plan.rate, seconds=seconds)
            else:
                in_flight = plan.in_flight
                sample = await closed_loop(caller, mix, meter, in_flight=in_flight, seconds=seconds)
        finally:
            if self._parts:
                self._add_up()
        return [sample, *(share.sample(sample) for share in mix.shares if self._parts)]

    def _add_up(self) -> None:
        self._whole.attempts, self._whole.failures = sum(p.attempts for p in self._parts), {}
        for part in self._parts:
            for reason, times in part.failures.items():
                self._whole.count_failure(reason, times)


class FanOut(fanout.Rounds):
    """An operation is one notice to one subscriber, timed from when the call was sent."""

    def __init__(
        self, audience: Audience, way: Way, call: Operation, stream: Message | None, row: Result
    ) -> None:
        self._seconds = NOTICE_SECONDS + audience.count * SECONDS_PER_SUBSCRIBER
        super().__init__(audience.count, self._seconds)
        self._audience, self._way, self._call, self._stream = audience, way, call, stream
        self._row = row
        self._pipe: Caller | None = None
        self._has_delivered = False
        # Whether a notice that nobody is owed is an error. It is not before a turn's first call,
        # nor after a call that failed, which is one already.
        self._is_counting = False

    async def turn(self, caller: Caller, meter: Meter, seconds: float) -> list[Sample]:
        async with AsyncExitStack() as stack:
            if not self._way.has_one_client:
                # Only for this turn, or the next transport's calls would reach these too.
                callers = [self._way.caller() for _ in range(self._audience.count)]
                await stack.enter_async_context(fanout.crowd(callers, self._join, say_goodbye=True))
            elif caller is not self._pipe:
                await self._join(0, caller)
                self._pipe = caller
            await self.run(caller, 0, at_least=1)  # the first notice on a connection costs more
            self.latencies.clear()
            self.idle_seconds = 0
            with measuring(meter, self.latencies) as sample:
                await self.run(caller, seconds, at_least=1)
            self._is_counting = False
        return [discounted(sample, self.idle_seconds)]

    async def _join(self, index: int, caller: Caller) -> None:
        def on_notice(_: object) -> None:
            if self.hear(index):
                self._has_delivered = True
            elif self._is_counting:
                self._row.attempts += 1
                self._row.count_failure("A notice came late, or was one too many for its call.")

        try:
            if self._stream:
                await fanout.open_stream(caller, self._stream, on_notice)
            else:
                await fanout.subscribe(caller, [self._audience.topic.name], on_notice)
        except Refused as error:
            if error.code == codes.METHOD_NOT_FOUND:
                raise Unspoken(f"The server has no such subscriptions ({error})") from None
            raise BenchError(f"A subscription was refused: {error}") from None

    async def trigger(self, publisher: Caller) -> None:
        call, count, before = self._call, self._audience.count, len(self.latencies)
        self._row.attempts += count
        self._is_counting = True
        try:
            call.verify(await publisher.request(call.method, call.params, call.mirrors), 0)
        except BenchError as error:
            if publisher.failure:
                raise
            self._row.count_failure(str(error), count)
            del self.latencies[before:]
            self.waiting, self._is_counting = 0, False

    def missed(self, count: int) -> None:
        reason = f"No notice within {self._seconds:.0f} s of the call."
        self._row.count_failure(reason, count)
        if not self._has_delivered:
            topic = self._audience.topic.label
            raise BenchError(f"{reason} Does the tool announce {topic} to these subscribers?")
