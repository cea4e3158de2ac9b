"""The bus and the session store on Redis or Valkey, and the connections that they share."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any
from urllib.parse import quote

from redis import Redis as BlockingRedis
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.retry import Retry as BlockingRetry

from mcpwire._backends.bus import Bus, NodeGone, Op
from mcpwire._backends.sessions import Changes, Record
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import INTERNAL_ERROR, METHOD_NOT_FOUND, Refusal, quoted, unavailable
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

# Of session records and of the messages between processes.
FORMAT_VERSION = 1
# Seconds that one exchange with Redis may take.
TIMEOUT = 2.0
_HEARTBEAT = 5.0
_ASK_TIMEOUT, _ASK_CHECK = 5.0, 1.25
_SECRET_TTL = 7 * 24 * 3600
_SECRET_REFRESH = 60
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
        self.revoked = f"{self._keys}:revoked"
        self.everyone = f"{self._channels}:all"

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


def outage(holds: str, cause: Exception) -> Refusal:
    logger.debug("Redis failed: %r", cause)
    return unavailable(f"Redis, which holds the {holds}, is unavailable")


def _connect(url: str, most: int, **options: Any) -> Any:
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=most,
        socket_connect_timeout=TIMEOUT,
        # A repeated command could deliver a forwarded call twice.
        retry=Retry(NoBackoff(), 0),
        **options,
    )
    # An app's own URL may ask for text, and the URL wins over an argument.
    pool.connection_kwargs["decode_responses"] = False
    return Redis.from_pool(pool)


def blocking_client(url: str, retries: int = 0) -> Any:
    """For a thread, or a program that serves nothing."""
    retry = BlockingRetry(NoBackoff(), retries)
    return BlockingRedis.from_url(
        url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=retry
    )


class Database:
    def __init__(self, url: str, server_name: str) -> None:
        self.client = _connect(url, 64)
        # For logs and tasks, whose readers and writers keep a connection and their own deadline.
        # The library's deadline would cost a task for every command.
        self.dedicated = _connect(url, 10_000, socket_timeout=None)
        self.names = Names(server_name, self.client.connection_pool)

    @contextlib.asynccontextmanager
    async def reach(self, holds: str = "sessions", seconds: float = TIMEOUT) -> AsyncIterator[Any]:
        try:
            async with asyncio.timeout(seconds):
                yield self.client
        except (RedisError, OSError) as error:
            raise outage(holds, error) from None

    async def aclose(self) -> None:
        await self.dedicated.aclose()
        await self.client.aclose()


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


class RedisBus(Bus):
    shared = True

    def __init__(
        self, database: Database, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        super().__init__(secrets.token_urlsafe(32))
        self._redis, self._reach, self._names = database.client, database.reach, database.names
        self._spawn = spawn
        self._tried = asyncio.Event()
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Object]] = {}
        self.listeners[Op.ASK] = self._asked
        self.listeners[Op.ANSWER] = self._answered

    async def start(self) -> None:
        self._spawn(self._stay_subscribed())
        await self._tried.wait()

    async def _publish(self, channel: str, op: Op, payload: Object) -> int:
        async with self._reach() as redis:
            return int(await redis.publish(channel, bus_message(op, self.node, payload)))

    async def broadcast(self, op: Op, payload: Object) -> None:
        await self._publish(self._names.everyone, op, payload)

    async def ask(self, node: str, op: Op, payload: Object) -> Object:
        ticket, channel = next(self._tickets), self._names.node(node)
        answer: asyncio.Future[Object] = asyncio.get_running_loop().create_future()
        self._answers[ticket] = answer
        question = {"ticket": ticket, "name": op, "payload": payload}
        try:
            if not self.is_up:
                raise unavailable("Redis, which links the server's processes, is unavailable")
            listeners = await self._publish(channel, Op.ASK, question)
            async with asyncio.timeout(_ASK_TIMEOUT):
                while listeners and not (await asyncio.wait([answer], timeout=_ASK_CHECK))[0]:
                    # The process may have died with the question in hand.
                    async with self._reach() as redis:
                        [(_, listeners)] = await redis.pubsub_numsub(channel)
            if not answer.done():
                raise NodeGone
            return answer.result()
        except TimeoutError:
            raise unavailable("The process that holds this session did not answer") from None
        finally:
            del self._answers[ticket]

    def _asked(self, message: Object) -> None:
        self._spawn(self._respond(message))

    async def _respond(self, message: Object) -> None:
        reply: Object = {"ticket": message["ticket"]}
        try:
            if (responder := self.responders.get(message["name"])) is None:
                problem = f"A worker does not know the operation {quoted(message['name'])}"
                raise Refusal(501, METHOD_NOT_FOUND, problem)
            reply["result"] = await responder(message["payload"])
        except MCPError as error:
            reply["error"] = [error.status or 400, error.code, error.message, error.data]
        except Exception:
            logger.exception("Could not answer another process")
            reply["error"] = [500, INTERNAL_ERROR, "Internal error", None]
        with contextlib.suppress(Refusal):
            await self._publish(self._names.node(message["from"]), Op.ANSWER, reply)

    def _answered(self, message: Object) -> None:
        if (answer := self._answers.get(message["ticket"])) and not answer.done():
            if "error" in message:
                answer.set_exception(Refusal(*message["error"]))
            else:
                answer.set_result(message["result"])

    async def _stay_subscribed(self) -> None:
        while True:
            try:
                async with self._redis.pubsub() as pubsub:
                    await self._listen(pubsub)
            except Exception as error:
                if self.is_up:
                    why = str(error) or "no answer"
                    logger.warning("Redis is unavailable; trying again until it is back: %s", why)
                self.is_up = False
                self._tried.set()
            await asyncio.sleep(0.25)

    async def _listen(self, pubsub: Any) -> None:
        async with asyncio.timeout(TIMEOUT):
            await pubsub.subscribe(self._names.everyone, self._names.node(self.node))
        loop, pinged, secret_due = asyncio.get_running_loop(), False, 0.0
        while True:
            message = await pubsub.get_message(timeout=TIMEOUT if pinged else _HEARTBEAT)
            if message is None:
                if pinged:
                    raise TimeoutError("no answer to a ping")
                await pubsub.ping()
            elif message["type"] == "message":
                self._deliver(message["data"])
            elif message["type"] == "subscribe" and message["data"] == 2:
                # The library may also resubscribe by itself; each time, something may be lost.
                await self._redis.connection_pool.disconnect(inuse_connections=False)
                await self._agree_on_secret()
                secret_due = loop.time() + _SECRET_REFRESH
                self._resync()
            pinged = message is None
            if 0 < secret_due < loop.time():
                await self._agree_on_secret()
                secret_due = loop.time() + _SECRET_REFRESH

    def _resync(self) -> None:
        if not self.is_up:
            logger.warning("Redis is back")
        self.is_up = True
        self._tried.set()
        for callback in self.on_resync:
            callback()

    def _deliver(self, data: bytes) -> None:
        try:
            # A forwarded message has passed the depth limit already, and has an envelope now.
            message = framing.decode(data, max_depth=1024)
            if message["from"] != self.node and (listener := self.listeners.get(message["op"])):
                listener(message)
        except Exception:
            logger.exception("Could not act on a message from Redis")

    async def _agree_on_secret(self) -> None:
        key = self._names.secret
        async with self._reach() as redis:
            pipeline = redis.pipeline().set(key, self.secrets[0], nx=True)
            *_, agreed = await pipeline.expire(key, _SECRET_TTL).get(key).execute()
        self.secrets = list(dict.fromkeys([agreed.decode(), *self.secrets]))[:3]
