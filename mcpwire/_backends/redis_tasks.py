"""Tasks in Redis: a hash for each, lanes as sorted sets, and one sorted set of deadlines."""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from mcpwire._backends.bus import Op
from mcpwire._backends.redis import TIMEOUT, Database, bus_message
from mcpwire._backends.tasks import Task, TaskStore
from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import unavailable
from mcpwire._session.settings import Limits
from mcpwire.errors import MCPError

# One round trip carries about this much, and is given a second for each such amount.
_BATCH_BYTES = 1024 * 1024
_BATCH_LENGTH = 256
# A call or a response of up to this size comes with the first read of its task.
_SMALL_BYTES = 16 * 1024
# Not a process's own name, so that one which lost the reply to its change still hears of it.
_SENDER = "tasks"

# KEYS[1] starts every key, and has their hash tag. A lane is "SHARE TOOL", and an entry "ID LANE".
_PRELUDE = """
local base = KEYS[1]
local lanes, queued, deadlines = base .. 'lanes', base .. 'queued', base .. 'deadlines'
local clock = redis.call('time')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function last_turn()
    return (redis.call('zrange', lanes, -1, -1, 'WITHSCORES')[2] or 0) + 1
end
local function file(entry, place, ms, created)
    local id, lane, share = entry:match('(%S+) ((%S+) .+)')
    local line, callers = base .. 'lane:' .. lane, base .. 'caller:' .. share
    if place == 'queued' then
        redis.call('zadd', line, created, id)
        redis.call('zadd', lanes, 'NX', last_turn(), lane)
    elseif redis.call('zrem', line, id) == 1 and redis.call('exists', line) == 0 then
        redis.call('zrem', lanes, lane)
    end
    redis.call((place == 'queued' or place == 'held') and 'sadd' or 'srem', queued, id)
    if place == 'ended' then
        redis.call('zrem', deadlines, entry)
        redis.call('srem', callers, id)
        redis.call('pexpire', base .. 'task:' .. id, ms)
    else
        redis.call('zadd', deadlines, now + ms, entry)
        redis.call('sadd', callers, id)
    end
end
"""
_ADD = f"""{_PRELUDE}
local entry, state, call, run, lease, may_start, most_unfinished, most_queued = unpack(ARGV)
local id, lane, share = entry:match('(%S+) ((%S+) .+)')
local key = base .. 'task:' .. id
if redis.call('exists', key) == 1 then
    return redis.call('sismember', queued, id) == 1 and 'held' or 'running'
end
local starts = may_start == '1' and not redis.call('zscore', lanes, lane)
if redis.call('scard', base .. 'caller:' .. share) >= tonumber(most_unfinished) then
    return 'share'
end
if not starts and redis.call('scard', queued) >= tonumber(most_queued) then return 'queue' end
redis.call('hset', key, 'state', state, 'call', call, 'revision', 1, 'run', run)
local place = starts and 'running' or 'held'
file(entry, place, lease)
return place
"""
# A full Redis refuses a script only at its first write, so deleting first lets a task end there.
_SWAP = f"""{_PRELUDE}
local entry, state, revision, run, place, ms, created, response, channel, message = unpack(ARGV)
local key = base .. 'task:' .. entry:match('%S+')
if tonumber(redis.call('hget', key, 'revision')) ~= revision - 1 then return 0 end
if place == 'ended' then redis.call('hdel', key, 'call') end
redis.call('hset', key, 'state', state, 'revision', revision, 'run', run, 'response', response)
file(entry, place, ms, created)
redis.call('publish', channel, message)
return 1
"""
# The size of a field, the state, and the field itself unless it is too large.
_READ = """
local function read(key, field, most)
    local size = redis.call('hstrlen', key, field)
    return {size, redis.call('hget', key, 'state'), size <= most and redis.call('hget', key, field)}
end
"""
_LOAD = f"{_READ} return read(KEYS[1], ARGV[1], tonumber(ARGV[2]))"
_TAKE = f"""{_PRELUDE}{_READ}
local tools, running = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
local count, most, hold = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local found, passed = {{}}, 0
while #found < count do
    local lane = redis.call('zrange', lanes, passed, passed)[1]
    if not lane then break end
    local share, tool = lane:match('(%S+) (.+)')
    if tools[tool] and (running[share] or 0) < most then
        local line = base .. 'lane:' .. lane
        local id = redis.call('zpopmin', line)[1]
        redis.call('zrem', lanes, lane)
        if redis.call('exists', line) == 1 then redis.call('zadd', lanes, last_turn(), lane) end
        if id then
            redis.call('zadd', deadlines, now + hold, id .. ' ' .. lane)
            local task = read(base .. 'task:' .. id, 'call', {_SMALL_BYTES})
            if task[2] then
                table.insert(found, task)
                running[share] = (running[share] or 0) + 1
            end
        end
    else
        passed = passed + 1
    end
end
return found
"""
# Each is put off for a while, so that only one process sees to it.
_OVERDUE = f"""{_PRELUDE}
local found = {{}}
for _, entry in ipairs(redis.call('zrangebyscore', deadlines, 0, now, 'LIMIT', 0, 256)) do
    local state = redis.call('hget', base .. 'task:' .. entry:match('%S+'), 'state')
    if state then
        redis.call('zadd', deadlines, now + ARGV[1], entry)
        table.insert(found, state)
    else
        file(entry, 'ended', 0)
    end
end
return found
"""
# Removing comes first for the same reason as in a swap.
_RENEW = f"""{_PRELUDE}
for i = 2, #ARGV, 2 do
    if redis.call('hget', base .. 'task:' .. ARGV[i]:match('%S+'), 'run') == ARGV[i + 1] then
        redis.call('zrem', deadlines, ARGV[i])
        redis.call('zadd', deadlines, now + ARGV[1], ARGV[i])
    end
end
"""


