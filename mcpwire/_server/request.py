"""One request inside the server: who asks, for what, and the way back to them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.codes import (
    INTERNAL_ERROR,
    RESOURCE_NOT_FOUND,
    bad_params,
    quoted,
)
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import Method
from mcpwire._protocol.revisions import CAPABILITIES_KEY, CLIENT_INFO_KEY, LOG_LEVEL_KEY, Revision
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import Caller, Source
from mcpwire._server.http_errors import http_error_classes, http_failure
from mcpwire._session.outbox import Outbox
from mcpwire._session.peer import Call
from mcpwire.errors import MCPError, ResourceNotFoundError, ToolError

Handler: TypeAlias = Callable[["Request"], Awaitable[Object]]

# The request that this task or thread works for, or a Context of it.
CURRENT: ContextVar[Any] = ContextVar("mcpwire.request")
# What a call whose dependencies have yet to commit has announced, and with which function.
ANNOUNCED: ContextVar[dict[tuple[Callable[[Any], None], Any], None]] = ContextVar("mcpwire.said")
# In a request's memory if a fault was shown as a refusal, which is then no verdict on its caller.
FAULT = object()


@dataclass(eq=False, repr=False, slots=True)
class Request:
    """What every handler takes. `Context` is its public face."""

    runtime: Runtime
    method: str
    row: Method
    params: Object
    meta: Object
    revision: Revision
    source: Source
    # What it may do is the caller's alone, so that work can keep that when the source is gone.
    caller: Caller
    channel: "Channel"
    # The `Context` that users' code was given for it, if any was.
    context: Any = None
    # Whether the result may depend on who asks, which rules out a public cache.
    personal: bool = False
    # What its visibility rules have said, and which guards and exception handlers have run.
    memory: dict[object, object] | None = None

    def remembered(self) -> dict[object, object]:
        if self.memory is None:
            self.memory = {}
        return self.memory

    @property
    def client_capabilities(self) -> Object:
        if self.revision.stateless:
            return dict(self.meta[CAPABILITIES_KEY])
        return dict(self.channel.session.client.get("capabilities", {}))

    @property
    def client_info(self) -> Object | None:
        said = self.channel.session.client
        info = self.meta.get(CLIENT_INFO_KEY) if self.revision.stateless else said.get("info")
        return info if isinstance(info, dict) else None

    @property
    def log_level(self) -> str | None:
        if not self.revision.stateless:
            session = self.channel.session
            return None if session.forgetful else session.log_level or "debug"
        return None if self.row.long_lived else self.meta.get(LOG_LEVEL_KEY)

    @property
    def counted_as(self) -> str:
        """Whose quota it uses: the caller's, or an anonymous one's address."""
        if self.caller.signed_in:
            return self.caller.identity
        return str(((self.source.scope or {}).get("client") or ("",))[0])

    def arguments(self) -> Object:
        arguments = self.params.get("arguments")
        if type(arguments) is dict:
            return arguments
        if arguments is None:
            return {}
        raise bad_params('"arguments" must be an object')

    def has_scopes(self, scopes: Collection[str]) -> bool:
        if self.caller.trusted:
            return True
        self.personal = True
        return all(scope in self.caller.scopes for scope in scopes)

    def raise_for_client(self, error: BaseException) -> None:
        """If the client is meant to read this error, raises it in the form that it is sent."""
        if not isinstance(error, Exception):
            return
        cause, not_found = sole_cause(error), self.revision.resource_not_found
        if (http := http_failure(cause)) is not None:
            if http.status != 404 or "uri" not in self.params:
                raise http.as_error() from error
            cause = ResourceNotFoundError(http.detail)
        if isinstance(cause, ResourceNotFoundError):
            uri = self.params.get("uri")
            message = str(cause) or f"Resource not found: {quoted(uri)}"
            raise MCPError(not_found, message, {"uri": uri}) from error
        if isinstance(cause, ToolError):
            raise MCPError(INTERNAL_ERROR, str(cause)) from error
        if isinstance(cause, MCPError) and cause.code == RESOURCE_NOT_FOUND:
            raise MCPError(not_found, cause.message, cause.data) from error
        if isinstance(cause, MCPError) and cause is not error:
            raise cause from error


class Deferred(BaseException):
    """Ends a call that will run as a task, so that middleware gets no result but the real one."""


def errors_for_clients() -> tuple[type[Exception], ...]:
    return (ToolError, MCPError, ResourceNotFoundError, *http_error_classes())


def sole_cause(error: BaseException) -> BaseException:
    """What a task group wraps, if everything in it was meant for the client."""
    public = errors_for_clients()
    while isinstance(error, ExceptionGroup) and error.split(public)[1] is None:
        error = error.exceptions[0]
    return error


class Channel(ABC):
    """The way back to a request's client. Each kind has its own way to ask a question."""

    # Whether the handler was stopped at a question, to be run again with the answer.
    unwound = False
    task_id: str | None = None

    def __init__(self, session: Session, call: Call) -> None:
        self.session = session
        self.call = call

    @property
    def outbox(self) -> Outbox:
        # A notification's POST is over at once, so what follows from it uses the session's stream.
        return self.session.outbox if self.call.id is None else self.call.outbox

    def send(self, method: str, params: Object | None) -> bool:
        """Queue a notification, unless the request has ended or cannot carry one."""
        if can := self.outbox.streams and not self.call.done:
            self.outbox.send(framing.notification(method, params))
        return can

    async def notify(self, method: str, params: Object | None) -> None:
        if self.outbox.full:
            await self.outbox.room()
        if self.send(method, params):
            # A turn for the writer and one for the socket, in case the handler now computes.
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    @abstractmethod
    async def ask(self, request: Request, method: str, params: Object, key: str | None) -> Object:
        """The client's answer to a question that suits its revision and capabilities."""

    async def run(self, handler: Handler, request: Request) -> Object:
        """Runs a handler, or the middleware around one, to its result."""
        try:
            return await handler(request)
        except BaseException as error:
            request.raise_for_client(error)
            raise

    def expose(self, request: Request) -> None:  # noqa: B027
        """Called before users' code is given the request's own params, which it may change."""
