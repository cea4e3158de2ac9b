"""An HTTP client whose cost for a request does not grow with the responses that are open."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx2

_REQUESTS_PER_POOL = 8
# Pools with no request are kept for the next burst, as long as httpx keeps an idle connection.
_MOST_SPARES, _SPARE_SECONDS = 16, 5.0


class Pools:
    """httpx looks at all of a pool's connections for each request, so many are split up."""

    def __init__(self, **settings: Any) -> None:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=_REQUESTS_PER_POOL)
        self._settings: dict[str, Any] = settings | {"limits": limits}
        self.first = httpx2.AsyncClient(**self._settings)
        # Each client, and how many requests it has.
        self._loads = {self.first: 0}
        # Those besides the first that have none, and since when. The oldest comes first.
        self._spares: dict[httpx2.AsyncClient, float] = {}

    @contextlib.asynccontextmanager
    async def with_room(self) -> AsyncIterator[httpx2.AsyncClient]:
        loads = self._loads
        client = next((each for each, load in loads.items() if load < _REQUESTS_PER_POOL), None)
        client = client or httpx2.AsyncClient(cookies=self.first.cookies.jar, **self._settings)
        loads[client] = loads.get(client, 0) + 1
        self._spares.pop(client, None)
        try:
            yield client
        finally:
            loads[client] -= 1
            if client is not self.first and not loads[client]:
                self._spares[client] = time.monotonic()
            await self._close_needless_spares()

    async def _close_needless_spares(self) -> None:
        while spares := self._spares:
            oldest, since = next(iter(spares.items()))
            if len(spares) <= _MOST_SPARES and time.monotonic() - since < _SPARE_SECONDS:
                return
            del spares[oldest], self._loads[oldest]
            await oldest.aclose()

    async def aclose(self) -> None:
        for client in [*self._loads]:
            await client.aclose()
