"""Sends change notices to Redis from a thread, so that any code can publish without waiting."""

import asyncio
import atexit
import contextlib
import os
import secrets
import threading
import time
from collections.abc import Collection

from redis import RedisError

from mcpwire._backends.bus import Op
from mcpwire._backends.redis import TIMEOUT, Names, blocking_client, bus_message
from mcpwire._log import logger

# Past this many unsent topics, one notice that everything may have changed stands for them all.
_MAX_BACKLOG = 100_000
_IDLE_SECONDS = 10


class Publisher:
    """Unsent topics merge, and are kept until Redis has taken them."""

    def __init__(self, url: str, server_name: str) -> None:
        self._redis = blocking_client(url, retries=1)
        self._channel = Names(server_name, self._redis.connection_pool).everyone
        self._reset()
        atexit.register(self.flush_at_exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.origin = secrets.token_hex(6)
        self._changed = threading.Condition()
        # Each with its parents.
        self._topics: dict[str, Collection[str]] = {}
        self._everything = False
        self._published = self._sent = self._given_up = 0
        self._sending = False
        self._failure: Exception | None = None

    def publish(self, topic: str | None, parents: Collection[str] = ()) -> None:
        """None stands for everything."""
        with self._changed:
            if len(self._topics) >= _MAX_BACKLOG:
                self._topics, self._everything = {}, True
            if topic is None:
                self._everything = True
            else:
                self._add(topic, parents)
            self._published += 1
            if not self._sending:
                self._sending = True
                threading.Thread(target=self._send, name="mcpwire-redis", daemon=True).start()
            self._changed.notify_all()

    def _add(self, topic: str, parents: Collection[str]) -> None:
        earlier = self._topics.get(topic)
        self._topics[topic] = {*earlier, *parents} if earlier else parents

    def flush(self, timeout: float) -> None:
        with self._changed:
            goal = self._published
            if not self._changed.wait_for(lambda: self._sent >= goal, timeout):
                why = self._failure or "no answer"
                raise TimeoutError(f"Redis has not taken the updates after {timeout} s: {why}")

    @property
    def behind(self) -> bool:
        return max(self._sent, self._given_up) < self._published

    async def flush_at_stop(self) -> None:
        """A process that a signal ends runs no exit hooks."""
        if self.behind:
            await asyncio.to_thread(self.flush_at_exit)

    def flush_at_exit(self) -> None:
        if not self.behind:
            return
        # After a failure there is little to wait for, and a server's exit must stay quick.
        try:
            self.flush(0.5 if self._failure else TIMEOUT)
        except TimeoutError as error:
            self._given_up = self._published
            logger.error("Updates were lost at exit. %s", error)

    def _send(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(
                    lambda: self._topics or self._everything, _IDLE_SECONDS
                ):
                    with contextlib.suppress(RedisError):
                        self._redis.connection_pool.disconnect()
                    self._sending = False
                    return
                topics, everything, goal = self._topics, self._everything, self._published
                self._topics, self._everything = {}, False
            payload: dict[str, object] = {"topics": [*topics], "all": everything}
            if parents := {topic: [*each] for topic, each in topics.items() if each}:
                payload["parents"] = parents
            try:
                self._redis.publish(self._channel, bus_message(Op.UPDATED, self.origin, payload))
            except Exception as error:
                if self._failure is None:
                    logger.warning("Updates will be sent when Redis is back: %s", error)
                with self._changed:
                    self._failure = error
                    for topic, each in topics.items():
                        self._add(topic, each)
                    self._everything |= everything
                time.sleep(0.25)
            else:
                with self._changed:
                    self._sent, self._failure = goal, None
                    self._changed.notify_all()
