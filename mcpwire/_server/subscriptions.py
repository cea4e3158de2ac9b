"""The methods with which a client of either era follows changes."""

import asyncio
from typing import Any

from mcpwire._protocol import framing
from mcpwire._protocol.codes import FORBIDDEN, bad_params, over_limit, quoted
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import SUBSCRIPTION_KEY
from mcpwire._protocol.topics import ACKNOWLEDGED, LIST_TOPICS
from mcpwire._server.context import Context
from mcpwire._server.templates import checked_uri
from mcpwire._session.outbox import Feed
from mcpwire._session.session import TOPIC
from mcpwire.errors import MCPError


def _check_room(ctx: Context[Any], wanted: int) -> None:
    session, limit = ctx._session, ctx._host.limits.max_subscriptions
    held = session.listened_uris
    if not ctx._revision.stateless:
        topics = session.feed.topics
        held += len(topics) - sum(topic in topics for topic in LIST_TOPICS.values())
    if held + wanted > limit:
        raise over_limit("Too many subscriptions", "max_subscriptions", limit)


async def _admit(uri: str, ctx: Context[Any]) -> None:
    for gate in ctx._host.engine.subscription_gates:
        if await gate(uri, ctx) is False:
            raise MCPError(FORBIDDEN, f"The subscription to {quoted(uri)} was refused")


async def subscribe(ctx: Context[Any]) -> Object:
    uri = checked_uri(ctx.params.get("uri"))
    await _admit(uri, ctx)
    if uri not in ctx._session.feed.topics:
        _check_room(ctx, 1)
    await ctx._session.update({TOPIC + uri: "1"})
    return {}


async def unsubscribe(ctx: Context[Any]) -> Object:
    await ctx._session.update({TOPIC + checked_uri(ctx.params.get("uri")): None})
    return {}


async def listen(ctx: Context[Any]) -> Object:
    host, session, outbox = ctx._host, ctx._session, ctx._outbox
    wanted = ctx.params.get("notifications")
    if (
        type(wanted) is not dict
        or type(uris := wanted.get("resourceSubscriptions") or []) is not list
    ):
        raise bad_params(
            '"notifications" must be an object, and its "resourceSubscriptions" a list'
        )
    if not outbox.streams:
        raise bad_params("subscriptions/listen needs a client that accepts text/event-stream")
    pushing = host.engine.pushing()
    weight = max(1, len(uris))
    _check_room(ctx, weight)
    uris = list(dict.fromkeys(map(checked_uri, uris))) if "subscribe" in pushing else []
    lists = [kind for kind in LIST_TOPICS if kind in pushing and wanted.get(f"{kind}ListChanged")]
    agreed: Object = {f"{kind}ListChanged": True for kind in lists}
    if uris:
        agreed["resourceSubscriptions"] = uris

    tag = {"_meta": {SUBSCRIPTION_KEY: ctx.request_id}}
    feed = Feed(outbox, ctx.request_id)
    ending: asyncio.Future[None] = host.loop.create_future()
    session.listens += 1
    session.listened_uris += weight
    try:
        for uri in uris:
            await _admit(uri, ctx)
        outbox.send(framing.notification(ACKNOWLEDGED, {**tag, "notifications": agreed}))
        if host.engine.pushes and not (host.closing or session.input_ended):
            for topic in (*uris, *(LIST_TOPICS[kind] for kind in lists)):
                host.hub.add(feed, topic)
            host.listens[ending] = session
            # A cancellation silences the feed at once, a turn before this task hears of it.
            ctx._call.on_finish = lambda: host.hub.remove_all(feed)
            await ending
            host.hub.fan_out()
            for notice in feed.take(0):
                outbox.send(notice)
    finally:
        session.listens -= 1
        session.listened_uris -= weight
        host.listens.pop(ending, None)
        host.hub.remove_all(feed)
    return tag
