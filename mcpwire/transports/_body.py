"""Reads a POST's body, within the limits on its size and time."""

import asyncio
from typing import Any

from starlette.types import Receive

from mcpwire._protocol.codes import Refusal, bad_request, over_limit, quoted, too_large
from mcpwire._protocol.headers import Headers
from mcpwire._session.host import Host
from mcpwire.transports._http import JSON, ClientGone

_TICKS_IN_TIMEOUT = 10
_LATE = -1


class Bodies:
    """One clock times them all: a timer for each request would be a tenth of a quick call."""

    def __init__(self, host: Host) -> None:
        self._loop = host.loop
        self._limits = host.limits
        # Each task that is reading, and the tick at which it began.
        self._readers: dict[asyncio.Task[Any], int] = {}
        self._tick = 0
        host.spawn(self._keep_time())

    async def read(self, headers: Headers, receive: Receive) -> bytes:
        content_type = headers.get(b"content-type", JSON[1])
        if content_type != JSON[1] and content_type.split(b";")[0].strip().lower() != JSON[1]:
            found = quoted(content_type.decode("latin-1"))
            raise bad_request(f"Content-Type must be application/json, not {found}", 415)
        limit, length = self._limits.max_message_bytes, headers.get(b"content-length", b"")
        if length.isdigit() and (len(length) > 18 or int(length) > limit):
            raise too_large(limit)
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._readers[task] = self._tick
        chunks, size = [], 0
        try:
            while (event := await receive())["type"] == "http.request":
                chunks.append(chunk := event.get("body", b""))
                if (size := size + len(chunk)) > limit:
                    raise too_large(limit)
                if not event.get("more_body"):
                    return b"".join(chunks)
            raise ClientGone
        except asyncio.CancelledError:
            if self._readers[task] != _LATE or task.uncancel():
                raise
            error = over_limit(
                "The body came too slowly", "body_timeout", self._limits.body_timeout
            )
            closing = [(b"connection", b"close")]
            raise Refusal(408, error.code, error.message, error.data, closing) from None
        finally:
            del self._readers[task]

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(self._limits.body_timeout / _TICKS_IN_TIMEOUT)
            self._tick += 1
            for task, began in self._readers.items():
                if _LATE < began < self._tick - _TICKS_IN_TIMEOUT:
                    self._readers[task] = _LATE
                    task.cancel()
