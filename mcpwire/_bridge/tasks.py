"""Passes the Tasks extension through, and keeps each caller's tasks to that caller."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from functools import partial

from mcpwire._bridge.upstream import Relay, first_of, is_only_caller, retagged
from mcpwire._protocol import codes, tasks
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import ACKNOWLEDGED
from mcpwire._server.handlers import TellOfTasks
from mcpwire._server.request import Request
from mcpwire.errors import ConnectionClosedError, MCPError

# Unread bytes at which a listen request is ended. Its client then polls, or listens again.
_WINDOW = 1024 * 1024


def _signed(task_id: str, request: Request, secret: str) -> str:
    owned = f"task 1 {request.caller.identity} {task_id}".encode()
    return f"{task_id}.{hmac.digest(secret.encode(), owned, 'sha256')[:16].hex()}"


def shares_upstream(request: Request) -> bool:
    """Upstream, all callers are one principal. Only its id guards an anonymous one's task."""
    return request.caller.signed_in and not is_only_caller(request)


def with_clients_id(task: Object, request: Request) -> Object:
    if not shares_upstream(request) or type(task.get("taskId")) is not str:
        return task
    return task | {"taskId": _signed(task["taskId"], request, request.runtime.secrets[0])}


def servers_id(given: str, request: Request) -> str | None:
    """None for an id that this caller was not given."""
    if not shares_upstream(request):
        return given
    task_id = given.rpartition(".")[0]
    valid = (_signed(task_id, request, secret).encode() for secret in request.runtime.secrets)
    return task_id if any(hmac.compare_digest(given.encode(), each) for each in valid) else None


def without_old_tasks(page: Object, *, can_call: bool) -> Object:
    """A `tools/list` result. The bridge lacks the experimental tasks of revision 2025-11-25."""
    if type(tools := page.get("tools")) is not list:
        return page
    kept = []
    for tool in tools:
        execution = tool.pop("execution", None) if type(tool) is dict else None
        if can_call or type(execution) is not dict or execution.get("taskSupport") != "required":
            kept.append(tool)
    return page | {"tools": kept}


class _Listener(Relay):
    def __init__(self, request: Request, ids: dict[str, str]) -> None:
        """`ids` has the client's id for each of the server's."""
        super().__init__(request)
        self.agreed: asyncio.Future[list[str]] = request.runtime.loop.create_future()
        self.overrun: asyncio.Future[None] = request.runtime.loop.create_future()
        self._ids = ids
        # What comes before the client has had its own acknowledgement.
        self._early: dict[str, Object] | None = {}

    def notified(self, method: str, params: Object) -> None:
        if method == ACKNOWLEDGED and not self.agreed.done():
            agreed = (params.get("notifications") or {}).get("taskIds") or ()
            self.agreed.set_result([self._ids[each] for each in agreed if each in self._ids])
        elif method == tasks.NOTICE and (own := self._ids.get(str(params.get("taskId")))):
            notice = retagged(params, self.request) | {"taskId": own}
            if self._early is None:
                self._send(notice)
            else:
                self._early[own] = notice

    def _send(self, notice: Object) -> None:
        if not self.overrun.done():
            self.request.channel.send(tasks.NOTICE, notice)
            if self.request.channel.outbox.size > _WINDOW:
                self.overrun.set_result(None)

    async def tell(self, call: "asyncio.Future[object]", ending: "asyncio.Future[None]") -> None:
        early, self._early = self._early or {}, None
        for notice in early.values():
            self._send(notice)
        await first_of(call, self.overrun, ending)


async def follow_tasks(
    send: Callable[[Relay, Object], Awaitable[object]], request: Request, given: list[str]
) -> tuple[list[str], TellOfTasks]:
    ids = {task_id: each for each in given if (task_id := servers_id(each, request))}
    listener = _Listener(request, ids)
    call = asyncio.ensure_future(send(listener, {"notifications": {"taskIds": [*ids]}}))
    call.add_done_callback(lambda _: call.cancelled() or call.exception())
    request.channel.call.task.add_done_callback(lambda _: call.cancel())
    await first_of(call, listener.agreed)
    if listener.agreed.done() and listener.agreed.result():
        return listener.agreed.result(), partial(listener.tell, call)
    error = call.exception() if call.done() else None
    is_passing = isinstance(error, MCPError) and error.code in codes.TRANSIENT
    if is_passing or isinstance(error, ConnectionClosedError):
        raise codes.unavailable("The server behind the bridge cannot be reached")
    # The server does not push, and the rest of the request stands.
    call.cancel()
    return [], asyncio.shield
