"""Keeps asking whether those who were let in may stay, and may hear what they are about to."""

import asyncio
import contextlib
import contextvars
import copy
import functools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeAlias

from mcpwire._protocol.codes import FORBIDDEN, Refusal, is_not_found
from mcpwire._protocol.headers import bearer_in
from mcpwire._protocol.topics import is_uri, key_of
from mcpwire._runtime.source import InsufficientScope, Source
from mcpwire._session.outbox import MOST_CHILDREN, Feed
from mcpwire._session.peer import Call
from mcpwire._session.settings import Settings
from mcpwire.auth import TokenVerifier
from mcpwire.errors import MCPError

Spawn: TypeAlias = Callable[
    [Coroutine[Any, Any, None], contextvars.Context | None], "asyncio.Task[None]"
]

# Checks that run at once, so that they cannot take all of a database's connections.
_AT_ONCE = 16
_CHECK_SECONDS = 10


class Undecided(Exception):
    """A check failed, as when a database is down. That neither refuses nor allows."""


class Admission(ABC):
    """A connection or a listen request, for as long as it stays open."""

    # Whether its client opens it again when it ends, perhaps with a better token.
    reopens = False
    # The listen request, if it is one.
    call: Call | None = None
    due = 0.0
    # Each changed URI that awaits its check, with the topic by which it came.
    offered: dict[tuple[str, str], None] | None = None

    def __init__(self, session: Any, feed: Feed, source: Source) -> None:
        self.session = session
        self.feed = feed
        self.source = source
        # What the app set around the request, such as a tenant, is set for its checks too.
        self.context = contextvars.copy_context()

    @abstractmethod
    def end(self, why: Refusal) -> None: ...

    @abstractmethod
    async def drop(self, uri: str, why: MCPError) -> None:
        """Its caller may no longer follow this URI."""


class Judge(Protocol):
    def is_open(self, uri: str) -> bool:
        """Whether anyone who is let in at all may follow it."""

    async def refusal(self, admission: Admission, uri: str) -> MCPError | None:
        """What a subscription to it would be refused with now. May raise Undecided."""


def _no_longer(message: str) -> Refusal:
    return Refusal(401, FORBIDDEN, message)


async def verify_again(source: Source, settings: Settings) -> None:
    """Raises if the caller is now shut out, and otherwise brings their scopes up to date."""
    verifier = None if source.token is None or source.vouched else settings.verifier
    if verifier is None and source.still_welcome is None:
        return
    fresh, is_sure = copy.copy(source), True
    if verifier is not None:
        is_sure = await _verify_token(fresh, verifier, settings)
    if fresh.still_welcome is not None:
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                is_welcome = await fresh.still_welcome(fresh)
        except TimeoutError:
            is_welcome = None
        if is_welcome is False:
            raise _no_longer("The app no longer lets this caller in")
        is_sure &= is_welcome is not None or not source.caller.by_app
    if is_sure:
        if fresh.caller.identity != source.caller.identity:
            raise _no_longer("The credentials no longer name this caller")
        source.token, source.caller = fresh.token, fresh.caller


async def _verify_token(source: Source, verifier: TokenVerifier, settings: Settings) -> bool:
    """False if the verifier is down, which revokes nothing."""
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            token = await verifier.verify_token(bearer_in(source.headers))
    except Exception:
        return False
    if token is None:
        raise _no_longer("The token is no longer valid")
    source.identify(settings.with_short_scopes(token))
    if not set(settings.auth.required_scopes) <= set(source.caller.scopes):
        raise _no_longer("The token no longer has the scopes that this server needs")
    return True


