"""A subscriber whose events go out as POSTs, each with its own retries."""

import asyncio
import hmac
import random
import secrets
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from mcpwire._events.kinds import Occurrence, Selection
from mcpwire._events.tail import Subscriber, Tail
from mcpwire._events.webhooks.posting import Failure, Poster
from mcpwire._events.webhooks.records import Progress, Webhook
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._runtime.tally import Reading
from mcpwire._session.settings import Limits

# Events that may be unsettled at once. Later ones wait in the log.
_WINDOW, _WINDOW_BYTES = 64, 1024 * 1024
_ATTEMPTS = 5


def retry_delays(limits: Limits) -> list[float]:
    first = limits.webhook_retry_delay
    return [first * 5**retry * random.uniform(1, 1.2) for retry in range(_ATTEMPTS - 1)]


def control_id(kind: str) -> str:
    return f"msg_{kind}_{secrets.token_hex(16)}"


class Sender(Subscriber):
    def __init__(
        self, tail: Tail, selection: Selection, webhook: Webhook, progress: Progress, poster: Poster
    ) -> None:
        super().__init__(tail, selection, progress.cursor)
        self.webhook = webhook
        self._keys = webhook.keys(tail.runtime.secrets)
        # Whether there is progress to save, beyond the passing of events that it does not want.
        self.changed = False
        self._principal = webhook.principal
        self._progress = progress
        self._poster = poster
        # In the log's order: each unsettled message's task, and the cursor before it.
        self._unsettled: dict[asyncio.Task[Any], str] = {}
        self._begun_at: dict[asyncio.Task[Any], float] = {}
        self._settled = asyncio.Event()
        self._unsettled_bytes = 0
        self._successes = self._suspended = 0
        # Wakes suspended messages at a success or a refresh.
        self._resumed = asyncio.Event()
        self._telling_gap = asyncio.Lock()
        self._losses = self._losses_told = 0

    def update(self, webhook: Webhook) -> bool:
        """Takes a refreshed record, unless that calls for a new subscriber."""
        keys, old = webhook.keys(self.tail.runtime.secrets), self.webhook
        if continues := bool(keys) and (webhook.generation, webhook.confined) == (
            old.generation,
            old.confined,
        ):
            self.webhook, self._keys = webhook, keys
        return continues

    @property
    def _watermark(self) -> str:
        return next(iter(self._unsettled.values()), self.cursor)

    def progress(self) -> Progress:
        now = {"cursor": self._watermark, "active": not self._suspended}
        return self._progress.model_copy(update=now)

    def refreshed(self, clients_cursor: str | None) -> Progress:
        """What the client is told in answer to its refresh, which resumes suspended retries."""
        progress = self.progress()
        if progress.untold_gap is not None:
            self._progress.untold_gap, self._progress.skipped_from = None, clients_cursor
            self.changed = True
        self._resume()
        return progress

    def _resume(self) -> None:
        self._resumed.set()
        self._resumed.clear()

    def has_room(self) -> bool:
        return len(self._unsettled) < _WINDOW and self._unsettled_bytes < _WINDOW_BYTES

    async def room(self) -> None:
        while not self.has_room():
            self._settled.clear()
            await self._settled.wait()

    def measure(self, reading: Reading) -> None:
        super().measure(reading)
        if begun_at := self._begun_at.copy():
            reading.waits_since(min(begun_at.values()))

    def deliver(self, occurrence: Occurrence) -> None:
        record = occurrence.record
        self._begin(record.previous, self._send_event(occurrence), len(record.body))

    def gap(self, before: str, after: str) -> None:
        self._begin(before, self._send_gap(after))

    def _begin(self, before: str, sending: Coroutine[Any, Any, None], size: int = 0) -> None:
        task = self.tail.runtime.spawn(sending)
        self._unsettled[task], self._begun_at[task] = before, time.monotonic()
        self._unsettled_bytes += size
        task.add_done_callback(partial(self._settle, size))

    def _settle(self, size: int, task: "asyncio.Task[None]") -> None:
        # One that was cut short holds the watermark, so that the next process sends it.
        if not task.cancelled() and task.exception() is None:
            del self._unsettled[task], self._begun_at[task]
            self._unsettled_bytes -= size
            self._settled.set()
            self.changed = True

    def stop(self) -> None:
        super().stop()
        for task in self._unsettled:
            task.cancel()

    def _cursor_with(self, own: str) -> str:
        """A message carries its own position only once all before it are settled."""
        is_first = next(iter(self._unsettled)) is asyncio.current_task()
        return self._progress.untold_gap or (own if is_first else self._watermark)

    async def _send_event(self, occurrence: Occurrence) -> None:
        own = occurrence.record.cursor
        # Not random, so that a process that takes over repeats the id with the message.
        digest = hmac.digest(self.webhook.generation.encode(), own.encode(), "sha256")
        message_id = f"msg_{digest[:16].hex()}"
        if not await self._send(message_id, lambda: occurrence.with_cursor(self._cursor_with(own))):
            self.tail.runtime.tally.dropped("webhook_message")
            await self._send_gap(own)

    async def _send_gap(self, after: str) -> None:
        self._losses = own = self._losses + 1
        covered = own

        def body() -> bytes:
            # One message stands for all that were lost before it went out.
            nonlocal covered
            covered = self._losses
            return framing.encode({"type": "gap", "cursor": self._cursor_with(after)})

        async with self._telling_gap:
            if self._losses_told < own:
                if not await self._send(control_id("gap"), body):
                    self._progress.untold_gap = self._progress.untold_gap or self._watermark
                self._losses_told = covered

    async def _send(self, message_id: str, body: Callable[[], bytes]) -> bool:
        """Whether the endpoint has taken the message, or has said that it does not want it."""
        successes = self._successes
        for attempt in range(1, _ATTEMPTS + 2):
            if (failure := await self._attempt(message_id, body)) is None:
                return True
            if failure.is_final:
                return failure.is_unwanted
            if attempt < _ATTEMPTS:
                await asyncio.sleep(retry_delays(self.tail.runtime.limits)[attempt - 1])
            elif attempt == _ATTEMPTS and self._successes == successes:
                # The endpoint is down, through no fault of this message, which gets one more try.
                self._suspended += 1
                await self._resumed.wait()
                self._suspended -= 1
            else:
                break
        logger.warning("Gave up a message of the webhook %s: %s", self.webhook.id, failure)
        return False

    async def _attempt(self, message_id: str, body: Callable[[], bytes]) -> Failure | None:
        progress = self._progress
        try:
            async with self._poster.turn(self._principal, self.webhook.url) as endpoint:
                keys = self.webhook.in_use(self._keys)
                await endpoint.post(self.webhook.id, message_id, body(), keys)
        except Failure as failure:
            if not failure.is_unwanted:
                self.tail.runtime.tally.webhook_failed()
                progress.error = failure.category
                progress.failed_since = progress.failed_since or time.time()
                self.changed = True
            return failure
        progress.delivered_at, progress.error, progress.failed_since = time.time(), None, None
        self._successes += 1
        self._resume()
        return None
