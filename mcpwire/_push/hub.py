"""Who follows which topic on one event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterable

from mcpwire._protocol.topics import LIST_TOPICS, is_uri
from mcpwire._push.watchers import Watchers
from mcpwire._session.outbox import Feed


class Hub:
    def __init__(self, loop: asyncio.AbstractEventLoop, watchers: Watchers) -> None:
        self._loop = loop
        self._watchers = watchers
        self._feeds: dict[str, set[Feed]] = {}
        # Topics that gained a subscriber by way of another process since their last fan-out.
        # A change made here while that news travelled is announced again when Redis echoes it.
        self.joined_late: set[str] = set()
        self._changed: dict[str, None] = {}
        self._lock = threading.Lock()

    def add(self, feed: Feed, topic: str) -> None:
        feed.topics.setdefault(topic, 0)
        if topic not in self._feeds:
            self._feeds[topic] = set()
            self._watchers.start(topic, self.publish)
        self._feeds[topic].add(feed)

    def rewatch(self, match: Callable[[str], object | None]) -> None:
        """A watcher was added or removed for the topics that match, which may have subscribers."""
        for topic in (each for each in self._feeds if match(each) is not None):
            self._watchers.start(topic, self.publish)

    def catch_up(self, feed: Feed, topic: str) -> None:
        """For a subscription that another process has already answered."""
        if topic in self._watchers.running:
            # A watcher's updates have no echo.
            feed.mark(topic)
        else:
            self.joined_late.add(topic)

    def remove(self, feed: Feed, topic: str) -> None:
        feed.pending.pop(topic, None)
        if (feeds := self._feeds.get(topic)) is not None:
            feeds.discard(feed)
            if not feeds:
                del self._feeds[topic]
                self.joined_late.discard(topic)
                self._watchers.stop(topic)

    def remove_all(self, feed: Feed) -> None:
        for topic in feed.topics:
            self.remove(feed, topic)
        feed.outbox.feeds.pop(feed, None)

    def publish(self, topic: str) -> None:
        """Safe from any thread. A burst of changes to a topic is fanned out once."""
        if topic not in self._feeds:
            return
        with self._lock:
            scheduled = bool(self._changed)
            self._changed[topic] = None
        if not scheduled and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.fan_out)

    def publish_all(self) -> None:
        for topic in self._feeds:
            self.publish(topic)

    def fan_out(self) -> None:
        with self._lock:
            changed, self._changed = self._changed, {}
        self.joined_late.difference_update(changed)
        for topic in changed:
            for feed in self._feeds.get(topic, ()):
                feed.mark(topic)

    def broadcast(self, data: bytes) -> int:
        """Queue a message for every session that has room for it. Returns how many had none."""
        # Every initialized session follows every list.
        feeds: Iterable[Feed] = self._feeds.get(LIST_TOPICS["tools"], ())
        missed = 0
        for feed in feeds:
            if feed.subscription is not None:
                continue
            if feed.outbox.full:
                missed += 1
            else:
                feed.outbox.send(data)
        return missed

    def census(self) -> tuple[set[Feed], int]:
        """Who follows a resource, and how many they follow in all. Safe from any thread."""
        groups = [feeds for topic, feeds in self._feeds.copy().items() if is_uri(topic)]
        return set[Feed]().union(*groups), sum(map(len, groups))
