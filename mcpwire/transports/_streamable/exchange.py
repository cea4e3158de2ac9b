"""One POST's way back: plain JSON if the reply comes first and soon, or else an SSE stream."""

import asyncio
import contextlib

from mcpwire._protocol.codes import STATELESS_STATUS, Refusal
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import InsufficientScope
from mcpwire._session.outbox import Outbox, Pump
from mcpwire.errors import MCPError
from mcpwire.transports import _http
from mcpwire.transports._http import Answer, HeaderList, HttpRequest, Response, Stream, bearer
from mcpwire.transports._streamable.replay import Replay, StreamLog, priming_event


class Exchange(Outbox):
    error: MCPError | None = None
    # Sent with a successful response.
    headers: HeaderList = ()
    _pump: Pump | None = None
    _hung_up = False
    _gone = False
    _replied = False

    def __init__(self, session: Session, request: HttpRequest, accepts: _http.Accepts) -> None:
        super().__init__(session.limits.max_queued_bytes)
        self.session = session
        self.streams = accepts.events
        self._json = accepts.json
        self.request = request

    def reply(self, data: bytes | None, error: MCPError | None = None) -> None:
        if data is not None:
            self.send(data)
            self._replied, self.error = True, error
        self.close()

    def decline(self, error: MCPError) -> None:
        self.error = error

    def acknowledgement(self) -> Response:
        """For a POST that holds no request."""
        response = Response(202) if self.error is None else _http.refusal(self.error)
        if self.request.mirrored:
            # With no session, a notification's handler lasts only as long as its POST.
            response.then = lambda: self.session.wait_below(1)
        return response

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

    def whole(self) -> Answer | None:
        """The answer, if there is a reply and nothing else, with nothing more to wait for."""
        if not self._replied or len(self.messages) != 1 or self.feeds:
            return None
        status, headers = (200, self.headers) if self.error is None else self._status(self.error)
        if self._json or status != 200:
            return Response(status, self.messages[0], headers)
        return Stream(self._write_one_event, headers)

    def _status(self, error: MCPError) -> tuple[int, HeaderList]:
        if isinstance(error, InsufficientScope):
            request, settings = self.request, self.session.runtime.settings
            return 403, bearer.challenge(request, settings, "insufficient_scope", error.scopes)
        if isinstance(error, Refusal):
            return error.status, error.headers
        return STATELESS_STATUS.get(error.code, 200) if self.request.mirrored else 200, ()

    async def _write_one_event(self, write: _http.WriteEvents) -> bool:
        await write(_http.events(self.messages))
        return True

    async def in_time(self, replay: Replay | None = None, name: str = "") -> Answer:
        """For a call that is not over at once. With a `replay` it outlives its connection."""
        watch = _http.Watch(self.request, self._leave, hangup=True)
        with contextlib.suppress(TimeoutError):
            # `initialize` cannot stream, since its outcome decides a header.
            patient = not self.streams or self.headers
            async with asyncio.timeout(None if patient else self.session.limits.keepalive_interval):
                while not (self.messages or self.closed or self._gone or self._hung_up):
                    await self._woken()
        if not self._hung_up and (answer := self.whole()) is not None:
            return answer
        if self._gone and not watch.expired:
            await self._outlive(replay, None)
            raise _http.ClientGone
        return self._stream(replay, name) if self.streams else Response(204)

    async def _woken(self) -> None:
        self.waiter = asyncio.get_running_loop().create_future()
        await self.waiter

    def _stream(self, replay: Replay | None, name: str) -> Stream:
        self._pump = pump = Pump(self, self.session.limits)
        log = None if replay is None or (self.closed and not self.messages) else replay.open(name)

        async def produce(write: _http.WriteEvents) -> bool:
            if replay is None or log is None:
                if not self._gone:
                    await pump.run(lambda batch: write(_http.events(batch)))
            else:
                log.pump = pump
                if self.session.revision.primed_streams:
                    await write(priming_event(f"{name}.0"))
                if not (self._gone or self._hung_up):
                    await pump.run(lambda batch: write(replay.append(log, batch)))
            return not pump.broken

        def finish() -> None:
            # Without this cycle, the exchange is freed at once.
            self._pump = None
            if replay is not None and log is not None:
                replay.end(log)

        self.request.cleanups.append(finish)
        return Stream(produce, self.headers, then=lambda: self._outlive(replay, log))

    async def _outlive(self, replay: Replay | None, log: StreamLog | None) -> None:
        """In a session a disconnect cancels nothing, and the client may come back for the rest."""
        while replay is not None and (self.messages or not self.closed):
            if not self.messages:
                await self._woken()
            elif log is None:
                self.take()
            else:
                replay.append(log, self.take())
