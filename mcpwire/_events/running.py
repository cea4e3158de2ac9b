"""The extension at work on one runtime: its logs, their tails, and its background jobs."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING

from mcpwire._backends.eventlog import Log
from mcpwire._backends.tables import MemoryTables, Tables
from mcpwire._events.exclusive import Job, Lease
from mcpwire._events.kinds import EventKind
from mcpwire._events.tail import Tail
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.tally import Reading
from mcpwire.errors import MCPError

if TYPE_CHECKING:
    from mcpwire._backends.redis_eventlog import RedisLog
    from mcpwire._events.webhooks.subscriptions import Webhooks

# How long Redis keeps the webhooks of a type that no process serves any more, past their TTL.
_ORPHAN_SECONDS = 24 * 3600


class RunningEvents:
    def __init__(self, runtime: Runtime, kinds: dict[str, EventKind]) -> None:
        self.runtime = runtime
        self._kinds = kinds
        self._redis_logs: dict[str, RedisLog] = {}
        self._tails: dict[Log, Tail] = {}
        self._sources: dict[str, asyncio.Task[None]] = {}
        runtime.on_measure.append(self._measure)

    def _measure(self, reading: Reading) -> None:
        for tail in self._tails.copy().values():
            subscribers = tail.subscribers.copy()
            reading.subscribers += len(subscribers)
            reading.subscriptions += len(subscribers)
            for subscriber in subscribers:
                subscriber.measure(reading)

    @cached_property
    def _tables(self) -> Tables:
        if (database := self.runtime.database) is None:
            return MemoryTables()
        from mcpwire._backends.redis_tables import RedisTables

        return RedisTables(database, self.runtime.limits.webhook_ttl + _ORPHAN_SECONDS)

    @cached_property
    def webhooks(self) -> "Webhooks":
        from mcpwire._events.webhooks.subscriptions import Webhooks

        return Webhooks(self.runtime, self._tables, self._kinds, self.tail)

    @property
    def _has_principals(self) -> bool:
        settings = self.runtime.settings
        return (settings.verifier or settings.guard) is not None or "webhooks" in vars(self)

    def redis_log(self, name: str) -> "RedisLog":
        if name not in self._redis_logs:
            from mcpwire._backends.redis_eventlog import RedisLog

            assert self.runtime.database is not None
            self._redis_logs[name] = RedisLog(self.runtime.database, name, self.runtime.limits)
        return self._redis_logs[name]

    def log(self, kind: EventKind) -> Log:
        in_redis = self.runtime.database is not None and kind.history is None
        return self.redis_log(kind.key) if in_redis else kind.log

    def tail(self, kind: EventKind) -> Tail:
        if (log := self.log(kind)) not in self._tails:
            self._tails[log] = Tail(self.runtime, kind.key, log)
        return self._tails[log]

    def start_jobs(self, sources: dict[str, Job]) -> None:
        """Starts what does not run yet."""
        for name, source in sources.copy().items():
            if name not in self._sources:
                lease = Lease(self.runtime, self._tables, f"source:{name}")
                self._sources[name] = self.runtime.spawn(lease.keep_running(source))
        for kind in list(self._kinds.values()):
            if "webhook" in kind.modes and self._has_principals:
                self.webhooks.deliver(kind.key)

    def replace(self, kind: EventKind) -> None:
        for subscriber in self.tail(kind).subscribers:
            subscriber.replaced(kind)

    def withdraw(self, kind: EventKind, reason: MCPError) -> None:
        if (tail := self._tails.pop(self.log(kind), None)) is not None:
            tail.withdrawn = reason
            for subscriber in list(tail.subscribers):
                subscriber.terminate(reason)
        if "webhook" in kind.modes and self._has_principals:
            self.webhooks.withdraw(kind.key, reason)
