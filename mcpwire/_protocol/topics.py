"""What a client can follow: a resource's URI, or a list, named by its notification's method."""

import functools
import re
from collections.abc import Sequence
from urllib.parse import unquote

from mcpwire._protocol import framing
from mcpwire._protocol.events import settings_in
from mcpwire._protocol.framing import Object, RequestId
from mcpwire._protocol.revisions import SUBSCRIPTION_KEY

UPDATED = "notifications/resources/updated"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
# uri, error: a session's caller has lost the right to follow it.
ENDED = "notifications/mcpwire/subscription_ended"
# In the `_meta` of a child's notice to a session: the URIs by which the session follows it.
PARENTS_KEY = "mcpwire/parents"

# A URI has a colon and these have none, so the two kinds of topic cannot collide.
LIST_TOPICS = {
    kind: f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources")
}
# A session is never told of event types, which exist only without one.
STATELESS_LIST_TOPICS = LIST_TOPICS | {"events": "notifications/events/list_changed"}


def changing_lists(capabilities: Object) -> list[str]:
    """The topics of the lists whose changes a server says that it announces."""
    declared = capabilities | {"events": settings_in(capabilities) or {}}
    lists = STATELESS_LIST_TOPICS.items()
    return [topic for kind, topic in lists if declared.get(kind, {}).get("listChanged")]


def is_uri(topic: str) -> bool:
    return ":" in topic


_ESCAPES = re.compile(r"(?:%[0-9A-Fa-f]{2})+")
# These mean something else when escaped, or no library escapes them.
_KEPT = r"/?#%{}\x00-\x1f\x7fA-Za-z0-9._\udc80-\udcff\-"
_KEPT_IN_PATH, _KEPT_IN_QUERY = re.compile(f"[{_KEPT}]"), re.compile(f"[{_KEPT}&=+]")


def key_of(topic: str) -> str:
    """The same for the spellings of a URI that differ only in what a library chose to escape."""
    if "%" not in topic:
        return topic
    path, mark, query = topic.partition("?")
    return _unescaped(path, _KEPT_IN_PATH) + mark + _unescaped(query, _KEPT_IN_QUERY)


def _unescaped(text: str, kept: re.Pattern[str]) -> str:
    def decode(escapes: re.Match[str]) -> str:
        plain = unquote(escapes[0], errors="surrogateescape")
        return kept.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", plain)

    return _ESCAPES.sub(decode, text)


def notice(topic: str, subscription: RequestId | None, parents: Sequence[str] = ()) -> bytes:
    if subscription is None:
        return _notice(topic, None, parents)
    before, after = _around_the_id(topic)
    return before + framing.encode(subscription) + after


@functools.lru_cache(maxsize=16)
def _around_the_id(topic: str) -> tuple[bytes, bytes]:
    """The notices of one change differ in nothing else."""
    key = b'"%b":' % SUBSCRIPTION_KEY.encode()
    before, _, after = _notice(topic, 0, ()).partition(key + b"0")
    return before + key, after


def _notice(topic: str, subscription: RequestId | None, parents: Sequence[str]) -> bytes:
    params: Object = {} if subscription is None else {"_meta": {SUBSCRIPTION_KEY: subscription}}
    if parents and subscription is None:
        params["_meta"] = {PARENTS_KEY: parents}
    if not is_uri(topic):
        return framing.notification(topic, params or None)
    params["uri"] = topic
    return framing.notification(UPDATED, params)
