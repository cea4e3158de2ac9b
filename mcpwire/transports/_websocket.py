"""WebSocket: one message in each text frame."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.types import Message, Receive, Scope, Send

from mcpwire._session.connection import Connection
from mcpwire._session.host import Host
from mcpwire._session.session import Source
from mcpwire.errors import MCPError
from mcpwire.transports._http import Watch, refuse

GOING_AWAY, POLICY_VIOLATION = 1001, 1008


async def serve(host: Host, source: Source, receive: Receive, send: Send) -> None:
    await receive()
    offered = "mcp" in source.scope.get("subprotocols", ())
    await send({"type": "websocket.accept", "subprotocol": "mcp" if offered else None})
    connection = Connection(host, source)
    gone = False

    async def frames() -> AsyncIterator[tuple[bytes]]:
        nonlocal gone
        while (event := await receive())["type"] == "websocket.receive":
            text = event.get("text")
            yield (event["bytes"] if text is None else text.encode(),)
        gone = True

    async def write(batch: list[bytes]) -> None:
        # Keep-alives are the ASGI server's pings.
        try:
            for data in batch:
                await send({"type": "websocket.send", "text": data.decode()})
        except RuntimeError as error:
            # How ASGI servers say that they have closed the socket themselves.
            raise ConnectionError from error

    with Watch(source, connection.session.close) as watch:
        await connection.run(frames(), write)
    if gone or connection.pump.broken:
        return
    code, reason = GOING_AWAY, "The server is shutting down"
    if watch.expired:
        code, reason = POLICY_VIOLATION, "The token has expired"
    with contextlib.suppress(OSError, RuntimeError):
        async with asyncio.timeout(1):
            await send({"type": "websocket.close", "code": code, "reason": reason})


async def deny(scope: Scope, receive: Receive, send: Send, error: MCPError) -> None:
    """Refuse the upgrade with a real HTTP response, or a bare 403 if the server cannot."""

    async def send_denial(message: Message) -> None:
        await send({**message, "type": "websocket." + message["type"]})

    await receive()
    if "websocket.http.response" in (scope.get("extensions") or {}):
        await refuse(send_denial, error)
    else:
        await send({"type": "websocket.close", "code": POLICY_VIOLATION})
