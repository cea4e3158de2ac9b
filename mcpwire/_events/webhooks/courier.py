"""Delivers the webhooks of one event type, in the one process that holds their lease."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from mcpwire._backends.tables import Tables
from mcpwire._events.exclusive import PARTING_SECONDS
from mcpwire._events.webhooks.records import (
    Progress,
    Webhook,
    progress_of,
    progress_table,
    read_webhook,
    webhooks_table,
)
from mcpwire._events.webhooks.sender import Sender
from mcpwire.errors import MCPError

_SAVE_SECONDS = 0.5
# Each change is also announced to the courier. This finds one whose announcement was lost.
_RELOAD_SECONDS = 30


class Courier:
    def __init__(
        self, tables: Tables, name: str, build: Callable[[Webhook, Progress], Sender | None]
    ) -> None:
        self._tables = tables
        self._webhooks, self._progress = webhooks_table(name), progress_table(name)
        self._build = build
        self._senders: dict[str, Sender] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._saved: dict[str, bytes] = {}
        # So that an older reading of the table is never applied after a newer one.
        self._reading = asyncio.Lock()
        self._reload_at = 0.0
        self._ended = False

    def reload_soon(self) -> None:
        self._reload_at = 0

    async def run(self) -> None:
        try:
            while True:
                # The bus has logged that Redis is down.
                with contextlib.suppress(MCPError):
                    if due := time.monotonic() >= self._reload_at:
                        await self._reload()
                    await self._save(everything=due)
                await asyncio.sleep(_SAVE_SECONDS)
        finally:
            self._ended = True
            for key, sender in self._senders.items():
                sender.stop()
                self._expiries[key].cancel()
            with contextlib.suppress(MCPError, TimeoutError):
                async with asyncio.timeout(PARTING_SECONDS):
                    await self._save(everything=True)

    async def _reload(self) -> None:
        async with self._reading:
            stored = await self._tables.load(self._webhooks)
            self._saved = await self._tables.load(self._progress)
            self._reload_at, expired = time.monotonic() + _RELOAD_SECONDS, []
            for key in stored.keys() | self._senders.keys():
                webhook = read_webhook(stored.get(key))
                self._apply(key, webhook)
                if webhook is not None and webhook.expires <= time.time():
                    expired.append(key)
            if orphans := self._saved.keys() - stored.keys():
                await self._tables.put(self._progress, dict.fromkeys(orphans))
        for key in expired:
            await self._tables.swap(self._webhooks, key, stored[key], None)

    async def _save(self, *, everything: bool) -> None:
        values = {}
        for key, sender in self._senders.items():
            if everything or sender.changed:
                sender.changed = False
                value = sender.progress().model_dump_json().encode()
                if value != self._saved.get(key):
                    values[key] = value
        if values:
            try:
                await self._tables.put(self._progress, values)
            except MCPError:
                self.reload_soon()
                raise
            self._saved |= values

    async def refresh(self, key: str, clients_cursor: str | None) -> Progress | None:
        """Takes up a change to one subscription, and tells how that stands."""
        try:
            async with self._reading:
                webhook = read_webhook(await self._tables.get(self._webhooks, key))
                if key not in self._senders and key not in self._saved:
                    self._saved[key] = await self._tables.get(self._progress, key) or b""
                self._apply(key, webhook)
        except MCPError:
            self.reload_soon()
            raise
        return self._senders[key].refreshed(clients_cursor) if key in self._senders else None

    def rebuild(self, is_affected: Callable[[Webhook], bool]) -> None:
        for key, sender in list(self._senders.items()):
            if is_affected(sender.webhook):
                self._drop(key)
                self._apply(key, sender.webhook)

    def _apply(self, key: str, webhook: Webhook | None) -> None:
        sender = self._senders.get(key)
        if self._ended or (sender is not None and sender.webhook == webhook):
            return
        if webhook is None or webhook.expires <= time.time():
            self._drop(key)
            return
        if sender is None or not sender.update(webhook):
            self._drop(key)
            sender = self._build(webhook, progress_of(webhook, self._saved.get(key)))
            if sender is None:
                return
            self._senders[key] = sender
            sender.start()
        else:
            self._expiries[key].cancel()
        loop = asyncio.get_running_loop()
        self._expiries[key] = loop.call_later(webhook.expires - time.time(), self._drop, key)

    def _drop(self, key: str) -> None:
        if (sender := self._senders.pop(key, None)) is not None:
            sender.stop()
            self._expiries.pop(key).cancel()
            self._saved[key] = sender.progress().model_dump_json().encode()
