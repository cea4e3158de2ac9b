"""The methods with which a client of either era follows changes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from mcpwire._protocol import framing, tasks, topics
from mcpwire._protocol.codes import Refusal, bad_params, over_limit
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import SUBSCRIPTION_KEY
from mcpwire._protocol.topics import ACKNOWLEDGED, LIST_TOPICS, STATELESS_LIST_TOPICS
from mcpwire._push.hub import Hub
from mcpwire._runtime.rechecks import Admission
from mcpwire._runtime.session import TOPIC
from mcpwire._server.handlers import Handlers
from mcpwire._server.judging import Check
from mcpwire._server.request import Request
from mcpwire._server.templates import checked_uri
from mcpwire._session.outbox import Feed, Outbox
from mcpwire.errors import MCPError

_TURN_SECONDS = 0.005


def _check_room(request: Request, wanted: int) -> None:
    session, limit = request.channel.session, request.runtime.limits.max_subscriptions
    held = session.listened_uris
    if not request.revision.stateless:
        followed = session.feed.topics
        held += len(followed) - sum(topic in followed for topic in LIST_TOPICS.values())
    if held + wanted > limit:
        raise over_limit("Too many subscriptions", "max_subscriptions", limit)


async def subscribe(handlers: Handlers, request: Request) -> Object:
    uri, session = checked_uri(request.params.get("uri")), request.channel.session
    if isinstance(request.channel, Check):
        return await request.channel.answer(handlers, request, [uri])
    followed = await handlers.admit(uri, request)
    if not (spellings := session.spellings_of(uri)):
        _check_room(request, 1)
    session.subscribed_with = request.meta
    # The new spelling comes first, so that a watcher of both runs on.
    changes = {TOPIC + uri: "1" if followed else None}
    await session.update(changes | {TOPIC + each: None for each in spellings if each != uri})
    return {}


async def unsubscribe(request: Request) -> Object:
    uri, session = checked_uri(request.params.get("uri")), request.channel.session
    await session.update({TOPIC + each: None for each in (uri, *session.spellings_of(uri))})
    return {}


class _ListenAdmission(Admission):
    def __init__(self, request: Request, feed: Feed, ending: "asyncio.Future[None]") -> None:
        super().__init__(request.channel.session, feed, request.channel.call.source)
        self.call = request.channel.call
        self._ending = ending

    def silence(self) -> None:
        self.session.runtime.hub.remove_all(self.feed)

    def end(self, why: Refusal) -> None:
        """In good order, since its client may have a newer token to come back with."""
        self.silence()
        if not self._ending.done():
            self._ending.set_result(None)

    async def drop(self, uri: str, why: MCPError) -> None:
        """It may carry no notification but those that it asked for, so it fails as a whole."""
        self.session.cancel(self.feed.subscription, why)


def _task_ids(request: Request, wanted: Object) -> list[str]:
    if (ids := wanted.get("taskIds")) is None:
        return []
    if not tasks.is_declared(request.client_capabilities):
        raise tasks.not_declared("Listening to tasks")
    if type(ids) is not list or not all(type(each) is str for each in ids):
        raise bad_params('"taskIds" must be a list of strings')
    return [*dict.fromkeys(ids)]


class _Turn:
    """Work on thousands of URIs, none of which waits, must not hold the loop."""

    def __init__(self) -> None:
        self._ends = time.monotonic() + _TURN_SECONDS

    async def pass_if_over(self) -> None:
        if time.monotonic() > self._ends:
            await asyncio.sleep(0)
            self._ends = time.monotonic() + _TURN_SECONDS


async def _admitted(handlers: Handlers, request: Request, uris: list[str]) -> list[str]:
    admitted, turn = [], _Turn()
    for uri in uris:
        if await handlers.admit(uri, request):
            admitted.append(uri)
        await turn.pass_if_over()
    return admitted


async def _follow(hub: Hub, feed: Feed, followed: Iterable[str]) -> None:
    """Notices gather in the feed meanwhile, since none may come before the acknowledgement."""
    outbox, turn = feed.outbox, _Turn()
    feed.outbox = Outbox(outbox.limit)
    for topic in followed:
        hub.add(feed, topic)
        await turn.pass_if_over()
    feed.outbox = outbox
    if feed.pending or feed.children:
        outbox.feeds[feed] = None


def _stays_open(request: Request) -> bool:
    return not (request.runtime.closing or request.channel.session.input_ended)


def _wanted_uris(request: Request) -> list[Any]:
    wanted = request.params.get("notifications")
    uris = (wanted.get("resourceSubscriptions") or []) if type(wanted) is dict else None
    if type(uris) is not list:
        rule = 'must be an object, and its "resourceSubscriptions" a list'
        raise bad_params(f'"notifications" {rule}')
    return uris


async def _acknowledge(
    handlers: Handlers, pushes: bool, request: Request, feed: Feed, task_ids: list[str]
) -> "Callable[[asyncio.Future[None]], Awaitable[None]] | None":
    """Follows what the caller may, and says so. Returns what tells of its tasks, if it has any."""
    wanted, outbox = request.params["notifications"], feed.outbox
    uris = (
        [*dict.fromkeys(map(checked_uri, _wanted_uris(request)))] if handlers.subscribable else []
    )
    offered = [*handlers.lists, *handlers.extension_lists]
    lists = [kind for kind in offered if pushes and wanted.get(f"{kind}ListChanged")]
    agreed: Object = {f"{kind}ListChanged": True for kind in lists}
    if uris:
        agreed["resourceSubscriptions"] = uris
    admitted = await _admitted(handlers, request, uris)
    followed = {topics.key_of(uri): uri for uri in admitted}.values()
    tell_of_tasks = None
    if task_ids and pushes and handlers.follow_tasks:
        agreed["taskIds"], tell_of_tasks = await handlers.follow_tasks(request, task_ids)
    if pushes and _stays_open(request):
        list_topics = [STATELESS_LIST_TOPICS[kind] for kind in lists]
        await _follow(request.runtime.hub, feed, [*followed, *list_topics])
    outbox.send(framing.notification(ACKNOWLEDGED, {**_tag(feed), "notifications": agreed}))
    return tell_of_tasks


def _tag(feed: Feed) -> Object:
    return {"_meta": {SUBSCRIPTION_KEY: feed.subscription}}


async def listen(handlers: Handlers, pushes: bool, request: Request) -> Object:
    """Each listener keeps this frame, so what only its opening needs is in `_acknowledge`."""
    runtime, channel, uris = request.runtime, request.channel, _wanted_uris(request)
    if isinstance(channel, Check):
        return await channel.answer(handlers, request, uris)
    session, outbox = channel.session, channel.outbox
    if not outbox.streams:
        raise bad_params("subscriptions/listen needs a client that accepts text/event-stream")
    task_ids = _task_ids(request, request.params["notifications"]) if handlers.follow_tasks else []
    weight = max(1, len(uris) + len(task_ids))
    _check_room(request, weight)
    feed = Feed(outbox, channel.call.id)
    ending: asyncio.Future[None] = runtime.loop.create_future()
    admission = _ListenAdmission(request, feed, ending)
    session.listens += 1
    session.listened_uris += weight
    try:
        tell_of_tasks = await _acknowledge(handlers, pushes, request, feed, task_ids)
        if pushes and _stays_open(request):
            runtime.listens[ending] = session
            runtime.rechecks.hold(admission)
            # A cancellation silences the feed at once, a turn before this task hears of it.
            channel.call.on_finish = admission.silence
            await (ending if tell_of_tasks is None else tell_of_tasks(ending))
            runtime.hub.fan_out()
            for notice in feed.take(0):
                outbox.send(notice)
    finally:
        session.listens -= 1
        session.listened_uris -= weight
        runtime.listens.pop(ending, None)
        runtime.rechecks.release(admission)
        admission.silence()
        # Or the call and its admission would keep each other until a garbage collection.
        channel.call.on_finish = None
    return _tag(feed)
