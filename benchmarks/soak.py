"""Wears one server down with calls, cancellations, malformed input and vanishing clients.

Run it with `.venv/bin/python -m benchmarks.soak`. It stays on loopback and ends by itself.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import click
from rich.console import Console
from rich.progress import track

from benchmarks import servers
from benchmarks.calls import echo, read
from benchmarks.launch import Running, Setup, launch
from benchmarks.push import URI, subscribe
from benchmarks.workloads import NETWORK
from mcpwire._bench import process
from mcpwire._bench.caller import ID, Caller, Message, result_of
from mcpwire._bench.http import HttpLink
from mcpwire._bench.link import BenchError
from mcpwire._bench.websocket import TEXT, WebSocketLink, frame

# A vanished client's session stays until it expires, so expiry has to happen within the run.
SETUP = Setup(probes=True, session_idle_seconds=2)
ROUNDS, WARM_UP_ROUNDS = 20, 2
ROUND_SECONDS, SETTLE_SECONDS = 300, 10
CLIENTS, IN_FLIGHT = 2, 8
MAX_GROWTH = 0.10

OPERATIONS = [
    *[echo()] * 90,
    *[echo(tool="steps", progress=servers.STEPS)] * 4,
    *[read()] * 3,
    *[echo(tool="echo_sync")] * 2,
    echo(20_000),
]
MALFORMED = [b'{"jsonrpc":"2.0","id":', b"[]", b"null", b"{}", b"nonsense", b"[" * 5000]


class Client(Caller):
    """Counts the refusals of malformed input, which would end any other caller."""

    def __init__(self, like: Caller) -> None:
        super().__init__(like.link, stateless=like.stateless)
        self.unrefused = 0
        self.progress: Counter[int] = Counter()
        self.begun: dict[int, asyncio.Event] = {}
        self.on_notice = self._on_progress

    def _on_progress(self, notice: Message) -> None:
        token = notice["params"].get("progressToken")
        if token in self.begun:
            self.begun.pop(token).set()
        elif token in self.pending:
            self.progress[token] += 1
        else:
            self.fail(f"A notice that belongs to no request here: {notice}")

    def stray(self, reply: Message) -> None:
        if self.unrefused and "error" in reply and reply.get("id") is None:
            self.unrefused -= 1
        else:
            super().stray(reply)

    def refused(self, status: int, body: bytes) -> None:
        if status == 400:
            self.stray(json.loads(body))
        else:
            super().refused(status, body)

    def fail(self, reason: str) -> None:
        super().fail(reason)
        while self.begun:
            self.begun.popitem()[1].set()

    async def nap(self, seconds: float) -> int:
        """Start a slow call, and return its id once the handler runs."""
        params = {"name": "nap", "arguments": {"seconds": seconds}, "_meta": {"progressToken": ID}}
        id = self.start(self.template("tools/call", params), lambda reply: None)
        await self.begun.setdefault(id, asyncio.Event()).wait()
        if self.failure:
            raise BenchError(self.failure)
        return id


class Vitals(NamedTuple):
    tasks: int
    descriptors: int
    resident_mib: float


class Soak:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()

    async def calls(self, running: Running, count: int) -> None:
        """One client's share of a round. Every reply must be its own request's, and come once."""
        client = Client(running.pipe) if running.pipe else await Client(running.caller()).open()
        templates = {id(each): client.template(each.method, each.params) for each in OPERATIONS}
        left = iter(range(count))

        async def work() -> None:
            replies: asyncio.Queue[Message] = asyncio.Queue()
            for _ in left:
                if (luck := self.random.random()) < 0.01:
                    await self._cancel(running, client)
                elif luck < 0.02:
                    client.unrefused += 1
                    client.link.send(self.random.choice(MALFORMED), b"")
                    self.counts["malformed messages"] += 1
                operation = self.random.choice(OPERATIONS)
                request = client.start(templates[id(operation)], replies.put_nowait)
                result = result_of(await replies.get())
                steps = client.progress.pop(request, 0)
                if not operation.check(result, request) or steps != operation.progress:
                    raise BenchError(f"Wrong reply on {running.transport}: {str(result)[:300]}")
                self.counts["calls"] += 1

        try:
            await asyncio.gather(*(work() for _ in range(IN_FLIGHT)))
            await until(lambda: not client.unrefused or bool(client.failure))
            if client.failure or client.unrefused:
                raise BenchError(client.failure or f"{client.unrefused} refusals never came.")
        finally:
            if running.pipe:
                client.link.listener = running.pipe
            else:
                await client.close()

    async def _cancel(self, running: Running, client: Client) -> None:
        """The call would outlast the run, so one that is not cancelled shows as a task."""
        self.counts["cancellations"] += 1
        if running.transport == "http":  # where hanging up is the way to cancel
            other = await Client(running.caller()).open()
            await other.nap(3600)
            other.link.abort()
        else:
            request = await client.nap(3600)
            del client.pending[request]  # a reply would now be a stray
            client.notify("notifications/cancelled", {"requestId": request})

    async def disconnects(self, running: Running, count: int) -> None:
        """Clients that reset their sockets in mid-call, mid-subscription or mid-message."""
        for _ in range(count):
            client = await Client(running.caller()).open()
            try:
                moment = self.random.randrange(3)
                if moment == 0:
                    # With a session, HTTP lets the call run on.
                    await client.nap(0.05 if running.transport == "http-session" else 3600)
                elif moment == 1:
                    await subscribe(client, [URI], lambda uri: None)
                    client.start(
                        client.template(
                            "tools/call", {"name": "publish", "arguments": {"uri": URI}}
                        ),
                        lambda reply: None,
                    )
                else:
                    await half_a_message(running, client)
            finally:
                client.link.abort()
            self.counts["abrupt disconnects"] += 1


async def half_a_message(running: Running, client: Client) -> None:
    if isinstance(client.link, WebSocketLink):
        client.link.transport.write(frame(TEXT, b" " * 1000)[:500])
        return
    assert isinstance(client.link, HttpLink)
    _, writer = await asyncio.open_connection(process.HOST, running.port)
    writer.write(client.link.post_head + client.link.session + b"Content-Length: 1000\r\n\r\n{")
    await asyncio.sleep(0.001)
    writer.transport.abort()


async def until(condition: Callable[[], bool]) -> None:
    for _ in range(SETTLE_SECONDS * 100):
        if condition():
            return
        await asyncio.sleep(0.01)


async def vitals(running: Running, baseline: Vitals | None = None) -> Vitals:
    """With a baseline, gives the server a while to get back to it."""
    [server] = running.meter.processes
    for _ in range(SETTLE_SECONDS * 5):
        await asyncio.sleep(0.2)
        async with running.connect() as caller:
            result = await caller.request("tools/call", {"name": "tasks", "arguments": {}})
            descriptors = server.num_fds()
        now = Vitals(int(result["content"][0]["text"]), descriptors, running.meter.resident_mib())
        if not baseline or (
            now.tasks <= baseline.tasks and now.descriptors <= baseline.descriptors
        ):
            break
    return now


async def soak(calls: int, disconnects: int, seed: int, console: Console) -> set[str]:
    """Returns what leaked or went wrong. A wrong or lost reply raises."""
    run = Soak(seed)
    async with launch("mcpwire", "stdio", SETUP) as pipe, launch("mcpwire", "http", SETUP) as web:
        network = [replace(web, transport=transport) for transport in NETWORK]
        clients = [pipe, *network * CLIENTS]
        for running in network:  # tasks that start on first use belong to the baseline
            await run.calls(running, 1)
        run.counts.clear()
        baseline = warm = [await vitals(each) for each in (pipe, web)]
        for index in track(range(ROUNDS), "Soaking", console=console, auto_refresh=False):
            async with asyncio.timeout(ROUND_SECONDS), asyncio.TaskGroup() as group:
                for running in clients:
                    group.create_task(run.calls(running, -(-calls // ROUNDS // len(clients))))
                for running in network * CLIENTS:
                    share = -(-disconnects // ROUNDS // len(network * CLIENTS))
                    group.create_task(run.disconnects(running, share))
            if index + 1 == WARM_UP_ROUNDS:
                warm = [await vitals(each) for each in (pipe, web)]

        console.print(", ".join(f"{count:,} {name}" for name, count in run.counts.items()))
        faults = set[str]()
        for running, first, warmed in zip((pipe, web), baseline, warm, strict=True):
            last = await vitals(running, first)
            growth = last.resident_mib / warmed.resident_mib - 1
            console.print(
                f"{'stdio' if running.pipe else 'network'} server: "
                f"tasks {first.tasks} -> {last.tasks}, "
                f"descriptors {first.descriptors} -> {last.descriptors}, "
                f"memory {warmed.resident_mib:.1f} -> {last.resident_mib:.1f} MiB ({growth:+.1%})"
            )
            checks = {
                "tasks": last.tasks <= first.tasks,
                "descriptors": last.descriptors <= first.descriptors,
                "memory": growth < MAX_GROWTH,
            }
            faults |= {name for name, held in checks.items() if not held}
            running.log.seek(0)
            if b"Traceback" in (log := running.log.read()):
                faults.add("traceback")
                console.out(log[log.index(b"Traceback") :][:4000].decode(errors="replace"))
    return faults


@click.command()
@click.option("--calls", default=1_000_000, type=click.IntRange(1), show_default=True)
@click.option("--disconnects", default=20_000, type=click.IntRange(0), show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(calls: int, disconnects: int, seed: int) -> None:
    """Check that no reply is lost or misrouted, and that nothing leaks."""
    console = Console(highlight=False, soft_wrap=True)
    faults = process.run(soak(calls, disconnects, seed, console))
    console.print(f"Failed: {', '.join(sorted(faults))}." if faults else "Passed.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
