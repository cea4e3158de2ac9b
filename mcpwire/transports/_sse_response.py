"""The one module that touches sse-starlette."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.types import Receive, Scope, Send

from mcpwire._session.host import Host
from mcpwire.transports._http import EventStream

# Writes events for as long as it has any, and says whether the connection is still sound.
Producer: TypeAlias = Callable[[Callable[[bytes], Awaitable[None]]], Awaitable[bool]]


class _Stalled(Exception):
    """Ends the response without the last write, which a stalled reader would block too."""


async def stream(produce: Producer, scope: Scope, receive: Receive, send: Send, host: Host) -> None:
    """The library opens the response, watches for a disconnect and closes it.

    Events go straight to ASGI: its own path costs a cancel scope for each.
    """

    async def body() -> AsyncIterator[bytes]:
        if not await produce(EventStream(send).write):
            raise _Stalled
        return
        yield

    # The flag is global and never reset, so an earlier server's exit would end this stream.
    AppStatus.should_exit = False
    response = EventSourceResponse(
        body(),
        headers={"Cache-Control": "no-cache, no-transform"},
        ping=0,
        shutdown_grace_period=host.limits.shutdown_grace + 1,
    )
    with contextlib.suppress(_Stalled):
        await response(scope, receive, send)
