"""Passes the Events extension through: streams that never drop an event, and webhooks."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from mcpwire._bridge.upstream import Relay, first_of, is_only_caller, retagged
from mcpwire._events.requests import require_principal, staying_open, tag_of
from mcpwire._protocol import events
from mcpwire._protocol.framing import Object
from mcpwire._server.request import Request
from mcpwire._server.sealing import fingerprint
from mcpwire.errors import ConnectionClosedError

# Unread bytes at which a stream is closed upstream, to be opened again from its cursor.
_WINDOW = 1024 * 1024


class _StreamRelay(Relay):
    """One request upstream, which lasts until the client falls behind."""

    def __init__(self, request: Request, *, resumes: bool) -> None:
        super().__init__(request)
        self.confirmed = False
        self.cursor: str | None = None
        self.stopped: asyncio.Future[None] = request.runtime.loop.create_future()
        self.terminated = False
        self._resumes = resumes

    def notified(self, method: str, params: Object) -> None:
        channel = self.request.channel
        if self.stopped.done() or not method.startswith("notifications/events/"):
            return
        repeats = self._resumes and not self.confirmed and not params.get("truncated")
        if not (method == events.ACTIVE and repeats):
            channel.send(method, retagged(params, self.request))
        self.confirmed = True
        self.terminated = method == events.TERMINATED
        if method != events.ERROR:
            self.cursor = params.get("cursor")
        if self.terminated or channel.outbox.size > _WINDOW:
            self.stopped.set_result(None)


async def relay_stream(
    request: Request, send: Callable[[Relay, Object], Awaitable[tuple[Object, object]]]
) -> Object:
    """Where it cannot go on, it ends the stream, and the client comes back with its cursor."""
    resume: Object = {}
    with staying_open(request) as ending:
        while not ending.done():
            relay = _StreamRelay(request, resumes=bool(resume))
            call = asyncio.ensure_future(send(relay, resume))
            try:
                await first_of(call, relay.stopped, ending)
                if call.done():
                    return retagged(call.result()[0], request)
            except ConnectionClosedError:
                if not (relay.confirmed or resume):
                    raise
                break
            finally:
                relay.stopped.cancel()
                call.cancel()
            if relay.terminated or relay.cursor is None:
                break
            # The age bounds only the first replay.
            request.params.pop("maxAgeMs", None)
            resume = {"cursor": relay.cursor}
            room = asyncio.ensure_future(request.channel.outbox.room(_WINDOW // 4))
            try:
                await first_of(room, ending)
            finally:
                room.cancel()
    return tag_of(request)


def _may_subscribe(request: Request) -> bool:
    return request.caller.signed_in or request.caller.trusted


def as_own_webhook(request: Request) -> Object:
    """Upstream, all callers are one principal. A URL's fragment, never sent, tells them apart."""
    require_principal(_may_subscribe(request))
    params, caller = request.params, request.caller
    delivery: Any = params.get("delivery")
    has_url = type(delivery) is dict and type(delivery.get("url")) is str
    if is_only_caller(request) or not has_url:
        return params
    url = f"{delivery['url']}#{fingerprint(caller.identity)}"
    return params | {"delivery": delivery | {"url": url}}


def usable_modes(page: Object, request: Request) -> Object:
    """An `events/list` result, without webhooks for a caller who would be refused them."""
    if not _may_subscribe(request):
        for listing in page.get("events", ()):
            if isinstance(listing, dict) and "webhook" in listing.get("delivery", ()):
                listing["delivery"].remove("webhook")
    return page
