"""Questions to the client: a live request in a session, or else an `input_required` round."""

import asyncio
import contextlib
import re
import secrets
from collections import Counter
from contextvars import ContextVar
from typing import Any

from mcpwire._protocol.adapt import ELICIT, adapt_question
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import EncodeError, Object, present
from mcpwire._server.request import Channel, Handler, Request
from mcpwire._server.sealing import fingerprint, seal, unseal
from mcpwire.errors import ConnectionClosedError, MCPError, ToolError

# True in a plain function's worker thread, and in what that has the event loop run for it.
IN_WORKER = ContextVar("mcpwire.in_worker", default=False)
# Questions asked this close together, as by `asyncio.gather`, share a round.
_GATHER_SECONDS = 0.002
# Names of headers that differ between the requests of one caller.
_VARYING = rb"content-length|request-id|trace"


class Unwound(BaseException):
    """Ends a worker thread's wait. There a cancellation is an ordinary, catchable Exception."""


async def ask(request: Request, method: str, params: Object, key: str | None) -> Object:
    channel, call = request.channel, request.channel.call
    if call.done:
        raise RuntimeError("The request has ended, so its client cannot be asked")
    if channel.session.forgetful:
        raise ToolError("With stateless_http, only a client of revision 2026-07-28 can be asked")
    params = adapt_question(method, params, request.revision, request.client_capabilities)
    asker = asyncio.current_task() or call.task

    def withdraw(_: object) -> None:
        asker.cancel()

    # A question from a thread or a stray task must not outlive its request.
    call.task.add_done_callback(withdraw)
    try:
        return await channel.ask(request, method, params, key)
    except asyncio.CancelledError:
        if IN_WORKER.get() and (call.done or channel.unwound):
            raise Unwound from None
        raise
    finally:
        call.task.remove_done_callback(withdraw)


class LiveChannel(Channel):
    """In a session, the handler waits while the client answers."""

    async def ask(self, request: Request, method: str, params: Object, key: str | None) -> Object:
        if not self.outbox.streams:
            raise ToolError("The client must accept text/event-stream to be asked a question")
        if self.session.input_ended:
            raise ToolError("The client has closed its side and cannot answer a question")
        if method == ELICIT and params.get("mode") == "url":
            params = {"elicitationId": secrets.token_urlsafe(16), **params}
        limit = self.session.limits.ask_timeout
        try:
            async with asyncio.timeout(limit):
                return await self.session.request(method, params, self.outbox)
        except TimeoutError:
            raise unanswered(method, limit) from None
        except (MCPError, ConnectionClosedError) as error:
            raise ToolError(f"The client did not answer {method}: {error}") from error


