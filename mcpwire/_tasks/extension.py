"""The Tasks extension of one server: how a call becomes a task, and the methods that name one."""

import asyncio
import contextlib
import re
import secrets
import time
import weakref
from collections.abc import Awaitable
from functools import cached_property, lru_cache, partial

from mcpwire._backends.tasks import MemoryTasks, Task
from mcpwire._protocol import framing, tasks
from mcpwire._protocol.codes import INTERNAL_ERROR, bad_params
from mcpwire._protocol.framing import EncodeError, Object
from mcpwire._protocol.methods import TASK_METHODS
from mcpwire._runtime.runtime import Runtime, Runtimes
from mcpwire._runtime.source import InsufficientScope
from mcpwire._server.asking import RoundChannel
from mcpwire._server.definition import Definition
from mcpwire._server.handlers import TellOfTasks
from mcpwire._server.request import Handler, Request
from mcpwire._server.sealing import fingerprint
from mcpwire._server.tools import Tool, Tools
from mcpwire._tasks import states
from mcpwire._tasks.board import Board
from mcpwire._tasks.calls import store_call
from mcpwire._tasks.following import Following
from mcpwire._tasks.guards import Guards, Passed
from mcpwire._tasks.requests import takes_tasks, task_id_in
from mcpwire._tasks.run import Run, TaskChannel, new_run
from mcpwire._tasks.worker import Worker
from mcpwire.errors import MCPError

# Hexadecimal, so that none looks like an option on a command line.
_ID = re.compile(r"[0-9a-f]{32}")
_share_of = lru_cache(maxsize=1024)(fingerprint)


class _Accepted(Passed):
    def __init__(self, tool: Tool, request: Request) -> None:
        super().__init__()
        self.tool = tool
        self.request = request
        self.arguments = dict(request.arguments())