def _entry(task: Task) -> str:
    return f"{task.id} {task.share} {task.tool}"


def _ms(seconds: float) -> int:
    return max(1, int(seconds * 1000))


class RedisTasks(TaskStore):
    def __init__(self, database: Database, url: str, limits: Limits) -> None:
        super().__init__(limits)
        self._url = url
        self._base = database.names.tagged("tasks")
        self._channel = database.names.everyone
        self._run = _Scripts(database).run
        self._hold_ms = _ms(limits.task_lease / 4)
        self._renewer: threading.Thread | None = None
        self._closed = threading.Event()

    async def add(self, task: Task, call: bytes, may_start: bool) -> bool:
        limits, state = self._limits, task.model_dump_json()
        arguments = (_entry(task), state, call, task.run, _ms(limits.task_lease), int(may_start))
        bounds = (limits.max_tasks_per_caller, limits.max_queued_tasks)
        size = len(call) + len(state)
        place: bytes = await self._run(_ADD, self._base, *arguments, *bounds, size=size)
        if place in (b"share", b"queue"):
            raise self._share_is_full() if place == b"share" else self._queue_is_full()
        return place == b"running"

    async def load(self, task_id: str, *, whole: bool = False) -> Task | None:
        size, state, response = await self._read(task_id, "response", _SMALL_BYTES if whole else 0)
        if whole and size > _SMALL_BYTES:
            _, state, response = await self._read(task_id, "response", size)
        if state is None:
            return None
        task = Task.model_validate_json(state)
        return task.model_copy(update={"response": response}) if response else task

    async def _read(self, task_id: str, field: str, most: int) -> Any:
        return await self._run(_LOAD, f"{self._base}task:{task_id}", field, most, size=most)

    async def swap(self, task: Task) -> bool:
        news = {"id": task.id, "revision": task.revision, "queued": task.place == "queued"}
        message, state = bus_message(Op.TASK, _SENDER, news), task.model_dump_json()
        record = (_entry(task), state, task.revision, task.run or "")
        filing = (task.place, _ms(self._seconds_left(task)), task.created)
        arguments = (*record, *filing, task.response, self._channel, message)
        size = len(task.response) + len(state)
        return bool(await self._run(_SWAP, self._base, *arguments, size=size))

    async def take(
        self, tools: Collection[str], count: int, running: Mapping[str, int]
    ) -> list[tuple[Task, bytes]]:
        able = framing.encode(dict.fromkeys(tools, 1)), framing.encode(dict(running))
        bounds = (count, self._limits.max_running_tasks_per_caller, self._hold_ms)
        found = await self._run(_TAKE, self._base, *able, *bounds)
        taken = [(Task.model_validate_json(state), size, call) for size, state, call in found]
        return [
            (task, call or (await self._read(task.id, "call", size))[2])
            for task, size, call in taken
        ]

    async def overdue(self) -> list[Task]:
        found = await self._run(_OVERDUE, self._base, self._hold_ms)
        return [Task.model_validate_json(state) for state in found]

    @contextlib.contextmanager
    def leasing(self, task: Task, run: str) -> Iterator[None]:
        if self._renewer is None:
            self._renewer = threading.Thread(target=self._renew, name="mcpwire-tasks", daemon=True)
            self._renewer.start()
        with super().leasing(task, run):
            yield

    def _renew(self) -> None:
        """In a thread, so that a function which blocks the event loop keeps its task."""
        lease, retry = self._limits.task_lease, Retry(NoBackoff(), 0)
        timeouts = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
        with redis.Redis.from_url(self._url, retry=retry, **timeouts) as client:
            while not self._closed.wait(lease / 10):
                leased = self._leased.copy()
                if runs := [each for run, task in leased.items() for each in (_entry(task), run)]:
                    # The bus has logged that Redis is down.
                    with contextlib.suppress(redis.RedisError, OSError):
                        client.eval(_RENEW, 1, self._base, _ms(lease), *runs)

    def close(self) -> None:
        self._closed.set()


