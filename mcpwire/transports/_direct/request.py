"""A usual request: presents it to the rules, and writes their answer."""

import asyncio
import functools
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

from mcpwire._log import logger
from mcpwire._runtime.port import MARK
from mcpwire._session.budget import UNCOUNTED
from mcpwire._session.settings import Limits
from mcpwire.errors import MCPError
from mcpwire.transports import _http
from mcpwire.transports._direct.site import Scope, Wire, header_lines
from mcpwire.transports._direct.usual import Usual
from mcpwire.transports._http import HeaderList, HttpRequest, Location, Response, Stream, sending
from mcpwire.transports._http.sending import PIECE

_WANTS_A_TASK = object()
_FAILED = Response(
    500,
    b"Internal Server Error",
    [_http.CLOSE],
    content_type=(b"content-type", b"text/plain; charset=utf-8"),
)


class Request(HttpRequest):
    is_own = True
    _gone = False
    _body: "_Body | None" = None
    _on_hangup: tuple[Callable[[], object], ...] = ()
    _pieces = _bytes_left = 0

    def __init__(self, wire: Wire, usual: Usual, headers: dict[bytes, bytes]) -> None:
        self._wire, self._usual, self.address = wire, usual, wire.server[0]
        self.method, self.suffix, self.query = usual.method, usual.suffix, usual.query
        self.headers = headers
        self.cleanups = []
        # Whether some of the answer has been written, and whether all has.
        self.started = self.is_answered = False
        # Whether some of its body has yet to be taken from the connection.
        self.is_arriving = False
        # The work, until it has a task of its own.
        self._steps: Coroutine[Any, None, None] | None = self._serve()

    def step(self, _: object = None) -> None:
        """A task would be a tenth of a quick call's cost, so there is none until one is needed."""
        assert self._steps is not None
        try:
            awaited = self._steps.send(None)
        except StopIteration:
            self._steps = None
            return
        if awaited is None:
            self._wire.loop.call_soon(self.step)
        elif awaited is _WANTS_A_TASK:
            # Not through the loop's task factory, which may await the work as if it had not begun.
            task, tasks = (
                asyncio.Task(self._steps, loop=self._wire.loop),
                self._wire.site.state.tasks,
            )
            self._steps = None
            tasks.add(task)
            task.add_done_callback(tasks.discard, context=self._wire.site.context)
        else:
            awaited.add_done_callback(self.step)

    @types.coroutine
    def enter_task(self) -> Generator[object, None, None]:
        if self._steps is not None:
            yield _WANTS_A_TASK

    async def _serve(self) -> None:
        try:
            answer = await self._wire.site.rules.answer(self)
            if type(answer) is Response and len(answer.body) <= PIECE:
                self._respond(answer)
            elif isinstance(answer, Stream):
                await self.enter_task()
                self._begin_stream(answer)
                if await answer.produce(self._write_events):
                    self._end(b"0\r\n\r\n")
                else:
                    self._wire.out.close()
            else:
                assert isinstance(answer, Response)
                await self._respond_in_pieces(answer)
            if answer.then is not None:
                await self.enter_task()
                await answer.then()
        except OSError:
            pass
        except Exception:
            logger.exception("An HTTP request failed")
            if not self.started:
                self._respond(_FAILED)
        finally:
            if not self.is_answered:
                self._wire.out.close()
            self._on_hangup = ()
            while self.cleanups:
                self.cleanups.pop()()

    @functools.cached_property
    def scope(self) -> Scope:  # type: ignore[override]
        """Made only for the few who ask, such as a handler that reads `ctx.request`."""
        path = self._usual.path
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "server": self._wire.server,
            "client": self._wire.client,
            "scheme": "http",
            "method": self.method,
            "root_path": "",
            "path": path.decode(),
            "raw_path": path,
            "query_string": self.query,
            "headers": self._usual.fields or [*self.headers.items()],
            "state": {},
            MARK: True,
        }
        self._wire.site.trust_proxy(scope)
        return scope

    def location(self) -> Location:
        return Location(self.scope["scheme"] in ("https", "wss"), "", self.scope["path"])

    async def body(self, limits: Limits) -> bytes:
        if self._gone:
            raise _http.ClientGone
        self._body = body = _Body(self, limits)
        self._wire.read_soon()
        try:
            await body.whole
            return b"".join(body.chunks)
        finally:
            self._body = None

    def expect(self, length: int) -> None:
        self._bytes_left, self.is_arriving = length, True

    def feed(self, data: bytes, at: int) -> int:
        """Returns how far it has taken its body. It takes none until the rules want it."""
        body = self._body
        if not self.is_answered and (body is None or body.whole.done()):
            return at
        end = min(len(data), at + self._bytes_left)
        self._bytes_left -= end - at
        self.is_arriving = self._bytes_left > 0
        if body is not None:
            body.add(data[at:end])
        return end

    def at_hangup(self, end: Callable[[], object]) -> None:
        self._on_hangup += (end,)
        if self._gone:
            end()

    def lost(self) -> None:
        self._gone = True
        if self._body is not None and not self._body.whole.done():
            self._body.whole.set_exception(_http.ClientGone)
        for end in self._on_hangup:
            end()

    def progress(self) -> object:
        return self._pieces, sending.unsent(self._wire.transport)

    def abort(self) -> None:
        self._wire.transport.abort()

    def _last_lines(self, headers: HeaderList) -> bytes:
        if _http.CLOSE in headers:
            self._wire.keep_alive = False
        elif not self._wire.keep_alive:
            headers = [*headers, _http.CLOSE]
        return header_lines(headers)

    def _respond(self, response: Response) -> None:
        wire, body = self._wire, response.body
        # The two commonest are spelt out, which is much quicker.
        if response.headers or not wire.keep_alive or response.status not in (200, 202):
            lines = self._last_lines(sending.response_headers(response))
        elif body:
            lines = b"%b: %b\r\ncontent-length: %d\r\n" % (*response.content_type, len(body))
        else:
            lines = b"content-length: 0\r\n"
        self.started = self.is_answered = True
        wire.out.write(b"%b%b\r\n%b" % (wire.site.opening(response.status), lines, body))
        wire.answered()

    async def _respond_in_pieces(self, response: Response) -> None:
        """The socket would take a whole body at once, and hold it for as long as it is unread."""

        async def write(body: bytes) -> None:
            self._begin(response.status, sending.response_headers(response))
            for start in range(0, len(body), PIECE):
                await self._write_piece(body[start : start + PIECE])

        if (runtime := self._wire.site.runtimes.current()) is None:
            self._respond(response)
            return
        await self.enter_task()
        if await _http.deliver(response.body, write, self, runtime):
            self._end(b"")

    def _begin(self, status: int, headers: HeaderList, framing: bytes = b"") -> None:
        wire, lines = self._wire, self._last_lines(headers)
        self.started = True
        wire.out.write(b"%b%b%b\r\n" % (wire.site.opening(status), lines, framing))

    def _begin_stream(self, stream: Stream) -> None:
        if stream.stop is not None:
            self.at_hangup(stream.stop)
        headers = sending.stream_headers(stream, self._wire.site.runtimes.settings.limits)
        self._begin(200, headers, b"transfer-encoding: chunked\r\n")

    def _write_events(self, events: bytes) -> Awaitable[None]:
        events = events or _http.KEEPALIVE
        if self._wire.drained is not None or len(events) > PIECE:
            return self._write_slowly(events)
        self._wire.out.write(b"%x\r\n%b\r\n" % (len(events), events))
        return _http.NO_WAIT

    async def _write_slowly(self, events: bytes) -> None:
        for start in range(0, len(events), PIECE):
            piece = events[start : start + PIECE]
            await self._write_piece(b"%x\r\n%b\r\n" % (len(piece), piece))

    async def _write_piece(self, piece: bytes) -> None:
        if self._wire.drained is not None:
            await asyncio.shield(self._wire.drained)
        self._wire.out.write(piece)
        self._pieces += 1

    def _end(self, last: bytes) -> None:
        self.is_answered = True
        self._wire.out.write(last)
        self._wire.answered()


class _Body:
    """One that was large, or did not come with its head."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self._request, self._limits = request, limits
        self._size = 0
        self.chunks: list[bytes] = []
        self.whole: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self._size += len(chunk)
        try:
            if self._size > UNCOUNTED:
                self._request.count_body(self._size, self._limits)
        except MCPError as refusal:
            self.chunks.clear()
            self.whole.set_exception(refusal)
        else:
            if not self._request.is_arriving:
                self.whole.set_result(None)
