"""Runs scripts on one connection. Those that come during a round trip share the next."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeAlias

from redis.exceptions import NoScriptError, ResponseError

from mcpwire._backends.redis import TIMEOUT, Database, outage
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import shutting_down, unavailable
from mcpwire.errors import MCPError

# One round trip carries about this much, and is given a second more for each such amount.
_BATCH_BYTES = 1024 * 1024
_BATCH_LENGTH = 256
# A deadline that is noticed this late was missed by the event loop, not by Redis.
_LATE_SECONDS = 0.25


Spawn: TypeAlias = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]


class _Script(NamedTuple):
    text: str
    arguments: tuple[Any, ...]
    size: int
    reply: "asyncio.Future[Any]"


class Scripts:
    """A script may be sent twice, so the second time must do no harm."""

    def __init__(self, database: Database, holds: str, spawn: Spawn) -> None:
        self._database = database
        self._holds = holds
        self._spawn = spawn
        self.closed = False
        self._waiting: deque[_Script] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._idle: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        # Kept, since taking one from the pool costs more than a round trip. The pool closes it.
        self._connection: Any = None
        self._last_refusal = ""
        # The SHA-1 of each script that Redis has been sent.
        self._digests: dict[str, str] = {}

    async def run(
        self, script: str, key: str, *values: Any, payload: bytes = b"", reads: int = 0
    ) -> Any:
        """The script gets the values as one JSON array, which costs less to send, and `payload`.

        `reads` is about how many bytes it returns.
        """
        if self.closed:
            raise shutting_down()
        given = framing.encode(values)
        size = len(given) + len(payload) + reads
        reply: asyncio.Future[Any] = self._loop.create_future()
        self._waiting.append(_Script(script, (b"1", key, given, payload), size, reply))
        if self._sender is None or self._sender.done():
            self._sender = self._spawn(self._keep_sending())
        elif self._idle is not None and not self._idle.done():
            self._idle.set_result(None)
        return await reply

    async def _keep_sending(self) -> None:
        waiting = self._waiting
        while True:
            while not waiting:
                self._idle = self._loop.create_future()
                await self._idle
            batch, size = list[_Script](), 0
            while waiting and size < _BATCH_BYTES and len(batch) < _BATCH_LENGTH:
                batch.append(waiting.popleft())
                size += batch[-1].size
            seconds, began = TIMEOUT + size // _BATCH_BYTES, time.monotonic()
            was_open = self._connection is not None and self._connection.is_connected
            try:
                async with asyncio.timeout(seconds):
                    await self._send(batch)
            except Exception as error:
                waiting.extendleft(each for each in reversed(batch) if not each.reply.done())
                late = time.monotonic() - began - seconds
                # Redis may have closed the connection while it was idle.
                if not (late > _LATE_SECONDS or (was_open and late < -_LATE_SECONDS)):
                    self._fail_all(error)

    def _fail_all(self, error: Exception) -> None:
        while self._waiting:
            if not (reply := self._waiting.popleft().reply).done():
                reply.set_exception(outage(self._holds, error))

    async def _send(self, batch: list[_Script]) -> None:
        if self._connection is None:
            self._connection = self._database.dedicated.connection_pool.get_available_connection()
        connection = self._connection
        await connection.send_packed_command(connection.pack_commands(map(self._command, batch)))
        for script in batch:
            try:
                result = await connection.read_response()
            except NoScriptError:
                self._digests.pop(script.text, None)
                self._waiting.append(script)
                continue
            except ResponseError as error:
                result = self._refusal(error)
            if not (reply := script.reply).done():
                (reply.set_exception if isinstance(result, MCPError) else reply.set_result)(result)

    def _command(self, script: _Script) -> tuple[Any, ...]:
        if digest := self._digests.get(script.text):
            return (b"EVALSHA", digest, *script.arguments)
        self._digests[script.text] = hashlib.sha1(script.text.encode()).hexdigest()
        return (b"EVAL", script.text, *script.arguments)

    def _refusal(self, error: ResponseError) -> MCPError:
        if self._last_refusal != (kind := type(error).__name__):
            self._last_refusal = kind
            logger.error("Redis refused a change to the %s: %s", self._holds, error)
        return unavailable(f"Redis, which holds the {self._holds}, refused the change")
