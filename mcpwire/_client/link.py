"""One connection to a server: the client's end of the session core."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import LIMIT_EXCEEDED, quoted, unknown_method
from mcpwire._protocol.events import settings_in
from mcpwire._protocol.framing import Object, RequestId
from mcpwire._protocol.headers import Mirrors
from mcpwire._protocol.revisions import ASSUMED, SERVER_INFO_KEY, SUBSCRIPTION_KEY, Revision
from mcpwire._protocol.tasks import is_declared
from mcpwire._session.outbox import Outbox
from mcpwire._session.peer import CANCELLED, Call, Peer, read_error
from mcpwire._session.settings import Limits
from mcpwire.errors import ConnectionClosedError, MCPError

PROGRESS = "notifications/progress"
LOG = "notifications/message"
# Before these are answered there is no conversation in which to cancel them.
OPENINGS = ("initialize", "server/discover")
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
# A connection that lasts this long was a success, not a server that hangs up at once.
_STEADY = 1.0


class NotDelivered(ConnectionClosedError):
    """The request certainly did not run, so a new connection may take it."""


class Ear:
    """Hears what a server says during one request or, as a link's default, apart from any."""

    wants_progress = False

    def notified(self, method: str, params: Object) -> None:
        pass

    async def asked(self, method: str, params: Object) -> Object:
        raise unknown_method(method)


