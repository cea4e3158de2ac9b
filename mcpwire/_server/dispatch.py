"""The one dispatcher: picks a request's revision, runs its handler, and shapes the result."""

import asyncio
from typing import TYPE_CHECKING, Any

from mcpwire._protocol.adapt import adapt_result
from mcpwire._protocol.codes import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RESOURCE_NOT_FOUND,
    Refusal,
    bad_params,
    quoted,
)
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import (
    CACHEABLE,
    CAPABILITIES_KEY,
    LOG_LEVEL_KEY,
    REVISIONS,
    SERVER_INFO_KEY,
    SEVERITY,
    STATELESS_METHODS,
    SUBJECTS,
    VERSION_KEY,
    Revision,
    claims_stateless,
    unsupported_version,
)
from mcpwire._server.context import Context
from mcpwire._session.peer import Call
from mcpwire._session.session import Session
from mcpwire.errors import MCPError, ResourceNotFoundError, ToolError
from mcpwire.types import CacheHint

if TYPE_CHECKING:
    from mcpwire._server.runtime import Runtime

_UNCACHED = CacheHint()


async def dispatch(host: "Runtime", session: Session, call: Call) -> Object:
    meta = call.params.get("_meta")
    if meta is None:
        meta = {}
    elif type(meta) is not dict:
        raise _malformed('"_meta" must be an object')
    stateless = call.id is not None and (
        session.revision.stateless or claims_stateless(meta) or call.method in STATELESS_METHODS
    )
    revision = _stateless_revision(meta) if stateless else session.revision
    ctx: Context[Any] = Context(host, session, call, meta, revision)
    if call.id is None:
        if listener := host.engine.notifications.get(call.method, host.engine.other_notifications):
            await listener(ctx)
        return {}
    result = await host.handler(ctx)
    if stateless:
        return _stateless_result(ctx, result)
    return adapt_result(call.method, result, revision)


def _malformed(problem: str) -> Refusal:
    return Refusal(400, INVALID_PARAMS, problem)


def _stateless_revision(meta: Object) -> Revision:
    version = meta.get(VERSION_KEY)
    if type(version) is not str:
        raise _malformed(f"_meta must have {VERSION_KEY}, as a string")
    revision = REVISIONS.get(version)
    if revision is None or not revision.stateless:
        raise unsupported_version(version)
    if type(meta.get(CAPABILITIES_KEY)) is not dict:
        raise _malformed(f"_meta must have {CAPABILITIES_KEY}, as an object")
    if meta.get(LOG_LEVEL_KEY) is not None:
        checked_level(meta[LOG_LEVEL_KEY])
    return revision


def checked_level(level: Any) -> str:
    if type(level) is not str or level not in SEVERITY:
        raise bad_params(f"The log level must be one of {', '.join(SEVERITY)}, not {quoted(level)}")
    return level


async def route(ctx: Context[Any]) -> Object:
    """The innermost handler, which middleware wraps."""
    method, params, engine = ctx.method, ctx.params, ctx._host.engine
    handler = engine.methods.get(method, engine.other_methods)
    if handler is None or method in ctx._revision.missing_methods:
        raise MCPError(METHOD_NOT_FOUND, f"Method not found: {quoted(method)}")
    if ctx._revision.stateless and method in SUBJECTS:
        ctx._task = asyncio.current_task(ctx._host.loop) or ctx._call.task
        if ("requestState" in params or "inputResponses" in params) and ctx._round is None:
            from mcpwire._server.asking import Round

            ctx._round = Round(ctx)
    try:
        result = await handler(ctx)
    except BaseException as error:
        if ctx._round is None or not ctx._round.unwound or ctx._call.done:
            if public := _for_client(ctx, error):
                raise public from error
            raise
    else:
        if ctx._round is None or not ctx._round.unwound:
            return result
    finally:
        if ctx._round is not None:
            ctx._round.end()
    ctx._task.uncancel()
    return ctx._round.input_required()


def sole_cause(error: BaseException) -> BaseException:
    """What a task group wraps, if everything in it was meant for the client."""
    public = (ToolError, MCPError, ResourceNotFoundError)
    while isinstance(error, ExceptionGroup) and error.split(public)[1] is None:
        error = error.exceptions[0]
    return error


def _for_client(ctx: Context[Any], error: BaseException) -> MCPError | None:
    cause = sole_cause(error)
    if isinstance(cause, ResourceNotFoundError):
        uri = ctx.params.get("uri")
        message = str(cause) or f"Resource not found: {quoted(uri)}"
        return MCPError(ctx._revision.resource_not_found, message, {"uri": uri})
    if isinstance(cause, ToolError):
        return MCPError(INTERNAL_ERROR, str(cause))
    if isinstance(cause, MCPError) and cause.code == RESOURCE_NOT_FOUND:
        return MCPError(ctx._revision.resource_not_found, cause.message, cause.data)
    return cause if isinstance(cause, MCPError) and cause is not error else None


def _stateless_result(ctx: Context[Any], result: Object) -> Object:
    engine = ctx._host.engine
    kind = result.setdefault("resultType", "complete")
    info = engine.info if ctx.method == "server/discover" else engine.identity
    meta = {SERVER_INFO_KEY: info}
    result["_meta"] = {**own, **meta} if (own := result.get("_meta")) else meta
    if ctx.method in CACHEABLE and kind == "complete":
        hint = engine.cache_hints.get(ctx.method, _UNCACHED)
        result.setdefault("ttlMs", hint.ttl_ms)
        result.setdefault("cacheScope", hint.scope)
        if ctx._round is not None:
            result["ttlMs"] = 0
        if ctx._round is not None or ctx._personal or ctx.access_token is not None:
            result["cacheScope"] = "private"
    return result
