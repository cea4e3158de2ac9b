"""Runs cells, one transport at a time, with the repeats of different servers interleaved."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from benchmarks.calls import WARM_UP, echo, repeat
from benchmarks.launch import TRANSPORTS, Running, Setup, launch, streams_on_request
from benchmarks.workloads import Cell
from mcpwire._bench.meter import Sample
from mcpwire._bench.results import Result

CELL_SECONDS = 180
# V8 compiles as it goes, and a call gets three times cheaper over the first several thousand.
JIT_CALLS, JIT_TURNS = 10_000, 15


class Pool:
    """Keeps each server running between its turns, when it sits idle."""

    def __init__(self, stack: AsyncExitStack, seconds: float) -> None:
        self._stack, self._seconds = stack, seconds
        self._running: dict[tuple[str, Setup], Running] = {}

    async def measure(self, cell: Cell) -> Sample:
        workload, setup = cell.workload, cell.workload.setup
        if workload.fresh:
            async with launch(cell.server, cell.transport, setup) as running:
                await self._warm_up(running, turns=1)
                return await workload.measure(running, self._seconds)
        if not streams_on_request(cell.server, cell.transport):
            setup = replace(setup, stream=False)  # it would change nothing, so spare a process
        key = (cell.server, setup)
        try:
            if key not in self._running:
                launching = launch(cell.server, cell.transport, setup)
                self._running[key] = await self._stack.enter_async_context(launching)
                await self._warm_up(self._running[key], JIT_TURNS)
            return await workload.measure(self._running[key], self._seconds)
        except BaseException:
            self._running.pop(key, None)  # its state is unknown, and must not taint other cells
            raise

    async def _warm_up(self, running: Running, turns: int) -> None:
        jit, calls = running.server == "typescript", 0.0
        for _ in range(turns if jit else 1):
            seconds = self._seconds * (1 if jit else WARM_UP)
            calls += (await repeat(echo(), 32)(running, seconds))["operations"]
            if calls >= JIT_CALLS:
                break


def turns(cells: list[Cell], repeats: int | None) -> list[Cell]:
    """Every repeat of every cell, so that a slow spell of the machine falls on all alike."""
    return [
        cell
        for transport in TRANSPORTS
        for late in (False, True)
        for index in range(repeats or max((cell.workload.repeats for cell in cells), default=0))
        for cell in cells
        if (cell.transport, cell.workload.late) == (transport, late)
        and index < (repeats or cell.workload.repeats)
    ]


async def run(
    cells: list[Cell], repeats: int | None, seconds: float, on_turn: Callable[[Cell], None]
) -> list[Result]:
    results = {cell.key: Result(*cell.key) for cell in cells}
    for transport in TRANSPORTS:
        async with AsyncExitStack() as stack:
            pool = Pool(stack, seconds)
            for cell in turns([each for each in cells if each.transport == transport], repeats):
                on_turn(cell)
                result = results[cell.key]
                if result.error:
                    continue
                try:
                    async with asyncio.timeout(CELL_SECONDS + 10 * seconds):
                        result.samples.append(await pool.measure(cell))
                except Exception as error:  # one server's failure is a result, not the end
                    result.error = str(error) or repr(error)
    return list(results.values())
