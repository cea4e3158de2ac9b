"""The bus on Redis: one subscription for each runtime, and questions with their answers."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeAlias

from redis.exceptions import ResponseError

from mcpwire._backends import redis_parcels as parcels
from mcpwire._backends.bus import Bus, NodeGone, Op
from mcpwire._backends.redis import SETTLING_SECONDS, Database, bus_message
from mcpwire._backends.redis_address import TIMEOUT
from mcpwire._backends.redis_faults import RedisFault
from mcpwire._backends.redis_line import Patience, transfer_seconds
from mcpwire._backends.redis_outgoing import Outgoing
from mcpwire._backends.redis_watch import Watch
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import INTERNAL_ERROR, METHOD_NOT_FOUND, Refusal, quoted, unavailable
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

Spawn: TypeAlias = Callable[[Coroutine[Any, Any, None]], object]

_PING_SECONDS = 2.5
_RETRY_SECONDS = 0.25
# How long a process that was cut off gets to subscribe again, before it is taken for gone.
_ABSENCE_SECONDS = 0.4
_ASK_TIMEOUT, _ASK_CHECK = 5.0, 1.25
_SECRET_TTL = 7 * 24 * 3600
_SECRET_REFRESH = 60
# Other work gets a turn after this many messages of a parcel.
_BURST = 256
_MOST_SENDERS = 4096
# Whoever finds no key tells the others, who can no longer see that Redis lost its data. The expiry
# comes first, so that a full Redis takes the rest.
_AGREE = f"""
redis.pcall('expire', KEYS[1], {_SECRET_TTL})
local agreed = redis.call('get', KEYS[1])
if agreed then return agreed end
redis.call('set', KEYS[1], ARGV[1], 'EX', {_SECRET_TTL})
redis.pcall('publish', ARGV[2], ARGV[3])
return ARGV[1]
"""


@dataclass
class _Question:
    node: str
    # None if the process stopped without one.
    answer: "asyncio.Future[Object | None]"
    # While it waits for the answer.
    patience: Patience | None = None


class RedisBus(Bus):
    shared = True

    def __init__(
        self,
        database: Database,
        spawn: Spawn,
        on_unsent: Callable[[], None],
        on_missed: Callable[[int], None],
    ) -> None:
        super().__init__(secrets.token_urlsafe(32))
        self._database, self._names, self._spawn = database, database.names, spawn
        self._outgoing = Outgoing(database, self.node, on_unsent)
        self._line = database.line("sessions", "bus")
        self._on_missed = on_missed
        self._tried = asyncio.Event()
        self._tickets = itertools.count()
        self._questions: dict[int, _Question] = {}
        # By process, the ticket of its last answer.
        self._last_answered: dict[str, int] = {}
        # The number of the last message that this process has posted, and that each other has.
        self._posted = 0
        self._heard: dict[str, int] = {}
        self._is_behind = False
        self._left: deque[str] = deque(maxlen=_MOST_SENDERS)
        self.listeners[Op.LEFT] = self._forget
        self.listeners[Op.ASK] = self._asked
        self.listeners[Op.ANSWER] = self._answered
        self.listeners[Op.TRANSFER] = self._wait_for_transfer
        self.listeners[Op.LOST] = lambda _: self._resync()

    async def start(self) -> None:
        watch = Watch(self._database, self._found_data_lost)
        self._spawn(self._stay_subscribed())
        await self._tried.wait()
        self._spawn(watch.run())
        self._spawn(self._keep_secret())
        if self._database.address.has_sentinels:
            self._spawn(watch.follow_sentinels())

    async def flush_at_stop(self) -> None:
        if await self._outgoing.flush(TIMEOUT if self.is_up else 0) and self.is_up:
            await self._outgoing.take_leave()

    def post(self, op: Op, payload: Object) -> None:
        numbered = payload | {"number": self._posted + 1}
        self._posted += self._outgoing.post(self._names.everyone, op, numbered)

    async def broadcast(self, op: Op, payload: Object) -> None:
        await self._outgoing.send(self._names.everyone, op, payload)

    async def ask(self, node: str, op: Op, payload: Object) -> Object:
        if node in self._left:
            raise NodeGone
        ticket, channel = next(self._tickets), self._names.node(node)
        question = _Question(node, asyncio.get_running_loop().create_future())
        self._questions[ticket] = question
        try:
            await self._put(node, {"ticket": ticket, "name": op, "payload": payload})
            async with Patience(_ASK_TIMEOUT) as question.patience:
                absences, latest = 0, self._last_answered.get(node, ticket)
                while not (await asyncio.wait([question.answer], timeout=_ASK_CHECK))[0]:
                    earlier, latest = latest, self._last_answered.get(node, ticket)
                    if earlier != latest < ticket:
                        # It is working through the questions that came before this one.
                        question.patience.renew()
                    # The process may have died with the question in hand.
                    _, listeners = await self._line.send("PUBSUB", "NUMSUB", channel)
                    absences = 0 if listeners or self._database.is_settling else absences + 1
                    if absences > 1:
                        raise NodeGone
        except TimeoutError:
            if not question.answer.done():
                raise unavailable("The process that holds this session did not answer") from None
        finally:
            del self._questions[ticket]
            if not self._questions:
                self._last_answered.clear()
        if (reply := question.answer.result()) is None:
            raise NodeGone
        if "error" in reply:
            raise Refusal(*reply["error"])
        result: Object = reply["result"]
        return result

    async def _put(self, node: str, question: Object) -> None:
        began = time.monotonic()
        while not self.is_up:
            if time.monotonic() > began + _ABSENCE_SECONDS:
                raise unavailable("Redis, which links the server's processes, is unavailable")
            await asyncio.sleep(0.05)
        if not await self._reach(node, Op.ASK, question):
            raise NodeGone

    async def _reach(self, node: str, op: Op, payload: Object) -> bool:
        """A message that reached nobody is safe to send again."""
        began = time.monotonic()
        while not await self._outgoing.send(self._names.node(node), op, payload):
            allowed = SETTLING_SECONDS if self._database.is_settling else _ABSENCE_SECONDS
            if node in self._left or time.monotonic() > began + allowed:
                return False
            await asyncio.sleep(0.1)
        return True

    def _asked(self, message: Object) -> None:
        self._spawn(self._respond(message))

    async def _respond(self, message: Object) -> None:
        reply: Object = {"ticket": message["ticket"]}
        try:
            if (responder := self.responders.get(message["name"])) is None:
                problem = f"A worker does not know the operation {quoted(message['name'])}"
                raise Refusal(501, METHOD_NOT_FOUND, problem)
            if message["name"] == Op.READ:
                await self._outgoing.room()
            reply["result"] = await responder(message["payload"])
        except MCPError as error:
            reply["error"] = [error.status or 400, error.code, error.message, error.data]
        except Exception:
            logger.exception("Could not answer another process")
            reply["error"] = [500, INTERNAL_ERROR, "Internal error", None]
        with contextlib.suppress(Refusal):
            await self._reach(message["from"], Op.ANSWER, reply)

    def _answered(self, message: Object) -> None:
        if (question := self._questions.get(message["ticket"])) and not question.answer.done():
            self._last_answered[question.node] = message["ticket"]
            question.answer.set_result(message)

    def _forget(self, message: Object) -> None:
        self._left.append(node := message["from"])
        for question in self._questions.values():
            if question.node == node and not question.answer.done():
                question.answer.set_result(None)

    def _wait_for_transfer(self, message: Object) -> None:
        """A process that is moving large questions or answers is not silent."""
        seconds = _ASK_TIMEOUT + transfer_seconds(message["bytes"])
        for question in self._questions.values():
            if question.node == message["from"] and question.patience is not None:
                question.patience.left = max(question.patience.left, seconds)

    async def _stay_subscribed(self) -> None:
        database, wire = self._database, self._database.subscription
        while True:
            began = time.monotonic()
            try:
                async with wire.using() as patience:
                    await self._listen(wire.connection, patience)
            except Exception as error:
                database.faults.met(error.cause if isinstance(error, RedisFault) else error, self)
                self.is_up = False
                self._tried.set()
            await asyncio.sleep(began + _RETRY_SECONDS - time.monotonic())

    async def _subscribe(self, connection: Any) -> None:
        channels = [self._names.everyone, self._names.node(self.node)]
        markers = [parcels.marker(self._names, channel) for channel in channels]
        await connection.send_command("SUBSCRIBE", *channels, *markers)
        for _ in (*channels, *markers):
            await connection.read_response()
        try:
            await self._agree_on_secret()
        except RedisFault as fault:
            # A Redis that takes no writes still passes messages on. The watch tries again.
            if not fault.was_refused:
                raise

    async def _listen(self, connection: Any, patience: Patience) -> None:
        with self._database.returning():
            await self._subscribe(connection)
        self.is_up = self._database.answers = True
        if self._tried.is_set():
            self._resync()
        self._database.faults.passed(self, at_once=True)
        self._tried.set()
        patience.seconds = _PING_SECONDS + self._database.address.timeout
        pinger = asyncio.create_task(self._keep_pinging(connection))
        try:
            while True:
                patience.renew()
                try:
                    kind, *_, data = await connection.read_response()
                except ResponseError:
                    # A Redis that is busy or cannot save refuses a ping, and still passes messages.
                    continue
                if kind == b"message" and (note := self._deliver(data)) is not None:
                    # The line that fetches it has a deadline of its own.
                    patience.left = float("inf")
                    await self._open_parcel(note)
        finally:
            pinger.cancel()

    async def _keep_pinging(self, connection: Any) -> None:
        # The listener meets the same error.
        with contextlib.suppress(Exception):
            while connection.is_connected:
                await connection.send_command("PING")
                await asyncio.sleep(_PING_SECONDS)

    def _resync(self) -> None:
        self._database.returned_at = time.monotonic()
        for callback in self.on_resync:
            callback()

    async def _found_data_lost(self) -> None:
        """With no connection lost, as after FLUSHALL."""
        if self.is_up:
            with contextlib.suppress(MCPError), self._database.returning():
                await self._agree_on_secret()
                logger.warning("Redis has lost its data")
                self._resync()

    def _deliver(self, data: bytes, withheld: Object | None = None) -> Object | None:
        """Returns it instead, if it is the note of a parcel."""
        try:
            # A forwarded message has passed the depth limit already, and has an envelope now.
            message: Object = framing.decode(data, max_depth=1024)
            if message["op"] == Op.PARCEL:
                return message
            if withheld and message["op"] == Op.ASK:
                message["payload"] |= withheld[str(message["ticket"])]
            if message["from"] != self.node and (listener := self.listeners.get(message["op"])):
                if "number" in message:
                    self._count_missed(message["from"], message["number"])
                listener(message)
        except Exception:
            logger.exception("Could not act on a message from Redis")
        return None

    def _count_missed(self, sender: str, number: int) -> None:
        missed = number - 1 - self._heard.pop(sender, number - 1)
        self._heard[sender] = number
        if len(self._heard) > _MOST_SENDERS:
            del self._heard[next(iter(self._heard))]
        if missed > 0:
            self._on_missed(missed)
            logger.warning("%d broadcasts of another process did not reach this one", missed)

    async def _open_parcel(self, note: Object) -> None:
        body: bytes | None = b""
        if note["from"] != self.node:
            self._wait_for_transfer(note)
            # `withheld` has an entry for each question in it.
            if note["withheld"] and note["bytes"] >= parcels.LARGE_BYTES:
                asker = self._names.node(note["from"])
                with contextlib.suppress(MCPError):
                    await self._outgoing.announce_transfer(asker, note["bytes"])
            key = parcels.key_of(self._names, note["id"])
            body = await self._line.send("GET", key, reads=note["bytes"])
        if body is None:
            if not self._is_behind:
                self._is_behind = True
                self._spawn(self._catch_up())
            return
        for number, data in enumerate(body.split(b"\n") if body else (), 1):
            self._deliver(data, note["withheld"])
            if number % _BURST == 0:
                await asyncio.sleep(0)
        # Otherwise it expires.
        with contextlib.suppress(MCPError):
            await self._line.send(*parcels.releasing(self._names, note), once=True)

    async def _catch_up(self) -> None:
        logger.warning("Messages were gone from Redis before this process had read them")
        # The next ones are likely to be gone too.
        await asyncio.sleep(_RETRY_SECONDS)
        self._is_behind = False
        self._resync()

    async def _keep_secret(self) -> None:
        while True:
            await asyncio.sleep(_SECRET_REFRESH)
            with contextlib.suppress(MCPError):
                await self._agree_on_secret()

    async def _agree_on_secret(self) -> None:
        news = self._names.everyone, bus_message(Op.LOST, self.node, {})
        line = self._database.watched
        agreed = await line.script(_AGREE, self._names.secret, self.secrets[0], *news)
        self.secrets = list(dict.fromkeys([agreed.decode(), *self.secrets]))[:3]
