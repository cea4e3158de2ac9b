"""A server on WebSocket."""

import asyncio
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.typing import Subprotocol

from mcpwire._client.endpoint import Endpoint, is_local, refusal, shown
from mcpwire._client.link import Link
from mcpwire._session.outbox import Pump


class WebSocketLink(Link):
    def __init__(self, url: str, endpoint: Endpoint) -> None:
        super().__init__(shown(url), endpoint.limits)
        self._url = url
        self._endpoint = endpoint

    async def live(self) -> None:
        try:
            socket = await connect(
                self._url,
                subprotocols=[Subprotocol("mcp")],
                additional_headers=dict(self._endpoint.headers),
                max_size=self.limits.max_message_bytes,
                compression=None,
                proxy=None if is_local(self._url) else True,
                close_timeout=2,
            )
        except InvalidStatus as error:
            response = error.response
            raise refusal(self.where, response.status_code, bytes(response.body)) from None
        async with socket:
            self.opened()
            writer = asyncio.create_task(self._write(socket))
            reader = asyncio.create_task(self._read(socket))
            try:
                await self.lost.wait()
                await asyncio.wait([writer], timeout=1)
            finally:
                writer.cancel()
                reader.cancel()

    async def _write(self, socket: ClientConnection) -> None:
        async def write(batch: list[bytes]) -> None:
            for data in batch:
                await socket.send(data, text=True)

        try:
            await Pump(self.outbox, None).run(write)
        except ConnectionClosed:
            # The reader reports it, after whatever arrived first.
            return

    async def _read(self, socket: Any) -> None:
        try:
            while True:
                self.hear(await socket.recv(decode=False))
        except ConnectionClosed as error:
            self.close(f"The connection to {self.where} closed: {error}")
