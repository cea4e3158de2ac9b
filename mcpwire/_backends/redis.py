"""A server's place in Redis or Valkey: its names there, its connections and its sessions."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import quote

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from mcpwire._backends.bus import Op
from mcpwire._backends.sessions import Changes, Record
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import unavailable
from mcpwire._protocol.framing import Object

# Of session records and of the messages between processes.
FORMAT_VERSION = 1
# Seconds that one exchange with Redis may take.
TIMEOUT = 2.0
# A change to a session that has just ended must not leave a partial record behind.
_UPDATE = """
if redis.call('exists', KEYS[1]) == 0 then return 0 end
for field, value in pairs(cjson.decode(ARGV[1])) do
    if value == cjson.null then redis.call('hdel', KEYS[1], field)
    else redis.call('hset', KEYS[1], field, value) end
end
return redis.call('publish', ARGV[2], ARGV[3])
"""


class Names:
    def __init__(self, server_name: str, pool: Any) -> None:
        self._keys = f"mcpwire:v{FORMAT_VERSION}:{quote(server_name, safe='')}"
        # Channels, unlike keys, are common to all of a Redis server's databases.
        self._channels = f"{self._keys}:db{pool.connection_kwargs.get('db', 0)}"
        self.secret = f"{self._keys}:secret"
        self.everyone = f"{self._channels}:all"

    def session(self, session_id: str) -> str:
        return f"{self._keys}:session:{session_id}"

    def node(self, node: str) -> str:
        return f"{self._channels}:node:{node}"


def bus_message(op: Op, sender: str, payload: Object) -> bytes:
    return framing.encode({"op": op, "from": sender, **payload})


class Database:
    """The connections that the bus and the stores share on one event loop."""

    def __init__(self, url: str, server_name: str) -> None:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=64,
            socket_connect_timeout=TIMEOUT,
            # A repeated command could deliver a forwarded call twice.
            retry=Retry(NoBackoff(), 0),
        )
        # An app's own URL may ask for text, and the URL wins over an argument.
        pool.connection_kwargs["decode_responses"] = False
        self.client: Any = Redis.from_pool(pool)
        self.names = Names(server_name, pool)

    @contextlib.asynccontextmanager
    async def reach(self) -> AsyncIterator[Any]:
        try:
            async with asyncio.timeout(TIMEOUT):
                yield self.client
        except (RedisError, OSError) as error:
            logger.debug("Redis failed: %r", error)
            raise unavailable("Redis, which holds the sessions, is unavailable") from None


class RedisSessions:
    """Each change is announced on the bus as coming from `node`."""

    def __init__(self, database: Database, node: str, ttl: float) -> None:
        self._reach = database.reach
        self._names = database.names
        self._node = node
        self._ttl_ms = max(1, int(ttl * 1000))

    async def create(self, session_id: str, record: Record) -> None:
        key = self._names.session(session_id)
        async with self._reach() as redis:
            await redis.pipeline().hset(key, mapping=record).pexpire(key, self._ttl_ms).execute()

    async def load(self, session_id: str) -> Record | None:
        key = self._names.session(session_id)
        async with self._reach() as redis:
            record, _ = await redis.pipeline().hgetall(key).pexpire(key, self._ttl_ms).execute()
        return {field.decode(): value.decode() for field, value in record.items()} or None

    async def touch(self, session_id: str) -> bool:
        async with self._reach() as redis:
            return bool(await redis.pexpire(self._names.session(session_id), self._ttl_ms))

    async def touch_all(self, session_ids: Sequence[str]) -> None:
        for start in range(0, len(session_ids), 1000):
            async with self._reach() as redis:
                pipeline = redis.pipeline(transaction=False)
                for session_id in session_ids[start : start + 1000]:
                    pipeline.pexpire(self._names.session(session_id), self._ttl_ms)
                await pipeline.execute()

    async def update(self, session_id: str, changes: Changes) -> None:
        key, everyone = self._names.session(session_id), self._names.everyone
        message = bus_message(Op.CHANGED, self._node, {"session": session_id, "changes": changes})
        async with self._reach() as redis:
            await redis.eval(_UPDATE, 1, key, framing.encode(changes), everyone, message)

    async def delete(self, session_id: str) -> None:
        message = bus_message(Op.DELETED, self._node, {"session": session_id})
        async with self._reach() as redis:
            await redis.delete(self._names.session(session_id))
            await redis.publish(self._names.everyone, message)

    def release(self, session_id: str) -> None:
        pass
