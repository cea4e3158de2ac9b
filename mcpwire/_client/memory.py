"""A server in this process, reached through the same framing and session core as any other."""

import asyncio
from collections.abc import AsyncIterator

from mcpwire._client.link import Link
from mcpwire._runtime.runtime import Runtimes
from mcpwire._runtime.session import Connection
from mcpwire._runtime.source import Trusted
from mcpwire._session.outbox import Pump
from mcpwire._session.settings import Limits


class MemoryLink(Link):
    def __init__(self, runtimes: Runtimes, limits: Limits) -> None:
        super().__init__(runtimes.name, limits)
        self._runtimes = runtimes

    async def live(self) -> None:
        sent: asyncio.Queue[list[bytes] | None] = asyncio.Queue()

        async def incoming() -> AsyncIterator[list[bytes]]:
            while (batch := await sent.get()) is not None:
                yield batch

        async def deliver(batch: list[bytes]) -> None:
            for data in batch:
                self.hear(data)

        async def send_all() -> None:
            await Pump(self.outbox, None).run(sent.put)
            sent.put_nowait(None)

        async with self._runtimes.running() as runtime, asyncio.TaskGroup() as tasks:
            self.opened()
            tasks.create_task(send_all())
            await Connection(runtime, Trusted(), patient=True).run(incoming(), deliver)
            self.close(self.reason)
