"""Keeps a subscription alive, in either era and across reconnections."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from mcpwire._client.attempts import Attempts, Server
from mcpwire._client.failures import FAILURES, Backoff, is_busy, is_transient
from mcpwire._client.link import Ear, Link
from mcpwire._log import logger
from mcpwire._protocol import codes
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import ACKNOWLEDGED, STATELESS_LIST_TOPICS, UPDATED, is_uri
from mcpwire.errors import ConnectionClosedError, MCPError

_FILTERS = {topic: f"{kind}ListChanged" for kind, topic in STATELESS_LIST_TOPICS.items()}
# After a gap the server may announce the change itself, and once is enough.
_GAP_SECONDS = 0.1
_ANSWER_SECONDS, _PARTING_SECONDS = 30, 2
# An outage of this length is no deploy, and is logged.
_LONG_OUTAGE = 30


class Followers:
    """Routes a session's notices, which name no subscription."""

    def __init__(self) -> None:
        self.by_topic: dict[str, set[Follower]] = {}
        # Each unsubscription under way. On HTTP it could overtake a new subscription, and end it.
        self.leaving: dict[str, asyncio.Task[None]] = {}

    def notified(self, method: str, params: Object) -> bool:
        topic = key = str(params.get("uri")) if method == UPDATED else method
        # A notice may name something below what was subscribed to.
        while method == UPDATED and key not in self.by_topic and "/" in key:
            key = key[:-1] if key.endswith("/") else key[: key.rindex("/") + 1]
        for follower in self.by_topic.get(key, ()):
            follower.changed(topic)
        return key in self.by_topic

    def gap(self) -> None:
        for followers in self.by_topic.values():
            for follower in followers:
                follower.missed()

    def denied(self, error: Exception) -> None:
        if not self.end_all(error):
            logger.warning("The server sends no more notifications: %s", error)

    def end_all(self, error: Exception) -> "list[asyncio.Task[None]]":
        groups = list(self.by_topic.values())
        return [each.end(error) for group in groups for each in list(group)]

    def leave(self, topic: str, link: Link) -> "asyncio.Task[None]":
        async def unsubscribe() -> None:
            try:
                with contextlib.suppress(*FAILURES):
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        await link.call("resources/unsubscribe", {"uri": topic})
            except TimeoutError:
                # It may yet arrive, so only a new session is safe from it.
                link.lost.set()
            finally:
                del self.leaving[topic]

        if topic not in self.leaving:
            self.leaving[topic] = asyncio.create_task(unsubscribe())
        return self.leaving[topic]


class Follower(Ear):
    is_subscription = True
    was_confirmed = False
    # Whether changes may have been missed before it began.
    follows_a_gap = False

    def __init__(self, remote: Server, followers: Followers, topic: str) -> None:
        self.topic = topic
        self.on_change: Callable[[str], object] = lambda topic: None
        self.on_end: Callable[[], object] = lambda: None
        self.error: Exception | None = None
        self._remote = remote
        self._followers = followers
        self._backoff = Backoff()
        self._settled = asyncio.Event()
        self._down_since: float | None = None
        self._gap: asyncio.TimerHandle | None = None
        followers.by_topic.setdefault(topic, set()).add(self)
        self._task = asyncio.create_task(self._keep())

    async def established(self) -> None:
        await self._settled.wait()
        if self.error is not None:
            raise self.error

    def changed(self, topic: str) -> None:
        if self._gap is not None and topic == self.topic:
            self._gap.cancel()
            self._gap = None
        if self.error is None:
            self.on_change(topic)

    def missed(self) -> None:
        if self._gap is None and (self.was_confirmed or self.follows_a_gap):
            self._gap = asyncio.get_running_loop().call_later(
                _GAP_SECONDS, self.changed, self.topic
            )

    def end(self, error: Exception) -> "asyncio.Task[None]":
        if self.error is None:
            self.error = error
            group = self._followers.by_topic[self.topic]
            group.discard(self)
            if not group:
                del self._followers.by_topic[self.topic]
            self._task.cancel()
            self._settled.set()
            self.on_end()
        return self._task

    async def aclose(self) -> None:
        await asyncio.wait([self.end(ConnectionClosedError("The subscription is closed"))])
        link, was_last = self._remote.current, self.topic not in self._followers.by_topic
        if link and not link.revision.stateless and was_last and is_uri(self.topic):
            await asyncio.wait([self._followers.leave(self.topic, link)], timeout=_PARTING_SECONDS)

    async def _keep(self) -> None:
        try:
            await self._keep_trying()
        except Exception as error:
            self.end(error)

    async def _keep_trying(self) -> None:
        link, attempts = None, None
        while True:
            try:
                link = await self._remote.link()
                await (self._listen(link) if link.revision.stateless else self._subscribe(link))
                if not self._settled.is_set():
                    raise self._unsupported()
            except FAILURES as error:
                if not self._settled.is_set():
                    # Its caller still waits, as for any request. Subscribing twice does no harm.
                    error.may_have_run &= isinstance(error, MCPError) and not is_busy(error)
                    attempts = attempts or Attempts(self._remote)
                    if await attempts.go_on_after(error, link):
                        continue
                    raise
                if not is_transient(error):
                    raise
                self._note_outage(error)
            await self._backoff.wait(link.pause if link else 0)

    def _note_outage(self, error: Exception) -> None:
        logger.debug("Subscribing to %s again, after: %s", self.topic, error)
        self._down_since = self._down_since or time.monotonic()
        if time.monotonic() - self._down_since > _LONG_OUTAGE:
            logger.warning("Still trying to subscribe to %s again: %s", self.topic, error)
            self._down_since = math.inf

    def _unsupported(self) -> MCPError:
        return MCPError(codes.METHOD_NOT_FOUND, f"The server does not push changes of {self.topic}")

    def _confirmed(self) -> None:
        self._backoff.connected()
        self._down_since = None
        self.missed()
        self.was_confirmed = True
        self._settled.set()

    async def _subscribe(self, link: Link) -> None:
        if not await link.open_push():
            raise self._unsupported()
        if is_uri(self.topic):
            if (leaving := self._followers.leaving.get(self.topic)) is not None:
                await asyncio.wait([leaving])
            await link.call("resources/subscribe", {"uri": self.topic})
        self._confirmed()
        await link.lost.wait()

    @property
    def _filter(self) -> Object:
        if is_uri(self.topic):
            return {"resourceSubscriptions": [self.topic]}
        return {_FILTERS[self.topic]: True}

    async def _listen(self, link: Link) -> None:
        params = self._remote.stamped(link, {"notifications": self._filter})
        await link.call("subscriptions/listen", params, self)

    def notified(self, method: str, params: Object) -> None:
        if method == ACKNOWLEDGED:
            agreed = params.get("notifications")
            if isinstance(agreed, dict) and all(map(agreed.get, self._filter)):
                self._confirmed()
            else:
                self.end(self._unsupported())
        elif method in (UPDATED, self.topic):
            self.changed(str(params.get("uri", self.topic)))
