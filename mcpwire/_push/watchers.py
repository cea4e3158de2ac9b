"""Runs a URI's change generator for as long as the URI has a subscriber."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from mcpwire._log import logger
from mcpwire._protocol.topics import is_uri, key_of

# A generator function, with the values from a URI.
Watcher: TypeAlias = functools.partial[AsyncGenerator[Any, None]]

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 30.0


@dataclass(eq=False, repr=False)
class _Watch:
    """One generator at work, for the spellings of a URI that give it the same values."""

    chosen: tuple[object, ...]
    uris: set[str]
    task: "asyncio.Task[None]" = field(init=False)


class Watchers:
    def __init__(
        self,
        find: Callable[[str], Watcher | None],
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
    ) -> None:
        self._find = find
        self._spawn = spawn
        self.running: dict[str, _Watch] = {}
        self._by_key: dict[str, list[_Watch]] = {}
        self._alive: dict[str, asyncio.Task[None]] = {}

    def start(self, topic: str, publish: Callable[[str], None]) -> None:
        """Run the topic's watcher, if it has one, in place of any other that it had."""
        watcher = self._find(topic) if is_uri(topic) else None
        chosen = watcher and (watcher.func, watcher.args, watcher.keywords)
        if topic in self.running and self.running[topic].chosen == chosen:
            return
        self.stop(topic)
        if watcher and chosen:
            others = self._by_key.setdefault(key_of(topic), [])
            if (watch := next((each for each in others if each.chosen == chosen), None)) is None:
                others.append(watch := _Watch(chosen, set()))
                watch.task = self._spawn(self._watch(topic, watcher, publish, watch))
            watch.uris.add(topic)
            self.running[topic] = watch

    def stop(self, topic: str) -> None:
        if (watch := self.running.pop(topic, None)) is None:
            return
        watch.uris.remove(topic)
        if not watch.uris:
            watch.task.cancel()
            self._by_key[key := key_of(topic)].remove(watch)
            if not self._by_key[key]:
                del self._by_key[key]

    async def _watch(
        self, uri: str, watcher: Watcher, publish: Callable[[str], None], watch: _Watch
    ) -> None:
        def announce() -> None:
            for each in watch.uris:
                publish(each)

        # One generator for a URI at a time: the last may still be releasing what it held.
        while earlier := self._alive.get(uri):
            await asyncio.wait([earlier])
        self._alive[uri] = watch.task
        try:
            await self._keep_running(uri, watcher, announce, watch)
        finally:
            del self._alive[uri]

    async def _keep_running(
        self, uri: str, watcher: Watcher, announce: Callable[[], None], watch: _Watch
    ) -> None:
        delay, task = _FIRST_DELAY, watch.task
        while True:
            started = time.monotonic()
            try:
                async with contextlib.aclosing(watcher()) as changes:
                    async for _ in changes:
                        # The generator may have swallowed its cancellation.
                        if not watch.uris:
                            break
                        announce()
                        # A generator that never waits must not hold the loop.
                        await asyncio.sleep(0)
                return
            except (Exception, asyncio.CancelledError) as error:
                # Awaiting something that was cancelled is a failure. Being cancelled is not.
                if isinstance(error, asyncio.CancelledError) and task.cancelling():
                    raise
                logger.exception("The watcher of %s failed", uri)
                if not watch.uris:
                    return
                # Before Python 3.13, a failed task group can leave its task marked as cancelled.
                task.uncancel()
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)
            # The resource may have changed while nothing watched it.
            announce()
