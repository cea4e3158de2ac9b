"""Asks again whether a caller may follow a URI, by a request that goes the way of their own."""

import math
import time

from mcpwire._log import logger
from mcpwire._protocol.codes import FORBIDDEN, INTERNAL_ERROR, TRANSIENT, quoted, unavailable
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import METHODS
from mcpwire._protocol.revisions import LATEST
from mcpwire._runtime.rechecks import Admission, Undecided
from mcpwire._server.handlers import Handlers
from mcpwire._server.http_errors import http_failure
from mcpwire._server.request import CURRENT, FAULT, Channel, Handler, Request, sole_cause
from mcpwire._session.peer import Call
from mcpwire.errors import MCPError, ToolError

_LOG_SECONDS = 60


class Check(Channel):
    """Nothing is sent on it. The handler of its request only notes whether it would follow."""

    async def ask(self, request: Request, method: str, params: Object, key: str | None) -> Object:
        raise unavailable("The client cannot be asked during a check of its subscription")

    async def answer(self, handlers: Handlers, request: Request, uris: list[str]) -> Object:
        verdicts = [await handlers.admit_again(uri, request) for uri in uris]
        request.remembered()[Check] = bool(verdicts) and all(verdicts)
        return {}


class Judge:
    def __init__(self, handlers: Handlers, handle: Handler, *, has_middleware: bool) -> None:
        self._handlers = handlers
        self._handle = handle
        self._has_middleware = has_middleware
        self._logged_at = -math.inf

    def is_open(self, uri: str) -> bool:
        return not self._has_middleware and self._handlers.is_open(uri)

    async def refusal(self, admission: Admission, uri: str) -> MCPError | None:
        request = _subscribing(admission, uri)
        memory, current = request.remembered(), CURRENT.set(request)
        refusal = MCPError(FORBIDDEN, f"The subscription to {quoted(uri)} was refused")
        try:
            await self._handle(request)
            if memory.get(Check):
                return None
        except MCPError as error:
            refusal = _as_refusal(error, uri, request)
        except Exception:
            if time.monotonic() > self._logged_at + _LOG_SECONDS:
                self._logged_at = time.monotonic()
                logger.exception("Could not check a subscription to %s", quoted(uri))
            raise Undecided from None
        finally:
            request.context = None
            CURRENT.reset(current)
        if FAULT in memory:
            raise Undecided
        return refusal


def _subscribing(admission: Admission, uri: str) -> Request:
    session, source, listen = admission.session, admission.source, admission.call
    if listen is None:
        method, revision, meta = "resources/subscribe", session.revision, session.subscribed_with
        params: Object = {"uri": uri}
    else:
        method, revision, meta = listen.method, LATEST, listen.params["_meta"]
        params = {"notifications": {"resourceSubscriptions": [uri]}}
    meta, outbox = dict(meta), admission.feed.outbox
    params |= {"_meta": meta} if meta else {}
    call = Call(None, method, params, outbox, outbox.reply, source, done=True)
    row, channel = METHODS[method], Check(session, call)
    return Request(
        session.runtime, method, row, params, meta, revision, source, source.caller, channel
    )


def _as_refusal(error: MCPError, uri: str, request: Request) -> MCPError:
    """One whose code a client will not take for a passing fault. Raises if it is such a fault."""
    cause = sole_cause(error.__cause__ or error)
    status = http.status if (http := http_failure(cause)) else 500
    if status == 404:
        return MCPError(request.revision.resource_not_found, error.message, {"uri": uri})
    if error.code not in TRANSIENT:
        return error
    if error.code == INTERNAL_ERROR and (isinstance(cause, ToolError) or status < 500):
        return MCPError(FORBIDDEN, error.message)
    raise Undecided
