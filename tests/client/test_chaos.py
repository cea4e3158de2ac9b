"""Clients of every kind on three workers, under a seeded run of cuts, kills and Redis faults."""

import asyncio
import contextlib
import itertools
import os
import random
import time
from collections import Counter

import pytest

from mcpwire import Client, ConnectionClosedError, MCPError, Server
from tests.client import chaotic
from tests.client.network import Proxy
from tests.client.test_client import ERAS, URLS
from tests.deployment.cluster import Cluster, kill
from tests.support import MCPWIRE, PATIENCE, launched, until

pytestmark = pytest.mark.anyio

FAULTS = ["cut", "cut", "kill", "terminate", "frozen", "killed"]
URI = "value://now"


class Storm(Cluster):
    def __init__(self, folder):
        super().__init__()
        self.runs, self._value, self.workers, self.everyone = (
            folder / "runs",
            folder / "value",
            [],
            [],
        )
        self.publisher = Server("chaotic", redis=self.url)

    def add_worker(self):
        variables = {"RUNS": str(self.runs), "VALUE": str(self._value), "MCPWIRE_REDIS": self.url}
        worker = self.enter_context(
            launched(*MCPWIRE, "serve", chaotic.__file__, "--port", "{port}", **variables)
        )
        self.callback(kill, worker)
        self.workers.append(worker)
        self.everyone.append(worker)

    def change(self, value):
        (draft := self._value.with_name("draft")).symlink_to(value)
        draft.replace(self._value)
        self.publisher.notify_updated(URI)

    def strike(self, fault, chance):
        """It blocks, so it runs in a thread."""
        if fault in ("frozen", "killed"):
            with self.outage(fault):
                time.sleep(chance.uniform(0.3, 2.5))
            return
        victim = self.workers.pop(chance.randrange(len(self.workers)))
        kill(victim) if fault == "kill" else victim.process.terminate()
        self.add_worker()


def echo(client, params):
    return {"action": "accept", "content": {"word": params.message}}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(int(os.getenv("CHAOS_SEEDS", "1"))))
async def test_every_call_ends_none_runs_twice_and_every_watcher_catches_up(seed, tmp_path):
    chance, numbers, calm = random.Random(seed), itertools.count(), asyncio.Event()
    answered, not_run, seen = set(), set(), {}

    async def call_once(client, own):
        tag, steps, heard = f"call-{next(numbers)}", own.choice([0, 0, 3, 15]), []
        arguments = {"tag": tag, "steps": steps, "asks": own.random() < 0.2}
        try:
            result = await client.call_tool(
                "work", arguments, 2 * PATIENCE, lambda *step: heard.append(step)
            )
        except (MCPError, ConnectionClosedError) as error:
            if not error.may_have_run:
                not_run.add(tag)
            return
        if not result.is_error:
            assert (result.text, heard) == (tag, [(n + 1, steps, tag) for n in range(steps)])
            answered.add(tag)

    async def keep_calling(client, own):
        while not calm.is_set():
            await call_once(client, own)
            await asyncio.sleep(own.uniform(0, 0.2))

    async def keep_watching(contents, key):
        async for _, result in contents:
            seen[key] = result.text

    with Storm(tmp_path) as storm:
        storm.start_redis()
        storm.change("first")
        for _ in range(3):
            storm.add_worker()
        async with contextlib.AsyncExitStack() as stack:
            proxy = await stack.enter_async_context(
                Proxy([each.port for each in storm.workers], seed)
            )
            kinds, clients, watches = [*itertools.product(URLS.values(), ERAS)], [], []
            for url, mode in kinds:
                client = Client(url.format(proxy.address), mode=mode, elicitation_callback=echo)
                clients.append(await stack.enter_async_context(client))
                watches.append(await stack.enter_async_context(client.watch(URI)))
            async with asyncio.TaskGroup() as tasks:
                watchers = [
                    tasks.create_task(keep_watching(*each))
                    for each in zip(watches, kinds, strict=True)
                ]
                for client in clients:
                    tasks.create_task(keep_calling(client, random.Random(chance.random())))
                for number, fault in enumerate(chance.sample(FAULTS, len(FAULTS))):
                    await asyncio.sleep(chance.uniform(0.2, 0.8))
                    own, value = random.Random(chance.random()), f"during {fault} {number}"
                    asyncio.get_running_loop().call_later(own.uniform(0, 0.2), storm.change, value)
                    if fault == "cut":
                        proxy.cut(0.6)
                    else:
                        await asyncio.to_thread(storm.strike, fault, own)
                    proxy.ports = [each.port for each in storm.workers]
                    await until(lambda value=value: seen == dict.fromkeys(kinds, value))
                calm.set()
                for watcher in watchers:
                    watcher.cancel()
        assert [each.output for each in storm.everyone if "Traceback" in each.output] == []

    runs = Counter(storm.runs.read_text().split())
    assert set(runs.values()) == {1} and answered <= runs.keys() and not_run.isdisjoint(runs)
    assert len(answered) > 3 * len(kinds)
