"""Measurements with subscribers. They count notices that arrived, never those published."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.calls import WARM_UP, Measure, echo, repeat
from benchmarks.launch import Running, peak_mib
from mcpwire._bench import fanout
from mcpwire._bench.caller import REPLY_SECONDS, Caller, Message
from mcpwire._bench.fanout import subscribe as subscribe
from mcpwire._bench.http import Connection, HttpLink
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample, measuring
from mcpwire._bench.websocket import WebSocketLink

URI = "bench://document"


@asynccontextmanager
async def crowd(running: Running, count: int, prepare: fanout.Join) -> AsyncIterator[None]:
    """Holds `count` clients, each with a connection of its own."""
    if running.pipe:
        await prepare(0, running.pipe)
        yield
        return
    async with fanout.crowd([running.caller() for _ in range(count)], prepare):
        yield


class Rounds(fanout.Rounds):
    """Any notice that is missing, wrong or repeated fails the measurement."""

    def __init__(self, count: int) -> None:
        super().__init__(count, REPLY_SECONDS)

    async def join(self, index: int, caller: Caller) -> None:
        await subscribe(caller, [URI], lambda uri: self.arrived(index, caller, uri, URI))

    def call(self) -> Message:
        return {"name": "publish", "arguments": {"uri": URI}}

    def arrived(self, index: int, caller: Caller, found: object, expected: object) -> None:
        if not self.hear(index) or found != expected:
            caller.fail(f"An unexpected notice for {found}.")

    async def trigger(self, publisher: Caller) -> None:
        await publisher.request("tools/call", self.call())

    def missed(self, count: int) -> None:
        raise BenchError(f"{count} subscribers missed an update.")


def fan_out(count: int, kind: type[Rounds] = Rounds) -> Measure:
    """An operation is one delivery. Memory per subscriber means something in a fresh process."""

    async def measure(running: Running, seconds: float) -> Sample:
        rounds = kind(count)
        before = running.meter.resident_mib()
        async with crowd(running, count, rounds.join), running.publisher.connect() as publisher:
            # V8 needs some ten thousand deliveries to reach its speed.
            warm_up = 2 if running.server == "typescript" else WARM_UP
            await rounds.run(publisher, seconds * warm_up, at_least=1)
            rounds.latencies.clear()
            with measuring(running.meter, rounds.latencies) as sample:
                await rounds.run(publisher, seconds, at_least=3)
        if count >= 1000:
            sample["subscriber_kib"] = (sample["resident_mib"] - before) * 1024 / count
        return sample

    return measure


def among(count: int, *, subscribed: bool) -> Measure:
    """The usual echo, while many other clients sit idle."""

    async def prepare(index: int, caller: Caller) -> None:
        if subscribed:
            await subscribe(caller, [URI], lambda uri: None)
        elif isinstance(caller.link, HttpLink):
            caller.link.trim()

    async def measure(running: Running, seconds: float) -> Sample:
        async with crowd(running, count, prepare):
            return await repeat(echo(), 32)(running, seconds)

    return measure


def stalled(updates: int, uri_count: int) -> Measure:
    """One subscriber stops reading. Another must still hear the last change of every URI."""
    uris = [f"bench://item/{index}" for index in range(uri_count)]

    async def measure(running: Running, seconds: float) -> Sample:
        heard = dict.fromkeys(uris, 0.0)
        delivered = 0

        def on_update(uri: str) -> None:
            nonlocal delivered
            delivered += 1
            heard[uri] = time.monotonic()  # the same clock in every process

        stuck = await running.caller().open()
        try:
            await subscribe(stuck, uris, lambda uri: None)
            stop_reading(stuck)
            async with running.connect() as healthy, running.connect() as publisher:
                await subscribe(healthy, uris, on_update)
                before, begin = running.meter.resident_mib(), time.monotonic()
                # In parts, so that no one call comes near the reply deadline.
                arguments = {"uris": uris, "sweeps": updates // uri_count // 10}
                for _ in range(10):
                    call = {"name": "burst", "arguments": arguments}
                    result = await publisher.request("tools/call", call)
                last_change = float(result["content"][0]["text"])
                while behind := sum(when < last_change for when in heard.values()):
                    if time.monotonic() > last_change + REPLY_SECONDS:
                        raise BenchError(f"The last change of {behind} URIs was never heard.")
                    await asyncio.sleep(0.01)
                return {
                    "operations": delivered,
                    "per_second": delivered / (max(heard.values()) - begin),
                    "growth_mib": peak_mib(running) - before,
                }
        finally:
            stuck.link.abort()

    return measure


def stop_reading(caller: Caller) -> None:
    holder = caller.link.stream if isinstance(caller.link, HttpLink) else caller.link
    assert isinstance(holder, WebSocketLink | Connection)
    holder.transport.pause_reading()
    # Or the kernel would soak up megabytes on the stalled reader's behalf.
    holder.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
