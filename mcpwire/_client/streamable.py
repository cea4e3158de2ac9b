"""A server on Streamable HTTP, in either era."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import httpx2

from mcpwire._client.endpoint import Endpoint, refusal, shown
from mcpwire._client.http import EVENTS, JSON, http_client, is_stream, read_body, read_events
from mcpwire._client.link import Backoff, Ear, Link, NotDelivered, explain
from mcpwire._log import logger
from mcpwire._protocol import framing, headers
from mcpwire._protocol.framing import Object, RequestId
from mcpwire._protocol.methods import CUSTOM, KNOWN_METHODS
from mcpwire._protocol.revisions import VERSION_KEY
from mcpwire._session.outbox import Pump
from mcpwire.errors import ConnectionClosedError, MCPError

_POST = {"Accept": f"{JSON}, {EVENTS}", "Content-Type": JSON}
# Seconds that the last small requests of a call or a session get.
_PARTING_SECONDS = 2


@dataclass
class _Cursor:
    """Where a stream has got to, and how long its server wants a client to wait."""

    last_id: str = ""
    retry: float = 0.5


class StreamableLink(Link):
    has_request_streams = True

    def __init__(self, url: str, endpoint: Endpoint) -> None:
        super().__init__(shown(url), endpoint.limits)
        self._url = url
        self._http = http_client(url, endpoint)
        self._session_id: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._posts: dict[RequestId, asyncio.Task[None]] = {}
        self._push: asyncio.Future[bool] | None = None

    async def live(self) -> None:
        async with self._http:
            self.opened()
            writer = self._spawn(Pump(self.outbox, None).run(self._post_each))
            try:
                await self.lost.wait()
                # After the session's end, each request under way learns for itself if it ran.
                while self.pending and not self.closed:
                    await asyncio.wait(self.pending.values())
                    await asyncio.sleep(0)
                self.close(self.reason)
                await asyncio.wait([writer], timeout=_PARTING_SECONDS)
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._session_id is not None:
                with contextlib.suppress(httpx2.HTTPError):
                    await self._http.delete(
                        self._url, headers=self._session_headers(), timeout=_PARTING_SECONDS
                    )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _session_headers(self) -> dict[str, str]:
        known = {"MCP-Protocol-Version": self.revision.version} if self.introduction else {}
        return known | ({"Mcp-Session-Id": self._session_id} if self._session_id else {})

    def send_request(
        self, request_id: RequestId, method: str, params: Object, ear: Ear | None
    ) -> None:
        if VERSION_KEY in params.get("_meta", ()):
            named = (KNOWN_METHODS.get(method, CUSTOM).mirrors_from, str(params.get("name")))
            extra = headers.for_request(method, params, self.mirrors.get(named, {}))
        else:
            extra = self._session_headers()
        body = framing.request(request_id, method, params)
        task = self._posts[request_id] = self._spawn(self._exchange(request_id, body, extra, ear))
        task.add_done_callback(lambda _: self._posts.pop(request_id))

    def abandon(self, request_id: RequestId) -> None:
        task = self._posts.get(request_id)
        if self.revision.stateless:
            # Hanging up is the cancellation.
            if task is not None:
                task.cancel()
            return
        super().abandon(request_id)
        if task is not None:
            # With no session, the server can tell which call is meant only by its connection.
            delay = _PARTING_SECONDS if self._session_id else 0
            asyncio.get_running_loop().call_later(delay, task.cancel)

    async def _exchange(
        self, request_id: RequestId, body: bytes, extra: dict[str, str], ear: Ear | None
    ) -> None:
        def waiting() -> bool:
            return request_id in self.pending and not self.pending[request_id].done()

        cursor = _Cursor()
        try:
            request = self._http.stream("POST", self._url, content=body, headers=_POST | extra)
            async with request as response:
                await self._check(response, NotDelivered)
                if "Mcp-Session-Id" not in extra and "Mcp-Method" not in extra:
                    self._session_id = self._session_id or response.headers.get("mcp-session-id")
                await self._read(response, cursor, ear, waiting)
            while waiting() and cursor.last_id and not self.revision.stateless:
                await asyncio.sleep(cursor.retry)
                async with self._get(cursor) as response:
                    await self._check(response, ConnectionClosedError)
                    if not is_stream(response):
                        break
                    await self._read(response, cursor, ear, waiting)
            raise ConnectionClosedError(f"{self.where} ended the response with no answer")
        except Exception as error:
            self.fail(request_id, self._describe(error))

    def _describe(self, error: Exception) -> Exception:
        if isinstance(error, MCPError | ConnectionClosedError):
            return error
        connecting = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        action = "Cannot connect to" if connecting else "Lost the connection to"
        return ConnectionClosedError(f"{action} {self.where}: {explain(error)}")

    def _get(self, cursor: _Cursor) -> contextlib.AbstractAsyncContextManager[httpx2.Response]:
        resume = {"Last-Event-ID": cursor.last_id} if cursor.last_id else {}
        extra = {"Accept": EVENTS, **self._session_headers(), **resume}
        return self._http.stream("GET", self._url, headers=extra)

    async def _check(self, response: httpx2.Response, expired: type[Exception]) -> None:
        if response.is_success:
            return
        self.last_status = response.status_code
        if response.status_code == 404 and "mcp-session-id" in response.request.headers:
            self.reason = f"The session at {self.where} has ended"
            self.lost.set()
            raise expired(self.reason)
        raise refusal(self.where, response.status_code, await read_body(response, self.limits))

    async def _read(
        self,
        response: httpx2.Response,
        cursor: _Cursor,
        ear: Ear | None,
        waiting: Callable[[], bool] = lambda: True,
    ) -> None:
        if not is_stream(response):
            if body := await read_body(response, self.limits):
                self.hear(body, ear)
            return
        try:
            async with asyncio.timeout(None) as deadline:
                async for event in read_events(response, self.limits):
                    cursor.last_id = event.id or cursor.last_id
                    if event.retry is not None:
                        cursor.retry = event.retry / 1000
                    if event.event == "message" and event.data.strip():
                        self.hear(event.data.encode(), ear)
                    # Reading on to the end lets the connection be used again.
                    if deadline.when() is None and not waiting():
                        deadline.reschedule(asyncio.get_running_loop().time() + _PARTING_SECONDS)
        except (httpx2.TransportError, TimeoutError):
            if not cursor.last_id:
                raise

    async def _post(self, data: bytes, extra: dict[str, str]) -> None:
        try:
            request = self._http.stream("POST", self._url, content=data, headers=_POST | extra)
            async with request as response:
                await self._check(response, NotDelivered)
                if not is_stream(response):
                    await read_body(response, self.limits)
        except httpx2.HTTPError as error:
            raise self._describe(error) from error

    async def notify(self, method: str, params: Object | None = None) -> None:
        mirrored = {"Mcp-Method": method} if self.revision.stateless else {}
        await self._post(framing.notification(method, params), self._session_headers() | mirrored)

    async def _post_each(self, batch: list[bytes]) -> None:
        """Answers to the server's questions, and cancellations."""
        for data in batch:
            try:
                await self._post(data, self._session_headers())
            except (MCPError, ConnectionClosedError) as error:
                logger.warning("A message did not reach the server: %s", error)

    async def open_push(self) -> bool:
        if self._push is None:
            self._push = asyncio.get_running_loop().create_future()
            self._spawn(self._keep_push_open(self._push))
        # Some servers hold back the response's head until they have something to say.
        await asyncio.wait([self._push], timeout=_PARTING_SECONDS)
        return not self._push.done() or self._push.result()

    async def _keep_push_open(self, opened: "asyncio.Future[bool]") -> None:
        cursor, backoff, again = _Cursor(), Backoff(), False
        while not self.lost.is_set():
            try:
                async with self._get(cursor) as response:
                    if response.status_code in (400, 404, 405) and not opened.done():
                        opened.set_result(False)
                        return
                    if response.status_code == 400 and not cursor.last_id:
                        # How some servers say that they no longer know the session.
                        self.lost.set()
                    if response.is_client_error:
                        cursor.last_id = ""
                    await self._check(response, ConnectionClosedError)
                    if not opened.done():
                        opened.set_result(True)
                    if again:
                        self.on_gap()
                    backoff.connected()
                    await self._read(response, cursor, None)
            except (httpx2.HTTPError, MCPError, OSError) as error:
                logger.debug("The stream from %s failed: %r", self.where, error)
            again = True
            await backoff.wait(at_least=cursor.retry if cursor.last_id else 0)
