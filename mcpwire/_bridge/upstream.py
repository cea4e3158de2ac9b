"""One connection to the bridged server, the requests on it, and who may hear what it says."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from mcpwire._client.failures import is_denial
from mcpwire._client.follow import Follower
from mcpwire._client.link import LOG, PROGRESS, Ear
from mcpwire._client.remote import Remote
from mcpwire._log import logger
from mcpwire._protocol import framing, tasks
from mcpwire._protocol.adapt import adapt_question
from mcpwire._protocol.codes import INTERNAL_ERROR
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import SEVERITY, SUBSCRIPTION_KEY
from mcpwire._protocol.topics import UPDATED
from mcpwire._runtime.session import Session
from mcpwire._server.asking import ask
from mcpwire._server.request import Request
from mcpwire.auth import StaticToken
from mcpwire.errors import MCPError, ToolError

# Takes a topic that has changed, and its parents.
Publish: TypeAlias = Callable[[str, Sequence[str]], None]

_FOLLOW_AGAIN_SECONDS = 5


def is_wanted(log: Object, level: str | None) -> bool:
    return level is not None and SEVERITY.get(str(log.get("level")), -1) >= SEVERITY[level]


def is_only_caller(request: Request) -> bool:
    return request.caller.trusted or isinstance(request.runtime.settings.verifier, StaticToken)


def retagged(message: Object, request: Request) -> Object:
    """With the id of the client's request in place of the bridge's own."""
    if SUBSCRIPTION_KEY not in (meta := message.get("_meta") or {}):
        return message
    return message | {"_meta": meta | {SUBSCRIPTION_KEY: request.channel.call.id}}


async def first_of(*futures: "asyncio.Future[Any]") -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


class Relay(Ear):
    """One client's call. A stateless client cannot be asked live, so it may span requests."""

    task: "asyncio.Task[Object]"

    def __init__(self, request: Request) -> None:
        self.request = request
        self.wants_progress = framing.id_of(request.meta, "progressToken") is not None
        # By key: each open question, and where its answer goes.
        self.questions: dict[str, tuple[Object, asyncio.Future[Object]]] = {}
        self.stirred = asyncio.Event()
        self._keys = itertools.count(1)

    def notified(self, method: str, params: Object) -> None:
        request = self.request
        if method == PROGRESS:
            if (token := framing.id_of(request.meta, "progressToken")) is None:
                return
            params = params | {"progressToken": token}
        elif method == LOG and not is_wanted(params, request.log_level):
            return
        # The server is shared, so one slow client loses these and does not hold up the rest.
        if request.channel.outbox.full:
            request.runtime.tally.dropped("outgoing_notification")
        else:
            request.channel.send(method, params)

    async def asked(self, method: str, params: Object) -> Object:
        request = self.request
        if not request.revision.stateless:
            try:
                return await ask(request, method, params, None)
            except ToolError as error:
                cause = error.__cause__
                raise cause if isinstance(cause, MCPError) else _failure(str(error)) from None
        if not request.row.asks:
            raise _failure(f"A stateless client cannot be asked anything during {request.method}")
        params = adapt_question(method, params, request.revision, request.client_capabilities)
        params = {k: v for k, v in params.items() if k not in ("elicitationId", "_meta")}
        key = f"q{next(self._keys)}"
        answer: asyncio.Future[Object] = asyncio.get_running_loop().create_future()
        self.questions[key] = ({"method": method, "params": params}, answer)
        self.stirred.set()
        try:
            return await answer
        finally:
            self.questions.pop(key, None)

    def answer(self, responses: Object) -> None:
        for key, response in responses.items():
            if key in self.questions and type(response) is dict:
                _, answer = self.questions.pop(key)
                if not answer.done():
                    answer.set_result(response)

    async def settle(self) -> None:
        """Wait for the result, or for a question that needs a round."""
        while not (self.questions or self.task.done()):
            self.stirred.clear()
            await self.stirred.wait()

    def abandon(self) -> None:
        self.task.cancel()
        for _, answer in self.questions.values():
            if not answer.done():
                answer.set_exception(_failure("The client did not answer"))


