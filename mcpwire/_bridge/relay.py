"""One client's request on its way through the bridge, and what the server says during it."""

import asyncio
import itertools

from mcpwire._client.link import LOG, PROGRESS, Ear
from mcpwire._protocol import framing
from mcpwire._protocol.adapt import adapt_question
from mcpwire._protocol.codes import INTERNAL_ERROR
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import CUSTOM, METHODS
from mcpwire._protocol.revisions import SEVERITY
from mcpwire._server.asking import ask
from mcpwire._server.request import Request
from mcpwire.errors import MCPError, ToolError


def is_wanted(log: Object, level: str | None) -> bool:
    return level is not None and SEVERITY.get(str(log.get("level")), -1) >= SEVERITY[level]


class Relay(Ear):
    """A stateless client cannot be asked live, so a relay may span several of its requests."""

    task: "asyncio.Task[Object]"

    def __init__(self, request: Request) -> None:
        self.request = request
        self.may_ask = METHODS.get(request.method, CUSTOM).asks
        self.wants_progress = framing.id_of(request.meta, "progressToken") is not None
        # By key: each open question, and where its answer goes.
        self.questions: dict[str, tuple[Object, asyncio.Future[Object]]] = {}
        self.stirred = asyncio.Event()
        self._keys = itertools.count(1)

    def notified(self, method: str, params: Object) -> None:
        request = self.request
        if method == PROGRESS:
            if (token := framing.id_of(request.meta, "progressToken")) is None:
                return
            params = params | {"progressToken": token}
        elif method == LOG and not is_wanted(params, request.log_level):
            return
        # The server is shared, so one slow client loses these and does not hold up the rest.
        if not request.channel.outbox.full:
            request.channel.send(method, params)

    async def asked(self, method: str, params: Object) -> Object:
        request = self.request
        if not request.revision.stateless:
            try:
                return await ask(request, method, params, None)
            except ToolError as error:
                cause = error.__cause__
                raise cause if isinstance(cause, MCPError) else _failure(str(error)) from None
        if not self.may_ask:
            raise _failure(f"A stateless client cannot be asked anything during {request.method}")
        params = adapt_question(method, params, request.revision, request.client_capabilities)
        params = {k: v for k, v in params.items() if k not in ("elicitationId", "_meta")}
        key = f"q{next(self._keys)}"
        answer: asyncio.Future[Object] = asyncio.get_running_loop().create_future()
        self.questions[key] = ({"method": method, "params": params}, answer)
        self.stirred.set()
        try:
            return await answer
        finally:
            self.questions.pop(key, None)

    def answer(self, responses: Object) -> None:
        for key, response in responses.items():
            if key in self.questions and type(response) is dict:
                _, answer = self.questions.pop(key)
                if not answer.done():
                    answer.set_result(response)

    async def settle(self) -> None:
        """Wait for the result, or for a question that needs a round."""
        while not (self.questions or self.task.done()):
            self.stirred.clear()
            await self.stirred.wait()

    def abandon(self) -> None:
        self.task.cancel()
        for _, answer in self.questions.values():
            if not answer.done():
                answer.set_exception(_failure("The client did not answer"))


def _failure(message: str) -> MCPError:
    return MCPError(INTERNAL_ERROR, message)