class Link(Peer):
    revision: Revision = ASSUMED
    takes_batches = True
    # Whether each message comes on the stream of the request that it belongs to.
    has_request_streams = False
    # Whether the transport is newer than the session era, so that a probe is worth its time.
    may_be_stateless = True
    is_process = False
    may_die_of_probe = False

    def __init__(self, where: str, limits: Limits) -> None:
        super().__init__(limits, asyncio.get_running_loop())
        self.where = where
        self.ear = Ear()
        # The server's answer to `initialize` or `server/discover`.
        self.introduction: Object = {}
        # Called when notices may have been missed, though the link lives on.
        self.on_gap: Callable[[], None] = lambda: None
        # How far the opening got, and the last HTTP refusal: they tell what to try next.
        self.last_opening = ""
        self.last_status = 0
        # The mirrored headers of each tool and event type, by its list's method and its name.
        self.mirrors: dict[tuple[str | None, str], Mirrors] = {}
        # Whether the server has asked for the Tasks extension, which it did not declare at first.
        self.wants_tasks = False
        self.outbox = Outbox(limits.max_queued_bytes)
        # Set once the link takes no new request.
        self.lost = asyncio.Event()
        self.reason = f"The connection to {where} closed"
        self._calls: dict[RequestId, tuple[Object, Ear | None]] = {}
        self._opened: asyncio.Future[None] = self.loop.create_future()
        self.life: asyncio.Task[None] | None = None

    @property
    def server_info(self) -> Object:
        said = self.introduction
        return said.get("serverInfo") or said.get("_meta", {}).get(SERVER_INFO_KEY) or {}

    @property
    def offers_events(self) -> bool:
        declared = self.introduction.get("capabilities", {})
        return self.revision.stateless and settings_in(declared) is not None

    @property
    def offers_tasks(self) -> bool:
        declared = self.wants_tasks or is_declared(self.introduction.get("capabilities"))
        return self.revision.stateless and declared

    async def live(self) -> None:
        """Connect, call `opened()`, carry messages until `lost` is set, and release everything."""
        raise NotImplementedError

    async def open(self) -> None:
        self.life = asyncio.create_task(self._live())
        await self._opened

    def opened(self) -> None:
        if not self._opened.done():
            self._opened.set_result(None)

    async def _live(self) -> None:
        failure: Exception | None = None
        try:
            await self.live()
        except (MCPError, ConnectionClosedError) as error:
            failure = error
        except Exception as error:
            action = "Lost the connection to" if self._opened.done() else "Cannot connect to"
            failure = ConnectionClosedError(f"{action} {self.where}: {explain(error)}")
            failure.__cause__ = error
        finally:
            self.close(str(failure or self.reason))
            if not self._opened.done():
                self._opened.set_exception(failure or ConnectionClosedError(self.reason))

    def close(self, reason: str = "The client was closed", error: MCPError | None = None) -> None:
        if not self.closed:
            self.reason = reason
            super().close(reason, error)
            self.lost.set()
            self.outbox.close()
            if self._opened.cancelled() and self.life is not None:
                self.life.cancel()

    async def call(self, method: str, params: Object, ear: Ear | None = None) -> Object:
        if method in OPENINGS:
            self.last_opening = method
        if self.lost.is_set():
            raise NotDelivered(self.reason)
        request_id, answer = self.expect()
        if ear is not None and ear.wants_progress:
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": request_id}}
        self._calls[request_id] = (params, ear)
        try:
            self.send_request(request_id, method, params, ear)
            return await answer
        except asyncio.CancelledError:
            if method not in OPENINGS and not self.closed:
                self.abandon(request_id)
            raise
        finally:
            del self.pending[request_id], self._calls[request_id]

    def send_request(
        self, request_id: RequestId, method: str, params: Object, ear: Ear | None
    ) -> None:
        self.outbox.send(framing.request(request_id, method, params))

    def abandon(self, request_id: RequestId) -> None:
        self.outbox.send(framing.notification(CANCELLED, {"requestId": request_id}))

    async def notify(self, method: str, params: Object | None = None) -> None:
        self.outbox.send(framing.notification(method, params))

    async def open_push(self) -> bool:
        """Make sure that the server can speak apart from any request. False if it cannot."""
        return True

    def fail(self, request_id: RequestId | None, error: Exception) -> None:
        answer = None if request_id is None else self.pending.get(request_id)
        if answer is not None and not answer.done():
            answer.set_exception(error)

    def hear(self, data: bytes, ear: Ear | None = None) -> None:
        try:
            message = framing.decode(data, self.limits.max_depth)
        except MCPError as error:
            if error.code == LIMIT_EXCEEDED:
                self.close(f"A message from {self.where} cannot be read: {error}")
            message = None
        if type(message) is dict and "error" in message and message.get("id") is None:
            self._blame(read_error(message))
        elif type(message) is list or (type(message) is dict and "jsonrpc" in message):
            self.accept(message, self.outbox, ear)
        else:
            logger.warning("%s sent something that is not MCP: %s", self.where, quoted(data))

    def _blame(self, error: MCPError) -> None:
        """A server that cannot read a request cannot say which. Its caller must not wait on."""
        suspects = list(self._calls)
        if error.code == LIMIT_EXCEEDED and isinstance(error.data, dict):
            suspects = [each for each in suspects if self._exceeds(each, error.data)]
        elif len(suspects) != 1:
            suspects = []
        for request_id in suspects:
            self.fail(request_id, error)
        if not suspects:
            logger.warning("%s could not read a message: %s", self.where, error)

    def _exceeds(self, request_id: RequestId, limit: Object) -> bool:
        data = framing.request(request_id, "x" * 32, self._calls[request_id][0])
        if limit.get("limit") != "max_depth":
            return bool(len(data) > limit.get("value", 0))
        with contextlib.suppress(MCPError):
            framing.decode(data, limit["value"])
            return False
        return True

    def notified(self, call: Call) -> None:
        method, params = call.method, call.params
        if method == CANCELLED:
            request_id = framing.id_of(params, "requestId")
            if self.revision.stateless:
                self.fail(request_id, ConnectionClosedError("The server ended the subscription"))
            else:
                self.cancel(request_id)
            return
        if method == PROGRESS:
            owner = framing.id_of(params, "progressToken")
        else:
            owner = framing.id_of(params.get("_meta"), SUBSCRIPTION_KEY)
        if owner is None:
            (call.source or self.ear).notified(method, params)
        elif owner in self._calls and (ear := self._calls[owner][1]):
            ear.notified(method, params)

    async def handle(self, call: Call) -> Object:
        if call.method == "ping":
            return {}
        ear: Ear = call.source or self.ear
        return await ear.asked(call.method, call.params)


def explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


class Backoff:
    """Waits between attempts to reconnect."""

    def __init__(self) -> None:
        self._delay = _FIRST_DELAY
        self._connected_at: float | None = None

    def connected(self) -> None:
        self._connected_at = time.monotonic()

    async def wait(self, at_least: float = 0) -> None:
        if self._connected_at is not None and time.monotonic() - self._connected_at > _STEADY:
            self._delay = _FIRST_DELAY
        self._connected_at = None
        # The spread keeps a restarted server from meeting all of its clients at once.
        await asyncio.sleep(max(at_least, self._delay * random.uniform(0.5, 1)))
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