def _failure(message: str) -> MCPError:
    return MCPError(INTERNAL_ERROR, message)


class Upstream(Ear):
    """On a pipe or socket, a log or a question does not say which request it belongs to.

    So calls that may cause one take the floor, which one client holds at a time.
    """

    def __init__(self, remote: Remote, publish: Publish) -> None:
        self.remote = remote
        remote.ear = self
        # Which clients it serves. None until the first of them arrives.
        self.key: Hashable = None
        # The client whose session this connection continues, if it is one alone.
        self.session: Session | None = None
        # Those that are not lasting are the first to make room.
        self.lasting = True
        # Each running call, and the holder for whom it has the floor.
        self.calls: dict[Relay, Hashable] = {}
        self.used_at = time.monotonic()
        self._publish = publish
        self.followers: dict[str, Follower] = {}

    def admits(self, holder: Hashable) -> bool:
        return holder is None or all(each in (None, holder) for each in self.calls.values())

    def _speakers(self) -> list[Relay]:
        return [relay for relay, holder in self.calls.items() if holder is not None]

    def notified(self, method: str, params: Object) -> None:
        # One that names no subscription could be of any caller's task.
        if method in (UPDATED, tasks.NOTICE):
            return
        calls = self._speakers() if method == LOG else self.calls
        of_events = method.startswith("notifications/events/")
        relays = [relay for relay in calls if of_events or not relay.request.row.long_lived]
        session = self.session
        if relays and len({relay.request.channel.session for relay in relays}) == 1:
            relays[-1].notified(method, params)
        elif session is not None:
            wanted = method != LOG or is_wanted(params, session.log_level or "debug")
            if wanted and session.outbox.full:
                session.runtime.tally.dropped("outgoing_notification")
            elif wanted:
                session.outbox.send(framing.notification(method, params))

    async def asked(self, method: str, params: Object) -> Object:
        session = self.session
        speakers = [relay for relay in self._speakers() if relay.request.row.asks]
        # A call's end withdraws its questions, so in a session it gets only those surely its own.
        if speakers and (session is None or len(speakers) == 1):
            return await speakers[-1].asked(method, params)
        if session is None:
            return await super().asked(method, params)
        offered = session.client.get("capabilities", {})
        params = adapt_question(method, params, session.revision, offered)
        outboxes = (
            relay.request.channel.outbox
            for relay in speakers
            if not relay.request.channel.call.done
        )
        outbox = next((each for each in outboxes if each.streams), session.outbox)
        async with asyncio.timeout(session.limits.ask_timeout):
            return await session.request(method, params, outbox)

    def follow(self, topic: str) -> Follower:
        follower = self.followers.get(topic)
        if follower is None or follower.error is not None:
            follower = self.followers[topic] = self.remote.follow(topic)
            follower.on_change = lambda uri: self._publish(uri, [topic])
            follower.on_end = functools.partial(self._ended, topic, follower)
        return follower

    def _ended(self, topic: str, follower: Follower) -> None:
        """Its clients are still subscribed, and the server may yet take the topic again."""
        was_followed = follower.was_confirmed or follower.follows_a_gap
        if not (self._is_wanted(topic, follower) and (was_followed or is_denial(follower.error))):
            return
        if follower.was_confirmed:
            logger.warning("Cannot follow %s any more: %s", topic, follower.error)
            # Its subscribers then read it, and so learn of the refusal.
            self._publish(topic, ())
        loop = asyncio.get_running_loop()
        loop.call_later(_FOLLOW_AGAIN_SECONDS, self._follow_again, topic, follower)

    def _is_wanted(self, topic: str, follower: Follower) -> bool:
        return self.followers.get(topic) is follower and not self.remote.closed

    def _follow_again(self, topic: str, ended: Follower) -> None:
        if self._is_wanted(topic, ended):
            self.follow(topic).follows_a_gap = True

    async def caught_up(self) -> None:
        """Wait until it follows all that it should, so that a call's own changes are heard."""
        for follower in list(self.followers.values()):
            with contextlib.suppress(MCPError, OSError):
                await follower.established()
