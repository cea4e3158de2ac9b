"""Runs cells, one transport at a time, in rounds that give each server a turn."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from benchmarks.calls import WARM_UP, Measure, echo, repeat
from benchmarks.launch import SERVERS, TRANSPORTS, Running, Setup, launch, streams_on_request
from benchmarks.workloads import Cell
from mcpwire._bench.meter import Sample
from mcpwire._bench.results import Result

CELL_SECONDS = 180
# V8 compiles as it goes, and a call gets three times cheaper over the first several thousand.
JIT_CALLS = 10_000
# The Python SDK's first few hundred calls cost up to twice as much as the rest.
HEADLINE_CALLS = 400
WARM_UP_TURNS = 15  # at most
# A headline's turns are shorter, so that the machine changes less between the two of a round.
HEADLINE_TURN = 0.5
MOST_HELD_TOGETHER = 1000


class Turn(NamedTuple):
    cell: Cell
    launch: int
    """A headline's server is started anew whenever this changes."""


class _Process(NamedTuple):
    stack: AsyncExitStack
    running: Running
    launch: int
    measure: Measure | None
    """Set if the process holds one workload's subscribers."""


class Pool:
    """Keeps each server running between its turns, when it sits idle."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._processes: dict[Hashable, _Process] = {}

    async def prepare(self, turn: Turn) -> _Process:
        key = self._key(turn.cell)
        known = self._processes.get(key)
        if known and not (turn.cell.relaunches and known.launch != turn.launch):
            return known
        await self._end(key)
        workload, transport, server = turn.cell
        async with AsyncExitStack() as stack:
            running = await stack.enter_async_context(launch(server, transport, _setup(turn.cell)))
            await self._warm_up(running, turn.cell)
            held = None
            if workload.hold:
                held = await stack.enter_async_context(workload.hold(running))
            self._processes[key] = _Process(stack.pop_all(), running, turn.launch, held)
        return self._processes[key]

    async def measure(self, turn: Turn) -> Sample:
        workload = turn.cell.workload
        process = await self.prepare(turn)
        seconds = self._seconds * (HEADLINE_TURN if turn.cell.headline else 1)
        try:
            sample = await (process.measure or workload.measure)(process.running, seconds)
        except BaseException:
            await self.end(turn.cell)  # its state is unknown, and must not taint other cells
            raise
        if workload.fresh:
            await self.end(turn.cell)
        return sample

    async def end(self, cell: Cell) -> None:
        """Fails if one of the subscribers that it held has."""
        await self._end(self._key(cell))

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for key in self._processes:
                stack.push_async_callback(self._end, key)

    async def _end(self, key: Hashable) -> None:
        if process := self._processes.pop(key, None):
            await process.stack.aclose()

    def _key(self, cell: Cell) -> Hashable:
        alone = cell.workload.fresh or cell.workload.hold
        return cell.key if alone else (cell.server, _setup(cell))

    async def _warm_up(self, running: Running, cell: Cell) -> None:
        jit, calls = cell.server == "typescript", 0.0
        wanted = JIT_CALLS if jit else HEADLINE_CALLS if cell.headline else 0
        for _ in range(1 if cell.workload.fresh or cell.workload.hold else WARM_UP_TURNS):
            seconds = self._seconds * (1 if wanted else WARM_UP)
            calls += (await repeat(echo(), 32)(running, seconds))["operations"]
            if calls >= wanted:
                break


def _setup(cell: Cell) -> Setup:
    setup = cell.workload.setup
    if cell.workload.fresh or streams_on_request(cell.server, cell.transport):
        return setup
    return replace(setup, stream=False)  # it would change nothing, so spare a process


def _stage(cell: Cell) -> tuple[int, str, str]:
    """The cells of one stage take turns with each other. Stages run in this order."""
    workload = cell.workload
    if not (workload.hold or workload.apart):
        return workload.late, "", ""
    crowded = workload.setup.connections > MOST_HELD_TOGETHER
    return 2, workload.name, cell.server if crowded else ""


def rounds(cells: list[Cell], repeats: int | None) -> list[list[Turn]]:
    """A cell with fewer repeats than others sits out rounds, evenly."""
    counts = {cell.key: repeats or cell.repeats for cell in cells}
    total = max(counts.values())
    # The two sides of each headline become neighbours: a plain function, an async one, the peer.
    leading = sorted(
        (cell for cell in cells if cell.headline),
        key=lambda cell: (list(SERVERS).index(cell.server), cell.workload.name != "sync"),
    )
    rest = [cell for cell in cells if not cell.headline]
    return [
        [
            Turn(cell, index // cell.workload.rounds)
            for cell in leading[:: -1 if index % 2 else 1] + rest  # neither side is always first
            if index * counts[cell.key] % total < counts[cell.key]
        ]
        for index in range(total)
    ]


async def run(
    cells: list[Cell], repeats: int | None, seconds: float, on_turn: Callable[[Cell], None]
) -> list[Result]:
    results = {cell.key: Result(*cell.key) for cell in cells}

    @asynccontextmanager
    async def charged_to(cell: Cell) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(CELL_SECONDS + 10 * seconds):
                yield
        except Exception as error:  # one server's failure is a result, not the end
            results[cell.key].error = results[cell.key].error or str(error) or repr(error)

    async def play(pool: Pool, turns: list[Turn]) -> None:
        for turn in turns:  # first, so that no start-up comes between the two sides of a ratio
            if turn.cell.headline and not results[turn.cell.key].error:
                async with charged_to(turn.cell):
                    await pool.prepare(turn)
        for turn in turns:
            on_turn(turn.cell)
            if not (result := results[turn.cell.key]).error:
                async with charged_to(turn.cell):
                    marks = {"launch": turn.launch} if turn.cell.headline else {}
                    result.samples.append(await pool.measure(turn) | marks)

    for transport in TRANSPORTS:
        ordered = sorted((cell for cell in cells if cell.transport == transport), key=_stage)
        async with aclosing(Pool(seconds)) as pool:
            for stage in (list(group) for _, group in groupby(ordered, _stage)):
                for turns in rounds(stage, repeats):
                    await play(pool, turns)
                for cell in stage:
                    if cell.workload.hold:
                        async with charged_to(cell):
                            await pool.end(cell)
    return list(results.values())