class Rechecks:
    judge: Judge
    # Whether a feed still follows a topic.
    follows: Callable[[Feed, str], bool]

    def __init__(self, settings: Settings, spawn: Spawn) -> None:
        self._settings = settings
        self._spawn = spawn
        self._loop = asyncio.get_running_loop()
        # The next to be checked comes first.
        self._held: OrderedDict[Feed, Admission] = OrderedDict()
        self._sweeper: asyncio.Task[None] | None = None
        self._room_to_recheck = asyncio.Semaphore(_AT_ONCE)
        self._room_to_offer = asyncio.Semaphore(_AT_ONCE)

    def hold(self, admission: Admission) -> None:
        admission.due = self._loop.time() + self._settings.limits.recheck_interval
        self._held[admission.feed] = admission
        self._held.move_to_end(admission.feed)
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = self._spawn(self._sweep(), None)

    def release(self, admission: Admission) -> None:
        if self._holds(admission):
            del self._held[admission.feed]

    def _holds(self, admission: Admission) -> bool:
        return self._held.get(admission.feed) is admission

    async def _sweep(self) -> None:
        running: dict[Admission, asyncio.Task[None]] = {}

        def finish(admission: Admission, _: object) -> None:
            del running[admission]
            self._room_to_recheck.release()

        while self._held:
            await asyncio.sleep(next(iter(self._held.values())).due - self._loop.time())
            admission = next(iter(self._held.values()), None)
            if admission is None or admission.due > self._loop.time():
                continue
            self.hold(admission)
            if admission not in running and not admission.source.caller.trusted:
                await self._room_to_recheck.acquire()
                task = self._spawn(self._recheck(admission), admission.context.copy())
                running[admission] = task
                task.add_done_callback(functools.partial(finish, admission))

    async def _recheck(self, admission: Admission) -> None:
        try:
            await verify_again(admission.source, self._settings)
        except Refusal as refusal:
            if self._holds(admission):
                admission.end(refusal)
        else:
            await self._check_topics(admission, just_opened=False)

    async def check_before_opening(self, admission: Admission) -> None:
        """What is slow is checked on while the stream runs."""
        if any(map(is_uri, admission.feed.topics)):
            checks = self._check_topics(admission, just_opened=True)
            await asyncio.wait(
                [self._spawn(checks, admission.context.copy())], timeout=_CHECK_SECONDS
            )

    async def _check_topics(self, admission: Admission, *, just_opened: bool) -> None:
        """Drops each subscription that would now be refused."""
        for count, uri in enumerate([*filter(is_uri, admission.feed.topics)], 1):
            if count % 256 == 0:
                await asyncio.sleep(0)
            if not (just_opened or self._holds(admission)):
                return None
            try:
                refusal = None if self.judge.is_open(uri) else await self._refusal(admission, uri)
            except Undecided:
                continue
            if refusal is None or uri not in admission.feed.topics:
                continue
            if _may_be_stale(admission, refusal) and not just_opened:
                return admission.end(_no_longer(refusal.message))
            # If Redis is down, the next check drops it.
            with contextlib.suppress(Refusal):
                await admission.drop(uri, refusal)
        return None

    async def _refusal(self, admission: Admission, uri: str) -> MCPError | None:
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                return await self.judge.refusal(admission, uri)
        except TimeoutError:
            raise Undecided from None

    def offer(self, feeds: Iterable[Feed], uri: str, topic: str) -> None:
        """`uri` has changed. It is a child of the `topic` that they follow, or another spelling."""
        if self.judge.is_open(uri):
            is_child = key_of(uri) != key_of(topic)
            for feed in feeds:
                _tell(feed, uri, topic, is_child)
            return
        for feed in feeds:
            admission = self._held.get(feed)
            if admission is None or len(admission.offered or ()) >= MOST_CHILDREN:
                # Its own URI tells it no more than that it should read again.
                feed.mark(topic)
            elif admission.offered is None:
                admission.offered = {(uri, topic): None}
                self._spawn(self._check_offers(admission), admission.context.copy())
            else:
                admission.offered[uri, topic] = None

    async def _check_offers(self, admission: Admission) -> None:
        try:
            while admission.offered:
                async with self._room_to_offer:
                    del admission.offered[first := next(iter(admission.offered))]
                    await self._check_offer(admission, *first)
                # A check that never waits must not hold the loop.
                await asyncio.sleep(0)
        finally:
            admission.offered = None

    async def _check_offer(self, admission: Admission, uri: str, topic: str) -> None:
        feed, heard = admission.feed, None
        if not self.follows(feed, topic):
            return
        try:
            if (refusal := await self._refusal(admission, uri)) is None:
                heard = uri
            elif is_not_found(refusal):
                # Nothing says any more whose it was.
                heard = topic
            elif _may_be_stale(admission, refusal) and await self._refusal(admission, topic):
                heard = topic
                admission.end(_no_longer(refusal.message))
        except Undecided:
            heard = topic
        if heard is not None and self.follows(feed, topic):
            _tell(feed, heard, topic, key_of(heard) != key_of(topic))


def _may_be_stale(admission: Admission, refusal: MCPError) -> bool:
    """A session may have subscribed with a better token than the one that its stream has."""
    return admission.reopens and isinstance(refusal, InsufficientScope)


def _tell(feed: Feed, uri: str, topic: str, is_child: bool) -> None:
    if is_child:
        feed.mark_child(uri, topic)
    else:
        feed.mark(topic)
