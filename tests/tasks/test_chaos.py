"""Three workers, under a seeded run of kills, SIGTERMs and pauses of Redis."""

import asyncio
import contextlib
import os
import random

import pytest

from mcpwire import ConnectionClosedError, MCPError
from tests.deployment.cluster import kill
from tests.support import until
from tests.tasks.support import LEASE, client_of, outcome, yes

pytestmark = pytest.mark.anyio
FAULTS = ["kill", "terminate", "pause"] * 3
LIMITS = {"MCPWIRE_MAX_RUNNING_TASKS": "4", "MCPWIRE_SHUTDOWN_GRACE": "0.5"}


@pytest.mark.timeout(240)
@pytest.mark.parametrize("seed", range(int(os.getenv("CHAOS_SEEDS", "2"))))
async def test_no_task_is_stuck_or_lost_and_none_runs_twice_without_retries(farm, seed):
    faults, calls = random.Random(seed), random.Random(f"calls {seed}")
    web = farm.web("--no-tasks")
    workers = [await farm.worker(**LIMITS) for _ in range(3)]
    everyone, accepted, refused = [web, *workers], {}, []

    async def keep_calling():
        for number in range(1000):
            tool = calls.choice(["once", "again"])
            name, seconds = f"{tool}-{number}", calls.choice([0, 0.1, 0.5, 2])
            arguments = {"name": name, "seconds": seconds, "ask": calls.random() < 0.2}
            try:
                task = await ours.start_tool(tool, arguments)
                accepted[name] = asyncio.create_task(outcome(task))
            except (MCPError, ConnectionClosedError):
                refused.append(name)
            await asyncio.sleep(calls.uniform(0, 0.25))
            if calm.is_set():
                return

    async with client_of(web, elicitation_callback=yes) as ours:
        calm, sure_victims = asyncio.Event(), iter(["again", "once"])
        caller = asyncio.create_task(keep_calling())
        for fault in faults.sample(FAULTS, len(FAULTS)):
            await asyncio.sleep(faults.uniform(0.2, 1.5))
            if fault == "pause":
                with farm.cluster.outage("frozen"):
                    await asyncio.sleep(faults.uniform(0.5, 1.5 * LEASE))
                continue
            victim = workers[faults.randrange(3)]
            if fault == "kill" and (tool := next(sure_victims, None)):
                # Chance alone may spare every task of a kind.
                name = f"{tool}-sure"
                task = await ours.start_tool(tool, {"name": name, "seconds": 2, "ask": False})
                accepted[name] = asyncio.create_task(outcome(task))
                await until(lambda name=name: farm.noted("began", name))
                pid = farm.noted("began", name)[0]
                victim = next((each for each in workers if each.process.pid == pid), victim)
            workers.remove(victim)
            kill(victim) if fault == "kill" else victim.process.terminate()
            workers.append(await farm.worker(**LIMITS))
            everyone.append(workers[-1])
        calm.set()
        await caller
        outcomes = dict(zip(accepted, await asyncio.gather(*accepted.values()), strict=True))

    stopped = {each.process.pid for each in everyone[1:] if each not in workers}
    for name, result in outcomes.items():
        runs, most = farm.noted("began", name), 1 if name.startswith("once") else 3
        assert len(runs) <= most, name
        # Only a worker that was stopped loses a task, and a result is of the last run.
        assert set(runs[:-1]) <= stopped, name
        if isinstance(result, MCPError):
            assert result.data == {"reason": "interrupted"} and set(runs) <= stopped, name
        else:
            assert result == f"{name} by {runs[-1]}"
    assert not any(farm.noted("began", name) for name in refused if name.startswith("once"))
    assert any(len(farm.noted("began", name)) > 1 for name in outcomes)
    assert any(isinstance(result, MCPError) for result in outcomes.values())
    assert [each.output for each in everyone if "Traceback" in each.output] == []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(3 * LEASE):
            while farm.cluster.db.exists("mcpwire:v1:jobs:{tasks}:deadlines"):
                await asyncio.sleep(0.1)
    assert all(farm.cluster.db.ttl(key) > 0 for key in farm.cluster.db.keys("*{tasks}*"))
