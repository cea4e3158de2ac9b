"""Measurements of the Events extension. They count events that arrived, never those emitted."""

import asyncio
import base64
import hmac
import secrets
import time
from collections.abc import Callable
from typing import Any, cast

import httptools
import orjson
import redis

from benchmarks.calls import WARM_UP, Measure
from benchmarks.launch import Running
from benchmarks.push import Rounds, crowd
from benchmarks.servers.events import LETTER, TEXT, TICK
from mcpwire._bench.caller import REPLY_SECONDS, Caller, Message
from mcpwire._bench.fanout import open_stream
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample, measuring
from mcpwire._bench.process import HOST

HEARTBEAT_MS = 5000


async def stream(
    caller: Caller, name: str, arguments: Message, on_event: Callable[[Message], None]
) -> None:
    """Open an `events/stream`, and return once the server has agreed to the heartbeat."""
    params = {"name": name, "arguments": arguments, "heartbeatMs": HEARTBEAT_MS}
    granted = await open_stream(caller, params, on_event)
    if granted.get("heartbeatMs") != HEARTBEAT_MS:
        raise BenchError(f"The stream was not granted as asked: {granted}")


class Ticks(Rounds):
    """Every stream wants every event."""

    async def join(self, index: int, caller: Caller) -> None:
        def on_event(data: Message) -> None:
            self.arrived(index, caller, data, {"number": self.round, "text": TEXT})

        await stream(caller, TICK, {}, on_event)

    def call(self) -> Message:
        return {"name": "tick", "arguments": {"number": self.round}}


class Letters(Rounds):
    """Each stream has a filter of its own, and every event is for the last of them."""

    def __init__(self, count: int) -> None:
        super().__init__(1)
        self._to = str(count - 1)

    async def join(self, index: int, caller: Caller) -> None:
        def on_event(data: Message) -> None:
            self.arrived(0, caller, data, {"number": self.round, "text": TEXT, "to": str(index)})

        await stream(caller, LETTER, {"to": str(index)}, on_event)

    def call(self) -> Message:
        return {"name": "write", "arguments": {"number": self.round, "to": self._to}}


def filtered(count: int) -> Measure:
    """An operation is one event, which one stream of `count` wants."""

    async def measure(running: Running, seconds: float) -> Sample:
        rounds = Letters(count)
        # Streams that open together beat together, so a shorter turn could miss every heartbeat.
        seconds = max(seconds, HEARTBEAT_MS / 1000)
        async with crowd(running, count, rounds.join), running.connect() as publisher:
            await rounds.run(publisher, seconds * WARM_UP, at_least=1)
            rounds.latencies.clear()
            with measuring(running.meter, rounds.latencies) as sample:
                await rounds.run(publisher, seconds, at_least=3)
        return sample

    return measure


async def burst(caller: Caller, numbers: range, at_once: int = 1) -> None:
    arguments = {"first": numbers.start, "count": len(numbers), "at_once": at_once}
    result = await caller.request("tools/call", {"name": "burst", "arguments": arguments})
    if result.get("isError"):
        raise BenchError(f"Emitting failed: {result['content']}")


