"""Runs a URI's change generator for as long as the URI has a subscriber."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, TypeAlias

from mcpwire._log import logger
from mcpwire._protocol.topics import is_uri

# A generator function, with the values from a URI.
Watcher: TypeAlias = functools.partial[AsyncGenerator[Any, None]]

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 30.0


class Watchers:
    def __init__(
        self,
        find: Callable[[str], Watcher | None],
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
    ) -> None:
        self._find = find
        self._spawn = spawn
        self.running: dict[str, asyncio.Task[None]] = {}
        self._chosen: dict[str, tuple[object, ...]] = {}
        self._alive: dict[str, asyncio.Task[None]] = {}

    def start(self, topic: str, publish: Callable[[str], None]) -> None:
        """Run the topic's watcher, if it has one, in place of any other that it had."""
        watcher = self._find(topic) if is_uri(topic) else None
        chosen = watcher and (watcher.func, watcher.args, watcher.keywords)
        if chosen != self._chosen.get(topic):
            self.stop(topic)
            if watcher and chosen:
                self._chosen[topic] = chosen
                self.running[topic] = self._spawn(self._watch(topic, watcher, publish))

    def stop(self, topic: str) -> None:
        if task := self.running.pop(topic, None):
            del self._chosen[topic]
            task.cancel()

    async def _watch(self, uri: str, watcher: Watcher, publish: Callable[[str], None]) -> None:
        task = asyncio.current_task()
        assert task is not None
        # One generator for a URI at a time: the last may still be releasing what it held.
        while earlier := self._alive.get(uri):
            await asyncio.wait([earlier])
        self._alive[uri] = task
        try:
            await self._keep_running(uri, watcher, publish, task)
        finally:
            del self._alive[uri]

    async def _keep_running(
        self, uri: str, watcher: Watcher, publish: Callable[[str], None], task: "asyncio.Task[None]"
    ) -> None:
        delay = _FIRST_DELAY
        while True:
            started = time.monotonic()
            try:
                async with contextlib.aclosing(watcher()) as changes:
                    async for _ in changes:
                        # The generator may have swallowed its cancellation.
                        if self.running.get(uri) is not task:
                            break
                        publish(uri)
                        # A generator that never waits must not hold the loop.
                        await asyncio.sleep(0)
                return
            except (Exception, asyncio.CancelledError) as error:
                # Awaiting something that was cancelled is a failure. Being cancelled is not.
                if isinstance(error, asyncio.CancelledError) and task.cancelling():
                    raise
                logger.exception("The watcher of %s failed", uri)
                if self.running.get(uri) is not task:
                    return
                # Before Python 3.13, a failed task group can leave its task marked as cancelled.
                task.uncancel()
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)
            # The resource may have changed while nothing watched it.
            publish(uri)
