"""The generator's Streamable HTTP and HTTP+SSE transports, on a pool of HTTP/1.1 connections."""

import asyncio
from collections import deque
from typing import cast
from urllib.parse import urljoin, urlsplit

import httptools

from mcpwire._bench.link import Address, BenchError, Lines, Link, reset

POST_HEADERS = b"Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"


class Connection(asyncio.Protocol):
    """One request at a time. The `on_*` methods are httptools' callbacks."""

    transport: asyncio.Transport

    def __init__(self, link: "HttpLink", request: bytes) -> None:
        self._link, self.request = link, request
        self._parser = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._lines: Lines | None = None  # set while the response is an event stream
        self._event = b""
        self._has_head = self._has_length = False
        self.location = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._link.busy.add(self)
        self.transport.write(self.request)

    def connection_lost(self, exc: Exception | None) -> None:
        if self not in self._link.busy:
            return
        if self._has_head and not self._has_length and exc is None:
            self.on_message_complete()
        else:
            self._link.dropped(self, "The server closed a connection in mid-request.")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._link.fail(f"Cannot read the response: {error.__context__ or error}")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type" and value.lower().startswith(b"text/event-stream"):
            self._lines = Lines()
            self._link.stream_opened(self)
        elif name in (b"content-length", b"transfer-encoding"):
            self._has_length = True
        elif name == b"mcp-session-id":
            self._link.session = b"Mcp-Session-Id: %b\r\n" % value
        elif name == b"location":
            self.location = value.partition(b"?")[0]  # a query can hold a secret

    def on_headers_complete(self) -> None:
        self._has_head = True

    def on_body(self, chunk: bytes) -> None:
        if self._lines is None:
            self._body.append(chunk)
            return
        for line in self._lines.feed(chunk):
            if line.startswith(b"data:"):
                self._body.append(line[5:].strip())
            elif line.startswith(b"event:"):
                self._event = line[6:].strip()
            elif line in (b"", b"\r"):
                event, data = self._event, b"\n".join(self._body)
                self._event, self._body = b"", []
                if data:
                    self._link.event_received(event, data)

    def on_message_complete(self) -> None:
        status, body = self._parser.get_status_code(), b"".join(self._body)
        self._body, self._lines = [], None
        self._has_head = self._has_length = False
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._link.finished(self, status, body)


class HttpLink(Link):
    def __init__(self, address: Address) -> None:
        self._address = address
        self.post_head = address.head("POST") + POST_HEADERS
        # Oldest first, so that none sits long enough to meet the server's keep-alive timeout.
        self._idle: deque[Connection] = deque()
        self._connecting: set[asyncio.Task[None]] = set()
        self._unanswered = 0
        self._changed = asyncio.Event()
        self._failure = ""
        self.busy: set[Connection] = set()
        self.stream: Connection | None = None  # the event stream opened last
        self.session = b""
        self.version = b""

    async def open(self) -> None:
        """Connections open on demand."""

    def send(self, body: bytes, headers: bytes) -> None:
        self._request(
            b"%b%b%b%bContent-Length: %d\r\n\r\n%b"
            % (self.post_head, self.version, self.session, headers, len(body), body)
        )

    def hang_up_on(self, id: int) -> None:
        for connection in [each for each in self.busy if b'"id":%d,' % id in each.request]:
            self._release(connection)
            reset(connection.transport)

    async def settle(self) -> None:
        """Wait until each request has its whole response, or has become the standing stream."""
        while self._unanswered > (self.stream in self.busy):
            await self._change()

    async def listen(self) -> None:
        """Open the standing GET stream."""
        await self.settle()
        self._bodiless("GET", b"Accept: text/event-stream\r\n")
        await self.settle()

    def trim(self) -> None:
        """Close the connections that are not in use."""
        while self._idle:
            reset(self._idle.pop().transport)

    async def close(self) -> None:
        if self.session and not self._failure:
            if stream := self.stream:
                self.busy.discard(stream)
                self.stream, self._unanswered = None, self._unanswered - 1
                reset(stream.transport)
            self._bodiless("DELETE")
            await self.settle()
        self.abort()

    def abort(self) -> None:
        for task in self._connecting:
            task.cancel()
        self._idle.extend(self.busy)
        self.busy.clear()
        self.trim()

    def _bodiless(self, method: str, headers: bytes = b"") -> None:
        self._request(self._address.head(method) + self.version + self.session + headers + b"\r\n")

    def _request(self, request: bytes) -> None:
        self._unanswered += 1
        while self._idle:
            connection = self._idle.popleft()
            if not connection.transport.is_closing():
                self.busy.add(connection)
                connection.request = request
                connection.transport.write(request)
                return
        task = asyncio.create_task(self._connect(request))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect(self, request: bytes) -> None:
        connection = Connection(self, request)
        try:
            await self._address.connect(connection)
        except BenchError as error:
            self.dropped(connection, str(error))

    async def _change(self) -> None:
        if not self._failure:
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise BenchError(self._failure)

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._changed.set()
        self.listener.fail(reason)

    def dropped(self, connection: Connection, reason: str) -> None:
        if self.listener.survives(connection.request, reason):
            self._release(connection)
        else:
            self.fail(reason)

    def _release(self, connection: Connection) -> None:
        self.busy.discard(connection)
        self._unanswered -= 1
        self._changed.set()
        if connection is self.stream:
            self.stream = None

    def stream_opened(self, connection: Connection) -> None:
        self.stream = connection
        self._changed.set()

    def event_received(self, event: bytes, data: bytes) -> None:
        self.listener.receive(data)

    def finished(self, connection: Connection, status: int, body: bytes) -> None:
        self._release(connection)
        self._idle.append(connection)
        if status < 300:
            self._accepted(connection.request, body if status == 200 else b"")
        elif status == 404 and self.session:
            self.fail("The server has ended the session (HTTP 404).")
        else:
            reason = f"HTTP {status}"
            if status < 400:
                reason += f", a redirect to {connection.location[:300].decode(errors='replace')}"
            if not self.listener.survives(connection.request, reason, status, body):
                self.listener.refused(status, body)

    def _accepted(self, request: bytes, body: bytes) -> None:
        if body:
            self.listener.receive(body)
        else:
            # This fails only a request that is still waiting.
            self.listener.survives(request, "The response ended before the reply.")


class SseLink(HttpLink):
    """The 2024-11-05 transport: one stream has the replies, after an event on where to POST."""

    async def open(self) -> None:
        self.post_head = b""
        await self.listen()
        while not self.post_head:
            await self._change()

    def event_received(self, event: bytes, data: bytes) -> None:
        if event != b"endpoint":
            self.listener.receive(data)
            return
        url = urlsplit(urljoin(self._address.url, data.decode()))
        path = f"{url.path}?{url.query}" if url.query else url.path
        self.post_head = self._address.head("POST", path) + POST_HEADERS
        self._changed.set()

    def finished(self, connection: Connection, status: int, body: bytes) -> None:
        if not self.post_head:
            self.fail(f"The URL does not answer with an event stream (HTTP {status}).")
        elif connection is self.stream:
            self.fail("The server has ended the session's event stream.")
        super().finished(connection, status, body)

    def _accepted(self, request: bytes, body: bytes) -> None:
        """The reply comes on the stream."""
