"""The bus on Redis's pub/sub: one channel for all processes, and one for each."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from mcpwire._backends.bus import Bus, NodeGone, Op
from mcpwire._backends.redis import TIMEOUT, Database, bus_message
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import INTERNAL_ERROR, METHOD_NOT_FOUND, Refusal, quoted, unavailable
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

_HEARTBEAT = 5.0
_ASK_TIMEOUT, _ASK_CHECK = 5.0, 1.25
_SECRET_TTL = 7 * 24 * 3600
_SECRET_REFRESH = 60


class RedisBus(Bus):
    shared = True

    def __init__(
        self, database: Database, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        super().__init__(secrets.token_urlsafe(32))
        self._redis, self._reach, self._names = database.client, database.reach, database.names
        self._spawn = spawn
        self._tried = asyncio.Event()
        self._down = False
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
            if self._down:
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
            reply["error"] = [getattr(error, "status", 400), error.code, error.message, error.data]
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
                if not self._down:
                    why = str(error) or "no answer"
                    logger.warning("Redis is unavailable; trying again until it is back: %s", why)
                self._down = True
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
        if self._down:
            logger.warning("Redis is back")
        self._down = False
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