_Waiting = tuple[tuple[Any, ...], int, "asyncio.Future[Any]"]


class _Scripts:
    """Scripts that come while one round trip is under way share the next, in order."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[_Waiting] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._refusal = ""

    async def run(self, script: str, key: str, *arguments: Any, size: int = 0) -> Any:
        """`size` is about how many bytes it moves."""
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Any] = loop.create_future()
        self._waiting.append((("EVAL", script, 1, key, *arguments), size, reply))
        if self._sender is None or self._sender.done():
            self._sender = loop.create_task(self._send_all(), context=contextvars.Context())
        return await reply

    async def _send_all(self) -> None:
        waiting = self._waiting
        while waiting:
            batch, size = list[_Waiting](), 0
            while waiting and size < _BATCH_BYTES and len(batch) < _BATCH_LENGTH:
                batch.append(waiting.popleft())
                size += batch[-1][1]
            seconds, began = TIMEOUT + size // _BATCH_BYTES, time.monotonic()
            try:
                await self._send(batch, seconds)
            except MCPError as error:
                waiting.extendleft(each for each in reversed(batch) if not each[2].done())
                # If it was this loop that stood still, Redis is not to blame. Each script can be
                # sent twice.
                while waiting and time.monotonic() < began + seconds + 0.25:
                    if not (reply := waiting.popleft()[2]).done():
                        reply.set_exception(unavailable(error.message))

    async def _send(self, batch: list[_Waiting], seconds: float) -> None:
        async with (
            self._database.reach("tasks", seconds),
            self._database.dedicated.client() as held,
        ):
            connection = held.connection
            await connection.send_packed_command(connection.pack_commands(e[0] for e in batch))
            for *_, reply in batch:
                try:
                    result = await connection.read_response()
                except redis.ResponseError as error:
                    if self._refusal != type(error).__name__:
                        logger.error("Redis refused to store a task: %s", error)
                    self._refusal = type(error).__name__
                    result = unavailable("Redis, which holds the tasks, refused the change")
                if reply.done():
                    continue
                (reply.set_exception if isinstance(result, MCPError) else reply.set_result)(result)
