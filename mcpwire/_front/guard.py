"""A mount's dependencies: they run for each HTTP request, and may say who its caller is."""

import asyncio
import contextvars
import functools
from collections.abc import Sequence
from typing import Any

from starlette.authentication import BaseUser
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import Message

from mcpwire._front.users import identify_user
from mcpwire._log import logger
from mcpwire._protocol.codes import FORBIDDEN, TRANSIENT, Refusal, too_slow
from mcpwire._protocol.methods import CUSTOM
from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import Caller, Source
from mcpwire._server.asking import LiveChannel
from mcpwire._server.connection import Body, app_of, connection_of
from mcpwire._server.http_errors import http_failure
from mcpwire._server.needs import Dependency
from mcpwire._server.request import CURRENT, Request
from mcpwire._server.solving import Injector
from mcpwire._session.peer import Call
from mcpwire.auth import AccessToken
from mcpwire.errors import MCPError, ToolError
from mcpwire.transports._asgi.request import AsgiRequest
from mcpwire.transports._http import ClientGone, HttpRequest, Response
from mcpwire.transports._http.bearer import has_expired

_UNSET = object()


class Guard:
    def __init__(self, dependencies: Sequence[Dependency], identify: bool | None) -> None:
        named = {str(at): each for at, each in enumerate(dependencies)}
        self._injector = Injector((), named, True, ())
        self._takes_user = identify is not False
        self._warns = identify is None

    async def __call__(self, runtime: Runtime, source: HttpRequest) -> Response | None:
        """The app's own refusal, or None. Teardown is over before a stream begins."""
        source.note_check()
        request = _stand_in(runtime, source)
        body = functools.partial(_body_of, runtime, source)
        try:
            within = await self._run(request, body)
        except ToolError as error:
            raise Refusal(403, FORBIDDEN, str(error) or "Forbidden") from None
        except (MCPError, ClientGone):
            raise
        except Exception as error:
            return await _as_the_app_answers(error, request, body)
        # A tenant that a guard sets around a route must be set for the handler too.
        for variable, value in within.items():
            if not variable.name.startswith("mcpwire.") and variable.get(_UNSET) is not value:
                source.cleanups.append(functools.partial(variable.reset, variable.set(value)))
        if source.caller.signed_in:
            self._warns = False
        elif self._warns:
            self._warns = False
            logger.warning(
                "The dependencies of mount() let in a caller whom they did not name, and one such "
                "can use another's session. Return an AccessToken from one of them, or write "
                "identify=True if some callers are meant to be anonymous"
            )
        source.still_welcome = functools.partial(self._passes_again, runtime, source.caller.by_app)
        return None

    async def _run(self, request: Request, body: Body) -> contextvars.Context:
        """Returns the context variables as they were before teardown."""
        source, scope = request.source, request.source.scope or {}
        if self._takes_user and source.token is None and "user" in scope:
            identify_user(source, scope["user"], scope.get("auth"))
            request.caller = source.caller

        async def take_caller(values: dict[str, Any]) -> contextvars.Context:
            for value in values.values():
                if isinstance(value, AccessToken):
                    if has_expired(value):
                        raise HTTPException(401, "The token has expired")
                    source.identify(value, by_app=True)
                elif self._takes_user and isinstance(value, BaseUser):
                    identify_user(source, value, None)
            return contextvars.copy_context()

        current = CURRENT.set(request)
        try:
            within: contextvars.Context = await self._injector.run_here(request, take_caller, body)
            return within
        finally:
            CURRENT.reset(current)

    async def _passes_again(self, runtime: Runtime, has_named: bool, source: Source) -> bool | None:
        assert isinstance(source, HttpRequest)
        if has_named and runtime.settings.verifier is None:
            # An optional login refuses nobody, and only stops naming them.
            source.token, source.caller = None, Caller()
        request, body = _stand_in(runtime, source), functools.partial(_body_of, runtime, source)
        try:
            await self._run(request, body)
        except Exception as error:
            return False if await _shuts_out(error, request, body) else None
        return True


async def _shuts_out(error: Exception, request: Request, body: Body) -> bool:
    """An app that is busy, or whose database is down, has revoked nothing."""
    if isinstance(error, ToolError):
        return True
    if isinstance(error, MCPError):
        return error.code not in TRANSIENT
    try:
        status = (http_failure(error) or await _as_the_app_answers(error, request, body)).status
    except Exception:
        return False
    return status != 429 and status < 500


def _stand_in(runtime: Runtime, source: Source) -> Request:
    """No MCP request has been read yet, so a Context here has no method and cannot answer."""
    session = Session(runtime)
    call = Call(None, "", {}, session.outbox, session.outbox.reply, source, done=True)
    channel = LiveChannel(session, call)
    return Request(runtime, "", CUSTOM, {}, {}, session.revision, source, source.caller, channel)


async def _body_of(runtime: Runtime, source: HttpRequest) -> bytes:
    assert isinstance(source, AsgiRequest)
    limits = runtime.limits
    try:
        async with asyncio.timeout(limits.body_timeout):
            return await source.peek(limits)
    except TimeoutError:
        raise too_slow(limits.body_timeout) from None


async def _as_the_app_answers(error: Exception, request: Request, body: Body) -> Response:
    """Raises an exception for which the app has no handler of its own class."""
    sent: list[Message] = []

    async def fail(*_: object) -> None:
        raise error

    async def keep(message: Message) -> None:
        sent.append(message)

    known = getattr(app_of(request), "exception_handlers", {})
    handlers = {key: each for key, each in known.items() if key not in (500, Exception)}
    await ExceptionMiddleware(fail, handlers)(*connection_of(request, body), keep)
    headers = [(name, value) for name, value in sent[0]["headers"] if name != b"content-length"]
    kind = next((each for each in headers if each[0] == b"content-type"), None)
    content = b"".join(message.get("body", b"") for message in sent[1:])
    response = Response(sent[0]["status"], content, [each for each in headers if each != kind])
    response.content_type = kind or response.content_type
    return response