class Inbox:
    """Expects each event once at each path, in any order, and signed with its key."""

    def __init__(self, count: int) -> None:
        self.paths = [f"/hook/{index}" for index in range(count)]
        self.key = secrets.token_bytes(32)
        self.latencies: list[float] = []
        self._owed: set[tuple[str, int]] = set()
        self._began = 0.0
        self._failure = ""
        self._complete = asyncio.Event()

    def answer(self, path: str, headers: dict[bytes, bytes], body: bytes) -> bytes:
        signed = b".".join((headers[b"webhook-id"], headers[b"webhook-timestamp"], body))
        signature = b"v1," + base64.b64encode(hmac.digest(self.key, signed, "sha256"))
        message = orjson.loads(body)
        if signature != headers[b"webhook-signature"]:
            raise BenchError("Its signature is wrong.")
        if message.get("type") == "verification":
            return orjson.dumps({"challenge": message["challenge"]})
        if message["data"]["text"] != TEXT:
            raise BenchError("Its text is wrong.")
        if (delivery := (path, message["data"]["number"])) not in self._owed:
            raise BenchError("It came before. On a busy machine a POST times out and is repeated.")
        self._owed.remove(delivery)
        self.latencies.append(time.perf_counter() - self._began)
        if not self._owed:
            self._complete.set()
        return b""

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._complete.set()

    async def run(self, publisher: Caller, numbers: range) -> None:
        self._owed = {(path, number) for path in self.paths for number in numbers}
        self._complete.clear()
        self._began = time.perf_counter()
        await burst(publisher, numbers)
        try:
            await asyncio.wait_for(self._complete.wait(), REPLY_SECONDS)
        except TimeoutError:
            self.fail(f"{len(self._owed)} webhook deliveries never came.")
        if self._failure:
            raise BenchError(self._failure)


class Receiver(asyncio.Protocol):
    """One connection to the inbox. The `on_*` methods are httptools' callbacks."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._inbox.fail(f"An unexpected webhook delivery: {error.__context__ or error}")

    def on_message_begin(self) -> None:
        self._path, self._headers, self._body = b"", dict[bytes, bytes](), b""

    def on_url(self, part: bytes) -> None:
        self._path += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        body = self._inbox.answer(self._path.decode(), self._headers, self._body)
        self._transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )


def webhooks(subscriptions: int, count: int) -> Measure:
    """An operation is one POST, of a burst of `count` events to each subscription."""
    warm_up = range(int(count * WARM_UP))

    async def measure(running: Running, seconds: float) -> Sample:
        inbox, loop = Inbox(subscriptions), asyncio.get_running_loop()
        secret = "whsec_" + base64.b64encode(inbox.key).decode()
        receiver = await loop.create_server(
            lambda: Receiver(inbox), HOST, 0, ssl=running.receiver_tls, backlog=1024
        )
        origin = f"https://{HOST}:{receiver.sockets[0].getsockname()[1]}"
        try:
            async with running.connect() as caller:
                for path in inbox.paths:
                    delivery = {"mode": "webhook", "url": origin + path, "secret": secret}
                    params = {"name": TICK, "arguments": {}, "delivery": delivery}
                    await caller.request("events/subscribe", params)
                await inbox.run(caller, warm_up)
                inbox.latencies.clear()
                with measuring(running.meter, inbox.latencies) as sample:
                    await inbox.run(caller, range(warm_up.stop, warm_up.stop + count))
        finally:
            receiver.close()
        return sample

    return measure


def stored(url: str) -> list[int]:
    """The numbers of the events in Redis. Both servers keep each as JSON in a stream's entry."""
    client: Any
    with redis.Redis.from_url(url) as client:
        entries = (e for key in client.scan_iter(_type="stream") for _, e in client.xrange(key))
        return [orjson.loads(e[b"event"])["data"]["number"] for e in entries if b"event" in e]


def into_redis(at_once: int, count: int) -> Measure:
    """An operation is one emit, of a burst of `count`. Nobody subscribes."""
    warm_up = range(int(count * WARM_UP))
    timed = range(warm_up.stop, warm_up.stop + count)

    async def measure(running: Running, seconds: float) -> Sample:
        async with running.connect() as caller:
            await burst(caller, warm_up, at_once)
            with measuring(running.meter, [0.0] * count) as sample:
                await burst(caller, timed, at_once)
        if (found := sorted(stored(running.redis_url))) != [*warm_up, *timed]:
            raise BenchError(f"Redis holds {len(found)} events, not the {timed.stop} emitted.")
        # Single emits are not timed, so there are no latencies.
        return {figure: value for figure, value in sample.items() if not figure.endswith("_ms")}

    return measure
