"""A rate limit for each caller, counted by the library `limits` in memory or in Redis."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import Any

from mcpwire._log import logger
from mcpwire._protocol.framing import Object
from mcpwire._runtime.runtime import Runtime
from mcpwire._server.context import Context, own_request_of
from mcpwire._server.definition import CallNext
from mcpwire._server.hooks import Hook
from mcpwire._server.judging import Check
from mcpwire._server.sealing import fingerprint
from mcpwire._session.settings import Settings, as_tuple
from mcpwire.errors import MCPError, RateLimitError

# After Redis has failed, calls do not wait for it again for this long.
_RETRY_SECONDS = 5


class RateLimit:
    """Middleware that allows each caller a `rate` such as "60/minute", or "5/second; 100/hour".

    `key(ctx)` says whose count a request is on, or None to let it pass uncounted.
    """

    def __init__(
        self,
        rate: str,
        *,
        methods: Collection[str] = ("tools/call", "resources/read", "prompts/get"),
        key: Callable[..., Any] | None = None,
    ) -> None:
        try:
            import limits
        except ImportError:
            raise ImportError("RateLimit needs mcpwire's extra 'ratelimit' (limits)") from None
        try:
            # The shortest first, so that what it refuses does not use up a longer one.
            self._rates = sorted(limits.parse_many(rate), key=lambda each: each.get_expiry())
        except ValueError:
            raise ValueError(f'A rate is written like "60/minute", not {rate!r}') from None
        self._methods = frozenset(as_tuple(methods))
        self._key = None if key is None else Hook(key, "ctx", thread=False)
        self._here = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
        self._redis_failed_at: float | None = None
        # Its place among each server's middleware, which is the same in every process.
        self._numbers: dict[Settings, int] = {}

    async def __call__(self, ctx: Context[Any], call_next: CallNext) -> Object:
        # A task was counted when it was asked for, and so was a subscription that is checked again.
        is_new = ctx.method in self._methods and ctx.task_id is None
        if is_new and not isinstance((request := own_request_of(ctx)).channel, Check):
            who = request.counted_as if self._key is None else await self._key(request)
            if who is not None:
                number = self._numbers.get(request.runtime.settings)
                await self._count(request.runtime, fingerprint(number, str(who)))
        return await call_next(ctx)

    async def _count(self, runtime: Runtime, who: str) -> None:
        for rate in self._rates:
            if (reset := await self._hit(runtime, rate, who)) is not None:
                raise RateLimitError(reset - time.time(), f"The rate limit is {rate}")

    async def _hit(self, runtime: Runtime, rate: Any, who: str) -> float | None:
        """When the caller may try again, or None if this request may pass."""
        failed_at = self._redis_failed_at
        if runtime.database and (
            failed_at is None or time.monotonic() > failed_at + _RETRY_SECONDS
        ):
            with contextlib.suppress(MCPError):
                async with runtime.database.reach():
                    shared = _in_redis(runtime)
                    passes = await shared.hit(rate, who)
                    stats = None if passes else await shared.get_window_stats(rate, who)
                self._redis_failed_at = None
                return stats and float(stats.reset_time)
            if self._redis_failed_at is None:
                logger.warning("Redis is unavailable, so each process counts its own rate limits")
            self._redis_failed_at = time.monotonic()
        if self._here.hit(rate, who):
            return None
        return self._here.get_window_stats(rate, who).reset_time


def number(layer: object, server: Settings, position: int) -> None:
    """Two limits of the same rate must not share a count in Redis."""
    if isinstance(layer, RateLimit):
        layer._numbers.setdefault(server, position)  # noqa: SLF001


def _in_redis(runtime: Runtime) -> Any:
    from limits.aio.storage import RedisStorage
    from limits.aio.strategies import FixedWindowRateLimiter

    if RateLimit not in runtime.extensions:
        assert runtime.database is not None
        storage = RedisStorage(
            "async+redis://",
            implementation="redispy",
            key_prefix=runtime.database.names.key("rate", "count"),
            connection_pool=runtime.database.client.connection_pool,
        )
        runtime.extensions[RateLimit] = FixedWindowRateLimiter(storage)
    return runtime.extensions[RateLimit]
