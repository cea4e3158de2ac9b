"""One connection to the bridged server, and who may hear what comes over it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable

from mcpwire._bridge.relay import Relay, is_wanted
from mcpwire._client.follow import Follower
from mcpwire._client.link import LOG, Ear
from mcpwire._client.remote import Remote
from mcpwire._protocol import framing
from mcpwire._protocol.adapt import adapt_question
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import UPDATED
from mcpwire._runtime.session import Session
from mcpwire.errors import MCPError


class Upstream(Ear):
    """On a pipe or socket, a log or a question does not say which request it belongs to.

    So calls that may cause one take the floor, which one client holds at a time.
    """

    def __init__(self, remote: Remote, publish: Callable[[str], None]) -> None:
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
        if method == UPDATED:
            return
        relays = self._speakers() if method == LOG else list(self.calls)
        session = self.session
        if relays and len({relay.request.channel.session for relay in relays}) == 1:
            relays[-1].notified(method, params)
        elif session is not None and not session.outbox.full:
            wanted = method != LOG or is_wanted(params, session.log_level or "debug")
            if wanted:
                session.outbox.send(framing.notification(method, params))

    async def asked(self, method: str, params: Object) -> Object:
        session = self.session
        speakers = [relay for relay in self._speakers() if relay.may_ask]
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
            follower.on_change = lambda _: self._publish(topic)
        return follower

    async def caught_up(self) -> None:
        """Wait until it follows all that it should, so that a call's own changes are heard."""
        for follower in list(self.followers.values()):
            with contextlib.suppress(MCPError, OSError):
                await follower.established()
