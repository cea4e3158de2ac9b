"""Runs a session over anything that carries whole messages both ways."""

import asyncio
from collections.abc import AsyncIterable, Iterable

from mcpwire._protocol.codes import over_limit, too_large
from mcpwire._protocol.framing import Excerpt
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import Source
from mcpwire._session.outbox import Pump, Write

# Quick handlers get a turn this often, so that a pipelined burst stays under the in-flight limit.
_BURST = 64


class Connection:
    def __init__(self, runtime: Runtime, source: Source, *, patient: bool = False) -> None:
        """A `patient` connection is never dropped for reading slowly."""
        self.session = Session(runtime)
        self.pump = Pump(self.session.outbox, None if patient else runtime.limits)
        self._source = source

    async def run(
        self,
        incoming: AsyncIterable[Iterable[bytes | None]],
        write: Write,
        linger: float | None = 0,
    ) -> None:
        """Serve until either side ends. None or an `Excerpt` stands for a message too large.

        When `incoming` ends, running calls have `linger` seconds to be answered.
        """
        self.session.runtime.sessions.add(self.session)
        reader = asyncio.create_task(self._read(incoming, linger))
        try:
            await self.pump.run(write)
        finally:
            self.session.close()
            reader.cancel()
            await asyncio.wait([reader])
        if not reader.cancelled():
            reader.result()

    def abandon(self) -> None:
        """End at once, as nobody reads the replies any more."""
        self.session.close()
        self.pump.stop()

    async def _read(
        self, incoming: AsyncIterable[Iterable[bytes | None]], linger: float | None
    ) -> None:
        session, source = self.session, self._source
        outbox, limit = session.outbox, session.limits.max_message_bytes
        burst, most = 0, min(_BURST, (session.limits.max_in_flight + 1) // 2)
        try:
            async for messages in incoming:
                for data in messages:
                    if data is None or type(data) is Excerpt or len(data) > limit:
                        session.unreadable(too_large(limit), outbox, data or b"")
                    else:
                        session.receive(data, outbox, source)
                    if (burst := burst + 1) == most:
                        burst = 0
                        if len(session.in_flight) >= most:
                            await asyncio.sleep(0)
                        # Refusals queue too, so a peer that never reads is at last not read.
                        if outbox.size > 2 * outbox.limit:
                            await outbox.room()
            if linger != 0:
                # What was read last must start before it can be told that the input has ended.
                await asyncio.sleep(0)
                session.fail_pending("The client closed its side before it answered")
                session.input_ended = True
                session.runtime.end_listens(session)
                late = over_limit("The call outlasted the input", "stdin_grace", linger or 0)
                await session.wind_down(linger, late)
        finally:
            if not session.closed:
                self.abandon()