class RoundChannel(Channel):
    """With no session, a question ends the request, and the client sends it again with the answer.

    A question with no answer yet cancels the handler. Unlike an exception, a cancellation
    passes through `except Exception`, task groups and `gather(return_exceptions=True)`.
    """

    round: "Round | None" = None
    # Where the handler runs, if middleware may have given it a task of its own.
    task: "asyncio.Task[Any] | None" = None
    _sent: str | None = None
    _timer: asyncio.TimerHandle | None = None
    _waiting: "tuple[asyncio.Future[Object], ...]" = ()
    # The task that was cancelled at a question, until `run` has caught that.
    _cancelled: "asyncio.Task[Any] | None" = None

    def expose(self, request: Request) -> None:
        # Arguments that are too deep to encode fail only a handler that does ask.
        if self._sent is None and request.row.asks:
            with contextlib.suppress(EncodeError):
                self._sent = _binding(request)

    def __copy__(self) -> Channel:
        """For another handler of the same call, which a question must stop by itself."""
        other = RoundChannel(self.session, self.call)
        other.round, other._sent = self.round, self._sent
        return other

    def open_round(self, request: Request) -> "Round":
        """Refuses request state that is not this request's."""
        self.round = self.round or Round(request, self._sent)
        return self.round

    async def ask(self, request: Request, method: str, params: Object, key: str | None) -> Object:
        if not request.row.asks:
            during = request.method
            raise RuntimeError(f"A stateless client cannot be asked anything during {during}")
        params = without_elicitation_id(params)
        if (answer := self.open_round(request).answer_to(method, params, key)) is not None:
            return answer
        loop = asyncio.get_running_loop()
        self._timer = self._timer or loop.call_later(_GATHER_SECONDS, self._unwind)
        self._waiting += (loop.create_future(),)
        return await self._waiting[-1]

    def _unwind(self) -> None:
        self.unwound, self._timer = True, None
        # Middleware may run the handler in a task of its own, and ask once that has ended.
        self._cancelled = self.call.task if self.task is None or self.task.done() else self.task
        self._cancelled.cancel()
        # A worker thread that asks must end too, before its dependencies can be torn down.
        for future in self._waiting:
            future.cancel()

    async def run(self, handler: Handler, request: Request) -> Object:
        try:
            result = await handler(request)
            if self._cancelled is None:
                return result
        except BaseException as error:
            if self._cancelled is None or self.call.done:
                request.raise_for_client(error)
                raise
        finally:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            for future in self._waiting:
                future.cancel()
        # However the handler took its cancellation, the client gets the open questions.
        self._cancelled.uncancel()
        self._cancelled = None
        return self.open_round(request).input_required()


def _binding(request: Request) -> str:
    method, params = request.method, request.params
    subject = params.get(request.row.subject or "")
    arguments = params.get("arguments") or {}
    return fingerprint(
        request.runtime.name, request.caller.token_identity, method, subject, arguments
    )


def without_elicitation_id(params: Object) -> Object:
    """A round and a task must agree on this, so that an answer to one counts in the other."""
    return {name: value for name, value in params.items() if name != "elicitationId"}


def key_for(question: str) -> str:
    """For a question that its author gave none, from its fingerprint."""
    return f"q-{question[:12]}"


def unanswered(method: str, limit: float) -> ToolError:
    return ToolError(f"No answer to {method} (the limit ask_timeout is {limit:g})")


class Round:
    """What one run of a handler asks, and the answers that earlier runs were given."""

    def __init__(self, request: Request, sent: str | None) -> None:
        self._runtime, binding = request.runtime, _binding(request)
        sent = sent or binding
        headers = sorted(h for h in request.source.headers.items() if not re.search(_VARYING, h[0]))
        # Stored names: as the handler got it, as sent with these headers, and as sent.
        strict = {"binding": binding, "sent_with": fingerprint(sent, repr(headers))}
        self._bindings = strict | {"sent": sent}
        # What middleware has added after a look at the headers may say who the caller is.
        accepted = strict if request.personal else self._bindings
        sealed = request.params.get("requestState")
        state = {} if sealed is None else unseal(sealed, accepted, self._runtime.secrets)
        # Kept apart from the bindings, so that state from before the app's sign-in counted opens.
        self._user = request.caller.app_identity
        if state.get("user", self._user) != self._user:
            raise bad_params("The requestState belongs to another caller or another request")
        self.responses: Object = request.params.get("inputResponses") or {}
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

    def answer_to(self, method: str, params: Object, key: str | None) -> Object | None:
        """None if the client has yet to be asked, which `input_required` then does."""
        question = fingerprint(method, params)
        name = key or key_for(question)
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
        return None

    def so_far(self) -> Object:
        answers = {name: each for name, each in self._answers.items() if name in self._asked}
        return {"asked": self._asked, "answers": answers}

    def input_required(self, requests: Object | None = None, memo: Object | None = None) -> Object:
        state = self.so_far() | {"memo": memo or self.memo}
        state |= {"user": self._user} if self._user else {}
        keys, lifetime = self._runtime.secrets, self._runtime.limits.ask_timeout
        sealed = seal(state, self._bindings, keys, lifetime)
        result = {"resultType": "input_required", "requestState": sealed}
        return result | present({"inputRequests": requests or self._open or None})
