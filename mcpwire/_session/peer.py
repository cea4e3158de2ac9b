"""One end of a JSON-RPC conversation, the same for a client and a server."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mcpwire._log import logger
from mcpwire._protocol import codes, framing
from mcpwire._protocol.codes import INTERNAL_ERROR, bad_request, over_limit, quoted
from mcpwire._protocol.framing import Object, RequestId
from mcpwire._session.budget import LARGE_GARBAGE, UNCOUNTED, Hold, Remains, size_when_parsed
from mcpwire._session.outbox import Outbox
from mcpwire._session.settings import Limits
from mcpwire.errors import ConnectionClosedError, MCPError

CANCELLED = "notifications/cancelled"

Reply = Callable[[bytes | None, MCPError | None], None]


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """A request from the other end or, with no id, a notification."""

    id: RequestId | None
    method: str
    params: Object
    outbox: Outbox
    reply: Reply
    source: Any
    # Counts its message, if that is large.
    hold: Hold | None = None
    done: bool = False
    on_finish: Callable[[], None] | None = None
    # Of the error that it was answered with, if any.
    error_code: int | None = None
    remains: Remains | None = None
    task: "asyncio.Task[None]" = field(init=False)

    @property
    def held(self) -> int:
        return self.hold.size if self.hold else 0


class Peer:
    """Reading never waits for a handler, and each request is finished exactly once."""

    closed = False
    takes_batches = False
    # The requests in flight that are their own keys.
    _namesakes = 0

    def __init__(self, limits: Limits, loop: asyncio.AbstractEventLoop) -> None:
        self.limits = limits
        self.loop = loop
        # A notification is its own key, and so is a request whose id another one has.
        self.in_flight: dict[RequestId | Call, Call] = {}
        self.pending: dict[RequestId, asyncio.Future[Object]] = {}
        self._last_id = 0
        self._finished: asyncio.Event | None = None

    async def handle(self, call: Call) -> Object:
        raise NotImplementedError

    def admit(self, call: Call) -> None:
        """Raises MCPError to refuse a call before it starts."""
        if len(self.in_flight) >= self.limits.max_in_flight:
            raise over_limit("Too many requests", "max_in_flight", self.limits.max_in_flight)

    def answers_anyway(self, request: Object, refusal: MCPError) -> bool:
        """Whether a request that cannot be handled gets an empty result, and not the refusal."""
        return False

    async def make_room(self, call: Call, size: int) -> None:
        """Called before a large reply is sent. Raises the MCPError to send in its place."""

    def answered_with(self, error: MCPError) -> None:
        """Called once for each error that the other end is sent."""

    def dropped_notification(self) -> None:
        """Called for each one from the other end that `admit` refused."""

    def allows_batch(self, batch: list[Any]) -> bool:
        return self.takes_batches

    def receive(self, data: bytes, outbox: Outbox, source: Any = None) -> None:
        try:
            message = framing.decode(data, self.limits.max_depth)
        except MCPError as error:
            self.unreadable(error, outbox, data)
        else:
            is_large = len(data) > UNCOUNTED and outbox.budget
            hold = Hold(size_when_parsed(data, message)) if is_large else None
            self.accept(message, outbox, source, hold)

    def unreadable(self, error: MCPError, outbox: Outbox, data: bytes = b"") -> None:
        self.answered_with(error)
        outbox.reply(framing.error(framing.refused_id(data, error), error), error)

    def accept(
        self, message: Any, outbox: Outbox, source: Any = None, hold: Hold | None = None
    ) -> bool:
        """Act on a parsed message. Returns whether `outbox` gets a reply to it."""
        if type(message) is not list:
            return self._accept_one(message, outbox, outbox.reply, source, hold)
        limit = self.limits.max_batch_length
        if not self.allows_batch(message):
            self.unreadable(bad_request("This protocol revision has no batches"), outbox)
        elif not message:
            self.unreadable(bad_request("A batch cannot be empty"), outbox)
        elif len(message) > limit:
            error = over_limit("The batch is too long", "max_batch_length", limit, 400)
            self.unreadable(error, outbox)
        else:
            batch = _Batch(outbox)
            return batch.expect(
                sum(self._accept_one(item, outbox, batch.reply, source, hold) for item in message)
            )
        return True

    def _accept_one(
        self, message: Any, outbox: Outbox, reply: Reply, source: Any, hold: Hold | None
    ) -> bool:
        request_id = None
        try:
            if type(message) is not dict:
                raise bad_request("A message must be a JSON object")
            if type(given := message.get("id")) is int or type(given) is str:
                request_id = given
            method = message.get("method")
            if method is None and ("result" in message or "error" in message):
                self._settle(request_id, message)
                return False
            if message.get("jsonrpc") != "2.0":
                raise bad_request('"jsonrpc" must be "2.0"')
            if type(method) is not str:
                raise bad_request('"method" must be a string')
            if request_id is None and "id" in message:
                raise bad_request('"id" must be a string or an integer')
            params = message.get("params")
            if params is None:
                params = {}
            if type(params) is not dict:
                malformed = codes.Refusal(400, codes.INVALID_PARAMS, '"params" must be an object')
                if request_id is not None:
                    raise malformed
                outbox.decline(malformed)
                return False
            if request_id is None:
                self.notified(Call(None, method, params, outbox, reply, source, hold))
                return False
            # Each POST has its own way back, so only there can replies to one id be told apart.
            if request_id in self.in_flight and self.in_flight[request_id].outbox is outbox:
                raise bad_request(f"The id {quoted(request_id)} is already in flight")
            self.start(Call(request_id, method, params, outbox, reply, source, hold))
        except MCPError as error:
            if request_id is not None and self.answers_anyway(message, error):
                reply(framing.result(request_id, {}), None)
            else:
                self.answered_with(error)
                reply(framing.error(request_id, error), error)
        return True

    def notified(self, call: Call) -> None:
        if call.method == CANCELLED:
            self.cancel(framing.id_of(call.params, "requestId"))
            return
        try:
            self.start(call)
        except MCPError as error:
            logger.warning("Dropped the notification %s: %s", quoted(call.method), error)
            self.dropped_notification()
            call.outbox.decline(error)

    def start(self, call: Call) -> None:
        self.admit(call)
        if call.id is None or self.in_flight.setdefault(call.id, call) is not call:
            self.in_flight[call] = call
            self._namesakes += call.id is not None
        call.task = self.loop.create_task(self._run(call))

    async def _run(self, call: Call) -> None:
        try:
            try:
                result = await self.handle(call)
                data = None if call.id is None else framing.result(call.id, result)
                if data is not None and len(data) > UNCOUNTED and not call.done:
                    del result
                    await self.make_room(call, len(data))
                self._finish(call, data)
            except MCPError as error:
                # The error's traceback keeps this frame, and would keep a result that had no room.
                data = None
                self._fail(call, error)
        except framing.EncodeError as error:
            logger.exception("The answer to %s cannot be encoded", call.method)
            self._fail(call, MCPError(INTERNAL_ERROR, f"The result cannot be encoded: {error}"))
        except asyncio.CancelledError:
            # A cancelled task would keep the handler's frames, in a cycle through `call.task`.
            if not call.done:
                raise
        except (Exception, SystemExit):
            logger.exception("The handler of %s failed", call.method)
        finally:
            if not call.done:
                self._fail(call, MCPError(INTERNAL_ERROR, "Internal error"))

    def _fail(self, call: Call, error: MCPError) -> None:
        data = framing.error(call.id, error)
        if len(data) > UNCOUNTED:
            try:
                call.outbox.check_room(len(data), call.held)
            except MCPError as refusal:
                error, data = refusal.with_traceback(None), framing.error(call.id, refusal)
        if call.id is not None and not call.done:
            call.error_code = error.code
            self.answered_with(error)
        self._finish(call, data, error)

    def _finish(self, call: Call, data: bytes | None, error: MCPError | None = None) -> None:
        if call.done:
            return
        call.done = True
        if call.hold is not None:
            size, call.hold = call.hold.size, None
            call.remains = Remains(size) if size > LARGE_GARBAGE else None
        if call.on_finish is not None:
            call.on_finish()
        if call.id is None:
            del self.in_flight[call]
        else:
            if self._namesakes and call in self.in_flight:
                del self.in_flight[call]
                self._namesakes -= 1
            else:
                del self.in_flight[call.id]
            call.reply(data, error)
        if self._finished is not None:
            self._finished.set()
            self._finished = None

    def cancel(self, key: RequestId | Call | None, error: MCPError | None = None) -> None:
        """Stop a call, if it still runs. It is answered with `error`, or else not at all."""
        call = key if isinstance(key, Call) else self._only_call_with(key)
        if call is None or call.done:
            return
        if error is None:
            self._finish(call, None)
        else:
            self._fail(call, error)
        call.task.cancel()
        # The loop holds tasks weakly, and the handler may still have cleaning up to do.
        unwinding.add(call.task)
        call.task.add_done_callback(unwinding.discard)

    def _only_call_with(self, request_id: RequestId | None) -> Call | None:
        """An id that several have may be that of another user behind the same host."""
        if request_id is None:
            return None
        if not self._namesakes:
            return self.in_flight.get(request_id)
        calls = [call for call in self.in_flight.values() if call.id == request_id]
        return calls[0] if len(calls) == 1 else None

    async def wait_below(self, count: int) -> None:
        while len(self.in_flight) >= count:
            self._finished = self._finished or asyncio.Event()
            await self._finished.wait()

    def next_id(self) -> RequestId:
        self._last_id += 1
        return self._last_id

    def expect(self) -> "tuple[RequestId, asyncio.Future[Object]]":
        """A new request id and its future answer. The caller removes it from `pending`."""
        if self.closed:
            raise ConnectionClosedError("The connection is closed")
        request_id = self.next_id()
        answer = self.pending[request_id] = self.loop.create_future()
        return request_id, answer

    async def request(self, method: str, params: Object, outbox: Outbox) -> Object:
        """Ask the other end. Cancelling this, as a timeout does, cancels the request there."""
        request_id, answer = self.expect()
        try:
            outbox.send(framing.request(request_id, method, params))
            return await answer
        except asyncio.CancelledError:
            if method != "initialize":
                self.withdraw(request_id, outbox)
            raise
        finally:
            del self.pending[request_id]

    def withdraw(self, request_id: RequestId, outbox: Outbox) -> None:
        outbox.send(framing.notification(CANCELLED, {"requestId": request_id}))

    def _settle(self, request_id: RequestId | None, message: Object) -> None:
        answer = None if request_id is None else self.pending.get(request_id)
        if answer is None or answer.done():
            logger.debug("Ignored a response with id %s", quoted(request_id))
        elif type(message.get("result")) is dict:
            answer.set_result(message["result"])
        else:
            answer.set_exception(read_error(message))

    def fail_pending(self, reason: str) -> None:
        for answer in self.pending.values():
            if not answer.done():
                answer.set_exception(ConnectionClosedError(reason))

    def close(self, reason: str = "The connection closed", error: MCPError | None = None) -> None:
        self.closed = True
        for call in list(self.in_flight.values()):
            self.cancel(call, error)
        self.fail_pending(reason)


unwinding: "set[asyncio.Task[None]]" = set()


def read_error(message: Object) -> MCPError:
    error = message.get("error")
    if type(error) is not dict or type(error.get("code")) is not int:
        return MCPError(INTERNAL_ERROR, f"The response is malformed: {quoted(message)}")
    failure = MCPError(error["code"], str(error.get("message", "")), error.get("data"))
    failure.may_have_run = error.get("ran") is not False
    return failure


class _Batch:
    """Gathers the replies to a batch into one array."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._replies: list[bytes | None] = []
        self._expected: int | None = None

    def reply(self, data: bytes | None, error: MCPError | None) -> None:
        self._replies.append(data)
        self._outbox.set_aside(len(data or b""))
        self._send_if_whole()

    def expect(self, count: int) -> bool:
        if count:
            self._expected = count
            self._send_if_whole()
        return count > 0

    def _send_if_whole(self) -> None:
        if len(self._replies) == self._expected:
            replies, self._replies = [*filter(None, self._replies)], []
            self._outbox.set_aside(-sum(map(len, replies)))
            self._outbox.reply(b"[%b]" % b",".join(replies) if replies else None)
