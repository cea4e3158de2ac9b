"""One POST's way back: plain JSON if the reply comes first and soon, or else an SSE stream."""

import asyncio
import contextlib
from collections.abc import Awaitable

from starlette.types import Receive, Send

from mcpwire._protocol.codes import STATELESS_STATUS, Refusal
from mcpwire._session.outbox import Outbox, Pump
from mcpwire._session.session import InsufficientScope, Session, Source
from mcpwire.errors import MCPError
from mcpwire.transports import _bearer
from mcpwire.transports._http import (
    Accepts,
    ClientGone,
    EventStream,
    HeaderList,
    Watch,
    events,
    refuse,
    respond,
)
from mcpwire.transports._replay import Replay, StreamLog, priming_event


class Exchange(Outbox):
    error: MCPError | None = None
    # Sent with a successful response.
    headers: HeaderList = ()
    _pump: Pump | None = None
    _hung_up = False
    _gone = False
    _replied = False

    def __init__(self, session: Session, source: Source, accepts: Accepts) -> None:
        super().__init__(session.limits.max_queued_bytes)
        self.session = session
        self.streams = accepts.events
        self._json = accepts.json
        self._source = source

    def reply(self, data: bytes | None, error: MCPError | None = None) -> None:
        if data is not None:
            self.send(data)
            self._replied, self.error = True, error
        self.close()

    def decline(self, error: MCPError) -> None:
        self.error = error

    async def acknowledge(self, send: Send) -> None:
        """For a POST that holds no request."""
        await (respond(send, 202) if self.error is None else refuse(send, self.error))

    def hang_up(self) -> None:
        if self.streams:
            self._hung_up = True
            self.wake()
            if self._pump is not None:
                self._pump.stop()

    def _leave(self) -> None:
        self._gone = True
        self.wake()
        if self._pump is not None:
            self._pump.stop()

    @property
    def is_plain(self) -> bool:
        """Whether there is a reply and nothing else, with nothing more to wait for."""
        return self._replied and len(self.messages) == 1 and not self.feeds

    def respond_whole(self, send: Send) -> Awaitable[None]:
        status, headers = (200, self.headers) if self.error is None else self._status(self.error)
        if self._json or status != 200:
            return respond(send, status, self.messages[0], headers)
        return self._respond_with_one_event(send, headers)

    def _status(self, error: MCPError) -> tuple[int, HeaderList]:
        if isinstance(error, InsufficientScope):
            source, settings = self._source, self.session.host.settings
            return 403, _bearer.challenge(source, settings, "insufficient_scope", error.scopes)
        if isinstance(error, Refusal):
            return error.status, error.headers
        return STATELESS_STATUS.get(error.code, 200) if self._source.mirrored else 200, ()

    async def _respond_with_one_event(self, send: Send, headers: HeaderList) -> None:
        await EventStream(send).start(headers)
        await send({"type": "http.response.body", "body": events(self.messages)})

    async def respond_in_time(
        self, receive: Receive, send: Send, replay: Replay | None = None, name: str = ""
    ) -> None:
        """For a call that is not over at once. With a `replay` it outlives its connection."""
        limits = self.session.limits
        with Watch(self._source, self._leave, receive) as watch:
            with contextlib.suppress(TimeoutError):
                # `initialize` cannot stream, since its outcome decides a header.
                patient = not self.streams or self.headers
                async with asyncio.timeout(None if patient else limits.keepalive_interval):
                    while not (self.messages or self.closed or self._gone or self._hung_up):
                        await self._woken()
            if self.is_plain and not self._hung_up:
                await self.respond_whole(send)
            elif self._gone and not watch.expired:
                await self._outlive(replay, None)
                raise ClientGone
            elif not self.streams:
                await respond(send, 204)
            else:
                await self._stream(EventStream(send), replay, name)

    async def _woken(self) -> None:
        self.waiter = asyncio.get_running_loop().create_future()
        await self.waiter

    async def _stream(self, stream: EventStream, replay: Replay | None, name: str) -> None:
        self._pump = pump = Pump(self, self.session.limits)
        log = None if replay is None or (self.closed and not self.messages) else replay.open(name)
        try:
            await stream.start(self.headers)
            if replay is None or log is None:
                if not self._gone:
                    await pump.run(lambda batch: stream.write(events(batch)))
            else:
                log.pump = pump
                if self.session.revision.primed_streams:
                    await stream.write(priming_event(f"{name}.0"))
                if not (self._gone or self._hung_up):
                    await pump.run(lambda batch: stream.write(replay.append(log, batch)))
            if not pump.broken:
                await stream.end(self.session.limits.send_timeout)
            await self._outlive(replay, log)
        finally:
            # Without this cycle, the exchange is freed at once.
            self._pump = None
            if replay is not None and log is not None:
                replay.end(log)

    async def _outlive(self, replay: Replay | None, log: StreamLog | None) -> None:
        """In a session a disconnect cancels nothing, and the client may come back for the rest."""
        while replay is not None and (self.messages or not self.closed):
            if not self.messages:
                await self._woken()
            elif log is None:
                self.take()
            else:
                replay.append(log, self.take())
