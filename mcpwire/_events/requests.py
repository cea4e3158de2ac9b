"""What the requests of the extension have in common, on a server and on the bridge."""

import asyncio
import contextlib
import math
from collections.abc import Iterator

from mcpwire._protocol import events
from mcpwire._protocol.codes import METHOD_NOT_FOUND, bad_params
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import check_name
from mcpwire._protocol.methods import EVENT_METHODS
from mcpwire._protocol.revisions import LATEST, SUBSCRIPTION_KEY
from mcpwire._server.request import Request
from mcpwire.errors import MCPError

_MAX_CURSOR_LENGTH = 4096


def check_revision_and_name(request: Request) -> None:
    """What the dispatcher and the transport do for a method of the core protocol."""
    if not request.revision.stateless:
        raise MCPError(METHOD_NOT_FOUND, f"Events need protocol revision {LATEST.version}")
    request.row = EVENT_METHODS[request.method]
    if request.row.subject and request.source.mirrored:
        check_name(request.source.headers, request.params.get("name"))


def cursor_in(request: Request) -> str | None:
    cursor = request.params.get("cursor")
    if cursor is None or (type(cursor) is str and len(cursor) <= _MAX_CURSOR_LENGTH):
        return cursor or None
    raise bad_params(f'"cursor" must be null or a string of up to {_MAX_CURSOR_LENGTH} characters')


def number_in(request: Request, name: str, least: float = -math.inf) -> float | None:
    value = request.params.get(name)
    if value is None:
        return None
    if type(value) not in (int, float):
        raise bad_params(f'"{name}" must be a number')
    if value < least:
        raise bad_params(f'"{name}" must be {least} or more')
    # A larger one means the same, and may not fit a float.
    return float(max(-1e15, min(value, 1e15)))


def max_age_in(request: Request) -> float | None:
    milliseconds = number_in(request, "maxAgeMs", least=0)
    return None if milliseconds is None else milliseconds / 1000


def require_principal(is_known: bool) -> None:
    if not is_known:
        raise MCPError(
            events.FORBIDDEN, "Webhooks need a caller who has a bearer token or is signed in"
        )


def tag_of(request: Request) -> Object:
    return {"_meta": {SUBSCRIPTION_KEY: request.channel.call.id}}


@contextlib.contextmanager
def staying_open(request: Request) -> Iterator["asyncio.Future[None]"]:
    """Counts a request as a subscription, not as in flight. Yields what tells it to end."""
    runtime, session, limit = request.runtime, request.channel.session, request.runtime.limits
    if not request.channel.outbox.streams:
        data = {"feature": "deliveryMode", "value": "push"}
        raise MCPError(events.UNSUPPORTED, "The client must accept text/event-stream", data)
    if session.listened_uris >= limit.max_subscriptions:
        raise events.exhausted("subscriptions", "max_subscriptions", limit.max_subscriptions)
    if request.source.mirrored:
        request.channel.outbox.has_heartbeats = True
    ending: asyncio.Future[None] = runtime.loop.create_future()
    runtime.listens[ending] = session
    if runtime.closing or session.input_ended:
        ending.set_result(None)
    session.listens += 1
    session.listened_uris += 1
    try:
        yield ending
    finally:
        session.listens -= 1
        session.listened_uris -= 1
        del runtime.listens[ending]
