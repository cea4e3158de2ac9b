"""From a call to its result: picks the revision, runs middleware and handler, shapes the result."""

import asyncio
import sys
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from mcpwire._protocol import framing, revisions
from mcpwire._protocol.codes import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Refusal,
    unknown_method,
)
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import CUSTOM, METHODS, Method
from mcpwire._protocol.revisions import SERVER_INFO_KEY, Revision, claims_stateless
from mcpwire._runtime.runtime import Dispatch, Runtimes
from mcpwire._runtime.session import Session
from mcpwire._server.asking import LiveChannel, RoundChannel
from mcpwire._server.context import Context, context_of, own_request_of
from mcpwire._server.definition import CallNext, Definition, Middleware
from mcpwire._server.foreign import adopted
from mcpwire._server.judging import Judge
from mcpwire._server.request import CURRENT, Handler, Request
from mcpwire._server.results import infer_result
from mcpwire._session.peer import Call
from mcpwire.errors import MCPError
from mcpwire.types import CacheHint, CallToolResult

if TYPE_CHECKING:
    from mcpwire._server.telemetry import Telemetry

_UNCACHED = CacheHint()
_malformed = partial(Refusal, 400, INVALID_PARAMS)
# Looked up once, since every call uses these.
_row_of, _set_current, _reset_current = METHODS.get, CURRENT.set, CURRENT.reset
_RETRY = frozenset({"requestState", "inputResponses"})


def runtimes_for(definition: Definition) -> Runtimes:
    """Joins what is defined to the event loops that will run it."""
    telemetry: Telemetry | None = None

    def new_dispatch() -> tuple[Dispatch, Judge]:
        nonlocal telemetry
        # Not before now, since a flag may turn the console on after the server is made.
        if definition.settings.console:
            from mcpwire._server import console

            handlers = definition.handlers
            handlers.methods.setdefault(console.METHOD, partial(console.stats, runtimes, handlers))
        dispatcher, offered = Dispatcher(definition), definition.settings.revisions
        dispatch: Dispatch = dispatcher.dispatch
        if offered != revisions.REVISIONS:
            dispatch = partial(_within_revisions, offered, dispatch)
        telemetry = telemetry or _telemetry_for(definition, runtimes)
        if telemetry is not None:
            dispatch = partial(telemetry.around, dispatch)
        return dispatch, dispatcher.judge

    runtimes = Runtimes(
        definition.info["name"],
        definition.settings,
        definition.lifespan,
        definition.handlers.find_watcher,
        new_dispatch,
    )
    return runtimes


def _telemetry_for(definition: Definition, runtimes: Runtimes) -> "Telemetry | None":
    # An app that exports telemetry has imported the API by now. Others pay nothing for it.
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return None
    from mcpwire._server import instruments, telemetry

    if not telemetry.is_configured():
        return None
    instruments.observe(runtimes)
    return telemetry.Telemetry(definition.handlers)


