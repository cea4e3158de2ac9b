"""The transports, and the one function that a new one needs."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Protocol

from mcpwire._runtime.runtime import Runtimes
from mcpwire._runtime.session import Connection
from mcpwire._runtime.source import Trusted

__all__ = ["serve_connection"]


class _Server(Protocol):
    _runtimes: Runtimes


async def serve_connection(
    server: _Server,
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

    async with server._runtimes.running() as runtime:  # noqa: SLF001
        await Connection(runtime, Trusted()).run(messages(), write, runtime.limits.stdin_grace)
