"""mcpwire's client beside the official SDK's. Both call mcpwire's server; the CPU is theirs."""

import asyncio
import itertools
import time
from contextlib import AbstractAsyncContextManager
from typing import Any

import mcp
from mcp.client.sse import sse_client

import mcpwire
from benchmarks.calls import WARM_UP, Measure
from benchmarks.launch import Running, command
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Sample, percentiles


def mcpwire_client(running: Running) -> AbstractAsyncContextManager[Any]:
    return mcpwire.Client(command("mcpwire", "stdio") if running.pipe else running.url)


def sdk_client(running: Running) -> AbstractAsyncContextManager[Any]:
    if running.pipe:
        program, *arguments = command("mcpwire", "stdio")
        return mcp.Client(mcp.StdioServerParameters(command=program, args=arguments))
    if running.transport == "sse":
        return mcp.Client(sse_client(running.url), mode="legacy")
    return mcp.Client(running.url)


def calling(name: str, in_flight: int) -> Measure:
    async def measure(running: Running, seconds: float) -> Sample:
        texts = (f"{number:0100}" for number in itertools.count())
        latencies: list[float] = []

        async def work(client: Any, end: float) -> None:
            while (begin := time.perf_counter()) < end:
                text = next(texts)
                result = await client.call_tool("echo", {"text": text})
                if result.content[0].text != text:
                    raise BenchError(f"Wrong result: {result}")
                latencies.append(time.perf_counter() - begin)

        async with {"mcpwire": mcpwire_client, "sdk": sdk_client}[name](running) as client:
            for duration in (seconds * WARM_UP, seconds):
                latencies.clear()
                cpu, wall = time.process_time(), time.perf_counter()
                await asyncio.gather(*(work(client, wall + duration) for _ in range(in_flight)))
                cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        count = len(latencies)
        figures = {"operations": count, "per_second": count / wall, "cpu_us": cpu / count * 1e6}
        return figures | percentiles(latencies)

    return measure
