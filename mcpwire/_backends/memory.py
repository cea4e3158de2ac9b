"""What processes share. By default nothing, and session records stay in memory."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from mcpwire._protocol.framing import Object
from mcpwire._session.session import Changes

Record: TypeAlias = dict[str, str]
# Each session's record and expiry, the soonest to expire first. It outlives any one event loop.
Records: TypeAlias = OrderedDict[str, tuple[Record, float]]


class NodeGone(Exception):
    """The process that a message belongs to does not answer."""


class Backend:
    shared = False

    def __init__(self, records: Records, ttl: float) -> None:
        self.node = secrets.token_hex(6)
        # A request-state key that every process knows, the current one first.
        self.secrets: list[str] = []
        # By name: what to do with another process's broadcast, and with its question.
        self.listeners: dict[str, Callable[[Object], None]] = {}
        self.responders: dict[str, Callable[[Object], Awaitable[Object]]] = {}
        # Called when broadcasts may have been missed.
        self.on_resync: list[Callable[[], None]] = []
        self._records = records
        self._ttl = ttl

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    async def create(self, session_id: str, record: Record) -> None:
        now = time.monotonic()
        while self._records and next(iter(self._records.values()))[1] < now:
            self._records.popitem(last=False)
        self._records[session_id] = (record, now + self._ttl)

    async def load(self, session_id: str) -> Record | None:
        return dict(self._records[session_id][0]) if await self.touch(session_id) else None

    async def touch(self, session_id: str) -> bool:
        """Put off a session's expiry. Returns whether it still exists."""
        now = time.monotonic()
        record, expiry = self._records.pop(session_id, (None, 0))
        if record is None or expiry < now:
            return False
        self._records[session_id] = (record, now + self._ttl)
        return True

    async def touch_all(self, session_ids: Sequence[str]) -> None:
        for session_id in session_ids:
            if entry := self._records.pop(session_id, None):
                self._records[session_id] = (entry[0], time.monotonic() + self._ttl)

    async def update(self, session_id: str, changes: Changes) -> None:
        record, _ = self._records.get(session_id, ({}, 0))
        for field, value in changes.items():
            if value is None:
                record.pop(field, None)
            else:
                record[field] = value

    async def delete(self, session_id: str) -> None:
        self.release(session_id)

    def release(self, session_id: str) -> None:
        """This process is done with a session, which ends it unless others may serve it."""
        self._records.pop(session_id, None)

    async def broadcast(self, name: str, payload: Object) -> None:
        """Tell every other process."""

    async def ask(self, node: str, name: str, payload: Object) -> Object:
        raise NodeGone
