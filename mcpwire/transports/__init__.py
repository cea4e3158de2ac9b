"""The transports, and the one function that a new one needs."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from mcpwire._session.connection import Connection

if TYPE_CHECKING:
    from mcpwire._front.base import BaseServer

__all__ = ["serve_connection"]


async def serve_connection(
    server: "BaseServer",
    incoming: AsyncIterable[bytes],
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    """Serve one client, of either era, over anything that carries whole messages both ways.

    Returns when `incoming` has ended and running calls are answered, or when `send` raises
    OSError. The caller is trusted as on stdio: no token is checked.
    """

    async def messages() -> AsyncIterator[list[bytes]]:
        async for data in incoming:
            yield [data]

    async def write(batch: list[bytes]) -> None:
        for data in batch:
            await send(data)

    async with server._engine.running() as host:
        await Connection(host).run(messages(), write, linger=host.limits.stdin_grace)
