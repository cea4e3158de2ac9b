"""A server on the HTTP+SSE transport of 2024-11-05."""

import asyncio
import functools
from collections.abc import AsyncIterator
from urllib.parse import urljoin

import httpx2

from mcpwire._client.endpoint import Endpoint, HttpStatus, refusal, shown
from mcpwire._client.http import EVENTS, JSON, http_client, is_stream, read_body, read_events
from mcpwire._client.link import Link, explain
from mcpwire._protocol import framing
from mcpwire._session.outbox import Pump

_ENDPOINT_SECONDS = 10


class SseLink(Link):
    may_be_stateless = False

    def __init__(self, url: str, endpoint: Endpoint) -> None:
        super().__init__(shown(url), endpoint.limits)
        self._url = url
        self._new_client = functools.partial(http_client, url, endpoint)

    async def live(self) -> None:
        async with (
            self._new_client() as http,
            http.stream("GET", self._url, headers={"Accept": EVENTS}) as response,
        ):
            if not is_stream(response):
                body = await read_body(response, self.limits)
                raise refusal(self.where, response.status_code, body)
            events = read_events(response, self.limits)
            endpoint = urljoin(str(response.url), await self._endpoint(events))
            self.opened()
            tasks = [
                asyncio.create_task(self._read(events)),
                asyncio.create_task(self._write(http, endpoint)),
            ]
            try:
                await self.lost.wait()
                await asyncio.wait(tasks, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _endpoint(self, events: AsyncIterator[httpx2.ServerSentEvent]) -> str:
        try:
            async with asyncio.timeout(_ENDPOINT_SECONDS):
                async for event in events:
                    if event.event == "endpoint":
                        return event.data
        except TimeoutError:
            pass
        raise HttpStatus(f"{self.where} sent no endpoint event", 200)

    async def _read(self, events: AsyncIterator[httpx2.ServerSentEvent]) -> None:
        try:
            async for event in events:
                if event.event == "message" and event.data:
                    self.hear(event.data.encode())
            self.close(self.reason)
        except Exception as error:
            self.close(f"Lost the connection to {self.where}: {explain(error)}")

    async def _write(self, http: httpx2.AsyncClient, endpoint: str) -> None:
        async def write(batch: list[bytes]) -> None:
            # One at a time, so that a cancellation cannot overtake its request.
            for data in batch:
                try:
                    answer = await http.post(endpoint, content=data, headers={"Content-Type": JSON})
                except (httpx2.HTTPError, OSError) as error:
                    self.close(f"Lost the connection to {self.where}: {explain(error)}")
                    return
                if not answer.is_success:
                    self._refused(data, answer)

        await Pump(self.outbox, None).run(write)

    def _refused(self, data: bytes, answer: httpx2.Response) -> None:
        error = refusal(self.where, answer.status_code, answer.content)
        message = framing.decode(data, max_depth=1024)
        if "method" in message:
            self.fail(framing.id_of(message), error)
        if answer.status_code == 404:
            self.close(f"The session at {self.where} has ended")
