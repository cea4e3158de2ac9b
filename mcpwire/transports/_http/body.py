"""Reads a POST's body, within the limits on its size and time."""

import asyncio
from typing import Any

from mcpwire._protocol.codes import Refusal, bad_request, over_limit, quoted, too_large
from mcpwire._runtime.runtime import Runtime
from mcpwire.transports._http import JSON, HttpRequest

_TICKS_IN_TIMEOUT = 10
_LATE = -1


class Bodies:
    """One clock times them all: a timer for each request would be a tenth of a quick call."""

    def __init__(self, runtime: Runtime) -> None:
        self._loop = runtime.loop
        self._limits = runtime.limits
        # Each task that is reading, and the tick at which it began.
        self._readers: dict[asyncio.Task[Any], int] = {}
        self._tick = 0
        runtime.spawn(self._keep_time())

    async def read(self, request: HttpRequest) -> bytes:
        headers = request.headers
        content_type = headers.get(b"content-type", JSON)
        if content_type != JSON and content_type.split(b";")[0].strip().lower() != JSON:
            found = quoted(content_type.decode("latin-1"))
            raise bad_request(f"Content-Type must be application/json, not {found}", 415)
        limit, length = self._limits.max_message_bytes, headers.get(b"content-length", b"")
        if length.isdigit() and (len(length) > 18 or int(length) > limit):
            raise too_large(limit)
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._readers[task] = self._tick
        try:
            return await request.body(limit)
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