class Dispatcher:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._handlers = definition.handlers
        # It goes with every stateless result, so it leaves out icons and descriptions.
        brief = {key: definition.info[key] for key in ("name", "version")}
        self._signature = {SERVER_INFO_KEY: brief}
        self._handle: Handler = self._route
        self._chain: CallNext = self._after_middleware
        self._failures = definition.handlers.failures
        for layer in reversed(definition.middleware):
            self._chain = _wrap(self._chain, layer)
        if definition.middleware:
            # So middleware can ask questions and raise ToolError, as a handler can.
            layered = partial(self._failures.around, self._through_middleware)
            self._handle = lambda request: request.channel.run(layered, request)
        if (around := definition.handlers.around) is not None:
            self._handle = partial(around, self._handle)
        self.judge = Judge(self._handlers, self._handle, has_middleware=bool(definition.middleware))

    async def dispatch(self, session: Session, call: Call) -> Object:
        method, params, source, runtime = call.method, call.params, call.source, session.runtime
        meta, row, caller = params.get("_meta"), _row_of(method, CUSTOM), source.caller
        if meta is None:
            meta = {}
        elif type(meta) is not dict:
            raise _malformed('"_meta" must be an object')
        revision = session.revision
        stateless = revision.stateless or not row.in_session or (meta and claims_stateless(meta))
        if stateless and call.id is not None:
            revision = _stateless_revision(meta, runtime.settings.revisions)
        channel = (RoundChannel if revision.stateless else LiveChannel)(session, call)
        request = Request(runtime, method, row, params, meta, revision, source, caller, channel)
        current = _set_current(request)
        try:
            if call.id is None:
                await self._handlers.notified(request)
                return {}
            result = await self._handle(request)
        finally:
            # Each is part of a cycle, which would keep the request until a garbage collection.
            request.context = None
            _reset_current(current)
        if stateless:
            return self._stateless_result(request, row, result)
        return result if (shape := row.shape) is None else shape(result, revision)

    def _route(self, request: Request) -> Awaitable[Object]:
        method, row, channel = request.method, request.row, request.channel
        handler = self._handlers.methods.get(method) or self._handlers.fallback(method)
        if handler is None or not (row.stateless if request.revision.stateless else row.in_session):
            raise unknown_method(method)
        if row.remembered and channel.session.forgetful:
            raise MCPError(
                METHOD_NOT_FOUND, f"{method} needs a session, and stateless_http has none"
            )
        if type(channel) is RoundChannel and row.asks and not _RETRY.isdisjoint(request.params):
            channel.open_round(request)
        if self._failures.rules:
            handler = partial(self._failures.around, handler)
        return channel.run(handler, request)

    async def _through_middleware(self, request: Request) -> Object:
        request.channel.expose(request)
        result = await self._chain(context_of(request))
        if not isinstance(result, dict):
            kind = type(result).__name__
            raise TypeError(f"Middleware must return the result, a dict, not {kind}")
        return result

    async def _after_middleware(self, ctx: Context[Any]) -> Object:
        request = own_request_of(ctx)
        if isinstance(request.channel, RoundChannel):
            request.channel.task = asyncio.current_task()
        current = CURRENT.set(request)
        try:
            result = await self._route(request)
        finally:
            CURRENT.reset(current)
        # These and custom lists share the server's dicts, so one caller's change would reach all.
        if ctx.method.endswith("/list") or request.row.introduces:
            result = framing.decode(framing.encode(result), max_depth=1024)
        # Marked already here, since middleware may keep the result and return it to others.
        cached = request.revision.stateless and request.row.cacheable
        return result | _privacy(request) if cached and "requestState" not in result else result

    def _stateless_result(self, request: Request, row: Method, result: Object) -> Object:
        """A new dict, since a handler or middleware may keep the one that it returned."""
        meta = {SERVER_INFO_KEY: self._definition.info} if row.introduces else self._signature
        result = result.copy()
        kind = result.setdefault("resultType", "complete")
        result["_meta"] = {**own, **meta} if (own := result.get("_meta")) else meta
        if row.cacheable and kind == "complete":
            hint = self._definition.cache_hints.get(request.method, _UNCACHED)
            result.setdefault("ttlMs", hint.ttl_ms)
            result.setdefault("cacheScope", hint.scope)
            result |= _privacy(request)
        return result


def _privacy(request: Request) -> Object:
    if isinstance(request.channel, RoundChannel) and request.channel.round is not None:
        return {"ttlMs": 0, "cacheScope": "private"}
    return {"cacheScope": "private"} if request.personal or request.source.token else {}


def _wrap(call_next: CallNext, layer: Middleware) -> CallNext:
    async def wrapped(ctx: Context[Any]) -> Object:
        result: Object | CallToolResult = adopted(await layer(ctx, call_next))
        if isinstance(result, CallToolResult) and ctx.method == "tools/call":
            return infer_result(result)
        return result  # type: ignore[return-value]

    return wrapped


async def _within_revisions(
    offered: Mapping[str, Revision], dispatch: Dispatch, session: Session, call: Call
) -> Object:
    """Only a server that is held to some revisions runs this."""
    params, row = call.params, _row_of(call.method, CUSTOM)
    stateless = (
        session.revision.stateless or not row.in_session or claims_stateless(params.get("_meta"))
    )
    only = f"This server speaks only {', '.join(offered)}"
    has_era = any(each.stateless == stateless for each in offered.values())
    is_agreed = stateless or session.client or session.revision.version in offered
    if call.id is None or (has_era and (is_agreed or call.method in ("initialize", "ping"))):
        return await dispatch(session, call)
    if stateless:
        # Any error of the stateless era would tell the client not to fall back.
        raise Refusal(400, METHOD_NOT_FOUND, f"{only}, so send initialize first")
    requested = str(params.get("protocolVersion", session.revision.version))
    error = revisions.unsupported_version(requested, offered)
    raise Refusal(400, error.code, f"{error.message}. {only}", error.data)


def _stateless_revision(meta: Object, offered: Mapping[str, Revision]) -> Revision:
    version = meta.get(revisions.VERSION_KEY)
    if type(version) is not str:
        raise _malformed(f"_meta must have {revisions.VERSION_KEY}, as a string")
    revision = offered.get(version)
    if revision is None or not revision.stateless:
        raise revisions.unsupported_version(version, offered)
    if type(meta.get(revisions.CAPABILITIES_KEY)) is not dict:
        raise _malformed(f"_meta must have {revisions.CAPABILITIES_KEY}, as an object")
    if meta.get(revisions.LOG_LEVEL_KEY) is not None:
        revisions.checked_level(meta[revisions.LOG_LEVEL_KEY])
    return revision
