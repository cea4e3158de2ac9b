"""Questions to the client: a live request in a session, or else an `input_required` round."""

import asyncio
import secrets
from collections import Counter
from typing import Any

from mcpwire._protocol.adapt import ELICIT, adapt_question
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import SUBJECTS
from mcpwire._server.context import IN_WORKER, Context
from mcpwire._server.sealing import fingerprint, seal, unseal
from mcpwire.errors import ConnectionClosedError, MCPError, ToolError

# Questions asked this close together, as by `asyncio.gather`, share a round.
_GATHER_SECONDS = 0.002


class Unwound(BaseException):
    """Ends a worker thread's wait. There a cancellation is an ordinary, catchable Exception."""


async def ask(ctx: Context[Any], method: str, params: Object, key: str | None) -> Object:
    params = adapt_question(method, params, ctx._revision, ctx.client_capabilities)
    asker = asyncio.current_task() or ctx._call.task

    def withdraw(_: object) -> None:
        asker.cancel()

    # A question from a thread or a stray task must not outlive its request.
    ctx._call.task.add_done_callback(withdraw)
    try:
        if ctx._revision.stateless:
            return await _ask_in_round(ctx, method, params, key)
        return await _ask_live(ctx, method, params)
    except asyncio.CancelledError:
        if IN_WORKER.get() and (ctx._call.done or (ctx._round and ctx._round.unwound)):
            raise Unwound from None
        raise
    finally:
        ctx._call.task.remove_done_callback(withdraw)


async def _ask_in_round(ctx: Context[Any], method: str, params: Object, key: str | None) -> Object:
    if ctx.method not in SUBJECTS:
        raise RuntimeError(f"A stateless client cannot be asked anything during {ctx.method}")
    if ctx._round is None:
        ctx._round = Round(ctx)
    params = {name: value for name, value in params.items() if name != "elicitationId"}
    return await ctx._round.ask(method, params, key)


async def _ask_live(ctx: Context[Any], method: str, params: Object) -> Object:
    if not ctx._outbox.streams:
        raise ToolError("The client must accept text/event-stream to be asked a question")
    if ctx._session.input_ended:
        raise ToolError("The client has closed its side and cannot answer a question")
    if method == ELICIT and params.get("mode") == "url":
        params = {"elicitationId": secrets.token_urlsafe(16), **params}
    timeout = ctx._host.limits.ask_timeout
    try:
        async with asyncio.timeout(timeout):
            return await ctx._session.request(method, params, ctx._outbox)
    except TimeoutError:
        raise ToolError(f"No answer to {method} (the limit ask_timeout is {timeout:g})") from None
    except (MCPError, ConnectionClosedError) as error:
        raise ToolError(f"The client did not answer {method}: {error}") from error


class Round:
    """One run of a handler, with the answers that earlier runs were given.

    A question with no answer yet cancels the handler. Unlike an exception, a cancellation
    passes through `except Exception`, task groups and `gather(return_exceptions=True)`.
    """

    def __init__(self, ctx: Context[Any]) -> None:
        params, host = ctx.params, ctx._host
        self.unwound = False
        self._ctx = ctx
        self._binding = fingerprint(
            host.name,
            ctx._caller,
            ctx.method,
            params.get(SUBJECTS[ctx.method]),
            params.get("arguments") or {},
        )
        sealed = params.get("requestState")
        state = {} if sealed is None else unseal(sealed, self._binding, host.secrets)
        self.responses: Object = params.get("inputResponses") or {}
        if type(self.responses) is not dict:
            raise bad_params('"inputResponses" must be an object')
        # What the handler itself keeps from round to round.
        self.memo: Object = state.get("memo", {})
        # By key: the fingerprint of each question that was put, and the answers so far.
        self._asked: dict[str, str] = state.get("asked", {})
        self._answers: dict[str, Object] = state.get("answers", {})
        # Kept at once, since this run may unwind before it gets as far as their questions.
        for name, response in self.responses.items():
            if sealed is None or name in self._asked:
                self._answers.setdefault(name, response)
        self._seen: Counter[str] = Counter()
        self._open: Object = {}
        self._waiting: list[asyncio.Future[Object]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def ask(self, method: str, params: Object, key: str | None) -> Object:
        question = fingerprint(method, params)
        name = key or f"q-{question[:12]}"
        self._seen[name] += 1
        if self._seen[name] > 1:
            if key:
                raise ValueError(f"The key {key!r} is used for two questions")
            name += f"-{self._seen[name]}"
        # An answer counts only for the question that it was given to: a new price is asked anew.
        if self._asked.setdefault(name, question) != question:
            self._asked[name] = question
            self._answers.pop(name, None)
        elif name in self._answers:
            if type(self._answers[name]) is not dict:
                raise bad_params(f"The input response {name!r} must be an object")
            return self._answers[name]
        self._open[name] = {"method": method, "params": params}
        loop = asyncio.get_running_loop()
        if self._timer is None:
            self._timer = loop.call_later(_GATHER_SECONDS, self._unwind)
        self._waiting.append(loop.create_future())
        return await self._waiting[-1]

    def _unwind(self) -> None:
        self.unwound = True
        self._timer = None
        # Middleware may run the handler in a task of its own, and ask once that has ended.
        (self._ctx._call.task if self._ctx._task.done() else self._ctx._task).cancel()

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for future in self._waiting:
            future.cancel()

    def input_required(self, requests: Object | None = None) -> Object:
        answers = {name: each for name, each in self._answers.items() if name in self._asked}
        state = {"asked": self._asked, "answers": answers, "memo": self.memo}
        host = self._ctx._host
        result: Object = {
            "resultType": "input_required",
            "requestState": seal(state, self._binding, host.secrets, host.limits.ask_timeout),
        }
        if requests := requests or self._open:
            result["inputRequests"] = requests
        return result
