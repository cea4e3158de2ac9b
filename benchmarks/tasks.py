"""Measurements of the Tasks extension. A task counts once its right result has been fetched."""

import asyncio
import itertools
import time

from benchmarks.calls import WARM_UP, Measure
from benchmarks.launch import Running
from mcpwire._bench.caller import Caller
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample, measuring
from mcpwire._protocol.revisions import CAPABILITIES_KEY
from mcpwire._protocol.tasks import CAPABILITY

# As FastMCP's client polls: at first after this long, and then twice as long each time.
FIRST_POLL_SECONDS = 0.02
_DECLARED = {"_meta": {CAPABILITIES_KEY: CAPABILITY}}
_numbers = itertools.count()


async def call_to_result(caller: Caller) -> int:
    """Returns how many polls it took."""
    text = f"task {next(_numbers):095}"
    params = {"name": "echo_later", "arguments": {"text": text}}
    task = await caller.request("tools/call", params | _DECLARED)
    if task.get("resultType") != "task":
        raise BenchError(f"The call did not become a task: {task}")
    for polls in range(1, 10):
        await asyncio.sleep(FIRST_POLL_SECONDS * 2 ** (polls - 1))
        task = await caller.request("tasks/get", {"taskId": task["taskId"]} | _DECLARED)
        if task["status"] != "working":
            break
    if [each["text"] for each in task.get("result", {}).get("content", ())] != [text]:
        raise BenchError(f"The task did not give its text back: {task}")
    return polls


def short_tasks(in_flight: int) -> Measure:
    async def measure(running: Running, seconds: float) -> Sample:
        latencies, polls = list[float](), list[int]()

        async def keep_calling(until: float) -> None:
            while (began := time.perf_counter()) < until:
                polls.append(await call_to_result(caller))
                latencies.append(time.perf_counter() - began)

        async with running.connect() as caller:
            for span in (seconds * WARM_UP, seconds):
                del latencies[:], polls[:]
                with measuring(running.meter, latencies) as sample:
                    until = time.perf_counter() + span
                    await asyncio.gather(*(keep_calling(until) for _ in range(in_flight)))
        return sample | {"polls": sum(polls) / len(polls)}

    return measure
