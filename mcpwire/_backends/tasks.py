"""Where tasks are kept. A store files records and swaps them; it knows none of their rules."""

# A task's dicts are replaced, never changed.
# ruff: noqa: RUF012

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.codes import over_limit
from mcpwire._protocol.framing import Object
from mcpwire._session.settings import Limits
from mcpwire.errors import MCPError

# A task that will be queued is first "held" by the process that made it. So if that process never
# learns that the task was stored, and tells its client so, no other will run it.
Place: TypeAlias = Literal["held", "queued", "running", "ended"]
# What a task costs in memory, beside its call or its response.
RECORD_BYTES = 2048


class Task(NamedTuple):
    """A later release may add fields, which this one keeps, but never change one."""

    id: str
    tool: str
    # Who may see it, and with which scopes.
    owner: str
    scopes: list[str]
    # Whose limits it counts towards.
    share: str
    retries: int
    created: float
    updated: float
    version: int = 1
    # Grows with each change. A change is stored only on top of the revision that it was made from.
    revision: int = 1
    status: Literal["working", "completed", "failed", "cancelled"] = "working"
    # Names the one run that may change it, if any. `runs` counts those that began.
    run: str | None = None
    runs: int = 0
    message: str | None = None
    progress: Object = {}
    # By key: the open questions, the fingerprint of each that was ever put, and the answers.
    questions: Object = {}
    asked: dict[str, str] = {}
    answers: Object = {}
    # The fields of a later release.
    unknown: Object = {}
    # The call's JSON-RPC response, which is stored beside the rest.
    response: bytes = b""

    def encoded(self) -> str:
        fields = self._asdict()
        del fields["response"]
        return framing.encode(fields.pop("unknown") | fields).decode()

    @classmethod
    def decoded(cls, state: bytes, response: bytes | None = None) -> "Task":
        fields = framing.decode(state, max_depth=1024)
        unknown = {name: fields.pop(name) for name in fields.keys() - cls._fields}
        return cls(**fields, unknown=unknown, response=response or b"")

    @property
    def place(self) -> Place:
        if self.status != "working":
            return "ended"
        return "queued" if self.run is None else "running"


