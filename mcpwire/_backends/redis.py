"""A runtime's connections to Redis or Valkey, and the names of what it keeps there."""

import contextlib
import math
import time
from collections.abc import Iterator
from urllib.parse import quote

from mcpwire._backends.bus import Op
from mcpwire._backends.redis_address import AsyncAddress
from mcpwire._backends.redis_faults import Faults
from mcpwire._backends.redis_line import Line, Wire
from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object

# Of session records and of the messages between processes.
FORMAT_VERSION = 1
# After Redis returns, the other processes get this long to subscribe and write back what it lost.
SETTLING_SECONDS = 3.0


class Names:
    def __init__(self, server_name: str, db: int) -> None:
        self._keys = f"mcpwire:v{FORMAT_VERSION}:{quote(server_name, safe='')}"
        # Channels, unlike keys, are common to all of a Redis server's databases.
        self._channels = f"{self._keys}:db{db}"
        self.secret = f"{self._keys}:secret"
        self.revoked = f"{self._keys}:revoked"
        self.ended = f"{self._keys}:ended"
        self.everyone = f"{self._channels}:all"
        # A write that changes nothing, since no such key exists. Only a primary takes it.
        self.probe = ("PEXPIRE", self.session("."), 1)

    def session(self, session_id: str) -> str:
        return f"{self._keys}:session:{session_id}"

    def key(self, kind: str, name: str) -> str:
        return f"{self._keys}:{kind}:{quote(name, safe=':')}"

    def tagged(self, kind: str) -> str:
        """The start of keys that one script uses together, and so must share a hash slot."""
        return f"{self._keys}:{{{kind}}}:"

    def node(self, node: str) -> str:
        return f"{self._channels}:node:{node}"


def bus_message(op: Op, sender: str, payload: Object) -> bytes:
    return framing.encode({"op": op, "from": sender, **payload})


class Database:
    """Each use has a line of its own, so that a burst of one does not hold up another."""

    def __init__(self, url: str, server_name: str) -> None:
        self.address = AsyncAddress(url)
        self.names = Names(server_name, self.address.db)
        self.faults = Faults()
        # The one that the bus listens on.
        self.subscription = Wire(self.address)
        # False while Redis cannot be reached, for callers who would sooner not wait for it.
        self.answers = True
        # When Redis last came back, or was found to have lost its data.
        self.returned_at = -math.inf
        self._returns_under_way = 0
        self._lines: dict[tuple[str, str], Line] = {}
        self._closed = False
        # It is opened together with the subscription, so that both lead to the same server.
        self.watched = self.line("sessions", "watch")

    def line(self, holds: str, use: str = "", blocks: float = 0) -> Line:
        if (line := self._lines.get((holds, use))) is None:
            line = self._lines[holds, use] = Line(self.address, self.faults, holds, blocks)
            line.closed = self._closed
        return line

    @property
    def lines(self) -> list[Line]:
        return [*self._lines.values()]

    @property
    def wires(self) -> list[Wire]:
        return [self.subscription, *(line.wire for line in self.lines)]

    @property
    def is_settling(self) -> bool:
        is_recent = time.monotonic() < self.returned_at + SETTLING_SECONDS
        return is_recent or self._returns_under_way > 0 or not self.subscription.is_open

    @contextlib.contextmanager
    def returning(self) -> Iterator[None]:
        """Around the steps before a new `returned_at`, in which Redis may already look whole."""
        self._returns_under_way += 1
        try:
            yield
        finally:
            self._returns_under_way -= 1

    async def aclose(self) -> None:
        self._closed = True
        for line in self.lines:
            await line.aclose()
        await self.subscription.close()
        await self.address.aclose()
