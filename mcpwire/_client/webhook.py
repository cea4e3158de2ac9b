"""Keeps a webhook subscription alive. The deliveries go to a route of the caller's."""

import asyncio
import contextlib
import time
from datetime import datetime

from mcpwire._client.callbacks import Callback
from mcpwire._client.events import choose_mode, may_pass, report_gap, send
from mcpwire._client.failures import Backoff
from mcpwire._client.remote import Remote
from mcpwire._log import logger
from mcpwire._protocol.events import CALLBACK_ENDPOINT_ERROR
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

# A refresh also moves the cursor, tells a gap and resumes a suspended delivery.
_SOONEST_REFRESH, _LATEST_REFRESH = 0.25, 300.0
_ANSWER_SECONDS, _PARTING_SECONDS = 30, 2


class WebhookHandle:
    """What `Client.webhook` yields."""

    id: str

    def __init__(self, remote: Remote, params: Object, on_gap: Callback | None) -> None:
        self.cursor: str | None = params["cursor"]
        # The server's last `deliveryStatus`.
        self.status: Object = {}
        self._remote = remote
        self._params = params
        self._on_gap = on_gap
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await choose_mode(self._remote, self._params["name"], ("webhook",))
        granted = await self._subscribe()
        self._params["maxAgeMs"] = None
        self._task = asyncio.create_task(self._keep_alive(await self._take(granted)))

    async def _subscribe(self) -> Object:
        params = self._params | {"cursor": self.cursor}
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await send(self._remote, "events/subscribe", params)

    async def _take(self, granted: Object) -> float:
        """Returns the seconds until the next refresh."""
        self.id, self.status = granted.get("id", ""), granted.get("deliveryStatus") or {}
        if granted.get("truncated"):
            await report_gap(self._params["name"], self._on_gap)
        self.cursor = granted.get("cursor")
        if (deadline := granted.get("refreshBefore")) is None:
            return _LATEST_REFRESH
        left = datetime.fromisoformat(deadline).timestamp() - time.time()
        return max(_SOONEST_REFRESH, min(left / 2, _LATEST_REFRESH))

    async def _refresh(self) -> Object:
        backoff = Backoff()
        while True:
            try:
                return await self._subscribe()
            except (MCPError, OSError) as error:
                endpoint_down = getattr(error, "code", None) == CALLBACK_ENDPOINT_ERROR
                if self._remote.closed or not (may_pass(error) or endpoint_down):
                    raise
            await backoff.wait()

    async def _keep_alive(self, delay: float) -> None:
        try:
            while True:
                await asyncio.sleep(delay)
                delay = await self._take(await self._refresh())
        except Exception as error:
            logger.warning("The webhook %s is no longer refreshed: %r", self.id, error)
            raise

    async def wait(self) -> None:
        """Goes on for as long as the subscription does, and raises what ended it."""
        assert self._task is not None
        await asyncio.shield(self._task)

    async def aclose(self) -> None:
        if self._task is None:
            return
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        key = {name: self._params[name] for name in ("name", "arguments")}
        key["delivery"] = {"url": self._params["delivery"]["url"]}
        # Failing that, it expires.
        with contextlib.suppress(MCPError, OSError):
            async with asyncio.timeout(_PARTING_SECONDS):
                await send(self._remote, "events/unsubscribe", key)