class TaskStore(ABC):
    """Each caller has a lane for each tool. A lane is first in, first out, and lanes take turns."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # The tasks that run in this process, by run.
        self._leased: dict[str, Task] = {}

    @abstractmethod
    async def add(self, task: Task, call: bytes, may_start: bool) -> bool:
        """Returns whether it starts now, which it cannot ahead of its lane. If not, it is held."""

    @abstractmethod
    async def load(self, task_id: str, *, whole: bool = False) -> Task | None:
        """Only a `whole` one is sure to have its response."""

    @abstractmethod
    async def call_of(self, task: Task) -> bytes | None:
        """None once it has ended."""

    @abstractmethod
    async def swap(self, task: Task, *, by_its_run: bool = False) -> bool:
        """Stores it in place of the revision before. False if that is no longer the last."""

    async def follow(self, task_id: str) -> None:  # noqa: B027
        """Until this is called, a change by its own run need not be announced."""

    @abstractmethod
    async def take(
        self, tools: Collection[str], count: int, running: Mapping[str, int]
    ) -> list[tuple[Task, bytes]]:
        """Takes tasks and their calls out of their lanes. Unless swapped, they are soon overdue.

        `running` counts this process's tasks by share.
        """

    @abstractmethod
    async def overdue(self) -> list[Task]:
        """Some of the unfinished tasks whose time in their place is up."""

    @property
    @abstractmethod
    def queued(self) -> int:
        """How many wait for a worker, as far as is known without asking."""

    async def count_queued(self) -> None:  # noqa: B027
        """Brings `queued` up to date. It raises if the store cannot be reached."""

    @contextlib.contextmanager
    def leasing(self, task: Task, run: str) -> Iterator[None]:
        """Keeps a task from being overdue for as long as it has this run."""
        self._leased[run] = task
        try:
            yield
        finally:
            del self._leased[run]

    def _has_expired(self, task: Task) -> bool:
        return task.place == "ended" and time.time() > task.updated + self._limits.task_ttl

    def _seconds_left(self, task: Task) -> float:
        if task.place == "running":
            return self._limits.task_lease
        waited = time.time() - task.updated if task.place == "queued" else 0
        return max(0, self._limits.task_ttl - waited)

    def _share_is_full(self) -> MCPError:
        most = self._limits.max_tasks_per_caller
        return over_limit("You have too many unfinished tasks", "max_tasks_per_caller", most)

    def _memory_is_full(self) -> MCPError:
        most = self._limits.max_task_memory_bytes
        return over_limit(
            "The unfinished tasks take too much memory", "max_task_memory_bytes", most
        )

    def _queue_is_full(self) -> MCPError:
        most = self._limits.max_queued_tasks
        return over_limit("Too many tasks are waiting to run", "max_queued_tasks", most)


class MemoryTasks(TaskStore):
    """A server's event loops share one, so it has a lock."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._lock = threading.Lock()
        self._tasks: dict[str, Task] = {}
        # Of unfinished tasks.
        self._calls: dict[str, bytes] = {}
        self._deadlines: dict[str, float] = {}
        self._unfinished: Counter[str] = Counter()
        self._unfinished_bytes = 0
        self._queued: set[str] = set()
        self._lanes: dict[tuple[str, str], dict[str, None]] = {}
        # By share: the ended tasks from the oldest on, and their size.
        self._ended: dict[str, OrderedDict[str, Task]] = {}
        self._ended_bytes: Counter[str] = Counter()
        self._bytes = 0

    @property
    def queued(self) -> int:
        return len(self._queued)

    async def add(self, task: Task, call: bytes, may_start: bool) -> bool:
        limits, size = self._limits, len(call) + RECORD_BYTES
        with self._lock:
            starts = may_start and (task.share, task.tool) not in self._lanes
            if self._unfinished[task.share] >= limits.max_tasks_per_caller:
                raise self._share_is_full()
            if not starts and len(self._queued) >= limits.max_queued_tasks:
                raise self._queue_is_full()
            # The other half is for results, which one caller's calls must not crowd out.
            if self._unfinished_bytes + size > limits.max_task_memory_bytes // 2:
                raise self._memory_is_full()
            self._calls[task.id] = call
            self._unfinished[task.share] += 1
            self._unfinished_bytes += size
            self._bytes += size
            self._file(task, "running" if starts else "held")
        return starts

    async def load(self, task_id: str, *, whole: bool = False) -> Task | None:
        task = self._tasks.get(task_id)
        return None if task is None or self._has_expired(task) else task

    async def call_of(self, task: Task) -> bytes | None:
        return self._calls.get(task.id)

    async def swap(self, task: Task, *, by_its_run: bool = False) -> bool:
        with self._lock:
            old = self._tasks.get(task.id)
            if is_next := old is not None and old.revision == task.revision - 1:
                self._file(task, task.place)
        return is_next

    def _file(self, task: Task, place: Place) -> None:
        self._tasks[task.id] = task
        self._deadlines[task.id] = time.monotonic() + self._seconds_left(task)
        (self._queued.add if place in ("held", "queued") else self._queued.discard)(task.id)
        lane = self._lanes.setdefault((task.share, task.tool), {})
        if place == "queued":
            lane[task.id] = None
        else:
            lane.pop(task.id, None)
        if not lane:
            del self._lanes[task.share, task.tool]
        if place == "ended":
            self._keep_result(task)
        # Whoever holds the most loses their oldest result.
        while self._bytes > self._limits.max_task_memory_bytes and self._ended:
            self._drop_oldest(self._ended_bytes.most_common(1)[0][0])

    def _keep_result(self, task: Task) -> None:
        del self._deadlines[task.id]
        freed = len(self._calls.pop(task.id)) + RECORD_BYTES
        size = len(task.response) + RECORD_BYTES
        self._unfinished_bytes -= freed
        self._bytes += size - freed
        self._unfinished[task.share] -= 1
        if not self._unfinished[task.share]:
            del self._unfinished[task.share]
        self._ended.setdefault(task.share, OrderedDict())[task.id] = task
        self._ended_bytes[task.share] += size

    def _drop_oldest(self, share: str) -> None:
        _, task = self._ended[share].popitem(last=False)
        del self._tasks[task.id]
        size = len(task.response) + RECORD_BYTES
        self._bytes -= size
        self._ended_bytes[share] -= size
        if not self._ended[share]:
            del self._ended[share], self._ended_bytes[share]

    async def take(
        self, tools: Collection[str], count: int, running: Mapping[str, int]
    ) -> list[tuple[Task, bytes]]:
        """It takes those of a tool that was removed too, as no other process could."""
        found, busy, limits = [], Counter(running), self._limits
        with self._lock:
            for _ in range(count):
                most = limits.max_running_tasks_per_caller
                eligible = (key for key in self._lanes if busy[key[0]] < most)
                if (key := next(eligible, None)) is None:
                    break
                lane = self._lanes.pop(key)
                del lane[task_id := next(iter(lane))]
                if lane:
                    self._lanes[key] = lane
                busy[key[0]] += 1
                self._deadlines[task_id] = time.monotonic() + limits.task_lease
                found.append((self._tasks[task_id], self._calls[task_id]))
        return found

    async def overdue(self) -> list[Task]:
        with self._lock:
            for share, ended in list(self._ended.items()):
                while ended and self._has_expired(next(iter(ended.values()))):
                    self._drop_oldest(share)
            now = time.monotonic()
            late = (self._tasks[each] for each, due in self._deadlines.items() if due <= now)
            return [task for task in late if task.run not in self._leased]
