"""The one module that touches sse-starlette."""

from collections.abc import AsyncIterator

from sse_starlette import __version__
from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.types import Receive, Scope, Send

from mcpwire.transports._http import Stream, WriteEvents

# The interval that turns its own pings off. Older releases take 0 to mean no pause between them.
_OFF = 10**9 if __version__.startswith("3.") else 0


class _Stalled(Exception):
    """Ends the response without the last write, which a stalled reader would block too."""


async def response_for(
    stream: Stream, write: WriteEvents, grace: float, scope: Scope, receive: Receive, send: Send
) -> None:
    """The library opens the response, watches for a disconnect and closes it.

    Events go straight to ASGI: its own path costs a cancel scope for each.
    """

    async def body() -> AsyncIterator[bytes]:
        if not await stream.produce(write):
            raise _Stalled
        return
        yield

    # The flag is global and never reset, so an earlier server's exit would end this stream.
    AppStatus.should_exit = False
    headers = {"Cache-Control": "no-cache, no-transform"}
    response = EventSourceResponse(body(), headers=headers, ping=_OFF, shutdown_grace_period=grace)
    response.raw_headers += stream.headers
    try:
        await response(scope, receive, send)
    except* _Stalled:
        pass