class Tasks:
    def __init__(self, definition: Definition, runtimes: Runtimes, tools: Tools) -> None:
        self._definition = definition
        self._runtimes = runtimes
        self._settings = definition.settings
        self._tools = tools
        self._guards = weakref.WeakKeyDictionary[Tool, Guards]()

    def offer(self) -> None:
        handlers, runtimes = self._definition.handlers, self._runtimes
        own = (self._get, self._update, self._cancel)
        handlers.extend(dict(zip(TASK_METHODS, own, strict=True)))
        handlers.methods["tools/call"] = self._call
        handlers.declare(tasks.CAPABILITY)
        handlers.around, handlers.follow_tasks = self._around, self._follow
        self._tools.defer = self._defer
        runtimes.has_tasks = True
        runtimes.on_start.append(self._start)
        runtimes.renew_dispatch()
        runtimes.on_each(self._start)

    @cached_property
    def _memory(self) -> MemoryTasks:
        return MemoryTasks(self._settings.limits)

    def _start(self, runtime: Runtime) -> None:
        if Worker not in runtime.extensions and runtime.ready:
            board = runtime.extensions[Board] = Board(runtime, self._runtimes, self._memory)
            runtime.extensions[Worker] = Worker(board, self._runnable)

    def _worker(self, request: Request) -> Worker:
        self._start(request.runtime)
        worker: Worker = request.runtime.extensions[Worker]
        return worker

    def _guards_of(self, tool: Tool) -> Guards:
        if tool not in self._guards:
            self._guards[tool] = Guards(tool)
        return self._guards[tool]

    def _runnable(self) -> list[str]:
        """A worker leaves a tool that it lacks to those of another release, or with other flags."""
        tools = [*self._tools.entries.values()]
        return [each.key for each in tools if each.task and not self._settings.hides_tool(each.key)]

    async def _around(self, handle: Handler, request: Request) -> Object:
        if request.method != "tools/call":
            return await handle(request)
        if isinstance(run := request.channel.session, Run):
            request.channel = TaskChannel(run, request.channel.call)
            if tool := self._tools.entries.get(run.task.tool):
                # They have shown it to this caller, and may have read a credential to do so.
                request.memory = {id(rule.function): True for rule in tool.placement.rules}
            return await handle(request)
        if not takes_tasks(request):
            return await handle(request)
        request.remembered()[_Accepted] = True
        # The run goes through the middleware again, so it starts from what the client sent.
        params, sent = request.params, None
        if self._definition.middleware:
            with contextlib.suppress(EncodeError):
                sent = framing.encode(params)
        try:
            return await handle(request)
        except (_Accepted, BaseExceptionGroup) as error:
            if (accepted := _accepted_in(error)) is None:
                raise
        params = params if sent is None else framing.decode(sent, max_depth=1024)
        return await self._create(request, params, accepted)

    def _call(self, request: Request) -> Awaitable[Object]:
        run = request.channel.session
        if isinstance(run, Run) and request.params.get("name") == run.task.tool:
            arguments = run.stored.as_checked(request.arguments())
            request.params = request.params | {"arguments": arguments}
        return self._tools.call(request)

    async def _defer(self, tool: Tool, bound: Object, request: Request) -> Tool:
        if isinstance(run := request.channel.session, Run):
            done = run.stored.passed if tool.key == run.task.tool else ()
            return self._guards_of(tool).for_the_run(tool, done) if done else tool
        is_wanted = request.memory is not None and _Accepted in request.memory
        if not is_wanted or self._lacks_redis:
            if tool.task != "required":
                return tool
            if is_wanted:
                problem = "can only be a task, and this server's processes share no Redis"
                raise MCPError(INTERNAL_ERROR, f"The tool {tool.key} {problem}")
            raise tasks.not_declared(f"The tool {tool.key}")
        variables = tool.signature.defaults | bound
        if tool.injector is not None:
            tool.injector.check_variables(request, variables)
        raise await self._guards_of(tool).check(request, variables, _Accepted(tool, request))

    @property
    def _lacks_redis(self) -> bool:
        """Whether a task would be asked about, or have to run, in a process that knows none."""
        settings = self._settings
        return not settings.redis and (settings.stateless_http or not settings.run_tasks)

    async def _create(self, request: Request, params: Object, accepted: _Accepted) -> Object:
        tool, channel, now = accepted.tool, accepted.request.channel, time.time()
        asked = channel.round if isinstance(channel, RoundChannel) else None
        task = Task(
            id=secrets.token_hex(16),
            tool=tool.key,
            owner=request.caller.identity,
            scopes=sorted(tool.placement.scopes),
            share=_share_of(request.counted_as),
            # Memory ends with the only worker.
            retries=tool.retries if request.runtime.database else 0,
            created=now,
            updated=now,
            run=new_run(),
            runs=1,
            **(asked.so_far() if asked else {}),
        )
        call = store_call(request, params | {"name": tool.key}, accepted.arguments, accepted.done)
        await self._worker(request).submit(task, call)
        return {"resultType": "task", **states.as_sent(task, self._settings.limits.task_ttl)}

    async def _own(self, request: Request, task_id: str, *, whole: bool = False) -> Task | None:
        board = self._worker(request).board
        task = await board.store.load(task_id, whole=whole) if _ID.fullmatch(task_id) else None
        if task is None or task.owner != request.caller.identity:
            return None
        return await board.change(task, states.revoked) if board.is_revoked(task) else task

    async def _admit(self, request: Request, task: Task) -> None:
        tool, servers = self._tools.entries.get(task.tool), self._definition.handlers.placement
        await (servers if tool is None else self._guards_of(tool).of_requests).run_guards(request)

    async def _named(self, request: Request, *, whole: bool = False) -> Task:
        task_id = task_id_in(request)
        if (task := await self._own(request, task_id, whole=whole)) is None:
            raise tasks.not_found(task_id)
        if not request.has_scopes(task.scopes):
            raise InsufficientScope(task.scopes, request.runtime.settings)
        await self._admit(request, task)
        return task

    async def _get(self, request: Request) -> Object:
        task = await self._named(request, whole=True)
        self._worker(request).await_turn(task)
        return states.as_sent(task, self._settings.limits.task_ttl)

    async def _update(self, request: Request) -> Object:
        task, responses = await self._named(request), request.params.get("inputResponses")
        if type(responses) is not dict:
            raise bad_params('"inputResponses" must be an object')
        for key in task.questions.keys() & responses:
            if type(responses[key]) is not dict:
                raise bad_params(f"The input response {key!r} must be an object")
        await self._worker(request).board.change(task, partial(states.answered, responses))
        return {}

    async def _cancel(self, request: Request) -> Object:
        task = await self._named(request)
        await self._worker(request).board.change(task, states.cancelled)
        return {}

    async def _follow(self, request: Request, task_ids: list[str]) -> tuple[list[str], TellOfTasks]:
        found = await asyncio.gather(*(self._own(request, each) for each in task_ids))
        own = [task for task in found if task is not None and request.has_scopes(task.scopes)]
        for task in own:
            await self._admit(request, task)
        agreed = [task.id for task in own]
        return agreed, Following(self._worker(request).board, request, agreed).tell


def _accepted_in(error: BaseException) -> _Accepted | None:
    """Middleware may have run the handler in a task group."""
    while isinstance(error, BaseExceptionGroup) and error.split(_Accepted)[1] is None:
        error = error.exceptions[0]
    return error if isinstance(error, _Accepted) else None
